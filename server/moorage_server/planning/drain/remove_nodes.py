"""Takes nodes out of the in-memory cluster state, and makes the pending pods that would replace theirs.

It does what Kubernetes would do after a drain: the pods and the claims made from their templates are deleted, and
controllers create new pods. `plan.py` then has `gang_moves.py` place those. Meanwhile the drained nodes still exist in
Kubernetes, which matters to topology spread: see `still_cordoned`.

A blocker is a reason why a node cannot be drained. A hold is Moorage's record that a node and devices are reserved for
a pod. A unit is a gang, or a part of one, whose pods are evicted together, so its pods on other nodes move too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress

from msgspec.structs import replace

from moorage_server.model import taints
from moorage_server.model.base import object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.model.resources import PODS
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode
from moorage_server.planning.drain.node_pods import needs_new_node, pods_by_node
from moorage_server.planning.replacement_pods import pending_manifest, pod_from
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.plugins.volumes.columns import accessible_rows
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import is_owned_by, volume_topology
from moorage_server.preemption.running_gangs import RunningGangs
from moorage_server.scheduler.eviction import evict, evict_all
from moorage_server.scheduler.pod_gpus import GpuCounter
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo


@dataclass(slots=True)
class RemovedNodes:
    nodes: list[Node]
    pods: list[Pod] = field(default_factory=list)
    """The replacement pods."""
    origins: dict[str, PodInfo] = field(default_factory=dict)
    """The pod that each replaces, by pod key."""
    gpus: dict[str, float] = field(default_factory=dict)
    """The GPUs that each pod used, by pod key."""
    moved_for: dict[str, str] = field(default_factory=dict)
    """The removed node that makes each pod move, by pod key. For a unit's pod it need not be the pod's own node."""
    blockers: list[tuple[str, Blocker]] = field(default_factory=list)
    """Why some pods get no replacement, each with the name of the node that it blocks."""


def remove_nodes(nodes: Sequence[NodeState], waived: Collection[BlockerCode], context: Context) -> RemovedNodes:
    """Delete the nodes and their pods from the state, and make replacement pods. `waived` blockers are ignored."""
    state, leaving = context.state, {node.name: node.existing for node in nodes}
    by_node, removed = pods_by_node(nodes, state), RemovedNodes(list(leaving.values()))
    pod_infos = [pod_info for on_node in by_node.values() for pod_info in on_node]
    removed.moved_for = {pod_info.pod.meta.key: pod_info.node for pod_info in pod_infos}
    gangs = RunningGangs(pod_infos, context)
    for name, on_node in by_node.items():
        for pod_info in gangs.evicted_with(on_node):
            if pod_info.pod.meta.key not in removed.moved_for:
                removed.moved_for[pod_info.pod.meta.key] = name
                pod_infos.append(pod_info)
    replaced = [needs_new_node(pod_info, state) for pod_info in pod_infos]
    claims = [observed_claims(state, pod_info.pod) for pod_info in pod_infos]
    counter = GpuCounter(state)
    removed.gpus = {each.pod.meta.key: counter.of(each) for each in compress(pod_infos, replaced)}
    evict_all(state, [(pod_info.pod.meta.key, pod_info.pod.meta.uid) for pod_info in pod_infos])
    for pod_info in pod_infos:
        # A nominated pod is not placed, so `evict_all` has passed over it.
        if pod_info.hold is None and not pod_info.pod.node:
            evict(state, pod_info.pod.meta.key, pod_info.pod.meta.uid)
    for node in leaving.values():
        state.put(keys.key_of(node), None)
    for pod_info, used in zip(pod_infos, claims, strict=True):
        delete_owned(state, pod_info.pod, used)
    for pod_info, used, is_replaced in zip(pod_infos, claims, replaced, strict=True):
        # A pod may have a hold while an older pod of the same name is still bound. Only one of them is replaced.
        if is_replaced and pod_info.pod.meta.key not in removed.origins:
            removed.origins[pod_info.pod.meta.key] = pod_info
            _add_replacement(state, pod_info, used, waived, removed)
    return removed


@contextmanager
def still_cordoned(removed: RemovedNodes, state: ClusterState) -> Iterator[None]:
    """Put the removed nodes back for a while, empty and cordoned, as they are while the replacements are scheduled.

    Such a node is still a topology spread domain, unless nodeTaintsPolicy is Honor and the pod does not tolerate the
    cordon's taint. No other rule can notice it, so it is left out if no replacement has a required spread constraint.
    """
    spreads = any(each.required for pod in removed.pods if pod.topology for each in pod.topology.spread)
    nodes = removed.nodes if spreads else []
    for node in nodes:
        cordoned = replace(node, unschedulable=True, taints=taints.merge(node.taints, [taints.UNSCHEDULABLE]))
        # Allowing no pods also keeps off those that tolerate the cordon.
        state.put(keys.key_of(node), replace(cordoned, allocatable={**node.allocatable, PODS: 0}))
    try:
        yield
    finally:
        for node in nodes:
            state.put(keys.key_of(node), None)


def delete_owned(state: ClusterState, pod: Pod, claims: Sequence[ResourceClaim]) -> None:
    """Delete the claims that were made from the pod's templates. Its replacement gets new ones."""
    named = {entry.claim for entry in pod.claims}
    for claim in claims:
        if claim.meta.name not in named and (consumers.owned_by(claim, pod) or not claim.meta.owners):
            state.put(keys.key_of(claim), None)
    for volume in pod.volumes:
        if not volume.template:
            continue
        generated = state.index(VolumeIndex).claims.get(object_key(pod.meta.namespace, volume.claim))
        if generated is not None and is_owned_by(generated, pod):
            state.put(keys.key_of(generated), None)


def _add_replacement(
    state: ClusterState,
    pod_info: PodInfo,
    used: Sequence[ResourceClaim],
    waived: Collection[BlockerCode],
    into: RemovedNodes,
) -> None:
    """Add the pod's replacement to `into`, or else the blockers that prevent one. `used` are the pod's claims."""
    pod, blockers, lost = pod_info.pod, [], []
    for name, volume in _unreachable_volumes(state, pod):
        lost.append(name)
        blockers.append(
            Blocker(BlockerCode.LOCAL_VOLUME, pod, volume, f"no node that remains can reach its volume {volume}")
        )
    for claim in _unreachable_claims(state, used):
        if BlockerCode.SHARED_CLAIM in waived:
            state.put(keys.key_of(claim), consumers.deallocate(claim))
        users = ", ".join(each.name for each in claim.reserved_for[:3]) or "a pod on another node"
        message = f"claim {claim.meta.key} is tied to the node, and is also used by {users}"
        blockers.append(Blocker(BlockerCode.SHARED_CLAIM, pod, claim.meta.key, message))
    if not (blockers := [each for each in blockers if each.code not in waived]):
        try:
            manifest = pending_manifest(pod, placed=pod_info.hold is None, without_volumes=lost)
            into.pods.append(pod_from(manifest, pod.meta.name))
        except CannotEvaluate as error:
            blockers.append(Blocker(BlockerCode.NO_PLACE, pod, "", str(error)))
    into.blockers += [(into.moved_for[pod.meta.key], each) for each in blockers]


def _unreachable_volumes(state: ClusterState, pod: Pod) -> Iterator[tuple[str, str]]:
    """The volumes that no remaining node can reach: the pod's name for each, and the PersistentVolume's."""
    volume_index = state.index(VolumeIndex)
    for each in pod.volumes:
        claim = volume_index.claim(object_key(pod.meta.namespace, each.claim)) if each.claim else None
        volume = volume_index.volumes.get(claim.spec.volume) if claim is not None else None
        if volume is not None and volume.affinity is not None:
            reaching = accessible_rows(volume_topology(volume.affinity), state.nodes, state.masks) & state.nodes.alive
            if not reaching.any():
                yield each.name, volume.meta.name


def _unreachable_claims(state: ClusterState, used: Sequence[ResourceClaim]) -> Iterator[ResourceClaim]:
    """The claims that are still allocated, because another pod uses them, to devices that no remaining node reaches."""
    for claim in filter(None, (state.index(ClaimIndex).observed.get(each.meta.key) for each in used)):
        selector = claim.allocation.node_selector if claim.allocation else None
        if selector is not None and not (state.masks.selector(selector) & state.nodes.alive).any():
            yield claim
