"""What is worked out from Docker's documents and streams. tests/e2e/real_docker has the real ones."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.runtimes.docker.container import Container, parse_timestamp, reach
from vllm_supervisor.runtimes.docker.logs import LogParser
from vllm_supervisor.store.ownership import OwnershipFiles

PIECE = 16 * 1024


def container(name, mode="bridge", published=None, **networks):
    ports = {"8000/tcp": published and [{"HostIp": published, "HostPort": "9000"}]}
    networks = {n: {"IPAddress": ip, "Gateway": ip[:-1] + "1"} for n, ip in networks.items()}
    settings = {"Networks": networks, "Ports": ports}
    return Container({"Id": name, "HostConfig": {"NetworkMode": mode}, "NetworkSettings": settings})


SIDECAR = container("us", ours="10.1.0.2")


@pytest.mark.parametrize(
    ("binds", "server", "own", "url"),
    [
        ("0.0.0.0", container("s", published="0.0.0.0", other="10.2.0.3"), None, "127.0.0.1:9000"),
        ("0.0.0.0", container("s", other="10.2.0.3"), None, "10.2.0.3:8000"),
        ("0.0.0.0", container("s", other="10.2.0.3"), container("us", "host"), "10.2.0.3:8000"),
        ("127.0.0.1", container("s", "host"), None, "127.0.0.1:8000"),
        ("127.0.0.1", container("s", published="0.0.0.0", other="10.2.0.3"), None, None),
        ("0.0.0.0", container("s", "none"), None, None),
        ("0.0.0.0", container("s", published="0.0.0.0", other="10.2.0.3", ours="10.1.0.3"), SIDECAR, "10.1.0.3:8000"),
        ("0.0.0.0", container("s", published="0.0.0.0", other="10.2.0.3"), SIDECAR, "10.1.0.1:9000"),
        ("0.0.0.0", container("s", published="127.0.0.1", other="10.2.0.3"), SIDECAR, None),
        ("0.0.0.0", container("s", "host"), SIDECAR, "10.1.0.1:8000"),
        ("localhost", container("s", "host"), SIDECAR, None),
        ("localhost", SIDECAR, SIDECAR, "localhost:8000"),
    ],
)  # fmt: skip
def test_where_a_server_is_reached(binds, server, own, url):
    found = reach(Endpoint(binds, 8000), server, own)
    assert (found and found.url) == (url and f"http://{url}")


@given(
    tty=st.booleans(),
    # Each line's stream, length, and the seconds since the last; 0 gives equal stamps.
    lines=st.lists(st.tuples(st.sampled_from([1, 2]), st.sampled_from([1, 9, PIECE, 40_000]), st.sampled_from([0, 0, 1, 3])), max_size=10),
    cuts=st.lists(st.floats(0, 1), max_size=5),
)  # fmt: skip
def test_a_log_cut_anywhere_loses_and_repeats_nothing(tty, lines, cuts):
    messages, second = [], 0
    for number, (stream, length, pause) in enumerate(lines):
        second += pause
        stamp = f"2026-01-01T00:00:{second:02}.000000000Z"
        text = f"{number}{'x' * (length - 1)}\n".encode()
        for at in range(0, len(text), PIECE):
            message = f"{stamp} ".encode() + text[at : at + PIECE]
            header = b"" if tty else bytes([stream, 0, 0, 0]) + len(message).to_bytes(4)
            messages.append((parse_timestamp(stamp), header + message))

    reader, heard = LogParser(0), []
    for share in [*cuts, 1]:
        since = reader.reconnect(tty=tty)
        sent = b"".join(message for stamp, message in messages if stamp >= since)
        sent = sent[: int(share * len(sent))]
        for at in range(0, len(sent), 5000):
            heard += reader.feed(sent[at : at + 5000])
    expected = [f"{n}{'x' * (length - 1)}"[:8192] for n, (_, length, _) in enumerate(lines)]
    assert [*heard, *reader.finish()] == expected


def test_the_first_format_of_custody_opens_whole(tmp_path):
    shutil.copy(Path(__file__).with_name("custody-format-1.json"), tmp_path / "vllm.json")
    custody = OwnershipFiles(tmp_path).load("vllm")
    assert Container(custody.original).launch.argv == ("vllm", "serve", "model")
    assert (custody.swap.arrival, custody.owes_start) == ("b2", True)
    assert custody.swap.body["Cmd"][-1] == "--enforce-eager"


@pytest.mark.parametrize(
    ("text", "problem"),
    [('{"format": 2}', "has format 2; upgrade"), ('{"format": 1}', "is damaged"), ("[", "is damaged"), ("7", "is damaged")],
)  # fmt: skip
def test_a_file_of_custody_that_cannot_be_read_is_kept(tmp_path, text, problem):
    (tmp_path / "vllm.json").write_text(text)
    with pytest.raises(UsageError, match=problem):
        OwnershipFiles(tmp_path).load("vllm")
    assert (tmp_path / "vllm.json").read_text() == text
