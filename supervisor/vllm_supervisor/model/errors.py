"""The one error that is the user's to fix."""


class UsageError(Exception):
    """Bad usage, configuration or policy. The message names the cause; the exit code is 2."""
