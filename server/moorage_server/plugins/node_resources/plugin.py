"""Resource fit and the pod limit."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.quantity import format_amount
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.model.resources import PODS, Insufficient, shortfalls, without
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.holders import MOST_HOLDERS
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold


class NodeResources(Plugin):
    __slots__ = ("_backed", "_requests", "_state")
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodeResources:
        return cls(pod, context.state)

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        for resource, _ in (("pods", 1), *node.pods[keys.hold_key(hold)].requests):
            requested, allocatable = node.requested[resource], node.existing.allocatable.get(resource, 0)
            if requested > allocatable:
                amounts = f"{format_amount(resource, requested)} requested of {format_amount(resource, allocatable)}"
                return f"node {node.name} no longer has room for it ({resource}: {amounts})"
        return None

    def __init__(self, pod: Pod, state: ClusterState) -> None:
        self._requests, self._state = pod.requests, state
        # A node that does not offer such a resource itself may still provide it through a device class.
        self._backed = backing_classes(pod, state).keys() if pod.extended else ()

    def filter(self, mask: Mask) -> None:
        fits_everywhere = self._state.resources.fits_everywhere
        for resource, amount in ((PODS, 1), *self._requests):
            if not fits_everywhere(resource, amount):
                mask &= self._passes(resource, amount)

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for resource, amount in ((PODS, 1), *self._requests):
            yield _too_little(resource), self._passes(resource, amount)

    def explain(self, node: NodeState) -> list[Reason]:
        allocatable = node.existing.allocatable
        requests = without(self._requests, frozenset(name for name in self._backed if not allocatable.get(name)))
        return [_reason(short, node) for short in shortfalls(requests, allocatable, node.requested)]

    def distance(self) -> Scores:
        worst = np.zeros(self._state.nodes.size, np.float32)
        for resource, amount in self._requests:
            if resource not in self._backed:
                np.maximum(worst, 1 - self._state.resources.free(resource) / float(amount), out=worst)
        return worst

    def _passes(self, resource: str, amount: int) -> Mask:
        fits: Mask = self._state.resources.free(resource) >= amount
        return fits | ~self._state.resources.offers(resource) if resource in self._backed else fits


def _too_little(resource: str) -> Cause:
    phrase = "are at their pod limit" if resource == PODS else f"have too little {resource}"
    return Cause(Code.INSUFFICIENT_RESOURCE, resource, phrase)


def _reason(short: Insufficient, node: NodeState) -> Reason:
    resource = short.resource
    total = node.existing.allocatable.get(resource, 0)
    wanted, free, whole = (format_amount(resource, amount) for amount in (short.wanted, short.free, total))
    if resource == PODS:
        detail = f"it is at its limit of {total} pods"
    else:
        detail = f"{resource}: wants {wanted}, " + (f"{free} of {whole} is free" if total else "and it has none")
    takers = ((-dict(pod.requests).get(resource, resource == PODS), pod.pod.meta.key) for pod in node.pods.values())
    holders = tuple(key for amount, key in heapq.nsmallest(MOST_HOLDERS, takers) if amount)
    return Reason(_too_little(resource), detail, short.wanted, short.free, holders)
