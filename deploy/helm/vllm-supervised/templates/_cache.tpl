{{/*
Where vLLM's caches go, as YAML: `variables` for vLLM, and `mountPath` and `volume` if the chart adds
a volume. A cache that is on one of the user's volumes stays there. Nothing is mounted over the
usual folders, as that would hide a model that is built into the image.
*/}}
{{- define "vllm-supervised.cache" -}}
{{- /* `helm upgrade --reuse-values` from a chart without `cache` gives us no defaults. */}}
{{- $cache := .Values.cache | default dict }}
{{- $mounts := .Values.vllm.volumeMounts | default list }}
{{- $given := dict }}
{{- range .Values.vllm.env }}{{ $_ := set $given .name (.value | default "") }}{{ end }}

{{- /* Only the image knows its user's home, but a mount may give it away. */}}
{{- $isRoot := eq (int .Values.securityContext.runAsUser) 0 }}
{{- $home := ternary "/root" "/" $isRoot }}
{{- range $mounts }}
  {{- if and (contains "/.cache/" (print .mountPath "/")) (not (hasPrefix "/root/" .mountPath)) }}
    {{- $home = splitList "/.cache" .mountPath | first | default "/" }}
  {{- else if not $isRoot }}
    {{- $home = regexFind "^/home/[^/]+" .mountPath | default $home }}
  {{- end }}
{{- end }}
{{- $home = get $given "HOME" | default $home }}
{{- $usual := get $given "XDG_CACHE_HOME" | default (print $home "/.cache") | clean }}

{{- /* The user's folders. An emptyDir does not count if there is a better place. */}}
{{- $passedOver := list }}
{{- range .Values.pod.volumes }}
  {{- if and $cache.volume (hasKey . "emptyDir") }}{{ $passedOver = append $passedOver .name }}{{ end }}
{{- end }}
{{- $theirs := list }}
{{- $ours := "/vllm-supervisor-cache" }}
{{- $folder := $ours }}
{{- range $mounts }}
  {{- if not (has .name $passedOver) }}
    {{- $path := print (clean .mountPath) "/" }}
    {{- $theirs = append $theirs $path }}
    {{- if and (hasPrefix $path (print $usual "/")) (not .readOnly) (not $cache.volume) }}
      {{- $folder = $usual }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* Each has its variable, its folder here, and the folder that it has without the variable. */}}
{{- /* Not TRITON_CACHE_DIR, which would keep vLLM from putting kernels beside their graphs. */}}
{{- $caches := list
  (list "VLLM_CACHE_ROOT" "vllm" (print $usual "/vllm"))
  (list "FLASHINFER_WORKSPACE_BASE" "flashinfer" (print $home "/.cache/flashinfer"))
  (list "TRTLLM_DG_CACHE_DIR" "tensorrt_llm" (print $home "/.tensorrt_llm"))
  (list "TRITON_HOME" "triton" (print $home "/.triton"))
  (list "TORCHINDUCTOR_CACHE_DIR" "torchinductor" "/tmp/torchinductor_root")
  (list "TILELANG_CACHE_DIR" "tilelang" (print $home "/.tilelang"))
  (list "HUMMING_CACHE_DIR" "humming/cache" (print $home "/.humming"))
  (list "HUMMING_TMP_DIR" "humming/tmp" (print $home "/.humming"))
  (list "CUDA_CACHE_PATH" "cuda" (print $home "/.nv"))
}}
{{- if $cache.volume }}
  {{- $caches = append $caches (list "HF_HOME" "huggingface" (print $usual "/huggingface")) }}
{{- end }}

{{- $variables := dict }}
{{- range $caches }}
  {{- $default := print (clean (last .)) "/" }}
  {{- $isKept := false }}
  {{- range $theirs }}{{ $isKept = or $isKept (hasPrefix . $default) (hasPrefix $default .) }}{{ end }}
  {{- if not $isKept }}{{ $_ := set $variables (first .) (print $folder "/" (index . 1)) }}{{ end }}
{{- end }}

{{- if and $variables (dig "enabled" true $cache) }}
variables: {{ toJson $variables }}
  {{- if eq $folder $ours }}
mountPath: {{ $ours }}
volume: {{ $cache.volume | default (dict "emptyDir" dict) | toJson }}
  {{- end }}
{{- end }}
{{- end }}
