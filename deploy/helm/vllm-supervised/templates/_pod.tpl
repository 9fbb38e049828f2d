{{- define "vllm-supervised.labels" -}}
app.kubernetes.io/name: vllm-supervised
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The supervisor's containers write to their volumes only. */}}
{{- define "vllm-supervised.readOnly" -}}
{{ set (deepCopy .Values.securityContext) "readOnlyRootFilesystem" true | toYaml }}
{{- end }}

{{/* A pod template. Takes the chart's context with a `role`: server, or in a group also worker. */}}
{{- define "vllm-supervised.pod" -}}
{{- $vllm := .Values.vllm }}
{{- $supervisor := .Values.supervisor }}
{{- $nodes := int .Values.group.nodes }}
{{- $group := gt $nodes 1 }}
{{- $worker := eq .role "worker" }}
{{- $rank := ternary "$(LWS_WORKER_INDEX)" "0" $worker }}

{{- $sidecarContext := include "vllm-supervised.readOnly" . | fromYaml }}
{{- if $supervisor.ptrace }}
  {{- $capabilities := $sidecarContext.capabilities | default dict }}
  {{- $_ := set $capabilities "add" (append ($capabilities.add | default list) "SYS_PTRACE" | uniq) }}
  {{- $_ = set $sidecarContext "capabilities" $capabilities }}
{{- end }}

{{- $cache := include "vllm-supervised.cache" . | fromYaml }}
{{- if $cache.variables }}
  {{- $paths := dict "configMapRef" (dict "name" (print .Release.Name "-cache-paths")) }}
  {{- $vllm = set (deepCopy $vllm) "envFrom" (prepend ($vllm.envFrom | default list) $paths) }}
{{- end }}

{{- $labels := include "vllm-supervised.labels" . | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/component" .role }}
{{- $annotations := dict "kubectl.kubernetes.io/default-container" "vllm" }}
{{- /* Service links would give a Service named vllm the variable VLLM_PORT, which vLLM reads. */}}
{{- $spec := dict "automountServiceAccountToken" false "enableServiceLinks" false -}}

metadata:
  labels: {{- merge $labels .Values.pod.labels | toYaml | nindent 4 }}
  annotations: {{- mergeOverwrite $annotations .Values.pod.annotations | toYaml | nindent 4 }}
spec:
  {{- mergeOverwrite $spec .Values.pod.spec | toYaml | nindent 2 }}
  shareProcessNamespace: true
  initContainers:
    - name: place-launcher
      image: {{ $supervisor.image | quote }}
      command: [vllm-supervisor, place-launcher, /vllm-supervisor]
      securityContext: {{- include "vllm-supervised.readOnly" . | nindent 8 }}
      resources: {{- toYaml $supervisor.resources | nindent 8 }}
      volumeMounts:
        - {name: launcher, mountPath: /vllm-supervisor}
    - name: supervisor
      restartPolicy: Always
      image: {{ $supervisor.image | quote }}
      command: [vllm-supervisor, run]
      args:
        - --sidecar=/vllm-supervisor
        - --listen=0.0.0.0:9847
        - --name={{ .Release.Name }}
        - --policy=/etc/vllm-supervisor/policy.yaml
        - --watch-policy
        {{- if $supervisor.observe }}
        - --observe
        {{- end }}
        {{- if $group }}
        - --group-secret=/etc/vllm-supervisor-group/secret
        - --nnodes={{ $nodes }}
        - --node-rank={{ $rank }}
        - --leader=$(LWS_LEADER_ADDRESS)
        {{- end }}
      env:
        - {name: STATE_DIRECTORY, value: /var/lib/vllm-supervisor}
        {{- with $supervisor.env }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {name: supervisor, containerPort: 9847}
        {{- if and $group (not $worker) }}
        - {name: group, containerPort: 9848}
        {{- end }}
      {{- if not $supervisor.observe }}
      readinessProbe:
        httpGet: {path: /ready, port: 9847}
        periodSeconds: 1
        timeoutSeconds: 3
        failureThreshold: 2
      {{- end }}
      {{- /* Patient enough for a start too: a startup probe would only delay readiness. */}}
      livenessProbe:
        httpGet: {path: /healthz, port: 9847}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      securityContext: {{- toYaml $sidecarContext | nindent 8 }}
      resources: {{- toYaml $supervisor.resources | nindent 8 }}
      volumeMounts:
        - {name: launcher, mountPath: /vllm-supervisor}
        - {name: shm, mountPath: /dev/shm}
        - {name: state, mountPath: /var/lib/vllm-supervisor}
        - {name: supervisor-tmp, mountPath: /tmp}
        {{- /* The whole folder: a subPath would never see a change. */}}
        - {name: policy, mountPath: /etc/vllm-supervisor, readOnly: true}
        {{- if $group }}
        - {name: group-secret, mountPath: /etc/vllm-supervisor-group, readOnly: true}
        {{- end }}
        {{- with $supervisor.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  containers:
    {{- /* No liveness probe: the kubelet would restart what the supervisor is waiting for or mending. */}}
    - name: vllm
      image: {{ $vllm.image | quote }}
      command: [python3, /vllm-supervisor/launcher.py, vllm, serve]
      args:
        - {{ $vllm.model | quote }}
        {{- if $worker }}
        - --headless
        {{- else }}
        - --host=0.0.0.0
        - --port={{ int $vllm.port }}
        {{- end }}
        {{- if $group }}
        - --nnodes={{ $nodes }}
        - --node-rank={{ $rank }}
        - --master-addr=$(LWS_LEADER_ADDRESS)
        {{- end }}
        {{- /* As JSON, since Helm would print 1048576 as 1.048576e+06. */}}
        {{- range $vllm.args }}
        - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
        {{- end }}
      {{- range $key, $value := pick $vllm "env" "envFrom" "lifecycle" "resources" }}
      {{- with $value }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if not $worker }}
      ports:
        - {name: http, containerPort: {{ int $vllm.port }}}
      {{- end }}
      {{- if $supervisor.observe }}
      {{- /* An observer's verdict must not steer traffic. */}}
      readinessProbe:
        httpGet: {path: /health, port: http}
      {{- end }}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: launcher, mountPath: /vllm-supervisor}
        - {name: shm, mountPath: /dev/shm}
        {{- with $cache.mountPath }}
        - {name: vllm-supervisor-cache, mountPath: {{ . }}}
        {{- end }}
        {{- with $vllm.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: launcher
      emptyDir: {medium: Memory, sizeLimit: 32Mi}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ $vllm.shmSize }}}
    - name: state
      {{- with $supervisor.stateClaim }}
      persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: supervisor-tmp
      emptyDir: {}
    {{- with $cache.volume }}
    - name: vllm-supervisor-cache
      {{- toYaml . | nindent 6 }}
    {{- end }}
    - name: policy
      configMap:
        name: {{ .Values.policy.existingConfigMap | default (print .Release.Name "-policy") | quote }}
    {{- if $group }}
    - name: group-secret
      secret:
        secretName: {{ .Values.group.existingSecret | quote }}
        items: [{key: {{ .Values.group.secretKey | quote }}, path: secret}]
    {{- end }}
    {{- with .Values.pod.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
