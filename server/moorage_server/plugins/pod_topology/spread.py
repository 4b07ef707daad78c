"""Topology spread: DoNotSchedule constraints filter, and ScheduleAnyway constraints score."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.pod_topology.affinity_terms import describe
from moorage_server.plugins.pod_topology.domains import Counts, Domains, Tally, domains_of, included_domains
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import Spread, spreads
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.holders import name_holders, nodes_by_domain
from moorage_server.state.node_table import NodeState

if TYPE_CHECKING:
    from moorage_server.state.cluster_state import ClusterState

_WEIGHT = 2
_HOSTNAME = "kubernetes.io/hostname"


class PodTopologySpread(Plugin):
    __slots__ = ("_hard", "_pod", "_soft", "_state")
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> PodTopologySpread | None:
        if pod.topology is None or not pod.topology.spread:
            return None
        return cls(pod, *spreads(pod.topology.spread, pod.meta.namespace, pod.choice), context.state)

    def __init__(self, pod: Pod, hard: tuple[Spread, ...], soft: tuple[Spread, ...], state: ClusterState) -> None:
        self._pod = pod
        self._hard = hard
        self._soft = soft
        self._state = state

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for spread in self._hard:
            domains = self._domains(spread)
            yield _unlabelled(spread), domains.labelled
            yield _skewed(spread), self._has_room(spread, domains).take(domains.ids) | ~domains.labelled

    def filter(self, mask: Mask) -> None:
        for spread in self._hard:
            domains = self._domains(spread)
            has_room = self._has_room(spread, domains)
            has_room[0] = False
            mask &= has_room.take(domains.ids)

    def explain(self, node: NodeState) -> list[Reason]:
        return [reason for spread in self._hard if (reason := self._check(spread, node))]

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        if not self._soft:
            return ()
        scored = feasible.copy()
        for key in self._soft[0].inclusion.keys:
            scored &= domains_of(key, self._state.nodes, self._state.masks).labelled
        rows = np.flatnonzero(scored)
        if not len(rows):
            return ()
        crowding = np.zeros(len(rows), np.float64)
        for spread in self._soft:
            counts, domain_count = self._crowds(spread, rows)
            # The logarithm keeps the small counts of many domains from being drowned by the large counts of few.
            crowding += counts * math.log(domain_count + 2) + (spread.constraint.max_skew - 1)
        crowding = np.floor(crowding + 0.5)
        lowest, highest = crowding.min(), crowding.max()
        points = np.zeros(len(feasible), np.float32)
        points[rows] = _WEIGHT * (np.floor(100 * (highest + lowest - crowding) / highest) if highest else 100)
        return (("topology-spread", points),)

    def _domains(self, spread: Spread) -> Domains:
        return included_domains(spread.constraint.topology_key, spread.inclusion, self._state.nodes, self._state.masks)

    def _tally(self, spread: Spread) -> Tally:
        return Tally() if spread.peers is None else self._state.index(TopologyIndex).tally(spread.peers)

    def _has_room(self, spread: Spread, domains: Domains) -> Mask:
        """The domains that may take the pod."""
        constraint = spread.constraint
        counts = self._state.index(TopologyIndex).by_domain(self._tally(spread), domains).counts
        floor = int(counts[domains.present].min()) if domains.count >= max(constraint.min_domains, 1) else 0
        return counts <= floor + constraint.max_skew - spread.own_count(self._pod.meta.labels)

    def _crowds(self, spread: Spread, rows: NDArray[np.intp]) -> tuple[Counts, int]:
        """How many peers share each row's domain, and how many domains the rows are in."""
        tally = self._tally(spread)
        if spread.constraint.topology_key == _HOSTNAME:
            # kube-scheduler scores each node by its own pods here, even if two nodes have one host name.
            counts = np.zeros(self._state.nodes.size, np.int32)
            occupied, amounts = tally.columns()
            counts[occupied] = amounts
            return counts[rows], len(rows)
        domains = self._domains(spread)
        ids = domains.ids[rows]
        return self._state.index(TopologyIndex).by_domain(tally, domains).counts[ids], int(
            np.count_nonzero(np.bincount(ids))
        )

    def _check(self, spread: Spread, node: NodeState) -> Reason | None:
        constraint, key, peers = spread.constraint, spread.constraint.topology_key, spread.peers
        if (value := node.existing.meta.labels.get(key)) is None:
            return Reason(_unlabelled(spread), f"topology spread: the node has no label {key}")
        if peers is None:
            return None
        index, table = self._state.index(TopologyIndex), self._state.nodes
        included, names = self._included(spread)
        rows = index.tally(peers).rows
        nodes = nodes_by_domain((row for row in rows if included[row]), key, table)
        counts = dict.fromkeys(names, 0)
        counts.update((name, sum(rows[state.row] for state in states)) for name, states in nodes.items())
        here, floor = counts.get(value, 0), spread.floor(counts.values())
        skew = here + spread.own_count(self._pod.meta.labels) - floor
        if skew <= constraint.max_skew:
            return None
        if len(counts) < constraint.min_domains:
            least = f"the least counts as 0 while there are {len(counts)} of minDomains {constraint.min_domains}"
        else:
            least = f"{key}={min(name for name, count in counts.items() if count == floor)} has {floor}"
        detail = (
            f"topology spread: skew would be {skew}, over maxSkew {constraint.max_skew}: "
            f"of the {describe(constraint.selector)}, {key}={value} has {here} and {least}"
        )
        holders = name_holders(nodes[value], lambda pod: peers.include(pod.meta, index.namespace_labels))
        return Reason(_skewed(spread), detail, wanted=skew, available=constraint.max_skew, holders=holders)

    def _included(self, spread: Spread) -> tuple[bytes, tuple[str, ...]]:
        """Whether the constraint counts each row, and the names of the domains that those rows are in."""
        key, table = spread.constraint.topology_key, self._state.nodes

        def build() -> tuple[bytes, tuple[str, ...]]:
            included = bytes(bool(state and state.node and spread.inclusion.admits(state.node)) for state in table.rows)
            return included, tuple(nodes_by_domain(compress(range(table.size), included), key, table))

        return self._state.masks.remember(("included nodes", key, spread.inclusion), build)


def _unlabelled(spread: Spread) -> Cause:
    key = spread.constraint.topology_key
    return Cause(Code.TOPOLOGY_SPREAD, key, f"lack label {key}, which the pod spreads over")


def _skewed(spread: Spread) -> Cause:
    constraint = spread.constraint
    key, pods = constraint.topology_key, describe(constraint.selector)
    return Cause(Code.TOPOLOGY_SPREAD, key, f"would skew the {pods} by more than {constraint.max_skew} over {key}")
