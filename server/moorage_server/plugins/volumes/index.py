"""A cluster's storage objects, the pods that use them, and what holds have reserved of them.

A hold is the place reserved for one pod. For each of the pod's unbound claims it has a VolumeBinding, which names
either an existing volume or the node to provision for. It also carries copies of claims that are not in the cluster
yet. An object is observed if it was reported as existing in Kubernetes. A user is a pod that uses a claim or a disk,
and an `Attachment` is a pair of CSI driver and volume handle. The cluster's state reports every change to VolumeIndex,
and the volume plugin and the hold checks read it.

Everything that follows from one claim is kept in one value, its `_ClaimEffect`. A change computes that value again for
the claims that it affects, subtracts the old value from the counts, and adds the new one. The index therefore does not
depend on the order in which objects arrive. In the `_count_*` methods, `delta` is 1 to add and -1 to subtract.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
    default_class,
)
from moorage_server.plugins.volumes.conflict_keys import written_by_hold, written_by_object, written_by_pod
from moorage_server.plugins.volumes.in_tree import (
    IN_TREE_PLUGINS,
    Attachment,
    Disk,
    attachment_of,
    driver_of,
    inline_attachments,
    inline_disks,
    migrated_topology,
)
from moorage_server.plugins.volumes.limits import VolumeLimits
from moorage_server.plugins.volumes.matching import (
    belongs_to_another,
    claim_keys,
    claim_ref_key,
    is_accessible,
    is_available,
    is_bound,
    is_read_write_once_pod,
    matches_prebound,
    selected_node,
    volume_topology,
)
from moorage_server.plugins.volumes.ref_counts import RefCounts
from moorage_server.plugins.volumes.supply import VolumeSupply
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.index import Index
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable, PodInfo
from moorage_server.state.records import Hold, VolumeBinding

STORAGE_KINDS = (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
Kind = TypeVar("Kind", bound=KubeObject)


class VolumeUser(Value, frozen=True):
    """A pod that is bound or held on a node.

    A held and a bound pod can have the same name, but then their UIDs differ.
    """

    pod: str
    uid: str
    node: str


class _CapacityPromise(Value, frozen=True):
    """Storage capacity that is set aside for a volume which a hold is going to have provisioned."""

    storage_class: str
    node: str
    size: int


class _ClaimEffect(Value, frozen=True):
    """What one claim contributes to the index."""

    attachment: Attachment | None = None
    """The driver and handle that count against the attach limit of each node where a pod uses the claim."""
    depends_on: frozenset[str] = frozenset()
    """The names of the volumes from which this value was computed."""
    takes: frozenset[str] = frozenset()
    """The names of the volumes that it makes unavailable to other claims."""
    promise: _CapacityPromise | None = None


_NO_EFFECT = _ClaimEffect()


class VolumeIndex(Index):
    record_types = (Hold, *STORAGE_KINDS)
    tracks_pods = True

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self.table = table
        self.limits = VolumeLimits(table, masks)
        self.supply = VolumeSupply(table, masks)
        self.claims: dict[str, PersistentVolumeClaim] = {}
        """The claims observed in the cluster, by namespace/name."""
        self.volumes: dict[str, PersistentVolume] = {}
        self.classes: dict[str, StorageClass] = {}
        self.drivers: dict[str, CSIDriver] = {}
        self._default_class = ""
        self._prebound: RefCounts[str, str] = RefCounts()
        """By claim, the volumes whose claimRef names it."""
        self._volume_attachments: RefCounts[str, tuple[str, str]] = RefCounts()
        """By volume, the node and driver of each of its VolumeAttachments."""
        self._attached_on: RefCounts[str, str] = RefCounts()
        """By node, the volumes that VolumeAttachments report there."""

        self._users: RefCounts[str, VolumeUser] = RefCounts()
        """By claim, the pods that use it."""
        self._disk_users: RefCounts[Disk, tuple[VolumeUser, bool]] = RefCounts()
        """By inline disk, each pod that uses it, and whether it needs the disk exclusively."""
        self._held_pods_on: RefCounts[str, str] = RefCounts()
        """By node, the held pods that have volumes."""
        self._claim_copies: dict[str, dict[str, PersistentVolumeClaim]] = {}
        """The holds' copies of claims, by claim and then by hold id."""
        self._bindings: RefCounts[str, VolumeBinding] = RefCounts()
        """By claim, the bindings that holds have for it."""
        self._pods_by_binding: RefCounts[VolumeBinding, str] = RefCounts()

        self._effects: dict[str, _ClaimEffect] = {}
        self._dependent_claims: RefCounts[str, str] = RefCounts()
        """By volume, the claims whose effect depends on it."""
        self._taken_by: RefCounts[str, str] = RefCounts()
        """By volume, the claims whose effect takes it."""
        self._claims_without_volume: set[str] = set()
        """The claims that have no observed volume yet, so that a change to a StorageClass may change their effect."""

    def put(self, old: Any, new: Any) -> None:
        record = new or old
        match record:
            case Hold():
                if old and (old.bindings or old.volume_claims):
                    self._remove_hold(old)
                if new and (new.bindings or new.volume_claims):
                    self._add_hold(new)
            case PersistentVolumeClaim():
                _store(self.claims, record, new)
                self._refresh_claim(record.meta.key)
            case PersistentVolume():
                self._put_volume(record, new)
            case StorageClass():
                _store(self.classes, record, new)
                default = default_class(self.classes.values())
                self._default_class = default.meta.name if default else ""
                for key in list(self._claims_without_volume):
                    self._refresh_claim(key)
            case CSIDriver():
                _store(self.drivers, record, new)
            case CSINode():
                self.limits.set_csi_node(record.meta.name, new)
            case CSIStorageCapacity():
                self.supply.put_capacity(old, new)
            case VolumeAttachment():
                for version, delta in ((old, -1), (new, 1)):
                    if isinstance(version, VolumeAttachment) and version.volume:
                        self._volume_attachments.count(version.volume, (version.node, version.driver), delta)
                        self._attached_on.count(version.node, version.volume, delta)
                        self._count_volume_attachment(version.volume, version.node, version.driver, delta)

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.volumes:
            self._count_pod(pod_info, 1)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.volumes:
            self._count_pod(pod_info, -1)

    def accepts_outline(self, outline: Pod) -> bool:
        """A pod that uses a volume has no outline."""
        return True

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """Add the keys by which concurrent commits to the store detect this change.

        The commit both reads and writes the keys in `checked`, and only writes those in `announced`.
        """
        if not isinstance(new or old, Hold):
            write_set.checked.update(written_by_object(old, new))
            return
        if old and new and (old.bindings, old.volume_claims) == (new.bindings, new.volume_claims):
            return
        for hold in (old, new):
            if hold and (hold.bindings or hold.volume_claims):
                write_set.announced.update(written_by_hold(hold))

    def pod_conflict_keys(self, pod_info: PodInfo, arriving: bool, write_set: WriteSet) -> None:
        if not pod_info.pod.volumes:
            return
        if arriving and pod_info.hold is None:
            # A bound pod also reads its keys, so that its commit sees any new hold that it displaces.
            write_set.checked.update(written_by_pod(pod_info.pod))
        else:
            # For a hold, `Volumes.conflict_keys` says which keys are read.
            write_set.announced.update(written_by_pod(pod_info.pod))

    def _add_hold(self, hold: Hold) -> None:
        for copy in hold.volume_claims:
            self._claim_copies.setdefault(copy.meta.key, {})[hold.id] = copy
        self._count_hold(hold, 1)

    def _remove_hold(self, hold: Hold) -> None:
        for copy in hold.volume_claims:
            copies = self._claim_copies[copy.meta.key]
            del copies[hold.id]
            if not copies:
                del self._claim_copies[copy.meta.key]
        self._count_hold(hold, -1)

    def claim(self, key: str) -> PersistentVolumeClaim | None:
        """The claim as observed in the cluster, or else a hold's copy of it."""
        if (claim := self.claims.get(key)) is None and (copies := self._claim_copies.get(key)):
            # Take the lowest hold id, so that the choice does not depend on the order of arrival.
            return copies[min(copies)]
        return claim

    def class_name(self, claim: PersistentVolumeClaim) -> str:
        return self._default_class if claim.spec.storage_class is None else claim.spec.storage_class

    def users(self, claim_key: str) -> Collection[str]:
        """The sorted namespace/name of each pod that uses the claim."""
        return sorted({user.pod for user in self.claim_users(claim_key)})

    def claim_users(self, claim_key: str) -> Iterator[VolumeUser]:
        """The pods that use the claim. As in kube-scheduler, a pod whose node is unknown does not count."""
        return (user for user in self._users.get(claim_key, ()) if self.table.find(user.node))

    def claims_in_use(self) -> Mapping[str, Collection[str]]:
        return {key: users for key in sorted(self._users) if (users := self.users(key))}

    def all_bound(self, pod: Pod) -> bool:
        return all(key in self.claims and is_bound(self.claims[key]) for key in claim_keys(pod))

    def attached(self, row: int) -> Mapping[str, tuple[int, int | None]]:
        """For each CSI driver on the node with this index, its number of volumes and its limit."""
        return self.limits.attached(self.table.at(row).name)

    def attachment(self, claim: PersistentVolumeClaim) -> Attachment | None:
        """What counts against an attach limit: the claim's volume, or else a future volume of its class."""
        if volume := self.volumes.get(claim.spec.volume):
            return attachment_of(volume)
        for binding in self._valid_bindings(claim):
            if binding.volume and (attachment := attachment_of(self.volumes[binding.volume])):
                return attachment
        storage_class = self.classes.get(self.class_name(claim))
        driver = driver_of(storage_class.provisioner) if storage_class else ""
        # There is no handle yet. The line break keeps this placeholder from being equal to a real one.
        return (driver, f"\n{claim.meta.key}") if driver else None

    def held_binding(self, claim: PersistentVolumeClaim) -> VolumeBinding | None:
        """The binding that holds have chosen for the claim, unless the cluster has since contradicted it."""
        return next(
            (b for b in self._valid_bindings(claim) if not self.other_claims_on(b.volume, claim.meta.key)), None
        )

    def pods_with_binding(self, binding: VolumeBinding) -> tuple[str, ...]:
        """The pods whose holds carry the binding."""
        return tuple(sorted(self._pods_by_binding.get(binding, ())))

    def other_claims_on(self, volume: str, claim_key: str) -> list[str]:
        """The other claims that are bound to the volume, or for which a hold has taken it."""
        return sorted(key for key in self._taken_by.get(volume, ()) if key != claim_key)

    def held_volumes(self) -> Iterator[tuple[PersistentVolume, tuple[str, ...]]]:
        """The volumes that are unavailable only because of holds, each with the pods of those holds."""
        for binding in self._pods_by_binding:
            volume = self.volumes.get(binding.volume)
            if volume and is_available(volume) and binding.claim in self._taken_by.get(binding.volume, ()):
                yield volume, self.pods_with_binding(binding)

    def pods_provisioning(self, storage_class: str, nodes: Collection[str]) -> tuple[str, ...]:
        """The pods whose holds are promised capacity of this class on these nodes."""
        pods: set[str] = set()
        for binding, holders in self._pods_by_binding.items():
            promise = self._effects.get(binding.claim, _NO_EFFECT).promise
            if (
                promise
                and (promise.storage_class, promise.node) == (storage_class, binding.node)
                and binding.node in nodes
            ):
                pods.update(holders)
        return tuple(sorted(pods))

    def prebound_volume(self, claim: PersistentVolumeClaim) -> PersistentVolume | None:
        """The smallest suitable volume whose claimRef names this unbound claim."""
        named = (self.volumes[name] for name in self._prebound.get(claim.meta.key, ()))
        suitable = (v for v in named if v.storage_class == self.class_name(claim) and matches_prebound(v, claim))
        return min(suitable, key=lambda volume: (volume.size, volume.meta.name), default=None)

    def can_access_bound_volume(self, volume: PersistentVolume, node: Node) -> bool:
        migrated = volume.source in IN_TREE_PLUGINS and self.limits.has_migrated(node.meta.name, volume.source)
        return is_accessible(migrated_topology(volume) if migrated else volume_topology(volume.affinity), node)

    def conflicting_disk_users(self, disk: Disk, exclusive: bool) -> Iterator[VolumeUser]:
        """The pods, on any node, with which a new user of the disk could not share a node."""
        return (user for user, other_exclusive in self._disk_users.get(disk, ()) if exclusive or other_exclusive)

    def pending_objects(self, node: str) -> tuple[set[str], set[str]]:
        """The claims and the volumes whose creation or binding could still change the node's count of attachments."""
        pods = (pod_info.pod for pod_info in self.table.by_name[node].pods.values() if pod_info.pod.volumes)
        claims = {
            key
            for pod in pods
            for key in claim_keys(pod)
            if key in self._claims_without_volume or key not in self.claims
        }
        volumes = {name for key in claims for name in self._effects.get(key, _NO_EFFECT).depends_on}
        return claims, volumes | {name for name in self._attached_on.get(node, ()) if name not in self.volumes}

    def holds_affected_by(self, old: KubeObject | None, new: KubeObject | None) -> Collection[str]:
        """The keys of the held pods to check again after a storage object, a bound pod or a node has changed."""
        nodes = {node for version in (old, new) if version for node in self._nodes_affected_by(version)}
        return sorted({pod for node in nodes for pod in self._held_pods_on.get(node, ())})

    def _nodes_affected_by(self, changed: KubeObject) -> Iterable[str]:
        if not self._held_pods_on:
            return ()
        match changed:
            case PersistentVolumeClaim():
                return self._nodes_using([changed.meta.key, *self._dependent_claims.get(changed.spec.volume, ())])
            case PersistentVolume():
                attached_nodes = (node for node, _ in self._volume_attachments.get(changed.meta.name, ()))
                return self._nodes_using(self._dependent_claims.get(changed.meta.name, ())).union(attached_nodes)
            case StorageClass():
                return self._nodes_using(self._claims_without_volume)
            case CSINode():
                return (changed.meta.name,)
            case VolumeAttachment():
                return (changed.node,)
            case Pod() if changed.volumes and changed.node:
                return self._nodes_using(self._read_write_once_pod_claims(changed)) | {changed.node}
            case Node() if node_state := self.table.by_name.get(changed.meta.name):
                keys = [
                    key
                    for pod_info in node_state.pods.values()
                    for key in self._read_write_once_pod_claims(pod_info.pod)
                ]
                return self._nodes_using(keys) | {node_state.name}
        return ()

    def _read_write_once_pod_claims(self, pod: Pod) -> list[str]:
        return [key for key in claim_keys(pod) if (claim := self.claim(key)) and is_read_write_once_pod(claim)]

    def _nodes_using(self, keys: Iterable[str]) -> set[str]:
        return {user.node for key in keys for user in self._users.get(key, ())}

    def _valid_bindings(self, claim: PersistentVolumeClaim) -> list[VolumeBinding]:
        """The holds' bindings for an unbound claim that agree with what is observed of the claim and the volume."""
        if claim.spec.volume or (bindings := self._bindings.get(claim.meta.key)) is None:
            return []
        return sorted((b for b in bindings if self._is_valid(b, claim)), key=lambda b: (b.volume, b.node))

    def _is_valid(self, binding: VolumeBinding, claim: PersistentVolumeClaim) -> bool:
        selected = selected_node(claim)
        if not binding.volume:
            return selected in (None, binding.node)
        volume = self.volumes.get(binding.volume)
        if selected is not None or volume is None:
            return False
        return not volume.meta.deleting and not belongs_to_another(volume, claim)

    def _put_volume(self, record: PersistentVolume, new: KubeObject | None) -> None:
        name = record.meta.name
        self._count_volume(name, -1)
        _store(self.volumes, record, new)
        self._count_volume(name, 1)
        for key in list(self._dependent_claims.get(name, ())):
            self._refresh_claim(key)
        self._update_availability(name)

    def _count_volume(self, name: str, delta: int) -> None:
        if (volume := self.volumes.get(name)) and volume.claim:
            self._prebound.count(claim_ref_key(volume), name, delta)
        for (node, driver), times in self._volume_attachments.get(name, {}).items():
            self._count_volume_attachment(name, node, driver, delta * times)

    def _count_volume_attachment(self, name: str, node: str, driver: str, delta: int) -> None:
        if (volume := self.volumes.get(name)) and volume.handle:
            self.limits.count_attached(node, (driver, volume.handle), delta)

    def _update_availability(self, name: str) -> None:
        volume = self.volumes.get(name)
        available = volume is not None and is_available(volume) and name not in self._taken_by
        self.supply.set_available(name, volume if available else None)

    def _count_pod(self, pod_info: PodInfo, delta: int) -> None:
        pod, name, node = pod_info.pod, pod_info.pod.meta.key, pod_info.node
        user = VolumeUser(name, pod.meta.uid, node)
        for key in claim_keys(pod):
            self._users.count(key, user, delta)
            if attachment := self._effects.get(key, _NO_EFFECT).attachment:
                self.limits.count_use(node, attachment, name, delta)
        for attachment in inline_attachments(pod):
            self.limits.count_use(node, attachment, name, delta)
        for disk, exclusive in inline_disks(pod).items():
            self._disk_users.count(disk, (user, exclusive), delta)
        if pod_info.hold is not None:
            self._held_pods_on.count(node, name, delta)

    def _count_hold(self, hold: Hold, delta: int) -> None:
        for binding in hold.bindings:
            self._bindings.count(binding.claim, binding, delta)
            self._pods_by_binding.count(binding, hold.pod.meta.key, delta)
        for key in {*(binding.claim for binding in hold.bindings), *(copy.meta.key for copy in hold.volume_claims)}:
            self._refresh_claim(key)

    def _refresh_claim(self, key: str) -> None:
        """Compute the claim's effect again, and replace the old effect with it in all the counts."""
        claim = self.claim(key)
        old, new = self._effects.pop(key, _NO_EFFECT), self._effect_of(key, claim)
        if new != _NO_EFFECT:
            self._effects[key] = new
        if claim is not None and claim.spec.volume not in self.volumes:
            self._claims_without_volume.add(key)
        else:
            self._claims_without_volume.discard(key)
        if new != old:
            self._count_effect(key, old, -1)
            self._count_effect(key, new, 1)
            for name in old.takes ^ new.takes:
                self._update_availability(name)

    def _effect_of(self, key: str, claim: PersistentVolumeClaim | None) -> _ClaimEffect:
        held = frozenset(binding.volume for binding in self._bindings.get(key, ()) if binding.volume)
        if claim is None:
            return _ClaimEffect(depends_on=held, takes=held)
        if name := claim.spec.volume:
            # The volume's claimRef may be observed later than the claim. Until then, this keeps other claims off it.
            takes = frozenset([name] if is_bound(claim) or name in held else [])
            return _ClaimEffect(self.attachment(claim), depends_on=held | {name}, takes=takes)
        node = next((binding.node for binding in self._valid_bindings(claim) if not binding.volume), "")
        promise = _CapacityPromise(self.class_name(claim), node, claim.spec.size) if node else None
        return _ClaimEffect(self.attachment(claim), depends_on=held, takes=held, promise=promise)

    def _count_effect(self, key: str, effect: _ClaimEffect, delta: int) -> None:
        if effect.attachment:
            for user, times in self._users.get(key, {}).items():
                self.limits.count_use(user.node, effect.attachment, user.pod, delta * times)
        for name in effect.depends_on:
            self._dependent_claims.count(name, key, delta)
        for name in effect.takes:
            self._taken_by.count(name, key, delta)
        if promise := effect.promise:
            self.supply.promise(promise.storage_class, promise.node, delta * promise.size)


def _store(objects: dict[str, Kind], record: Kind, new: KubeObject | None) -> None:
    if new is None:
        objects.pop(record.meta.key, None)
    else:
        objects[record.meta.key] = record
