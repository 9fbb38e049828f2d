"""vLLM's grammars: its log lines, process names, metrics and command line."""
