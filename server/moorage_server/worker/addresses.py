"""Where a worker listens. gRPC reports every failure to bind alike, so an address is tried here first."""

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


def host_and_port(address: str) -> tuple[str, int]:
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or int(parts["port"]) > 65535:
        raise CannotStart(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051 or [::]:50051")
    return parts["ipv6"] or parts["name"], int(parts["port"])


def with_port(address: str, port: int) -> str:
    return address if address.startswith(UNIX) else f"{address.rpartition(':')[0]}:{port}"


def is_local(address: str) -> bool:
    return address.startswith(UNIX) or all(ipaddress.ip_address(at[0]).is_loopback for _, at in _resolved(address))


def check_free(address: str) -> int:
    """Gives the port, which is the kernel's choice if the address has 0, and 0 for a Unix socket."""
    try:
        if address.startswith(UNIX):
            _check_unix(address.removeprefix(UNIX).removeprefix("//"))
            return 0
        return _check_tcp(address)
    except OSError as error:
        raise cannot_listen(address, error) from None


def cannot_listen(address: str, error: OSError) -> CannotStart:
    fix = "; stop what listens there, or choose another address" if error.errno == errno.EADDRINUSE else ""
    return CannotStart(f"cannot listen on {address}: {error.strerror or error}{fix}")


def _resolved(address: str) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        found = socket.getaddrinfo(*host_and_port(address), type=socket.SOCK_STREAM)
    except OSError as error:
        raise cannot_listen(address, error) from None
    return [(family, at) for family, _, _, _, at in found]


def _check_tcp(address: str) -> int:
    ports, failures = [], []
    for family, at in _resolved(address):
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(at)
                ports.append(int(probe.getsockname()[1]))
        except OSError as error:
            # A name may also stand for an IPv6 address on a machine that has none.
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)
    if not ports:
        raise failures[0]
    return ports[0]


def _check_unix(path: str) -> None:
    """gRPC would replace the socket of a worker that is still running."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    if Path(path).is_socket():
        os.unlink(path)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.bind(path)
    os.unlink(path)
