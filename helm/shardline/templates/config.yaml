apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shardline.name" . }}-config
  labels: {{- include "shardline.labels" . | nindent 4 }}
data:
  head.sh: {{ .Files.Get "files/head.sh" | toJson }}
  apply.sh: {{ .Files.Get "files/apply.sh" | toJson }}
  rollouts.yaml: {{ include "shardline.rollouts" . | toJson }}
