"""A worker's settings. Light to import, since the command line reads its defaults here."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from moorage_server.commit.timer import SEARCH_SECONDS
from moorage_store import StoreOptions


class CannotStart(Exception):
    """One line for the operator. It holds no secret."""


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    store: str = field(default="sqlite:///moorage.db", repr=False)
    store_options: StoreOptions = field(default_factory=StoreOptions)
    listen: str = "127.0.0.1:50051"
    shares_port: bool = False
    """Other workers listen on the same port, and the kernel deals connections among them."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    access_file: Path | None = None
    search_seconds: float = SEARCH_SECONDS
    max_message_mib: int = 65
    """The readers take 64 MiB of text, and the rest of a request needs room too."""
    max_requests: int = 256
    max_streams: int = 256
    grace_seconds: float = 20.0
    max_connection_seconds: float = 300.0
    """Zero is no limit."""


def read_file(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CannotStart(f"cannot read {what} {str(path)!r}: {error.strerror}") from None
