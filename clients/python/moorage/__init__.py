"""The Python client of Moorage. The public interface is the names in `__all__` and the messages in `moorage.v1`.

- `_client` and `_async_client` are the blocking and the asyncio client. They share all the modules below.
- `_calls`, `_planning_calls` and `_queue_calls` build the request of each RPC. `_arguments` converts single arguments.
- `_manifests` turns dicts, text and files into text to send. `_batches` splits it if it is too large for one request.
  `_kubernetes_objects` reads the objects of the official Kubernetes client for it.
- `_connection` opens the gRPC channels, and `_retries` decides when a failed call is tried again.
- `_call_state` keeps track of calls that take several messages: a large Apply, a Sync and a Watch.
- `_lease` renews a reservation in the background.
- `_errors` has the exceptions.

This package is also installed alone, as `moorage-client`, so it imports no library but grpcio, protobuf and msgspec.
"""

import importlib
from typing import TYPE_CHECKING

from moorage._errors import (
    Aborted,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    MoorageError,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "Aborted",
    "AsyncClient",
    "AsyncLease",
    "AsyncSyncSession",
    "Client",
    "DeadlineExceeded",
    "FailedPrecondition",
    "InvalidArgument",
    "Lease",
    "Manifests",
    "MoorageError",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "ResourceExhausted",
    "SyncSession",
    "Tls",
    "Unauthenticated",
    "Unavailable",
]

if TYPE_CHECKING:
    from moorage._async_client import AsyncClient, AsyncSyncSession
    from moorage._client import Client, SyncSession
    from moorage._connection import Tls
    from moorage._lease import AsyncLease, Lease
    from moorage._manifests import Manifests
else:
    # Importing gRPC takes longer than all the rest of `moorage --help`, so these load on first use.
    _LAZY_MODULES = {
        "AsyncClient": "_async_client",
        "AsyncLease": "_lease",
        "AsyncSyncSession": "_async_client",
        "Client": "_client",
        "Lease": "_lease",
        "Manifests": "_manifests",
        "SyncSession": "_client",
        "Tls": "_connection",
    }

    def __getattr__(name):
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
