import pytest

pytest.register_assert_rewrite("tests.e2e.faults.rig")

from tests.e2e.faults.rig import StandIn  # noqa: E402


@pytest.fixture
def server(tmp_path):
    with StandIn(tmp_path / "server") as stand_in:
        yield stand_in
