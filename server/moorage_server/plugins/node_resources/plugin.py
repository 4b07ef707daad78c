"""The plugin that checks a pod's resource requests and the node's pod limit, like kube-scheduler's NodeResourcesFit.

`filter` and `checks` test all nodes at once, as masks with one boolean for each row (a node's index in the NumPy
arrays), and `explain` gives the amounts for one node. A node's requested total includes its holds, which are the places
reserved for pods that are not bound yet.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.quantity import format_comparable
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.resources import PODS, Insufficient, shortfalls, without
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.holders import MAX_HOLDERS
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold


class NodeResources(Plugin):
    __slots__ = ("_dra_resources", "_requests", "_state")
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodeResources:
        return cls(pod, context.state)

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """A message if the node is overcommitted in a resource that the hold's pod requests, and otherwise None."""
        for resource, _ in ((PODS, 1), *hold.requests):
            requested, allocatable = node.requested[resource], node.existing.allocatable.get(resource, 0)
            if requested > allocatable:
                amounts = "{} requested of {}".format(*format_comparable(resource, requested, allocatable))
                return f"node {node.name} no longer has room for it ({resource}: {amounts})"
        return None

    def __init__(self, pod: Pod, state: ClusterState) -> None:
        self._requests, self._state = pod.requests, state
        # These extended resources map to a DeviceClass. On a node that does not list one as allocatable, the DRA
        # plugin decides whether the pod can have it.
        self._dra_resources = backing_classes(pod, state).keys() if pod.extended else ()

    def filter(self, mask: Mask) -> None:
        fits_everywhere = self._state.resources.fits_everywhere
        for resource, amount in ((PODS, 1), *self._requests):
            if not fits_everywhere(resource, amount):
                mask &= self._rows_with_room(resource, amount)

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for resource, amount in ((PODS, 1), *self._requests):
            yield _insufficient(resource), self._rows_with_room(resource, amount)

    def explain(self, node: NodeState) -> list[Reason]:
        allocatable = node.existing.allocatable
        requests = without(self._requests, frozenset(name for name in self._dra_resources if not allocatable.get(name)))
        return [_reason(shortfall, node) for shortfall in shortfalls(requests, allocatable, node.requested)]

    def distance(self) -> Scores:
        """For each node, the largest fraction of any one request that is missing.

        It ranks the nodes that nearly fit.
        """
        largest_shortfall = np.zeros(self._state.nodes.size, np.float32)
        for resource, amount in self._requests:
            if resource not in self._dra_resources:
                np.maximum(
                    largest_shortfall, 1 - self._state.resources.free(resource) / float(amount), out=largest_shortfall
                )
        return largest_shortfall

    def _rows_with_room(self, resource: str, amount: int) -> Mask:
        fits: Mask = self._state.resources.free(resource) >= amount
        if resource in self._dra_resources:
            return fits | ~self._state.resources.offers(resource)
        return fits


def _insufficient(resource: str) -> Cause:
    phrase = "are at their pod limit" if resource == PODS else f"have too little {resource}"
    return Cause(CauseCode.INSUFFICIENT_RESOURCE, resource, phrase)


def _reason(shortfall: Insufficient, node: NodeState) -> Reason:
    resource = shortfall.resource
    total = node.existing.allocatable.get(resource, 0)
    wanted, free, whole = format_comparable(resource, shortfall.wanted, shortfall.free, total)
    if resource == PODS:
        detail = f"it is at its limit of {total} pods"
    else:
        detail = f"{resource}: wants {wanted}, " + (f"{free} of {whole} is free" if total else "and it has none")
    return Reason(_insufficient(resource), detail, shortfall.wanted, shortfall.free, _largest_users(resource, node))


def _largest_users(resource: str, node: NodeState) -> tuple[str, ...]:
    """The keys of the pods on the node that request the most of the resource, largest first and then by key."""
    default = 1 if resource == PODS else 0
    amounts = (
        (dict(pod_info.requests).get(resource, default), pod_info.pod.meta.key) for pod_info in node.pods.values()
    )
    largest = heapq.nsmallest(MAX_HOLDERS, ((-amount, key) for amount, key in amounts if amount))
    return tuple(key for _, key in largest)
