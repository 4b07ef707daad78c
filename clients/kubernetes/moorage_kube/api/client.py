"""A small asyncio client for the Kubernetes API server, in which objects are plain dicts."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from prometheus_client import Counter
from yarl import URL

from moorage import InvalidArgument, MoorageError
from moorage_kube.api.credentials import Credentials, load_credentials

Json = dict[str, Any]

REQUEST_SECONDS = 30.0
_HEADERS = (("Accept", "application/json"), ("Accept-Encoding", "identity"), ("User-Agent", "moorage"))
_PAGE_SIZE = 500
_MIN_RELOAD_SECONDS = 1.0
_MAX_RETRY_AFTER_SECONDS = 600
# The command line chooses its exit code by an error's gRPC status. Other HTTP statuses count as UNAVAILABLE.
_GRPC_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}

_REQUESTS = Counter("moorage_kubernetes_requests", "Requests to the API server. Code 0 is no answer.", ["code"])
_log = logging.getLogger("moorage.kubernetes")


class KubernetesError(MoorageError):
    """A failed request to the API server. `code` is the HTTP status, or 0 if no answer came."""

    def __init__(self, code: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after
        """For how many seconds the API server asked to be left alone."""
        self.status = _GRPC_STATUSES.get(code, "UNAVAILABLE")

    @property
    def may_have_applied(self) -> bool:
        """Whether the failed write may have taken effect, or still may. Only a 4xx status rules that out."""
        return not 400 <= self.code < 500

    @property
    def is_temporary(self) -> bool:
        return self.code == 429 or self.may_have_applied


class Kubernetes:
    """A connection to one API server, for use in `async with`.

    It repeats a request only if the API server has turned it away unread: after the wait that a 429 names, or with
    credentials that were read again after a 401. Only the caller knows whether any other write is still allowed.
    """

    def __init__(self, kubeconfig: Path | None = None, context: str | None = None) -> None:
        self._source = kubeconfig, context
        self._credentials = load_credentials(kubeconfig, context)
        self._loaded_at = -math.inf
        self._loading = asyncio.Lock()

    async def __aenter__(self) -> Self:
        # Each watch keeps a connection, so the callers limit their own writes and the pool has no limit.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, **query: object) -> Json:
        return await self.send("GET", path, None, REQUEST_SECONDS, **query)

    async def find(self, path: str) -> Json | None:
        """Like `get`, but returns None if the object does not exist."""
        try:
            return await self.get(path)
        except KubernetesError as error:
            if error.code != 404:
                raise
        return None

    async def send(
        self, method: str, path: str, body: Json | None = None, seconds: float = REQUEST_SECONDS, **query: object
    ) -> Json:
        """Sends a request, and tells the API server to give up before this client does. PATCH is a strategic merge."""
        async with self._open(method, path, query, body, seconds) as response:
            answer: Json = msgspec.json.decode(await response.read())
        return answer

    async def pages(self, path: str, **query: object) -> AsyncIterator[Json]:
        """Yields the pages of one consistent list. Each has the list's resourceVersion, where a watch can start.

        The request names no resourceVersion, so the list is at least as new as etcd was when it was made. Moorage's
        Sync RPC relies on that, and a list from the API server's cache (resourceVersion 0) would not do.
        """
        while True:
            page = await self.get(path, limit=_PAGE_SIZE, **query)
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    async def watch(self, path: str, version: str, seconds: int, **query: object) -> AsyncGenerator[list[Json], None]:
        """Yields the events and bookmarks that arrive together, until the API server ends the watch."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version, "timeoutSeconds": seconds}
        # The client waits a little longer than the watch lasts, so that the API server ends it first.
        async with self._open("GET", path, query, None, seconds + 5.0) as response:
            partial_line = b""
            while chunk := await response.content.readany():
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                yield list(map(msgspec.json.decode, lines))

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, query: Mapping[str, object], body: Json | None, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. `seconds` covers all attempts, and the reading of the response."""
        deadline, data = time.monotonic() + seconds, None if body is None else msgspec.json.encode(body)
        if time.monotonic() > self._credentials.stale_at:
            await self._reload_credentials()
        try:
            while True:
                credentials = self._credentials
                async with await self._request(credentials, method, path, query, data, deadline) as response:
                    _REQUESTS.labels(response.status).inc()
                    if response.status < 300:
                        yield response
                        return
                    error = _error_of(response, await response.read())
                if error.code == 401 and await self._has_newer_credentials(credentials):
                    continue
                if error.code != 429 or time.monotonic() + error.retry_after >= deadline - 0.1:
                    raise error
                await asyncio.sleep(error.retry_after)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as failure:
            _REQUESTS.labels(0).inc()
            problem = str(failure) or f"it took over {seconds:.3g} s"
            host = self._credentials.host
            raise KubernetesError(0, f"no usable answer from Kubernetes at {host}: {problem}") from failure

    async def _request(
        self,
        credentials: Credentials,
        method: str,
        path: str,
        query: Mapping[str, object],
        data: bytes | None,
        deadline: float,
    ) -> aiohttp.ClientResponse:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        if "watch" not in query:
            query = {**query, "timeout": f"{max(int(seconds * 900), 1)}ms"}  # 90% of the client's own timeout.
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        return await self._session.request(
            method,
            URL(f"{credentials.host}{quote(path)}?{urlencode(query)}", encoded=True),
            data=data,
            headers=(("Content-Type", content_type), *_HEADERS, *credentials.headers),
            ssl=credentials.tls,
            server_hostname=credentials.tls_server_name,
            proxy=credentials.proxy,
            allow_redirects=False,
            # Without the threshold, aiohttp rounds the timeout up to a whole second.
            timeout=aiohttp.ClientTimeout(total=seconds, ceil_threshold=math.inf),
        )

    async def _has_newer_credentials(self, refused: Credentials) -> bool:
        await self._reload_credentials()
        return (self._credentials.headers, self._credentials.tls) != (refused.headers, refused.tls)

    async def _reload_credentials(self) -> None:
        async with self._loading:
            if time.monotonic() < self._loaded_at + _MIN_RELOAD_SECONDS:
                return
            try:
                self._credentials = await asyncio.to_thread(load_credentials, *self._source)
            except InvalidArgument as error:
                _log.warning("keeping the credentials that were read before: %s", error)
            self._loaded_at = time.monotonic()


def _error_of(response: aiohttp.ClientResponse, body: bytes) -> KubernetesError:
    try:
        message = f"Kubernetes says: {msgspec.json.decode(body)['message']}"
    except (msgspec.DecodeError, KeyError, TypeError):
        message = f"Kubernetes answered with HTTP status {response.status}"
    header = response.headers.get("Retry-After", "")
    retry_after = min(int(header), _MAX_RETRY_AFTER_SECONDS) if header.isdecimal() else 0
    return KubernetesError(response.status, message, max(retry_after, 1) if response.status == 429 else retry_after)
