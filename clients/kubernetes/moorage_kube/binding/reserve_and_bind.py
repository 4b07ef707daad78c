"""`reserve_and_bind`, with which a scheduler of your own binds pods as safely as `moorage schedule` does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import kubernetes

from moorage import AsyncClient, InvalidArgument, MoorageError
from moorage.v1.decision_pb2 import Decision, DeviceChoice
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import PODS, claim_api, key_of
from moorage_kube.binding.cycle import BindingCycle
from moorage_kube.binding.reservation import Reservation, lease_clock, mirror_margin, ttl_for
from moorage_kube.binding.steps import BindingSettings, UnitBinding
from moorage_kube.binding.units import units_of


class BindingFailed(MoorageError):
    """Some pods were placed but not bound. What was written for them is undone, and they may be tried again."""

    def __init__(self, errors: dict[str, Exception], decisions: Sequence[Decision]) -> None:
        pod, error = next(iter(errors.items()))
        super().__init__(f"could not bind {pod}: {error}")
        self.errors = errors
        """The cause for each such pod, by "namespace/name"."""
        self.decisions = decisions
        """The decisions for all pods. Those that were placed and are not in `errors` are bound."""


async def reserve_and_bind(
    kube: Kubernetes,
    client: AsyncClient,
    pods: Iterable[Any],
    *,
    scheduler_name: str,
    nodes: Iterable[str] | None = None,
    policy: Literal["spread", "pack", "least-fragmentation"] | None = None,
    devices: Iterable[DeviceChoice] = (),
) -> Sequence[Decision]:
    """Reserves room for pending pods, allocates their claims and volumes, and binds the pods that were placed.

    `pods` are dicts or the official client's objects, as the API server gave them. The cluster must be mirrored by
    `moorage sync`. The other arguments are those of `reserve`. It returns a decision for each pod, or raises
    BindingFailed.
    """
    by_uid = {pod["metadata"]["uid"]: pod for pod in map(_as_manifest, pods)}
    if not by_uid:
        return []
    settings = BindingSettings(kube, await claim_api(kube), scheduler_name)
    margin, requested_at = await mirror_margin(client), lease_clock()
    response = await client.reserve(
        by_uid.values(),
        ttl=ttl_for(margin),
        owner=scheduler_name,
        nodes=nodes,
        policy=policy,
        devices=devices,
        allocation_as_json=True,
    )
    errors: dict[str, Exception] = {}

    def on_finished(binding: UnitBinding, error: Exception | None) -> None:
        if error:
            errors.update((key_of(pod), error) for pod, _ in binding.unbound)

    reservation = Reservation(client, response.reservation_id, margin, requested_at)
    await BindingCycle(settings, reservation, on_finished).run(units_of(response.decisions, by_uid))
    if errors:
        raise BindingFailed(errors, response.decisions)
    return response.decisions


def _as_manifest(pod: Any) -> Json:
    official: Any = kubernetes
    # This returns a copy, so removing the sensitive fields leaves the caller's pod as it was.
    manifest = PODS.manifest(official.client.ApiClient().sanitize_for_serialization(pod))
    if not manifest.get("metadata", {}).get("uid"):
        raise InvalidArgument("pods: a pod has no metadata.uid; give the pods as the API server lists them")
    return manifest
