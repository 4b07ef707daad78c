"""Parses and checks the addresses that the server listens on: HOST:PORT or unix:PATH.

gRPC gives the same error for every failure to bind. So `check_free` binds the address first, to report the real reason,
such as a port in use.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import Any

from moorage_server.worker.options import CannotStart

UNIX = "unix:"
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>(?:[\w-]{1,63}\.?)++)):(?P<port>\d{1,5})", re.ASCII)
"""An IPv6 address in brackets, or a host name or IPv4 address, and then a port: `[::1]:50051` or `localhost:50051`."""


def host_and_port(address: str) -> tuple[str, int]:
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or int(parts["port"]) > 65535:
        raise CannotStart(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051 or [::]:50051")
    return parts["ipv6"] or parts["name"], int(parts["port"])


def with_port(address: str, port: int) -> str:
    """Returns the address with its port replaced. A Unix socket's address is returned unchanged."""
    return address if address.startswith(UNIX) else f"{address.rpartition(':')[0]}:{port}"


def is_local(address: str) -> bool:
    """Whether only this machine can reach the address."""
    return address.startswith(UNIX) or all(
        ipaddress.ip_address(host).is_loopback for _, (host, *_) in _resolve(address)
    )


def check_free(address: str) -> int:
    """Raises CannotStart unless the address can be bound.

    Returns the port. That is the kernel's choice if the address has port 0, and it is 0 for a Unix socket.
    """
    try:
        if address.startswith(UNIX):
            _probe_unix(address.removeprefix(UNIX).removeprefix("//"))
            return 0
        return _probe_tcp(address)
    except OSError as error:
        raise cannot_listen(address, error) from None


def cannot_listen(address: str, error: OSError) -> CannotStart:
    fix = "; stop what listens there, or choose another address" if error.errno == errno.EADDRINUSE else ""
    return CannotStart(f"cannot listen on {address}: {error.strerror or error}{fix}")


def _resolve(address: str) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        found = socket.getaddrinfo(*host_and_port(address), type=socket.SOCK_STREAM)
    except OSError as error:
        raise cannot_listen(address, error) from None
    return [(family, socket_address) for family, _, _, _, socket_address in found]


def _probe_tcp(address: str) -> int:
    ports, failures = [], []
    for family, socket_address in _resolve(address):
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(socket_address)
                ports.append(int(probe.getsockname()[1]))
        except OSError as error:
            # Other errors count only if every address fails: a name may resolve to IPv6 on a machine without it.
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)
    if not ports:
        raise failures[0]
    return ports[0]


def _probe_unix(path: str) -> None:
    """Fails if a process listens on the socket, which gRPC would silently replace. Removes a stale socket file."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    if Path(path).is_socket():
        os.unlink(path)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.bind(path)
    os.unlink(path)
