"""The supervisor's output: events, metrics, HTTP and text."""
