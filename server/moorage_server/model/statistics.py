"""How much work a device search did, as a decision reports it."""

from __future__ import annotations

from moorage_server.model.base import Value


class Statistics(Value, frozen=True):
    steps: int = 0
    """Devices and packings tried."""
    backtracks: int = 0
    pruned: int = 0
    """Branches cut by counting, matching or symmetry."""
