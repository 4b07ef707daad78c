"""Chooses the devices for a set of ResourceClaims. It finds an allocation whenever one exists, given enough time.

The DRA allocator describes the claims and devices as a SearchProblem and calls `solve`.
docs/internals/device-search.md explains how the modules of this package work together.
"""

from moorage_server.plugins.dra.search.problem import (
    MAX_DEVICES_PER_CLAIM,
    AdminAccess,
    Constraint,
    Option,
    RequestChoice,
    SearchDevice,
    SearchProblem,
    SearchRequest,
    SearchResult,
    SearchTimedOut,
)
from moorage_server.plugins.dra.search.solver import solve

__all__ = [
    "MAX_DEVICES_PER_CLAIM",
    "AdminAccess",
    "Constraint",
    "Option",
    "RequestChoice",
    "SearchDevice",
    "SearchProblem",
    "SearchRequest",
    "SearchResult",
    "SearchTimedOut",
    "solve",
]
