"""How a gang's members constrain each other through host ports, pod affinity, topology spread and groups.

The plugins still check every placement. What is derived here only speeds up the search: relations for the counting
bound, the nodes that each shape (a set of interchangeable members) could ever use, and whether the order of placing
matters. A domain is the nodes that share a value of a topology label.

A gang is a set of pods, its members, that must be placed together. A relation says that some members must be together,
apart or spread. The counting bound (`bounds.py`) is an upper bound on how many members fit. An unmodelled plugin is one
whose rule the shortcuts here do not account for (see `Plugin.modelled`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.reasons import CauseCode
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.pod_topology.affinity_terms import PodSelector
from moorage_server.plugins.pod_topology.domains import Counts, Domains, domains_of, included_domains
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import SpreadRule
from moorage_server.scheduler.gang.members import MemberShape, errors_attributed_to
from moorage_server.scheduler.gang.tree import GangTree, has_shared_domains
from moorage_server.state.columns import Ids, Mask

Column = NDArray[np.integer] | Mask
_FIXED_BY_OTHER_MEMBERS = (CauseCode.POD_AFFINITY, CauseCode.TOPOLOGY_SPREAD)
"""The failures that may go away when another member is placed."""


class RelationKind(Enum):
    APART = auto()
    TOGETHER = auto()
    SPREAD = auto()
    AWAY = auto()
    """They may share a domain with each other, but not with the members of `Relation.repelled`."""
    EXCLUSIVE = auto()
    """A domain has the members of at most one of `Relation.sides`, as with a JobSet's exclusive-topology."""


@dataclass(slots=True, eq=False)
class SpreadCounts:
    """What the counting bound needs to know about one topology spread constraint."""

    max_skew: int
    existing: Counts
    """The matching pods in each domain, before the gang is placed."""
    domains: Domains
    has_min_domains: bool
    """False if there are fewer domains than minDomains, so that skew is measured from zero."""
    unconstrained: int
    """How many members match the constraint's selector without having the constraint themselves."""


@dataclass(slots=True, eq=False)
class Relation:
    """The members of some shapes must be in different domains, in the same one, or spread over them."""

    kind: RelationKind
    shapes: list[MemberShape]
    domains: Ids | None
    """The number of each row's domain, or zero if it has none. None makes each node a domain."""
    skew: SpreadCounts | None = None
    repelled: list[MemberShape] = field(default_factory=list)
    sides: list[list[MemberShape]] = field(default_factory=list)
    one_domain_each: bool = False
    """Each of the sides must also stay in one domain."""


class MemberRelations:
    """Derives the relations between shapes. Use it only while no member is placed.

    The constructor sets each shape's `allowed`, `may_wait_for_others` and `order_matters`.
    """

    def __init__(
        self, shapes: Sequence[MemberShape], considered: Mask, context: Context, tree: GangTree | None
    ) -> None:
        self._tree = tree
        self._shapes, self._context, self._state = shapes, context, context.state
        self._shapes_by_selector: dict[PodSelector | None, list[MemberShape]] = {None: []}
        # A member of higher priority may take room that a nominated pod keeps from the others, so it should go last.
        unequal = len({shape.first.nominated and shape.first.nominated.nominations.keys for shape in shapes}) > 1
        for shape in shapes:
            context.budget.check()
            shape.order_matters |= unequal
            self._mark_order(shape)
            with errors_attributed_to(shape.first.pod):
                shape.allowed = self._allowed_nodes(shape, considered)

    def relations(self) -> Iterator[Relation]:
        shapes = self._shapes
        for port in dict.fromkeys(port for shape in shapes for port in shape.pod.ports if port.port > 0):
            yield Relation(RelationKind.APART, [shape for shape in shapes if port in shape.pod.ports], None)
        # Of the terms that a placed pod imposes on later ones, those without a weight are required anti-affinity.
        for term in dict.fromkeys(each for shape in shapes for each in shape.affinities.for_later_pods):
            if term.weight is None:
                selected, label = self._shapes_matching(term.pod_selector), self._label(term.topology_key)
                repelling = [shape for shape in shapes if term in shape.affinities.for_later_pods]
                yield Relation(RelationKind.APART, [shape for shape in selected if shape in repelling], label)
                if repelled := [shape for shape in selected if shape not in repelling]:
                    yield Relation(RelationKind.AWAY, repelling, label, repelled=repelled)
        for keys, affinity_selector in dict.fromkeys(map(_required_affinity, shapes)):
            if not any(self._pod_counts(affinity_selector, self._domains(key)).any() for key in keys):
                matching = self._shapes_matching(affinity_selector)
                same_affinity = [each for each in shapes if _required_affinity(each) == (keys, affinity_selector)]
                # No existing pod satisfies this affinity, so the members must follow one of their own. They end up in
                # one domain only if a single pod can go first. Each matching member without the affinity can, and so
                # can one of those that match their own affinity.
                independent = sum(len(shape.members) for shape in matching if shape not in same_affinity)
                if any(shape in same_affinity for shape in matching):
                    independent += 1
                if independent == 1:
                    yield from (
                        Relation(RelationKind.TOGETHER, list(dict.fromkeys(matching + same_affinity)), self._label(key))
                        for key in keys
                    )
        for spread in dict.fromkeys(each for shape in shapes for each in shape.spreads):
            yield self._spread_relation(spread)
        within: dict[Group, list[MemberShape]] = {}
        for shape in shapes:
            for group in self._tree.path[shape.group] if self._tree and shape.group else ():
                within.setdefault(group, []).append(shape)
        for group, own in within.items():
            if group.required:
                yield Relation(RelationKind.TOGETHER, own, group.required.ids)

    def columns(self) -> Iterator[Column]:
        """Arrays with a value for each node. The members' topology rules cannot tell apart nodes that agree in all."""
        yield from self._level_columns()
        keys: set[str] = set()
        counted: set[tuple[PodSelector | None, Domains]] = set()
        for shape in self._shapes:
            terms = shape.affinities
            keys.update(term.topology_key for term in terms.anti_affinity)
            counted.update((terms.required_pods, self._domains(key)) for key in terms.required_keys)
            counted.update((spread.pod_selector, self._spread_domains(spread)) for spread in shape.spreads)
        for selector, domains in counted | {(None, self._domains(key)) for key in keys}:
            yield domains.counted
            yield self._pod_counts(selector, domains).take(domains.ids) if domains.one_node_each else domains.ids

    def _level_columns(self) -> Iterator[Column]:
        if (tree := self._tree) is None:
            return
        for level in {level for group in tree.groups for level in group.topology}:
            if has_shared_domains(level):
                yield level.ids
                continue
            # Domains of one node each are alike, except for those that have members already.
            column = np.minimum(level.ids, 1)
            placed = tree.placed_rows[tree.root]
            column[placed] += level.ids[placed]
            yield column

    def _label(self, key: str) -> Ids:
        return self._state.nodes.label(key).ids

    def _mark_order(self, shape: MemberShape) -> None:
        """Set `may_wait_for_others` on this shape, and `order_matters` on it and on the shapes that it depends on."""
        terms = shape.affinities
        awaited = [other for spread in shape.spreads for other in self._shapes_matching(spread.pod_selector)]
        matching = self._shapes_matching(terms.required_pods)
        # Pods that all have the same affinity for each other end up together, whichever comes first.
        if shape not in matching or any(_required_affinity(other) != _required_affinity(shape) for other in matching):
            awaited += matching
        shape.may_wait_for_others = bool(awaited)
        # An anti-affinity term with a namespace selector can match more pods while its own pod is being placed than
        # it keeps away afterwards.
        one_sided = [
            other
            for each in terms.anti_affinity
            if each not in terms.for_later_pods
            for other in self._shapes_matching(each.pod_selector)
        ]
        for other in (*awaited, *one_sided):
            shape.order_matters = other.order_matters = True
        if not shape.first.modelled:
            # An unmodelled plugin may depend on any other member, in any way.
            shape.may_wait_for_others = True
            for other in self._shapes:
                other.order_matters = True

    def _allowed_nodes(self, shape: MemberShape, considered: Mask) -> Mask:
        """The nodes that pass every check whose result placing other members cannot improve."""
        cycle = shape.first.cycle
        mask = self._state.nodes.alive & considered
        if self._tree and shape.group:
            mask &= self._tree.mask(shape.group)
        if shape.may_wait_for_others:
            for key in (*shape.affinities.required_keys, *(each.constraint.topology_key for each in shape.spreads)):
                mask &= self._domains(key).labelled
            for plugin in cycle.plugins:
                if plugin.modelled and not plugin.searches:
                    for cause, passes in plugin.checks():
                        if cause.code not in _FIXED_BY_OTHER_MEMBERS:
                            mask &= passes
        else:
            mask = cycle.feasible(mask)
        for plugin in cycle.searching:
            if plugin.modelled:
                plugin.filter(mask)
        return mask

    def _spread_relation(self, spread: SpreadRule) -> Relation:
        counted, domains = self._shapes_matching(spread.pod_selector), self._spread_domains(spread)
        unconstrained = sum(len(shape.members) for shape in counted if spread not in shape.spreads)
        constraint = spread.constraint
        has_min_domains = domains.count >= max(constraint.min_domains, 1)
        skew = SpreadCounts(
            constraint.max_skew, self._pod_counts(spread.pod_selector, domains), domains, has_min_domains, unconstrained
        )
        return Relation(
            RelationKind.SPREAD,
            [shape for shape in counted if spread in shape.spreads],
            self._label(constraint.topology_key),
            skew,
        )

    def _shapes_matching(self, selector: PodSelector | None) -> list[MemberShape]:
        if selector is not None and selector not in self._shapes_by_selector:
            labels_of = self._state.index(TopologyIndex).namespace_labels
            self._shapes_by_selector[selector] = [
                shape for shape in self._shapes if selector.matches(shape.pod.meta, labels_of)
            ]
        return self._shapes_by_selector[selector]

    def _pod_counts(self, selector: PodSelector | None, domains: Domains) -> Counts:
        if selector is None:
            return np.zeros(len(domains.present), np.int32)
        return domains.sum_by_domain(*self._state.index(TopologyIndex).pod_counts(selector).as_arrays())

    def _domains(self, key: str) -> Domains:
        return domains_of(key, self._state.nodes, self._state.masks)

    def _spread_domains(self, spread: SpreadRule) -> Domains:
        return included_domains(spread.constraint.topology_key, spread.inclusion, self._state.nodes, self._state.masks)


def exclusive_relations(relations: Sequence[Relation]) -> Iterator[Relation]:
    """For each label, a set of sides that must all stay away from each other, so that each needs its own domain."""
    by_label: dict[int, list[Relation]] = {}
    for relation in (each for each in relations if each.kind is RelationKind.AWAY):
        found = by_label.setdefault(id(relation.domains), [])
        repelled = set(relation.repelled)
        if all(repelled.issuperset(each.shapes) for each in found):
            found.append(relation)
    for found in (each for each in by_label.values() if len(each) > 1):
        sides, domains = [each.shapes for each in found], found[0].domains
        together = [
            set(each.shapes) for each in relations if each.kind is RelationKind.TOGETHER and each.domains is domains
        ]
        one_domain_each = all(any(each.issuperset(side) for each in together) for side in sides)
        shapes = [shape for side in sides for shape in side]
        yield Relation(RelationKind.EXCLUSIVE, shapes, domains, sides=sides, one_domain_each=one_domain_each)


def _required_affinity(shape: MemberShape) -> tuple[tuple[str, ...], PodSelector | None]:
    return shape.affinities.required_keys, shape.affinities.required_pods
