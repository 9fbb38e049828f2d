"""The values that every other package shares. Nothing here has side effects."""
