"""Reads what a review needs to know about a pod: its hold from Moorage, and the pod and its claims from Kubernetes.

A hold is the room that a reservation keeps for one pod. An entry is a pod's own name for a claim, in
spec.resourceClaims. The objects come from the API server, because the mirror may not have seen them yet.
"""

from __future__ import annotations

import asyncio
import json
import math
from dataclasses import dataclass

from moorage import AsyncClient
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import ClaimAllocation
from moorage.v1.hold_pb2 import HOLD_PHASE_BOUND, Hold
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import PODS, APIResource
from moorage_kube.binding.claims import EXTENDED_ENTRY, claim_names
from moorage_kube.webhook.allowed_writes import AllowedWrites


@dataclass(frozen=True)
class OwnedHold:
    """A pod's hold, with its reservation's owner."""

    hold: Hold
    owner: str
    expires_at: float
    """In seconds since the epoch, on the clock of Moorage's store. Infinite if it has no lease."""

    @property
    def is_foreign(self) -> bool:
        """Whether a caller other than the webhook made it."""
        return AllowedWrites.from_owner(self.owner) is None

    def claim(self, entry: str) -> ClaimAllocation | None:
        return next((each for each in self.hold.claims if each.pod_claim_name == entry), None)


@dataclass(frozen=True)
class PendingPod:
    """A pod that is not bound yet, as Kubernetes and Moorage have it."""

    manifest: Json
    claims: dict[str, Json]
    """The ResourceClaims that exist, by entry."""
    held: OwnedHold | None
    outstanding: AllowedWrites
    """The earlier writes that may still take effect, or that the mirror may not have reported."""

    @property
    def kept_allocations(self) -> dict[str, Json]:
        """By entry, the allocations that a new reservation must have too."""
        held = self.held.hold.claims if self.held else ()
        kept = {
            each.pod_claim_name: json.loads(each.allocation_json)
            for each in held
            if each.pod_claim_name in self.outstanding.claims
        }
        return kept | {entry: allocation_of(claim) for entry, claim in self.claims.items() if allocation_of(claim)}


@dataclass(frozen=True)
class Lookups:
    kube: Kubernetes
    claim_api: APIResource
    client: AsyncClient

    async def hold(self, pod: ObjectRef) -> OwnedHold | None:
        """None if the pod has no hold, or the mirror has reported it as bound."""
        async for reservation in self.client.list_reservations(pod=pod, only_hold_of_pod=True):
            for hold in reservation.holds:
                # An older server also lists the holds of other pods.
                is_of_pod = (hold.pod.namespace, hold.pod.name) == (pod.namespace, pod.name)
                # A placeholder keeps room for a gang's future member, and Reserve hands that over.
                if is_of_pod and hold.phase != HOLD_PHASE_BOUND and not hold.placeholder:
                    return OwnedHold(hold, reservation.owner, reservation.expire_time.seconds or math.inf)
        return None

    async def has_planned_place(self, node: str) -> bool:
        """Whether a held plan keeps a place on this node."""
        holds = [hold async for each in self.client.list_reservations(node=node) for hold in each.holds] if node else []
        return any(hold.planned and hold.placeholder and hold.node == node for hold in holds)

    async def pod(self, ref: ObjectRef) -> Json | None:
        """None if it does not exist, or has another UID."""
        pod = await self.kube.find(PODS.path(ref.namespace, ref.name))
        return PODS.manifest(pod) if pod and ref.uid in ("", pod["metadata"]["uid"]) else None

    async def pending_pod(self, manifest: Json, held: OwnedHold | None) -> PendingPod:
        """`held` must have been read before the pod, so that the objects are at least as new as its records."""
        namespace, entries = manifest["metadata"]["namespace"], entries_by_claim(manifest)
        found = await asyncio.gather(*(self.kube.find(self.claim_api.path(namespace, name)) for name in entries))
        claims = {
            entry: self.claim_api.manifest(claim) for entry, claim in zip(entries.values(), found, strict=True) if claim
        }
        if not held or not (allowed := AllowedWrites.from_owner(held.owner)):
            return PendingPod(manifest, claims, held, AllowedWrites())
        binding = allowed.binding if allowed.binding >= version_of(manifest) else 0
        outstanding = {
            entry: version
            for entry, version in allowed.claims.items()
            if entry in claims and await self._is_outstanding(held.claim(entry), claims[entry], version)
        }
        return PendingPod(manifest, claims, held, AllowedWrites(binding, outstanding))

    async def mirrored_version(self, namespace: str, claim: str) -> int:
        """The resourceVersion of Moorage's copy of a claim. Zero if it has none."""
        stored = self.client.list_objects("ResourceClaim", namespace=namespace, name=claim)
        return max([version_of(json.loads(each.text)) async for each in stored], default=0)

    async def _is_outstanding(self, held: ClaimAllocation | None, claim: Json, version: int) -> bool:
        """Whether the hold must keep the devices that were allowed for this version of the claim."""
        if held is None or held.already_allocated:
            return False
        if allocation_of(claim) or version_of(claim) <= version:
            return True
        # The claim may have been allocated and freed again. If the mirror reported the allocation after the hold had
        # moved to other devices, the hold would lose those.
        return await self.mirrored_version(claim["metadata"]["namespace"], claim["metadata"]["name"]) <= version


def entries_by_claim(pod: Json) -> dict[str, str]:
    """The entry for each of the pod's claims, by name. Of two entries for one claim, Moorage reads the last."""
    return {name: entry for entry, name in claim_names(pod).items() if name and entry != EXTENDED_ENTRY}


def allocation_of(claim: Json) -> Json:
    allocation: Json = claim.get("status", {}).get("allocation", {})
    return allocation


def version_of(obj: Json) -> int:
    return int(obj["metadata"].get("resourceVersion", 0))
