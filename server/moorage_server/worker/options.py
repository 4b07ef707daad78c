"""The settings of a worker, the process that serves Moorage's gRPC API.

The command line takes its defaults from here, so this module must stay quick to import.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from moorage_server.commit.timer import SEARCH_SECONDS
from moorage_server.rpc.startup import CannotStart, read_file
from moorage_store import StoreOptions

__all__ = ["CannotStart", "WorkerOptions", "read_file"]


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    store: str = field(default="sqlite:///moorage.db", repr=False)
    """The store's URL. It is left out of the repr because it may contain a password."""
    store_options: StoreOptions = field(default_factory=StoreOptions)
    listen: str = "127.0.0.1:50051"
    shares_port: bool = False
    """Other workers listen on the same port (SO_REUSEPORT), and the kernel spreads connections over them."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    access_file: Path | None = None
    search_seconds: float = SEARCH_SECONDS
    """How long the search for one pod's placement may run."""
    max_message_mib: int = 65
    """A request may carry 64 MiB of manifests, and its other fields need some space too."""
    max_requests: int = 256
    max_streams: int = 256
    grace_seconds: float = 20.0
    """How long calls in progress may take to finish at shutdown."""
    max_connection_seconds: float = 300.0
    """Clients are asked to reconnect after this long, so that new workers get calls. Zero means never."""
