{{- $name := include "shardline.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ quote $name }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "shardline.headLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.service.grpcPort }}, targetPort: grpc}
    - {name: http, port: {{ int .Values.service.httpPort }}, targetPort: http}
---
# Reaches the head while no model can answer too, for `apply`, `status` and metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-admin
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  publishNotReadyAddresses: true
  selector: {{- include "shardline.headLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
