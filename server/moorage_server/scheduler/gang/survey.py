"""What is known of a gang before any member is placed: its shapes, their ties, and what the nodes can give."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.pod_claims import surplus_consumers
from moorage_server.plugins.group_resources.plugin import GroupResources
from moorage_server.scheduler.gang.bounds import Bound
from moorage_server.scheduler.gang.joint_devices import JointDevices
from moorage_server.scheduler.gang.members import Member, Shape, claim_users, judging, shapes_of
from moorage_server.scheduler.gang.relations import Column, Relations, Tie
from moorage_server.scheduler.gang.supplies import LARGEST, Rows, Supplies
from moorage_server.state.columns import Mask


class Survey:
    """Use it only while no member is placed. Raises MemberError and OutOfTime."""

    def __init__(self, members: Sequence[Member], considered: Mask, context: Context) -> None:
        self.members, self.context = members, context
        self.shapes = shapes_of(members, context)
        self.devices = JointDevices(context)
        self._relations = Relations(self.shapes, considered, context)
        self._users = claim_users(members)
        self._limits: dict[Shape, NDArray[np.int32]] = {}

    @cached_property
    def supplies(self) -> Supplies:
        return Supplies(self.shapes, self._users, self.context)

    @cached_property
    def most(self) -> int:
        """How many members could fit however much room there were."""
        wanted = ((member.pod, claim) for member in self.members for each in member.variants for claim in each.wanted)
        return len(self.members) - surplus_consumers(wanted, self.context)

    @cached_property
    def hardest_first(self) -> list[Shape]:
        """By the largest share of a node that one member takes."""
        usable = self.supplies.usable
        totals = [(each, float(each.free[usable].max(initial=0)) + 1) for each in self.supplies.all if each.telling]

        def ease(shape: Shape) -> tuple[float, int]:
            share = max((supply.needs[shape.index] / total for supply, total in totals), default=0)
            return -share, shape.index

        return sorted(self.shapes, key=ease)

    @cached_property
    def _ties(self) -> list[Tie]:
        return [*self._relations.ties(), *self.supplies.ties()]

    def rows(self, mask: Mask) -> Rows:
        """The rows that some member could have, in an order that is the same in every replica."""
        rows = (mask & self.supplies.usable).nonzero()[0]
        return rows[np.argsort(self.context.state.nodes.salt[rows])]

    def bound(self, rows: Rows, domain: Rows | None = None) -> Bound:
        """Without `domain`, the rows are one domain."""
        supplies = self.supplies
        bound = Bound(
            self.shapes, supplies.all, self._ties, rows, np.zeros_like(rows) if domain is None else domain, self.context
        )
        for shape, limits in self._limits.items():
            bound.limits[shape.index] = limits[rows]
        if domain is None:
            bound.totals = [supplies.in_all(supply, rows) for supply in supplies.all]
        return bound

    def sharpen(self) -> None:
        """Find how many members of each shape a node's devices really serve. Counting cannot see constraints."""
        rows = self.rows(self.supplies.usable)
        bound = self.bound(rows, np.zeros_like(rows))
        for shape in self.shapes:
            if not any(shape.first.uses):
                continue
            room = np.minimum(bound.room(shape), len(shape.members))
            kinds = _classes([self.supplies.kinds[rows], *(variant[rows] for variant in _variants(shape))])
            wanted = np.zeros(len(rows), np.int64)
            np.maximum.at(wanted, kinds, room)
            examples = dict(zip(kinds[room > 0].tolist(), rows[room > 0].tolist(), strict=True))
            with judging(shape.first.pod):
                for kind, row in examples.items():
                    wanted[kind] = self._copies(shape, row, wanted.item(kind))
            self._limits[shape] = limits = np.zeros(len(shape.allowed), np.int32)
            limits[rows] = np.minimum(room, wanted[kinds])

    def twins(self, rows: Rows) -> Rows:
        """Equal for those of these rows that could change places, as far as the gang can tell."""
        uses = (use for shape in self.shapes for uses in shape.first.uses for use in uses)
        if any(shape.pod.volumes for shape in self.shapes) or any(use.fixed is not None for use in uses):
            return np.arange(len(rows))
        return _classes([self.supplies.reaches(rows), *(column[rows] for column in self._columns())])

    def _columns(self) -> Iterator[Column]:
        yield self.supplies.kinds
        yield from self._relations.columns()
        for supply in self.supplies.all:
            needed = sum(supply.needs[shape.index] * len(shape.members) for shape in self.shapes)
            yield np.minimum(supply.free, min(needed, LARGEST))
        for shape in self.shapes:
            yield shape.allowed
            yield from _variants(shape)
            yield from (
                rule.equivalence_classes() for rule in shape.first.fitting.searching if isinstance(rule, GroupResources)
            )

    def _copies(self, shape: Shape, row: int, most: int) -> int:
        uses = [use for use in shape.first.uses_on(row) if use.fixed is None and not use.admin]
        own = [use for use in uses if self._users[use.key] == 1]
        shared = [use for use in uses if self._users[use.key] > 1]
        least, trial = 0, most
        while least < most:
            if self.devices.fit(shared + own * trial, row):
                least = trial
            else:
                most = trial - 1
            trial = (least + most + 1) // 2
        return least


def _variants(shape: Shape) -> list[Mask]:
    return [variant.rows for variant in shape.first.variants if variant.rows is not None]


def _classes(columns: Iterable[Column]) -> Rows:
    """Equal where all the columns are."""
    classes: Rows | None = None
    for column in columns:
        own = np.unique(column, return_inverse=True)[1]
        classes = own if classes is None else np.unique(classes * len(own) + own, return_inverse=True)[1]
    assert classes is not None
    return classes
