# GPU kernels that cannot be built, loaded, launched or captured, or that do not fit the shapes.
version: 1
extends: []

signatures:
  # First, so that any more telling message on the same line wins.
  exception-in-compile-cache:
    match:
      - '\b(JSONDecodeError|UnpicklingError|EOFError|SyntaxError): '
      - 'FileNotFoundError: .*\.(json|py|so|cubin|ptx|ttir|ttgir|llir|best_config)\W*$'
      - 'Stale file handle'
    after: 'triton/(runtime/cache|compiler/compiler)\.py|_inductor/(codecache|standalone_compile|runtime/\w*cache)\.py|vllm/compilation/(caching|compiler_interface)\.py|in initialize_cache$'
    cause: compile-cache-corrupt

  # --- Kernel libraries that refuse. A fault of the build or the GPU on the same line wins. ---

  deep-gemm-refused:
    match:
      - 'Assertion error \(\S*csrc/\S+\.[ch]pp:\d+\)'
      - 'Error: DeepGEMM (backend )?is (not available|unavailable)'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-deep-gemm]
    advice: DeepGEMM does not support this. Models with sparse attention cannot do without it.

  aiter-refused:
    match:
      - 'Unsupported kernel config for moe heuristic dispatch'
      - 'Error: wrong! device_gemm with the specified compilation parameters does not support'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-aiter-moe, no-aiter]

  aiter-fp4-refused:
    match: 'Error: .*MXFP4 quantization is not supported on gfx'
    cause: kernel-backend-failed
    restart: while-serving
    ladder: [no-aiter-fp4-bmm, no-aiter]

  # --- Builds at run time ---

  ninja-failed:
    match:
      - 'CalledProcessError: Command .\[.[^,]*\bninja.[,\]]'
      - 'Ninja build failed'
      - 'ninja: build stopped'
      - '^FAILED: (\[code=\d+\] )?\S+\.(o|so)\b'
      - "Error building extension '"
      - '\[aiter\] build \[?\w+\]? .*failed|failed jit build \[' # AMD's AITER
    cause: jit-build-failed
    yields_to: &behind-failed-builds [jit-build-killed, disk-full, unsupported-gpu]

  flashinfer-sampler-build-failed:
    match:
      - 'CalledProcessError: Command .\[.[^,]*\bninja.,.*/sampling[^\w.-]'
      - '^FAILED: (\[code=\d+\] )?(\S*/)?sampling/'
      - "Error building extension 'sampling'"
    cause: jit-build-failed
    yields_to: *behind-failed-builds
    ladder: [no-flashinfer-sampler]
    advice: FlashInfer's sampler did not build. Point CUDA_HOME at a full CUDA toolkit.

  compiler-failed:
    match:
      - 'CalledProcessError: Command .\[.[^,]*\b(g?cc|[gc]\+\+|clang\+*|nvcc|hipcc)(-\d+)?.,'
      - '\b(CppCompileError|CUDACompileError): ' # Inductor
      - '\bnvcc (fatal|error) +: '
      - '(NVCC|NVRTC) (compilation failed|did not produce a valid)' # DeepGEMM
      - '\bnvcc (build )?failed\b'
      - 'nvrtc: error: |NVRTC_ERROR_COMPILATION'
    cause: jit-build-failed
    yields_to: *behind-failed-builds

  triton-compile-failed:
    match:
      - '\btriton\.compiler\.errors\.CompilationError\b'
      - 'PassManager::run failed'
      - 'Internal Triton PTX codegen error|PTXASError: |.ptxas. failed with error code'
      - '\bptxas(-\w+)? fatal +: '
    cause: jit-build-failed
    yields_to: *behind-failed-builds

  cuda-toolkit-missing:
    match:
      - 'Could not find nvcc'
      - '/(nvcc|hipcc): (not found|No such file)'
      - 'No such file or directory: .(\S*/)?(nvcc|hipcc|ptxas)\W*$'
      - 'Error: (nvcc (is required|not found)|Cannot find ptxas)'
      - '(CUDA|ROCM)_HOME environment variable is not set'
      - 'fatal error: (cuda|cublas|curand|cusparse|nvrtc|nv/|hip/)[\w./]*: No such file'
      # DeepGEMM
      - 'NVCC (compiler is not executable|version (must|should) be)'
      - 'Assertion error .*(not cuda_home\w*\.empty|exists\(nvcc_path)'
    cause: jit-build-failed
    advice: Kernels are compiled at run time. Install a full CUDA or ROCm toolkit; set CUDA_HOME.

  cuda-toolkit-too-old:
    match:
      - 'Unsupported gpu architecture .(compute|sm)_\d+'
      - "is not defined for option 'gpu-name'"
      - 'Unsupported \.version [\d.]+; current version is'
    cause: jit-build-failed
    advice: >-
      The CUDA toolkit is too old for this GPU. Point CUDA_HOME and TRITON_PTXAS_PATH at a newer
      one.

  build-tools-missing:
    match:
      - 'Failed to find C(\+\+)? compiler' # Triton
      - 'No working C\+\+ compiler found' # Inductor
      - 'Python\.h: No such file'
      - 'cannot execute .cc1(plus)?.'
      - 'Ninja is required to load C\+\+ extensions'
      - 'No such file or directory: .(\S*/)?(ninja|gcc|g\+\+)\W*$'
    cause: jit-build-failed
    ladder: [no-flashinfer-sampler, enforce-eager]
    advice: Kernels are compiled at run time. Install gcc, g++, ninja and Python's headers.

  libcuda-not-linkable:
    match:
      - 'cannot find -lcuda(rt)?\b'
      - 'libcuda\.so cannot found' # Triton, sic
    cause: jit-build-failed
    advice: The linker cannot find CUDA's libraries. Add their folder to LIBRARY_PATH.

  build-killed:
    match:
      - 'Command .\[.[^,]*\b(ninja|nvcc|hipcc|g?cc|[gc]\+\+).[,\]].*(status (9|137)\b|SIGKILL)'
      - 'FAILED: \[code=(9|137)\]'
      - 'nvcc error +: .* died due to signal 9\b'
      - 'Killed signal terminated program|internal compiler error: Killed'
      - '\bKilled +(\S*/)?(ninja|nvcc|cicc|ptxas|hipcc|c\+\+|g\+\+|gcc) '
      - 'Kill(ed)? process \d+ \((ninja|nvcc|cicc|ptxas|cudafe\+\+|cc1plus|clang\S*)\)'
      - '.ptxas. failed with error code -9\b'
      - 'clang\S*: error: unable to execute command: Killed'
      - 'cc1plus: out of memory|virtual memory exhausted|Catastrophic error: out of memory'
    cause: jit-build-killed

  # A shell says only "Killed". Inside a failed build that was a compiler; elsewhere, the server.
  killed-in-build:
    match: '^Killed$'
    cause: jit-build-killed
  killed-in-shell:
    match:
      - '^Killed$'
      - '\d+ Killed +(\S*/)?(vllm|python[\d.]*) '
    cause: host-oom
    yields_to: [jit-build-failed]
    second_hand: true # some versions kill themselves after an exception
    advice: SIGKILL ended the server. The kernel log tells whether the OOM killer sent it.

  # --- Caches of compiled code ---

  compile-cache-unreadable:
    match:
      - '(FileNotFound|OS|Import)Error: .*/(torch_compile_cache|torchinductor_\w+|\.triton/cache)/'
      - '(torch_compile_cache|torch_aot_compile)/.*(corrupt|truncated)'
      - 'Bytes object is corrupted, checksum does not match'
      - 'InductorError: (JSONDecodeError|UnpicklingError|EOFError)'
      - '^(\[rank\d+\]: )?JSONDecodeError: ' # Dynamo quotes a backend's error without its module
      - 'Compile cache file corrupted'
      - 'leading to a corrupted compilation artifact'
    cause: compile-cache-corrupt
    yields_to: [disk-full]

  kernel-cache-unreadable:
    match:
      - 'Corrupted JIT cache directory' # DeepGEMM
      - '/cached_ops/\S+\.so: (file too short|invalid ELF header)' # FlashInfer
    cause: compile-cache-corrupt
    ladder: []
    advice: Move the cache folder that the message names aside; it is built again.

  # These name no file, but the compile cache is what vLLM unpickles from disk.
  truncated-pickle:
    match:
      - '(^|\]: |Error: )(_pickle\.)?UnpicklingError: (pickle data was truncated|invalid load key)'
      - '(^|\]: |Error: )EOFError: Ran out of input'
    cause: compile-cache-corrupt
    yields_to: [disk-full]
    restart: first

  # --- Kernels that fail ---

  launch-failure:
    match:
      - 'unspecified launch failure'
      - 'an illegal instruction was encountered'
      - 'the launch timed out and was terminated'
      - 'too many resources requested for launch'
      - '(?i)(cuda|hip) error.*(invalid configuration argument|hardware stack error)'
      - '\b(cuda|hip)Error(LaunchFailure|IllegalInstruction|LaunchTimeout|LaunchOutOfResources)'
      - 'CUDA_ERROR_(LAUNCH_FAILED|ILLEGAL_INSTRUCTION)|HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION'
      - 'HW Exception by GPU node' # ROCm
    cause: cuda-launch-failure
    yields_to: [gpu-hardware-fault]

  # CUTLASS prints these and then traps.
  kernel-built-for-another-gpu:
    match:
      - 'Trying to use .* without CUTE_ARCH_\w+'
      - 'Arch conditional MMA instruction used without targeting'
    cause: cuda-launch-failure

  # These are also how an earlier fault on the same GPU surfaces.
  gpu-call-failed:
    match:
      - '\b(CUBLAS|CUDNN|HIPBLAS)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)'
      - '(CUDA|HIP)( driver)? error: (unknown error|invalid argument)'
      - 'Triton Error \[(CUDA|HIP)\]:.*invalid argument'
    cause: cuda-launch-failure
    yields_to: [cuda-illegal-access, gpu-oom, gpu-hardware-fault]

  illegal-access:
    match:
      - '(?i)illegal memory access (was )?encountered|error: an illegal memory access'
      - '(?i)(cuda|hip).*misaligned address'
      - 'operation not supported on global/shared address space'
      - '\b(cuda|hip)Error(IllegalAddress|MisalignedAddress)|CUDA_ERROR_ILLEGAL_ADDRESS'
      # ROCm
      - 'Memory access fault by GPU'
      - 'HSA_STATUS_ERROR_(MEMORY_APERTURE_VIOLATION|MEMORY_FAULT|EXCEPTION)'
    cause: cuda-illegal-access
    yields_to: [gpu-hardware-fault]

  device-side-assert:
    match:
      - 'device-side assert triggered'
      - 'block: \[[\d, ]+\], thread: \[[\d, ]+\] Assertion'
    cause: cuda-illegal-access

  # The driver's record of an application's fault. The codes of hardware faults are in setup.yaml.
  xid-bad-address:
    match: 'NVRM: Xid \([^)]*\): (13|31),'
    cause: cuda-illegal-access
    echo: true
  xid-kernel-stopped:
    match: 'NVRM: Xid \([^)]*\): (43|109),'
    cause: cuda-launch-failure
    echo: true

  # --- CUDA graphs ---

  capture-failed:
    match:
      - 'operation not permitted (when stream is capturing|on an event last recorded in a captur)'
      - 'capturing stream has unjoined work'
      - 'dependency created on uncaptured work in another stream'
      - 'legacy stream depend on a capturing blocking stream'
      - 'merge of separate capture sequences'
      - '(?i)capture (was not ended in|must end on) the same stream'
      - '\b(cuda|hip)ErrorStreamCapture(Unsupported|Unjoined|Isolation|Implicit)'
      - '(?i)Error: .*(during|inside|inside a) CUDA ?graph capture'
      - 'CUDA graphs must be captured on a non-default stream'
      - 'CUDA graph capturing detected at an inappropriate time'
      - 'only supports decode-only full CUDAGraph capture'
      - 'Error: CUDAGraphMode\.\w+ is not supported with'
    cause: cudagraph-failure
    yields_to: [gpu-oom]

  replay-failed:
    match:
      - 'Input (addresses for cudagraphs are different|tensor addresses changed between capture)'
      - 'CUDAGraph::replay without a preceding successful capture'
      - 'accessing tensor output of CUDAGraphs that has been overwritten'
    cause: cudagraph-failure

  capture-invalidated:
    match:
      - 'operation failed due to a previous error during capture'
      - '\b(cuda|hip)ErrorStreamCaptureInvalidated'
      - 'captures_underway.* INTERNAL ASSERT FAILED'
    cause: cudagraph-failure
    echo: true

  # --- Shapes that the parallel size does not divide ---

  shape-does-not-split:
    match:
      - '(?i)(be|not|and) (evenly )?divisible by (the )?(tp|ep|tensor.parallel|world.size)(\b|_)'
      - '(?i)tensor parallel (world )?size (must|does not) divide'
      - 'Tensor parallel size \d+ is greater than the number of experts'
      - 'size is not aligned with the quantized weight shape' # AWQ, GPTQ
      - 'Invalid thread config: (max|thread)_m_blocks' # Marlin
      - 'size_per_partition.* divisible by'
    cause: tp-shape-mismatch

  split-asserted:
    match: '\bAssertionError\b'
    after: 'assert .*(% \(?(self\.)?(tp_size|tensor_model_parallel_world_size)|tp_size % \S+)\)? == 0'
    cause: tp-shape-mismatch

  heads-not-divisible:
    match: '(?i)heads[ =(]+(?P<total>\d+)\)? (must be|is not) divisible by (the )?(tp|tensor.parallel)'
    cause: tp-shape-mismatch
    ladder: [smaller-tp]

  count-not-divisible:
    match: '(^|Error: |error, |error .)(?P<total>\d+) is not divisible by (?P<parts>\d+)'
    cause: tp-shape-mismatch

  shard-not-divisible:
    match:
      # Marlin and block quantization
      - '(size_[nk]|prob_[nk]) = (?P<shard>\d+),? is not divisible by [a-z_ ]+= (?P<tile>\d+)'
      - '(partition|_size|weight) = (?P<shard>\d+) is not divisible by [a-z_ ]+= (?P<tile>\d+)'
      - 'partition[ =(]+(?P<shard>\d+)\D* divisible by [a-z_ ]*[=(]?(?P<tile>\d+)'
    cause: tp-shape-mismatch
