"""`run --config`: containers by name and by label, beside a command of our own."""

import signal
import sys

from tests.e2e.real_docker.containers import RECURRING_HANG, SERVE, Server, supervisor
from tests.harness import free_port, request
from vllm_supervisor.simulator.faults import Fault

SMALL = SERVE[:5]


def fleet(folder, engine, targets):
    (folder / "config.yaml").write_text(f"version: 1\ntargets:\n{targets}")
    return supervisor(folder, engine.url, "--config", folder / "config.yaml")


def test_targets_come_and_go_and_only_the_selected_are_touched(tmp_path, engine):
    targets = f"""
  mine: {{command: {sys.executable} -m vllm_supervisor.simulator serve m --port {free_port()}}}
  named: {{container: hopeless}}
  labelled: {{label: [llm=yes, team]}}
"""
    labels, frozen = ["--label=llm=yes", "--label=team=a"], [Fault("freeze", "load", rank=0)]
    Server(engine, name="hopeless", command=[*SMALL, "--no-such-flag"]).docker("wait")
    stranger = Server(engine, "--label=llm=yes", name="stranger", command=SMALL, faults=frozen)
    engine.docker("create", "--name", "retired", *labels, "lab-sim:1", *SMALL)
    life = stranger.life()
    with fleet(tmp_path, engine, targets) as daemon:
        daemon.wait_until("stopped", "named")
        engine.docker("start", "hopeless")
        daemon.wait_until("failed", "named", last_cause="bad-arguments")
        own = daemon.wait_until("serving", "mine")

        late = Server(engine, *labels, name="late", faults=[RECURRING_HANG])
        daemon.wait_until("serving", "late", remedies=["no-p2p"])
        assert daemon.targets().keys() == {"mine", "named", "late"}  # not the parked original
        assert [request(daemon.listen, f"/ready/{n}")[0] for n in ("late", "named")] == [200, 503]

        late.docker("rm", "--force")
        impostor = Server(engine, name="late", command=SMALL, faults=frozen)
        daemon.wait_for(lambda: "late" not in daemon.targets())
        assert 'target="late"' not in request(daemon.listen, "/metrics")[1]
        assert daemon.status("mine")["pid"] == own["pid"]
        assert "mine | (APIServer" in daemon.stdout.read_text()
        attachments = [event["target"] for event in daemon.events("attach")]
    assert attachments == ["named", "late"]
    assert stranger.life() == life
    assert impostor.is_running()


def test_a_reload_adds_and_drops_containers_without_touching_them(tmp_path, engine):
    servers = [Server(engine, "--label=llm", name=name, command=SMALL) for name in ("aa", "bb")]
    lives = [server.life() for server in servers]
    with fleet(tmp_path, engine, "  first: {container: aa}") as daemon:
        daemon.wait_until("serving", "first")
        for targets, expected in (
            ("all: {label: llm}", {"aa", "bb"}),
            ("bb: {container: bb}", {"bb"}),
        ):
            (tmp_path / "config.yaml").write_text(f"version: 1\ntargets: {{{targets}}}")
            daemon.process.send_signal(signal.SIGHUP)
            daemon.wait_for(lambda e=expected: daemon.targets().keys() == e and daemon.ready())
    assert [server.life() for server in servers] == lives


def test_a_config_waits_for_the_engine(tmp_path, engine):
    Server(engine, "--restart=always", "--label=llm", command=SMALL)
    engine.stop()
    with fleet(tmp_path, engine, "  all: {label: llm}\n  other: {container: absent}") as daemon:
        daemon.wait_for(lambda: "cannot reach" in daemon.status("other").get("reason", ""))
        engine.start()
        daemon.wait_until("serving", "vllm")
        daemon.wait_until("stopped", "other", reason="there is no container of this name")


def test_the_breaker_gives_containers_that_hang_together_their_turns(tmp_path, engine):
    names = ("aa", "bb", "cc")
    for name in names:
        Server(engine, "--restart=always", "--label=llm", name=name, command=SMALL)
    (tmp_path / "config.yaml").write_text("version: 1\ntargets: {all: {label: llm}}")
    policy = """
doubts: {engine-stopped: {when: {engine_stopped_for: 0.2s}}}
hangs: {engine-stopped: {when: {engine_stopped_for: 3s}}}
"""
    options = ["--config", tmp_path / "config.yaml"]
    with supervisor(tmp_path, engine.url, *options, policy=policy) as daemon:
        for rank in [daemon.wait_for_ranks(1, name)[0] for name in names]:
            rank.suspend()
        daemon.wait_for(lambda: [i["outcome"] for i in daemon.incidents()] == ["recovered"] * 3)
        first, *later = daemon.incidents()
        assert all(each["at"] >= first["ended_at"] for each in later)
