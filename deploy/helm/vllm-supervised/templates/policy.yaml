{{- if not .Values.policy.existingConfigMap }}
{{- /* The pods carry no checksum of this: the sidecar reloads it while the model stays loaded. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vllm-supervised.labels" . | nindent 4 }}
data: {{- merge (dict "policy.yaml" .Values.policy.text) .Values.policy.files | toYaml | nindent 2 }}
{{- end }}
