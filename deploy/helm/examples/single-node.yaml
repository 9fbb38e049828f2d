# One pod with two GPUs. Add the two images; see docs/kubernetes.md.
vllm:
  model: Qwen/Qwen3-8B
  args: [--tensor-parallel-size=2]
  env:
    - name: HF_TOKEN
      valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}
  volumeMounts:
    - {name: cache, mountPath: /root/.cache}
  resources:
    limits: {nvidia.com/gpu: 2}

pod:
  volumes:
    # Models and compiled kernels, for as long as the pod lives. To keep them longer, set
    # cache.volume.
    - {name: cache, emptyDir: {}}
