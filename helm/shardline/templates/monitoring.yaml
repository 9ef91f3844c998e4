{{- $name := include "shardline.name" . }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote $name }}
  labels: {{ toJson (merge (include "shardline.labels" . | fromYaml) .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "shardline.podLabels" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      {{- with .Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ $name }}-admin
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
      {{- end }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ toJson (merge (include "shardline.labels" . | fromYaml) .Values.dashboard.labels) }}
data:
  shardline.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
