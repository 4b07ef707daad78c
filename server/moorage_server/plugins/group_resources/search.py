"""The complete search, for containers that run at the same time and that the greedy search could not place.

Request groups that differ only in their indexes have one *shape*, so the search handles counts of shapes and never
their orderings. It fills a node's groups one after another, each with a *load* to which nothing can be added. Like
node groups share their answers, dead ends are remembered, and counting and matching cut off most of the rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf

from moorage_server.model.budget import Budget
from moorage_server.plugins.group_resources.matching import can_seat
from moorage_server.plugins.group_resources.names import Group
from moorage_server.plugins.group_resources.stock import Placement, Stock, suits
from moorage_server.plugins.group_resources.values import Request, Resource, Scorer

_MOST_REMEMBERED = 200_000

_Counts = tuple[int, ...]
"""How many there are of each of a list of shapes."""


@dataclass(eq=False, slots=True)
class _Shape:
    leaves: dict[str, Request]
    children: dict[str, Counter[_Shape]]
    totals: Counter[str]
    """What it asks of each kind of resource, at every depth."""


@dataclass(eq=False, slots=True)
class _Room:
    """Stands for all the node's groups that have the same layout and the same amounts free."""

    totals: dict[str, float]
    """What is free of each kind of resource, at every depth. A mask has no end."""


_Load = Mapping[_Shape, int]


class Search:
    def __init__(self, stock: Stock, free: Mapping[str, int], budget: Budget, reusable: Mapping[str, int]) -> None:
        """`reusable` is what the pod holds already. Its groups are filled first, and then the fullest."""
        self._stock, self._free, self._budget, self._reusable = stock, free, budget, reusable
        self._shapes: dict[Group[Request], _Shape] = {}
        self._like_shapes: dict[Hashable, _Shape] = {}
        self._rooms: dict[Group[Resource], _Room] = {}
        self._like_rooms: dict[Hashable, _Room] = {}
        self._known: dict[tuple[_Room, frozenset[tuple[_Shape, int]]], bool] = {}

    def fits(self, wanted: Sequence[Group[Request]], group: Group[Resource]) -> bool:
        """Whether all these request groups fit in that group together."""
        return self._holds(group, Counter(map(self._shape, wanted)))

    def place(self, wanted: Sequence[Group[Request]]) -> list[Placement] | None:
        """A placement for each container's requests, or None if there is none."""
        root = self._stock.inventory.root
        if not self.fits(wanted, root):
            return None
        placements: list[Placement] = [[] for _ in wanted]
        self._assign(list(zip(wanted, placements, strict=True)), root)
        return placements

    def _assign(self, members: list[tuple[Group[Request], Placement]], group: Group[Resource]) -> None:
        """Add to each member's placement. The members are known to fit."""
        waiting: dict[str, dict[_Shape, list[tuple[Group[Request], Placement]]]] = {}
        for wanted, placement in members:
            placement.extend((request, group.leaves[leaf]) for leaf, request in wanted.leaves.items())
            for group_type, children in wanted.children.items():
                for child in children:
                    waiting.setdefault(group_type, {}).setdefault(self._shape(child), []).append((child, placement))
        for group_type, queues in waiting.items():
            plan = self._spread(group.children[group_type], {shape: len(queue) for shape, queue in queues.items()})
            assert plan is not None
            for host, load in plan:
                self._assign([queues[shape].pop(0) for shape, count in load.items() for _ in range(count)], host)

    def _shape(self, wanted: Group[Request]) -> _Shape:
        if wanted not in self._shapes:
            children = {name: Counter(map(self._shape, groups)) for name, groups in wanted.children.items()}
            totals = Counter({wanted.kind + leaf: max(request.amount, 0) for leaf, request in wanted.leaves.items()})
            for load in children.values():
                totals.update(_totals(load))
            key = (
                wanted.kind,
                tuple((leaf, request.amount, request.scorer) for leaf, request in wanted.leaves.items()),
                frozenset(pair for load in children.values() for pair in load.items()),
            )
            self._shapes[wanted] = self._like_shapes.setdefault(key, _Shape(wanted.leaves, children, +totals))
        return self._shapes[wanted]

    def _room(self, group: Group[Resource]) -> _Room:
        if group not in self._rooms:
            self._budget.check()
            inner = Counter(self._room(child) for children in group.children.values() for child in children)
            free = {leaf: self._free.get(resource.name, inf) for leaf, resource in group.leaves.items()}
            totals = {group.kind + leaf: amount for leaf, amount in free.items()}
            for room, count in inner.items():
                for kind, amount in room.totals.items():
                    totals[kind] = totals.get(kind, 0) + amount * count
            leaves = tuple(
                (leaf, item.allocatable, free[leaf], self._reusable.get(item.name))
                for leaf, item in group.leaves.items()
            )
            key = (group.kind, leaves, frozenset(inner.items()))
            self._rooms[group] = self._like_rooms.setdefault(key, _Room(totals))
        return self._rooms[group]

    def _holds(self, group: Group[Resource], load: _Load) -> bool:
        self._budget.check()
        key = (self._room(group), frozenset(load.items()))
        answer = self._known.get(key)
        if answer is None:
            answer = self._decide(group, load)
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = answer
        return answer

    def _decide(self, group: Group[Resource], load: _Load) -> bool:
        free = self._room(group).totals
        if any(amount > free.get(kind, 0) for kind, amount in _totals(load).items()):
            return False
        inner: dict[str, Counter[_Shape]] = {}
        for shape, count in load.items():
            for leaf, request in shape.leaves.items():
                if leaf not in group.leaves or not suits(group.leaves[leaf], request, self._reusable):
                    return False
            for group_type, children in shape.children.items():
                inner.setdefault(group_type, Counter()).update({child: n * count for child, n in children.items()})
        return all(self._spread(group.children.get(name, []), part) is not None for name, part in inner.items())

    def _spread(self, groups: list[Group[Resource]], load: _Load) -> list[tuple[Group[Resource], _Load]] | None:
        """Share a load out among groups of one type."""
        shapes = sorted(load, key=lambda shape: sorted(shape.totals.items()), reverse=True)
        usable = {
            group: frozenset(index for index, shape in enumerate(shapes) if self._holds(group, {shape: 1}))
            for group in groups
        }
        hosts = sorted((group for group in reversed(groups) if usable[group]), key=self._preference, reverse=True)
        usables = [usable[host] for host in hosts]

        def options(position: int, left: _Counts) -> Iterator[_Counts]:
            if not self._might_hold(hosts[position:], usables[position:], shapes, left):
                return
            # If only groups just like this one can take the first shape, this one may as well.
            first = next(index for index, count in enumerate(left) if count)
            takers = {self._room(host) for host in hosts[position:] if first in usable[host]}
            is_forced = takers == {self._room(hosts[position])}
            for counts in self._full_loads(hosts[position], usables[position], shapes, left):
                if is_forced and not counts[first]:
                    return
                yield counts

        # An explicit stack, because a node may have more groups than Python allows nested calls.
        start = tuple(load[shape] for shape in shapes)
        stack = [(start, options(0, start))]
        chosen: list[_Counts] = []
        dead_ends: set[tuple[int, _Counts]] = set()
        while stack:
            left, untried = stack[-1]
            position = len(stack) - 1
            counts = next(untried, None)
            if counts is None:
                stack.pop()
                if len(dead_ends) < _MOST_REMEMBERED:
                    dead_ends.add((position, left))
                continue
            chosen[position:] = [counts]
            rest = tuple(had - taken for had, taken in zip(left, counts, strict=True))
            if not any(rest):
                return [(host, _load(shapes, taken)) for host, taken in zip(hosts, chosen, strict=False)]
            if (position + 1, rest) not in dead_ends:
                stack.append((rest, options(position + 1, rest)))
        return None

    def _preference(self, group: Group[Resource]) -> tuple[int, float]:
        ours = sum(item.name in self._reusable for item in group.contents if item.scorer is Scorer.LEFTOVER)
        return ours, self._stock.fullness(group)

    def _full_loads(
        self, host: Group[Resource], usable: frozenset[int], shapes: list[_Shape], left: _Counts
    ) -> Iterator[_Counts]:
        """Each load to which nothing that is left can be added, those with most of the first shapes first."""
        order = [index for index in sorted(usable) if left[index]]
        counts = [0] * len(shapes)

        def has_room_for(index: int) -> bool:
            if counts[index] == left[index]:
                return False
            load = _load(shapes, counts)
            load[shapes[index]] = counts[index] + 1
            return self._holds(host, load)

        settled = 0
        while True:
            for index in order[settled:]:
                while has_room_for(index):
                    counts[index] += 1
            if not any(map(has_room_for, order[:settled])):
                yield tuple(counts)
            settled = next((place + 1 for place in reversed(range(len(order))) if counts[order[place]]), 0)
            if not settled:
                return
            counts[order[settled - 1]] -= 1

    def _might_hold(
        self, hosts: list[Group[Resource]], usable: list[frozenset[int]], shapes: list[_Shape], left: _Counts
    ) -> bool:
        """False only if counting shows that the hosts cannot take what is left. Exact where each takes just one."""
        wanted = _totals(_load(shapes, left))
        free: dict[str, float] = dict.fromkeys(wanted, 0)
        seats: Counter[frozenset[int]] = Counter()
        rooms = list(map(self._room, hosts))
        takes = dict(zip(rooms, usable, strict=True))
        for room, copies in Counter(rooms).items():
            self._budget.check()
            guests = frozenset(index for index in takes[room] if left[index])
            if not guests:
                continue
            totals = [shapes[index].totals for index in guests for _ in range(left[index])]
            most = len(totals)
            for kind in wanted:
                amount = room.totals.get(kind, 0)
                free[kind] += amount * copies
                smallest_first = accumulate(sorted(total[kind] for total in totals))
                most = min(most, sum(total <= amount for total in smallest_first))
            seats[guests] += most * copies
        return all(amount <= free[kind] for kind, amount in wanted.items()) and can_seat(left, seats, self._budget)


def _load(shapes: Sequence[_Shape], counts: Sequence[int]) -> dict[_Shape, int]:
    return {shape: count for shape, count in zip(shapes, counts, strict=True) if count}


def _totals(load: _Load) -> Counter[str]:
    totals: Counter[str] = Counter()
    for shape, count in load.items():
        for kind, amount in shape.totals.items():
            totals[kind] += amount * count
    return totals
