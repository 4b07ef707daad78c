"""The Moorage client. What `__all__` lists, and the messages in `moorage.v1`, are the whole public surface."""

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
    _HOMES = {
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
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
