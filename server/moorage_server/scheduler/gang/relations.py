"""How the members bear on each other through ports, affinity, anti-affinity, spread and PodGroups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.reasons import Code
from moorage_server.plugins.base import Context
from moorage_server.plugins.pod_topology.affinity_terms import Peers
from moorage_server.plugins.pod_topology.domains import Counts, Domains, domains_of, included_domains
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import Spread
from moorage_server.scheduler.gang.members import Shape, judging
from moorage_server.state.columns import Mask

Column = NDArray[np.integer] | Mask
_OPENED_BY_OTHERS = (Code.POD_AFFINITY, Code.TOPOLOGY_SPREAD)


class Kind(Enum):
    APART = auto()
    TOGETHER = auto()
    SPREAD = auto()


@dataclass(slots=True, eq=False)
class Skew:
    allowed: int
    existing: Counts
    """The counted pods in each domain, before the gang."""
    domains: Domains
    floored: bool
    """False: there are too few domains, so skew is measured from zero."""
    others: int
    """Members that are counted, but not bound by the constraint."""


@dataclass(slots=True, eq=False)
class Tie:
    """The members of some shapes must keep apart, keep together, or spread over a label's values."""

    kind: Kind
    shapes: list[Shape]
    key: str
    """Empty: over nodes."""
    skew: Skew | None = None


class Relations:
    """Sets each shape's `allowed`, `waits` and `ordered`. Use it only while no member is placed."""

    def __init__(self, shapes: Sequence[Shape], considered: Mask, context: Context) -> None:
        self._shapes, self._context, self._state = shapes, context, context.state
        self._selected: dict[Peers | None, list[Shape]] = {None: []}
        for shape in shapes:
            context.budget.check()
            self._find_order(shape)
            with judging(shape.first.pod):
                shape.allowed = self._allowed(shape, considered)

    def ties(self) -> Iterator[Tie]:
        shapes = self._shapes
        for port in dict.fromkeys(port for shape in shapes for port in shape.pod.ports if port.port > 0):
            yield Tie(Kind.APART, [shape for shape in shapes if port in shape.pod.ports], "")
        for stance in dict.fromkeys(each for shape in shapes for each in shape.affinities.imposed):
            if stance.weight is None:
                rivals = [shape for shape in self._among(stance.peers) if stance in shape.affinities.imposed]
                yield Tie(Kind.APART, rivals, stance.topology_key)
        for keys, companions in dict.fromkeys(map(_seeks, shapes)):
            if not any(self._counts(companions, self._domains(key)).any() for key in keys):
                company, seekers = self._among(companions), [s for s in shapes if _seeks(s) == (keys, companions)]
                # Each companion that does not seek the others could found a domain of its own.
                founders = sum(len(shape.members) for shape in company if shape not in seekers)
                if founders + any(shape in seekers for shape in company) == 1:
                    yield from (Tie(Kind.TOGETHER, list(dict.fromkeys(company + seekers)), key) for key in keys)
        for spread in dict.fromkeys(each for shape in shapes for each in shape.spreads):
            yield self._spread_tie(spread)
        for part in dict.fromkeys(shape.first.part for shape in shapes):
            if part is not None:
                yield Tie(Kind.TOGETHER, [shape for shape in shapes if shape.first.part is part], part.topology_key)

    def columns(self) -> Iterator[Column]:
        """Two nodes that agree in all of these look the same to the members' rules."""
        keys = {part.topology_key for shape in self._shapes if (part := shape.first.part)}
        counted: set[tuple[Peers | None, Domains]] = set()
        for shape in self._shapes:
            own = shape.affinities
            keys.update(stance.topology_key for stance in own.forbidden)
            counted.update((own.companions, self._domains(key)) for key in own.required_keys)
            counted.update((spread.peers, self._included(spread)) for spread in shape.spreads)
        for peers, domains in counted | {(None, self._domains(key)) for key in keys}:
            yield domains.counted
            yield self._counts(peers, domains).take(domains.ids) if domains.solitary else domains.ids

    def _find_order(self, shape: Shape) -> None:
        own = shape.affinities
        awaited = [other for spread in shape.spreads for other in self._among(spread.peers)]
        company = self._among(own.companions)
        # Pods that all seek each other end up together, whichever comes first.
        if shape not in company or any(_seeks(other) != _seeks(shape) for other in company):
            awaited += company
        shape.waits = bool(awaited)
        # A term with a namespace selector can repel more pods while its own pod is placed than afterwards.
        lopsided = [other for each in own.forbidden if each not in own.imposed for other in self._among(each.peers)]
        for other in (*awaited, *lopsided):
            shape.ordered = other.ordered = True

    def _allowed(self, shape: Shape, considered: Mask) -> Mask:
        fitting, part = shape.first.fitting, shape.first.part
        mask = self._state.nodes.alive & considered
        if part is not None:
            label = self._state.nodes.label(part.topology_key)
            mask &= label.ids != 0 if part.domain is None else label.ids == label.id_of.get(part.domain, -1)
        if shape.waits:
            for key in (*shape.affinities.required_keys, *(each.constraint.topology_key for each in shape.spreads)):
                mask &= self._domains(key).labelled
            for cause, passes in (step for rule in fitting.plugins if not rule.searches for step in rule.checks()):
                if cause.code not in _OPENED_BY_OTHERS:
                    mask &= passes
        else:
            mask = fitting.feasible(mask)
        for rule in fitting.searching:
            rule.filter(mask)
        return mask

    def _spread_tie(self, spread: Spread) -> Tie:
        counted, domains = self._among(spread.peers), self._included(spread)
        others = sum(len(shape.members) for shape in counted if spread not in shape.spreads)
        constraint = spread.constraint
        floored = domains.count >= max(constraint.min_domains, 1)
        skew = Skew(constraint.max_skew, self._counts(spread.peers, domains), domains, floored, others)
        return Tie(Kind.SPREAD, [shape for shape in counted if spread in shape.spreads], constraint.topology_key, skew)

    def _among(self, peers: Peers | None) -> list[Shape]:
        if peers is not None and peers not in self._selected:
            labels_of = self._state.index(TopologyIndex).namespace_labels
            self._selected[peers] = [shape for shape in self._shapes if peers.include(shape.pod.meta, labels_of)]
        return self._selected[peers]

    def _counts(self, peers: Peers | None, domains: Domains) -> Counts:
        if peers is None:
            return np.zeros(len(domains.present), np.int32)
        return domains.total(*self._state.index(TopologyIndex).tally(peers).columns())

    def _domains(self, key: str) -> Domains:
        return domains_of(key, self._state.nodes, self._state.masks)

    def _included(self, spread: Spread) -> Domains:
        return included_domains(spread.constraint.topology_key, spread.inclusion, self._state.nodes, self._state.masks)


def _seeks(shape: Shape) -> tuple[tuple[str, ...], Peers | None]:
    return shape.affinities.required_keys, shape.affinities.companions
