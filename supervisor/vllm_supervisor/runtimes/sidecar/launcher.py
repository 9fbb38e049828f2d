"""The main process of vLLM's container: python3 launcher.py vllm serve MODEL ...

It starts the command when the sidecar orders it, and outlives it, so that the kubelet sees no exit
to react to. It decides nothing. It talks to the sidecar through files in this file's folder:

    launcher.json   the launcher's status: its id, its command, and the result of the last order
    order.json      the sidecar's order to start the command, with these changes
    output-*        the server's output, in numbered pieces
    plugin/         the sidecar's plugin for vLLM, which an order may put on the PYTHONPATH

This file is copied into an image that is not ours. So it imports only the standard library, and
runs on Python 3.8.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import IO, Any

FORMAT = 1
STATUS, ORDER, PLUGIN = "launcher.json", "order.json", "plugin"
PIECE = 2**20  # bytes of output in one file
PIECES_KEPT = 8  # the latest ones; the first, which has the start-up, is kept too

_NAME = "vllm-supervisor launcher"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_PR_SET_CHILD_SUBREAPER = 36
_CHUNK = 2**16
_SOURCED = re.compile(r"""(?<![\w./-])(?:source|\.)[ \t]+((?:\$\(.*?\)|"[^"\n]*"|[^\s;&|<>)])+)""")
_SHELL_SCRIPT = re.compile(r"""(?<![^\s"'])[^\s"']+\.sh\b""")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_MOST_HELD = 2**23  # bytes for a reader that has stalled; the rest is dropped
_TICK = 0.1  # seconds
_MOMENT = 0.5  # seconds for the last output to arrive, and for the sidecar to read our status


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Replace a file atomically, so that a reader sees the old content or the new."""
    draft = path.with_suffix(".draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
    draft.replace(path)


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
    program = shutil.which(argv[0], path=env.get("PATH")) or ""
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
            if self.drain(down_to=_MOST_HELD):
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


class OutputFiles:
    """Writes one run's output to files of bounded size. A full volume only loses lines."""

    def __init__(self, stem: Path) -> None:
        self._stem, self._number, self._size = stem, 0, 0
        self._lock = threading.Lock()

    def copy(self, pipe: IO[bytes], stream: Stream) -> None:
        """Copy a pipe to the container's stream as it comes, and to the files in whole lines."""
        partial = b""
        with pipe:
            while chunk := os.read(pipe.fileno(), _CHUNK):
                partial += chunk
                end = max(partial.rfind(b"\n"), partial.rfind(b"\r")) + 1
                self._append(partial[:end])
                partial = partial[end:][:_CHUNK]
                stream.write(chunk)
        self._append(partial and partial + b"\n")

    def _append(self, lines: bytes) -> None:
        if not lines:
            return
        with self._lock, suppress(OSError):
            if self._size >= PIECE:
                self._number, self._size = self._number + 1, 0
                if self._number > PIECES_KEPT:
                    self._piece(self._number - PIECES_KEPT).unlink(missing_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            with os.fdopen(os.open(self._piece(self._number), flags, 0o600), "ab") as file:
                file.write(lines)
            self._size += len(lines)

    def _piece(self, number: int) -> Path:
        return self._stem.with_suffix(f".{number}")


class Launcher:
    def __init__(self, folder: Path, argv: list[str]) -> None:
        self._folder = folder
        self._status: dict[str, Any] = {
            "format": FORMAT,
            "id": os.urandom(8).hex(),
            "process": _identity(os.getpid()),
            "argv": argv,
            "env": _environment(),
            "stopping": False,
            "run": None,
        }
        self._published = b""
        self._stdout, self._stderr = Stream(1), Stream(2)
        self._server: subprocess.Popen[bytes] | None = None
        self._copiers: list[threading.Thread] = []
        self._signals: list[int] = []

    def run(self) -> int:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._say("waiting for the supervisor's order to start")
        while True:
            self._pass_on_signals()
            self._reap()
            if not self._server and not self._status["stopping"]:
                self._carry_out_order()
            self._publish()
            if not self._server and self._is_finished():
                time.sleep(_MOMENT)
                self._stdout.drain()
                self._stderr.drain()
                return self._exit_code()
            time.sleep(_TICK)

    def _pass_on_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            self._status["stopping"] |= number in _STOP_SIGNALS
            self._publish()  # first, or the server's end would pass for a failure
            if self._server:
                os.kill(self._server.pid, number)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._server and ended[0] == self._server.pid:
                    killed = os.WIFSIGNALED(ended[1])
                    code = -os.WTERMSIG(ended[1]) if killed else os.WEXITSTATUS(ended[1])
                    self._server.returncode = self._status["run"]["code"] = code
                    self._server = None
                    for copier in self._copiers:  # orphans may keep the pipes open
                        copier.join(_MOMENT / 2)
                    self._say(f"the server has ended with code {code}")

    def _order(self) -> dict[str, Any]:
        """Read the order meant for us. An observing supervisor's order names no launcher."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            order: dict[str, Any] = json.loads((self._folder / ORDER).read_bytes())
            if order["format"] == FORMAT and order["launcher"] in (self._status["id"], None):
                return order
        return {}

    def _carry_out_order(self) -> None:
        order, last = self._order(), self._status["run"]
        if not order or (last and (last["order"] == order or not order["launcher"])):
            return
        for old in self._folder.glob("output-*"):
            old.unlink(missing_ok=True)
        run = self._status["run"] = {"order": order, "output": f"output-{os.urandom(4).hex()}"}
        argv = order["argv"] or self._status["argv"]
        env = {**order["defaults"], **self._status["env"], **order["env"]}
        if order.get("plugin"):
            env.update(python_path_with(self._folder / PLUGIN, argv, env))
        try:
            self._server = server = subprocess.Popen(
                argv,
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            run.update(code=127, error=f"{argv[0]}: {error.strerror}")
            self._say(run["error"])
            return
        run["process"] = _identity(server.pid)
        output = OutputFiles(self._folder / run["output"])
        self._copiers = [
            threading.Thread(target=output.copy, args=stream, daemon=True)
            for stream in ((server.stdout, self._stdout), (server.stderr, self._stderr))
        ]
        for copier in self._copiers:
            copier.start()

    def _publish(self) -> None:
        """Write our status, privately as it can hold secrets. A failure is retried next tick."""
        content = json.dumps(self._status).encode()
        if content != self._published:
            with suppress(OSError):
                write_atomically(self._folder / STATUS, content, 0o600)
                self._published = content

    def _say(self, text: str) -> None:
        self._stderr.write(os.fsencode(f"{_NAME}: {text}\n"))

    def _is_finished(self) -> bool:
        left_alone = self._status["run"] and self._order().get("launcher", "") is None
        return bool(self._status["stopping"] or left_alone)

    def _exit_code(self) -> int:
        code: int = (self._status["run"] or {}).get("code", 0)
        return 128 - code if code < 0 else code


def _identity(pid: int) -> tuple[int, int]:
    """Return the pid with its start time, which tells it from a later process with that pid."""
    return pid, int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[19])


def _environment() -> dict[str, str]:
    """Return the variables that the container gave us. Python may add a locale to os.environ."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _refuse(why: str) -> int:
    print(f"{_NAME}: {why}", file=sys.stderr)
    return 2


def main() -> int:
    folder = Path(__file__).absolute().parent
    if not sys.argv[1:]:
        return _refuse(f"give the command to run: python3 {sys.argv[0]} vllm serve MODEL")
    try:
        lock = os.open(folder / "launcher.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        taken = isinstance(error, BlockingIOError)
        problem = "another launcher has it" if taken else error.strerror
        return _refuse(f"cannot use {folder}: {problem}")
    return Launcher(folder, sys.argv[1:]).run()


if __name__ == "__main__":
    sys.exit(main())
