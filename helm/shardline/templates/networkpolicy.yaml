{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shardline.name" . | quote }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shardline.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "shardline.podLabels" . | nindent 14 }}
    - ports: [{port: grpc}, {port: http}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
