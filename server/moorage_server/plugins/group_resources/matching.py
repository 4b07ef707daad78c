"""Bipartite matching with capacities, which lets the search see early that requests outnumber their places."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from moorage_server.model.budget import Budget

Table = frozenset[int]
"""Named by the kinds of guest that may sit at it."""


def can_seat(guests: Sequence[int], seats: Mapping[Table, int], budget: Budget) -> bool:
    """Whether everyone gets a seat, given how many guests there are of each kind and how many seats at each table."""
    if sum(guests) > sum(seats.values()):
        return False
    seated: dict[Table, Counter[int]] = {table: Counter() for table in seats}
    return all(_seat(kind, seats, seated, budget) for kind, count in enumerate(guests) for _ in range(count))


def _seat(newcomer: int, seats: Mapping[Table, int], seated: dict[Table, Counter[int]], budget: Budget) -> bool:
    """Seat one more guest, moving others along the shortest chain of tables that ends at a free seat."""
    leaves: dict[int, Table | None] = {newcomer: None}
    joins: dict[Table, int] = {}
    queue = [newcomer]
    for kind in queue:
        budget.check()
        for table in seats:
            if kind not in table or table in joins:
                continue
            joins[table] = kind
            if seated[table].total() < seats[table]:
                _move_along(table, joins, leaves, seated)
                return True
            for other, count in seated[table].items():
                if count and other not in leaves:
                    leaves[other] = table
                    queue.append(other)
    return False


def _move_along(
    table: Table | None, joins: dict[Table, int], leaves: dict[int, Table | None], seated: dict[Table, Counter[int]]
) -> None:
    while table is not None:
        kind = joins[table]
        seated[table][kind] += 1
        table = leaves[kind]
        if table is not None:
            seated[table][kind] -= 1
