"""A server that spans nodes: one supervisor on each, and the leader's decides for all."""
