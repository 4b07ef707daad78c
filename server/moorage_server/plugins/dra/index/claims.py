"""Which allocation each claim has: the observed one, else the held one, never both."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from moorage_server.manifests import POD_CLAIM_ANNOTATION
from moorage_server.model.base import Meta, OwnerRef, object_key, same_uid
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.plugins.dra.conflict_keys import claim_conflict_key, pool_keys
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state import keys
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.index import Index
from moorage_server.state.node_table import PodInfo
from moorage_server.state.records import HeldClaim, Hold

EXTENDED_ENTRY = ""
"""Stands for the pod's name for the claim that provides its extended resources, which has none."""
EXTENDED_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"
_NO_HOLDERS: Mapping[str, HeldClaim] = {}


def made_for(claim: ResourceClaim) -> tuple[OwnerRef, str] | None:
    """For a claim that Kubernetes generated: its owner, and the owner's name for it."""
    annotations = claim.meta.annotations
    entry = EXTENDED_ENTRY if annotations.get(EXTENDED_ANNOTATION) == "true" else annotations.get(POD_CLAIM_ANNOTATION)
    # Kubernetes marks the owner as the controller. A manifest written by hand may not.
    owners = (owner for owner in claim.meta.owners if owner.controller or owner.kind == Pod.kind)
    owner = max(owners, key=lambda owner: owner.controller, default=None)
    return None if entry is None or owner is None else (owner, entry)


class ClaimIndex(Index):
    record_types = (Hold, ResourceClaim)
    tracks_pods = True

    def __init__(self, devices: DeviceIndex) -> None:
        self._devices = devices
        self.observed: dict[str, ResourceClaim] = {}
        self.held: dict[str, dict[str, HeldClaim]] = {}
        """By claim key, then by hold id."""
        self.allocations: dict[str, Allocation] = {}
        self.named_by: dict[str, int] = {}
        """How many entries of bound pods name each claim. Its status.reservedFor may lag behind that."""
        self._generated: dict[tuple[str, str, str], dict[str, str]] = {}

    def holders(self, key: str) -> Mapping[str, HeldClaim]:
        return self.held.get(key, _NO_HOLDERS)

    def find(self, key: str) -> ResourceClaim | None:
        """The observed claim, else a hold's copy."""
        if claim := self.observed.get(key):
            return claim
        holders = self.held.get(key)
        return next((copy for _, held in sorted(holders.items()) if (copy := held.copy)), None) if holders else None

    def generated_for(self, kind: str, owner: Meta, entry: str) -> ResourceClaim | None:
        """The observed claim that Kubernetes made for this entry of a pod or group."""
        made = self._generated.get((kind, owner.key, entry))
        found = [key for key, uid in made.items() if same_uid(uid, owner.uid)] if made else None
        return self.observed[min(found)] if found else None

    def put(self, old: Any, new: Any) -> None:
        record = new or old
        if isinstance(record, ResourceClaim):
            self._put_claim(old, new)
        elif (old and old.claims) or (new and new.claims):
            self._put_hold(record.id, old, new)

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.claims and pod_info.hold is None:
            self._count_bound(pod_info.pod, 1)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.claims and pod_info.hold is None:
            self._count_bound(pod_info.pod, -1)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if isinstance(new or old, ResourceClaim):
            for claim in filter(None, (old, new)):
                if claim.allocation:
                    write_set.checked.update(pool_keys(claim.allocation))
                if made := made_for(claim):
                    owner = made[0]
                    write_set.checked.add(keys.observed_key(owner.kind, object_key(claim.meta.namespace, owner.name)))
            return
        before, after = old.claims if old else (), new.claims if new else ()
        if before != after:
            for held in before + after:
                write_set.checked.add(claim_conflict_key(held.key))
                write_set.checked.update(pool_keys(held.allocation))

    def _put_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old is not None:
            key = old.meta.key
            del self.observed[key]
            if origin := _origin(old):
                del self._generated[origin[0]][key]
                if not self._generated[origin[0]]:
                    del self._generated[origin[0]]
        if new is not None:
            key = new.meta.key
            self.observed[key] = new
            if origin := _origin(new):
                self._generated.setdefault(origin[0], {})[key] = origin[1]
        self._settle(key)

    def _put_hold(self, hold_id: str, old: Hold | None, new: Hold | None) -> None:
        before, after = old.claims if old else (), new.claims if new else ()
        for key in {claim.key for claim in before}:
            del self.held[key][hold_id]
            if not self.held[key]:
                del self.held[key]
        for claim in after:
            self.held.setdefault(claim.key, {})[hold_id] = claim
        for claim in before + after:
            self._settle(claim.key)

    def _count_bound(self, pod: Pod, step: int) -> None:
        for key in (object_key(pod.meta.namespace, entry.claim) for entry in pod.claims if entry.claim):
            if count := self.named_by.pop(key, 0) + step:
                self.named_by[key] = count

    def _settle(self, key: str) -> None:
        observed = self.observed.get(key)
        allocation = observed.allocation if observed else None
        if allocation is None:
            # Every hold that keeps a claim keeps the same allocation.
            allocation = next((held.allocation for held in self.holders(key).values() if held.keeps), None)
        charged = self.allocations.get(key)
        if allocation == charged:
            return
        if charged is not None:
            del self.allocations[key]
            self._devices.refund(key)
        if allocation is not None:
            self.allocations[key] = allocation
            self._devices.charge(key, allocation)


def _origin(claim: ResourceClaim) -> tuple[tuple[str, str, str], str] | None:
    if (made := made_for(claim)) is None:
        return None
    owner, entry = made
    return (owner.kind, object_key(claim.meta.namespace, owner.name), entry), owner.uid
