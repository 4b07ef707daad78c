"""The claim index: each ResourceClaim of a cluster, and the allocation that counts for it.

A claim can get an allocation in two ways. It is observed if it is in the status of a ResourceClaim that the cluster
reported. It is held if it is part of a hold, which is Moorage's record of a pod that it has reserved on a node. The
observed allocation takes precedence, so a claim's devices are never counted twice. This index passes the allocation
that counts to the device index.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from moorage_server.manifests import POD_CLAIM_ANNOTATION
from moorage_server.model.base import Meta, OwnerRef, object_key, same_uid
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.plugins.dra.conflict_keys import claim_conflict_key, pool_keys
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.state import keys
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.holds import HoldIndex
from moorage_server.state.index import Index
from moorage_server.state.node_table import PodInfo
from moorage_server.state.outlines import HOLD_PREFIX, OutlinedPod
from moorage_server.state.records import HeldClaim, Hold

EXTENDED_ENTRY = ""
"""An entry is a name in a pod's spec.resourceClaims. The claim for extended resources has none, so it uses this."""
EXTENDED_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"
_NO_HOLDERS: Mapping[str, HeldClaim] = {}
_OwnerEntry = tuple[str, str, str]
"""The kind and key of a claim's owner, and the owner's entry for the claim."""


def generated_owner(claim: ResourceClaim) -> tuple[OwnerRef, str] | None:
    """For a claim that Kubernetes generated: the pod or PodGroup that owns it, and the owner's entry for it."""
    annotations = claim.meta.annotations
    entry = EXTENDED_ENTRY if annotations.get(EXTENDED_ANNOTATION) == "true" else annotations.get(POD_CLAIM_ANNOTATION)
    # Kubernetes marks the owner as the controller. A manifest written by hand may not.
    owners = (owner for owner in claim.meta.owners if owner.controller or owner.kind == Pod.kind)
    owner = max(owners, key=lambda owner: owner.controller, default=None)
    return None if entry is None or owner is None else (owner, entry)


class ClaimIndex(Index):
    record_types = (Hold, ResourceClaim)
    tracks_pods = True

    def __init__(self, devices: DeviceIndex, holds: HoldIndex) -> None:
        self._holds = holds
        self._devices = devices
        self.observed: dict[str, ResourceClaim] = {}
        """By key (namespace/name)."""
        self.held: dict[str, dict[str, HeldClaim]] = {}
        """By claim key, then by hold id. The `copy` of a claim may be left out here, so use `find`."""
        self.allocations: dict[str, Allocation] = {}
        """The allocation that counts for each claim."""
        self.bound_references: dict[str, int] = {}
        """How many entries of bound pods name each claim. The claim's status.reservedFor may lag behind this."""
        self._generated: dict[_OwnerEntry, dict[str, str]] = {}
        """For each owner's entry, the keys of the claims that were generated for it, with the owner's UID in each."""

    def holders(self, key: str) -> Mapping[str, HeldClaim]:
        """What each hold that uses the claim has recorded about it, by hold id."""
        return self.held.get(key, _NO_HOLDERS)

    def find(self, key: str) -> ResourceClaim | None:
        """The observed claim, or else the copy that a hold keeps of a claim that is not in the cluster yet."""
        if claim := self.observed.get(key):
            return claim
        for hold_id in sorted(self.held.get(key, ())):
            for held in self._holds.by_id[hold_id].claims:
                if held.key == key and held.copy:
                    return held.copy
        return None

    def generated_for(self, kind: str, owner: Meta, entry: str) -> ResourceClaim | None:
        """The observed claim that Kubernetes made for this entry of a pod or group."""
        generated = self._generated.get((kind, owner.key, entry))
        found = [key for key, uid in generated.items() if same_uid(uid, owner.uid)] if generated else None
        return self.observed[min(found)] if found else None

    def put(self, old: Any, new: Any) -> None:
        """Follow a change to a ResourceClaim or a hold. `old` is None if it is new, and `new` if it was deleted."""
        record = new or old
        if isinstance(record, ResourceClaim):
            self._put_claim(old, new)
        elif (old and old.claims) or (new and new.claims):
            self._put_hold(record.id, old.claims if old else (), new.claims if new else ())

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.claims and pod_info.hold is None:
            self._count_bound(pod_info.pod, 1)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.claims and pod_info.hold is None:
            self._count_bound(pod_info.pod, -1)

    def accepts_outline(self, outline: Pod) -> bool:
        """A bound pod that names a claim has no outline."""
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        for pod in pods:
            if pod.claims:
                before, after = ((), pod.claims) if step > 0 else (pod.claims, ())
                self._put_hold(pod.key.removeprefix(HOLD_PREFIX), before, after)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """Add the keys that make this change conflict with a concurrent commit on the same claim, pool or owner."""
        if isinstance(new or old, ResourceClaim):
            for claim in filter(None, (old, new)):
                if claim.allocation:
                    write_set.checked.update(pool_keys(claim.allocation))
                if generated := generated_owner(claim):
                    owner, _ = generated
                    write_set.checked.add(keys.observed_key(owner.kind, object_key(claim.meta.namespace, owner.name)))
            return
        before, after = old.claims if old else (), new.claims if new else ()
        if before != after:
            for held in before + after:
                write_set.checked.add(claim_conflict_key(held.key))
            # Devices that a hold gives back cannot make another allocation from their pool wrong.
            for held in before + after if new else ():
                write_set.checked.update(pool_keys(held.allocation))

    def _put_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old is not None:
            key = old.meta.key
            del self.observed[key]
            if origin := _origin(old):
                owner_entry, _ = origin
                del self._generated[owner_entry][key]
                if not self._generated[owner_entry]:
                    del self._generated[owner_entry]
        if new is not None:
            key = new.meta.key
            self.observed[key] = new
            if origin := _origin(new):
                owner_entry, owner_uid = origin
                self._generated.setdefault(owner_entry, {})[key] = owner_uid
        self._update_allocation(key)

    def _put_hold(self, hold_id: str, before: tuple[HeldClaim, ...], after: tuple[HeldClaim, ...]) -> None:
        for key in {claim.key for claim in before} if before else ():
            del self.held[key][hold_id]
            if not self.held[key]:
                del self.held[key]
        for claim in after:
            self.held.setdefault(claim.key, {})[hold_id] = claim
        for claim in before + after:
            self._update_allocation(claim.key)

    def _count_bound(self, pod: Pod, step: int) -> None:
        for key in (object_key(pod.meta.namespace, entry.claim) for entry in pod.claims if entry.claim):
            # A count that reaches 0 is not put back.
            if count := self.bound_references.pop(key, 0) + step:
                self.bound_references[key] = count

    def _update_allocation(self, key: str) -> None:
        """Work out which allocation counts for a claim, and tell the device index if that has changed."""
        observed = self.observed.get(key)
        allocation = observed.allocation if observed else None
        if allocation is None:
            # All holds that keep a claim's devices have the same allocation, so the first will do.
            for held in self.held.get(key, _NO_HOLDERS).values():
                if held.reserves_devices:
                    allocation = held.allocation
                    break
        current = self.allocations.get(key)
        if allocation == current:
            return
        if current is not None:
            del self.allocations[key]
            self._devices.remove_allocation(key)
        if allocation is not None:
            self.allocations[key] = allocation
            self._devices.add_allocation(key, allocation)


def _origin(claim: ResourceClaim) -> tuple[_OwnerEntry, str] | None:
    """For a generated claim, its key in `ClaimIndex._generated` and its owner's UID."""
    if (generated := generated_owner(claim)) is None:
        return None
    owner, entry = generated
    return (owner.kind, object_key(claim.meta.namespace, owner.name), entry), owner.uid
