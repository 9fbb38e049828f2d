"""From a diagnosis and a target's history to a restart, a fallback or giving up."""
