"""The launcher: the process that starts vLLM and reads its output, whoever supervises it.

So vLLM neither ends nor blocks when its supervisor does. The launcher judges nothing. It runs in
one of two ways:

    python3 launcher.py vllm serve ...  as the main process of vLLM's container, for all launches
    python3 -c ... SOCKET               for one launch of `run -- COMMAND`, given a listening socket

It serves one supervisor at a time, over a Unix socket. The frames are listed below.

This file is copied into an image that is not ours. So it imports only the standard library, and
runs on Python 3.8.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Template

TYPE_CHECKING = False  # to import `typing` would cost each launcher half a MiB
if TYPE_CHECKING:
    from typing import IO, Any

FORMAT = 2
# In the folder that is shared with a sidecar. An observer leaves its order in a file, so that vLLM
# starts even while no sidecar runs.
SOCKET, OBSERVERS_ORDER, PLUGIN = "launcher.sock", "observer.json", "plugin"

# A frame has its kind, a flag, a number, and the length of the bytes that follow.
HEADER = struct.Struct("!c?qI")
# From the launcher:
STATUS = b"S"  # JSON, at first and after each change
STDOUT, STDERR = b"1", b"2"  # the flag: it begins a line; the number: its offset in all output
REPLAY = b"R"  # output that was kept follows; the number: how much had been confirmed
CAUGHT_UP = b"U"  # the replay is over; the number: the offset of what comes next
CLOSED = b"C"  # no more output can come
ENDED = b"E"  # the number: the server's exit code
# From the supervisor:
START = b"s"  # JSON
FOLLOW = b"f"  # send the output, beginning with a replay
CONFIRM = b"c"  # the number: the offset up to which the output has been taken
STOPPING = b"x"  # the flag: the server is being stopped; see that through if we go away

START_KEPT = 2**20  # bytes from the start of the output, which tell the ranks and settings
MOST_HELD = 2**23  # bytes for a reader that is away or has stalled

_NAME = "vllm-supervisor launcher"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_CHUNK = 2**16
_OVERHEAD = 150  # bytes of memory for each piece of output
_SOURCED = re.compile(r"""(?<![\w./-])(?:source|\.)[ \t]+((?:\$\(.*?\)|"[^"\n]*"|[^\s;&|<>)])+)""")
_SHELL_SCRIPT = re.compile(r"""(?<![^\s"'])[^\s"']+\.sh\b""")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_TICK = 0.1  # seconds
_MOMENT = 0.5  # seconds for the last output to arrive, as orphans may keep the pipes open
_STALLED_AFTER = 3  # seconds in which a supervisor has confirmed nothing
_LAST_GRACE = 10  # seconds from SIGTERM to SIGKILL, in a stop that its supervisor has left
_TRACKER_ROUNDS = 10  # of a moment each
_LINGER = 3600  # seconds for which a command's last words wait for the next supervisor


def frame(kind: bytes, content: bytes = b"", number: int = 0, *, flag: bool = False) -> bytes:
    return HEADER.pack(kind, flag, number, len(content)) + content


def take_frames(received: bytearray) -> list[tuple[bytes, bool, int, bytes]]:
    """Remove the frames that are complete, and return their kind, flag, number and content."""
    frames = []
    while len(received) >= HEADER.size:
        kind, flag, number, length = HEADER.unpack_from(received)
        if len(received) < (end := HEADER.size + length):
            break
        frames.append((kind, flag, number, bytes(memoryview(received)[HEADER.size : end])))
        del received[:end]
    return frames


def user_at(connection: socket.socket) -> int:
    """Return the user at the other end. An abstract socket has no mode to keep others out."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def python_path_with(folder: Path, argv: Sequence[str], env: Mapping[str, Any]) -> dict[str, str]:
    """Return the variable that has the folder last, or nothing if that could break the command.

    A script may rely on an unset PYTHONPATH: for its default, or for the working directory, which
    an empty entry stands for.
    """
    if given := env.get("PYTHONPATH"):
        return {"PYTHONPATH": f"{given}{os.pathsep}{folder}"}
    return {} if _may_read_python_path(argv, env) else {"PYTHONPATH": str(folder)}


def _may_read_python_path(argv: Sequence[str], env: Mapping[str, Any]) -> bool:
    """Search the command, and the scripts that it leads to as far as they can be found."""
    folders = ["."] if "/" in argv[0] else os.get_exec_path({"PATH": env.get("PATH") or os.defpath})
    places = (os.path.join(folder, argv[0]) for folder in folders)  # noqa: PTH118
    program = next((path for path in places if os.access(path, os.X_OK)), "")
    opened = {program, *(argv[1:2] if argv[0].endswith("sh") else ())}
    scripts = [("", "\n".join(argv)), *((name, _script(name)) for name in opened)]
    for path, text in scripts:  # the list grows meanwhile
        if re.search(r"\$\{?PYTHONPATH\b", text):
            return True
        # Only what may be a script is opened, as the model's folder may be on a disk that hangs.
        words = _SOURCED.findall(text) + _SHELL_SCRIPT.findall(text)
        names = {name for word in words for name in _places(word, path, env)} - opened
        scripts += ((name, _script(name)) for name in names)
        opened |= names
    return False


def _places(word: str, script: str, env: Mapping[str, Any]) -> tuple[str, str]:
    """Return the path that a word stands for. Failing that, it is often beside the script."""
    word = re.sub("^~/", "$HOME/", re.sub("[\"']", "", word))
    path = Template(word).safe_substitute({name: value for name, value in env.items() if value})
    return path, path if path.startswith("/") else str(Path(script).parent / Path(path).name)


def _script(name: str) -> str:
    """Return the start of a text file without its comments, and nothing for anything else."""
    with suppress(OSError, ValueError):
        if Path(name).is_file():
            with Path(name).open("rb") as file:
                content = file.read(_CHUNK)
            return "" if b"\0" in content else _COMMENT.sub("", os.fsdecode(content))
    return ""


class Stream:
    """Writes to the container's stdout or stderr, so that a stalled reader blocks nobody."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._held, self._is_stalled = descriptor, bytearray(), False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, daemon=True).start()

    def write(self, chunk: bytes) -> None:
        with self._changed:
            if self.drain(down_to=MOST_HELD):
                self._held += chunk
                self._changed.notify_all()

    def drain(self, down_to: int = 0) -> bool:
        """Wait until at most `down_to` bytes are held. Returns False if the reader stalls."""
        with self._changed:
            while len(self._held) > down_to and not self._is_stalled:
                self._is_stalled = not self._changed.wait(2 * _MOMENT)
            return len(self._held) <= down_to

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held)
                chunk = self._held[:_CHUNK]
            written = len(chunk)
            with suppress(OSError):
                written = os.write(self._descriptor, chunk)
            with self._changed:
                del self._held[:written]
                self._is_stalled = False
                self._changed.notify_all()


class Output:
    """The start of one server's output, and the latest that no supervisor has confirmed."""

    def __init__(self) -> None:
        self.size = self.confirmed = 0
        self._start: list[tuple[int, bytes]] = []  # frames, with their offsets
        self._sent: deque[tuple[int, bytes]] = deque()
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._held, self._moved_at = 0, 0.0
        self._begins_a_line = {STDOUT: True, STDERR: True}

    @property
    def next_offset(self) -> int:
        return self._unsent[0][0] if self._unsent else self.size

    @property
    def is_too_fast(self) -> bool:
        """Whether more would push out what a supervisor is still busy reading."""
        return self._held > MOST_HELD and time.monotonic() - self._moved_at < _STALLED_AFTER

    def add(self, kind: bytes, chunk: bytes) -> None:
        piece = self.size, frame(kind, chunk, self.size, flag=self._begins_a_line[kind])
        self._begins_a_line[kind] = chunk.endswith((b"\n", b"\r"))
        if self.size + _OVERHEAD * len(self._start) < START_KEPT:
            self._start.append(piece)
        if not self._held:
            self._moved_at = time.monotonic()
        self._unsent.append(piece)
        self.size += len(chunk)
        self._held += len(piece[1]) + _OVERHEAD
        while self._held > MOST_HELD + 4 * _CHUNK:
            self._forget(self._sent or self._unsent)

    def take(self) -> bytes:
        """Return the next frame to send, if there is one. It is kept until it is confirmed."""
        if not self._unsent:
            return b""
        self._sent.append(self._unsent.popleft())
        return self._sent[-1][1]

    def confirm(self, offset: int) -> None:
        self.confirmed, self._moved_at = max(self.confirmed, offset), time.monotonic()
        while self._sent and self._sent[0][0] < offset:
            self._forget(self._sent)

    def rewind(self) -> None:
        """Begin again with the start, for a new supervisor."""
        pending = [*self._sent, *self._unsent]
        first = pending[0][0] if pending else self.size
        self._sent = deque()
        self._unsent = deque([*(piece for piece in self._start if piece[0] < first), *pending])
        self._held = sum(len(content) + _OVERHEAD for _, content in self._unsent)
        self._moved_at = time.monotonic()

    def _forget(self, pieces: deque[tuple[int, bytes]]) -> None:
        self._held -= len(pieces.popleft()[1]) + _OVERHEAD


class Supervisor:
    """The connection to the present supervisor. Nothing here waits for it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection, self.received, self.unsent = connection, bytearray(), bytearray()
        self.told: object = None  # the changing part of the last status
        self.follows = False
        self.marks: deque[tuple[int, bytes]] = deque()  # frames to send at an offset of the output

    def send(self, output: Output) -> None:
        """Send as much as the socket takes."""
        with suppress(OSError):  # if it has gone, the next read shows that
            while True:
                while self.follows and len(self.unsent) < _CHUNK:
                    is_due = self.marks and self.marks[0][0] <= output.next_offset
                    if not (content := self.marks.popleft()[1] if is_due else output.take()):
                        break
                    self.unsent += content
                if not self.unsent:
                    return
                del self.unsent[: self.connection.send(self.unsent)]


class Launcher:
    def __init__(self, listener: socket.socket, folder: Path | None, argv: list[str]) -> None:
        """`folder` is the one that is shared with a sidecar, if we run in vLLM's container."""
        self._listener, self._folder = listener, folder
        self._status: dict[str, Any] = {
            "format": FORMAT,
            "process": _identity(os.getpid()),
            "argv": argv,
            "env": _environment(),
            "stopping": False,
            "run": None,
        }
        self._streams = {STDOUT: Stream(1), STDERR: Stream(2)} if folder else {}
        self._supervisor: Supervisor | None = None
        self._alone_since: float | None = None  # None until the first supervisor has left
        self._server: subprocess.Popen[bytes] | None = None
        self._pipes: dict[IO[bytes], bytes] = {}
        self._output = Output()
        self._ended_at = 0.0
        self._kill_at: float | None = None
        self._rounds_spared = 0

    def run(self) -> int:
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        libc.prctl(_PR_SET_NAME, b"vllm-launcher", 0, 0, 0)
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self._say("waiting for the supervisor's order to start")
        while not self._is_finished():
            self._wait(signals)
            self._note_end()
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                self._kill_what_is_left()
            if not self._status["run"] and (order := self._observers_order()):
                self._start(order)
            self._tell_supervisor()
        for stream in self._streams.values():
            stream.drain()
        code: int = (self._status["run"] or {}).get("code", 0)
        return 128 - code if code < 0 else code

    def _wait(self, signals: int) -> None:
        """Wait until something happens, and deal with it."""
        supervisor = self._supervisor
        # The server waits only for a supervisor that is reading, and so only for a moment.
        holds_back = supervisor and supervisor.follows and self._output.is_too_fast
        readers: list[Any] = [signals, supervisor.connection if supervisor else self._listener]
        readers += () if holds_back else self._pipes
        writers = [supervisor.connection] if supervisor and supervisor.unsent else []
        is_calm = self._is_running and not holds_back and self._kill_at is None
        for reader in select.select(readers, writers, [], None if is_calm else _TICK)[0]:
            if reader == signals:
                self._take_signals(os.read(signals, 256))
            elif reader is self._listener:
                self._accept()
            elif supervisor and reader is supervisor.connection:
                self._receive(supervisor)
            elif reader in self._pipes:
                self._read(reader)

    # The supervisor.

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            if self._folder or user_at(connection) == os.geteuid():
                self._supervisor = Supervisor(connection)
            else:
                connection.close()

    def _receive(self, supervisor: Supervisor) -> None:
        chunk, run = b"", self._status["run"]
        with suppress(OSError):
            chunk = supervisor.connection.recv(_CHUNK)
        supervisor.received += chunk
        for kind, flag, number, content in take_frames(supervisor.received):
            if kind == START and not self._server:
                self._start(json.loads(content))
            elif kind == FOLLOW:
                self._replay(supervisor)
            elif kind == CONFIRM and supervisor.follows:
                self._output.confirm(number)
            elif kind == STOPPING and run:
                run["stopping"] = flag
        if chunk:
            return
        supervisor.connection.close()
        self._supervisor, self._alone_since = None, time.monotonic()
        if run and run["stopping"] and self._kill_at is None:
            self._signal_server(signal.SIGTERM)
            self._kill_at = time.monotonic() + _LAST_GRACE * self._is_running

    def _replay(self, supervisor: Supervisor) -> None:
        self._output.rewind()
        supervisor.follows = True
        supervisor.unsent += frame(REPLAY, number=self._output.confirmed)
        self._mark(CAUGHT_UP, self._output.size)
        if not self._pipes:
            self._mark(CLOSED)
        if self._status["run"] and not self._server:
            self._mark(ENDED, self._status["run"]["code"])

    def _mark(self, kind: bytes, number: int = 0) -> None:
        """Tell of an event once the output that came before it has been sent."""
        if self._supervisor and self._supervisor.follows:
            self._supervisor.marks.append((self._output.size, frame(kind, number=number)))

    def _tell_supervisor(self) -> None:
        if not (supervisor := self._supervisor):
            return
        if (state := self._changing_status()) != supervisor.told:
            supervisor.told = state
            supervisor.unsent += frame(STATUS, json.dumps(self._status).encode())
        supervisor.send(self._output)

    def _changing_status(self) -> object:
        """Return what changes in the status. The whole is too large to compare at every line."""
        run = self._status["run"] or {}
        return self._status["stopping"], run.get("id"), run.get("code"), run.get("stopping")

    def _observers_order(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if self._folder:
                return dict(json.loads((self._folder / OBSERVERS_ORDER).read_bytes()))
        return {}

    # The server.

    @property
    def _is_running(self) -> bool:
        return self._server is not None and self._server.returncode is None

    def _start(self, order: dict[str, Any]) -> None:
        if self._status["stopping"]:
            return
        for pipe in self._pipes:
            pipe.close()
        self._pipes, self._output, self._kill_at = {}, Output(), None
        if self._supervisor:
            self._supervisor.follows = False
            self._supervisor.marks.clear()
        run = self._status["run"] = {"id": os.urandom(8).hex(), "order": order, "stopping": False}
        argv = order["argv"] or self._status["argv"]
        env = {**order["defaults"], **self._status["env"], **order["env"]}
        if order["plugin"]:  # a sidecar may have our folder at another path
            plugin = self._folder / PLUGIN if self._folder else Path(order["plugin"])
            env.update(python_path_with(plugin, argv, env))
        try:
            self._server = server = subprocess.Popen(
                argv,
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            run.update(code=127, error=f"{argv[0]}: {getattr(error, 'strerror', error)}")
            self._say(run["error"])
            return
        run["process"] = _identity(server.pid)
        pipes = (server.stdout, STDOUT), (server.stderr, STDERR)
        self._pipes = {pipe: kind for pipe, kind in pipes if pipe}

    def _read(self, pipe: IO[bytes]) -> None:
        kind = self._pipes[pipe]
        if chunk := os.read(pipe.fileno(), _CHUNK):
            self._output.add(kind, chunk)
            if self._streams:
                self._streams[kind].write(chunk)
            return
        pipe.close()
        del self._pipes[pipe]
        if not self._pipes:
            self._mark(CLOSED)

    def _take_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number != signal.SIGCHLD:
                self._status["stopping"] |= number in _STOP_SIGNALS
                self._tell_supervisor()  # first, or the server's end would pass for a failure
                self._signal_server(number)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._server and self._is_running and ended[0] == self._server.pid:
                    killed = os.WIFSIGNALED(ended[1])
                    code = -os.WTERMSIG(ended[1]) if killed else os.WEXITSTATUS(ended[1])
                    self._server.returncode, self._ended_at = code, time.monotonic()

    def _signal_server(self, number: int) -> None:
        with suppress(PermissionError):  # it has become another user
            if self._server and self._is_running:
                os.kill(self._server.pid, number)

    def _note_end(self) -> None:
        """Report the server's end once its last output is in."""
        is_late = time.monotonic() - self._ended_at >= _MOMENT
        if self._server and not self._is_running and (is_late or not self._pipes):
            code = self._status["run"]["code"] = self._server.returncode
            self._server = None
            self._kill_at = self._kill_at and time.monotonic() + _MOMENT
            self._mark(ENDED, code)
            self._say(f"the server has ended with code {code}")

    def _kill_what_is_left(self) -> None:
        """Kill our children. We inherit theirs, which go at the next call.

        Python's resource tracker goes last, as it cleans /dev/shm once the others have ended.
        """
        children = [pid for pid in _pids() if _stat(pid)[1:2] == [b"%d" % os.getpid()]]
        others = [pid for pid in children if b"resource_tracker" not in _read(pid, "cmdline")]
        self._rounds_spared = 0 if others else self._rounds_spared + 1
        for pid in children if self._rounds_spared > _TRACKER_ROUNDS else others:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self._kill_at = time.monotonic() + _MOMENT if children else None

    def _is_finished(self) -> bool:
        now, run, supervisor = time.monotonic(), self._status["run"], self._supervisor
        if self._server or self._kill_at is not None:
            return False
        if self._status["stopping"] or (run and self._observers_order()):
            has_more = supervisor and (supervisor.unsent or supervisor.marks)
            return not has_more or now - self._ended_at > _STALLED_AFTER
        if self._folder or supervisor or self._alone_since is None:
            return False
        has_news = run and "process" in run and not run["stopping"]
        return not has_news or now - max(self._alone_since, self._ended_at) > _LINGER

    def _say(self, text: str) -> None:
        if self._streams:
            self._streams[STDERR].write(os.fsencode(f"{_NAME}: {text}\n"))


def _pids() -> list[int]:
    return [int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()]


def _read(pid: int, name: str) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def _stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat that follow the name, or none if it has ended."""
    return _read(pid, "stat").rpartition(b") ")[2].split()


def _identity(pid: int) -> tuple[int, int]:
    """Return the pid with its start time, which tells it from a later process with that pid."""
    return pid, int(_stat(pid)[19])


def _environment() -> dict[str, str]:
    """Return the variables that the container gave us. Python may add a locale to os.environ."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _refuse(why: str) -> int:
    print(f"{_NAME}: {why}", file=sys.stderr)
    return 2


def _listen_in(folder: Path) -> socket.socket:
    """Lock the folder and bind our socket there. It is private, as our status holds secrets."""
    lock = os.open(folder / "launcher.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    (folder / SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)  # bind gives the file this mode
    # By way of a descriptor, as an address has at most 107 bytes.
    listener.bind(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{SOCKET}")
    listener.listen()
    return listener


def main() -> int:
    if sys.argv[0] == "-c":
        with socket.socket(fileno=int(sys.argv[1])) as given:
            listener = given.dup()  # to a low number, which `select` needs
        return Launcher(listener, None, []).run()
    folder = Path(__file__).absolute().parent
    if not sys.argv[1:]:
        return _refuse(f"give the command to run: python3 {sys.argv[0]} vllm serve MODEL")
    try:
        listener = _listen_in(folder)
    except OSError as error:
        taken = isinstance(error, BlockingIOError)
        problem = "another launcher has it" if taken else error.strerror
        return _refuse(f"cannot use {folder}: {problem}")
    return Launcher(listener, folder, sys.argv[1:]).run()


if __name__ == "__main__":
    sys.exit(main())
