"""Reserves the room of lower-priority pods for a pod or gang that was refused.

The reservation comes first and the evictions follow, as a step of its binding. So nothing is evicted unless the whole
gang will then fit, and no other pod can take the room before the preemptor is bound.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from moorage import AsyncClient, MoorageError
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, Decision
from moorage.v1.verdict_pb2 import VERDICT_POSSIBLE
from moorage_kube.api.client import Json
from moorage_kube.binding.reservation import Reservation, lease_clock, ttl_for
from moorage_kube.binding.writer import AttemptAborted
from moorage_kube.scheduler.bindings import Bindings


class PlacedMeanwhile(Exception):
    """Another copy of the scheduler has reserved room for the pods since they were refused."""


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
) -> str | None:
    """Starts a binding, if evicting pods makes room for these, and returns None.

    Otherwise it returns why eviction does not help, which is empty if there is nothing to add to their refusal.

    They may not use `kept_nodes`, where pods ahead of them in the queue have the first turn. `margin` is the most
    seconds by which Moorage's copy of the cluster can lag. `owner` is the scheduler's name, and `options` has further
    arguments for Moorage's Preempt and Reserve calls.
    """
    plan = await client.preempt(pods, **options)
    _require_unplaced(pods, plan.decisions)
    if plan.verdict != VERDICT_POSSIBLE or not plan.victims:
        return plan.message
    if any(node in kept_nodes for node in _nodes_of(plan.decisions)):
        # Pods ahead of these have the first turn there. These are tried again after them.
        return ""
    victims, requested_at = [victim.pod for victim in plan.victims], lease_clock()
    response = await client.reserve(pods, victims=victims, ttl=ttl_for(margin), owner=owner, **options)
    if _nodes_of(response.decisions) != _nodes_of(plan.decisions):
        # The victims may not be the right ones for these places.
        with suppress(MoorageError):
            if response.reservation_id:
                await client.release(response.reservation_id)
        _require_unplaced(pods, response.decisions)
        raise AttemptAborted("the cluster changed while victims were being chosen")
    units = await bindings.units_of(response.decisions)
    for unit in units:
        unit.victims = victims
    bindings.start(Reservation(client, response.reservation_id, margin, requested_at), units)
    return None


def _require_unplaced(pods: Sequence[Json], decisions: Sequence[Decision]) -> None:
    placed = {each.pod.uid for each in decisions if each.outcome == OUTCOME_ALREADY_PLACED}
    if all(pod["metadata"]["uid"] in placed for pod in pods):
        raise PlacedMeanwhile


def _nodes_of(decisions: Sequence[Decision]) -> list[str]:
    return sorted(each.node for each in decisions if each.outcome == OUTCOME_PLACED)
