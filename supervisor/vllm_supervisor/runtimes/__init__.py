"""Ways to start, follow and stop a server."""
