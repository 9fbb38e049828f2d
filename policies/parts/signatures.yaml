version: 1
extends: []

# Anchored, so that a line which merely quotes one of these messages does not match.
signatures:
  worker-died:
    match: '^Worker proc VllmWorker-(?P<rank>\d+) died unexpectedly'
    cause: worker-died
  ray-worker-died:
    match: '^RayWorkerProc rank=\[?(?P<rank>\d+)?.* died unexpectedly'
    cause: worker-died
  v0-worker-died:
    match: '^Worker \S+ pid (?P<pid>\d+) died, exit code'
    cause: worker-died
  rpc-timeout:
    match: '^(\w+Error: )?RPC call to \w+ timed out|^Engine iteration timed out'
    cause: rpc-timeout
  port-in-use:
    match: '^OSError: \[Errno 98\] '
    cause: port-in-use
  bad-arguments:
    match: '^\S+( serve)?: error: (unrecognized arguments|argument |ambiguous option|the following)'
    cause: bad-arguments
  kv-cache-too-small:
    match: '^ValueError: (To serve at least one request with|The model.s max seq len .* stored in KV cache)'
    cause: kv-cache-too-small
