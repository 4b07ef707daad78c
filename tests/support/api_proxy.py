"""A proxy in front of a test's API server, which makes requests fail as a busy or broken one does."""

import asyncio
import json
import ssl
import threading

import aiohttp
from aiohttp import web

from tests.support.servers import HOST, free_port

BUSY, DROP, DROP_ANSWER, FORBID = "429", "dropped", "answer dropped", "403"


class ApiProxy:
    """Runs inside a `with` block. `fault` gets each request's method and path, and returns a fault's name or None."""

    def __init__(self, kubeconfig, folder, fault=lambda method, path: None):
        self.fault, self.faults_made = fault, []
        settings, self._port = json.loads(kubeconfig.read_text()), free_port()
        self._target = settings["clusters"][0]["cluster"]
        settings["clusters"][0]["cluster"] = {"server": f"http://{HOST}:{self._port}"}
        self.kubeconfig = folder / f"proxy-{self._port}.kubeconfig"
        self.kubeconfig.write_text(json.dumps(settings))

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),), daemon=True)
        self._thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        tls = ssl.create_default_context(cafile=self._target["certificate-authority"])
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as self._session:
            runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, HOST, self._port).start()
            started.set()
            await self._stop.wait()
            await runner.cleanup()

    async def _handle(self, request):
        body, fault = await request.read(), self.fault(request.method, request.path)
        if fault:
            self.faults_made.append(fault)
        if fault in (BUSY, FORBID):
            return web.json_response({"message": "the proxy says no"}, status=int(fault), headers={"Retry-After": "1"})
        if fault != DROP:
            headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
            url = self._target["server"] + request.raw_path
            async with self._session.request(request.method, url, data=body, headers=headers) as answer:
                if fault != DROP_ANSWER:
                    return await self._relay(request, answer)
        request.transport.abort()
        return web.Response()

    async def _relay(self, request, answer):
        names = [name for name in ("Content-Type", "Content-Encoding") if name in answer.headers]
        response = web.StreamResponse(status=answer.status, headers={name: answer.headers[name] for name in names})
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        return response
