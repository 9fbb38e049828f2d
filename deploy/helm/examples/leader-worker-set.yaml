# One server on two nodes with eight GPUs each. Add the two images; see docs/kubernetes.md.
#   kubectl create secret generic vllm-group --from-literal=secret="$(openssl rand -hex 32)"
group:
  nodes: 2
  existingSecret: vllm-group

vllm:
  model: Qwen/Qwen3-235B-A22B
  args: [--tensor-parallel-size=8, --pipeline-parallel-size=2]
  volumeMounts:
    - {name: cache, mountPath: /root/.cache}
  resources:
    requests: {cpu: 32, memory: 512Gi}
    limits: {memory: 512Gi, nvidia.com/gpu: 8}

# NCCL locks memory for InfiniBand and RoCE. The baseline Pod Security level refuses this
# capability, so leave it out if the nodes use TCP.
securityContext:
  capabilities: {add: [IPC_LOCK]}

pod:
  volumes:
    # Models and compiled kernels, for as long as the pod lives. To keep them longer, set
    # cache.volume.
    - {name: cache, emptyDir: {}}
