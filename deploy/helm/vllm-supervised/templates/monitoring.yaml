{{- $labels := merge (include "vllm-supervised.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vllm-supervised.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: supervisor
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        # A pod that still pulls its images is no supervisor that is down.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        # The rules know the supervisors by this job, and tell them apart by instance.
        - {action: replace, targetLabel: job, replacement: vllm-supervisor}
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  # Not the release's name, so that Helm refuses a second copy in this namespace.
  name: vllm-supervisor
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- $text := .Files.Get "alerts.yml" }}
  {{- with .Values.monitoring.runbookUrl }}
    {{- $text = regexReplaceAllLiteral `runbook_url: '.*#` $text (print "runbook_url: '" . "#") }}
  {{- end }}
  {{- $groups := (fromYaml $text).groups }}
  {{- $_ := required "the chart's alerts.yml must link to deploy/prometheus/alerts.yml" $groups }}
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
