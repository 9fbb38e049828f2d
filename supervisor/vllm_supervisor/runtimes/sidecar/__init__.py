"""A server in another container of our pod, started for us by a launcher."""
