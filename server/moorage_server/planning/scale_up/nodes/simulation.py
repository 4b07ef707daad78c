"""Puts objects into the in-memory cluster state as the API server would have them, for scale-up's simulated nodes.

Callers do this in a fork (a set of tentative changes to the state), which they undo afterwards. A hold is Moorage's
record that a node and devices are reserved for a pod.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from moorage_server.manifests import read_object
from moorage_server.model.base import Json, KubeObject
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.extended_resources import request_mappings
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.records import Hold


def parse_manifest(document: Json) -> KubeObject:
    """Turn an edited manifest back into an object. Its kind must be one that Moorage stores."""
    obj = read_object(document)
    assert isinstance(obj, KubeObject)
    return obj


def put_all(objects: Iterable[KubeObject], state: ClusterState) -> list[KubeObject]:
    """Put objects into the state, and return them as a list."""
    listed = list(objects)
    for obj in listed:
        state.put(keys.key_of(obj), obj)
    return listed


def with_node(pod: Pod, node_name: str, new_name: str = "") -> Pod:
    """The pod with its spec.nodeName set."""
    document = pod.document()
    document["metadata"]["name"] = new_name or pod.meta.name
    document["spec"]["nodeName"] = node_name
    bound = parse_manifest(document)
    assert isinstance(bound, Pod)
    return bound


def best_assignment(cycle: CycleState, among: Mask | None = None) -> Assignment | None:
    """The node and devices that Reserve would choose. Scoring is most of that work, so a lone candidate skips it."""
    mask = cycle.feasible(among)
    for plugin in cycle.searching:
        plugin.filter(mask)
    candidates = np.count_nonzero(mask)
    if candidates == 0:
        return None
    if candidates > 1:
        return next(cycle.assignments(among), None)
    assignment = Assignment(cycle.context.state.nodes.at(int(mask.argmax())))
    return assignment if all(plugin.allocate(assignment) is None for plugin in cycle.searching) else None


def start_pod(pod: Pod, context: Context) -> list[KubeObject]:
    """Bind a pod to the node that it names, and allocate its claims. Returns no objects if it does not fit there."""
    context.budget.next_search()
    try:
        # Its pod affinity and spread are ignored, because the state has other nodes that are only being tried out.
        cycle = CycleState(replace(pod, topology=None), context)
        assignment = best_assignment(cycle)
    except (Unschedulable, CannotEvaluate):
        # Most likely Moorage was not given an object that the real cluster has, so the pod still takes its room.
        return put_all([pod], context.state)
    if assignment is None:
        return []
    return put_all(_bound_objects(cycle.hold(assignment), context.state), context.state)


def _bound_objects(hold: Hold, state: ClusterState) -> Sequence[KubeObject]:
    """The claims and the Pod as the API server would have them once the placement in `hold` was carried out."""
    pod, document = hold.pod, hold.pod.document()
    claims: list[KubeObject] = []
    for held in hold.claims:
        claim = held.copy or state.objects(ResourceClaim)[held.key]
        if held.reserves_devices:
            reserved = [consumers.reserved_for_entry(pod.meta.name, pod.meta.uid)]
            status = {"allocation": msgspec.json.decode(held.allocation.text), "reservedFor": reserved}
            claims.append(parse_manifest({**claim.document(), "status": status}))
        if held.entry == EXTENDED_ENTRY:
            document.setdefault("status", {})["extendedResourceClaimStatus"] = {
                "resourceClaimName": claim.meta.name,
                "requestMappings": request_mappings(pod, hold.by_claim),
            }
        elif held.generated:
            entry = {"name": held.entry, "resourceClaimName": claim.meta.name}
            document.setdefault("status", {}).setdefault("resourceClaimStatuses", []).append(entry)
    if hold.extra_resources:
        document.setdefault("status", {})["extraNodeAllocatableResources"] = msgspec.json.decode(hold.extra_resources)
    return [*claims, parse_manifest(document)]
