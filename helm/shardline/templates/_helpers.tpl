{{/* Short enough for the suffixes that this chart and KubeRay add. */}}
{{- define "shardline.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* KubeRay sets app.kubernetes.io/name on its pods and selects by it, so this chart leaves it alone. */}}
{{- define "shardline.podLabels" -}}
app.kubernetes.io/part-of: shardline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardline.labels" -}}
{{ include "shardline.podLabels" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "shardline.headLabels" -}}
{{ include "shardline.podLabels" . }}
app.kubernetes.io/component: head
{{- end }}

{{- define "shardline.rollouts" -}}
{{- range $name, $rollout := .Values.rollouts }}
---
{{ toYaml (merge (dict "name" $name) $rollout) }}
{{- end }}
{{- end }}

{{- define "shardline.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
{{- end }}

{{- define "shardline.pod" -}}
securityContext: {{ toJson .Values.podSecurityContext }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
enableServiceLinks: false
{{- end }}

{{- define "shardline.scheduling" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
affinity: {{ toJson .affinity }}
{{- end }}

{{- define "shardline.keysEnv" -}}
{{- $secret := .Values.keys.existingSecret | default (printf "%s-keys" (include "shardline.name" .)) -}}
- name: SHARDLINE_API_KEY
  valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: api-key}}
- name: SHARDLINE_ADMIN_KEY
  valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: admin-key}}
{{- end }}

{{- define "shardline.rayEnv" -}}
- {name: HOME, value: /home/shardline}
- {name: XDG_CACHE_HOME, value: /var/cache/shardline}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
- {name: RAY_worker_niceness, value: "0"}
{{- with .Values.keys.huggingFaceSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "shardline.rayMounts" -}}
- {name: home, mountPath: /home/shardline}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /var/cache/shardline}
{{- end }}

{{- define "shardline.rayVolumes" -}}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
- name: cache
  {{- with .Values.modelCache.existingClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {sizeLimit: {{ quote .Values.modelCache.sizeLimit }}}
  {{- end }}
{{- end }}
