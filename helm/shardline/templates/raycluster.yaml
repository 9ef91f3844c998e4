{{- /* Nothing here may depend on .Values.rollouts: changing a model must leave the Ray cluster as it is. */ -}}
{{- $name := include "shardline.name" . }}
{{- $most := max .Values.workers.replicas .Values.workers.maxReplicas }}
{{- $autoscaled := gt $most (int64 .Values.workers.replicas) }}
{{- $tls := .Values.tls.existingSecret }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ quote $name }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  upgradeStrategy: {type: Recreate}  # every node must run the same image
  enableInTreeAutoscaling: {{ $autoscaled }}
  {{- if $autoscaled }}
  autoscalerOptions:
    version: v2
    securityContext: {{ toJson .Values.securityContext }}
    volumeMounts: [{name: tmp, mountPath: /tmp}]
  {{- end }}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}  # for the autoscaler; the command below starts Ray
    template:
      metadata:
        labels: {{- include "shardline.headLabels" . | nindent 10 }}
        annotations: {ray.io/overwrite-container-cmd: "true"}
      spec:
        {{- include "shardline.pod" . | nindent 8 }}
        {{- include "shardline.scheduling" .Values.head | nindent 8 }}
        automountServiceAccountToken: {{ $autoscaled }}
        terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
        containers:
          - name: head
            {{- include "shardline.container" . | nindent 12 }}
            command: [bash, /etc/shardline/head.sh]
            args:
              - --host=0.0.0.0
              - --state-dir=/var/lib/shardline
              - --drain-timeout={{ int .Values.drainSeconds }}s
              {{- if $tls }}
              - --tls-cert=/etc/shardline-tls/tls.crt
              - --tls-key=/etc/shardline-tls/tls.key
              {{- end }}
            env:
              - name: POD_IP
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
              - {name: ROLLOUTS, value: /etc/shardline/rollouts.yaml}
              {{- if $autoscaled }}
              - {name: AUTOSCALER_SIDECAR, value: "1"}
              {{- end }}
              {{- include "shardline.keysEnv" . | nindent 14 }}
              {{- include "shardline.rayEnv" . | nindent 14 }}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: grpc, containerPort: 50051}
              - {name: http, containerPort: 8000}
            resources: {{ toJson .Values.head.resources }}
            # Ready only while a model can answer. Alive while Ray is, as its restart loses every stage.
            readinessProbe:
              httpGet: {path: /health, port: http, scheme: {{ if $tls }}HTTPS{{ else }}HTTP{{ end }}}
              periodSeconds: 5
              timeoutSeconds: 3
            startupProbe:
              tcpSocket: {port: gcs-server}
              periodSeconds: 2
              failureThreshold: 90
            livenessProbe:
              tcpSocket: {port: gcs-server}
              periodSeconds: 10
              failureThreshold: 6
            volumeMounts:
              {{- include "shardline.rayMounts" . | nindent 14 }}
              - {name: state, mountPath: /var/lib/shardline}
              - {name: config, mountPath: /etc/shardline, readOnly: true}
              {{- if $tls }}
              - {name: tls, mountPath: /etc/shardline-tls, readOnly: true}
              {{- end }}
        volumes:
          {{- include "shardline.rayVolumes" . | nindent 10 }}
          - name: state
            persistentVolumeClaim:
              claimName: {{ .Values.state.existingClaim | default (printf "%s-state" $name) | quote }}
          - {name: config, configMap: {name: {{ $name }}-config}}
          {{- if $tls }}
          - {name: tls, secret: {secretName: {{ quote $tls }}}}
          {{- end }}
  workerGroupSpecs:
    - groupName: stages
      {{- if not $autoscaled }}
      replicas: {{ int .Values.workers.replicas }}
      {{- end }}
      minReplicas: {{ int .Values.workers.replicas }}
      maxReplicas: {{ $most }}
      rayStartParams: {node-manager-port: "6380", object-store-memory: "200000000"}
      template:
        metadata:
          labels: {{- include "shardline.podLabels" . | nindent 12 }}
        spec:
          {{- include "shardline.pod" . | nindent 10 }}
          {{- include "shardline.scheduling" .Values.workers | nindent 10 }}
          {{- with .Values.workers.runtimeClassName }}
          runtimeClassName: {{ quote . }}
          {{- end }}
          automountServiceAccountToken: false
          containers:
            - name: worker
              {{- include "shardline.container" . | nindent 14 }}
              env: {{- include "shardline.rayEnv" . | nindent 16 }}
              resources: {{ toJson .Values.workers.resources }}
              # KubeRay's own probes need Ray's dashboard agent, which the image leaves out.
              readinessProbe:
                tcpSocket: {port: 6380}
                periodSeconds: 5
              livenessProbe:
                tcpSocket: {port: 6380}
                initialDelaySeconds: 30
                periodSeconds: 10
                failureThreshold: 6
              volumeMounts: {{- include "shardline.rayMounts" . | nindent 16 }}
          volumes: {{- include "shardline.rayVolumes" . | nindent 12 }}
