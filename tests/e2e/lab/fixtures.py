"""For a suite's conftest.py to import."""

import pytest

from tests.e2e.lab.engine import Engine


@pytest.fixture(scope="session")
def engine():
    with Engine() as running:
        yield running


@pytest.fixture(autouse=True)
def clean_engine(engine):
    yield
    engine.clean()
