# The fatal messages that name a cause. docs/policy.md explains every key.
#
# A pattern is searched in one line, so it also finds a message inside another exception's text.
# Where several signatures match one line the last wins, so the order of these files matters.
# Every pattern has an example in tests/unit/signature_examples.yaml.
version: 1
extends:
  - signatures/kernels.yaml
  - signatures/communication.yaml
  - signatures/memory.yaml
  - signatures/setup.yaml
  - signatures/models.yaml
  - signatures/processes.yaml
