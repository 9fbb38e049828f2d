"""What the supervisor keeps is for its own user alone, wherever it is told to keep it."""

import os
import sqlite3
import stat
from contextlib import closing

import pytest

from vllm_supervisor.model.history import History
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Retention
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.store import Store

EARLIER = ["state.db", "state.db-journal", "state.db.corrupt-1", "state.db.corrupt-1-journal", "lock", "last-good-policy.yaml"]  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    before = os.umask(0)
    (tmp_path / "state").mkdir(0o755)
    yield tmp_path / "state"
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {path.name: mode(path) for path in folder.iterdir()}


def opened(folder):
    return closing(Store(folder / "state.db", Retention(incidents=9, bytes="1MiB"), print))


def test_new_files_are_private_whatever_the_umask(folder):
    with StateDirectory(folder).claimed(), opened(folder):
        pass
    with closing(sqlite3.connect(folder / "state.db")) as connection:
        connection.execute("INSERT INTO controls (document) VALUES ('{}')")
        assert modes(folder) == dict.fromkeys(["lock", "state.db", "state.db-journal"], 0o600)
    assert mode(folder) == 0o700


def test_so_are_a_corrupt_file_and_its_successor(folder):
    (folder / "state.db").write_bytes(b"not a database" * 100)
    with StateDirectory(folder).claimed(), opened(folder) as store:
        store.save_history("a", History())
    assert list(modes(folder).values()) == [0o600] * 3


def test_an_earlier_release_s_files_become_private(folder):
    for name in EARLIER:
        (folder / name).touch(0o644)
    (folder / "containers").mkdir(0o700)
    with StateDirectory(folder).claimed():
        assert modes(folder) == {"containers": 0o700} | dict.fromkeys(EARLIER, 0o600)
        assert mode(folder) == 0o700


@pytest.mark.parametrize("shared", ["like /tmp", "by fsGroup", "a home", "with other files"])
def test_a_shared_directory_stays_as_it_is_and_our_files_are_private(folder, shared, monkeypatch):
    folder.chmod(before := {"like /tmp": 0o1777, "by fsGroup": 0o2775}.get(shared, 0o755))
    others = {"state.db.txt": 0o644} if shared == "with other files" else {}
    for name in (*others, "state.db"):
        (folder / name).touch(0o644)
    if shared == "a home":
        monkeypatch.setenv("HOME", str(folder))
    with StateDirectory(folder).claimed():
        assert (mode(folder), modes(folder)) == (
            before,
            {"lock": 0o600, "state.db": 0o600} | others,
        )


def test_a_link_with_one_of_our_names_is_not_followed(folder):
    (page := folder.parent / "index.html").touch(0o644)
    (folder / "state.db.corrupt-1").symlink_to(page)
    with StateDirectory(folder).claimed():
        assert (mode(page), mode(folder / "lock")) == (0o644, 0o600)


def test_a_database_that_the_user_has_moved_elsewhere_is_private_too(folder):
    (moved := folder.parent / "moved.db").touch(0o644)
    (folder / "state.db").symlink_to(moved)
    with StateDirectory(folder).claimed(), opened(folder):
        assert mode(moved) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_user_s_database_in_a_directory_like_tmp_is_refused(folder):
    folder.chmod(0o1777)
    (folder / "state.db").touch(0o666)
    os.chown(folder / "state.db", 12345, 12345)
    with pytest.raises(UsageError, match="another user"), StateDirectory(folder).claimed():
        pass
