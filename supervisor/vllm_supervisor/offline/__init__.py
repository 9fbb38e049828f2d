"""Judge the past with the live core: a saved log, or an incident's recording."""
