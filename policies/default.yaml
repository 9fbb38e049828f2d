# The default policy. docs/policy.md explains every key.
version: 1
extends:
  - parts/vllm.yaml
  - parts/signatures.yaml
  - parts/exceptions.yaml
  - parts/causes.yaml
  - parts/remedies.yaml

probes:
  interval: 2s
  timeout: 5s
  canary_after: 5s # without progress, while a client may be waiting
  check_every: 20s # under traffic
  idle_canary_every: 30s
  keep_alive: 5.5s # vLLM closes an idle connection after 5 s, so one that lasts has a request
  canary_timeout: 1m
  # Without metrics the canary is the only witness, so it keeps its place in a long queue.
  canary_timeout_without_metrics: 1h
  hold_silence: 2m
  longest_wait: 15m
  stacks_after: 3s
  gpu_interval: 1m
  longest_gap: 10s

# Less than this does not explain a stall.
work:
  compiler_cpu: 0.05
  read_rate: 256KiB/s
  write_rate: 32KiB/s
  memory_growth: 1MiB/s

# A prompt's answer is known if each token leads the next likeliest by `least_margin`. It is wrong
# once such a token has lost `tolerance`. Both are in nats.
answers:
  confirm_with: 3
  least_margin: 2
  tolerance: 5
  least_distance: 0.1
  drift: 0.5
  failing_share: 0.9

speed:
  period: 15s
  slower_by: 5
  least_delay: 50ms
  least_drafts: 200
  crawl_step: 15s # a step that takes this long would make the target suspect
  crawl_prefill: 256
  crawl_share: 0.05

# A step may take `margin` times as long as the engine's pace and its batch limit suggest.
steps:
  margin: 3
  attention_doubles_at: 16384 # tokens in one batch
  encoder_cost: 4 # of a token of an image or a sound, as against one of text
  unbounded: # flags with which a step does work that its tokens say nothing of
    expert-balancing: {flag: --enable-eplb}
    elastic-experts: {flag: --enable-elastic-ep}
    cache-transfer: {flag: --kv-transfer-config}
    encoder-transfer: {flag: --ec-transfer-config}

# These show in `status`, the events and the metrics. They never cost readiness or a restart.
warnings:
  slow:
    summary: It is far slower than it has been
    when: {slow_for: 75s}
  stuck-request:
    summary: A request gets no tokens, though the supervisor's own do
    when: {request_stuck_for: 2m}
    without: {peers: 590s}
  no-canary:
    summary: The supervisor's own request is refused, so a failure may go unnoticed
    when: {no_canary_for: 1m}

# A serving target that matches one of these, or any hang rule, is suspect and not ready.
doubts:
  stalled:
    when: {unexplained_for: 15s}
    without: {metrics: 9m}
  stalled-at-start: {when: {state: starting, unexplained_for: 1m}} # for the breaker
  rank-stopped: {when: {rank_stopped_for: 2s}}
  engine-stopped: {when: {engine_stopped_for: 2s}}
  frontend-stopped: {when: {frontend_stopped_for: 2s}}
  frontend-silent: {when: {frontend_silent_for: 15s}}
  rank-apart:
    when: {rank_apart_for: 6s, unexplained_for: 6s}
    without: {metrics: 30s}
  fatal-error:
    when: {error_for: 2s, unexplained_for: 2s}
    without: {metrics: 30s}
  canary-failing: {when: {canary_failing_for: 1s}} # twice in a row
  cache-refilling: {when: {cache_refilling_for: 2m}}
  wrong-output: {when: {wrong_output_for: 3s}} # by then a weight update would have shown
  crawling: {when: {crawling_for: 15s}}

# The first rule that matches gives the verdict. Each limit is shorter than the deadline that
# docs/concepts.md promises, by the time that the canary and the probes may take.
hangs:
  rank-stopped:
    cause: silent-rank
    when: {rank_stopped_for: 6s}
  rank-gone:
    cause: worker-died
    when: {rank_gone_for: 6s, unexplained_for: 3s}
  engine-stopped:
    cause: engine-stall
    when: {engine_stopped_for: 6s}
  engine-gone:
    cause: engine-died
    when: {engine_gone_for: 6s, unexplained_for: 3s}
  frontend-stopped:
    cause: frontend-stall
    when: {frontend_stopped_for: 6s}
  frontend-gone:
    cause: frontend-stall
    when: {frontend_gone_for: 6s, unexplained_for: 3s}
  rank-raised:
    cause: silent-rank
    when: {state: [warming, serving], rank_raised_for: 6s, unexplained_for: 4s}
    without: {metrics: 1m}
  fatal-error:
    cause: unknown # the error's own cause replaces it
    when: {state: [warming, serving], error_for: 10s, unexplained_for: 8s}
    without: {metrics: 1m, stacks: 1m}
  # A start that has failed need not exit: Ray's driver waits for ever for a worker that raised.
  rank-raised-at-start:
    cause: silent-rank
    when: {state: starting, rank_raised_for: 10s, unexplained_for: 10s}
  fatal-error-at-start:
    cause: unknown
    when: {state: starting, error_for: 1m, unexplained_for: 1m}
    without: {stacks: 2m}

  requests-failing:
    when: {canary_failing_for: 45s}
  wrong-output:
    when: {wrong_output_for: 8s}

  silent-rank:
    when: {state: [warming, serving], rank_apart_for: 12s, unexplained_for: 12s}
    without: {metrics: 1m}

  # Early verdicts need every probe. Without one, the rules below decide.
  rank-behind:
    cause: silent-rank
    early: true
    unless_changed: &stall-limits {engine-stall: 108s, silent-rank: 12s}
    when: {state: serving, rank_behind_for: 12s, same_step_for: 18s}
    without: &never {stacks: 2h, metrics: 2h, processes: 2h, peers: 2h}
  overdue-step:
    cause: engine-stall
    early: true
    unless_changed: *stall-limits
    when: {state: serving, same_step_for: 32s}
    without: *never
  # Healthy ranks on one node connect within 25 s. In later phases one may do slow work alone.
  silent-rank-at-start:
    cause: silent-rank
    early: true
    unless_changed: {nccl-init-hang: 170s, startup-stall: 170s}
    when: {state: starting, phase: distributed, rank_apart_for: 1m, unexplained_for: 70s}
    without: {stacks: 2h, processes: 2h, peers: 2h, one_node: 2h}

  frontend-stall:
    when: {frontend_silent_for: 60s, unexplained_for: 55s}
    without: {stacks: 105s}
  ray-placement-stuck: # each line that says so counts as work: nodes may still be joining
    when: {state: starting, phase: placement, unexplained_for: 170s}
    without: {stacks: 30m, peers: 2h} # vLLM's own limit; its lines come ever more seldom
  nccl-init-hang:
    when: {state: starting, phase: distributed, unexplained_for: 170s}
    without: {stacks: 590s, peers: 2h}
  startup-stall:
    when: {state: starting, unexplained_for: 170s}
    # Healthy weights have taken 20 minutes to arrive, and only the processes show that.
    without: {stacks: 590s, processes: 30m, peers: 2h}
  stuck-first-request:
    when: {state: warming, unexplained_for: 80s}
    without: {stacks: 590s, peers: 590s}
  engine-stall:
    when: {state: serving, unexplained_for: 108s}
    # A prefill server keeps a request's cache for 480 s, for a decode server that may be down.
    without: {metrics: 590s, peers: 590s}
  crawl:
    cause: engine-stall
    when: {crawling_for: 4m}
    without: {peers: 590s}
  preemption-livelock:
    when: {state: [warming, serving], cache_refilling_for: 4m}
    without: {peers: 590s}

  # Not during start-up either: healthy compilation prints the same warning.
  first-request-shm-timeout:
    cause: stuck-first-request
    when: {state: warming, shm_warnings: 3}
    without: {peers: 590s}
  shm-timeout:
    when: {state: serving, shm_warnings: 3}
    without: {peers: 590s}

  # Ceilings, which no explanation resets.
  starting-ceiling:
    cause: startup-stall
    when: {state: starting, unanswered_for: 2h}
  warming-ceiling:
    cause: stuck-first-request
    when: {state: warming, unanswered_for: 30m}
  serving-ceiling:
    cause: engine-stall
    when: {state: serving, unanswered_for: 15m}
    without: {metrics: 1h}

# For `diagnose`: the probable cause, where a log just ends.
guesses:
  ray-placement-stuck: {when: {state: starting, phase: placement}}
  nccl-init-hang: {when: {state: starting, phase: distributed}}
  startup-stall: {when: {state: starting, shm_warnings: 3}}
  first-request-shm-timeout:
    cause: stuck-first-request
    when: {state: warming, shm_warnings: 1}
  stuck-first-request: {when: {state: warming, unexplained_for: 1m}}
  shm-timeout: {when: {state: serving, shm_warnings: 1}}
  # One line of statistics shows 10 s of a stall, and vLLM logs further ones only at DEBUG.
  engine-stall: {when: {state: serving, unexplained_for: 9s}}
  long-start: # healthy starts have been silent for 12 minutes
    cause: startup-stall
    when: {state: starting, unexplained_for: 15m}

# For `diagnose`: so many replies with status 500, and no token since. After service a single
# client's retries may be all that there is, so it takes more.
failed_responses: {cause: requests-failing, in_a_row: 3, after_service: 10}

# After an unexplained stall clears by itself, `unexplained_for` limits grow to outlast it.
patience:
  shortest: 10s
  factor: 2
  longest: 15m
  forget_after: 7d
  flags: # with which a healthy step can take minutes
    weight-offload: {flag: --cpu-offload-gb, match: '[1-9]', least: 3m}
    layer-offload: {flag: --offload-group-size, match: '[1-9]', least: 3m}
    cache-offload: {flag: --kv-offloading-size, match: '[1-9]', least: 3m}
    offload-connector: {flag: --kv-transfer-config, match: Offload, least: 3m}
    weight-transfer: {flag: --weight-transfer-config, least: 6m} # it waits 5 min for a trainer

recovery:
  fallback: true
  budget: {restarts: 8, window: 1h, failed_starts: 3}
  backoff: {first: 1s, factor: 2, longest: 2m, jitter: 0.2}
  recurrence: 24h
  probation: 10m
  loan: 24h # then the next launch goes without the remedy; each relapse doubles it
  retry_after: 5m
  # The pause leaves vLLM time for its imports, so that there is a try in every minute.
  outside: {retry_after: 20s, remedy_after: 2m}
  last_resort: [roll-back-image] # the end of every ladder

# There is no maintenance window unless you give one, so a healthy server is never restarted:
# maintenance: {days: [sat, sun], start: "03:00", length: 1h, timezone: UTC, restart_every: 7d}

# The warning is raised when this many crashes in a row share the shape of a request, or when each
# comes within this time of the first token.
deadly_request:
  summary: A client's request may be what crashes the server
  crashes: 2
  within: 30s
  forget_after: 1h
  # So many requests have these that sharing one says nothing.
  everyday_settings:
    - max_tokens
    - temperature
    - top_p
    - top_k
    - min_p
    - seed
    - stop
    - stop_token_ids
    - presence_penalty
    - frequency_penalty
    - repetition_penalty
    - skip_special_tokens
    - ignore_eos

# For --notify and --heartbeat. An outage is over once the server has served for `steady_for`.
notifications: {steady_for: 2m, remind_every: 30m, heartbeat_every: 1m}

# When this many targets, and this share of all, fail within the window, they take turns.
breaker: {targets: 3, share: 0.5, window: 5m, turn: 10m}

stop:
  evidence_timeout: 5s
  unready_for: 10s
  drain: 2m
  grace: 8s
  failed_grace: 3s
  kill_timeout: 1m
  release_timeout: 30s
  operator_grace: 10m

retention: {incidents: 1000, bytes: 256MiB}
