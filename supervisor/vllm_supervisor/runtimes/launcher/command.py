"""Run the user's command under a launcher of our own, and adopt one that was left running.

Each launch has its own launcher, which listens on an abstract socket. The socket is named after the
launch's marker, and that is in the resource record before anything starts.
"""

import asyncio
import json
import marshal
import os
import secrets
import shutil
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from signal import SIGKILL

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.grammar import CommandLineGrammar
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import HostReader, oom_kills
from vllm_supervisor.probes.plugin.folder import folder_for_commands, place
from vllm_supervisor.runtimes.base import Listener, Started
from vllm_supervisor.runtimes.launcher import program
from vllm_supervisor.runtimes.launcher.link import (
    MARKER,
    Given,
    LauncherStatus,
    Link,
    changed,
    changes_between,
)
from vllm_supervisor.runtimes.launcher.runtime import ANSWER_TIMEOUT, LauncherRuntime
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.system.children import Children, without_our_variables
from vllm_supervisor.system.output import Sink
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import read_config

# Both as they are now, since an upgrade may replace our files and our virtual environment. The
# launcher gets its code compiled, which saves it 2 MiB.
_CODE = marshal.dumps(SourceFileLoader("launcher", program.__file__).get_code("launcher"))
_RUN_CODE = "import marshal, sys; exec(marshal.loads(sys.stdin.buffer.read()))"
_PYTHON = os.path.realpath(sys.executable)


@dataclass(frozen=True)
class Unsupervised:
    """A server that an earlier supervisor has left with its launcher."""

    link: Link
    resources: Resources
    discovered: seen.Discovered


@dataclass(frozen=True)
class Host:
    """What the runtimes of all commands share."""

    children: Children
    leftovers: list[Resources]  # of earlier supervisors, which may have survived SIGKILL
    settle: Callable[[], Awaitable[None]]  # waits until the resource record is on disk


async def find_unsupervised(resources: Resources, command: Command) -> Unsupervised | None:
    """Ask the launcher of an earlier launch whether it has a server for this command to adopt."""
    with suppress(OSError, UsageError):
        link = await _connect(resources.tree.marker)
        if discovered := _discovered(link.status, command):
            return Unsupervised(link, resources, discovered)
        link.close()
    return None


class CommandRuntime(LauncherRuntime):
    def __init__(
        self,
        given: Callable[[], Launch],
        policy: Callable[[], Policy],
        new_resources: Callable[[], Resources],
        writers: Sequence[Sink],
        warn: Callable[[str], None],
        host: Host,
        found: Unsupervised | None,
    ) -> None:
        """`given` returns the user's launch, without remedies."""
        super().__init__(policy, new_resources, writers, warn)
        self._given, self._host = given, host
        self._found = found.discovered if found else None
        self._machine = HostReader()
        if found:
            self._link, self._resources = found.link, found.resources
            self._own(found.link)

    def left_running(self) -> seen.Discovered | None:
        return self._found

    async def attach(self, listener: Listener) -> seen.Launched:
        assert self._link
        place(folder_for_commands(), self._given().env)  # which keeps cleaners out of the folder
        launched = self._follow(self._link, listener, is_adopted=True)
        asyncio.get_running_loop().call_soon(self._report_progress)  # the launcher may have gone
        return launched

    async def processes(self) -> seen.ProcessesSampled:
        return await self._resources.sample()

    async def host(self, seconds: float) -> seen.Host:
        return await self._machine.read(seconds)

    async def read_config(self, command: Command) -> Mapping[str, object]:
        return read_config(command)

    def forward(self, signal: int) -> None:
        self._resources.signal_top(signal)

    async def _clear(self) -> tuple[int, ...]:
        self.expect_stop(True)
        for earlier in self._host.leftovers:
            if earlier.tree.known and (survivors := await earlier.release(SIGKILL, 0)):
                return survivors
        if (self._link or self._resources.tree.known) and (left := await self._release(SIGKILL, 0)):
            return left
        await self._after_stop()
        return ()

    async def _start(self, launch: Launch, listener: Listener) -> Started:
        token, self._resources = secrets.token_hex(8), self._new_resources()
        self._resources.expect(f"{MARKER}={token}")
        await self._host.settle()
        await self._host.children.wait_for_turn()
        try:
            self._spawn_launcher(self._resources.tree.marker)
            self._link = link = await _connect(self._resources.tree.marker)
            given = _given(replace(self._given(), config=launch.config))
            failure = await self._order(link, launch, token, folder_for_commands(), given)
        except (OSError, UsageError) as error:
            await self._release(SIGKILL, 0)
            await self._after_stop()
            why = error.strerror if isinstance(error, OSError) else error
            raise UsageError(f"cannot start it through {_PYTHON}: {why}") from None
        if failure:
            await self._after_stop()
            return failure
        self._own(link)
        return self._follow(link, listener, is_adopted=False)

    def _spawn_launcher(self, marker: str) -> None:
        """Its command line says nothing of the server's, so that `pgrep` finds only the server."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_address(marker))
            listener.listen()
            argv = [_PYTHON, "-I", "-S", "-c", _RUN_CODE, str(listener.fileno())]
            env = without_our_variables(os.environ)
            child = self._host.children.spawn(argv, env, _CODE, [listener.fileno()])
        child.stdout.close()
        child.stderr.close()
        self._resources.note_launcher(child.pid)

    def _own(self, link: Link) -> None:
        if link.status.run and link.status.run.process:
            self._resources.own(link.status.run.process, link.status.process)

    async def _release(self, signal: int, grace: float) -> tuple[int, ...]:
        if not self._resources.tree.session:  # the launcher may be about to start it
            await self._after_stop()
        if not self._link or not self._link.is_open:  # so orphans may be anywhere
            await self._resources.find_leftovers()
        return await super()._release(signal, grace)

    async def _after_stop(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
        await self._resources.end_launcher()

    def _report_progress(self) -> None:
        listener, link, output = self._listener, self._link, self._output
        if not (listener and link and output) or (output.code is None and link.is_open):
            return
        self._listener = None
        if output.code is None:  # the server would fail at its next `print`
            listener(seen.Vanished("its launcher has been killed"))
        else:
            listener(seen.Exited(output.code, oom_kills()))


def _address(marker: str) -> str:
    return f"\0vllm-supervisor-launcher-{marker.partition('=')[2]}"


async def _connect(marker: str) -> Link:
    """Raises OSError or UsageError."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(_address(marker))
        if program.user_at(connection) != os.geteuid():
            raise UsageError("the launcher belongs to another user")
        return await Link.over(connection.dup(), ANSWER_TIMEOUT)


def _given(launch: Launch) -> Given:
    """Note the files too: the same words mean others in another folder, or with another PATH."""
    paths = {}
    for word in (word for word in launch.argv if not word.startswith(("/", "-"))):
        # Any word may be a program, as `vllm` is after `setpriv`.
        on_path = shutil.which(word, path=launch.env.get("PATH"))
        if found := on_path or (os.path.exists(word) and word):  # noqa: PTH110 - never raises
            folder, name = os.path.split(found)  # a virtual environment's python is itself a link
            paths[word] = f"{os.path.realpath(folder)}/{name}"
    return Given(launch, paths)


def _discovered(launcher: LauncherStatus, command: Command) -> seen.Discovered | None:
    run, running, now = launcher.run, launcher.server, _given(command.launch)
    if not run or not running or not (then := run.order.given):
        return None
    # A file that only one of them knows may be one that the server has made.
    same_files = all(now.paths.get(word, path) == path for word, path in then.paths.items())
    if same_files and _essence(then, command.grammar) == _essence(now, command.grammar):
        env = changed(now.launch.env, changes_between(then.launch.env, running.env))
        as_if_ours = replace(now.launch, argv=running.argv, env=env)
        return seen.Discovered(now.launch, as_if_ours, exactly=running)
    if run.code is not None:  # why it has ended no longer matters
        return None
    running = replace(running, config=then.launch.config)
    return seen.Discovered(then.launch, running, is_outdated=True)


def _essence(given: Given, grammar: CommandLineGrammar) -> str:
    """Only vLLM's variables count. Others change with each login, and each start of a unit."""
    launch = given.launch
    env = sorted(pair for pair in launch.env.items() if grammar.launch_variables.matches(pair[0]))
    return json.dumps([launch.argv, env, launch.config], default=str)
