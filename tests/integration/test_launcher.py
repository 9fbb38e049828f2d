"""The launcher as its container runs it, and the sidecar's runtime against it."""

import ast
import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.harness import alive
from tests.timeline import policy
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.probes.host import GpuReader
from vllm_supervisor.runtimes.launcher import program as launcher
from vllm_supervisor.runtimes.launcher.program import python_path_with
from vllm_supervisor.runtimes.launcher.sidecar import SidecarRuntime
from vllm_supervisor.runtimes.launcher.volume import Volume
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.system.waiting import wait_until


class Pod:
    def __init__(self, folder, script, output=None):
        self.volume, self.log = Volume(folder / "volume"), folder / "log"
        argv = [sys.executable, "-I", "-S", self.volume.place_launcher(), "sh", "-c", script]
        with self.log.open("wb") as log:
            env = {"PATH": os.environ["PATH"], "KEPT": "1", "DROPPED": "1"}
            self.process = subprocess.Popen(
                argv, stdout=output or log, stderr=output or log, env=env
            )
        self.watching = None

    async def lose_sidecar(self):
        if self.watching:
            self.watching.cancel()
            await asyncio.wait([self.watching])

    async def adopt(self):
        """The earlier output, as a new sidecar gets it."""
        await self.new_sidecar()
        assert (await self.heard(seen.Discovered)).running
        await self.runtime.attach(self.events.append)
        return await self.heard(seen.EarlierOutput)

    async def new_sidecar(self, observing=False, rules="default"):
        def holdings():
            return Resources(policy(), GpuReader(), lambda _: None)

        await self.lose_sidecar()
        self.events, self.warnings = [], []
        self.runtime = SidecarRuntime(
            self.volume, lambda: policy(rules), holdings, self.warnings.append, observing=observing
        )
        self.watching = asyncio.create_task(self.runtime.watch(self.events.append))

    async def heard(self, kind):
        assert await wait_until(lambda: self.all(kind), 30), self.events
        return self.all(kind)[-1]

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def lines(self):
        return [line for printed in self.all(seen.Printed) for line in printed.lines]

    async def start(self, **changes):
        launch = replace((await self.heard(seen.Discovered)).launch, **changes)
        return await self.runtime.start(launch, None, self.events.append)

    async def exit_code(self):
        assert await wait_until(lambda: self.process.poll() is not None, 30)
        return self.process.returncode


@asynccontextmanager
async def running(folder, script, output=None, **options):
    pod = Pod(folder, script, output)
    await pod.new_sidecar(**options)
    try:
        yield pod
    finally:
        pod.watching.cancel()
        await pod.runtime.stop(StopServer(signal.SIGKILL, 0))
        pod.process.kill()
        pod.process.wait()


def test_it_needs_only_the_standard_library_of_an_old_python():
    tree = ast.parse(Path(launcher.__file__).read_text(), feature_version=(3, 8))
    modules = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    modules |= {n.names[0].name for n in ast.walk(tree) if isinstance(n, ast.Import)}
    assert {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names


async def test_it_applies_an_order_passes_output_on_and_outlives_the_server(tmp_path):
    script = 'echo "$KEPT $ADDED ${DROPPED-gone} ${LC_CTYPE-}"; printf last >&2; exit 7'
    async with running(tmp_path, script) as pod:
        await pod.start(env={"PATH": os.environ["PATH"], "KEPT": "1", "ADDED": "$(2)"})
        assert (await pod.heard(seen.Exited)).code == 7
        assert sorted(pod.lines) == ["1 $(2) gone ", "last"]
        assert await wait_until(lambda: "1 $(2) gone \n" in pod.log.read_text(), 30)
        assert (pod.volume.folder / launcher.SOCKET).stat().st_mode & 0o077 == 0
        failure = await pod.start(argv=("no-such-program",))
        assert failure.reason == "no-such-program: No such file or directory"
        assert pod.process.poll() is None


async def test_the_plugin_goes_last_on_the_python_path_and_is_no_part_of_the_launch(tmp_path):
    async with running(tmp_path, 'echo "$PYTHONPATH"; [ -n "$STAY" ] && sleep 600') as pod:
        await pod.start(env={"SUPERVISOR_PLUGIN": "0", "PYTHONPATH": "/alone"})
        await pod.heard(seen.Exited)
        await pod.start(env=(env := {"STAY": "1", "PYTHONPATH": "/theirs"}))
        assert await wait_until(lambda: len(pod.lines) == 2, 30)
        assert pod.lines == ["/alone", f"/theirs:{pod.volume.plugin}"]
        await pod.new_sidecar()
        assert (await pod.heard(seen.Discovered)).running.env == env


@pytest.mark.parametrize("line", ["PYTHONPATH=$PYTHONPATH:/x", "PYTHONPATH=${PYTHONPATH:-/x}", ""])
def test_an_unset_python_path_stays_so_for_a_script_that_reads_it(tmp_path, line):
    script = tmp_path / "start.sh"
    script.write_text(f"#!/bin/sh\n{line}\nexec vllm serve m\n")
    script.chmod(0o755)
    for argv in (
        ["start.sh"],
        ["sh", str(script)],
        ["sh", "-c", f"{script} -v"],
        ["sh", "-c", line],
    ):
        added = python_path_with(tmp_path, argv, {"PATH": str(tmp_path)})
        assert added == ({} if line else {"PYTHONPATH": str(tmp_path)})
        assert python_path_with(tmp_path, argv, {"PYTHONPATH": "/a"}) == {
            "PYTHONPATH": f"/a:{tmp_path}"
        }


@pytest.mark.parametrize(
    ("line", "is_added"),
    [
        ("source $HOME/reads", False),
        ('[ -f ~/reads ] && . "${HOME}/reads"', False),
        ("if true; then . ~/sources; fi", False),
        ("exec DIR/inner.sh", False),
        ('exec "$HOME/inner.sh"', False),
        ("if ! .\t~/reads>/dev/null; then exit; fi", False),
        ('bash -c "source ~/reads && vllm"', False),
        ('source "DIR/also reads"', False),
        ('source "$(dirname "$0")/reads"', False),
        ('cd "$(dirname "$0")"; . ./reads', False),
        ("source $VENV/bin/activate; source activate vllm", True),
        ("source DIR/plain", True),  # as a virtual environment is activated
        ("[ -f /no/such/file ] && . /no/such/file", True),
        (". DIR/start.sh", True),
        ("# . ~/reads\ncp a . && find . -name b", True),
    ],
)
def test_an_unset_python_path_stays_so_for_a_file_that_a_script_leads_to(tmp_path, line, is_added):
    reads = "PYTHONPATH=${PYTHONPATH:-/x}"
    files = {"reads": reads, "inner.sh": reads, "sources": ". ~/reads", "plain": "PATH=/x:$PATH"}
    files |= {"also reads": reads, "start.sh": line.replace("DIR", str(tmp_path))}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    added = python_path_with(tmp_path, ["bash", f"{tmp_path}/start.sh"], {"HOME": str(tmp_path)})
    assert added == ({"PYTHONPATH": str(tmp_path)} if is_added else {})


async def test_a_flood_passes_whole(tmp_path):
    async with running(tmp_path, f"echo first; yes {'x' * 999} | head -n 30000; echo last") as pod:
        await pod.start()
        await pod.heard(seen.Exited)
        assert pod.lines == ["first", *["x" * 999] * 30000, "last"]
        assert await wait_until(lambda: b"last\n" in pod.log.read_bytes(), 30)
        # Its own line about the end goes to the other stream, and may land anywhere in the file.
        printed = re.sub(rb"vllm-supervisor launcher: .*\n", b"", pod.log.read_bytes())
        assert printed.count(b"x" * 999 + b"\n") == 30000


def after(gate, script):
    return f"echo first; until [ -e {gate} ]; do sleep .02; done; {script}"


async def test_a_new_sidecar_gets_the_output_that_was_missed_and_the_end(tmp_path):
    async with running(tmp_path, after(tmp_path / "go", "echo missed; exit 4")) as pod:
        await pod.start()
        await pod.heard(seen.Printed)
        await pod.lose_sidecar()
        (tmp_path / "go").touch()
        assert await wait_until(lambda: "code 4" in pod.log.read_text(), 30)
        assert await pod.adopt() == seen.EarlierOutput(("first", "missed"), False, missed=1)
        assert (await pod.heard(seen.Exited)).code == 4


async def test_of_a_flood_that_nobody_reads_the_start_and_the_end_are_kept(tmp_path):
    flood = f"yes {'x' * 999} | head -n 60000; echo last; touch {tmp_path}/done; exec sleep 600"
    async with running(tmp_path, after(tmp_path / "go", flood), output=subprocess.DEVNULL) as pod:
        await pod.start()
        await pod.heard(seen.Printed)
        await pod.lose_sidecar()
        (tmp_path / "go").touch()
        assert await wait_until((tmp_path / "done").exists, 30)
        assert psutil.Process(pod.process.pid).memory_info().rss < 40 * 2**20
        past = await pod.adopt()
        assert await wait_until(lambda: "last" in (*past.lines, *pod.lines), 30)
        assert (past.lines[0], past.has_gap) == ("first", True)
        assert set(past.lines[1:]) - {"last"} == {"x" * 999}  # no line that has lost its start
        assert "more than it can keep" in pod.warnings[0]


async def test_a_stop_whose_sidecar_goes_away_is_seen_through(tmp_path):
    async with running(tmp_path, "(setsid sleep 600 &); echo up; exec sleep 600") as pod:
        await pod.start()
        await pod.heard(seen.Printed)
        processes = psutil.Process(pod.process.pid).children()
        pod.runtime.expect_stop(True)
        await pod.new_sidecar()
        assert not (await pod.heard(seen.Discovered)).running
        assert await wait_until(lambda: not alive(processes), 30)


async def test_a_new_sidecar_takes_the_server_up_and_can_end_all_of_it(tmp_path):
    async with running(tmp_path, "(setsid sleep 600 &); echo up; exec sleep 600") as pod:
        given = (await pod.heard(seen.Discovered)).launch
        remedied = {**given.env, "REMEDY": "1"}
        first = await pod.start(env=remedied)
        await pod.heard(seen.Printed)
        await pod.new_sidecar()
        assert await pod.heard(seen.Discovered) == seen.Discovered(
            given, replace(given, env=remedied)
        )
        assert await pod.runtime.attach(pod.events.append) == first
        assert (await pod.heard(seen.EarlierOutput)).lines == ("up",)
        processes = psutil.Process(pod.process.pid).children()
        assert len(processes) == 2
        assert await pod.runtime.stop(StopServer(signal.SIGTERM, 5)) == seen.ServerStopped()
        assert alive(processes) == []


async def test_what_a_server_left_while_no_sidecar_ran_goes_before_the_next_starts(tmp_path):
    async with running(tmp_path, "setsid sleep 600 & exit 1") as pod:
        await pod.start()
        await pod.heard(seen.Exited)
        (orphan,) = psutil.Process(pod.process.pid).children()
        await pod.new_sidecar()
        assert isinstance(await pod.start(argv=("sleep", "600")), seen.Launched)
        assert alive([orphan]) == []


async def test_the_kubelet_s_stop_reaches_the_server_and_is_no_failure(tmp_path):
    async with running(tmp_path, "trap 'exit 5' TERM; echo up; while :; do sleep .1; done") as pod:
        await pod.start()
        await pod.heard(seen.Printed)
        pod.process.terminate()
        await pod.heard(seen.StoppedExternally)
        assert (await pod.exit_code(), pod.all(seen.Exited)) == (5, [])


async def test_a_server_that_ignores_a_stop_is_not_waited_for_for_ever(tmp_path):
    rules = "stop: {operator_grace: 0.1s}"
    async with running(tmp_path, "trap '' TERM; echo up; exec sleep 600", rules=rules) as pod:
        await pod.start()
        await pod.heard(seen.Printed)
        pod.process.terminate()
        assert await pod.exit_code() == 128 + signal.SIGKILL


async def test_a_log_that_nobody_reads_stalls_neither_the_server_nor_the_launcher(tmp_path):
    script = f"yes {'x' * 999} | head -n 12000 >&2; echo last >&2"
    async with running(tmp_path, script, output=subprocess.PIPE) as pod:
        await pod.start()
        await pod.heard(seen.Exited)
        assert pod.lines[-1] == "last"
        assert isinstance(await pod.start(argv=("true",)), seen.Launched)


async def test_a_second_supervisor_is_refused_even_if_it_only_observes(tmp_path):
    async with running(tmp_path, "true") as pod:
        with pytest.raises(UsageError, match="another supervisor has the launcher"):
            SidecarRuntime(pod.volume, policy, lambda: None, print, observing=True)
        assert not (pod.volume.folder / launcher.OBSERVERS_ORDER).exists()


async def test_an_observer_that_cannot_write_its_order_names_the_volume(tmp_path):
    volume = Volume(tmp_path)
    (tmp_path / launcher.OBSERVERS_ORDER).with_suffix(".draft").mkdir()
    with pytest.raises(UsageError, match=f"cannot write to {tmp_path}"):
        SidecarRuntime(volume, policy, lambda: None, print, observing=True)


async def test_a_new_launcher_s_command_is_told_before_a_relaunch_is_allowed(tmp_path):
    async with running(tmp_path, "echo old") as pod:
        await pod.heard(seen.Discovered)
        pod.process.kill()
        gone = seen.Blocked(seen.Blocker.RUNTIME, "the launcher has ended")
        assert await wait_until(lambda: gone in pod.events, 30)
        pod.events.clear()
        pod.process.wait()
        pod.process = Pod(tmp_path, "echo new").process
        assert await pod.heard(seen.Blocked) == seen.Blocked(seen.Blocker.RUNTIME, None)
        assert pod.events[0].launch.argv[-1] == "echo new"


async def test_a_server_that_we_have_ordered_is_not_also_found(tmp_path, monkeypatch):
    # So that the runtime is the first to see it.
    monkeypatch.setattr("vllm_supervisor.runtimes.launcher.sidecar._POLL_INTERVAL", 0)
    async with running(tmp_path, "exec sleep 600") as pod:
        await pod.start()
        assert [found for found in pod.all(seen.Discovered) if found.running] == []


async def test_no_process_seems_to_go_first_when_the_container_is_killed(tmp_path):
    async with running(tmp_path, "sleep 600 & echo up; exec sleep 600") as pod:
        await pod.start()
        await pod.heard(seen.Printed)
        before = await pod.runtime.processes()
        child = psutil.Process(max(before.processes, key=lambda p: p.parent != pod.process.pid).pid)
        pod.process.kill()
        child.kill()
        pod.process.wait()  # without a turn for the runtime, as if the sample came first
        assert await pod.runtime.processes() == before


async def test_a_killed_launcher_is_a_failure_and_then_an_obstacle(tmp_path):
    async with running(tmp_path, "exec sleep 600") as pod:
        await pod.start()
        pod.process.kill()
        assert (await pod.heard(seen.Exited)).code == -signal.SIGKILL
        assert (await pod.heard(seen.Blocked)).reason == "the launcher has ended"


async def test_under_an_observer_it_needs_no_sidecar_and_exits_with_the_server(tmp_path):
    async with running(tmp_path, "kill -9 $$", observing=True) as pod:
        pod.watching.cancel()
        assert await pod.exit_code() == 128 + signal.SIGKILL


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 2}', b'{"format": 3}'])
async def test_a_launcher_whose_status_cannot_be_read_is_an_obstacle(tmp_path, content):
    def greet(_, writer):
        writer.write(launcher.frame(launcher.STATUS, content))

    async with await asyncio.start_unix_server(greet, tmp_path / launcher.SOCKET):
        with pytest.raises(UsageError, match="of another version"):
            await Volume(tmp_path).connect(30)
