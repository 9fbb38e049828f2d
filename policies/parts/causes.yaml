# What can go wrong, and the ladder of remedies for each. signatures/ has the messages that show it.
version: 1
extends: []

# `restart: if-it-served` can end supervision, so it is only for faults in the launch itself.
causes:
  # Hangs

  silent-rank:
    summary: A rank stopped taking part, and the others wait for it.
    ladder: &stalls-while-serving
      - piecewise-graphs
      - enforce-eager
      - no-speculation
      - no-async-scheduling
      - no-async-output
      - triton-gdn-prefill
    ladder_while:
      starting: &stalls-at-start [no-p2p, enforce-eager]
      warming: &stalls-at-first-request
        - no-p2p
        - no-async-scheduling
        - no-async-output
        - enforce-eager
    advice: If it is always the same rank, check that GPU and the kernel log for Xid errors.

  shm-timeout:
    summary: The engine keeps waiting for its workers on the shared-memory queue.
    with_requests: engine-stall
    while_waiting: dependency-stall
    ladder: *stalls-while-serving
    advice: Look for an earlier error of a worker, and for Xid errors in the kernel log.

  stuck-first-request:
    summary: The server started but never answered a request.
    while_waiting: dependency-stall
    ladder: *stalls-at-first-request
    advice: Check that ACS and the IOMMU allow peer-to-peer traffic, or try the last vLLM that worked.

  engine-stall:
    summary: The engine has work and does not advance.
    while_waiting: dependency-stall
    ladder: *stalls-while-serving
    ladder_while: {warming: *stalls-at-first-request}
    advice: Look for Xid errors in the kernel log. If its steps are only slow, use `--policy patient`.

  frontend-stall:
    summary: The API server does not respond.
    while_waiting: dependency-stall
    advice: Look for a request that keeps it busy, such as a huge prompt or image, and for a lack of CPU.

  nccl-init-hang:
    summary: The ranks never finished connecting to each other.
    while_waiting: dependency-stall
    second_hand: true
    restart: last
    ladder: [no-p2p]
    advice: Turn off ACS or the IOMMU, and check NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows the step.

  startup-stall:
    summary: Start-up shows no sign of work.
    while_waiting: dependency-stall
    ladder: *stalls-at-start
    advice: If the start is only slow, use `--policy patient`.

  ray-placement-stuck:
    summary: The Ray cluster does not have the GPUs that vLLM asks for.
    outside: true
    last_resort: false
    restart: last # nodes may yet join
    advice: Compare `ray status` with the parallel sizes, and check VLLM_HOST_IP on each node.

  dependency-stall:
    summary: The server stalled while it waited for something outside itself.
    outside: true
    last_resort: false
    advice: Look at what it waited for, such as the holder of a lock, another node or a decode server.

  preemption-livelock:
    summary: Requests keep evicting each other from the KV cache, and none gets a token.
    while_waiting: dependency-stall
    ladder: [fewer-sequences]
    advice: Set a lower --max-model-len, or give the KV cache more memory.

  # Bad answers

  requests-failing:
    summary: Requests get an error or an empty answer, the supervisor's own among them.
    restart: while-serving
    advice: Look in vLLM's log for the error of those requests.

  wrong-output:
    summary: The server answers, but with NaN or with nonsense.
    ladder: [no-speculation, piecewise-graphs, enforce-eager, no-prefix-cache, plain-kv-cache]
    advice: >-
      Answers given shortly before may be wrong too. If the model was changed on purpose,
      `vllm-supervisor reset` forgets the known answers.

  # Communication

  nccl-timeout:
    summary: A collective operation did not finish in time.
    second_hand: true
    ladder: *stalls-while-serving
    ladder_while: {starting: *stalls-at-start, warming: *stalls-at-first-request}
    advice: The ranks that report it are those that waited. A longer timeout rarely helps.

  nccl-error:
    summary: NCCL failed.
    ladder: [no-nvls, no-cumem, no-p2p]
    advice: NCCL_DEBUG=WARN shows the reason. In a container, check the size of /dev/shm.

  gloo-connect-failed:
    summary: The ranks cannot reach each other over TCP.
    restart: last
    outside: true
    second_hand: true
    advice: Check GLOO_SOCKET_IFNAME, VLLM_HOST_IP, name resolution and firewalls on every node.

  custom-all-reduce-failure:
    summary: vLLM's own all-reduce kernel failed.
    restart: last
    ladder: [no-expandable-segments, no-custom-all-reduce, enforce-eager]
    advice: Check that peer-to-peer traffic between the GPUs works; `nvidia-smi topo -p2p r` shows it.

  rpc-timeout:
    summary: vLLM gave up waiting for a step.
    second_hand: true
    ladder: *stalls-while-serving
    ladder_while: {warming: *stalls-at-first-request}
    advice: A longer timeout rarely helps.

  worker-died:
    summary: A worker process ended.
    second_hand: true
    after_oom_kill: host-oom
    advice: Look for an earlier error, and for the OOM killer in the kernel log.

  engine-died:
    summary: The engine process ended.
    second_hand: true
    after_oom_kill: host-oom
    advice: Look for an earlier error, and for the OOM killer in the kernel log.

  engine-thread-died:
    summary: A thread or task that carries requests or their output has died of an exception.
    advice: The exception is a fault of vLLM's. If it recurs, look for the request that raises it.

  native-crash:
    summary: A process crashed in native code.
    signals: [SIGSEGV, SIGILL, SIGFPE, SIGABRT]
    restart: while-serving
    advice: >-
      The top frame names the library; PYTHONFAULTHANDLER=1 makes Python print one. If this began
      with a new image or version, go back to the last that worked.

  kv-connector-failed:
    summary: A connector that stores or transfers the KV cache has failed.
    restart: while-serving
    advice: Check the connector's settings, its version against vLLM's, and the service behind it.
    advice_with:
      --kv-transfer-config: >-
        A server that is not half of a prefill and decode pair also runs without
        --kv-transfer-config.
      --kv-offloading-size: The server also runs without --kv-offloading-size.

  mm-cache-desync:
    summary: The API server and the engine disagree on which images or sounds are cached.
    ladder: [no-mm-cache]
    advice: Newer versions of vLLM recover from this by themselves.

  shm-too-small:
    summary: /dev/shm is too small.
    restart: last
    ladder: [larger-shm, host-ipc, no-nccl-shm]
    advice: Recreate the container with a larger --shm-size, or with --ipc=host.

  # Memory

  gpu-oom:
    summary: A GPU ran out of memory.
    restart: while-serving
    ladder: [smaller-batches, fewer-sequences, lower-utilization, enforce-eager]
    advice: If the weights themselves do not fit, use more GPUs or a quantized checkpoint.

  kv-cache-too-small:
    summary: One request of the full context length does not fit in the KV cache.
    restart: if-it-served
    ladder: [raise-utilization, shorten-context]
    advice: Set a lower --max-model-len, or use more GPUs.

  gpu-memory-busy:
    summary: Another process holds memory on the GPU.
    outside: true
    last_resort: false
    ladder: [lower-utilization]
    advice: Stop the other process; nvidia-smi or the incident's full report shows its pid.

  host-oom:
    summary: The host or the container ran out of memory.
    advice: Raise the memory limit, or lower what vLLM offloads to the CPU.

  thread-limit:
    summary: A thread or a process could not be created.
    restart: while-serving
    last_resort: false
    ladder: [fewer-threads]
    advice: >-
      Raise the limit on tasks: Docker's pids limit, the kubelet's podPidsLimit, systemd's TasksMax
      or `ulimit -u`. Libraries start a thread for each of the host's cores, in every rank.

  disk-full:
    summary: A disk is full.
    restart: last
    outside: true
    last_resort: false
    advice: Free space where models, caches and temporary files are written.

  storage-failure:
    summary: A file system fails, or has turned read-only.
    outside: true
    last_resort: false
    advice: Check the mounts that hold the model and the caches, and the kernel log.

  network-unreachable:
    summary: A name does not resolve, or an address is out of reach.
    outside: true
    last_resort: false
    advice: Check DNS, the routes and the proxy.
    advice_with: {--host: Check that this machine has the address in --host.}

  # Kernels

  jit-build-killed:
    summary: A kernel build was killed, most likely for lack of host memory.
    restart: last
    ladder: [fewer-build-jobs]
    advice: Give the host more memory or install prebuilt kernels. Keep the cache, so the build resumes.

  jit-build-failed:
    summary: A kernel failed to compile.
    restart: last
    ladder: [no-flashinfer-sampler, triton-attention, enforce-eager]
    after_oom_kill: jit-build-killed
    advice: Check that CUDA_HOME holds a toolkit that matches torch, and that a C compiler is there.

  compile-cache-corrupt:
    summary: A file in the compile cache is damaged or does not fit this build.
    restart: last
    ladder: [no-compile-cache, enforce-eager]
    advice: Move the cache aside, and do not share one between servers. The supervisor never deletes it.

  kernel-backend-failed:
    summary: A kernel library cannot run this model's shapes or number formats on this GPU.
    restart: last
    advice: Choose another backend for that layer, or another checkpoint or version of vLLM.
    advice_with: &forced-backends
      --attention-backend: Without --attention-backend, vLLM picks a backend that fits.
      --moe-backend: Without --moe-backend, vLLM picks a backend that fits.
      --linear-backend: Without --linear-backend, vLLM picks a backend that fits.
      --kv-cache-dtype: Not every backend supports the format in --kv-cache-dtype.
      --block-size: Not every backend supports the size in --block-size.

  no-attention-backend:
    summary: No attention backend supports this model with these settings on this GPU.
    restart: last
    ladder: [no-speculation, plain-kv-cache]
    advice: The message's `Reasons` say what each backend lacks.
    advice_with: *forced-backends

  cuda-launch-failure:
    summary: A kernel failed to run on the GPU.
    restart: while-serving
    ladder: &kernel-faults [enforce-eager, no-speculation]
    advice: If this began with a new image or version, go back to the last that worked.

  cuda-illegal-access:
    summary: A kernel touched memory that is not its own, or failed an assertion.
    restart: while-serving
    ladder: *kernel-faults
    advice: If this began with a new image or version, go back to the last that worked.

  cudagraph-failure:
    summary: A CUDA graph could not be captured or replayed.
    restart: last
    ladder: [piecewise-graphs, enforce-eager]
    advice: If this began with a new image or version, go back to the last that worked.

  tp-shape-mismatch:
    summary: A layer of the model does not divide among the tensor-parallel ranks.
    restart: if-it-served
    ladder: [smaller-tp, text-only]
    ladder_while: {serving: []} # the model's own layers did divide
    with_one_rank: kernel-backend-failed
    advice: Use pipeline or expert parallelism in place of some ranks, or another checkpoint.

  # Set-up

  # Packages and files can be put right while the launch stays the same, so the attempts go on.
  broken-install:
    summary: A package is missing, damaged, or of another version than vLLM expects.
    restart: last
    advice: >-
      Install the versions that this vLLM pins, best in a new environment; `pip check` lists
      conflicts. Compiled extensions must be built for the installed torch.

  unsupported-model:
    summary: This vLLM, or its transformers, does not support the model.
    restart: last
    advice: Use the versions of vLLM and transformers that the model's card names.

  checkpoint-mismatch:
    summary: The checkpoint's weights do not fit the model that vLLM built from its config.
    restart: while-serving # weights can be reloaded, and adapters loaded
    advice: >-
      Check that config.json belongs to these weights. Otherwise use another checkpoint, or a
      version of vLLM that knows this one's layout.
    advice_with:
      --quantization: Without --quantization, vLLM takes the method from the checkpoint.
      --hf-overrides: Check that --hf-overrides changes no shape.
      --speculative-config: The weights may be those of the draft model in --speculative-config.

  container-user:
    summary: The server's user has no name, or no home that it may write to.
    restart: last
    advice: Set HOME to a folder that this user may write to, and keep it, as the caches go there.

  unsupported-platform:
    summary: This system lacks something that vLLM needs.
    restart: last
    advice: Use a build of vLLM for this system and its processor.

  cuda-device-mismatch:
    summary: A rank asked for a GPU that it cannot see.
    restart: last
    advice: Compare CUDA_VISIBLE_DEVICES with the parallel sizes. On Ray, also restart the cluster.

  cuda-driver-mismatch:
    summary: The GPU driver does not fit this build of CUDA.
    restart: last
    advice: Use a build for this driver, or upgrade it. After an upgrade the host needs a reboot.

  unsupported-gpu:
    summary: This GPU lacks something that the model or the build needs.
    restart: if-it-served
    advice: Use a checkpoint, a backend or a build that supports this GPU.

  torch-ipc-mismatch:
    summary: vLLM and a program that shares its GPU memory run different versions of torch.
    restart: last
    advice: Install one torch version in vLLM and LMCache. Equal image tags do not promise that.

  gpu-hardware-fault:
    summary: The GPU or its links have a fault.
    last_resort: false
    advice: Take the node out of service, and look up the Xid error in the kernel log.

  port-in-use:
    summary: Another process holds an address that the server needs.
    outside: true
    last_resort: false
    advice: Stop that process, or set another --port.

  model-access:
    summary: The model cannot be found or read.
    restart: last
    advice: Check the model's name or path, and HF_TOKEN for a gated or private one.

  bad-arguments:
    summary: vLLM rejected its command line.
    restart: if-it-served
    flags_at_fault: true
    advice: Correct the flag that the message names.

  # From a process's fate, not from a message

  server-killed:
    summary: A signal that the supervisor did not send ended the server.
    last_resort: false
    after_oom_kill: host-oom
    advice: Look for the OOM killer in the kernel log.

  launch-failed:
    summary: The command could not be started.
    outside: true
    advice: Check that the program or the image is there, and that the supervisor's user may run it.

  recreate-failed:
    summary: Docker could not make or start the container that was to carry a remedy.
    last_resort: false
    advice: Correct what Docker's message names, or put the remedy into the container's definition.

  docker-restarted:
    summary: The Docker Engine stopped, and took the container with it.
    last_resort: false
    advice: With `live-restore` in daemon.json, containers run on while the engine restarts.

  node-lost:
    summary: Another node's part of the server has gone.
    outside: true
    last_resort: false
    advice: See whether that node's pod was evicted, or its machine or its supervisor restarted.

  unkillable-process:
    summary: A process of the server survived SIGKILL.
    outside: true
    last_resort: false
    advice: It is stuck in the kernel, often in the GPU driver or on a mount. The host may need a reboot.

  unknown:
    summary: The server failed, for a reason that the policy does not know.
    after_oom_kill: host-oom
    advice: Read the first error in vLLM's log, and search vLLM's issues for it.
