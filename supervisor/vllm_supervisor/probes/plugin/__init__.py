"""A plugin in vLLM's processes that tells their stacks, for where we may not read their memory."""
