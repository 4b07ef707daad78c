"""Tracks the nominated pods: pending pods whose status.nominatedNodeName says on which node they wait for room.

A hold is the place that Reserve keeps for a pod. It takes room by itself, so a pod that has one is not counted here. A
row is a node's index in the NumPy arrays. A conflict key names something that a decision depends on: a commit to the
store is rejected if another worker (a Moorage server process) has meanwhile written a key that it read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from moorage_server.manifests import admit
from moorage_server.model.base import same_uid
from moorage_server.model.caching import BoundedCache
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PriorityClass, RuntimeClass
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.model.resources import PODS
from moorage_server.plugins.nominated_pods.rooms import HeldRooms
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.conflict_keys import CONFIGURATION, WriteSet, node_key
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeTable
from moorage_server.state.outlines import OutlinedPod
from moorage_server.state.records import HeldRoom, Hold, Phase, Settings

_HIGHEST_PRIORITY = 2**31 - 1
_MAX_AMOUNT = 2**63 - 1


class Nominations:
    """The nominated pods that some other pod must leave room for."""

    def __init__(self, pods: Sequence[Pod], table: NodeTable, rooms: Mapping[str, HeldRoom]) -> None:
        self.rooms = rooms
        """By pod key, the held room of those that are counted because of it."""
        self.keys = frozenset(pod.meta.key for pod in pods)
        self.by_row: dict[int, list[Pod]] = {}
        self.with_anti_affinity: list[tuple[int, Pod]] = []
        """The pods that have required anti-affinity, each with its row."""
        totals: dict[str, Counter[int]] = {}
        for pod in pods:
            row = table.by_name[pod.nominated_node].row
            self.by_row.setdefault(row, []).append(pod)
            if pod.topology is not None and pod.topology.anti_affinity:
                self.with_anti_affinity.append((row, pod))
            for resource, amount in ((PODS, 1), *pod.requests):
                totals.setdefault(resource, Counter())[row] += amount
        self.kept: dict[str, tuple[NDArray[np.intp], NDArray[np.int64]]] = {
            resource: (
                np.fromiter(by_row, np.intp),
                np.fromiter((min(amount, _MAX_AMOUNT) for amount in by_row.values()), np.int64),
            )
            for resource, by_row in totals.items()
        }
        """By resource, the rows on which the pods request it, and their total on each."""


class NominationIndex(Index):
    record_types = (Pod, Hold, Node, PriorityClass, RuntimeClass, HeldRoom, Settings)

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.pods: dict[str, Pod] = {}
        """By key, the pending pods that have a nominated node, even if they have a hold or the node is unknown."""
        self.rooms = HeldRooms(state)
        self._on_known_nodes: list[Pod] | None = None
        self._nominations: BoundedCache[tuple[int, frozenset[str], frozenset[str]], Nominations] = BoundedCache(64)
        """By the priority of the pod that asked, the keys that were left out, and the held rooms that it may use."""

    def put(self, old: Any, new: Any) -> None:
        if self.rooms.records or type(new) is HeldRoom:
            self._follow_rooms(old, new)
        if not self.pods and (type(new) is not Pod or not new.nominated_node):
            return
        record = old if new is None else new
        if type(record) is Pod:
            was_nominated = self.pods.pop(record.meta.key, None) is not None
            if _is_nominated(new):
                self.pods[record.meta.key] = record
            elif not was_nominated:
                return
        elif type(record) is Hold:
            if (key := record.pod.meta.key) in self.pods:
                for outdated in [each for each in self._nominations if key not in each[1]]:
                    del self._nominations[outdated]
            return
        self._on_known_nodes = None
        self._nominations.clear()

    def accepts_outline(self, outline: Pod) -> bool:
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        """A bound pod is not nominated, but a hold may be for a pod that is."""
        self._nominations.clear()
        self.rooms.note_change(None)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """A nomination that starts to keep room conflicts with placements on its node. One that ends cannot."""
        if type(new) is HeldRoom and new.deadline and not new.keeps_as(old):
            # It keeps quota too, which a placement on any node may take.
            write_set.announced.add(CONFIGURATION)
        if not self.pods:
            return
        if type(new) is Pod:
            if _is_nominated(new) and not (_is_nominated(old) and _footprint(old) == _footprint(new)):
                write_set.announced.add(node_key(new.nominated_node))
        elif type(old) is Hold and (pod := self.pods.get(old.pod.meta.key)) and not self._has_hold(pod):
            write_set.announced.add(node_key(pod.nominated_node))

    def waiting(self) -> list[Pod]:
        """The pods that keep room, sorted by key, with their priority and runtime classes applied."""
        return self._waiting(frozenset())

    def keys_among(self, pods: Iterable[Pod]) -> frozenset[str]:
        """The keys of those of these pods that the cluster has as nominated."""
        known = (pod.meta for pod in pods if pod.meta.key in self.pods)
        return frozenset(meta.key for meta in known if same_uid(self.pods[meta.key].meta.uid, meta.uid))

    def nominations_for(self, pod: Pod, ignored: frozenset[str], usable: frozenset[str]) -> Nominations:
        """The other pods of equal or higher priority that keep room, except those whose keys are `ignored`.

        The pods of held rooms are among them, except for the pod's own room and those whose names are `usable`.
        """
        priority, key = pod.priority or 0, pod.meta.key
        left_out = ignored | self.keys_among((pod,)) if key in self.pods and key not in ignored else ignored
        if self.rooms.records and (own := self.rooms.of_pods((pod,))):
            usable |= {own.name}
        if (found := self._nominations.get((priority, left_out, usable))) is None:
            pods = [each for each in self._waiting(left_out) if (each.priority or 0) >= priority]
            held = [
                (each, room)
                for room in self.rooms.held().values()
                if room.name not in usable
                for each in self._pods_in(room)
            ]
            found = Nominations(
                pods + [each for each, _ in held], self._state.nodes, {each.meta.key: room for each, room in held}
            )
            self._nominations.remember((priority, left_out, usable), found)
        return found

    def _follow_rooms(self, old: Any, new: Any) -> None:
        record = old if new is None else new
        if type(record) is HeldRoom:
            self.rooms.put(old, new)
        pod = record.pod if type(record) is Hold else record
        if self.rooms.note_change(pod.meta.key if type(pod) is Pod else None):
            self._nominations.clear()

    def _pods_in(self, room: HeldRoom) -> list[Pod]:
        observed, nodes = self._state.objects(Pod), self._state.nodes
        return [
            replace(self._admitted(each.copy or observed[each.key]), nominated_node=each.node)
            for each in room.pods
            if nodes.find(each.node)
        ]

    def _waiting(self, left_out: frozenset[str]) -> list[Pod]:
        if self._on_known_nodes is None:
            known = (pod for _, pod in sorted(self.pods.items()) if self._state.nodes.find(pod.nominated_node))
            self._on_known_nodes = list(map(self._admitted, known))
        return [pod for pod in self._on_known_nodes if pod.meta.key not in left_out and not self._has_hold(pod)]

    def _has_hold(self, pod: Pod) -> bool:
        hold = self._state.holds.of_pod(pod.meta.key, pod.meta.uid)
        if hold is None or hold.phase is Phase.BOUND:
            return False
        # A displaced hold on another node cannot be confirmed, so the pod still needs its nominated node.
        return not hold.displaced or hold.node == pod.nominated_node

    def _admitted(self, pod: Pod) -> Pod:
        """Applies PriorityClass and RuntimeClass to a manifest that has not been through the API server's admission."""
        classes = self._state.objects(PriorityClass)
        defaults = (each for each in classes.values() if each.global_default and not pod.priority_class)
        named = classes.get(pod.priority_class) or min(defaults, key=lambda each: each.value, default=None)
        with suppress(CannotEvaluate):
            pod = admit(pod, self._state.objects(RuntimeClass).get(pod.runtime_class), named)
        # A pod whose class is unknown may be the most important of all.
        return replace(pod, priority=_HIGHEST_PRIORITY) if pod.priority is None and pod.priority_class else pod


def _is_nominated(pod: Pod | None) -> bool:
    return pod is not None and bool(pod.nominated_node) and not (pod.node or pod.finished or pod.meta.deleting)


def _footprint(pod: Pod) -> tuple[object, ...]:
    """Everything about a nominated pod that can affect another pod's placement."""
    identity = (pod.meta.uid, pod.meta.labels, pod.priority, pod.priority_class, pod.runtime_class)
    return identity, pod.nominated_node, pod.requests, pod.ports, pod.topology, pod.volumes
