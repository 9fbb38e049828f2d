"""Turn observations into the state of a server and its ranks, and that into a diagnosis."""
