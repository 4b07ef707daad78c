"""Places pods on nodes and devices that were chosen earlier, under all their rules, including those of their gangs.

A demand is the pods and options of a request, and a hold is the record of a placed pod's node and devices.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from moorage_server.model.claims import DeviceResult
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions, place_all
from moorage_server.state import keys
from moorage_server.state.records import Hold


class Place(NamedTuple):
    node: str
    devices: Mapping[str, tuple[DeviceResult, ...]]
    """By the pod's name for each claim. A claim that is left out gets any devices."""


def place_of(hold: Hold) -> Place:
    devices = {
        claim.entry: tuple([DeviceResult(d.request, d.driver, d.pool, d.device) for d in claim.allocation.results])
        for claim in hold.claims
        if claim.reserves_devices
    }
    return Place(hold.node, devices)


def place_at(demand: Demand, places: Mapping[str, Place], context: Context, candidates: int = 0) -> Decisions:
    """Like `place_all`, and each pod that has one of `places`, by key, goes there or nowhere.

    Devices that the request itself has chosen take precedence.
    """
    own_nodes = {pod.meta.key: pod.node for pod in demand.pods}
    pods = [_on_node(pod, places[key].node, context) if (key := pod.meta.key) in places else pod for pod in demand.pods]
    devices = {(key, entry): each for key, place in places.items() for entry, each in place.devices.items()}
    context = replace(context, chosen={**devices, **context.chosen}, steps=None)
    decided = place_all(replace(demand, pods=pods), context, candidates)
    for decision in decided.decisions:
        if decision.hold is not None and decision.key in places:
            pod = structs.replace(decision.hold.pod, node=own_nodes[decision.key])
            decision.hold = structs.replace(decision.hold, pod=pod)
            context.state.put(keys.hold_key(decision.hold), decision.hold)
    return decided


def why_not_on(node: str, refusal: Decision) -> str:
    """The refusal's own message also counts the nodes that were not in question."""
    details = [reason.detail for miss in refusal.near_misses if miss.node == node for reason in miss.reasons]
    return "; ".join(details) or refusal.message


def _on_node(pod: Pod, node: str, context: Context) -> Pod:
    """The pod as if its spec.nodeName named the node. Admission reads the manifest again, so it has to come first."""
    with suppress(Unschedulable, CannotEvaluate):
        pod = admitted(pod, context)
    return structs.replace(pod, node=pod.node or node)
