"""A state directory that is full or read-only: a small tmpfs in a mount namespace of its own."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.e2e.faults.rig import Supervised, ladder, stored
from vllm_supervisor.model.states import UsageError

POLICY = ladder(3)


class Disk:
    def __init__(self, holder, path):
        self._path = path
        self.enter = [
            "nsenter",
            f"--target={holder}",
            "--mount",
            "--user",
            "--preserve-credentials",
        ]
        self.from_outside = Path(f"/proc/{holder}/root{path}")
        self._run("mount", "-t", "tmpfs", "-o", "size=2m,mode=700", "tmpfs", path)

    @contextmanager
    def full(self):
        with pytest.raises(OSError, match="No space left"):
            (self.from_outside / "filler").write_bytes(bytes(4 * 2**20))
        yield
        (self.from_outside / "filler").unlink()

    @contextmanager
    def read_only(self):
        """From above, as a file system with open files cannot be remounted."""
        self._run("mount", "--bind", "-o", "ro", self._path, self._path)
        yield
        self._run("umount", "--lazy", self._path)

    def holds(self, restarts, remedy):
        with suppress(UsageError, FileNotFoundError):  # copied in the middle of a write
            history, incidents = stored(self.from_outside)
            return (
                len(history.get("recent_restarts", ())) == restarts
                and [each["remedy"] for each in history["remedies"]] == [remedy]
                and [each["outcome"] for each in incidents] == ["recovered"] * restarts
            )
        return False

    def _run(self, *argv):
        subprocess.run([*self.enter, *argv], check=True)


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "state").mkdir()
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", "echo; read _"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            assert not os.environ.get("CI")
            pytest.skip("this machine does not let us make a mount namespace")
        yield Disk(holder.pid, tmp_path / "state")


@pytest.fixture(params=["full", "read_only"])
def fault(request, disk):
    return getattr(disk, request.param)


def test_from_the_very_first_start(server, disk, fault):
    with ExitStack() as trouble:
        trouble.enter_context(fault())
        with Supervised(server, POLICY, wrapper=disk.enter) as daemon:
            daemon.leaves_the_server_alone()
            daemon.cures_a_hang()
            assert daemon.cures_a_hang()["remedies"] == ["rung-1"]
            assert daemon.logged("store")
            trouble.close()
            daemon.wait_for(lambda: disk.holds(restarts=2, remedy="rung-1"))


def test_later_on_and_then_at_the_next_start(server, disk, fault):
    with Supervised(server, POLICY, wrapper=disk.enter) as first:
        first.wait_until("serving")
        with fault():
            first.leaves_the_server_alone()
            first.cures_a_hang()
            left = first.cures_a_hang()["restarts_left"]
            first.logged("store")
        first.wait_for(lambda: disk.holds(restarts=2, remedy="rung-1"))
        first.stop(signal.SIGKILL)

    with fault(), Supervised(server, POLICY, wrapper=disk.enter) as second:
        second.wait_until("serving", remedies=["rung-1"], restarts_left=left)
        assert server.launches()[-1].alone
        assert second.cures_a_hang()["remedies"] == ["rung-2"]
        assert second.logged("store")
        assert second.stop() == 0
    assert not list(disk.from_outside.glob("*corrupt*"))
