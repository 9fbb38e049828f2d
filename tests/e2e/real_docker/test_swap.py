"""The recreate as a transaction: cut short at any step, it loses nothing."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from tests.e2e.real_docker.containers import CURE, SERVE, Server, attached, differences, names
from tests.e2e.real_docker.relay import Relay
from tests.harness import cli
from tests.timeline import policy
from vllm_supervisor.runtimes.docker.client import DockerClient
from vllm_supervisor.runtimes.docker.ownership import ContainerOwner
from vllm_supervisor.runtimes.docker.replace import Replacer, SwapFailed
from vllm_supervisor.simulator.faults import Fault
from vllm_supervisor.store.ownership import OwnershipFiles

# A restart cannot help with this, so the first failure is met with a recreate.
FAULT = Fault("freeze", "first-request", rank=0, unless=CURE)
AT_ONCE = """
causes: {engine-stall: {restart: last}}
remedies: {no-p2p: {min_ranks: 1}}
"""
KINDS = {
    "plain": ["--restart=always", "--label=com.docker.compose.project=of-its-image"],
    "rm": ["--rm"],
    "compose": ["--label=com.docker.compose.config-hash=1"],
}
# Each change that a recreate makes, by a word of its request and its place among such requests.
STEPS = {
    "plain": [("stop", 1), ("create", 1), ("connect", 1), ("update", 1), ("rename", 1), ("rename", 2), ("start", 1)],
    "rm": [("create", 1), ("stop", 1), ("rename", 1)],
    "compose": [("DELETE", 1)],
}  # fmt: skip
CASES = [(kind, *step) for kind, steps in STEPS.items() for step in steps]


@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.variant), "after"])
@pytest.mark.parametrize(("kind", "word", "place"), CASES)
def test_sigkill_at_each_step_loses_nothing(tmp_path, engine, kind, word, place, moment):
    engine.docker("network", "create", "second")
    server = Server(engine, *KINDS[kind], "-v", "/data", faults=[FAULT], command=SERVE[:5])
    engine.docker("network", "connect", "--alias=api", "second", "vllm")
    engine.docker("exec", "vllm", "touch", "/data/kept")
    before, count = server.inspect(), itertools.count(1)

    def kill(request):
        if is_due := word in request.partition("?")[0] and next(count) == place:
            first.logged("fallback")
            first.process.kill()
            first.process.wait()
        return is_due

    relay = Relay(engine, **{moment: kill})
    with relay, attached(tmp_path, engine, url=relay.url, policy=AT_ONCE) as first:
        assert first.exit_code() == -9
    assert (len(first.events("fallback")), first.events("restart")) == (1, [])
    with attached(tmp_path, engine, policy=AT_ONCE) as second:
        second.wait_until("serving", remedies=["no-p2p"])
        assert server.answers()
    changed = differences(before, server.inspect()).keys()
    assert changed == {"Config.Cmd", "Config.Env", "HostConfig.Mounts"}
    assert len(names(engine)) == (2 if kind == "plain" else 1)

    assert cli("reset", "--state-dir", second.state_dir).returncode == 0
    assert names(engine) == ["vllm"]
    assert differences(before, server.inspect()).keys() <= {"HostConfig.Mounts"}
    assert (server.inspect()["Id"] == before["Id"]) == (kind == "plain")
    engine.docker("exec", "vllm", "ls", "/data/kept")


def swap(engine, folder, name):
    """Give a container that has never run a stand-in with one more variable."""

    async def work():
        files, timing = OwnershipFiles(folder), lambda: policy().stop
        owner = ContainerOwner(DockerClient(engine.url), name, name, files, timing, lambda *_: None)
        original = await Replacer(owner).holder()
        await owner.record_watching(original)
        launch = original.launch
        await Replacer(owner).swap(replace(launch, env={**launch.env, "A": "1"}), grace=0)

    asyncio.run(work())


@pytest.mark.parametrize(
    "options",
    [
        [
            "--gpus",
            '"device=0,1"',
            "--ipc=host",
            "--ulimit=memlock=-1:-1",
            "--restart=on-failure:3",
        ],
        ["--network=host", "--pid=host", "--uts=host", "--user=7:7", "--read-only", "--tty", "-i"],
        ["--network=container:other", "--ipc=container:other", "--stop-signal=SIGINT"],
        ["--network=none", "--hostname=mine", "--health-cmd=true", "--cpus=0.5", "--entrypoint="],
        [
            "--link=other:alias",
            "--mac-address=02:42:ac:11:00:99",
            "-P",
            "--expose=9",
            "--privileged",
        ],
    ],
    ids=["gpus", "host", "joined", "none", "links"],
)
def test_other_kinds_of_container_keep_their_settings(tmp_path, engine, options):
    engine.docker("run", "-d", "--name", "other", "--ipc=shareable", "lab-sim:1", "sleep", "600")
    engine.docker("create", "--name", "vllm", *options, "lab-sim:1", *SERVE)
    before = engine.inspect("vllm")
    swap(engine, tmp_path, "vllm")
    assert engine.inspect("vllm")["Id"] != before["Id"]
    assert differences(before, engine.inspect("vllm")).keys() == {"Config.Env"}


def test_no_recreate_begins_unless_the_original_is_on_disk(tmp_path, engine):
    engine.docker("create", "--name", "vllm", "lab-sim:1", *SERVE)
    before = engine.inspect("vllm")
    (tmp_path / "vllm.draft").symlink_to("/dev/full")
    with pytest.raises(SwapFailed, match="state directory"):
        swap(engine, tmp_path, "vllm")
    assert (names(engine), engine.inspect("vllm")) == (["vllm"], before)
