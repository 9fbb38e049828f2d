# Processes that crash, lose a thread, or cannot have one.
version: 1
extends: []

signatures:
  # --- Crashes in native code ---

  # A process that has raised may also crash as it cleans up, so an earlier exception counts first.
  segmentation-fault:
    match:
      - '^!+ Segfault encountered'
      - '^(\[rank\d+\]: ?)?Fatal Python error: (Segmentation fault|Floating.point exception)'
      - '^\*\*\* SIG(SEGV|FPE) received' # Ray
      - 'Caught signal 11 \(Segmentation fault' # UCX
      - '(^|\d +)[Ss]egmentation fault( +\(core dumped\))?( +\S*(vllm|python).*)?$'
      - 'Worker proc (VllmWorker-(?P<rank>\d+)|\S+) died unexpectedly \(exit code: -(8|11)\)'
      - 'Worker \S+ pid (?P<pid>\d+) died, exit code: -(8|11)$'
      - 'Failed core proc\(s\): \{.*: -(8|11)\b|died with exit code -(8|11)\b'
      - '^(\S+ )?exited with code 139|Main process exited, .*status=11/SEGV'
    cause: native-crash
    second_hand: true

  illegal-instruction:
    match:
      - '^(Fatal Python error: |\*\*\* )(Illegal instruction|SIGILL received)'
      - '(^|\d +)Illegal instruction( +\(core dumped\))?( +\S*(vllm|python).*)?$'
    cause: native-crash
    second_hand: true
    advice: A library uses instructions that this processor lacks. Install a build that fits it.

  # Most aborts follow a message that says more.
  aborted:
    match:
      - '^(\[rank\d+\]: ?)?(terminate called |Fatal Python error: Aborted)|^\*\*\* SIGABRT received'
      - '^(free|malloc|munmap_chunk|realloc)\(\): |^double free or corruption|^corrupted (size|double)'
      - '(^|\d +)Aborted +\(core dumped\)|died unexpectedly \(exit code: -6\)|core proc\(s\): .*: -6\b'
    cause: native-crash
    circumstantial: true

  # --- Threads ---

  # The process lives on and /health answers. Requests that run may even finish.
  engine-thread-died:
    match:
      - '^Exception in thread \S+ \(process_(input|output)_sockets?\):'
      - '^Exception in thread WorkerAsyncOutputCopy:'
    cause: engine-thread-died
    lasting: true
    yields_to:
      - mm-cache-desync
      - gpu-oom
      - host-oom
      - shm-too-small
      - thread-limit
      - cuda-illegal-access
      - cuda-launch-failure
      - gpu-hardware-fault

  thread-limit:
    match:
      - "Error: can't start new thread"
      - '^libgomp: Thread creation failed|^OMP: Error #34: '
      - '^OpenBLAS blas_thread_init: pthread_create failed'
      - '\bpthread_create\b.*(failed|error).*(Resource temporarily unavailable|EAGAIN)'
      - '(RuntimeError|what\(\)): +(\w+: )?Resource temporarily unavailable$' # std::thread
      - '^Resource temporarily unavailable \(\S*thread\.cpp:\d+\)' # ZeroMQ
      - "(ThreadPoolBuildError|failed to spawn thread|can't spawn worker thread).*(code: 11|os error 11)" # Rust
      - ': fork: Resource temporarily unavailable'
      - 'cgroup: fork rejected by pids controller'
    cause: thread-limit

  # --- The user's home. exceptions.yaml has the errors that a start may survive. ---

  no-home-for-the-model:
    match:
      - "(PermissionError: .*|Read-only file system: )'/\\.\\w+/huggingface"
      - 'PermissionError at /\.\w+\S* when downloading'
      - "Read-only file system: '/\\.\\w+"
    cause: container-user
