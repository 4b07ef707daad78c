"""Serves the health endpoints and Prometheus metrics of `moorage sync`, `schedule` and `webhook`."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import Gauge, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler

from moorage import DeadlineExceeded, InvalidArgument, MoorageError, Unavailable

Address = tuple[str, int]

_READY = Gauge("moorage_ready", "Whether this process can do its job, as /readyz says.")


def problem_of(error: MoorageError) -> str:
    """The error's message, and who is at fault where gRPC's own words, such as "Deadline Exceeded", do not say."""
    is_outage = isinstance(error, Unavailable | DeadlineExceeded)
    return f"Moorage's workers or their store are unavailable: {error}" if is_outage else str(error)


@asynccontextmanager
async def serve_monitoring(address: Address, problem: Callable[[], str]) -> AsyncIterator[None]:
    """`problem` says why the process cannot do its job. That fails /readyz but not /livez: a restart would not help."""

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        found = problem()
        return web.Response(text=f"{found or 'ok'}\n", status=503 if found else 200)

    disable_created_metrics()  # type: ignore[no-untyped-call]
    _READY.set_function(lambda: not problem())
    application = web.Application()
    routes = {"/livez": live, "/healthz": live, "/readyz": ready, "/metrics": make_aiohttp_handler()}
    application.add_routes(web.get(path, handler) for path, handler in routes.items())
    async with serve(application, address, grace_seconds=1.0):
        yield


@asynccontextmanager
async def serve(
    application: web.Application, address: Address, grace_seconds: float, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serves until the block ends, and then gives the requests that have begun `grace_seconds` to finish."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=grace_seconds)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address, ssl_context=tls).start()
        except OSError as error:
            host, port = address
            raise InvalidArgument(f"cannot listen on {host}:{port}: {error.strerror}; choose another address") from None
        yield
    finally:
        await runner.cleanup()
