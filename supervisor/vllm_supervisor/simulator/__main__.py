"""python -m vllm_supervisor.simulator serve MODEL [-tp N] ..."""

import os
import signal
import sys
import threading
from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from vllm_supervisor.simulator import gpu, lockstep
from vllm_supervisor.simulator.engine import VERSION, Layout, run_headless
from vllm_supervisor.simulator.frontend import EngineClient, serve
from vllm_supervisor.simulator.worker import Nodes, become, log


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="vllm")
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    parser.add_argument("--data-parallel-size", "-dp", type=int, default=1)
    parser.add_argument("--max-num-seqs", type=int, default=8)
    parser.add_argument("--max-num-batched-tokens", type=int, default=2048)
    parser.add_argument("--max-model-len", default="4096")
    for flag in ("uds", "api-key", "ssl-certfile", "ssl-keyfile", "runner", "compilation-config"):
        parser.add_argument(f"--{flag}")
    for flag in ("dtype", "gpu-memory-utilization"):
        parser.add_argument(f"--{flag}")
    for flag in ("enforce-eager", "disable-custom-all-reduce", "async-scheduling"):
        parser.add_argument(f"--{flag}", action=BooleanOptionalAction)
    parser.add_argument("--enable-expert-parallel", "-ep", action="store_true")
    parser.add_argument("--watchdog-config")
    parser.add_argument("--disable-log-stats", action="store_true")
    parser.add_argument("--nnodes", "-n", type=int, default=1)
    parser.add_argument("--node-rank", "-r", type=int, default=0)
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("--master-addr", default="127.0.0.1")
    parser.add_argument("--master-port", type=int, default=29501)
    args = parser.parse_args()
    if not 0 <= args.node_rank < args.nnodes or args.tensor_parallel_size % args.nnodes:
        parser.error("--nnodes must be above --node-rank and divide --tensor-parallel-size")
    if args.headless != (args.node_rank > 0) or min(args.nnodes, args.data_parallel_size) > 1:
        parser.error("only tensor parallelism spans nodes here, with --headless on all but node 0")
    if gpu.IN_USE and args.nnodes > 1:
        parser.error("simulated GPUs do not span nodes")
    return args


def main() -> None:
    args = parse_arguments()
    nodes = Nodes(args.nnodes, args.node_rank, (args.master_addr, args.master_port))
    if args.headless:
        run_headless(args.tensor_parallel_size, nodes)
    become("APIServer", titled=False)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it has no effect on a start-up that hangs
    log(f"vLLM API server version {VERSION} (simulated)")
    log(f"non-default args: {vars(args)}")  # with the API key, as through 0.18
    log(f"Using max model len {args.max_model_len}")
    log(f"Chunked prefill is enabled with max_num_batched_tokens={args.max_num_batched_tokens}.")
    ended = threading.Event()
    count, ranks = args.data_parallel_size, args.tensor_parallel_size
    layout = Layout(
        ranks,
        nodes,
        async_scheduling=gpu.IN_USE and args.async_scheduling is not False,  # never on CPUs
        lockstep=lockstep.Lockstep(count, ranks) if lockstep.IN_USE and count > 1 else None,
    )
    engines = [EngineClient(index, args, layout, ended) for index in range(count)]
    code = 0  # even when an engine has died
    try:
        for engine in engines:
            engine.wait_until_ready()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: ended.set())
        serve(args, engines)
        ended.wait()
        print("INFO:     Shutting down", file=sys.stderr, flush=True)
    except EOFError:
        print("RuntimeError: Engine core initialization failed.", file=sys.stderr, flush=True)
        code = 1
    finally:
        for engine in engines:
            engine.process.kill()
    os._exit(code)


if __name__ == "__main__":
    main()
