"""The storage objects, who uses them, and what holds have promised of them.

Everything that a claim causes (its place under a limit, the volumes it takes, the capacity it is promised) is one
value, its `_Effect`. A change works the effect out afresh for the claims it touches, and swaps the old for the new.
That is why the order in which things arrive leaves no mark.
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
)
from moorage_server.plugins.volumes.columns import Tally
from moorage_server.plugins.volumes.conflict_keys import bumped_by_hold, bumped_by_object, bumped_by_pod
from moorage_server.plugins.volumes.in_tree import (
    PLUGINS,
    Attachment,
    Disk,
    attachment_of,
    driver_of,
    inline_attachments,
    inline_disks,
    migrated_reach,
)
from moorage_server.plugins.volumes.limits import VolumeLimits
from moorage_server.plugins.volumes.matching import (
    belongs_to_another,
    claim_keys,
    default_class,
    is_available,
    is_bound,
    is_exclusive,
    reach_of,
    reaches,
    reserved_for,
    selected_node,
    suits_as_reserved,
)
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


class User(Value, frozen=True):
    """A pod that is bound or held on a node. A hold and an observed pod may share a key, but then not a UID."""

    pod: str
    uid: str
    node: str


class _Effect(Value, frozen=True):
    attachment: Attachment | None = None
    reads: frozenset[str] = frozenset()
    """The volumes that it was worked out from."""
    takes: frozenset[str] = frozenset()
    promise: tuple[str, str, int] | None = None
    """A class, a node and a size."""


_NO_EFFECT = _Effect()


class VolumeIndex(Index):
    record_types = (Hold, *STORAGE_KINDS)
    tracks_pods = True

    def __init__(self, table: NodeTable, masks: NodeMasks) -> None:
        self.table = table
        self.limits = VolumeLimits(table, masks)
        self.supply = VolumeSupply(table, masks)
        self.claims: dict[str, PersistentVolumeClaim] = {}
        """Those observed."""
        self.volumes: dict[str, PersistentVolume] = {}
        self.classes: dict[str, StorageClass] = {}
        self.drivers: dict[str, CSIDriver] = {}
        self._default_class = ""
        self._reserved: Tally[str, str] = Tally()
        """Claim to the volumes whose claimRef names it."""
        self._reports: Tally[str, tuple[str, str]] = Tally()
        """Volume to the node and driver of its VolumeAttachments."""
        self._reported_on: Tally[str, str] = Tally()

        self._users: Tally[str, User] = Tally()
        self._disks: Tally[Disk, tuple[User, bool]] = Tally()
        self._held_on: Tally[str, str] = Tally()
        self._copies: dict[str, dict[str, PersistentVolumeClaim]] = {}
        """By claim, then by the hold that carries it."""
        self._bindings: Tally[str, VolumeBinding] = Tally()
        self._binders: Tally[VolumeBinding, str] = Tally()

        self._effects: dict[str, _Effect] = {}
        self._readers: Tally[str, str] = Tally()
        self._takers: Tally[str, str] = Tally()
        self._by_class: set[str] = set()
        """The claims whose effect may change with a class, because they have no volume yet."""

    def put(self, old: Any, new: Any) -> None:
        either = new or old
        match either:
            case Hold():
                if old and (old.bindings or old.volume_claims):
                    self._remove_hold(old)
                if new and (new.bindings or new.volume_claims):
                    self._add_hold(new)
            case PersistentVolumeClaim():
                _store(self.claims, either, new)
                self._refresh(either.meta.key)
            case PersistentVolume():
                self._put_volume(either, new)
            case StorageClass():
                _store(self.classes, either, new)
                default = default_class(self.classes.values())
                self._default_class = default.meta.name if default else ""
                for key in list(self._by_class):
                    self._refresh(key)
            case CSIDriver():
                _store(self.drivers, either, new)
            case CSINode():
                self.limits.set_csi_node(either.meta.name, either if new else None)
            case CSIStorageCapacity():
                self.supply.put_capacity(old if isinstance(old, CSIStorageCapacity) else None, either if new else None)
            case VolumeAttachment():
                for version, step in ((old, -1), (new, 1)):
                    if isinstance(version, VolumeAttachment) and version.volume:
                        self._reports.count(version.volume, (version.node, version.driver), step)
                        self._reported_on.count(version.node, version.volume, step)
                        self._count_report(version.volume, version.node, version.driver, step)

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.volumes:
            self._count_resident(pod_info, 1)

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        if pod_info.pod.volumes:
            self._count_resident(pod_info, -1)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if not isinstance(new or old, Hold):
            write_set.checked.update(bumped_by_object(old, new))
        elif not (old and new and (old.bindings, old.volume_claims) == (new.bindings, new.volume_claims)):
            for hold in (old, new):
                if hold and (hold.bindings or hold.volume_claims):
                    write_set.announced.update(bumped_by_hold(hold))

    def pod_conflict_keys(self, pod_info: PodInfo, arriving: bool, write_set: WriteSet) -> None:
        if not pod_info.pod.volumes:
            return
        # The plugin names the keys that a hold reads. An observed pod reads its own, to see the holds it displaces.
        observed = arriving and pod_info.hold is None
        (write_set.checked if observed else write_set.announced).update(bumped_by_pod(pod_info.pod))

    def _add_hold(self, hold: Hold) -> None:
        for copy in hold.volume_claims:
            self._copies.setdefault(copy.meta.key, {})[hold.id] = copy
        self._count_hold(hold, 1)

    def _remove_hold(self, hold: Hold) -> None:
        for copy in hold.volume_claims:
            copies = self._copies[copy.meta.key]
            del copies[hold.id]
            if not copies:
                del self._copies[copy.meta.key]
        self._count_hold(hold, -1)

    def claim(self, key: str) -> PersistentVolumeClaim | None:
        """The observed claim, else a hold's copy."""
        if (claim := self.claims.get(key)) is None and (copies := self._copies.get(key)):
            return copies[min(copies)]
        return claim

    def class_name(self, claim: PersistentVolumeClaim) -> str:
        return self._default_class if claim.spec.storage_class is None else claim.spec.storage_class

    def users(self, claim_key: str) -> Collection[str]:
        return sorted({user.pod for user in self.claim_users(claim_key)})

    def claim_users(self, claim_key: str) -> Iterator[User]:
        """As in kube-scheduler, a pod whose node is unknown does not count."""
        return (user for user in self._users.get(claim_key, ()) if self.table.find(user.node))

    def claims_in_use(self) -> Mapping[str, Collection[str]]:
        return {key: users for key in sorted(self._users) if (users := self.users(key))}

    def all_bound(self, pod: Pod) -> bool:
        return all(key in self.claims and is_bound(self.claims[key]) for key in claim_keys(pod))

    def attached(self, row: int) -> Mapping[str, tuple[int, int | None]]:
        return self.limits.attached(self.table.at(row).name)

    def attachment(self, claim: PersistentVolumeClaim) -> Attachment | None:
        """What the claim takes under a limit: its volume or, for want of one, a volume of its class's driver."""
        if volume := self.volumes.get(claim.spec.volume):
            return attachment_of(volume)
        for binding in self._open_bindings(claim):
            if binding.volume and (attachment := attachment_of(self.volumes[binding.volume])):
                return attachment
        storage_class = self.classes.get(self.class_name(claim))
        driver = driver_of(storage_class.provisioner) if storage_class else ""
        # The line break keeps this apart from any handle that a driver would give.
        return (driver, f"\n{claim.meta.key}") if driver else None

    def held_binding(self, claim: PersistentVolumeClaim) -> VolumeBinding | None:
        """What holds have decided for the claim, unless observation has overtaken it."""
        return next((b for b in self._open_bindings(claim) if not self.other_takers(b.volume, claim.meta.key)), None)

    def binders(self, binding: VolumeBinding) -> tuple[str, ...]:
        """The pods whose holds carry the binding."""
        return tuple(sorted(self._binders.get(binding, ())))

    def other_takers(self, volume: str, claim_key: str) -> list[str]:
        """The other claims that are bound to the volume, or for which a hold has taken it."""
        return sorted(key for key in self._takers.get(volume, ()) if key != claim_key)

    def held_volumes(self) -> Iterator[tuple[PersistentVolume, tuple[str, ...]]]:
        """The volumes that would be free but for holds, with the pods of those holds."""
        for binding in self._binders:
            volume = self.volumes.get(binding.volume)
            if volume and is_available(volume) and binding.claim in self._takers.get(binding.volume, ()):
                yield volume, self.binders(binding)

    def provisioning(self, storage_class: str, nodes: Collection[str]) -> tuple[str, ...]:
        """The pods whose holds are promised capacity of this class on these nodes."""
        pods: set[str] = set()
        for binding, binders in self._binders.items():
            promise = self._effects.get(binding.claim, _NO_EFFECT).promise
            if promise and promise[:2] == (storage_class, binding.node) and binding.node in nodes:
                pods.update(binders)
        return tuple(sorted(pods))

    def reserved_volume(self, claim: PersistentVolumeClaim) -> PersistentVolume | None:
        """The volume whose claimRef keeps it for this unbound claim."""
        named = (self.volumes[name] for name in self._reserved.get(claim.meta.key, ()))
        suitable = (v for v in named if v.storage_class == self.class_name(claim) and suits_as_reserved(v, claim))
        return min(suitable, key=lambda volume: (volume.size, volume.meta.name), default=None)

    def bound_volume_reaches(self, volume: PersistentVolume, node: Node) -> bool:
        migrated = volume.source in PLUGINS and self.limits.has_migrated(node.meta.name, volume.source)
        return reaches(migrated_reach(volume) if migrated else reach_of(volume.affinity), node)

    def disk_rivals(self, disk: Disk, alone: bool) -> Iterator[User]:
        """The pods whose use of the disk would clash with this one on their node."""
        return (user for user, other in self._disks.get(disk, ()) if alone or other)

    def unsettled(self, node: str) -> tuple[set[str], set[str]]:
        """The claims and the volumes whose arrival or binding may change what is counted on the node."""
        pods = (resident.pod for resident in self.table.by_name[node].pods.values() if resident.pod.volumes)
        claims = {key for pod in pods for key in claim_keys(pod) if key in self._by_class or key not in self.claims}
        volumes = {name for key in claims for name in self._effects.get(key, _NO_EFFECT).reads}
        return claims, volumes | {name for name in self._reported_on.get(node, ()) if name not in self.volumes}

    def holds_affected_by(self, old: KubeObject | None, new: KubeObject | None) -> Collection[str]:
        """The held pods to ask `conflict` about when a storage object, an observed pod or a node changes."""
        nodes = {node for version in (old, new) if version for node in self._nodes_affected_by(version)}
        return sorted({pod for node in nodes for pod in self._held_on.get(node, ())})

    def _nodes_affected_by(self, changed: KubeObject) -> Iterable[str]:
        if not self._held_on:
            return ()
        match changed:
            case PersistentVolumeClaim():
                return self._nodes_using([changed.meta.key, *self._readers.get(changed.spec.volume, ())])
            case PersistentVolume():
                reported = (node for node, _ in self._reports.get(changed.meta.name, ()))
                return self._nodes_using(self._readers.get(changed.meta.name, ())).union(reported)
            case StorageClass():
                return self._nodes_using(self._by_class)
            case CSINode():
                return (changed.meta.name,)
            case VolumeAttachment():
                return (changed.node,)
            case Pod() if changed.volumes and changed.node:
                return self._nodes_using(self._exclusive_claims(changed)) | {changed.node}
            case Node() if state := self.table.by_name.get(changed.meta.name):
                keys = [key for resident in state.pods.values() for key in self._exclusive_claims(resident.pod)]
                return self._nodes_using(keys) | {state.name}
        return ()

    def _exclusive_claims(self, pod: Pod) -> list[str]:
        return [key for key in claim_keys(pod) if (claim := self.claim(key)) and is_exclusive(claim)]

    def _nodes_using(self, keys: Iterable[str]) -> set[str]:
        return {user.node for key in keys for user in self._users.get(key, ())}

    def _open_bindings(self, claim: PersistentVolumeClaim) -> list[VolumeBinding]:
        if claim.spec.volume or (bindings := self._bindings.get(claim.meta.key)) is None:
            return []
        return sorted((b for b in bindings if self._is_open(b, claim)), key=lambda b: (b.volume, b.node))

    def _is_open(self, binding: VolumeBinding, claim: PersistentVolumeClaim) -> bool:
        pinned = selected_node(claim)
        if not binding.volume:
            return pinned in (None, binding.node)
        volume = self.volumes.get(binding.volume)
        if pinned is not None or volume is None:
            return False
        return not volume.meta.deleting and not belongs_to_another(volume, claim)

    def _put_volume(self, either: PersistentVolume, new: KubeObject | None) -> None:
        name = either.meta.name
        self._count_volume(name, -1)
        _store(self.volumes, either, new)
        self._count_volume(name, 1)
        for key in list(self._readers.get(name, ())):
            self._refresh(key)
        self._offer(name)

    def _count_volume(self, name: str, step: int) -> None:
        if (volume := self.volumes.get(name)) and volume.claim:
            self._reserved.count(reserved_for(volume), name, step)
        for (node, driver), times in self._reports.get(name, {}).items():
            self._count_report(name, node, driver, step * times)

    def _count_report(self, name: str, node: str, driver: str, step: int) -> None:
        if (volume := self.volumes.get(name)) and volume.handle:
            self.limits.count_presence(node, (driver, volume.handle), step)

    def _offer(self, name: str) -> None:
        volume = self.volumes.get(name)
        self.supply.set_free(name, volume if volume and is_available(volume) and name not in self._takers else None)

    def _count_resident(self, resident: PodInfo, step: int) -> None:
        pod, name, node = resident.pod, resident.pod.meta.key, resident.node
        user = User(name, pod.meta.uid, node)
        for key in claim_keys(pod):
            self._users.count(key, user, step)
            if attachment := self._effects.get(key, _NO_EFFECT).attachment:
                self.limits.count_use(node, attachment, name, step)
        for attachment in inline_attachments(pod):
            self.limits.count_use(node, attachment, name, step)
        for disk, alone in inline_disks(pod).items():
            self._disks.count(disk, (user, alone), step)
        if resident.hold is not None:
            self._held_on.count(node, name, step)

    def _count_hold(self, hold: Hold, step: int) -> None:
        for binding in hold.bindings:
            self._bindings.count(binding.claim, binding, step)
            self._binders.count(binding, hold.pod.meta.key, step)
        for key in {*(binding.claim for binding in hold.bindings), *(copy.meta.key for copy in hold.volume_claims)}:
            self._refresh(key)

    def _refresh(self, key: str) -> None:
        claim = self.claim(key)
        old, new = self._effects.pop(key, _NO_EFFECT), self._effect_of(key, claim)
        if new != _NO_EFFECT:
            self._effects[key] = new
        if claim is not None and claim.spec.volume not in self.volumes:
            self._by_class.add(key)
        else:
            self._by_class.discard(key)
        if new != old:
            self._count_effect(key, old, -1)
            self._count_effect(key, new, 1)
            for name in old.takes ^ new.takes:
                self._offer(name)

    def _effect_of(self, key: str, claim: PersistentVolumeClaim | None) -> _Effect:
        held = frozenset(binding.volume for binding in self._bindings.get(key, ()) if binding.volume)
        if claim is None:
            return _Effect(None, held, held)
        if name := claim.spec.volume:
            # The volume's claimRef arrives on another watch, so until then the claim must keep it from others.
            takes = frozenset([name] if is_bound(claim) or name in held else [])
            return _Effect(self.attachment(claim), held | {name}, takes)
        pin = next((binding.node for binding in self._open_bindings(claim) if not binding.volume), "")
        promise = (self.class_name(claim), pin, claim.spec.size) if pin else None
        return _Effect(self.attachment(claim), held, held, promise)

    def _count_effect(self, key: str, effect: _Effect, step: int) -> None:
        if effect.attachment:
            for user, times in self._users.get(key, {}).items():
                self.limits.count_use(user.node, effect.attachment, user.pod, step * times)
        for name in effect.reads:
            self._readers.count(name, key, step)
        for name in effect.takes:
            self._takers.count(name, key, step)
        if effect.promise:
            storage_class, node, size = effect.promise
            self.supply.promise(storage_class, node, step * size)


def _store(objects: dict[str, Kind], either: Kind, new: KubeObject | None) -> None:
    if new is None:
        objects.pop(either.meta.key, None)
    else:
        objects[either.meta.key] = either
