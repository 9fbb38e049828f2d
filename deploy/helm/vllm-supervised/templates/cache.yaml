{{- with (include "vllm-supervised.cache" . | fromYaml).variables }}
{{- /* The first of vLLM's envFrom, so that the user's env and envFrom both override it. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-cache-paths
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "vllm-supervised.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
