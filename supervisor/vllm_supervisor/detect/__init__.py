"""From observations to a view of the server and its ranks, and from that to a diagnosis."""
