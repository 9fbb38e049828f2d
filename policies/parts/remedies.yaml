# Changes to a launch. One that costs only speed is automatic; any other needs `allow:`.
version: 1
extends: []

remedies:
  no-p2p:
    # Together: the variable alone has been seen to move the hang to a later phase.
    summary: Turn off GPU peer-to-peer transfers and the custom all-reduce.
    env: {NCCL_P2P_DISABLE: 1}
    flags: {--disable-custom-all-reduce: true}
    min_ranks: 2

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

  triton-gdn-prefill:
    summary: Use the Triton kernel for gated delta net prefill.
    flags: {--gdn-prefill-backend: triton}
    since: 0.18.1
    only_models: '(?i)qwen3[-_.]?(next|[5-9]([^b.]|$))'

  shorten-context:
    summary: Shorten the context to what fits in the KV cache.
    flags: {--max-model-len: auto}
    since: 0.14
    needs_allow: true
