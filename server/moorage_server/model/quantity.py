"""Kubernetes quantities, exactly."""

from __future__ import annotations

from moorage_server.model.base import Value

NANO = 10**9


class Quantity(Value, frozen=True):
    nanos: int
    format: str = "DecimalSI"
    """DecimalSI, BinarySI or DecimalExponent. It decides only how the amount is written."""
