"""Compares host ports as kube-scheduler does, and formats them for messages."""

from __future__ import annotations

from moorage_server.model.pods import HostPort

_WILDCARD_ADDRESSES = ("0.0.0.0", "")


def ports_conflict(a: HostPort, b: HostPort) -> bool:
    """Whether two pods on one node could not use these two ports.

    Addresses are compared as text. Only 0.0.0.0, which is the default, is a wildcard: "::" is an ordinary address.
    """
    if a.port != b.port or a.port <= 0 or (a.protocol or "TCP") != (b.protocol or "TCP"):
        return False
    return a.address == b.address or a.address in _WILDCARD_ADDRESSES or b.address in _WILDCARD_ADDRESSES


def describe(port: HostPort) -> str:
    """The port without its default protocol and address: "8080", "53/UDP", "10.0.0.1:8080" or "[::1]:53/UDP"."""
    text = str(port.port) if port.protocol in ("TCP", "") else f"{port.port}/{port.protocol}"
    if port.address in _WILDCARD_ADDRESSES:
        return text
    return f"[{port.address}]:{text}" if ":" in port.address else f"{port.address}:{text}"
