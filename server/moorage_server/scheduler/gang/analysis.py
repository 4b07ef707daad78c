"""What is worked out about a gang once, before any member is placed, for the greedy attempts and the search to share.

That is its shapes (sets of interchangeable members), the relations between them, the resources that they use up, and
which nodes are interchangeable. A gang is a set of pods, its members, that must be placed together. A relation says
that some members must be together, apart or spread. A row is a node's index in the NumPy arrays. A variant is the set
of claims that a member needs on some of the nodes.

An unmodelled plugin is one whose rule the shortcuts here do not account for (see `Plugin.modelled`).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.pod_claims import surplus_consumers
from moorage_server.plugins.group_resources.plugin import GroupResources
from moorage_server.scheduler.gang.bounds import CountingBound
from moorage_server.scheduler.gang.joint_devices import JointDevices
from moorage_server.scheduler.gang.members import (
    MemberShape,
    PreparedMember,
    claim_users,
    errors_attributed_to,
    shapes_of,
)
from moorage_server.scheduler.gang.relations import Column, MemberRelations, Relation, exclusive_relations
from moorage_server.scheduler.gang.resources import MAX_AMOUNT, CountedResources, Rows
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state.columns import Mask


class GangAnalysis:
    """Use it only while no member is placed. Raises MemberError and OutOfTime."""

    def __init__(
        self, members: Sequence[PreparedMember], considered: Mask, context: Context, tree: GangTree | None = None
    ) -> None:
        """With a `tree`, each shape is in one group, and the relations include the groups' required levels."""
        self.members, self.context, self.tree = members, context, tree
        self.shapes = shapes_of(members, context, tree)
        self.shape_of = {member: shape for shape in self.shapes for member in shape.members}
        self.devices = JointDevices(context)
        self._relations = MemberRelations(self.shapes, considered, context, tree)
        self._users = claim_users(members)
        self._limits: dict[MemberShape, NDArray[np.int32]] = {}
        """At most how many members of a shape each node's devices serve, once `tighten_limits` has run."""

    @cached_property
    def resources(self) -> CountedResources:
        return CountedResources(self.shapes, self._users, self.context)

    @cached_property
    def max_members(self) -> int:
        """How many members could fit on unlimited nodes, given that a claim has a limit on its consumers."""
        claims = ((member.pod, claim) for member in self.members for each in member.variants for claim in each.claims)
        return len(self.members) - surplus_consumers(claims, self.context)

    @cached_property
    def hardest_first(self) -> list[MemberShape]:
        """The shapes, starting with the one whose members take the largest share of a node."""
        usable = self.resources.usable
        totals = [
            (each, float(each.free[usable].max(initial=0)) + 1) for each in self.resources.all if each.shows_tightness
        ]

        def sort_key(shape: MemberShape) -> tuple[float, int]:
            share = max((resource.needs[shape.index] / total for resource, total in totals), default=0)
            return -share, shape.index

        return sorted(self.shapes, key=sort_key)

    @cached_property
    def relations(self) -> list[Relation]:
        relations = [*self._relations.relations(), *self.resources.relations()]
        return [*relations, *exclusive_relations(relations)]

    @cached_property
    def counted_shapes(self) -> dict[PreparedMember, MemberShape]:
        """For each member, the first shape that counting cannot tell from its own."""
        first: dict[Hashable, MemberShape] = {}
        counted: dict[PreparedMember, MemberShape] = {}
        for shape in self.shapes:
            key = (
                tuple(resource.needs[shape.index] for resource in self.resources.all),
                tuple((shape in each.shapes, shape in each.repelled) for each in self.relations),
                shape.allowed.tobytes(),
                shape.claims,
            )
            counted |= dict.fromkeys(shape.members, first.setdefault(key, shape))
        return counted

    def rows(self, mask: Mask) -> Rows:
        """The rows in `mask` that some member could go to, in an order that is the same in every server process."""
        rows = (mask & self.resources.usable).nonzero()[0]
        return rows[np.argsort(self.context.state.nodes.name_hashes[rows])]

    def bound(self, rows: Rows, domain: Rows | None = None) -> CountingBound:
        """A new counting bound. `domain` numbers each row's topology domain; without it, the rows are one domain."""
        resources = self.resources
        bound = CountingBound(
            self.shapes,
            resources.all,
            self.relations,
            rows,
            np.zeros_like(rows) if domain is None else domain,
            self.context,
        )
        for shape, limits in self._limits.items():
            bound.limits[shape.index] = limits[rows]
        if domain is None:
            bound.totals = [resources.total_on(resource, rows) for resource in resources.all]
        return bound

    def tighten_limits(self) -> None:
        """Tighten later bounds by asking the device solver how many members of each shape each node can serve.

        Counting alone overlooks constraints such as matchAttribute.
        """
        rows = self.rows(self.resources.usable)
        bound = self.bound(rows, np.zeros_like(rows))
        # Shapes with the same claims may be counted as one, so a limit must hold for all their members.
        alike = Counter(self.shape_of[member].claims for member in self.members)
        for shape in self.shapes:
            if not any(shape.first.uses):
                continue
            room = np.minimum(bound.room(shape), alike[shape.claims])
            classes = combine_classes(
                [self.resources.device_equivalence[rows], *(variant[rows] for variant in _variant_masks(shape))]
            )
            copies = np.zeros(len(rows), np.int64)
            np.maximum.at(copies, classes, room)
            examples = dict(zip(classes[room > 0].tolist(), rows[room > 0].tolist(), strict=True))
            with errors_attributed_to(shape.first.pod):
                for class_id, row in examples.items():
                    copies[class_id] = self._max_copies(shape, row, copies.item(class_id))
            self._limits[shape] = limits = np.zeros(len(shape.allowed), np.int32)
            limits[rows] = np.minimum(room, copies[classes])

    def equivalence_classes(self, rows: Rows) -> Rows:
        """A number for each of these rows, equal for nodes that are interchangeable for this gang."""
        uses = (use for shape in self.shapes for uses in shape.first.uses for use in uses)
        # The columns do not describe volumes, devices that the caller chose, or what an unmodelled plugin reads.
        if any(shape.pod.volumes or not shape.first.modelled for shape in self.shapes) or any(
            use.fixed is not None for use in uses
        ):
            return np.arange(len(rows))
        return combine_classes(
            [self.resources.shared_pool_classes(rows), *(column[rows] for column in self._columns())]
        )

    def _columns(self) -> Iterator[Column]:
        """Everything in which two nodes must agree to be interchangeable."""
        yield self.resources.device_equivalence
        yield from self._relations.columns()
        for resource in self.resources.all:
            needed = sum(resource.needs[shape.index] * len(shape.members) for shape in self.shapes)
            # Room beyond what the whole gang needs makes no difference between nodes.
            yield np.minimum(resource.free, min(needed, MAX_AMOUNT))
        for shape in self.shapes:
            yield shape.allowed
            if shape.first.nominated is not None:
                yield shape.first.nominated.distinct_rows()
            yield from _variant_masks(shape)
            yield from (
                plugin.equivalence_classes()
                for plugin in shape.first.cycle.searching
                if isinstance(plugin, GroupResources)
            )

    def _max_copies(self, shape: MemberShape, row: int, upper: int) -> int:
        """How many members of a shape, up to `upper`, a node's devices can serve. It is a binary search."""
        uses = [use for use in shape.first.uses_on(row) if use.fixed is None and not use.admin]
        own = [use for use in uses if self._users[use.key] == 1]
        shared = [use for use in uses if self._users[use.key] > 1]
        lower, trial = 0, upper
        while lower < upper:
            if self.devices.fit(shared + own * trial, row):
                lower = trial
            else:
                upper = trial - 1
            trial = (lower + upper + 1) // 2
        return lower


def _variant_masks(shape: MemberShape) -> list[Mask]:
    return [variant.rows for variant in shape.first.variants if variant.rows is not None]


def combine_classes(columns: Iterable[Column]) -> Rows:
    """A number for each index, equal where all the columns are equal."""
    classes: Rows | None = None
    for column in columns:
        own = np.unique(column, return_inverse=True)[1]
        classes = own if classes is None else np.unique(classes * len(own) + own, return_inverse=True)[1]
    assert classes is not None
    return classes
