import pytest

from tests.e2e.monitoring.stack import PROGRAMS, program


@pytest.fixture(scope="session", autouse=True)
def installed():
    """A missing program fails every test: a skip would look like a pass."""
    for name in PROGRAMS:
        program(name)
