# Changes to a launch. One that costs only speed is automatic; any other needs `allow:`.
version: 1
extends: []

remedies:
  # Communication

  no-p2p:
    # Together: the variable alone has been seen to move the hang to a later phase.
    summary: Turn off GPU peer-to-peer transfers and the custom all-reduce.
    env: {NCCL_P2P_DISABLE: 1}
    flags: {--disable-custom-all-reduce: true}
    # The flag leaves these on, and each of them reads its peers' memory without NCCL.
    also_since: &other-all-reduces
      0.11:
        env: {VLLM_ALLREDUCE_USE_SYMM_MEM: 0}
      0.17:
        env: {VLLM_ALLREDUCE_USE_FLASHINFER: 0}
        remove_env: VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC # off unless it is set
        flags: {--compilation-config.pass_config.fuse_allreduce_rms: false}
    min_ranks: 2

  no-custom-all-reduce:
    summary: Use NCCL in place of vLLM's own all-reduce.
    flags: {--disable-custom-all-reduce: true}
    also_since: *other-all-reduces
    min_ranks: 2

  no-expandable-segments:
    summary: Turn off PyTorch's expandable segments, which cannot be shared between processes.
    compute:
      PYTORCH_CUDA_ALLOC_CONF: &not-expandable
        replace: {'expandable_segments:True': 'expandable_segments:False'}
      PYTORCH_HIP_ALLOC_CONF: *not-expandable
      PYTORCH_ALLOC_CONF: *not-expandable

  no-nvls:
    summary: Turn off NCCL's NVLink SHARP.
    env: {NCCL_NVLS_ENABLE: 0}
    min_ranks: 2

  no-cumem:
    summary: Turn off NCCL's cuMem allocator.
    env: {NCCL_CUMEM_ENABLE: 0}
    min_ranks: 2

  no-nccl-shm:
    summary: Keep NCCL out of /dev/shm.
    env: {NCCL_SHM_DISABLE: 1}
    min_ranks: 2

  spawn-workers:
    summary: Start workers as new processes, not as forks.
    env: {VLLM_WORKER_MULTIPROC_METHOD: spawn}

  smaller-tp:
    summary: Use fewer tensor-parallel ranks, so that the layers divide among them.
    compute:
      --tensor-parallel-size: {step_down: [32, 16, 8, 4, 2, 1], must_divide: true}
    tries: 3
    min_ranks: 2
    unless_flags: {--nnodes: '*'} # the other nodes would keep the old size

  # Graphs and scheduling

  piecewise-graphs:
    summary: Capture piecewise CUDA graphs only.
    flags: {--compilation-config.cudagraph_mode: PIECEWISE}
    since: 0.10.2
    unless_flags: # graphs or compilation are off already
      --enforce-eager: true
      --optimization-level: 0
      --compilation-config.mode: 0
      --compilation-config.cudagraph_mode: NONE

  enforce-eager:
    summary: Run without CUDA graphs or torch.compile.
    flags: {--enforce-eager: true}

  no-speculation:
    summary: Turn off speculative decoding.
    remove_flags:
      - --speculative-config
      - --spec-method
      - --spec-model
      - --spec-tokens
      - --speculative-model
      - --num-speculative-tokens

  no-async-scheduling:
    summary: Turn off asynchronous scheduling.
    flags: {--async-scheduling: false}
    since: 0.14 # on by default from here

  no-async-output:
    summary: Turn off asynchronous output processing.
    flags: {--disable-async-output-proc: true}
    since: 0.6
    before: 0.8 # V1, which has none, is the default engine from here

  no-prefix-cache:
    summary: Turn off the prefix cache.
    flags: {--enable-prefix-caching: false}
    since: 0.10

  plain-kv-cache:
    summary: Keep the KV cache in the model's own precision, in which it holds fewer tokens.
    remove_flags: [--kv-cache-dtype]

  # Kernels

  fewer-build-jobs:
    summary: Compile kernels with fewer jobs at a time, which needs less host memory.
    compute: {MAX_JOBS: {step_down: [4, 2, 1]}}
    tries: 3

  no-compile-cache:
    summary: Compile afresh, and leave the compile cache as it is.
    env: {VLLM_DISABLE_COMPILE_CACHE: 1}
    since: 0.6.5

  no-flashinfer-sampler:
    summary: Sample without FlashInfer.
    env: {VLLM_USE_FLASHINFER_SAMPLER: 0}
    since: 0.6

  no-flashinfer-autotune:
    summary: Skip FlashInfer's autotuning.
    flags: {--enable-flashinfer-autotune: false}
    since: 0.18
    unless_flags: {--kernel-config.enable_flashinfer_autotune: '*'} # vLLM refuses the two together

  triton-attention:
    summary: Use the Triton attention backend.
    flags: {--attention-backend: TRITON_ATTN}
    since: 0.14
    unless_flags: {--attention-config.backend: '*'} # vLLM refuses the two together

  triton-gdn-prefill:
    summary: Use the Triton kernel for gated delta net prefill.
    flags: {--gdn-prefill-backend: triton}
    since: 0.18.1
    only_models: '(?i)qwen3[-_.]?(next|[5-9]([^b.]|$))'

  triton-moe:
    summary: Use the Triton kernels for the mixture of experts.
    flags: {--moe-backend: triton}
    since: 0.17

  no-deep-gemm:
    summary: Multiply matrices without DeepGEMM.
    env: {VLLM_USE_DEEP_GEMM: 0}
    since: 0.8.5 # the oldest that was checked

  no-aiter-moe:
    summary: Run the mixture of experts without AITER.
    env: {VLLM_ROCM_USE_AITER_MOE: 0}
    since: 0.8.5 # the oldest that was checked

  no-aiter-fp4-bmm:
    summary: Turn off AITER's FP4 batched multiplication.
    env: {VLLM_ROCM_USE_AITER_FP4BMM: 0}
    since: 0.15

  no-aiter:
    summary: Run without any of AITER's kernels.
    env: {VLLM_ROCM_USE_AITER: 0}
    since: 0.8.5 # the oldest that was checked

  # GPU memory

  smaller-batches:
    summary: Halve the tokens in a batch.
    compute: {--max-num-batched-tokens: {multiply: 0.5, min: 512}}
    tries: 2

  fewer-sequences:
    summary: Halve the requests in a batch.
    compute: {--max-num-seqs: {multiply: 0.5, default: 256, min: 4}}
    tries: 2

  fitting-sequences:
    summary: Batch only as many requests as vLLM says that the cache holds.
    compute: {--max-num-seqs: {captured: max_seqs, min: 1}}

  fitting-batches:
    summary: Let a batch hold as many tokens as vLLM says that one block needs.
    compute: {--max-num-batched-tokens: {captured: block_tokens, min: 1}}

  lower-utilization:
    summary: Leave more of the GPU's memory free.
    compute:
      --gpu-memory-utilization:
        add: -0.05
        default: 0.9
        default_since: {0.32: 0.92} # 0.35 allows 1.0, but takes it only as the cache grows
        min: 0.1
        max_share: {part: free_memory, whole: total_memory, less: 0.02}
    unless_flags: &fixed-cache {--kv-cache-memory-bytes: '*'} # it overrules the share

  raise-utilization:
    summary: Give vLLM more of the GPU's memory.
    compute:
      --gpu-memory-utilization:
        add: 0.05
        default: 0.9
        default_since: {0.32: 0.92, 0.35: 1.0}
        former_default_with: # 1.0 needs the extensible KV cache
          --enable-extensible-kv-cache: false
          --enable-elastic-ep: true
          --kv-transfer-config: '*' # it depends on the connector and the host
        max: 0.95
    tries: 2
    unless_flags: *fixed-cache

  # The host

  no-mm-cache:
    summary: Process each image or sound afresh, without the multimodal cache.
    flags: {--mm-processor-cache-gb: 0}
    since: 0.10.1

  fewer-threads:
    summary: Keep the libraries' pools of threads small.
    compute:
      OMP_NUM_THREADS: {step_down: 1} # vLLM's own choice for its workers may be less than 4
      OPENBLAS_NUM_THREADS: {step_down: 1}
      RAYON_NUM_THREADS: {step_down: [4, 1]} # the tokenizers
      TOKIO_WORKER_THREADS: {step_down: [4, 1]} # downloads
    tries: 2

  name-the-user:
    summary: Give a name to a user that the image does not know.
    env: {USER: vllm}

  wsl-pinned-memory:
    summary: Let vLLM use pinned memory under WSL 2.
    env: {VLLM_WSL2_ENABLE_PIN_MEMORY: 1}

  # Containers

  larger-shm:
    summary: Give the container a larger /dev/shm. It takes memory only as it is used.
    container: {shm_size: 16GiB}

  host-ipc:
    summary: Let the container use the host's /dev/shm, and all else that is shared there.
    container: {ipc: host}
    needs_allow: true

  roll-back-image:
    summary: Go back to the last image that served.
    container: {image: last-served}
    needs_allow: true

  # These change what clients get.

  shorten-context:
    summary: Shorten the context to vLLM's estimate of what fits.
    compute: {--max-model-len: {captured: max_len, min: 128}}
    tries: 2
    needs_allow: true

  text-only:
    summary: Serve a multimodal model for text only.
    flags: {--language-model-only: true}
    since: 0.18
    needs_allow: true

  half-precision:
    summary: Compute in float16, which changes outputs slightly.
    flags: {--dtype: half}
    needs_allow: true
