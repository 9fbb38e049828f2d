"""Our plugin for vLLM in real processes, which py-spy cannot read."""

import ast
import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from vllm_supervisor.probes.plugin import inside, signalling
from vllm_supervisor.probes.plugin.folder import folder_for_commands, place
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.waiting import wait_until

PRELUDE = f"""
import ctypes, operator, os, signal, threading, time
from functools import partial
from itertools import chain, cycle
from {inside.NAME} import SIGNAL, register
def ready(): os.write(1, b"%d\\n" % os.getpid())
def doze(): ready(); time.sleep(600)
def keep_the_gil():
    native = ctypes.PyDLL(None)
    def say(line): return partial(native.write, 1, line, len(line))
    calls = chain([say(b"%d\\n" % os.getpid())], cycle([native.pause, say(b"woken\\n")]))
    all(map(operator.call, calls))  # with no bytecode between the calls
def deep(depth, then): deep(depth - 1, then) if depth else then()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(signalling, "_PATIENCE", 0.03)
    monkeypatch.setattr(signalling, "_FEWEST_RETRIES", 2)
    assert place(folder_for_commands(), {})
    return folder_for_commands()


class Process:
    def __init__(self, output, reader):
        self.pid, self._output, self._reader = int(output.readline()), output, reader
        os.set_blocking(output.fileno(), False)

    async def falls(self, status):
        assert await wait_until(lambda: psutil.Process(self.pid).status() == status, 30)

    async def functions(self, seconds=30, **options):
        """Those of each thread, or why they cannot be read."""
        assert await wait_until(lambda: psutil.Process(self.pid).status() != "running", 30)
        sample = await self._reader.sample([self.pid], seconds, **options)
        threads = sample.stacks.get(self.pid, ())
        return [[frame.function for frame in t] for t in threads] or sample.problems[self.pid]

    def printed(self):
        return self._output.read() or b""

    def is_signal_pending(self):
        return inside.has_signal(inside.status_of(str(self.pid)), "SigPnd")


@contextmanager
def running(code):
    argv, env = [sys.executable, "-S", "-c", PRELUDE + code], {"PYTHONPATH": folder_for_commands()}
    options = {"stdout": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
    with Children() as children, subprocess.Popen(argv, env=env, **options) as child:
        try:
            yield Process(child.stdout, StackReader(children))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def test_it_needs_only_the_standard_library_of_an_old_python():
    tree = ast.parse(Path(inside.__file__).read_text(), feature_version=(3, 8))
    modules = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    modules |= {n.names[0].name for n in ast.walk(tree) if isinstance(n, ast.Import)}
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


async def test_all_threads_and_frames_are_told_with_the_main_thread_first():
    code = """
register()
for _ in range(110): threading.Thread(target=time.sleep, args=[600]).start()
def größe(): deep(150, doze)
größe()"""
    with running(code) as process:
        main, *others = await process.functions()
    assert main[main.index("doze") :] == ["doze", *["deep"] * 151, "größe", "<module>"]
    assert [stack[-1] for stack in others] == ["_bootstrap"] * 110


def test_a_collection_of_garbage_cannot_deadlock_the_process():
    """Python before 3.11.9 collects while it holds a lock that freeing a thread's data needs."""
    code = f"""
import gc, {inside.NAME} as plugin
def ask_with_garbage_due(depth):
    gc.collect(); local = threading.local(); local.cycle = local; del local
    gc.set_threshold(gc.get_count()[0] + depth); plugin._stacks(); gc.set_threshold(700)
for depth in range(1, 6):
    threading.Thread(target=time.sleep, args=[600]).start(); ask_with_garbage_due(depth)
os._exit(not gc.isenabled())"""
    argv, env = [sys.executable, "-S", "-c", PRELUDE + code], {"PYTHONPATH": folder_for_commands()}
    assert subprocess.run(argv, env=env, timeout=30).returncode == 0


async def test_a_forked_worker_answers_for_itself():
    code = "register(); import multiprocessing as m; m.get_context('fork').Process(target=doze).start()"
    with running(code) as process:
        assert "doze" in (await process.functions())[0]


async def test_while_the_gil_is_kept_one_signal_gets_the_main_thread_s_stack():
    code = "register(); threading.Thread(target=time.sleep, args=[600]).start(); keep_the_gil()"
    with running(code) as process:
        assert "not answer in time" in await process.functions(0.15, unpaused=[process.pid])
        assert not process.printed()

        async def is_read_without_a_signal():
            assert await process.functions() == [["keep_the_gil", "<module>"]]
            await process.falls("sleeping")
            return not process.printed()

        assert not await is_read_without_a_signal()
        assert await wait_until(is_read_without_a_signal, 5)  # it has not moved


async def test_a_stack_that_faulthandler_cuts_short_is_no_sample():
    with running("register(); deep(150, keep_the_gil)") as process:
        assert "too deep" in await process.functions()


@pytest.mark.parametrize(
    "code",
    [
        "register(); signal.signal(SIGNAL, signal.SIG_DFL)",
        "register(); signal.pthread_sigmask(signal.SIG_BLOCK, [SIGNAL])",
        "signal.signal(SIGNAL, lambda *_: None); register()",
        "register(); import site; site.main(); __import__('setproctitle').setproctitle('ray::W')",
    ],
    ids=["removed", "blocked", "the-server-s-own", "ray"],
)
async def test_no_signal_is_sent_that_is_unsafe_or_useless(code):
    with running(f"{code}; keep_the_gil()") as process:
        assert "not answer in time" in await process.functions(0.15)
        assert not process.printed()
        assert not process.is_signal_pending()


async def test_a_handler_that_took_the_place_of_ours_gets_one_signal_at_most():
    code = "register(); c = ctypes.CDLL(None); c.signal(SIGNAL, c.getpid); keep_the_gil()"
    with running(code) as process:

        async def is_woken():
            assert "not answer in time" in await process.functions(0.15)
            return process.printed()

        assert await wait_until(is_woken, 30)
        assert not await is_woken()


async def test_a_stopped_process_gets_no_signal():
    with running("register(); keep_the_gil()") as process:
        os.kill(process.pid, signal.SIGSTOP)
        await process.falls("stopped")
        assert "stopped" in await process.functions()
        assert not process.is_signal_pending()


async def test_a_program_that_has_taken_the_process_s_place_is_left_alone():
    with running("register(); os.execv('/bin/sh', ['sh', '-c', 'echo $$; sleep 600'])") as process:
        assert "Connection refused" in await process.functions()


async def test_one_process_s_stacks_never_pass_for_another_s(folder):
    with running("register(); doze()") as other, running("doze()") as process:
        sockets = folder / inside.PROCESSES
        (sockets / f"{other.pid}.sock").rename(sockets / f"{process.pid}.sock")
        assert "another process" in await process.functions()


@pytest.mark.parametrize(
    ("answer", "problem"),
    [(b"Stack \n" * 2**18, "too long"), (b"Stack \n", "cut short"), (b"\xff\nEnd\n", "no stack")],
    ids=["long", "short", "nonsense"],
)
async def test_a_bad_answer_is_no_sample(folder, monkeypatch, answer, problem):
    def reply(_, writer):
        writer.write(answer)
        writer.close()

    monkeypatch.chdir(folder / inside.PROCESSES)
    with Children() as children:
        async with await asyncio.start_unix_server(reply, f"{os.getpid()}.sock"):
            sample = await StackReader(children).sample([os.getpid()], 30)
    assert problem in sample.problems[os.getpid()]


async def test_a_process_whose_folder_is_gone_starts_all_the_same(folder):
    (folder / inside.PROCESSES).rmdir()
    with running("register(); doze()") as process:
        assert "has not loaded our plugin" in await process.functions()


def test_placing_it_again_mends_the_folder_and_clears_what_has_ended(folder):
    ours, ended = (folder / inside.PROCESSES / f"{pid}.sock" for pid in (os.getpid(), 2**22 + 1))
    for file in (ours, ended, module := folder / f"{inside.NAME}.py"):
        file.write_bytes(b"\xff")
    assert place(folder, {})
    assert (ours.exists(), ended.exists()) == (True, False)
    assert module.read_text() == Path(inside.__file__).read_text()


def test_it_is_not_placed_where_it_is_unwanted_or_unsafe(folder, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(folder)
    for elsewhere in ("link", "py-spy", "missing/folder", "two:folders"):
        assert not place(tmp_path / elsewhere, {})
    assert not place(folder, {"SUPERVISOR_PLUGIN": "0"})
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not place(folder, {})


async def test_stalled_servers_take_turns_at_their_stacks_and_none_is_left_out(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    reader, entered, done = StackReader(Children()), [], asyncio.Event()

    async def server(name, seconds):
        async with reader.turn(seconds):
            entered.append(name)
            await done.wait()

    servers = [asyncio.create_task(server(number, 600)) for number in range(20)]
    servers.append(asyncio.create_task(server("overdue", 0.01)))
    assert await wait_until(lambda: "overdue" in entered, 30)
    assert entered == [0, 1, 2, 3, "overdue"]
    done.set()
    await asyncio.gather(*servers)
    assert entered[5:] == list(range(4, 20))
