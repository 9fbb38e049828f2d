"""Read vLLM's log lines, metrics and command line, change its flags, and mask its secrets."""
