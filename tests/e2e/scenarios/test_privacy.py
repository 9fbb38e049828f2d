"""What the real daemon shows to anybody, and what it leaves on the disk."""

import gzip
from pathlib import Path

from tests.e2e.scenarios.groups import Group
from tests.harness import request
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault
from vllm_supervisor.store.database import read_recording

SCHEMA = 'cannot compile {"title": "CONFIDENTIAL"}'
LOAN = """
remedies: {spare-cache: {summary: Use the spare cache., env: {CACHE_PASS: Zq7-Xv9}}}
causes: {silent-rank: {ladder: [spare-cache], ladder_while: {warming: [spare-cache]}}}
"""


def test_neither_a_leader_nor_a_member_shows_a_client_s_text(tmp_path):
    token = tmp_path / "token"
    with Group(
        tmp_path, faults=[Fault("raise", "step", token=str(token), message=SCHEMA)]
    ) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(2)
        leader.ask("hold", "--for", "10m")  # so that the doubt lasts
        token.touch()
        for daemon in (leader, member):
            daemon.wait_for(lambda daemon=daemon: "CONFIDENTIAL" in daemon.status()["reason"])
            assert "CONFIDENTIAL" in daemon.ask("status")
            for route in ("/api/v1/status", "/ready", "/metrics"):
                assert "CONFIDENTIAL" not in request(daemon.listen, route)[1]
            assert daemon.public_status()["targets"][0].keys() == daemon.status().keys()


def test_a_remedy_s_secret_is_not_stored_and_outlasts_the_supervisor(tmp_path):
    options = {
        "policy": QUICK + LOAN,
        "faults": [Fault("spin", "step", unless="CACHE_PASS=Zq7-Xv9")],
    }
    with Simulated(tmp_path, "-tp", "2", **options) as first:
        first.wait_until("serving", remedies=["spare-cache"])
        first.wait_for_ranks(2)[1].kill()
        first.wait_for_incident(3, "recovered")
    with Simulated(tmp_path, "-tp", "2", port=first.port, **options) as second:
        second.wait_until("serving", remedies=["spare-cache"], incidents={})
    database = first.state_dir / "state.db"
    kept = [database, first.stderr, second.stderr]
    recording = gzip.decompress(read_recording(database, 3))
    assert b"CACHE_PASS" in recording
    assert b"Zq7" not in b"".join([*map(Path.read_bytes, kept), recording])
