"""The plugin that keeps a pod out of the room of nominated pods whose priority is equal to its own or higher.

kube-scheduler filters a node twice, with its nominated pods added and without them, and both must pass. The other
plugins are the pass without them. This one fails the nodes on which adding them makes a difference. Like
kube-scheduler, it keeps no DRA devices for a nominated pod, and changes no score.

`checks` tests all nodes at once, as masks with one boolean for each row (a node's index in the NumPy arrays).
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from moorage_server.model.pods import Pod
from moorage_server.model.quantity import format_amount
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.resources import PODS
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.nominated_pods.conflicts import conflicts, holders, named
from moorage_server.plugins.nominated_pods.index import NominationIndex, Nominations
from moorage_server.plugins.nominated_pods.rooms import first_in_line
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState


class NominatedPods(Plugin):
    __slots__ = ("_conflicts", "_requests", "_state", "nominations")
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NominatedPods | None:
        index = context.state.index(NominationIndex)
        if not (index.pods or index.rooms.records) or context.has_held_place:
            return None
        nominations = index.nominations_for(pod, context.ignored_nominations, context.usable_rooms)
        return cls(pod, nominations, context) if nominations.keys else None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [NominationIndex(state)]

    def __init__(self, pod: Pod, nominations: Nominations, context: Context) -> None:
        self.nominations, self._state = nominations, context.state
        self._requests = [each for each in ((PODS, 1), *pod.requests) if each[0] in nominations.kept]
        self._conflicts = list(conflicts(pod, nominations, context))

    @property
    def key(self) -> Hashable:
        """Equal for pods with the same spec if nominated pods treat them alike, whatever their labels and priority."""
        return self.nominations.keys, frozenset((row, reason.cause) for row, reason in self._conflicts)

    def free(self, resource: str) -> NDArray[np.int64]:
        """What each node has free of a resource beyond what its nominated pods keep. It is never below zero."""
        free = self._state.resources.free(resource).copy()
        if resource in self.nominations.kept:
            rows, kept = self.nominations.kept[resource]
            free[rows] = np.maximum(free[rows] - kept, 0)
        return free

    def kept_on(self, row: int, resource: str) -> int:
        """How much of a resource the nominated pods of one node request."""
        return sum(_request(pod, resource) for pod in self.nominations.by_row.get(row, ()))

    def kept_cause(self, resource: str) -> Cause:
        what = "pod slots" if resource == PODS else resource
        whom = "workloads ahead in line" if self.nominations.rooms else "nominated pods"
        return Cause(CauseCode.INSUFFICIENT_RESOURCE, resource, f"have free {what} kept for {whom}")

    def distinct_rows(self) -> Ids:
        """A different number for each row that has nominated pods, and zero for all others."""
        rows, ids = list(self.nominations.by_row), np.zeros(self._state.nodes.size, np.int32)
        ids[rows] = np.arange(1, len(rows) + 1)
        return ids

    def filter(self, mask: Mask) -> None:
        for resource, amount in self._requests:
            mask[self._rows_short_of(resource, amount)] = False
        for row, _ in self._conflicts:
            mask[row] = False

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        failing = {self.kept_cause(name): self._rows_short_of(name, amount).tolist() for name, amount in self._requests}
        for row, reason in self._conflicts:
            failing.setdefault(reason.cause, []).append(row)
        for cause, rows in failing.items():
            passes = np.ones(self._state.nodes.size, np.bool_)
            passes[rows] = False
            yield cause, passes

    def explain(self, node: NodeState) -> list[Reason]:
        short = (each for each in self._requests if node.row in self._rows_short_of(*each))
        return [
            *(self._shortage(node, resource, amount) for resource, amount in short),
            *(reason for row, reason in self._conflicts if row == node.row),
        ]

    def _rows_short_of(self, resource: str, amount: int) -> NDArray[np.intp]:
        """The rows that would have room but for their nominated pods. NodeResources reports the others."""
        rows, kept = self.nominations.kept[resource]
        free = self._state.resources.free(resource)[rows]
        short: NDArray[np.intp] = rows[(free >= amount) & (free - kept < amount)]
        return short

    def _shortage(self, node: NodeState, resource: str, amount: int) -> Reason:
        users = [pod for pod in self.nominations.by_row[node.row] if _request(pod, resource)]
        free, kept = self._state.resources.free(resource).item(node.row), self.kept_on(node.row, resource)
        wanted_text, free_text, kept_text = (format_amount(resource, each) for each in (amount, free, kept))
        rooms = (self.nominations.rooms.get(pod.meta.key) for pod in users)
        whom = first_in_line(room) if (room := next(filter(None, rooms), None)) else named(users)
        detail = f"{resource}: wants {wanted_text}, {free_text} is free, but {kept_text} is kept for {whom}"
        return Reason(self.kept_cause(resource), detail, amount, max(free - kept, 0), holders(users))


def nominated_in(plugins: Iterable[Plugin]) -> NominatedPods | None:
    """This plugin among those prepared for a pod. None if no nominated pod keeps room from it."""
    return next((plugin for plugin in plugins if isinstance(plugin, NominatedPods)), None)


def _request(pod: Pod, resource: str) -> int:
    return 1 if resource == PODS else dict(pod.requests).get(resource, 0)
