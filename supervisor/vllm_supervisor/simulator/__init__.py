"""A small multi-process stand-in for vLLM, for the demo and for fast tests."""
