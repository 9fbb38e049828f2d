{{/* What values.schema.json cannot say, or could not explain. */}}
{{- define "vllm-supervised.check" -}}
{{- $group := gt (int .Values.group.nodes) 1 }}
{{- $_ := required "set vllm.model to the model to serve" .Values.vllm.model }}
{{- $_ = required "set vllm.image, such as vllm/vllm-openai:VERSION" .Values.vllm.image }}
{{- $_ = required "set supervisor.image to your build of deploy/Dockerfile" .Values.supervisor.image }}

{{- $ours := dict "--host" "" "--port" "vllm.port" "--model" "vllm.model" }}
{{- range list "--nnodes" "-n" "--node-rank" "-r" "--master-addr" "--headless" }}
  {{- $_ = set $ours . "group.nodes" }}
{{- end }}
{{- range .Values.vllm.args }}
  {{- $flag := toString . | splitList "=" | first | replace "_" "-" }}
  {{- if and (hasPrefix "-" $flag) (contains " " $flag) }}
    {{- fail (printf "vllm.args: %q is several words; give each as an item of its own" .) }}
  {{- else if hasKey $ours $flag }}
    {{- $value := get $ours $flag }}
    {{- fail (printf "vllm.args: the chart sets %s%s" $flag (and $value (print "; use " $value))) }}
  {{- end }}
{{- end }}
{{- if has (int .Values.vllm.port) (list 9847 9848) }}
  {{- fail "vllm.port: 9847 and 9848 are the supervisor's" }}
{{- end }}

{{- if and .Values.supervisor.ptrace (ne (int .Values.securityContext.runAsUser) 0) }}
  {{- fail "supervisor.ptrace needs securityContext.runAsUser 0: only root gets an added capability" }}
{{- end }}
{{- if and .Values.supervisor.stateClaim (or $group (gt (int .Values.replicas) 1)) }}
  {{- fail "supervisor.stateClaim is for a single pod: supervisors cannot share their state" }}
{{- end }}
{{- if and .Values.strategy (or $group .Values.supervisor.stateClaim) }}
  {{- fail "strategy is for a Deployment without supervisor.stateClaim" }}
{{- end }}
{{- with .Values.cache }}
  {{- if and .volume (not (dig "enabled" true .)) }}
    {{- fail "cache.volume needs cache.enabled" }}
  {{- end }}
{{- end }}
{{- if hasKey .Values.policy.files "policy.yaml" }}
  {{- fail "policy.files: give policy.yaml as policy.text" }}
{{- end }}
{{- range list "containers" "initContainers" "volumes" "shareProcessNamespace" "restartPolicy" }}
  {{- if hasKey $.Values.pod.spec . }}
    {{- fail (printf "pod.spec: the chart sets %s" .) }}
  {{- end }}
{{- end }}

{{- if and $group (not .Values.group.existingSecret) }}
  {{- fail "set group.existingSecret to the Secret by which the nodes know each other" }}
{{- end }}
{{- if and $group .Values.supervisor.observe }}
  {{- fail "supervisor.observe does not go with group.nodes: a group cannot only observe" }}
{{- end }}
{{- /* A StatefulSet's name may have 52 characters, and LeaderWorkerSet appends a number to ours. */}}
{{- if and $group (gt (len .Release.Name) 42) }}
  {{- fail "with group.nodes, the release's name may have 42 characters at most" }}
{{- end }}
{{- end }}
