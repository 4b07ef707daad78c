"""Host ports, compared as kube-scheduler compares them."""

from __future__ import annotations

from moorage_server.model.pods import HostPort

_EVERY_ADDRESS = ("0.0.0.0", "")


def clash(a: HostPort, b: HostPort) -> bool:
    """Addresses are compared as text, and only 0.0.0.0 is a wildcard: "::" is an address like any other."""
    if a.port != b.port or a.port <= 0 or (a.protocol or "TCP") != (b.protocol or "TCP"):
        return False
    return a.address == b.address or a.address in _EVERY_ADDRESS or b.address in _EVERY_ADDRESS


def describe(port: HostPort) -> str:
    """Leaves out what is the default: "8080", "53/UDP", "10.0.0.1:8080", "[::1]:53/UDP"."""
    text = str(port.port) if port.protocol in ("TCP", "") else f"{port.port}/{port.protocol}"
    if port.address in _EVERY_ADDRESS:
        return text
    return f"[{port.address}]:{text}" if ":" in port.address else f"{port.address}:{text}"
