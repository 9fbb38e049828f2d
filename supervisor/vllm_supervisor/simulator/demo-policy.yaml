# The default policy with minutes cut to seconds, so that the demo ends in under a minute.
version: 1
extends: [default]

probes: {interval: 0.5s, canary_after: 2s, stacks_after: 0.5s}
hangs:
  silent-rank: {when: {rank_apart_for: 3s, unexplained_for: 3s}}
  # Shorter than the demo's compile, which survives only because it is seen to be work.
  startup-stall: {when: {unexplained_for: 6s}, without: {stacks: 6s}}
