"""The exact search for devices."""

from moorage_server.plugins.dra.search.problem import (
    MAX_DEVICES_PER_CLAIM,
    Choice,
    Constraint,
    Option,
    Problem,
    Request,
    Result,
    SearchTimedOut,
    Unit,
)
from moorage_server.plugins.dra.search.solver import solve

__all__ = [
    "MAX_DEVICES_PER_CLAIM",
    "Choice",
    "Constraint",
    "Option",
    "Problem",
    "Request",
    "Result",
    "SearchTimedOut",
    "Unit",
    "solve",
]
