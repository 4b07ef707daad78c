"""The plugin that checks that a node has room for what a pod's devices take of it: their nodeAllocatableResources.

It runs after DynamicResources has chosen the devices. As in kube-scheduler, a node without that room is ruled out, and
no other devices are tried on it. A hold is Moorage's record of a pod that it has reserved on a node.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from moorage_server.model.nodes import Node
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.quantity import format_comparable
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Reason, Unschedulable
from moorage_server.model.resources import shortfalls
from moorage_server.plugins.base import Assignment, Context, Plugin
from moorage_server.plugins.dra.device_requests import DeviceUse, device_requests
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.dra.pod_claims import has_other_consumers, resolve_claims
from moorage_server.plugins.nominated_pods.plugin import NominatedPods
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import HeldClaim, Hold

_FEATURE = "DRAExtraNodeAllocatableResources"
_FORMER_FEATURE = "DRANodeAllocatableResources"
"""What a 1.37 kubelet declares. It does not read the pod status that Kubernetes 1.38 writes."""


class NodeAllocatableDevices(Plugin):
    searches = True  # The room that the pod needs depends on the devices that it gets.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodeAllocatableDevices | None:
        if not (pod.claims or pod.extended):
            return None
        devices = context.state.index(DeviceIndex)
        if not devices.takes_node_resources:
            return None
        for claim in resolve_claims(pod, context):
            results = claim.allocation.results if claim.allocation else ()
            allocated = filter(None, (devices.device(result) for result in results if not result.admin))
            mapped = any(taken.mapped for device in allocated for _, taken in device.node_resources)
            if mapped and has_other_consumers(pod, claim, context):
                phrase = (
                    f"ResourceClaim {claim.key} is in use, and pods cannot share a nodeAllocatableResources mapping"
                )
                raise Unschedulable(Cause(CauseCode.CLAIM_UNAVAILABLE, claim.key, phrase))
        plugin = cls(pod, context)
        return plugin if plugin._in_kubernetes_order else None

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """A hold keeps only the room that its devices took when it was made, and their slices may have changed."""
        if not (hold.claims and state.index(DeviceIndex).takes_node_resources):
            return None
        try:
            if not (uses := _uses(state, hold.claims)):
                return None
            requests = device_requests(hold.pod, uses, hold.by_claim)
        except CannotEvaluate as error:
            return str(error)
        if field := requests.uncovered:
            return f"{field} does not cover the containers and the devices' nodeAllocatableResources"
        held = dict(hold.device_requests)
        for resource, amount in requests.added:
            if amount > held.get(resource, 0):
                taken, kept = format_comparable(resource, amount, held.get(resource, 0))
                return f"{resource}: its devices' nodeAllocatableResources take {taken}, and {kept} was reserved"
        return None

    def __init__(self, pod: Pod, context: Context) -> None:
        self._pod, self._context = pod, context

    def allocate(self, assignment: Assignment) -> Cause | None:
        failures: list[Reason] = []
        if assignment.claims:
            failures = self._take_room(assignment)
            if not failures:
                return None
        # Either a packing policy chose devices that take too much, which must not change whether the pod fits, or the
        # caller has left the devices out, as the gang search does.
        trial = self._trial(assignment.node)
        if trial is None:
            return failures[0].cause if failures else None
        if failures := self._take_room(trial):
            return failures[0].cause
        assignment.device_requests, assignment.extra_resources = trial.device_requests, trial.extra_resources
        if assignment.claims:
            assignment.claims = trial.claims
        return None

    def explain(self, node: NodeState) -> list[Reason]:
        trial = self._trial(node)
        return [] if trial is None else self._take_room(trial)

    @cached_property
    def _in_kubernetes_order(self) -> DynamicResources | None:
        return DynamicResources.prepare(self._pod, dataclasses.replace(self._context, policy=Policy.SPREAD))

    @cached_property
    def _nominated(self) -> NominatedPods | None:
        return NominatedPods.prepare(self._pod, self._context)

    def _trial(self, node: NodeState) -> Assignment | None:
        """The devices that Kubernetes would choose. None if there are none, which DynamicResources reports."""
        assert self._in_kubernetes_order is not None
        trial = Assignment(node)
        return trial if self._in_kubernetes_order.allocate(trial) is None else None

    def _take_room(self, assignment: Assignment) -> list[Reason]:
        """Record in the assignment what its devices take, or give the reasons why its node cannot have its devices."""
        if not (uses := _uses(self._context.state, assignment.claims)):
            return []
        node = assignment.node
        if not _declares_feature(node.existing):
            cause = Cause(CauseCode.NODE_FEATURES, _FEATURE, f"do not declare the feature {_FEATURE}")
            return [Reason(cause, f"the devices have nodeAllocatableResources, which needs the feature {_FEATURE}")]
        requests = device_requests(self._pod, uses, assignment.by_claim)
        if field := requests.uncovered:
            cause = Cause(CauseCode.DEVICES, field, f"have devices that take more than the pod's {field} allows")
            return [Reason(cause, f"{field} does not cover the containers and the devices' nodeAllocatableResources")]
        own, added = Counter(dict(self._pod.requests)), dict(requests.added)
        wanted = tuple((resource, own[resource] + amount) for resource, amount in requests.added)
        nominated = self._nominated
        kept = Counter({resource: nominated.kept_on(node.row, resource) for resource in added} if nominated else {})
        reasons = []
        for each in shortfalls(wanted, node.existing.allocatable, Counter(node.requested) + kept):
            if (resource := each.resource) in added:
                phrase = f"have too little {resource} for the pod and its devices"
                total, part, free = format_comparable(resource, each.wanted, added[resource], each.free)
                detail = f"{resource}: wants {total}, of which {part} is for its devices, and {free} is free"
                if kept[resource]:
                    detail += " beside its nominated pods"
                cause = Cause(CauseCode.INSUFFICIENT_RESOURCE, resource, phrase)
                reasons.append(Reason(cause, detail, each.wanted, each.free))
        if not reasons:
            assignment.device_requests, assignment.extra_resources = requests.added, requests.status
        return reasons


def _uses(state: ClusterState, claims: Sequence[HeldClaim]) -> list[DeviceUse]:
    """The devices that take node resources. Raises CannotEvaluate if there are any before Kubernetes 1.38."""
    devices, uses = state.index(DeviceIndex), []
    # Two entries of a pod can name the same claim.
    for key, claim in {claim.key: claim for claim in claims}.items():
        entries = frozenset(each.entry for each in claims if each.key == key)
        for result in claim.allocation.results:
            device = devices.device(result)
            # Admin access takes nothing from the node.
            if device is not None and device.node_resources and not result.admin:
                uses.append(DeviceUse(entries, result, device))
    if uses and (minor := state.features.minor) < 38:
        result = uses[0].result
        raise CannotEvaluate(
            f"device {result.driver}/{result.pool}/{result.device} sets nodeAllocatableResources, "
            f"which Moorage can evaluate only as Kubernetes 1.38 does, and the cluster is of 1.{minor}"
        )
    return uses


def _declares_feature(node: Node) -> bool:
    """A node that does not say which kubelet it has, such as one written by hand, may use either name."""
    return _FEATURE in node.declared_features or (not node.kubelet_minor and _FORMER_FEATURE in node.declared_features)
