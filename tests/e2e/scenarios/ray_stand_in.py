"""A vLLM on Ray. Its first start fails and stays alive; later ones spin after NCCL's set-up."""

import os
import sys
import time
from pathlib import Path

WORKER = "(RayWorkerVllm pid=4242) ERROR 05-01 08:00:09 ray_utils.py:44]"

stale = Path(os.environ["STALE_DEVICES"])
if os.environ.get("NCCL_P2P_DISABLE") == "1" and "--disable-custom-all-reduce" in sys.argv:
    os.execv(sys.executable, [sys.executable, "-m", "vllm_supervisor.simulator", *sys.argv[1:]])
print("INFO 05-01 08:00:00 api_server.py:154] vLLM API server version 0.4.0")
print("INFO 05-01 08:00:01 llm_engine.py:75] Initializing an LLM engine (v0.4.0) with config: ...")
if stale.exists():
    stale.unlink()
    print(
        "RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED at CUDAContext.cpp"
    )
    print(f"{WORKER} Error executing method init_device. This might cause deadlock.")
    print(f"{WORKER} AttributeError: 'NoneType' object has no attribute 'init_device'")
    time.sleep(3600)
print("INFO 05-01 08:00:08 pynccl_utils.py:45] vLLM is using nccl==2.18.1")
print("node:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 - Init COMPLETE")
while True:
    pass
