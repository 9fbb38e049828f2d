# Ranks that cannot reach each other, wait too long for each other, or end. RCCL prints as NCCL.
version: 1
extends: []

signatures:
  # --- NCCL errors ---

  # NCCL's status codes say little. The reason often follows, after "Last error:".
  nccl-error:
    match:
      - '[NR]CCL error\b.*(unhandled (cuda|system) error|internal error|invalid (usage|argument))'
      - '\bnccl(UnhandledCudaError|SystemError|InternalError|InvalidUsage|InvalidArgument): '
      - 'NCCL_ERROR_(UNHANDLED_CUDA_ERROR|SYSTEM_ERROR|INTERNAL_ERROR|INVALID_USAGE)' # CuPy
      - 'NCCL Error [1-5]: '
    cause: nccl-error
    yields_to:
      - shm-too-small
      - gpu-oom
      - nccl-timeout
      - cuda-illegal-access
      - cuda-launch-failure
      - cuda-device-mismatch
      - cuda-driver-mismatch
      - unsupported-gpu
      - gpu-hardware-fault
      - thread-limit

  nccl-nvls-failed:
    match:
      - '(^|NCCL WARN )Failed to bind NVLink SHARP'
      - 'nvls\.cc:\d+ .*NCCL WARN Cuda failure'
    cause: nccl-error
    restart: last
    ladder: [no-nvls, no-cumem]
    advice: NVLink multicast does not work. Check the Fabric Manager and the NVSwitches.

  peer-access-failed:
    match:
      - 'peer access is not supported between these two devices'
      - 'peer mapping resources exhausted'
      - 'hipIpc(Get|Open)MemHandle failed'
    cause: nccl-error
    restart: last
    ladder: [no-p2p]
    advice: These GPUs cannot reach each other's memory. Check the topology, ACS and the IOMMU.

  nccl-no-interface:
    match: '(^|NCCL WARN )Bootstrap ?: no socket interface found'
    cause: nccl-error
    restart: first
    outside: true
    ladder: []
    advice: Set NCCL_SOCKET_IFNAME to an interface that exists on this node.

  nccl-infiniband-failed:
    match:
      - '(^|NCCL WARN )NET/IB ?: Got completion (from peer|with error)'
      - '(^|NCCL WARN )Call to ibv_(reg_mr|create_qp|create_cq|modify_qp)\w* failed'
    cause: nccl-error
    echo: true # a peer that ends fails the transfers to it
    advice: Check the InfiniBand or RoCE links, NCCL_IB_HCA and the memlock limit (ulimit -l).

  nccl-peer-lost:
    match:
      - 'remote process exited or there was a network error'
      - '\bncclRemoteError\b'
      - 'NCCL communicator was aborted'
    cause: nccl-error
    echo: true
    advice: Another rank ended or the network failed. Read the other nodes' logs.

  # --- vLLM's own all-reduce ---

  custom-all-reduce-failed:
    match:
      - '(?i)(cuda|hip) error.*(custom_all_reduce\w*\.(cuh?|hip|h)|quick_?reduce\w*\.(cu|hip|h))\b'
      - '(?i)custom all-?reduce (currently )?(only supports|requires input length)'
      - 'buffer address \S+ is not registered'
      - 'Rank data buffer is overflowed'
      - 'RuntimeError: failed to get pointer attr'
    cause: custom-all-reduce-failure
    yields_to: [gpu-oom]

  exception-in-custom-all-reduce:
    match: '(Runtime|Accelerator)Error: (CUDA|HIP|CUDART) error: (invalid|peer|operation not supported)'
    after: 'custom_all_reduce\w*\.py.*, in (__init__|_?(register|get|gather|create)_\w+|all_reduce\w*)$'
    cause: custom-all-reduce-failure

  # --- Timeouts ---

  # No rank is named: the one that reports a timeout is the one that waited.
  nccl-watchdog-timeout:
    match:
      - 'Watchdog caught collective operation timeout'
      - 'WorkNCCL\(.* ran for \d+ milliseconds before timing out'
      - 'Received a dump signal due to a collective timeout'
      - "ProcessGroupNCCL's watchdog got stuck for"
      - 'Heartbeat monitor timed out'
      - 'NCCL (timeout in: |operation timed out)'
    cause: nccl-timeout
    yields_to: [gpu-hardware-fault]

  nccl-watchdog-aborts:
    match: 'Some NCCL operations have failed or timed out'
    cause: nccl-timeout
    echo: true

  gloo-timeout:
    match:
      - 'Timed out waiting \d+ms for (recv|send) operation'
      - '(failed to pass|timed out in) monitoredBarrier'
    cause: nccl-timeout

  all-to-all-timeout:
    match:
      - 'DeepEP (error: (CPU recv )?timeout|timeout check failed)'
      - 'one or more ranks timed out during dispatch/combine'
    cause: nccl-timeout

  rpc-timeout:
    match:
      - 'RPC call to \w+ timed out'
      - 'Engine iteration timed out'
      - 'No heartbeat received from MQLLMEngine'
      - "MQLLMEngine didn't reply within"
    cause: rpc-timeout

  queue-timeout: # before vLLM named the call
    match: '^TimeoutError$'
    after: 'shm_broadcast\.py.*, in acquire_(read|write)$'
    cause: rpc-timeout

  ray-channel-timeout:
    match:
      - '\bRayChannelTimeoutError[:)]'
      - 'increase RAY_CGRAPH_(get|submit)_timeout'
    cause: rpc-timeout

  # --- Rendezvous ---

  nccl-id-timeout:
    match:
      - '(?i)retrieving ncclUniqueId from .*(timeout|timed out)'
      - 'NCCL timeout when waiting for nonblocking call'
    cause: nccl-init-hang

  gloo-connect-failed:
    match:
      - 'Gloo connectFullMesh failed'
      - 'Error\b.*gloo/transport/tcp/.*(Connect timeout|timed out connecting|Connection refused)'
      - 'gloo/transport/tcp/.*\bss1\.ss_family == ss2\.ss_family'
    cause: gloo-connect-failed

  gloo-no-interface:
    match: 'Unable to find (address|interface) for:? '
    cause: gloo-connect-failed
    advice: Set GLOO_SOCKET_IFNAME to an interface that exists on this node and has an address.

  # PyTorch's TCPStore. "The client socket has failed to connect" alone is retried.
  rendezvous-timeout:
    match:
      - 'The client socket has timed out after'
      - 'The client socket has failed to connect to any network address'
      - 'Timed out after \d+ seconds waiting for clients'
      - 'Timed out initializing process group in store based barrier'
      - 'DistStoreError: (wait timeout after|Socket Timeout)'
    cause: gloo-connect-failed
    yields_to: [nccl-init-hang]
    restart: first
    advice: >-
      Not every rank reached the first node. Check that all nodes are started, the master address
      and port, VLLM_HOST_IP and the firewall.

  wrong-host-address:
    match:
      - 'Every node should have a unique IP address'
      - 'ZMQError: (Cannot assign requested address|No such device)'
    cause: gloo-connect-failed
    advice: On each node, set VLLM_HOST_IP to an address of that node that the others can reach.

  # --- Ray ---

  ray-placement-failed:
    match:
      - 'Cannot provide a placement group'
      - 'The number of required \w+ exceeds the total number of available'
      - 'Not enough resources to allocate \d+ (DP )?placement groups'
      - 'Created \d+ DP placement groups, expected'
      - 'Ray does not allocate any \w+ on the driver node'
      - 'driver node id \S+ is not included in a placement group'
    cause: ray-placement-stuck

  ray-cluster-unreachable:
    match:
      - 'Could not find any running Ray instance'
      - 'Error: .*(Failed to connect to (the )?GCS|The DP master node .* is missing or dead)'
    cause: ray-placement-stuck
    advice: The Ray cluster does not answer. Check `ray status` and RAY_ADDRESS.

  # --- KV connectors ---

  # Not every NIXL_ERR_ is here: a transfer that fails is logged, and only its request fails.
  connector-unusable:
    match:
      - 'Error: (NIXL|Mooncake|The TENT transfer engine) is not available'
      - 'Error: Mooncake .*(initialization|registration) failed'
      - 'Error: Initialize MooncakeDistributedStore failed'
    cause: kv-connector-failed
    restart: last

  # --- Processes that ended ---

  worker-died:
    match: 'Worker proc (VllmWorker-(?P<rank>\d+)|\S+) died unexpectedly'
    cause: worker-died
    yields_to: &behind-deaths # a dying worker's last words can arrive late
      - host-oom
      - shm-too-small
      - gpu-oom
      - gpu-hardware-fault
      - cuda-illegal-access
      - custom-all-reduce-failure
      - thread-limit
      - native-crash

  ray-worker-died:
    match: 'RayWorkerProc rank=\[?(?P<rank>\d+)?.* died unexpectedly'
    cause: worker-died
    yields_to: *behind-deaths

  v0-worker-died:
    match: 'Worker \S+ pid (?P<pid>\d+) died, exit code(: (\d|-\d\b|-1[0-46-9]|-[2-9]\d|None)|$)'
    cause: worker-died
    yields_to: *behind-deaths

  v0-worker-terminated: # as vLLM ends its workers when it fails itself
    match: 'Worker \S+ pid \d+ died, exit code: -15'
    cause: worker-died
    echo: true

  ray-actor-died:
    match:
      - 'The (actor|worker) died unexpectedly (before finishing|while executing)'
      - 'The actor is dead because its (worker process|node) has died'
      - 'A worker died or was killed while executing a task'
      - 'At least one Worker is dead'
    cause: worker-died
    echo: true

  peer-closed-connection:
    match:
      - 'gloo/transport/tcp/.*Connection (closed|reset) by peer'
      - 'Error: Connection closed by peer \['
      - 'DistNetworkError: (Connection reset by peer|Broken pipe|[Ff]ailed to recv)'
      - 'ChildProcessError: worker died'
    cause: worker-died
    echo: true

  worker-never-ready:
    match: 'Exception: WorkerProc initialization failed'
    cause: worker-died
    echo: true

  engine-died:
    match:
      - 'Engine core proc(ess)? \S+ died unexpectedly|engine core exited unexpectedly'
      - 'Engine process \(pid (?P<pid>\d+)\) died'
      - 'Process EngineCore\S* \(PID: (?P<pid>\d+)\) died with exit code'
      - 'Failed core proc\(s\): \{.*: -\d'
    cause: engine-died
    echo: true
