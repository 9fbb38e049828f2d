# Devices, drivers, ports, the command line and the user.
version: 1
extends: []

signatures:
  # --- The command line ---

  argparse-error:
    match:
      - '^(vllm( serve)?|\S*api_server(\.py)?|python\S* -m vllm\S*): error: '
      - ': error: (unrecognized arguments|ambiguous option|the following arguments are required)'
      - ': error: argument (-\S+|\w+): '
    cause: bad-arguments

  # Not ModelConfig or VllmConfig: pydantic reports a model's own faults under those names.
  invalid-config-value:
    match: 'validation errors? for (Cache|Scheduler|Parallel|LoRA|Compilation|KVTransfer)Config'
    cause: bad-arguments
    yields_to: [cuda-device-mismatch, tp-shape-mismatch, ray-placement-stuck, unsupported-gpu]

  conflicting-arguments:
    match:
      - 'max_num_batched_tokens \(\d+\) (is smaller than max_model_len|must be greater than or)'
      - 'GPU memory utilization must be less than'
      - 'Too large swap space'
      - 'Unknown quantization method: '
      - 'does not match the quantization method specified in the .quantization. argument'
      - 'is not supported for quantization method \S+ Supported dtypes'
      - 'Selected backend \S+ is not valid for this configuration'
      - 'Pipeline parallelism is not supported for this model'
      - 'Error: --enable-auto-tool-choice requires'
      - 'invalid (tool call|reasoning) parser: '
      - 'Invalid data-parallel launch options'
      - 'Error: .*you should provide the model as a positional argument'
      - 'Config file must be of a yaml/yml type'
      - 'VLLM_USE_V2_MODEL_RUNNER=\S+ is no longer supported'
      - 'VLLM_PORT \S+ appears to be a URI'
    cause: bad-arguments
    yields_to: [unsupported-gpu]

  argument-file-missing:
    match:
      - 'The supplied chat template .*(looks like a file path|appears path-like)'
      - 'Unable to read the config file at'
    cause: bad-arguments
    restart: last
    outside: true # its mount may be late
    advice: A file that a flag names is not there. Check its path and its mount.

  context-longer-than-model:
    match: 'is greater than the derived max_model_len( \(\w+=(?P<max_len>\d+))?'
    cause: bad-arguments
    ladder: [shorten-context]
    advice: The context cannot be longer than the model's own limit, which the message gives.

  batch-smaller-than-block:
    match: 'block_size \((?P<block_tokens>\d+)\) must be <= max_num_batched_tokens'
    cause: bad-arguments
    ladder: [fitting-batches]
    advice: A model with Mamba layers has large blocks, and a batch must hold one.

  remote-code-not-trusted:
    match:
      - 'contains custom code which must be executed'
      - 'Please (pass the argument|set the option) .trust_remote_code=True'
      - 'requires you to execute the \w+ file in that repo'
    cause: bad-arguments
    advice: This model runs its own code. If you trust it, pass --trust-remote-code.

  # --- The API server ---

  metrics-middleware-fails:
    match: "^AttributeError: '_IncludedRouter' object has no attribute 'path'"
    cause: requests-failing
    per_request: true
    restart: last
    advice: Install fastapi below 0.137, or prometheus-fastapi-instrumentator 8.0.2 or later.

  # --- Ports ---

  port-in-use:
    match:
      - '\[Errno 98\] |\[Errno 48\] Address already in use'
      - 'ZMQError: Address already in use'
      - 'Address already in use \(os error 98\)' # the Rust frontend
      - 'port is already allocated|bind: address already in use' # Docker
    cause: port-in-use

  rendezvous-port-in-use:
    match:
      - 'The server socket has failed to listen on any local network address'
      - 'DistNetworkError: .*EADDRINUSE'
    cause: port-in-use
    restart: first
    advice: >-
      The ranks' meeting port was taken. vLLM picks another at each start, unless VLLM_PORT fixes
      it.
    advice_with: {--master-port: Choose another --master-port.}

  network-unreachable:
    match:
      - '(Error|gaierror): .*\[Errno (-2|-3|99|101|113)\] ' # no name, no DNS, no such address, no route
      - '\bbotocore\.exceptions\.(EndpointConnection|ConnectTimeout|ReadTimeout)Error: '
    cause: network-unreachable
    yields_to: [model-access, gloo-connect-failed, ray-placement-stuck]

  # --- Which GPUs there are ---

  no-gpu-visible:
    match:
      - 'No (CUDA|HIP) GPUs are available'
      - 'no (CUDA|ROCm)-capable device is detected|\b(cuda|hip)ErrorNoDevice\b'
      - 'Failed to infer device type'
      - 'Current node has no \w+ available' # Ray
      - 'Error: 0 active drivers' # Triton
      - 'could not select device driver .* with capabilities' # Docker
    cause: cuda-device-mismatch
    yields_to: [cuda-driver-mismatch, gpu-hardware-fault]
    outside: true
    advice: >-
      No GPU is visible. Check nvidia-smi or rocm-smi, CUDA_VISIBLE_DEVICES and, in a container,
      that the GPUs are passed in.

  too-few-gpus:
    match:
      - 'is larger than the number of available GPUs'
      - 'must be less than or equal to the number of visible devices'
      - 'exceeds the number of visible \w+ devices'
      - 'please set tensor_parallel_size (\(\d+\) )?to less than max local gpu count'
      - 'local[ _]rank \d+ is out of bounds'
    cause: cuda-device-mismatch
    advice: >-
      The parallel sizes need more GPUs than are visible. Lower them, or check
      CUDA_VISIBLE_DEVICES.

  no-gpu-counted:
    match: 'is larger than the number of available GPUs \(0\)'
    cause: cuda-device-mismatch
    outside: true

  invalid-device:
    match:
      - 'invalid device ordinal|\b(cuda|hip)ErrorInvalidDevice\b'
      - 'AssertionError: Invalid device id'
      - 'Duplicate GPU detected|Multiple Ranks are using the same GPU' # NCCL
      - 'CUDA_VISIBLE_DEVICES is set to empty string'
      - 'nvidia-container-cli: device error'
    cause: cuda-device-mismatch

  # CUDA_VISIBLE_DEVICES changed after PyTorch had counted the devices.
  stale-device-count:
    match: 'device >= 0 && device < num_gpus'
    cause: cuda-device-mismatch
    restart: first
    advice: Check CUDA_VISIBLE_DEVICES. With Ray, restart Ray too, with the same value.

  cuda-used-before-fork:
    match:
      - 'Cannot re-initialize CUDA in forked subprocess'
      - 'CUDA error: initialization error'
    cause: cuda-device-mismatch
    ladder: [spawn-workers]
    advice: CUDA was used before the workers were forked. Set VLLM_WORKER_MULTIPROC_METHOD=spawn.

  # --- The driver ---

  driver-too-old:
    match:
      - 'The NVIDIA driver on your system is too old'
      - 'CUDA driver version is insufficient|\b(cuda|hip)ErrorInsufficientDriver\b'
      - 'PTX was compiled with an unsupported toolchain|cudaErrorUnsupportedPtxVersion'
      - 'API call is not supported in the installed CUDA driver'
      - 'unsatisfied condition: cuda>=' # the NVIDIA container toolkit
    cause: cuda-driver-mismatch
    advice: Update the NVIDIA driver, or use a build of vLLM for an older CUDA.

  driver-parts-differ:
    match:
      - 'unsupported display driver / cuda driver combination'
      - 'forward compatibility was attempted on non supported HW'
      - '(?i)driver/library version mismatch|NVMLError_LibRmVersionMismatch'
      - 'NVRM: API mismatch'
      - 'CUDA driver is a stub library'
    cause: cuda-driver-mismatch
    outside: true
    advice: >-
      The driver's library and kernel module differ. Reboot after a driver update; in a container,
      take CUDA's compat and stubs folders off the library path.

  driver-missing:
    match:
      - 'Found no NVIDIA driver on your system'
      - '(Import|OS)Error: libcuda\.so[.\d]*: cannot open shared object file'
      - "NVIDIA-SMI has failed because it couldn't communicate|NVMLError_DriverNotLoaded: "
    cause: cuda-driver-mismatch
    outside: true
    advice: No NVIDIA driver is loaded, or the container was started without GPUs.

  built-for-another-cuda:
    match:
      - 'ImportError: lib(cudart|cublas|cublasLt|nvrtc|amdhip64)\.so[.\d]*: cannot open shared'
      - 'ImportError: .*(undefined symbol: __nvJitLink|version libcudart\.so)'
      - 'Torch not compiled with CUDA enabled'
    cause: cuda-driver-mismatch
    advice: Install builds of vLLM and PyTorch for one and the same CUDA or ROCm version.

  driver-not-ready:
    match:
      - 'system not yet initialized|cudaErrorSystemNotReady'
      - 'CUDA unknown error - this may be due to'
      - 'CUDA driver initialization failed'
      - 'Failed to initialize NVML: Unknown Error'
    cause: cuda-driver-mismatch
    yields_to: [gpu-hardware-fault]
    restart: first
    outside: true
    advice: >-
      CUDA did not initialize. Check nvidia-smi and the nvidia_uvm module; with NVSwitches, the
      Fabric Manager must run and match the driver.

  # --- What the GPU can do ---

  no-kernel-for-gpu:
    match:
      - 'no kernel image is available'
      - '(?i)(cuda|hip) error.*(invalid device function|device kernel image is invalid)'
      - 'cudaErrorNoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu'
      - 'HSA_STATUS_ERROR_INVALID_ISA|rocBLAS error: Cannot read .*TensileLibrary'
      - 'No compiled [\w +]+ for (a compute capability|CUDA device capability|SM )'
      - 'No supported CUDA architectures found' # FlashInfer
    cause: unsupported-gpu
    advice: This build has no kernels for this GPU. Use an image or a wheel that is built for it.

  gpu-too-old:
    match:
      - 'FlashAttention only supports Ampere GPUs or newer'
      - 'FlashInfer (requires (GPUs with )?sm75|does not support compute capability)'
      - 'too old to be supported by the triton GPU compiler'
      - 'Error: Unsupported compute capability'
      - 'Selected backend \S+ is not valid .*compute capability not supported'
      - 'requires \.target sm_\d+ or higher' # ptxas
    cause: unsupported-gpu

  bfloat16-unsupported:
    match:
      - 'Bfloat16 is only supported on GPUs with compute capability'
      - "Feature '[\\w.]*bf16' requires \\.target sm_80"
    cause: unsupported-gpu
    ladder: [half-precision]
    advice: This GPU has no bfloat16. In float16 the outputs may change.

  quantization-unsupported:
    match:
      - 'is not supported for the current GPU|Quantization scheme is not supported for'
      - 'type fp8\w+ not supported in this architecture|fp8e4nv data type is not supported' # Triton
      - 'KV cache is not supported .* requires SM\d+'
      - '_scaled_mm is only supported on CUDA devices with compute capability'
    cause: unsupported-gpu
    advice: This GPU lacks that number format. Use a checkpoint in another one.
    advice_with: {--kv-cache-dtype: The format may be that of --kv-cache-dtype.}

  # With the exception's name, since Inductor's autotuner logs the same text and carries on.
  kernel-needs-more-shared-memory:
    match:
      - '(^|\]: |errors\.|autotuner\.)OutOfResources: out of resource'
      - "(Error: |error ')(No valid triton configs|out of resource: shared memory)"
    cause: unsupported-gpu
    advice: >-
      A Triton kernel needs more on-chip memory than this GPU has; /dev/shm is not involved. Try
      another attention backend or vLLM version.

  # --- Hardware ---

  gpu-memory-or-link-fault:
    match:
      - 'uncorrectable (ECC|NVLink) error (encountered|detected)'
      - 'Invalid access of peer GPU memory over nvlink or a hardware error'
      - '\b(cuda|hip)Error(ECCUncorrectable|ECCNotCorrectable|NvlinkUncorrectable)'
      - 'CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE'
      - 'amdgpu.* [1-9]\d* (new )?uncorrectable hardware errors? detected'
    cause: gpu-hardware-fault

  gpu-lost:
    match:
      - 'fallen off the bus'
      - 'GPU is lost|GPU requires reset|NVMLError_(GpuIsLost|ResetRequired)'
      - 'Unable to determine the device handle for GPU'
      - 'NVRM: .*RmInitAdapter failed'
    cause: gpu-hardware-fault

  # 48, 64, 94, 95, 140: memory. 62, 119, 120, 143: firmware. 74, 149: NVLink. 79: off the bus.
  xid-hardware:
    match:
      - 'NVRM: Xid \([^)]*\): (48|62|64|74|79|94|95|119|120|140|143|149)\b'
      - 'NVRM: Xid \([^)]*\): 154,.*(Reset|Reboot) Required\)$'
      - 'SXid \([^)]*\): \d+, Fatal' # NVSwitch
    cause: gpu-hardware-fault

  # --- Other programs, and vLLM's own patience ---

  # LMCache opens vLLM's KV cache through PyTorch's handles, and fails in its own log.
  torch-ipc-mismatch:
    match:
      - 'share?able handle from a future version of torch'
      - 'unexpected or illformed shareable handle type'
    cause: torch-ipc-mismatch
    companion: true

  engine-start-timeout:
    match:
      - 'Timed out waiting for (engines to send|engine core processes to start)'
      - "RPCServer didn't reply within"
    cause: startup-stall
    second_hand: true
    advice: If loading is only slow, raise VLLM_ENGINE_READY_TIMEOUT_S.

  data-parallel-start-timeout:
    match:
      - 'Did not receive response from front-end process within'
      - 'DP Coordinator process failed to report ZMQ addresses'
    cause: startup-stall
    outside: true
    restart: first
    ladder: []
    advice: Check that the first node is up.
    advice_with: {--data-parallel-address: Check --data-parallel-address and its RPC port.}
