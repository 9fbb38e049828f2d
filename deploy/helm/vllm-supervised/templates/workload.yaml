{{- include "vllm-supervised.check" . }}
{{- $server := dict "role" "server" "Values" .Values "Release" .Release }}
{{- if gt (int .Values.group.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- /* Its controller makes a headless Service of the same name, which must not be ours. */}}
  name: {{ .Release.Name }}-group
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vllm-supervised.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  # The leader cannot be ready before its workers have joined.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ int .Values.group.nodes }}
    # The supervisors restart the group. The default would recreate it when a sidecar restarts.
    restartPolicy: None
    leaderTemplate: {{- include "vllm-supervised.pod" $server | nindent 6 }}
    workerTemplate: {{- include "vllm-supervised.pod" (set $server "role" "worker") | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vllm-supervised.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  {{- if .Values.supervisor.stateClaim }}
  # A second pod could not lock the state, and would never be ready.
  strategy: {type: Recreate}
  {{- else if .Values.strategy }}
  strategy: {{- toYaml .Values.strategy | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "vllm-supervised.labels" . | nindent 6 }}
  template: {{- include "vllm-supervised.pod" $server | nindent 4 }}
{{- end }}
