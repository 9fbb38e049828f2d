"""Run by a Python that has torch: does one thing on the GPU, and prints a line as it begins."""

import ctypes
import signal
import sys
from importlib.metadata import entry_points

import torch

_PR_SET_PTRACER, _ANYONE = 0x59616D61, -1
_A_MINUTE = 120 * 10**9  # clock cycles at 2 GHz


def begin():
    print("begun", flush=True)


def hold(size):
    held = torch.ones(int(size), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    begin()
    signal.pause()
    return held


def recorded(event):
    event.record()
    return event


def launch_until_blocked(kernel, tensor):
    while True:
        kernel(tensor)


def wait(way):
    tensor = torch.ones(8, device="cuda")
    kernel = torch.compile(lambda x: x.sin() + 1) if way == "compiled-launch" else torch.sin
    kernel(tensor)  # a kernel's first launch loads it, which would wait as well
    ways = {
        "cuda.synchronize": lambda: torch.cuda.synchronize(),
        "accelerator.synchronize": lambda: torch.accelerator.synchronize(),
        "cuda.Stream": lambda: torch.cuda.current_stream().synchronize(),
        "cuda.Event": lambda: recorded(torch.cuda.Event()).synchronize(),
        "torch.Event": lambda: recorded(torch.Event()).synchronize(),
        "blocking-torch.Event": lambda: recorded(torch.Event(blocking=True)).synchronize(),
        "item": lambda: tensor[0].item(),
        "tolist": lambda: tensor.tolist(),
        "cpu": lambda: tensor.cpu(),
        "launch": lambda: launch_until_blocked(kernel, tensor),
        "compiled-launch": lambda: launch_until_blocked(kernel, tensor),
    }
    torch.cuda._sleep(_A_MINUTE)
    begin()
    ways[way]()


def compile_for_ever():
    def layer(x, depth):
        for _ in range(depth):
            x = torch.softmax(x @ x, -1).sin() + x
        return x

    tensor = torch.ones(256, 256, device="cuda")
    begin()
    for depth in range(2, 1000):
        torch.compiler.reset()
        torch.compile(layer)(tensor, depth)


if __name__ == "__main__":
    # Where Yama is on, only an ancestor may read our stack otherwise.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_ANYONE), 0, 0, 0)
    for plugin in entry_points(group="vllm.general_plugins", name="vllm_supervisor_stacks"):
        plugin.load()()  # as vLLM does
    globals()[sys.argv[1]](*sys.argv[2:])
