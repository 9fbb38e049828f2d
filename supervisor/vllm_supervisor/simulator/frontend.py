"""A simulated API server. Like vLLM's, its /health fails only once an engine has died."""

import itertools
import json
import os
import socket
import ssl
import sys
import threading
import time
import uuid
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from vllm_supervisor.simulator import dump, model
from vllm_supervisor.simulator.engine import SPAWN, VERSION, Layout, engine_main
from vllm_supervisor.simulator.faults import Spoiled
from vllm_supervisor.simulator.scheduler import BLOCK_SIZE, BLOCKS, Request, Scheduler, StepReport
from vllm_supervisor.simulator.worker import log


class EngineDead(Exception):
    """What a request meets once its engine has ended."""


class EngineClient:
    def __init__(self, index: int, args: Namespace, layout: Layout, ended: threading.Event) -> None:
        self.index, self.last = index, StepReport()
        self.totals: dict[str, float] = dict.fromkeys(_totals_of(self.last), 0)
        self.is_dead = False
        self._ended, self._ids, self._lock = ended, itertools.count(), threading.Lock()
        self._waiting: dict[int, threading.Event] = {}
        self._pipe, theirs = SPAWN.Pipe()
        name = index if args.data_parallel_size > 1 else None
        scheduler = Scheduler(args.max_num_seqs, args.max_num_batched_tokens)
        arguments = (name, layout, scheduler, theirs)
        self.process = SPAWN.Process(target=engine_main, args=arguments)
        self.process.start()

    def wait_until_ready(self) -> None:
        self._pipe.recv()
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, *message: object) -> None:
        with self._lock:
            self._pipe.send(message)

    def generate(self, request: Request) -> Spoiled | None:
        number = next(self._ids)
        done = self._waiting[number] = threading.Event()
        with suppress(OSError):  # the reader finds the engine gone, too
            self.send("add", number, request)
        if not self.is_dead:
            done.wait()
        if number in self._waiting:
            raise EngineDead
        return self.last.output

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.last = self._pipe.recv()
                self.totals = {n: self.totals[n] + v for n, v in _totals_of(self.last).items()}
                for request in self.last.finished:
                    self._waiting.pop(request).set()
        log("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", "ERROR")
        self.is_dead = True
        for done in list(self._waiting.values()):
            done.set()
        if self._waiting:
            time.sleep(0.2)  # for their errors to go out before the server exits
        self._ended.set()


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, args: Namespace, engines: list[EngineClient]) -> None:
        self.args, self.engines, self.paused = args, engines, False
        self.replies = Counter[tuple[str, int]]()  # to POST requests, by path and class of status
        self.address_family = socket.AF_UNIX if args.uds else socket.AF_INET
        super().__init__(args.uds or (args.host, args.port), Handler)
        if args.ssl_certfile:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # without the HTTP server's look-up of its own name


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # a reply in two pieces would wait for the client's delayed ACK

    def do_GET(self) -> None:
        args = self.server.args
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get_content_type() == "multipart/form-data":  # no route takes a file
            body = b""
        key = args.api_key or os.environ.get("VLLM_API_KEY")
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            status, answer = 401, {"error": "Unauthorized"}
        else:
            try:
                status, answer = self._route(self.path.partition("?")[0], json.loads(body or "{}"))
            except EngineDead:
                status, answer = 500, {"error": "EngineCore encountered an issue."}
        try:
            content = answer if isinstance(answer, str) else json.dumps(answer, allow_nan=False)
        except ValueError as error:
            status, content = 400, json.dumps({"error": {"message": str(error)}})
        if self.command == "POST" and status != 404:
            self.server.replies[self.path.partition("?")[0], status // 100] += 1
        peer = f"127.0.0.1:{self.client_address[1] if self.client_address else 0}"
        print(f'INFO:     {peer} - "{self.command} {self.path} HTTP/1.1" {status}', flush=True)
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content.encode())))
            self.end_headers()
            self.wfile.write(content.encode())
            self.wfile.flush()
            self.connection.settimeout(5)  # uvicorn's keep-alive, which only a reply starts

    do_POST = do_GET

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client has left
            super().handle()

    def finish(self) -> None:
        with suppress(OSError):
            super().finish()

    def log_message(self, format: str, *args: object) -> None:
        """The access log is printed above, in uvicorn's format."""

    def _route(self, path: str, body: dict[str, Any]) -> tuple[int, Any]:
        server, args = self.server, self.server.args
        developing = os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
        match path:
            case "/health":
                return 503 if any(each.is_dead for each in server.engines) else 200, ""
            case "/version":
                return 200, {"version": VERSION}
            case "/metrics":
                engines = [] if args.disable_log_stats else server.engines
                return 200, "".join([*map(_series, engines), *_reply_series(server)])
            case "/v1/models":
                return 200, {"data": [{"id": args.model}]}
            case "/v1/completions" if args.runner != "pooling":
                return self._infer(str(body.get("prompt")), body.get("max_tokens", 16), body)
            case "/v1/embeddings" if args.runner == "pooling":
                return self._infer(str(body.get("input")), 1, body)
            case "/pause" | "/resume" | "/sleep" | "/wake_up" if developing:
                server.paused = path in ("/pause", "/sleep")
                for each in server.engines:
                    each.send("pause", server.paused)
                return 200, {}
            case "/is_paused" if developing:
                return 200, {"is_paused": server.paused}
        return 404, {"detail": "Not Found"}

    def _infer(self, prompt: str, tokens: int, body: dict[str, Any]) -> tuple[int, Any]:
        engine = self.server.engines[int(self.headers.get("X-data-parallel-rank", 0))]
        given = self.headers.get("X-Request-Id") or body.get("request_id") or uuid.uuid4().hex[:16]
        request = Request(
            len(model.tokenize(prompt)) or 1,
            max(tokens, 1),
            f"cmpl-{given}-0-{uuid.uuid4().hex[:8]}",
            {name: value for name, value in body.items() if name in dump.SAMPLING},
        )
        if (spoiled := engine.generate(request)) == "error":
            return 500, {"error": {"message": "Internal server error"}}
        usage = {"total_tokens": len(model.tokenize(prompt)) + tokens}
        if self.server.args.runner == "pooling":
            return 200, {"data": [{"embedding": model.embed(prompt, spoiled)}], "usage": usage}
        choice = model.complete(prompt, tokens, spoiled, with_logprobs=bool(body.get("logprobs")))
        return 200, {"choices": [choice], "usage": usage}


def _totals_of(step: StepReport) -> dict[str, float]:
    """Return what a step adds to each of vLLM's counters."""
    return {
        "prompt_tokens_total": step.prompt_tokens,
        "generation_tokens_total": step.tokens,
        "request_success_total": len(step.finished) * (step.output != "error"),
        "iteration_tokens_total_count": step.tokens > 0,  # not a mere chunk of a prompt
        "iteration_tokens_total_sum": step.prompt_tokens + step.tokens,
        "inter_token_latency_seconds_count": len(step.latencies),
        "inter_token_latency_seconds_sum": sum(step.latencies),
        "request_prefill_time_seconds_count": len(step.finished),
        "request_prefill_time_seconds_sum": step.prefill_seconds,
        "request_prefill_kv_computed_tokens_sum": step.prefill_tokens,
    }


def _reply_series(server: Server) -> list[str]:
    return [
        f'http_requests_total{{handler="{path}",method="POST",status="{status}xx"}} {count}\n'
        for (path, status), count in list(server.replies.items())
    ]


def _series(engine: EngineClient) -> str:
    values = {
        **engine.totals,
        "num_requests_running": engine.last.running,
        "num_requests_waiting": engine.last.waiting,
        "kv_cache_usage_perc": engine.last.cache_usage,
    }
    label = f'engine="{engine.index}"'
    cache = f'block_size="{BLOCK_SIZE}",{label},num_gpu_blocks="{BLOCKS}"'
    lines = [f"vllm:{name}{{{label}}} {value}\n" for name, value in values.items()]
    return "".join([*lines, f"vllm:cache_config_info{{{cache}}} 1.0\n"])


def serve(args: Namespace, engines: list[EngineClient]) -> None:
    # vLLM takes seconds here. With no gap, Docker can log stderr's line before the ranks' last.
    time.sleep(0.2)
    server = Server(args, engines)
    log(f"Starting vLLM server on http://{args.host}:{args.port}")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
