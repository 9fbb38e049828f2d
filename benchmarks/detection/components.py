"""Find what the benchmark runs, and ask each for its version."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from benchmarks.detection.programs import NEEDED
from benchmarks.detection.settings import US
from vllm_supervisor import __version__

_VERSION_OF = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"


class Missing(Exception):
    """A component is not there. That is a failure, never a skip."""


def find_peers() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("PEERS") or cache / "vllm-supervisor/peers").absolute()
    if lacking := [name for name in NEEDED if not shutil.which(folder / "bin" / name)]:
        raise Missing(f"no {', '.join(lacking)} in {folder}/bin: run `benchmarks/install {folder}`")
    return folder / "bin"


def versions(peers: Path, *, real: bool) -> dict[str, str]:
    found = {US: __version__}
    if real:
        if not (vllm := shutil.which(os.environ.get("VLLM", ""))):
            raise Missing("--real needs the variable VLLM to name a `vllm` command")
        found["vLLM"] = _package_behind(Path(vllm), "vllm")
    return found | {
        "Monit": _version_from(peers / "monit", "-V"),
        "supervisord": _version_from(peers / "supervisord", "--version"),
        "superlance": _package_behind(peers / "httpok", "superlance"),
        "Python": platform.python_version(),
    }


def _package_behind(script: Path, package: str) -> str:
    """httpok cannot tell its version, and vLLM takes many seconds to."""
    python = script.resolve().with_name("python")
    if python.exists():
        return _version_from(python, "-c", _VERSION_OF, package)
    return _version_from(script, "--version")


def _version_from(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    versions = re.findall(r"\d+\.\d+\.\d+\S*", done.stdout)
    if done.returncode or not versions:
        raise Missing(f"{command[0]} does not run: {done.stderr.strip()}")
    return versions[-1]
