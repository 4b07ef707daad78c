"""Pod affinity and anti-affinity: the pod's own terms, and those of the pods already placed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from moorage_server.model.pods import Pod, Topology
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.pod_topology.affinity_terms import Affinities, Peers, Stance, affinities, describe
from moorage_server.plugins.pod_topology.conflict_keys import read_by_pod
from moorage_server.plugins.pod_topology.domains import Domains, Tally, domains_of
from moorage_server.plugins.pod_topology.index import Imposed, TopologyIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.holders import name_holders, nodes_by_domain
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState

if TYPE_CHECKING:
    from moorage_server.state.cluster_state import ClusterState

_WEIGHT = 2
_NO_TERMS = affinities(Topology())

_Weighted = dict[str, list[tuple[Tally, int]]]
"""Tallies with their weights, by topology key."""


class InterPodAffinity(Plugin):
    __slots__ = ("_imposed", "_index", "_own", "_pod", "_repelling", "_state")
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> InterPodAffinity | None:
        imposed = context.state.index(TopologyIndex).imposed_on(pod.meta)
        own = _NO_TERMS if pod.topology is None else affinities(pod.topology)
        if imposed or own.imposed or own.required_keys:
            return cls(pod, own, imposed, context.state)
        return None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [TopologyIndex(state.nodes)]

    @staticmethod
    def common_conflict_keys(pod: Pod) -> Iterable[str]:
        """A pod without terms of its own can still be excluded by another's. The keys cover topology spread too."""
        return read_by_pod(pod)

    def __init__(self, pod: Pod, own: Affinities, imposed: Sequence[Imposed], state: ClusterState) -> None:
        self._pod = pod
        self._own = own
        self._imposed = imposed
        self._state = state
        self._index = state.index(TopologyIndex)
        self._repelling: _Weighted = {}
        for each in imposed:
            if each.stance.weight is None:
                self._repelling.setdefault(each.stance.topology_key, []).append((each.tally, 1))

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for key in self._own.required_keys:
            yield _unlabelled(key), self._domains(key).labelled
        for key, passes in self._accompanied():
            yield _alone(key, self._own.companions), passes
        # The index changes these masks in place as pods come and go, and a caller may keep the steps.
        for stance in self._own.forbidden:
            yield _shunned(stance), self._clear_of_peers(stance).copy()
        for key in sorted(self._repelling):
            yield _repelled(key), self._clear_of_repellers(key).copy()

    def filter(self, mask: Mask) -> None:
        if self._own.required_keys:
            for key in self._own.required_keys:
                mask &= self._domains(key).labelled
            for _, passes in self._accompanied():
                mask &= passes
        for stance in self._own.forbidden:
            mask &= self._clear_of_peers(stance)
        for key in self._repelling:
            mask &= self._clear_of_repellers(key)

    def explain(self, node: NodeState) -> list[Reason]:
        labels = node.existing.meta.labels
        reasons = list(self._check_affinity(node))
        for stance in self._own.forbidden:
            if (value := labels.get(stance.topology_key)) is not None:
                reasons.extend(self._check_peers(stance, value))
        for key in sorted(self._repelling.keys() & labels.keys()):
            reasons.extend(self._check_repellers(key, labels[key]))
        return reasons

    def scores(self, feasible: Mask) -> Iterable[tuple[str, Scores]]:
        weighted: _Weighted = {}
        for stance in self._own.preferred:
            if stance.weight:
                weighted.setdefault(stance.topology_key, []).append((self._index.tally(stance.peers), stance.weight))
        for each in self._imposed:
            if each.stance.weight:
                weighted.setdefault(each.stance.topology_key, []).append((each.tally, each.stance.weight))
        if not weighted:
            return ()
        total = np.zeros(len(feasible), np.float64)
        for key, tallies in weighted.items():
            domains = self._domains(key)
            total += self._index.weighed_by_domain(tallies, domains).take(domains.ids)
        rivals = total[feasible]
        if not len(rivals) or (lowest := rivals.min()) == (highest := rivals.max()):
            return ()
        points = np.floor(100 * ((total - lowest) / (highest - lowest))) * feasible
        return (("pod-affinity", (_WEIGHT * points).astype(np.float32)),)

    def _domains(self, key: str) -> Domains:
        return domains_of(key, self._state.nodes, self._state.masks)

    def _accompanied(self) -> list[tuple[str, Mask]]:
        """For each required key, the rows that lack it or whose domain has a companion."""
        tally = self._companions()
        domains = {key: self._domains(key) for key in self._own.required_keys}
        occupied = {key: self._index.by_domain(tally, each).counts > 0 for key, each in domains.items()}
        if self._is_own_companion() and not any(each.any() for each in occupied.values()):
            return []
        return [(key, occupied[key].take(each.ids) | ~each.labelled) for key, each in domains.items()]

    def _companions(self) -> Tally:
        return Tally() if self._own.companions is None else self._index.tally(self._own.companions)

    def _is_own_companion(self) -> bool:
        """Such a pod may start a group, or the first of them could never be placed."""
        companions = self._own.companions
        return companions is not None and companions.include(self._pod.meta, self._index.namespace_labels)

    def _clear_of_peers(self, stance: Stance) -> Mask:
        return self._index.by_domain(self._index.tally(stance.peers), self._domains(stance.topology_key)).vacant()

    def _clear_of_repellers(self, key: str) -> Mask:
        domains, tallies = self._domains(key), self._repelling[key]
        if len(tallies) == 1:
            return self._index.by_domain(tallies[0][0], domains).vacant()
        vacant: Mask = self._index.weighed_by_domain(tallies, domains) == 0
        return vacant.take(domains.ids)

    def _check_affinity(self, node: NodeState) -> Iterator[Reason]:
        companions, rows = self._own.companions, self._companions().rows
        occupied = {key: nodes_by_domain(rows, key, self._state.nodes) for key in self._own.required_keys}
        is_first = self._is_own_companion() and not any(occupied.values())
        for key in self._own.required_keys:
            value = node.existing.meta.labels.get(key)
            if value is None:
                yield Reason(_unlabelled(key), f"pod affinity: the node has no label {key}")
            elif value not in occupied[key] and not is_first:
                yield Reason(_alone(key, companions), f"pod affinity: {key}={value} has no {_describe(companions)}")

    def _check_peers(self, stance: Stance, value: str) -> Iterator[Reason]:
        key, peers = stance.topology_key, stance.peers
        if nodes := nodes_by_domain(self._index.tally(peers).rows, key, self._state.nodes).get(value):
            holders = name_holders(nodes, lambda pod: peers.include(pod.meta, self._index.namespace_labels))
            detail = f"pod anti-affinity: {key}={value} already has {_describe(peers)}, such as {holders[0]}"
            yield Reason(_shunned(stance), detail, holders=holders)

    def _check_repellers(self, key: str, value: str) -> Iterator[Reason]:
        stances = {each.stance for each in self._imposed if each.stance.weight is None}
        stances = {stance for stance in stances if stance.topology_key == key}

        def repels(pod: Pod) -> bool:
            return pod.topology is not None and not stances.isdisjoint(affinities(pod.topology).imposed)

        rows = {row for tally, _ in self._repelling[key] for row in tally.rows}
        if nodes := nodes_by_domain(rows, key, self._state.nodes).get(value):
            holders = name_holders(nodes, repels)
            detail = f"the anti-affinity of {holders[0]} keeps this pod out of {key}={value}"
            yield Reason(_repelled(key), detail, holders=holders)


def _describe(peers: Peers | None) -> str:
    return describe(None if peers is None else peers.selector)


def _unlabelled(key: str) -> Cause:
    return Cause(Code.POD_AFFINITY, key, f"lack label {key}, which the pod's affinity needs")


def _alone(key: str, companions: Peers | None) -> Cause:
    return Cause(Code.POD_AFFINITY, key, f"are in a {key} that has no {_describe(companions)}")


def _shunned(stance: Stance) -> Cause:
    key = stance.topology_key
    return Cause(Code.POD_ANTI_AFFINITY, key, f"are in a {key} that already has {_describe(stance.peers)}")


def _repelled(key: str) -> Cause:
    return Cause(Code.EXISTING_ANTI_AFFINITY, key, f"are in a {key} with a pod whose anti-affinity repels this one")
