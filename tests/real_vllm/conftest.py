"""Real vLLM under the real daemon. Times are reported at the end, and never asserted."""

import pytest

_timings = []


def pytest_addoption(parser):
    parser.addoption(
        "--default-timings", action="store_true", help="shorten no deadline, to measure them all"
    )


@pytest.fixture
def report(request):
    return lambda what, seconds: _timings.append(f"{seconds:6.1f} s  {request.node.name}: {what}")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("measured")
    for line in _timings:
        terminalreporter.line(line)
