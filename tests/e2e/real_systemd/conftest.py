"""The shipped units under a real systemd. Each test boots a machine of its own."""

import pytest

from tests.e2e.lab.fixtures import clean_engine, engine  # noqa: F401
from tests.e2e.real_systemd.host import IMAGE, POLICY, Daemon, Host, Template, commands_under
from tests.integration.simulated import QUICK


@pytest.fixture(scope="session")
def image(engine):  # noqa: F811
    """Installed by the manual's own commands."""
    engine.docker("build", "--tag", "lab-systemd:1", "-", input=IMAGE)
    host = Host(engine, "lab-systemd:1")
    host.sh(commands_under("Install"))
    host.write(POLICY, QUICK)
    engine.docker("commit", host.id, "lab-installed:1")
    engine.docker("rm", "--force", host.id)
    return "lab-installed:1"


@pytest.fixture
def host(engine, image):  # noqa: F811
    with Host(engine, image) as host:
        yield host


@pytest.fixture
def template(host):
    return Template(host)


@pytest.fixture
def daemon(host):
    return Daemon(host)


@pytest.fixture(params=["template", "daemon"])
def unit(request):
    return request.getfixturevalue(request.param)
