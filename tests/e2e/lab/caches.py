"""Stands in for the libraries that compile on a GPU. It runs where the server does:

    python3 - write|find PID <caches.py

It works each folder out as the library's own source does, from the variables of that process.
`write` leaves a file in each, and `find` prints the names of those that have it.
"""

import os
import pwd
import sys
from contextlib import suppress
from pathlib import Path


def folders(env, user="root"):
    home = env["HOME"]
    cache = env.get("XDG_CACHE_HOME", f"{home}/.cache")
    return {
        # huggingface_hub/constants.py
        "models": env.get("HF_HOME", f"{cache}/huggingface") + "/hub",
        # vllm/envs.py. Compiled graphs and DeepGEMM's kernels are inside it.
        "vllm": env.get("VLLM_CACHE_ROOT", f"{cache}/vllm"),
        # flashinfer/jit/env.py
        "flashinfer": env.get("FLASHINFER_WORKSPACE_BASE", home) + "/.cache/flashinfer",
        # flashinfer/data/csrc/nv_internal/tensorrt_llm/deep_gemm/compiler.cuh
        "flashinfer-deep-gemm": env.get("TRTLLM_DG_CACHE_DIR", f"{home}/.tensorrt_llm") + "/cache",
        # triton/knobs.py
        "triton": env.get("TRITON_CACHE_DIR", env.get("TRITON_HOME", home) + "/.triton/cache"),
        # torch/_inductor/runtime/cache_dir_utils.py
        "inductor": env.get("TORCHINDUCTOR_CACHE_DIR", f"/tmp/torchinductor_{user}"),
        # tilelang/env.py
        "tilelang": env.get("TILELANG_CACHE_DIR", f"{home}/.tilelang/cache"),
        # humming/utils/jit.py
        "humming": env.get("HUMMING_CACHE_DIR", f"{home}/.humming/cache"),
        "humming-locks": env.get("HUMMING_TMP_DIR", f"{home}/.humming/tmp"),
        # The driver's source is closed, so this one is unconfirmed.
        "cuda": env.get("CUDA_CACHE_PATH", f"{home}/.nv/ComputeCache"),
    }


ALL = set(folders({"HOME": "/"}))
COMPILED = ALL - {"models"}


def in_container(engine, container, verb, pid="self"):
    """The names of the caches that were written, or found."""
    argv = ["exec", "--interactive", container, "python3", "-", verb, pid]
    return set(engine.docker(*argv, input=Path(__file__).read_text()).split())


def main(verb, pid):
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    env = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    user = f"uid_{os.getuid()}"
    with suppress(KeyError):
        user = pwd.getpwuid(os.getuid()).pw_name
    for name, folder in folders(env, user).items():
        with suppress(OSError):
            if verb == "write":
                Path(folder).mkdir(parents=True, exist_ok=True)
                Path(folder, name).touch()
            if Path(folder, name).exists():
                print(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
