"""A small client for the Kubernetes API server, in which objects are plain dicts.

The official `kubernetes` package only loads the credentials and makes the connections. It is an optional extra and slow
to import, so it is imported when a client is created.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from moorage import InvalidArgument, MoorageError

Json = dict[str, Any]

REQUEST_SECONDS = 30.0
_PAGE_SIZE = 500
_MAX_CONNECTIONS = 64
# The command line chooses its exit code by an error's gRPC status. Other HTTP statuses count as UNAVAILABLE.
_GRPC_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


class KubernetesError(MoorageError):
    """A failed request to the API server. `code` is the HTTP status, or 0 if no answer came."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = _GRPC_STATUSES.get(code, "UNAVAILABLE")

    @property
    def may_have_applied(self) -> bool:
        """Whether the failed write may have taken effect, or still may. Only a 4xx status rules that out."""
        return not 400 <= self.code < 500


class Kubernetes:
    """A thread-safe connection to one API server.

    It never retries, because only the caller knows whether a write is still allowed.
    """

    def __init__(self, kubeconfig: Path | None = None, context: str | None = None) -> None:
        try:
            from kubernetes.client.rest import RESTClientObject
        except ImportError as error:
            advice = "a live cluster needs the Kubernetes client; install it with: pip install 'moorage[kubernetes]'"
            raise InvalidArgument(advice) from error
        self._configuration = _load_configuration(kubeconfig, context)
        self._pool = RESTClientObject(self._configuration).pool_manager  # type: ignore[no-untyped-call,unused-ignore]
        self.host: str = self._configuration.host

    def get(self, path: str, **query: object) -> Json:
        return self.send("GET", path, None, REQUEST_SECONDS, **query)

    def find(self, path: str) -> Json | None:
        """Like `get`, but returns None if the object does not exist."""
        try:
            return self.get(path)
        except KubernetesError as error:
            if error.code != 404:
                raise
        return None

    def send(
        self, method: str, path: str, body: Json | None = None, seconds: float = REQUEST_SECONDS, **query: object
    ) -> Json:
        """Sends a request, and tells the API server to give up before this client does. PATCH is a strategic merge."""
        query["timeout"] = f"{max(int(seconds * 900), 1)}ms"  # 90% of the client's own timeout.
        with self._open(method, path, query, body, seconds) as response:
            answer: Json = msgspec.json.decode(response.data)
        return answer

    def pages(self, path: str, **query: object) -> Iterator[Json]:
        """Yields the pages of one consistent list. Each has the list's resourceVersion, where a watch can start.

        The request names no resourceVersion, so the list is at least as new as etcd was when it was made. Moorage's
        Sync RPC relies on that, and a list from the API server's cache (resourceVersion 0) would not do.
        """
        while True:
            page = self.get(path, limit=_PAGE_SIZE, **query)
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    def watch(self, path: str, version: str, seconds: int, **query: object) -> Iterator[tuple[str, Json]]:
        """Yields (type, object) for each event and bookmark, until the API server ends the watch.

        Raises KubernetesError with code 410 if `version` is too old.
        """
        query |= {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version, "timeoutSeconds": seconds}
        # The client waits a little longer than the watch lasts, so that the API server ends it first.
        with self._open("GET", path, query, None, seconds + 5.0) as response:
            partial_line = b""
            for chunk in response.stream():
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                for event in map(msgspec.json.decode, lines):
                    if event["type"] == "ERROR":
                        raise KubernetesError(event["object"].get("code", 0), event["object"].get("message", ""))
                    yield event["type"], event["object"]

    @contextmanager
    def _open(
        self, method: str, path: str, query: Mapping[str, object], body: Json | None, seconds: float
    ) -> Iterator[Any]:
        import urllib3

        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": "moorage"}
        try:
            # Fetch the credentials for each request, so that the official client can refresh an expired token.
            headers |= {each["key"]: each["value"] for each in self._configuration.auth_settings().values()}
            response = self._pool.urlopen(
                method,
                f"{self.host}{path}?{urlencode(query)}",
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=urllib3.Timeout(total=seconds),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                if response.status >= 300:
                    raise KubernetesError(response.status, _error_message(response.status, response.data))
                yield response
            finally:
                # A response that was read to its end has already given its connection back.
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, msgspec.DecodeError) as error:
            raise KubernetesError(0, f"no usable answer from Kubernetes at {self.host}: {error}") from error


def _error_message(code: int, body: bytes) -> str:
    try:
        return f"Kubernetes says: {msgspec.json.decode(body)['message']}"
    except (msgspec.DecodeError, KeyError, TypeError):
        return f"Kubernetes answered with HTTP status {code}"


def _load_configuration(kubeconfig: Path | None, context: str | None) -> Any:
    """Looks where kubectl does: the named file, $KUBECONFIG, ~/.kube/config, then the pod's service account."""
    import kubernetes

    official: Any = kubernetes
    settings = official.client.Configuration()
    settings.connection_pool_maxsize = _MAX_CONNECTIONS
    named = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    paths = named or os.path.expanduser("~/.kube/config")
    exists = any(map(os.path.exists, paths.split(os.pathsep)))
    if not exists and (named or context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise InvalidArgument(f"there is no kubeconfig at {paths}; name one with --kubeconfig")
    # Without this, a context that names no server would mean the client's own default address.
    settings.host = ""
    try:
        if exists:
            official.config.load_kube_config(paths, context, settings, persist_config=False)
        else:
            official.config.load_incluster_config(settings)
    except official.config.ConfigException as error:
        raise InvalidArgument(f"{paths if exists else 'the service account'}: {error}") from error
    except Exception as error:
        # The parser's own message is left out, because it may quote the file, which holds secrets.
        raise InvalidArgument(f"{paths}: cannot be read as a kubeconfig ({type(error).__name__})") from None
    if not settings.host:
        raise InvalidArgument(f"{paths}: the context's cluster has no server; choose another with --context")
    return settings
