# What can go wrong, the fatal messages that show it, and the ladder of remedies for each.
version: 1
extends: []

causes:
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
      starting: [no-p2p, enforce-eager]
      warming: &stalls-at-first-request
        - no-p2p
        - no-async-scheduling
        - no-async-output
        - enforce-eager
    advice: If it is always the same rank, check that GPU and the kernel log for Xid errors.

  shm-timeout:
    summary: The engine keeps waiting for its workers on the shared-memory queue.
    ladder: *stalls-while-serving

  engine-stall:
    summary: The engine has work and does not advance.
    ladder: *stalls-while-serving
    ladder_while: {warming: *stalls-at-first-request}

  rpc-timeout:
    summary: vLLM gave up waiting for a step.
    ladder: *stalls-while-serving
    ladder_while: {warming: *stalls-at-first-request}

  stuck-first-request:
    summary: The server started but never answered a request.
    ladder: *stalls-at-first-request
    advice: Check that ACS and the IOMMU allow peer-to-peer traffic, or try the last vLLM that worked.

  frontend-stall:
    summary: The API server does not respond.

  nccl-init-hang:
    summary: The ranks never finished connecting to each other.
    restart: last
    ladder: [no-p2p]
    advice: Turn off ACS or the IOMMU, and check NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows the step.

  startup-stall:
    summary: Start-up shows no sign of work.
    ladder: [no-p2p, enforce-eager]
    advice: If the start is only slow, use `--policy patient`.

  worker-died:
    summary: A worker process ended.
    advice: Look for an earlier error, and for the OOM killer in the kernel log.

  engine-died:
    summary: The engine process ended.
    advice: Look for an earlier error, and for the OOM killer in the kernel log.

  server-killed:
    summary: A signal that the supervisor did not send ended the server.
    advice: Look for the OOM killer in the kernel log.

  launch-failed:
    summary: The command could not be started.

  port-in-use:
    summary: Another process holds an address that the server needs.
    advice: Stop that process, or give vLLM another --port.

  unkillable-process:
    summary: A process of the server survived SIGKILL.
    advice: It is stuck in the kernel, often in the GPU driver or on a mount. The host may need a reboot.

  bad-arguments:
    summary: vLLM rejected its command line.
    restart: never
    flags_at_fault: true
    advice: Correct the flag that the message names.

  kv-cache-too-small:
    summary: One request of the full context length does not fit in the KV cache.
    restart: never
    ladder: [shorten-context]
    advice: Lower --max-model-len, or raise --gpu-memory-utilization if there is room.

  unknown:
    summary: The server failed, and no signature fits.

  host-oom:
    summary: The kernel ran out of memory.
