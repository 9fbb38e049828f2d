"""The loop that carries out the core's actions and feeds it the results."""
