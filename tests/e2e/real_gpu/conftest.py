import subprocess

import pytest

from tests.e2e.real_gpu.workers import TORCH_PYTHON


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    """Not a skip, which would look like a pass."""
    argv = [TORCH_PYTHON, "-c", "import torch; torch.ones(1, device='cuda')"]
    try:
        done = subprocess.run(argv, capture_output=True, text=True)
        problem = done.returncode and (done.stderr.strip().rpartition("\n")[2] or "it crashed")
    except OSError as error:
        problem = error.strerror
    if problem:
        needs = "These tests need an NVIDIA GPU, and TORCH_PYTHON must name a Python with torch"
        pytest.exit(f"{needs}. {TORCH_PYTHON} cannot use one: {problem}", returncode=1)
