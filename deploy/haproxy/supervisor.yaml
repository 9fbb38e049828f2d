# yaml-language-server: $schema=../../schemas/config.schema.json
# The supervisor's configuration in compose.yaml. haproxy.cfg knows the targets by these names.
version: 1
listen: 0.0.0.0:9847
targets:
  a: {container: vllm-a}
  b: {container: vllm-b}
