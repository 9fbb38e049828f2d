apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vllm-supervised.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "vllm-supervised.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
