"""The placement policy of a request, which decides among the nodes and devices that fit.

It mirrors the API's Policy.
"""

from __future__ import annotations

from enum import Enum, auto


class Policy(Enum):
    SPREAD = auto()
    """Prefer the emptiest node, and on it the first devices that fit, in kube-scheduler's order."""
    PACK = auto()
    """Prefer the fullest node and the fullest device."""
    LEAST_FRAGMENTATION = auto()
    """Prefer whatever leaves the least device capacity unusable for the pods that are likely to come."""
