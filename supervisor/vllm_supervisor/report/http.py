"""The read-only HTTP interface."""

from collections.abc import Callable
from dataclasses import asdict

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from vllm_supervisor.model.status import Status

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


def application(look: Callable[[], Status], registry: CollectorRegistry) -> web.Application:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _EXPOSITION})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        name = request.match_info.get("target")
        targets = [status for status in look().targets if name in (None, status.name)]
        if not targets:
            code, text = (404, "no such target\n") if name else (503, "no targets\n")
            return web.Response(status=code, text=text)
        text = "".join(f"{status.name}: {status.state}\n" for status in targets)
        return web.Response(status=200 if all(t.ready for t in targets) else 503, text=text)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(asdict(look()))

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/ready", ready)
    app.router.add_get("/ready/{target}", ready)
    app.router.add_get("/api/v1/status", status)
    return app
