"""Samples of processes at rest reuse their commands, and must still see what changes."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from tests.timeline import policy
from vllm_supervisor.probes.host import GpuReader
from vllm_supervisor.runtimes import shm, tree
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import wait_until

OBEYS = """
import sys, time
from setproctitle import setproctitle
setproctitle("VLLM::Worker_DP0")
while print(flush=True) or (line := sys.stdin.readline()):
    exec(line)
"""


class Server:
    def __init__(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen([sys.executable, "-c", OBEYS], **pipes))
        stack.callback(self.process.kill)
        self.process.stdout.readline()
        self.resources = tree.Resources(policy(), GpuReader(), lambda _: None)
        self.resources.adopt(procfs.identity(self.process.pid), "", reaper=0)

    def do(self, code):
        print(code, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    async def sample(self):
        return (await self.resources.sample()).processes[0]


@pytest.fixture
async def at_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(shm, "SHM", tmp_path)  # other tests' files would cause a full look
    with ExitStack() as stack:

        async def start():
            await (server := Server(stack)).sample()
            return server

        yield start


@pytest.mark.parametrize(
    ("title", "work", "samples"),
    [
        ("VLLM::EngineCore", 0, 1),
        # The kernel's short name for the process stays the same with these.
        ("VLLM::Worker_DP0_TP1", 0.2, 1),
        ("VLLM::Worker_DP0_TP1", 0, 11),
    ],
)
async def test_a_new_title_is_seen(at_rest, title, work, samples):
    server = await at_rest()
    server.do(f"setproctitle({title!r}); until = time.process_time() + {work}")
    server.do("while time.process_time() < until: pass")
    assert [await server.sample() for _ in range(samples)][-1].command == title


async def test_reading_and_stopping_are_seen_in_the_next_sample(at_rest):
    server = await at_rest()
    before = await server.sample()
    server.do("pass")
    assert (await server.sample()).read_bytes == before.read_bytes + len("pass\n")
    server.process.send_signal(signal.SIGSTOP)
    assert await wait_until(lambda: procfs.stat(server.process.pid).state == "T", 30)
    assert (await server.sample()).stopped


async def test_a_command_that_cannot_be_read_delays_no_other_server(at_rest, monkeypatch):
    stuck, other = await at_rest(), await at_rest()
    is_stuck, may_go_on, read = threading.Event(), threading.Event(), procfs.command

    def command(pid):
        if pid == stuck.process.pid:
            assert threading.current_thread() is not threading.main_thread()
            is_stuck.set()
            may_go_on.wait(60)
        return read(pid)

    monkeypatch.setattr(procfs, "command", command)
    for server in (stuck, other):
        server.do("setproctitle('new')")
    waiting = asyncio.create_task(stuck.sample())
    assert await wait_until(is_stuck.is_set, 30)
    assert (await other.sample()).command == "new"
    assert not waiting.done()
    may_go_on.set()
    assert (await waiting).command == "new"
