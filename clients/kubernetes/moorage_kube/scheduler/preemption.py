"""Reserves the room of lower-priority pods for a pod or gang that was refused.

The reservation comes first and the evictions follow, as a step of its binding. So nothing is evicted unless the whole
gang will then fit, and no other pod can take the room before the preemptor is bound.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from moorage import AsyncClient, MoorageError
from moorage.v1.decision_pb2 import OUTCOME_PLACED, Decision
from moorage.v1.verdict_pb2 import VERDICT_POSSIBLE
from moorage_kube.api.client import Json
from moorage_kube.binding.reservation import Reservation, lease_clock, ttl_for
from moorage_kube.binding.writer import AttemptAborted
from moorage_kube.scheduler.bindings import Bindings


def may_preempt(pod: Json, decision: Decision) -> bool:
    return pod["spec"].get("preemptionPolicy") != "Never" and not decision.preemption_cannot_help


async def preempt(
    client: AsyncClient,
    bindings: Bindings,
    pods: Sequence[Json],
    kept_nodes: Collection[str],
    margin: float,
    owner: str,
    options: Json,
) -> None:
    """Starts a binding, if evicting pods makes room for these.

    They may not use `kept_nodes`, where pods ahead of them in the queue have the first turn. `margin` is the most
    seconds by which Moorage's copy of the cluster can lag. `owner` is the scheduler's name, and `options` has further
    arguments for Moorage's Preempt and Reserve calls.
    """
    plan = await client.preempt(pods, **options)
    if plan.verdict != VERDICT_POSSIBLE or not plan.victims:
        return
    if any(node in kept_nodes for node in _nodes_of(plan.decisions)):
        # Pods ahead of these have the first turn there. These are tried again after them.
        return
    victims, requested_at = [victim.pod for victim in plan.victims], lease_clock()
    response = await client.reserve(pods, victims=victims, ttl=ttl_for(margin), owner=owner, **options)
    if _nodes_of(response.decisions) != _nodes_of(plan.decisions):
        # The victims may not be the right ones for these places.
        with suppress(MoorageError):
            if response.reservation_id:
                await client.release(response.reservation_id)
        raise AttemptAborted("the cluster changed while victims were being chosen")
    units = await bindings.units_of(response.decisions)
    for unit in units:
        unit.victims = victims
    bindings.start(Reservation(client, response.reservation_id, margin, requested_at), units)


def _nodes_of(decisions: Sequence[Decision]) -> list[str]:
    return sorted(each.node for each in decisions if each.outcome == OUTCOME_PLACED)
