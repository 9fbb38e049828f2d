"""Real vLLM under the real daemon. Times are reported at the end, and never asserted."""

import pytest


@pytest.fixture
def report(record_property):
    """Takes what was timed, and the seconds."""
    return record_property


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("measured")
    for test in terminalreporter.getreports("passed"):
        for what, seconds in test.user_properties:
            terminalreporter.line(f"{seconds:6.1f} s  {test.head_line}: {what}")
