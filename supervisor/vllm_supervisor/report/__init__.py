"""How the supervisor shows itself: events, metrics, HTTP and text."""
