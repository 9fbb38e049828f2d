"""Following another program's log through all that happens to log files."""

import os
import threading
from pathlib import Path

import psutil
import pytest

from vllm_supervisor.probes.log_file import MAX_READ, LogFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lmcache.log"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


async def news(log):
    return list(await log.read(5))


async def test_only_new_whole_lines_come_and_only_once(path):
    append(path, "old\nhalf o")
    log = LogFile(path)
    append(path, "ld\none\ntw")
    assert await log.read(5) == ("one",)
    assert await news(log) == []
    append(path, "o\n")
    assert (await news(log), log.problem) == (["two"], None)


async def test_a_file_that_appears_later_is_read_from_its_start(path):
    log = LogFile(path)
    assert (await news(log), log.problem) == ([], "No such file or directory")
    append(path, "first\n")
    assert (await news(log), log.problem) == (["first"], None)


async def test_a_rotated_file_is_finished_first(path):
    append(path, "old\n")
    log = LogFile(path)
    rotated = path.rename(path.with_suffix(".1"))
    append(rotated, "one\n")
    assert await news(log) == ["one"]
    path.touch()
    assert await news(log) == []
    append(rotated, "two\nunended")
    append(path, "three\n")
    assert await news(log) == ["two", "unended", "three"]


@pytest.mark.parametrize("line", ["short", "longer than all that the file held before"])
async def test_a_truncated_file_is_read_again(path, line):
    append(path, "what it held\n")
    log = LogFile(path)
    append(path, "unended")
    assert await news(log) == []
    path.write_text(line + "\n")
    assert await news(log) == [line]


async def test_a_deleted_file_is_finished_and_let_go(path):
    path.touch()
    log = LogFile(path)
    held = psutil.Process().num_fds()
    append(path, "last words")
    path.unlink()
    assert await news(log) == ["last words"]
    assert psutil.Process().num_fds() < held


@pytest.mark.parametrize(("make", "remove"), [(os.mkfifo, Path.unlink), (Path.mkdir, Path.rmdir)])
async def test_only_a_regular_file_is_read(path, make, remove):
    make(path)
    log = LogFile(path)
    assert (await news(log), log.problem) == ([], "not a regular file")
    remove(path)
    append(path, "a file at last\n")
    assert (await news(log), log.problem) == (["a file at last"], None)


async def test_far_behind_it_skips_to_the_newest_whole_lines(path):
    log = LogFile(path)
    written = [f"{number:0999}" for number in range(3000)]
    append(path, "\n".join(written) + "\n")
    assert await news(log) == written[-(MAX_READ // 1000) :]
    assert await news(log) == []


async def test_a_stuck_mount_delays_lines_and_loses_none(path, monkeypatch):
    path.touch()
    log = LogFile(path)
    append(path, "one\n")
    freed, pread = threading.Event(), os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: freed.wait() and pread(*arguments))
    for _ in range(2):
        assert await log.read(0.01) == ()
        assert log.problem == "its file system does not answer"
    append(path, "two\n")
    freed.set()
    assert (await news(log) + await news(log), log.problem) == (["one", "two"], None)


async def test_the_past_is_read_if_it_is_wanted(path):
    append(path, "old\n")
    log = LogFile(path, with_past=True)
    assert (await news(log), await news(log)) == (["old"], [])
