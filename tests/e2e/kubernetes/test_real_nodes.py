"""A real vLLM as two nodes on loopback, each under its own daemon, with the default policy."""

import secrets
import signal
import time

import psutil

from tests.e2e.real_vllm.server import RealVllm
from tests.harness import alive, free_port


def test_a_frozen_rank_on_the_headless_node_is_named_and_the_group_answers_again(tmp_path):
    secret = tmp_path / "secret"
    secret.touch(0o600)
    secret.write_text(secrets.token_hex())
    group = ["--group-secret", secret, "--leader", f"127.0.0.1:{free_port()}"]
    flags = ["-tp", "2", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    flags += ["--master-port", free_port()]

    def node(rank, *more):
        (folder := tmp_path / f"node-{rank}").mkdir()
        return RealVllm(folder, *flags, "--node-rank", rank, *more, options=group)

    started_at = time.time()
    with node(0) as leader, node(1, "--headless") as member:
        ranks = leader.wait_for_ranks(2)
        print(f"{time.time() - started_at:6.1f} s  from the start to serving")
        assert [rank["node"] for rank in leader.status()["ranks"]] == [0, 1]
        assert ranks[1] in member.tree()
        assert leader.complete() == 2
        tops = [psutil.Process(daemon.status()["pid"]) for daemon in (leader, member)]
        old = [process for top in tops for process in (top, *top.children(recursive=True))]

        ranks[1].send_signal(signal.SIGSTOP)
        frozen_at = time.time()
        incident = leader.wait_for_incident(1)
        print(f"{incident['at'] - frozen_at:6.1f} s  from the freeze to: {incident['reason']}")
        assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
        assert not leader.ready()

        incident = leader.wait_for_incident(1, "recovered")
        print(f"{incident['ended_at'] - frozen_at:6.1f} s  from the freeze to serving again")
        frozen = next(process for process in incident["processes"] if process["rank"] == 1)
        assert (frozen["node"], frozen["pid"], frozen["status"]) == (1, ranks[1].pid, "stopped")
        assert any("worker_busy_loop" in frame for frame in frozen["stack"])
        assert leader.complete() == 2
        assert not alive(old)
        assert leader.wait_for_ranks(2)[1] in member.tree()
        member.wait_until("serving")
        assert (len(leader.events("launch")), len(leader.incidents())) == (2, 1)
