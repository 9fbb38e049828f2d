"""A server in a container of the Docker Engine on this machine."""
