"""However much the server prints, it all passes through, in bounded memory and with no verdict."""

import filecmp

import pytest

from tests.e2e.faults.rig import MIB, MOST_MEMORY, Supervised

HEADER = "01-01 00:00:00 [worker.py:1]"
# The nth line of each flood, and how many there are. `pid` is that of the stand-in's one rank.
FLOODS = {
    "access-log": ('INFO:     127.0.0.1:{n} - "POST /v1/completions HTTP/1.1" 200 OK\n', 10**6),
    "kept-lines": (f"(Worker pid={{pid}}) INFO {HEADER} step {{n}} is done\n", 10**6),
    "distinct-errors": (f"(Worker pid={{pid}}) ERROR {HEADER} Kind{{n}}Error: no {{n}}\n", 10**5),
    "distinct-pids": (f"(Worker pid=1{{n:07}}) INFO {HEADER} here\n", 10**5),
    "no-newline": ("{n:01000}", 50_000),
}  # fmt: skip


@pytest.mark.parametrize(("line", "count"), FLOODS.values(), ids=FLOODS)
def test_a_flood(server, line, count):
    with Supervised(server, patience=120) as daemon:
        daemon.wait_until("serving")
        pid, flood = server.launches()[0].engine, server / "flood"
        server.put("flood", (line.format(n=n, pid=pid).encode() for n in range(count)))
        try:
            daemon.wait_for(lambda: daemon.stdout.stat().st_size >= flood.stat().st_size)
            assert filecmp.cmp(daemon.stdout, flood, shallow=False)
        finally:
            flood.unlink()
            daemon.stdout.write_bytes(b"")
        daemon.leaves_the_server_alone(canaries=1)
        daemon.cures_a_hang()
        daemon.wait_for_incident(1, "recovered")  # with a recording of the flood
        print(f"peak memory: {daemon.peak_memory() / MIB:.0f} MiB")
        assert daemon.peak_memory() < MOST_MEMORY
