"""Puts a new node into a fork, with its slices and the pods that come with it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec.structs import replace

from moorage_server.model.base import KubeObject, Labels, object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.node_selection import chooses
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.requirements import Requirements
from moorage_server.model.taints import untolerated
from moorage_server.planning.scale_up.templates import HOSTNAME, Blueprint, reread
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.extended_resources import request_mappings
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.plugins.dra.node_copy import copy_node
from moorage_server.plugins.dra.pod_claims import generated_name
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.records import Hold


@dataclass(slots=True, eq=False)
class Design:
    """A template with one choice of its open labels."""

    blueprint: Blueprint
    choice: Requirements
    labels: Labels
    daemons: list[Pod] | None = field(default=None, init=False)
    """The DaemonSets' pods that run there besides the copied ones. It is known once a first node has been built."""


def build(design: Design, name: str, context: Context) -> list[KubeObject]:
    """Gives what it put into the state, the Node first."""
    blueprint, state = design.blueprint, context.state
    meta = blueprint.node.meta
    model = replace(
        blueprint.node, meta=replace(meta, labels={**design.labels, HOSTNAME: meta.labels.get(HOSTNAME, "")})
    )
    originals = [pod for pod in blueprint.pods if chooses(pod.choice, model)]
    objects = copy_node(model, blueprint.slices, originals, blueprint.claims, name)
    if blueprint.csi is not None:
        objects.append(reread({**blueprint.csi.document(), "metadata": {"name": name}}))
    pods = [each for each in objects if isinstance(each, Pod)]
    objects = put_all((each for each in objects if not isinstance(each, Pod)), state)
    for pod in pods:
        waiting = any(claim.allocation is None for claim in observed_claims(state, pod))
        objects += _start(pod, context) if waiting else put_all([pod], state)
    if design.daemons is None:
        design.daemons, started = start_daemons(name, context)
        objects += started
    else:
        for daemon in design.daemons:
            pod = _bound(daemon, name)
            objects += _start(pod, context) if pod.claims or pod.extended else put_all([pod], state)
    return list({keys.key_of(each): each for each in objects}.values())


def start_daemons(name: str, context: Context) -> tuple[list[Pod], list[KubeObject]]:
    """Starts the DaemonSets that a node lacks and can run. Gives their pod templates, and what it put."""
    node = context.state.nodes.by_name[name]
    metas = [resident.pod.meta for resident in node.pods.values()]
    present = {object_key(m.namespace, owner.name) for m in metas for owner in m.owners if owner.kind == DaemonSet.kind}
    running, objects = [], list[KubeObject]()
    for key, daemons in sorted(context.state.objects(DaemonSet).items()):
        wanted = key not in present and not daemons.meta.deleting and _suits(daemons.pod, node.existing)
        if wanted and (started := _start(_bound(daemons.pod, name), context)):
            running.append(daemons.pod)
            objects += started
    return running, objects


def put_all(objects: Iterable[KubeObject], state: ClusterState) -> list[KubeObject]:
    listed = list(objects)
    for each in listed:
        state.put(keys.key_of(each), each)
    return listed


def best_booking(fitting: CycleState, among: Mask | None = None) -> Assignment | None:
    """What Reserve would take. Scoring is most of its work, and is skipped where there is no choice."""
    mask = fitting.feasible(among)
    for rule in fitting.searching:
        rule.filter(mask)
    if (candidates := np.count_nonzero(mask)) != 1:
        return next(fitting.assignments(among), None) if candidates else None
    booking = Assignment(fitting.context.state.nodes.at(int(mask.argmax())))
    return booking if all(rule.allocate(booking) is None for rule in fitting.searching) else None


def _suits(pod: Pod, node: Node) -> bool:
    named = pod.node in ("", node.meta.name)
    return named and chooses(pod.choice, node) and not untolerated(node.taints, pod.choice.tolerations)


def _bound(daemon: Pod, node: str) -> Pod:
    document = daemon.document()
    document["metadata"]["name"] = generated_name(daemon.meta.name, "", node)
    document["spec"]["nodeName"] = node
    pod = reread(document)
    assert isinstance(pod, Pod)
    return pod


def _start(pod: Pod, context: Context) -> list[KubeObject]:
    """Binds a pod to the node that it names, and allocates its claims. Nothing, if it does not fit there."""
    context.budget.next_search()
    try:
        # Its own spreading rules would be judged among nodes that are only being tried out.
        fitting = CycleState(replace(pod, topology=None), context)
        booking = best_booking(fitting)
    except (Unschedulable, CannotEvaluate):
        # Most likely the cluster's copy lacks an object that the real one has, so the pod still counts.
        return put_all([pod], context.state)
    return [] if booking is None else put_all(_as_observed(fitting.hold(booking), context.state), context.state)


def _as_observed(hold: Hold, state: ClusterState) -> Sequence[KubeObject]:
    pod, claims = hold.pod, list[KubeObject]()
    document = pod.document()
    for held in hold.claims:
        claim = held.copy or state.objects(ResourceClaim)[held.key]
        if held.keeps:
            reserved = [consumers.reservation(pod.meta.name, pod.meta.uid)]
            status = {"allocation": msgspec.json.decode(held.allocation.text), "reservedFor": reserved}
            claims.append(reread({**claim.document(), "status": status}))
        if held.entry == EXTENDED_ENTRY:
            document.setdefault("status", {})["extendedResourceClaimStatus"] = {
                "resourceClaimName": claim.meta.name,
                "requestMappings": request_mappings(pod, hold.by_claim),
            }
        elif held.generated:
            made = {"name": held.entry, "resourceClaimName": claim.meta.name}
            document.setdefault("status", {}).setdefault("resourceClaimStatuses", []).append(made)
    return [*claims, reread(document)]
