"""Chooses the nodes that one integer program covers, since a large cluster has far too many for it.

A target is a node that members may go to. A unit is a gang, or a part of one, whose pods are evicted together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage_server.planning.make_room import pod_rules
from moorage_server.planning.make_room.bounds import Bounds
from moorage_server.planning.make_room.goal import Counts
from moorage_server.planning.make_room.movers import Mover, Movers
from moorage_server.state.cluster_state import ClusterState

# Each of these is multiplied by the size of the neighbourhood.
_SMALL_CLUSTER_NODES = 100
_SMALL_CLUSTER_PODS = 1000
_SPARE_TARGETS = 12
_SPARE_DESTINATIONS = 3
_MAX_REMOTE_PODS = 100

_MAX_CHOICES = 20
"""How often the targets are chosen again, because some of their pods turn out to have nowhere to go."""


@dataclass(slots=True)
class Neighbourhood:
    targets: list[int]
    movers: list[Mover]
    """The pods that may move. It has all of a unit or none."""
    destinations: list[int]
    is_whole_cluster: bool


class Neighbourhoods:
    def __init__(self, counts: Counts, movers: Movers, bounds: Bounds, state: ClusterState) -> None:
        self._counts, self._movers, self._bounds, self._state = counts, movers, bounds, state
        self.rows = np.array([node.row for _, node in sorted(state.nodes.by_name.items()) if node.node], np.intp)
        """In order of name, so that no answer depends on the order of rows."""
        self._pods = sum(len(node.pods) for node in state.nodes.by_name.values())

    def covers_cluster(self, size: int) -> bool:
        return len(self.rows) <= size * _SMALL_CLUSTER_NODES and self._pods <= size * _SMALL_CLUSTER_PODS

    def around(self, domain: Sequence[int], size: int, *, with_chains: bool) -> Neighbourhood:
        """The cheapest targets of a domain, and places for their pods. `with_chains` lets the pods there move too."""
        is_whole = self.covers_cluster(size)
        for _ in range(_MAX_CHOICES):
            targets = self._targets(domain, len(self.rows) if is_whole else size)
            candidates = self._movers_on(targets) + self._remote_movers(targets, size)
            if set(candidates) <= set(movers := self._prepared(candidates)):
                break
        destinations = self.rows.tolist() if is_whole else self._destinations(targets, movers, size)
        if with_chains:
            movers = self._prepared(movers + self._movers_on(destinations))
        return Neighbourhood(targets, movers, destinations, is_whole)

    def _targets(self, domain: Sequence[int], size: int) -> list[int]:
        """Members that must share narrower domains get more nodes to choose from."""
        parts = (part for root in self._counts.parts for part in root.walk())
        is_divided = any(part.level and (part.copies > 1 or part.min_pods < self._counts.needed) for part in parts)
        chosen: dict[int, None] = {}
        for kind, members in self._counts.members.items():
            costs = {row: found[:members] for row in domain if (found := self._bounds.on(kind, row))}
            ranked = sorted(costs, key=lambda row: min(each.estimate / n for n, each in enumerate(costs[row], 1)))
            chosen |= dict.fromkeys(ranked[: size * (members * (3 if is_divided else 1) + _SPARE_TARGETS)])
        return list(chosen)

    def _movers_on(self, rows: Iterable[int]) -> list[Mover]:
        return [mover for row in rows for mover in self._movers.on(row).movers]

    def _remote_movers(self, targets: Sequence[int], size: int) -> list[Mover]:
        """The pods elsewhere that a member's anti-affinity, affinity or spread is about."""
        state, pods = self._state, []
        for kind in self._counts.members:
            if kind.pod and kind.in_the_way:
                pods += [each for row in targets for each in kind.in_the_way.of(state.nodes.at(row))]
                spread = (rule.pod_selector for rule in pod_rules.required_spreads(kind.pod))
                for selector in (pod_rules.affinities(kind.pod).required_pods, *spread):
                    pods += sorted(pod_rules.selected_pods(selector, state), key=lambda each: each.pod.meta.key)
        return list(dict.fromkeys(filter(None, map(self._movers.of, pods))))[: size * _MAX_REMOTE_PODS]

    def _prepared(self, movers: Iterable[Mover]) -> list[Mover]:
        """Those that have somewhere to go, with the rest of their units."""
        found: dict[Mover, None] = {}
        for mover in movers:
            if mover not in found and self._movers.of(mover.info) and self._counts.kinds.prepare(mover):
                found |= dict.fromkeys(self._movers.unit_of(mover))
        return list(found)

    def _destinations(self, targets: Sequence[int], movers: Sequence[Mover], size: int) -> list[int]:
        """For each kind, the fullest nodes that it fits on. If those are too few, the emptiest that it may use."""
        emptiness, chosen = self._state.resources.emptiness(0, 0), dict.fromkeys(targets)
        fullest_first = self.rows[np.argsort(emptiness[self.rows], kind="stable")]
        unused = self._state.nodes.alive.copy()
        unused[list(targets)] = False
        by_kind = Counter(self._counts.kinds.of_mover[mover] for mover in movers)
        for kind, count in sorted(by_kind.items(), key=lambda each: each[0].fits_now.sum()):
            fitting = fullest_first[(kind.fits_now & unused)[fullest_first]]
            others = fullest_first[(kind.allowed & ~kind.fits_now & unused)[fullest_first]][::-1]
            rows = np.concatenate([fitting, others])[: count + size * _SPARE_DESTINATIONS]
            unused[rows] = False
            chosen |= dict.fromkeys(rows.tolist())
        return list(chosen)
