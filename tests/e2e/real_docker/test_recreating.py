"""Fallback in a container: a replacement takes the original's place, and `reset` brings it back."""

import json

import pytest

from tests.e2e.real_docker.containers import (
    CURE,
    RECURRING_HANG,
    SERVE,
    Server,
    attached,
    differences,
    names,
)
from tests.harness import cli
from vllm_supervisor.simulator.faults import Fault, encode

UNFUSED = '{"pass_config": {"fuse_allreduce_rms": false}}'
FLAGS = ["--disable-custom-all-reduce", "--compilation-config", UNFUSED]
VARIABLES = [CURE, "VLLM_ALLREDUCE_USE_SYMM_MEM=0", "VLLM_ALLREDUCE_USE_FLASHINFER=0"]


def build(engine, folder, tag, *lines):
    (context := folder / tag.replace(":", "-")).mkdir()
    (context / "Dockerfile").write_text("\n".join(["FROM lab-sim:1", *lines]))
    engine.docker("build", "--tag", tag, context)
    return engine.inspect(tag)["Id"]


def reset(daemon):
    done = cli("reset", "--state-dir", daemon.state_dir)
    assert done.returncode == 0, done.stderr


def test_a_stand_in_differs_only_in_the_remedy_and_reset_brings_the_original_back(tmp_path, engine):
    for network, subnet in (("front", "172.30.1.0/24"), ("back", "172.30.2.0/24")):
        engine.docker("network", "create", "--subnet", subnet, network)
    options = ["--network=front", "--network-alias=llm", "--ip=172.30.1.9", "--restart=always"]
    options += ["-v", "/anonymous", "--mount", "type=volume,target=/mounted", "-v", "named:/named"]
    options += ["-v", f"{tmp_path}:/bound:ro", "--tmpfs=/scratch", "--ulimit=nofile=999:999"]
    options += ["--label=team=a", "--cap-add=IPC_LOCK", "--device=/dev/null:/dev/gpu", "--init"]
    options += [
        "--env=HF_TOKEN=hf_secret_secret",
        "--log-opt=max-size=9m",
        "--add-host=db:10.0.0.1",
    ]
    server = Server(engine, *options, faults=[RECURRING_HANG])
    engine.docker("network", "connect", "--alias=api", "back", "vllm")
    files = ["/anonymous/a", "/mounted/b", "/named/c"]
    engine.docker("exec", "vllm", "touch", *files, "/in-the-original-s-own-layer")
    before = server.inspect()

    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
        assert server.answers()
        after = server.inspect()
        changed = differences(before, after)
        assert changed.pop("Config.Cmd") == (list(SERVE), [*SERVE, *FLAGS])
        assert changed.pop("Config.Env")[1] == [*before["Config"]["Env"], *VARIABLES]
        volumes = {mount["Destination"]: mount.get("Name") for mount in before["Mounts"]}
        assert {m["Target"]: m["Source"] for m in changed.pop("HostConfig.Mounts")[1]} == {
            path: volumes[path] for path in ("/anonymous", "/mounted")
        }
        assert not changed
        engine.docker("exec", "vllm", "ls", *files)
        parked = engine.inspect(before["Id"])
        assert names(engine) == ["vllm", parked["Name"][1:]]
        assert parked["HostConfig"]["RestartPolicy"]["Name"] == "no"
        assert "hf_secret" not in daemon.stderr.read_text()
        assert (daemon.state_dir / "containers/vllm.json").stat().st_mode & 0o077 == 0

    with attached(tmp_path, engine) as daemon:  # as after an upgrade
        daemon.wait_until("serving", remedies=["no-p2p"])
        assert server.inspect()["State"]["StartedAt"] == after["State"]["StartedAt"]
        reset(daemon)
        daemon.logged("launch")
    assert names(engine) == ["vllm"]
    assert server.inspect()["Id"] == before["Id"]
    assert not differences(before, server.inspect())
    engine.docker("exec", "vllm", "ls", *files, "/in-the-original-s-own-layer")
    assert "hf_secret" not in (daemon.state_dir / "containers/vllm.json").read_text()


def test_reset_needs_no_supervisor_and_no_parked_container(tmp_path, engine):
    server = Server(engine, "-v", "/data", faults=[RECURRING_HANG])
    engine.docker("exec", "vllm", "touch", "/data/kept")
    before = server.inspect()
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
    engine.docker("system", "prune", "--force", "--volumes")
    assert names(engine) == ["vllm"]
    reset(daemon)
    assert differences(before, server.inspect()).keys() == {"HostConfig.Mounts"}
    engine.docker("exec", "vllm", "ls", "/data/kept")
    status = json.loads(cli("status", "--json", "--state-dir", daemon.state_dir).stdout)
    assert status["targets"][0]["remedies"] == []
    assert not json.loads((daemon.state_dir / "containers/vllm.json").read_text())["owes_start"]


def test_a_reset_that_cannot_succeed_leaves_the_stand_in_serving(tmp_path, engine):
    build(
        engine,
        tmp_path,
        "bad:1",
        "RUN rm /usr/local/bin/vllm",
        "RUN ln -s /bin/false /usr/local/bin/vllm",
    )
    server = Server(engine)
    with attached(tmp_path, engine, policy="allow: [roll-back-image]") as daemon:
        daemon.wait_until("serving", reason="it answers")
        server.docker("rm", "--force")
        server.create("bad:1")
        daemon.wait_until("serving", remedies=["roll-back-image"])
        life = server.life()
        engine.docker("container", "prune", "--force")
        engine.docker("rmi", "bad:1")
        reset(daemon)
        daemon.wait_for(lambda: "its replacement stays" in daemon.events("recreate")[-1]["reason"])
        daemon.wait_until("serving")
    engine.docker("rename", "vllm", "mine")
    refused = cli("reset", "--state-dir", daemon.state_dir)
    assert (refused.returncode, "has been renamed to mine" in refused.stderr) == (2, True)
    server.name = "mine"
    assert (server.life(), server.answers()) == (life, True)


@pytest.mark.parametrize(
    ("options", "command", "entrypoint", "arguments"),
    [
        (["--entrypoint=vllm"], SERVE[1:], ["vllm"], [*SERVE[1:], *FLAGS]),
        ([], ["sh", "-c", f"exec {' '.join(SERVE)}"], None, None),
    ],
    ids=["entrypoint", "script"],
)
def test_flags_are_edited_where_they_can_be(
    tmp_path, engine, options, command, entrypoint, arguments
):
    server = Server(engine, *options, command=command, faults=[RECURRING_HANG])
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
        config = server.inspect()["Config"]
        assert (config["Entrypoint"], config["Cmd"]) == (entrypoint, arguments or command)
        assert CURE in config["Env"]
        advice = " ".join(daemon.incidents()[-1]["advice"])
        assert ("the flags are inside a script" in advice) == (arguments is None)


@pytest.mark.parametrize(
    ("size", "policy", "changes"),
    [
        ("64m", "", {"HostConfig.ShmSize": (64 * 2**20, 16 * 2**30)}),
        (
            "32g",
            "allow: [host-ipc]",
            {
                "HostConfig.IpcMode": ("private", "host"),
                "HostConfig.SecurityOpt": (None, ["label=disable"]),
            },
        ),
    ],
    ids=["larger-shm", "host-ipc"],
)
def test_a_small_dev_shm_is_cured(tmp_path, engine, size, policy, changes):
    # It fails for as long as /dev/shm has the size that it was given.
    too_small = f'[ "$(df -h --output=size /dev/shm | tail -1 | xargs)" = {size.upper()} ]'
    message = "RuntimeError: Insufficient space in /dev/shm"
    script = f"if {too_small}; then echo '{message}'; exit 1; fi; exec {' '.join(SERVE)}"
    server = Server(engine, "--shm-size", size, "--restart=always", command=["sh", "-c", script])
    before = server.inspect()
    with attached(tmp_path, engine, policy=policy) as daemon:
        assert daemon.wait_until("serving")["last_cause"] == "shm-too-small"
        found = differences(before, server.inspect())
        assert {k: v for k, v in found.items() if k.startswith(("Config", "HostConfig"))} == changes


@pytest.mark.parametrize("allowed", [True, False])
def test_a_bad_image_is_rolled_back_if_that_is_allowed(tmp_path, engine, allowed):
    message = "CUDA error: unspecified launch failure"
    fault = encode(Fault("raise", "load", message=message))["PLANTED_FAULTS"]
    good = build(engine, tmp_path, "app:latest", "ENV RELEASE=old", 'ENTRYPOINT ["vllm", "serve"]')
    run = [
        "run",
        "-d",
        "--name",
        "vllm",
        "-e",
        "MINE=1",
        "app:latest",
        *SERVE[2:],
        "--enforce-eager",
    ]
    engine.docker(*run)
    policy = "allow: [roll-back-image]" if allowed else ""
    with attached(tmp_path, engine, policy=policy) as daemon:
        daemon.wait_until("serving", reason="it answers")
        lines = [f"ENV RELEASE=new PLANTED_FAULTS='{fault}'", 'ENTRYPOINT ["env", "vllm", "serve"]']
        bad = build(engine, tmp_path, "app:new", *lines)
        engine.docker("tag", "app:new", "app:latest")
        engine.docker("rm", "--force", "vllm")
        engine.docker(*run)
        incident = daemon.wait_for_incident(*((1, "recovered") if allowed else (3, "gave-up")))
        assert incident["cause"] == "cuda-launch-failure"
        now = engine.inspect("vllm")
        if allowed:
            assert (now["Image"], incident["remedies"]) == (good, ["roll-back-image"])
            assert {"MINE=1", "RELEASE=old"} <= set(now["Config"]["Env"])
            assert now["Config"]["Entrypoint"] == ["vllm", "serve"]
        else:
            assert now["Image"] == bad
            assert f"(image {good[7:19]}) The policy needs `allow:" in incident["advice"][0]


def test_a_remedy_that_docker_cannot_apply_is_taken_back(tmp_path, engine):
    build(engine, tmp_path, "old:1", "ENV RELEASE=gone")
    server = Server(engine, image="old:1")
    with attached(tmp_path, engine, policy="allow: [roll-back-image]") as daemon:
        daemon.wait_until("serving", reason="it answers")
        server.docker("rm", "--force")
        engine.docker("rmi", "old:1")
        server.create(command=[*SERVE, "--no-such-flag"])
        original = server.life()[0]
        daemon.wait_until("failed", remedies=[])
        daemon.wait_for_incident(2)
        assert [i["cause"] for i in daemon.incidents()] == ["bad-arguments", "recreate-failed"]
        assert (names(engine), server.life()[0]) == (["vllm"], original)


def test_a_moved_tag_does_not_change_the_image(tmp_path, engine):
    image = build(engine, tmp_path, "moving:1", "ENV A=1")
    server = Server(engine, image="moving:1", faults=[RECURRING_HANG])
    engine.docker("tag", "lab-base:1", "moving:1")
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
        assert server.inspect()["Image"] == image


@pytest.mark.parametrize("command", [["-tp", "2"], []], ids=["and-a-command", "alone"])
def test_a_flag_in_the_entrypoint_is_edited_there(tmp_path, engine, command):
    entrypoint = [*SERVE[:5], "--no-enforce-eager", "--dtype", "half"]
    build(engine, tmp_path, "baked:1", f"ENTRYPOINT {json.dumps(entrypoint)}")
    message = "CUDA error: unspecified launch failure"
    fault = Fault("raise", "load", rank=0, message=message, unless="--enforce-eager")
    server = Server(engine, "--restart=always", image="baked:1", command=command, faults=[fault])
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["enforce-eager"])
    config, edited = server.inspect()["Config"], [*SERVE[:5], "--enforce-eager", "--dtype", "half"]
    assert (config["Entrypoint"], config["Cmd"] or []) == (edited, command)
