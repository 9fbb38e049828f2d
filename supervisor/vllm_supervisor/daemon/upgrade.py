"""Give way to the version that is now installed, and leave the servers as they are.

We replace our own program with `exec`. The pid stays, so systemd and a container see no exit. The
new program adopts the servers as it would after a crash. It gets our HTTP socket too, so that a
balancer's checks wait for a moment and do not fail.

`PREFLIGHT`, `Preflight` and `Handover` pass between versions, so they may only gain fields.
"""

import asyncio
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Self

from pydantic import TypeAdapter

from vllm_supervisor import __version__
from vllm_supervisor.daemon.driver import Tools
from vllm_supervisor.daemon.fleet import Fleet
from vllm_supervisor.daemon.settings import Settings
from vllm_supervisor.daemon.sockets import PublicSocket
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.runtimes.launcher import program
from vllm_supervisor.store.database import read_histories
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.output import OutputWriter
from vllm_supervisor.system.waiting import wait_until

PREFLIGHT = "--preflight"
_HANDOVER = "SUPERVISOR_HANDOVER"
_PREFLIGHT_TIMEOUT = 60  # seconds
_REST_TIMEOUT = 30  # seconds to wait for a stop or a hook that is under way
_LAST_REPLY = 0.2  # seconds for the reply to the operator who has asked for the upgrade
_MOST_UNWRITTEN = 2**16  # bytes
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
# Until the new program handles these, they would end it.
_SIGNALS = {*STOP_SIGNALS, *FORWARDED_SIGNALS, signal.SIGHUP} - {signal.SIGWINCH}


@dataclass(frozen=True)
class Preflight:
    """What a version says once it has started, and has read our options and our state."""

    version: str
    launcher_formats: tuple[int, ...]
    state_dir: str
    observe: bool
    commands: tuple[str, ...]  # the names of such targets

    @classmethod
    def of(cls, settings: Settings) -> Self:
        state_dir = os.path.realpath(StateDirectory.at(settings.state_dir).path)
        commands = tuple(spec.name for spec in settings.specs if spec.launch)
        return cls(__version__, (program.FORMAT,), state_dir, settings.observe, commands)

    def objection_to(self, coming: "Preflight") -> str | None:
        """Say why our servers would not be safe with that version, or with the edited files."""
        if program.FORMAT not in coming.launcher_formats:
            return f"{coming.version} cannot adopt our servers; restart the supervisor"
        if (coming.state_dir, coming.observe) != (self.state_dir, self.observe):
            return "state_dir and observe can change only at a restart of the supervisor"
        if lost := [name for name in self.commands if name not in coming.commands]:
            return f"the config no longer has the command {lost[0]}, which would stop; reload first"
        return None


def preflight(settings: Settings) -> str:
    """Return what `run --preflight` prints. It changes nothing. Raises UsageError."""
    if (database := StateDirectory.at(settings.state_dir).database).exists():
        read_histories(database)
    return json.dumps(asdict(Preflight.of(settings)))


@dataclass(frozen=True)
class Handover:
    listener: int  # the descriptor of the HTTP socket
    ready: tuple[str, ...]  # the targets that were

    @classmethod
    def take(cls) -> "Handover | None":
        """Call it before the environment is read, or the server would inherit the variable."""
        text = os.environ.pop(_HANDOVER, None)
        return TypeAdapter(Handover).validate_json(text) if text else None

    def socket(self) -> socket.socket:
        os.set_inheritable(self.listener, False)
        return socket.socket(fileno=self.listener)


def take_signals() -> None:
    """Call it once they have handlers. Any that came during an upgrade arrives now."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _own_command() -> tuple[list[str], list[str]]:
    """Return our program as it was called, so that a link may lead elsewhere, and its arguments."""
    if os.access(sys.argv[0], os.X_OK):
        return [sys.argv[0]], sys.argv[1:]
    python_options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return [sys.executable, *python_options], sys.argv[1:]


class Upgrade:
    def __init__(
        self,
        fleet: Fleet,
        tools: Tools,
        children: Children,
        public: PublicSocket,
        writers: tuple[OutputWriter, OutputWriter],
    ) -> None:
        self._fleet, self._tools, self._children = fleet, tools, children
        self._public, self._writers = public, writers
        self._task: asyncio.Task[None] | None = None

    async def prepare(self) -> str:
        """Check the installed version, return its number, and then give way. Raises UsageError."""
        coming = await self._preflight()
        if objection := Preflight.of(self._fleet.settings).objection_to(coming):
            raise UsageError(objection)
        await wait_until(lambda: not self._obstacle(), _REST_TIMEOUT)
        if obstacle := self._obstacle():
            raise UsageError(f"{obstacle}; try again later")
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._give_way(coming.version))
        return coming.version

    async def _preflight(self) -> Preflight:
        command, (run, *options) = _own_command()
        try:
            async with asyncio.timeout(_PREFLIGHT_TIMEOUT):
                code, out, err = await self._children.run([*command, run, PREFLIGHT, *options])
        except TimeoutError:
            raise UsageError("the installed version does not start in time") from None
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
        with suppress(ValueError):
            if not code:
                return TypeAdapter(Preflight).validate_json(out)
        text = err.decode(errors="replace").strip()
        why = text.rpartition("\n")[2] if "Traceback" in text else text[-2000:]
        why = why.removeprefix("vllm-supervisor: ") or f"it exits with code {code}"
        raise UsageError(f"the installed version does not start: {why}")

    def _obstacle(self) -> str | None:
        if self._fleet.is_stopping:
            return "the supervisor is stopping"
        if self._tools.store.is_behind:
            return "the state cannot be saved, so the servers would not be found again"
        if any(writer.held > _MOST_UNWRITTEN for writer in self._writers):
            return "our output is read so slowly that some would be lost"
        if busy := [name for name, driver in self._fleet.drivers.items() if driver.is_busy]:
            return f"{busy[0]} is being started, drained or stopped"
        if self._tools.notifier.is_busy:
            return "a message is still to be sent"
        return "a hook is running" if self._tools.hooks.are_busy else None

    async def _give_way(self, version: str) -> None:
        self._tools.log.info("upgrade", reason=f"giving way to version {version}")
        signals: list[int] = []
        for number in _SIGNALS:  # the event loop still gets them, but may not run again
            signal.signal(number, lambda number, _: signals.append(number))
            signal.siginterrupt(number, False)
        await self._tools.store.settle()
        await self._public.pause()
        await asyncio.sleep(_LAST_REPLY)
        problem = self._obstacle() or self._replace_program(signals)
        self._tools.log.error("upgrade", reason=f"it is called off: {problem}")
        await self._public.serve()

    def _replace_program(self, signals: list[int]) -> str:
        """Returns only if it fails, with the reason. `signals` grows as they come."""
        for writer in self._writers:  # the launchers no longer have what we have confirmed
            writer.flush()
        ready = tuple(status.name for status in self._fleet.statuses() if status.ready)
        listener, (command, arguments) = self._public.listener, _own_command()
        handover = json.dumps(asdict(Handover(listener.fileno(), ready)))
        if signals:
            return f"{signal.Signals(signals[0]).name} has come"
        listener.set_inheritable(True)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            os.execve(command[0], [*command, *arguments], {**os.environ, _HANDOVER: handover})
        except OSError as error:
            listener.set_inheritable(False)
            take_signals()
            return f"cannot run {command[0]}: {error.strerror}"
