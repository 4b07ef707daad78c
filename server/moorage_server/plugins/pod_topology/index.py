"""Where the placed pods are, for the rules that read other nodes: affinity, anti-affinity and spread.

The caches here change how soon an answer comes, never what it is.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from moorage_server.model.base import Labels, Meta
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace
from moorage_server.plugins.pod_topology.affinity_terms import Peers, Stance, affinities
from moorage_server.plugins.pod_topology.conflict_keys import NODE_SET, bumped_by_pod
from moorage_server.plugins.pod_topology.domains import Counts, DomainCounts, Domains, Tally
from moorage_server.plugins.pod_topology.label_indexes import PodsByLabel, SelectorsByLabel
from moorage_server.state.conflict_keys import CONFIGURATION, WriteSet
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeTable, PodInfo

_NAME_LABEL = "kubernetes.io/metadata.name"
_MOST_TALLIES = 4096
_MOST_TALLIED_ROWS = 1 << 20
_MOST_VIEWS = 4096
_MOST_VIEWED_ROWS = 1 << 23
_FEW_TALLIES = 4


class Imposed:
    """A stance, and where the placed pods that take it are."""

    __slots__ = ("stance", "tally")

    def __init__(self, stance: Stance) -> None:
        self.stance = stance
        self.tally = Tally()


class TopologyIndex(Index):
    record_types = (Namespace, Node)
    tracks_pods = True

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._namespaces: dict[str, Labels] = {}
        self._pods = PodsByLabel()
        self._imposed: dict[Stance, Imposed] = {}
        self._imposed_by_label: SelectorsByLabel[Imposed] = SelectorsByLabel()
        self._tallies: dict[Peers, Tally] = {}
        self._tallies_by_label: SelectorsByLabel[Tally] = SelectorsByLabel()
        self._viewed: deque[tuple[Tally, Hashable]] = deque()

    def add_pod(self, resident: PodInfo, row: int) -> None:
        pod = resident.pod
        self._pods.add(pod.meta, row)
        if self._tallies or pod.topology is not None:
            self._count(pod, row, 1)

    def remove_pod(self, resident: PodInfo, row: int) -> None:
        """The pod's namespace, labels, deletion mark and terms must be those that it was added with."""
        pod = resident.pod
        self._pods.remove(pod.meta, row)
        self._count(pod, row, -1)

    def put(self, old: Any, new: Any) -> None:
        if isinstance(new or old, Namespace):
            self._put_namespace(old, new)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if not isinstance(new or old, Node):
            return
        # New labels move the node's pods into other topology domains, where their anti-affinity may exclude any pod.
        if new and (old is None or old.meta.labels != new.meta.labels):
            write_set.announced.add(CONFIGURATION)
        if old is None or new is None or (old.meta.labels, old.taints) != (new.meta.labels, new.taints):
            write_set.announced.add(NODE_SET)

    def pod_conflict_keys(self, pod_info: PodInfo, arriving: bool, write_set: WriteSet) -> None:
        write_set.announced.update(bumped_by_pod(pod_info.pod, arriving=arriving))

    def _put_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        if old is not None and new is not None and old.meta.labels == new.meta.labels:
            return
        if old is not None:
            self._namespaces.pop(old.meta.name, None)
        if new is not None:
            self._namespaces[new.meta.name] = {**new.meta.labels, _NAME_LABEL: new.meta.name}
        self._forget([peers for peers in self._tallies if any(scope.selector for scope in peers.scopes)])

    def namespace_labels(self, name: str) -> Labels:
        return self._namespaces.get(name) or {_NAME_LABEL: name}

    def imposed_on(self, meta: Meta) -> Sequence[Imposed]:
        """The stances that placed pods take towards this one, in no fixed order."""
        return self._imposed_by_label.matching(meta, self.namespace_labels) if self._imposed else ()

    def tally(self, peers: Peers) -> Tally:
        """Where the peers are. Read it before the next pod comes or goes."""
        if (tally := self._tallies.get(peers)) is None:
            self._make_room()
            tally = self._tallies[peers] = Tally()
            self._tallies_by_label.add(tally, peers)
            rows = tally.rows
            for group in self._pods.matching(peers, self.namespace_labels):
                for row, count in group.rows.items():
                    rows[row] = rows.get(row, 0) + count
        return tally

    def by_domain(self, tally: Tally, domains: Domains) -> DomainCounts:
        view = tally.views.get(domains.name)
        if view is not None and view.domains is domains:
            return view
        while len(self._viewed) >= min(_MOST_VIEWS, 64 + _MOST_VIEWED_ROWS // (self._table.size + 1)):
            oldest, name = self._viewed.popleft()
            oldest.views.pop(name, None)
        self._viewed.append((tally, domains.name))
        return tally.views.remember(domains.name, DomainCounts(domains, domains.total(*tally.columns())))

    def weighed_by_domain(self, weighted: Sequence[tuple[Tally, int]], domains: Domains) -> Counts:
        """The weighted sum of several tallies in each domain."""
        if len(weighted) <= _FEW_TALLIES:
            total = np.zeros(len(domains.present), np.int32)
            for tally, weight in weighted:
                total += weight * self.by_domain(tally, domains).counts
            return total
        # When each tenant shuns all the others, a pod meets thousands of stances with a few pods each.
        rows = np.fromiter(chain.from_iterable(tally.rows for tally, _ in weighted), np.intp)
        amounts = (count * weight for tally, weight in weighted for count in tally.rows.values())
        return domains.total(rows, np.fromiter(amounts, np.int32, len(rows)))

    def _count(self, pod: Pod, row: int, step: int) -> None:
        for tally in self._tallies_by_label.matching(pod.meta, self.namespace_labels):
            tally.change(row, step)
        if pod.topology is None:
            return
        for stance in affinities(pod.topology).imposed:
            if (imposed := self._imposed.get(stance)) is None:
                imposed = self._imposed[stance] = Imposed(stance)
                self._imposed_by_label.add(imposed, stance.peers)
            imposed.tally.change(row, step)
            if not imposed.tally.rows:
                del self._imposed[stance]
                self._imposed_by_label.remove(imposed)

    def _make_room(self) -> None:
        """Forget the older half of the tallies if they are too many or too large. Sizes are summed now and then."""
        count = len(self._tallies)
        if count >= _MOST_TALLIES or (
            count % 256 == 255 and sum(len(tally.rows) for tally in self._tallies.values()) > _MOST_TALLIED_ROWS
        ):
            self._forget(list(self._tallies)[: (count + 1) // 2])

    def _forget(self, stale: list[Peers]) -> None:
        for peers in stale:
            self._tallies_by_label.remove(self._tallies.pop(peers))
