"""Put the plugin into a folder in which vLLM finds it, once that is on its PYTHONPATH."""

import fcntl
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from vllm_supervisor.probes.plugin import inside
from vllm_supervisor.probes.plugin.inside import NAME, PROCESSES
from vllm_supervisor.system import procfs

SWITCH = "SUPERVISOR_PLUGIN"  # 0 in the server's environment keeps the plugin out
_FILES = {
    f"{NAME}.py": Path(inside.__file__).read_text(),  # now, as an upgrade may replace it
    f"{NAME}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 1\n",
    f"{NAME}-1.dist-info/entry_points.txt": f"[vllm.general_plugins]\n{NAME} = {NAME}:register\n",
}


def folder_for_commands() -> Path:
    """Return the folder that all supervisors with our user and our pids share.

    It is not in the state directory, as each import of the server would then wait for that disk.
    Its name tells the machine too, since several may share their temporary files.
    """
    pids = Path("/proc/self/ns/pid").stat().st_ino
    temporary = Path(os.environ.get("TMPDIR") or "/tmp").absolute()
    return temporary / f"vllm-supervisor-{os.geteuid()}-{pids}-{procfs.boot_id()[:8]}"


def place(folder: Path, env: Mapping[str, str]) -> bool:
    """Whether a server with this environment wants the plugin, and it is now in the folder."""
    if env.get(SWITCH) == "0" or os.pathsep in str(folder):
        return False
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            return False  # its owner could have the server import anything
        folder.chmod(0o700)
        _keep_from_cleaners(folder, found.st_ino)
        for name, text in _FILES.items():
            _write(folder / name, text)
        (folder / PROCESSES).mkdir(exist_ok=True)
        _remove_files_of_ended_processes(folder / PROCESSES)
    except OSError:
        return False
    return True


@cache
def _keep_from_cleaners(folder: Path, _inode: int) -> None:
    """systemd-tmpfiles removes old files from /tmp, except from a folder that is locked."""
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


def _write(path: Path, text: str) -> None:
    """Never leave half a file: broken entry points would keep vLLM from starting."""
    with suppress(OSError, ValueError):
        if path.read_text() == text:
            return
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def _remove_files_of_ended_processes(folder: Path) -> None:
    files = list(folder.iterdir())  # first, as a process may start meanwhile
    alive = set(map(str, procfs.all_pids()))
    for file in files:
        if file.name.partition(".")[0] not in alive:
            file.unlink(missing_ok=True)
