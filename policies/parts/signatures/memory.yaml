# Too little GPU memory, host memory, shared memory or disk.
version: 1
extends: []

signatures:
  # --- GPU memory ---

  # PyTorch's warning "memory allocation failed with OOM" is followed by a retry, and is not here.
  gpu-oom:
    match:
      - '\b(CUDA|HIP|XPU|NPU) out of memory'
      - '\btorch\.(cuda\.)?OutOfMemoryError\b'
      - '(?i)\b(cuda|hip)( driver| runtime)? error:? out of memory'
      - '(?i)\b(cuda|hip) (failure( \d+)?|error \S+:\d+) .out of memory' # NCCL, custom all-reduce
      - 'Triton Error \[(CUDA|HIP)\]:.*out of memory'
      - '\b(cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory)\b'
      - 'HSA_STATUS_ERROR_OUT_OF_RESOURCES'
      - 'Failed to CUDA [cm]alloc (async )?\d+ bytes' # NCCL
    cause: gpu-oom

  gpu-library-cannot-allocate:
    match:
      - '\b(CUBLAS|CUDNN|CUSOLVER|HIPBLAS)_STATUS_ALLOC_FAILED'
      - 'CUBLAS_STATUS_NOT_INITIALIZED when calling .?cublasCreate'
      # On MIG and Jetson, PyTorch fails while it composes its out-of-memory message.
      - 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at .*CUDACachingAllocator'
    cause: gpu-oom
    yields_to: [cuda-illegal-access]

  warm-up-oom:
    match: '(?i)out of memory (occurred when|while) warming up'
    cause: gpu-oom
    ladder: [fewer-sequences, lower-utilization, enforce-eager]
    advice: The warm-up runs the largest batch that the flags allow, and that does not fit.

  weights-do-not-fit:
    match:
      - 'Failed to load model - not enough GPU memory'
      - "the model is too large for the current device's HBM"
    cause: gpu-oom
    restart: last
    ladder: []
    advice: &weights-advice >-
      The weights do not fit. Use more GPUs or a quantized checkpoint, or set --cpu-offload-gb.
      Check that no other process holds GPU memory.

  oom-while-creating-weights: # only some versions say so themselves, and none from 0.35
    match: '\b(CUDA|HIP) out of memory'
    after: ', in (create_weights|load_weights|process_weights_after_loading|load_model)$'
    cause: gpu-oom
    restart: last
    ladder: []
    advice: *weights-advice

  context-exceeds-kv-cache:
    match:
      - 'To serve at least one request with(.*maximum model length is (?P<max_len>\d+))?'
      - 'the estimated maximum model length is (?P<max_len>\d+)'
      - 'tokens that can be stored in KV cache( \((?P<max_len>\d+)\))?'
    cause: kv-cache-too-small

  no-room-for-kv-cache:
    match:
      - 'No available memory for the cache blocks'
      - 'Cannot auto-fit max_model_len: not enough'
      - 'leaving none for the KV cache'
      - 'Externally held weights on device .* exceed the desired'
      - 'GiB is available for the KV cache\. Reduce mm_ipc_gpu_memory_gb'
    cause: kv-cache-too-small
    restart: last
    ladder: [raise-utilization, smaller-batches, enforce-eager]
    advice: >-
      The weights and the working memory leave no room for a KV cache. If no remedy makes enough,
      use more GPUs or a quantized checkpoint.

  mamba-cache-too-small:
    match: 'exceeds available Mamba cache blocks(.*to at most (?P<max_seqs>\d+))?'
    cause: kv-cache-too-small
    ladder: [fitting-sequences, raise-utilization]
    advice: &mamba-advice Each sequence needs one Mamba cache block. Set a lower --max-num-seqs.

  mamba-cache-asserted: # before vLLM checked it
    match: '\bAssertionError\b'
    after: 'assert num_cache_lines >= batch'
    cause: kv-cache-too-small
    ladder: [fewer-sequences, raise-utilization]
    advice: *mamba-advice

  gpu-memory-busy:
    match:
      - "on startup is less than (desired [GC]PU memory|the engine's budget)"
      - '\((?P<free_memory>[\d.]+)/(?P<total_memory>[\d.]+) GiB\) on startup is less than desired'
      - 'ValueError: Free memory on device'
      - 'on kv cache allocation is less than requested memory' # the CPU backend
    cause: gpu-memory-busy

  gpu-memory-changed-while-profiling:
    match: 'Error in memory profiling'
    cause: gpu-memory-busy
    restart: first
    ladder: []
    advice: >-
      Another process freed GPU memory while vLLM measured it. Start servers that share a GPU one
      after the other.

  # The GPU is full, and next to none of it is ours.
  oom-beside-another-process:
    match: 'out of memory.* of which [\d.]+ (bytes|KiB|MiB) is free.*Of the allocated memory [\d.]+ (bytes|KiB|MiB) is allocated by PyTorch'
    cause: gpu-memory-busy
    ladder: []

  gpu-held-exclusively:
    match:
      - 'CUDA-capable device(s are|\(s\) is/are) busy or unavailable'
      - 'exclusive-thread device already in use'
    cause: gpu-memory-busy
    yields_to: [gpu-hardware-fault]
    restart: first
    ladder: []
    advice: The GPU takes no further process. Check its compute mode and its users with nvidia-smi.

  # --- Host memory ---

  kernel-oom-killer:
    match:
      - '(?i)out of memory: Kill(ed)? process (?P<pid>\d+)'
      - 'invoked oom-killer|oom-kill:constraint='
    cause: host-oom
    yields_to: [jit-build-killed]

  container-oom-killed:
    match:
      - '\bOOMKilled("?[:=] ?true|"?,?$|"?[ ,)])' # not Docker's "OOMKilled": false
      - "Failed with result 'oom-kill'|has been killed by the OOM killer" # systemd
      - 'Detected \d+ oom[-_]kill event' # Slurm
    cause: host-oom

  # Ray's guess "the process was killed by the OOM killer" comes with every death, and is not here.
  ray-memory-monitor:
    match:
      - 'killed due to (the node running low on memory|memory pressure)'
      - '\bray\.exceptions\.OutOfMemoryError\b'
    cause: host-oom

  host-allocation-failed:
    match:
      - "DefaultCPUAllocator: (can't allocate|not enough) memory"
      - '\[Errno 12\] Cannot allocate memory'
      - 'Cannot allocate memory \((os error )?12\)'
      - '(Error: |what\(\): +|instance of .)std::bad_alloc'
      - '^(\[rank\d+\]: )?MemoryError$|MemoryError: Unable to allocate'
      - "The container's memory or hugetlb limit is too small"
    cause: host-oom

  # Where the GPU shares the host's memory. The driver also says so in starts that succeed.
  driver-out-of-memory:
    match: 'NVRM: .*\bNV_ERR_NO_MEMORY\b'
    cause: host-oom
    circumstantial: true
    ladder: [lower-utilization]
    advice: The GPU's driver found no memory. If the GPU shares the host's, leave more of it free.

  # --- Disk and /dev/shm ---

  disk-full:
    match:
      - 'No space left on device'
      - 'Disk quota exceeded'
      - '\bray\.exceptions\.OutOfDiskError\b'
      - 'low on resource: ephemeral-storage|ephemeral local storage usage exceeds' # Kubernetes
    cause: disk-full
    yields_to: [shm-too-small]

  storage-failure:
    match: '\bOSError: \[Errno (5|30|107|116)\] ' # I/O error, read-only, FUSE gone, stale NFS handle
    cause: storage-failure
    yields_to: [model-access, disk-full, compile-cache-corrupt]

  shm-too-small:
    match:
      - 'Insufficient space in /dev/shm'
      - 'No space left on device.*(/dev/shm|/psm_)|/dev/shm.*No space left on device'
      - 'unable to (write to file|resize file|allocate shared memory\(shm\) for file) </torch_'
      - 'insufficient shared memory \(shm\)'
    cause: shm-too-small

  nccl-shm-too-small:
    match:
      - 'failed to extend /dev/shm/[nr]ccl-'
      - 'Error while creating shared memory segment'
      - 'NCCL WARN .*posix_fallocate failed'
    cause: shm-too-small

  # A full /dev/shm shows as SIGBUS when a page is first written.
  bus-error:
    match:
      - '(^|\d +|Fatal Python error: )Bus error( +\(core dumped\)|$| +\S*(vllm|python))'
      - 'Caught signal 7 \(Bus error' # UCX
      - 'SIGBUS received at time' # Ray
    cause: shm-too-small
    restart: first
    advice: >-
      A bus error usually means that /dev/shm is full: enlarge it. A model file that changed or
      became unreachable while it was mapped gives one too.
