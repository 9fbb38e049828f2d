# See docs/kubernetes.md. The model and the two images are required.

replicas: 1  # pods, or groups of pods

vllm:
  image: ""
  model: ""
  # Further flags, one word an item, so that a fallback can edit them.
  args: []
  port: 8000
  env: []
  envFrom: []
  volumeMounts: []
  lifecycle: {}
  shmSize: 16Gi  # what is used of it counts towards the memory limit
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}

supervisor:
  image: ""  # built from deploy/Dockerfile
  observe: false
  ptrace: false  # for stacks without our plugin; the baseline Pod Security level refuses it
  stateClaim: ""  # a PersistentVolumeClaim, for remedies that outlive the pod
  env: []
  volumeMounts: []
  # No CPU limit: the pod is unready for as long as the sidecar takes to start.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

# Compiled kernels outlive vLLM's container: on your mount at ~/.cache, or else on an emptyDir.
cache:
  enabled: true
  # For kernels and models that outlive the pod, such as {persistentVolumeClaim: {claimName: NAME}}
  # or {hostPath: {path: /var/cache/vllm, type: DirectoryOrCreate}}.
  volume: {}

policy:
  # Text, not a map: Helm would drop each null, which in a policy removes a key.
  text: |
    version: 1
  files: {}  # name: text, for `extends`
  existingConfigMap: ""  # instead of both, with the key policy.yaml

# More than one node makes a LeaderWorkerSet instead of a Deployment.
group:
  nodes: 1
  existingSecret: ""
  secretKey: secret

monitoring:
  podMonitor: false
  interval: 5s
  rules: false  # they cover every release, so turn them on in one only
  runbookUrl: ""  # where your copy of docs/runbook.md can be read, for the links in alerts
  labels: {}  # by which your Prometheus selects monitors and rules

# For every container: the sidecar can signal and read only processes that are like its own.
securityContext:
  runAsUser: 0  # as in vLLM's image
  runAsGroup: 0
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

strategy: {}  # of the Deployment

pod:
  labels: {}
  annotations: {}
  volumes: []
  # Further fields of the pod's spec, such as nodeSelector, tolerations and runtimeClassName.
  spec:
    terminationGracePeriodSeconds: 60
