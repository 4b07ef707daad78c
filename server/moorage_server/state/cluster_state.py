"""One cluster's records in memory, with every index that is derived from them.

A record is a Kubernetes object, or one of Moorage's own such as a hold (the room that is kept for a pod until it is
bound). `put` changes one, and `put_stored` takes many from the store. The indexes depend only on the current records,
so a state that followed changes equals one that was loaded afresh, and a change is undone by putting the old record
back. A fork is a block of tentative changes, such as a trial placement, that are undone in this way unless they are
kept.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from moorage_server.model.base import KubeObject, same_uid
from moorage_server.model.features import NEWEST_MINOR, Features
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.state import keys
from moorage_server.state.holds import HoldIndex
from moorage_server.state.index import Index
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable, PodInfo, pod_info_of
from moorage_server.state.outlines import HOLD_PREFIX, POD_PREFIX, OutlinedPod, RecordReader, StoredRecord
from moorage_server.state.records import (
    Change,
    HeldRoom,
    Hold,
    MirrorStatus,
    Record,
    Reservation,
    Settings,
    Tombstone,
    Unreadable,
)
from moorage_server.state.resource_columns import ResourceColumns
from moorage_server.state.timers import Timers
from moorage_server.state.undecoded import DecodingView, UndecodedRecords

K = TypeVar("K", bound=KubeObject)
IndexT = TypeVar("IndexT", bound=Index)


class ClusterState:
    """Knows about nodes, pods and holds. Every other subject is kept by an index that a plugin supplies."""

    def __init__(self, make_indexes: Callable[[ClusterState], Iterable[Index]]) -> None:
        self.undecoded = UndecodedRecords(self._add_decoded)
        self.records: DecodingView[Record] = self.undecoded.view("")
        self.versions: dict[str, int] = {}
        """The revision (the store's commit number) that last wrote each record. Uncommitted changes do not count."""
        self.settings = Settings()
        self.features = Features()
        """The feature gates, and the Kubernetes release whose answers are given."""
        self._kubelet_counts: Counter[int] = Counter()
        self.nodes = NodeTable(self.undecoded.decode)
        self.masks = NodeMasks(self.nodes)
        self.resources = ResourceColumns(self.nodes)
        self.holds = HoldIndex(self.undecoded.view(HOLD_PREFIX))
        self.timers = Timers()
        self.unreadable: dict[str, Unreadable] = {}
        """The objects that Kubernetes has and Moorage could not read, by record key."""
        self._objects: defaultdict[str, dict[str, KubeObject]] = defaultdict(dict)
        self._pods: DecodingView[KubeObject] = self.undecoded.view(POD_PREFIX)
        self._objects[Pod.kind] = self._pods.decoded
        self._journal: list[Change] = []
        """The changes made inside the open forks, oldest first."""
        self._open_forks = 0
        indexes = list(make_indexes(self))
        self.pod_indexes = [index for index in indexes if index.tracks_pods]
        self.pod_key_indexes = [index for index in self.pod_indexes if _overrides(index, "pod_conflict_keys")]
        """Those of them that have conflict keys for a pod."""
        followers = [each for each in indexes if each.tracks_pods or {Pod, Hold} & set(each.record_types)]
        self._outline_indexes = [index for index in followers if _overrides(index, "count_outlines")]
        self.reader = RecordReader(lambda outline: all(index.accepts_outline(outline) for index in followers))
        self._index_by_class: dict[type, Any] = {type(index): index for index in indexes}
        self._indexes_by_record: dict[type, list[Index]] = {}
        self._key_indexes_by_record: dict[type, list[Index]] = {}
        for index in indexes:
            for record_type in index.record_types:
                self._indexes_by_record.setdefault(record_type, []).append(index)
                if _overrides(index, "conflict_keys"):
                    self._key_indexes_by_record.setdefault(record_type, []).append(index)

    def index(self, index_class: type[IndexT]) -> IndexT:
        """A plugin's index, such as `state.index(VolumeIndex)`."""
        index: IndexT = self._index_by_class[index_class]
        return index

    def key_indexes_of(self, record: Record) -> Sequence[Index]:
        """The indexes that have conflict keys for records of this type."""
        return self._key_indexes_by_record.get(type(record), ())

    def objects(self, kind: type[K]) -> Mapping[str, K]:
        """The Kubernetes objects of one kind, by namespace/name."""
        return cast("Mapping[str, K]", self._pods if kind is Pod else self._objects[kind.kind])

    @property
    def mirror(self) -> MirrorStatus:
        """The latest report of the mirror, the process that copies a live Kubernetes cluster into this one."""
        status = self.records.get(keys.MIRROR_STATUS)
        return status if isinstance(status, MirrorStatus) else MirrorStatus()

    def newest_kubelet(self) -> int:
        """The highest minor version of any node's kubelet. Zero if no node reports one."""
        return max((minor for minor, count in self._kubelet_counts.items() if count), default=0)

    def observed_pod(self, key: str, uid: str) -> Pod | None:
        """The pod with this key, as Kubernetes has it, unless its UID shows that it is another pod of the same name."""
        pod = self.objects(Pod).get(key)
        return pod if pod is not None and same_uid(pod.meta.uid, uid) else None

    def holds_of(self, key: str, uid: str) -> list[Hold]:
        """A pod's holds. One without a UID belongs to the current pod of its name, unless that pod has finished."""
        observed = self.objects(Pod).get(key)
        implied = observed.meta.uid if observed is not None and not observed.finished else ""
        return [hold for hold in self.holds.named(key) if same_uid(hold.pod.meta.uid or implied, uid)]

    def put(self, key: str, record: Record | None) -> None:
        """Write a record, or delete it with None."""
        self.undecoded.decode(key)
        old = self._replace(key, record)
        if self._open_forks and old is not record:
            self._journal.append((key, old, record))

    def put_stored(self, records: Mapping[str, StoredRecord | None]) -> None:
        """Write many records as `reader` gave them, and delete those that are None. No fork may be open."""
        assert not self._open_forks
        leaving, swapped = [], set()
        for old in self.undecoded.take_out(records):
            # Nobody has seen more of it than its outline, so a Confirm or a new status changes no count.
            if isinstance(new := records[old.key], OutlinedPod) and new.counts_like(old):
                on_node = self.nodes.by_name[old.node].undecoded_pods
                on_node[on_node.index(old)] = new
                self.undecoded.add((new,))
                swapped.add(old.key)
            else:
                leaving.append(old)
        self._count_outlines(leaving, -1)
        arriving, decoded = [], self.records.decoded
        for key, record in records.items():
            if not isinstance(record, OutlinedPod):
                self._replace(key, record)
            elif key not in swapped:
                arriving.append(record)
                if key in decoded:
                    self._replace(key, None)
        self.undecoded.add(arriving)
        self._count_outlines(arriving, 1)

    def stored_records(self) -> dict[str, StoredRecord]:
        """What `put_stored` needs to make an empty state equal to this one. It decodes nothing."""
        return {**self.records.decoded, **{pod.key: pod for pod in self.undecoded}}

    def uncommitted(self) -> set[str]:
        """The keys that the open forks have written."""
        return {key for key, _, _ in self._journal}

    def fork(self) -> Fork:
        """`with state.fork():` undoes what its body changed, unless it is kept. It costs only those changes."""
        return Fork(self)

    def _count_outlines(self, pods: list[OutlinedPod], step: int) -> None:
        """What `_replace` does for a decoded pod or hold that arrives (`step` is 1) or leaves (-1)."""
        if not pods:
            return
        nodes, by_name, rows = self.nodes, self.nodes.by_name, []
        for pod in pods:
            node_state = by_name.get(pod.node) or nodes.open_row(pod.node)
            rows.append(node_state.row)
            if step > 0:
                node_state.undecoded_pods.append(pod)
            else:
                node_state.remove_undecoded(pod)
                node_state.count(pod.outline.requests, -1)
        self.holds.count_outlines(pods, step)
        self.resources.follow(rows, [pod.outline.requests for pod in pods], step)
        for index in self._outline_indexes:
            index.count_outlines(pods, rows, step)
        for row in set(rows) if step < 0 else ():
            nodes.close_row_if_unused(nodes.at(row))

    def _add_decoded(self, outlined: OutlinedPod) -> None:
        """Decode a record, and put it where readers look for it. It is counted already."""
        key, record = outlined.key, outlined.decode()
        pod_info = pod_info_of(record, self.features.minor)
        assert pod_info is not None
        self.records.decoded[key] = record
        if pod_info.hold is not None:
            self.holds.by_id.decoded[key.removeprefix(HOLD_PREFIX)] = pod_info.hold
        else:
            self._pods.decoded[pod_info.pod.meta.key] = pod_info.pod
        node_state = self.nodes.by_name[pod_info.node]
        node_state.remove_undecoded(outlined)
        node_state.decoded_pods[key] = pod_info

    def _replace(self, key: str, new: Record | None) -> Record | None:
        records = self.records.decoded
        if new is None:
            old = records.pop(key, None)
        else:
            old = records.get(key)
            records[key] = new
        record = old if new is None else new
        if record is None:
            return None
        self._update_own_indexes(key, record, old, new)
        for index in self._indexes_by_record.get(type(record), ()):
            index.put(old, new)
        if isinstance(record, (Hold, Pod)):
            if old is not None and (leaving := pod_info_of(old, self.features.minor)):
                self._remove_pod(key, leaving.node)
            if new is not None and (arriving := pod_info_of(new, self.features.minor)):
                self._add_pod(key, arriving)
        elif isinstance(record, Node):
            self.nodes.close_row_if_unused(self.nodes.by_name[record.meta.name])
            self._count_kubelets(old, new)
        elif isinstance(record, Settings):
            self._update_features()
        return old

    def _count_kubelets(self, old: Record | None, new: Record | None) -> None:
        for node, step in ((old, -1), (new, 1)):
            if isinstance(node, Node):
                self._kubelet_counts[node.kubelet_minor] += step
        self._update_features()

    def _update_features(self) -> None:
        minor = self.settings.kubernetes_minor or self.newest_kubelet() or NEWEST_MINOR
        features = Features(self.settings.features.disabled, minor)
        if features == self.features:
            return
        self.features = features
        for index in self._index_by_class.values():
            index.set_features(features)
        # Pods that are counted differently in older releases are never left undecoded.
        for pod in cast("list[Pod]", list(self._pods.decoded.values())):
            if pod.older_requests and (pod_info := pod_info_of(pod, minor)):
                self._remove_pod(keys.key_of(pod), pod.node)
                self._add_pod(keys.key_of(pod), pod_info)

    def _update_own_indexes(self, key: str, record: Record, old: Any, new: Any) -> None:
        """`record` is whichever of `old` and `new` exists, and gives the type of both."""
        if isinstance(record, Hold):
            self.holds.put_hold(key[len(keys.HOLD) + 1 :], old, new)
        elif isinstance(record, KubeObject):
            if new is None:
                del self._objects[record.kind][record.meta.key]
            else:
                self._objects[record.kind][record.meta.key] = record
            if isinstance(record, Node):
                node_state = self.nodes.open_row(record.meta.name)
                self.nodes.set_node(node_state, new)
                self.resources.node_changed(node_state.row)
        elif isinstance(record, Reservation):
            self.holds.put_reservation(old, new)
            self.timers.put(key, new)
        elif isinstance(record, (Tombstone, HeldRoom)):
            self.timers.put(key, new)
        elif isinstance(record, Settings):
            self.settings = new or Settings()
        elif isinstance(record, Unreadable):
            if new is None:
                del self.unreadable[keys.split_key(key)[1]]
            else:
                self.unreadable[keys.split_key(key)[1]] = record

    def _add_pod(self, key: str, pod_info: PodInfo) -> None:
        node_state = self.nodes.open_row(pod_info.node)
        node_state.decoded_pods[key] = pod_info
        self.resources.count(node_state, pod_info.requests, 1)
        for index in self.pod_indexes:
            index.add_pod(pod_info, node_state.row)

    def _remove_pod(self, key: str, node: str) -> None:
        node_state = self.nodes.by_name[node]
        pod_info = node_state.decoded_pods.pop(key)
        self.resources.count(node_state, pod_info.requests, -1)
        for index in self.pod_indexes:
            index.remove_pod(pod_info, node_state.row)
        self.nodes.close_row_if_unused(node_state)


def _overrides(index: Index, method: str) -> bool:
    return getattr(type(index), method) is not getattr(Index, method)


class Fork:
    """Tentative changes to the state, which are undone at the end of a `with` block unless they are kept.

    Forks nest, and must end in the reverse order of their starts.
    """

    __slots__ = ("_kept", "_start", "_state")

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._start = len(state._journal)
        self._kept = False

    def __enter__(self) -> Fork:
        self._state._open_forks += 1
        return self

    def __exit__(self, *_: object) -> None:
        state = self._state
        state._open_forks -= 1
        if not self._kept:
            self.undo()
        elif not state._open_forks:
            state._journal.clear()

    def keep(self) -> None:
        """Leave the changes in place. An enclosing fork can still undo them."""
        self._kept = True

    def mark(self) -> int:
        """A point that `undo` can return to."""
        return len(self._state._journal)

    def undo(self, mark: int | None = None) -> None:
        """Take back the changes since a mark, or all of this fork's."""
        state = self._state
        start = self._start if mark is None else mark
        while len(state._journal) > start:
            key, old, _ = state._journal.pop()
            state._replace(key, old)

    def changes(self) -> list[Change]:
        """The net change to each record since the fork began."""
        journal = self._state._journal[self._start :]
        # Going backwards leaves each key with the record that it had before its first change.
        originals = {key: old for key, old, _ in reversed(journal)}
        if len(originals) == len(journal):
            return journal
        records = self._state.records.decoded
        return [(key, old, new) for key, old in reversed(originals.items()) if (new := records.get(key)) is not old]
