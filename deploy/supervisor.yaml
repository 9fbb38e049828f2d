# yaml-language-server: $schema=../schemas/config.schema.json
# The sidecar's configuration in compose.yaml. See docs/config.md.
version: 1
listen: 0.0.0.0:9847
targets:
  vllm: {container: vllm}
