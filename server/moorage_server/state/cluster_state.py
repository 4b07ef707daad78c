"""One cluster's records, with every index that is derived from them.

The indexes are a pure function of the records, so a state that followed changes equals one loaded fresh, and a change
is undone by putting the old record back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from moorage_server.model.base import KubeObject, same_uid
from moorage_server.model.claims import DeviceClass, ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace
from moorage_server.model.resources import without
from moorage_server.model.slices import DeviceTaintRule, ResourceSlice
from moorage_server.model.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from moorage_server.plugins.dra.index.claims import ClaimBook
from moorage_server.plugins.dra.index.devices import DeviceBook
from moorage_server.plugins.group_resources.index import GroupBook
from moorage_server.plugins.node_ports.index import PortIndex
from moorage_server.plugins.packing.index import PackingBook
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.state import keys
from moorage_server.state.holds import HoldBook, Timers
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable, Resident
from moorage_server.state.records import Hold, MirrorStatus, Phase, Record, Reservation, Settings, Tombstone
from moorage_server.state.resource_columns import ResourceColumns

K = TypeVar("K", bound=KubeObject)
Change = tuple[str, Record | None, Record | None]
"""A key, its old record and its new one."""

STORAGE_KINDS = (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)


def resident_of(record: Record | None) -> Resident | None:
    """What a record puts on a node, if anything."""
    if type(record) is Hold:
        if record.phase is not Phase.BOUND:
            return Resident(record.pod, record.node, without(record.pod.requests, record.by_claim), record)
    elif type(record) is Pod and record.node and not record.finished:
        return Resident(record, record.node, without(record.requests, record.extended_by_claim))
    return None


class ClusterState:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.versions: dict[str, int] = {}
        """The revision that wrote each record. A change that is not committed yet does not move it."""
        self.settings = Settings()
        self.nodes = NodeTable()
        self.masks = NodeMasks(self.nodes)
        self.resources = ResourceColumns(self.nodes)
        self.ports = PortIndex(self.nodes)
        self.topology = TopologyIndex(self.nodes)
        self.volumes = VolumeIndex(self.nodes, self.masks)
        self.devices = DeviceBook(self.nodes, self.masks)
        self.claims = ClaimBook(self.devices)
        self.holds = HoldBook()
        self.groups = GroupBook(self.nodes, self.holds)
        self.timers = Timers()
        self._objects: defaultdict[str, dict[str, KubeObject]] = defaultdict(dict)
        self._packing: PackingBook | None = None
        self._journal: list[Change] = []
        self._forks = 0
        self._indexers: dict[type, Callable[[Any, Any], None]] = {
            Node: self._put_node,
            Namespace: self.topology.put_namespace,
            DeviceClass: self.devices.put_class,
            ResourceSlice: self.devices.put_slice,
            DeviceTaintRule: self.devices.put_taint_rule,
            ResourceClaim: self.claims.put,
            **dict.fromkeys(STORAGE_KINDS, self.volumes.put),
        }

    def objects(self, kind: type[K]) -> Mapping[str, K]:
        """The observed objects of a kind, by key."""
        return cast("Mapping[str, K]", self._objects[kind.kind])

    @property
    def mirror(self) -> MirrorStatus:
        status = self.records.get(keys.MIRROR_STATUS)
        return status if isinstance(status, MirrorStatus) else MirrorStatus()

    def packing(self) -> PackingBook:
        """Made on first use, so that it costs nothing under the default policy."""
        if self._packing is None:
            self._packing = PackingBook(self)
        return self._packing

    def observed_pod(self, key: str, uid: str) -> Pod | None:
        pod = self.objects(Pod).get(key)
        return pod if pod is not None and same_uid(pod.meta.uid, uid) else None

    def holds_of(self, key: str, uid: str) -> list[Hold]:
        """A pod's holds. One without a UID belongs to the observed pod of its name, unless that has finished."""
        observed = self.objects(Pod).get(key)
        implied = observed.meta.uid if observed is not None and not observed.finished else ""
        return [hold for hold in self.holds.named(key) if same_uid(hold.pod.meta.uid or implied, uid)]

    def put(self, key: str, record: Record | None) -> None:
        """Write a record, or delete it with None."""
        old = self._replace(key, record)
        if self._forks and old is not record:
            self._journal.append((key, old, record))

    def uncommitted(self) -> set[str]:
        """The keys that the open forks have written."""
        return {key for key, _, _ in self._journal}

    def fork(self) -> Fork:
        """`with state.fork():` undoes what its body changed, unless it is kept. It costs only those changes."""
        return Fork(self)

    def _replace(self, key: str, new: Record | None) -> Record | None:
        if new is None:
            old = self.records.pop(key, None)
        else:
            old = self.records.get(key)
            self.records[key] = new
        if self._packing is not None and not self._packing.note(key, old, new):
            self._packing = None
        either = old if new is None else new
        if isinstance(either, Hold):
            self._put_hold(key, cast("Hold | None", old), cast("Hold | None", new))
        elif isinstance(either, KubeObject):
            self._put_object(key, either, old, new)
        elif isinstance(either, Reservation):
            self.holds.put_reservation(cast("Reservation | None", old), cast("Reservation | None", new))
            self.timers.put(key, new)
        elif isinstance(either, Tombstone):
            self.timers.put(key, new)
        elif isinstance(either, Settings):
            self._put_settings(new if isinstance(new, Settings) else Settings())
        return old

    def _put_object(self, key: str, either: KubeObject, old: Record | None, new: Record | None) -> None:
        if new is None:
            del self._objects[either.kind][either.meta.key]
        else:
            self._objects[either.kind][either.meta.key] = either
        if isinstance(either, Pod):
            self._move_resident(key, old, new)
        elif indexer := self._indexers.get(type(either)):
            indexer(old, new)

    def _put_hold(self, key: str, old: Hold | None, new: Hold | None) -> None:
        hold_id = key[len(keys.HOLD) + 1 :]
        self.holds.put_hold(hold_id, old, new)
        if old and (old.bindings or old.volume_claims):
            self.volumes.remove_hold(old)
        if new and (new.bindings or new.volume_claims):
            self.volumes.add_hold(new)
        if (old and old.claims) or (new and new.claims):
            self.claims.put_hold(hold_id, old, new)
        either = new or old
        if either and either.groups and (row := self.nodes.by_name.get(either.node)):
            self.groups.touch(row.row)
        self._move_resident(key, old, new)

    def _put_node(self, old: Node | None, new: Node | None) -> None:
        either = new or old
        assert either is not None
        state = self.nodes.open_row(either.meta.name)
        self.nodes.set_node(state, new)
        self.resources.node_changed(state.row)
        self.groups.touch(state.row)
        self.nodes.close_row_if_unused(state)

    def _put_settings(self, settings: Settings) -> None:
        if settings.features != self.settings.features:
            self.devices.set_features(settings.features)
        self.settings = settings

    def _move_resident(self, key: str, old: Record | None, new: Record | None) -> None:
        if old is not None and (leaving := resident_of(old)):
            self._remove_resident(key, leaving.node)
        if arriving := resident_of(new):
            self._add_resident(key, arriving)

    def _add_resident(self, key: str, resident: Resident) -> None:
        state = self.nodes.open_row(resident.node)
        state.pods[key] = resident
        pod, row = resident.pod, state.row
        self.resources.count(state, resident.requests, 1)
        self.topology.add(resident, row)
        self.groups.touch(row)
        if pod.ports:
            self.ports.add(pod.ports, row)
        if pod.volumes:
            self.volumes.add(resident, row)
        if pod.claims and resident.hold is None:
            self.claims.count_bound(pod, 1)

    def _remove_resident(self, key: str, node: str) -> None:
        state = self.nodes.by_name[node]
        resident = state.pods.pop(key)
        pod, row = resident.pod, state.row
        self.resources.count(state, resident.requests, -1)
        self.topology.remove(resident, row)
        self.groups.touch(row)
        if pod.ports:
            self.ports.remove(pod.ports, row)
        if pod.volumes:
            self.volumes.remove(resident, row)
        if pod.claims and resident.hold is None:
            self.claims.count_bound(pod, -1)
        self.nodes.close_row_if_unused(state)


class Fork:
    """A stretch of tentative changes. Forks nest, and must end in the reverse order of their starts."""

    __slots__ = ("_kept", "_start", "_state")

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._start = len(state._journal)
        self._kept = False

    def __enter__(self) -> Fork:
        self._state._forks += 1
        return self

    def __exit__(self, *_: object) -> None:
        state = self._state
        state._forks -= 1
        if not self._kept:
            self.undo()
        elif not state._forks:
            state._journal.clear()

    def keep(self) -> None:
        """Leave the changes in place. An enclosing fork can still undo them."""
        self._kept = True

    def mark(self) -> int:
        return len(self._state._journal)

    def undo(self, mark: int | None = None) -> None:
        """Take back the changes since a mark, or all of this fork's."""
        state = self._state
        start = self._start if mark is None else mark
        while len(state._journal) > start:
            key, old, _ = state._journal.pop()
            state._replace(key, old)

    def changes(self) -> list[Change]:
        """The net change to each record."""
        journal = self._state._journal[self._start :]
        originals = {key: old for key, old, _ in reversed(journal)}
        if len(originals) == len(journal):
            return journal
        records = self._state.records
        return [(key, old, new) for key, old in reversed(originals.items()) if (new := records.get(key)) is not old]
