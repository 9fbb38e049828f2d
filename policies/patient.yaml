# For huge models and slow disks: slower to judge, and content with less sign of work.
# A process that is stopped or gone is found as quickly as by default.
version: 1
extends: [default]

probes: {hold_silence: 10m}

work:
  read_rate: 32KiB/s
  write_rate: 8KiB/s
  memory_growth: 128KiB/s

speed: {crawl_step: 1m}

warnings:
  stuck-request: {when: {request_stuck_for: 10m}}

doubts:
  stalled: {when: {unexplained_for: 1m}, without: {metrics: 25m}}
  frontend-silent: {when: {frontend_silent_for: 1m}}
  rank-apart: {when: {rank_apart_for: 30s, unexplained_for: 30s}, without: {metrics: 2m}}
  cache-refilling: {when: {cache_refilling_for: 10m}}

hangs:
  rank-raised: {when: {rank_raised_for: 1m, unexplained_for: 1m}, without: {metrics: 5m}}
  fatal-error: {when: {error_for: 1m, unexplained_for: 1m}, without: {metrics: 5m, stacks: 5m}}
  rank-raised-at-start: {when: {rank_raised_for: 1m, unexplained_for: 1m}}
  fatal-error-at-start: {when: {error_for: 5m, unexplained_for: 5m}, without: {stacks: 10m}}
  silent-rank: {when: {rank_apart_for: 2m, unexplained_for: 2m}, without: {metrics: 5m}}
  frontend-stall: {when: {frontend_silent_for: 5m, unexplained_for: 5m}, without: {stacks: 10m}}
  ray-placement-stuck: {when: {unexplained_for: 15m}, without: {stacks: 45m}}
  nccl-init-hang: {when: {unexplained_for: 10m}, without: {stacks: 30m}}
  startup-stall: {when: {unexplained_for: 15m}, without: {stacks: 45m}}
  stuck-first-request: {when: {unexplained_for: 10m}, without: {stacks: 30m}}
  engine-stall: {when: {unexplained_for: 10m}, without: {metrics: 30m}}
  requests-failing: {when: {canary_failing_for: 5m}}
  wrong-output: {when: {wrong_output_for: 1m}}
  crawl: {when: {crawling_for: 30m}}
  preemption-livelock: {when: {cache_refilling_for: 20m}}
  first-request-shm-timeout: {when: {shm_warnings: 10}}
  shm-timeout: {when: {shm_warnings: 10}}
  starting-ceiling: {when: {unanswered_for: 6h}}
  warming-ceiling: {when: {unanswered_for: 2h}}
  serving-ceiling: {when: {unanswered_for: 1h}, without: {metrics: 2h}}

patience: {longest: 1h}

recovery:
  budget: {restarts: 8, window: 6h}
  probation: 30m

stop:
  evidence_timeout: 20s
  grace: 1m
  failed_grace: 15s
  kill_timeout: 5m
  release_timeout: 3m
