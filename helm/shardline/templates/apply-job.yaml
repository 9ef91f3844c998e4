{{- /* At install, the head reads the rollouts itself. */ -}}
{{- if .Values.rollouts }}
{{- $name := include "shardline.name" . }}
{{- $tls := .Values.tls.existingSecret }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-apply
  labels: {{- include "shardline.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int .Values.rolloutTimeoutSeconds }}
  template:
    metadata:
      labels: {{- include "shardline.podLabels" . | nindent 8 }}
    spec:
      {{- include "shardline.pod" . | nindent 6 }}
      {{- include "shardline.scheduling" .Values.head | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: apply
          {{- include "shardline.container" . | nindent 10 }}
          command: [bash, /etc/shardline/apply.sh]
          args:
            - --address={{ $name }}-admin:50051
            {{- if $tls }}
            - --tls-ca=/etc/shardline-tls/ca.crt
            {{- end }}
          env:
            - {name: ROLLOUTS, value: /etc/shardline/rollouts.yaml}
            {{- include "shardline.keysEnv" . | nindent 12 }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/shardline, readOnly: true}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/shardline-tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-config}}
        {{- if $tls }}
        - {name: tls, secret: {secretName: {{ quote $tls }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
{{- end }}
