"""Apply the live detection rules to a saved log or to an incident's recording."""
