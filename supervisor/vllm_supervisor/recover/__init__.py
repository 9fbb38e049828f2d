"""Choose a restart, a fallback or giving up, from a diagnosis and the target's history."""
