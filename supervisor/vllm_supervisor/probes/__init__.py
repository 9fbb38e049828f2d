"""Ways to look at a server. Each returns what it saw, or why it could not look."""
