{{- if not .Values.keys.existingSecret }}
{{- $name := printf "%s-keys" (include "shardline.name" .) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
type: Opaque
data:
  {{- range list "api-key" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
