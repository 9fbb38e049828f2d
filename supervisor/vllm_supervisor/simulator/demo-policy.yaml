# The default policy with minutes cut to seconds, so that the demo ends in under a minute.
version: 1
extends: [default]

probes:
  {interval: 0.5s, canary_after: 2s, check_every: 2s, idle_canary_every: 2s, stacks_after: 0.5s}
speed: {period: 1s}
warnings:
  slow: {when: {slow_for: 1s}}
doubts:
  wrong-output: {when: {wrong_output_for: 0.5s}}
hangs:
  wrong-output: {when: {wrong_output_for: 2s}}
  silent-rank: {when: {rank_apart_for: 3s, unexplained_for: 3s}}
  # Shorter than the demo's compile, which survives only because it is seen to be work.
  startup-stall: {when: {unexplained_for: 6s}, without: {stacks: 6s}}
recovery: {backoff: {first: 0.2s}}
stop: {unready_for: 0.5s, failed_grace: 0.5s}
