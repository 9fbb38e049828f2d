apiVersion: v2
name: vllm-supervised
description: An unmodified vLLM image with vllm-supervisor as its sidecar, on one node or several.
version: 0.2.0
kubeVersion: ">=1.29.0-0"  # native sidecars
