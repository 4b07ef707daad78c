"""Works out a commit's conflict keys from its changes, so that no operation can forget one.

Conflict keys name what a commit read and wrote, so that the store can reject one that was decided on outdated data.
This module derives the written ones. A `checked` key makes this commit fail if another wrote it meanwhile. An
`announced` key only makes others fail that read it. An operation has to name only the keys of what it read without
changing it.

A hold is the room that Reserve keeps for one pod until it is bound.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from moorage_server.model.base import KubeObject
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace, PriorityClass, RuntimeClass
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.conflict_keys import (
    CONFIGURATION,
    NODES_CHANGED,
    WriteSet,
    confirmation_key,
    departure_key,
    node_key,
    node_label_key,
    pod_key,
    request_key,
)
from moorage_server.state.node_table import PodInfo, footprint, pod_info_of
from moorage_server.state.records import Change, Hold, Phase, Record, Reservation, Settings, Tombstone, Unreadable

_CONFIGURATION_TYPES = (Namespace, PriorityClass, RuntimeClass, Settings)


def write_set_of(changes: Iterable[Change], state: ClusterState) -> WriteSet:
    write_set = WriteSet()
    for key, old, new in changes:
        record = old if new is None else new
        assert record is not None
        if isinstance(record, Hold):
            _add_hold_keys(old, new, write_set)
        else:
            _add_record_keys(key, record, write_set)
        if isinstance(record, (Hold, Pod)):
            minor = state.features.minor
            leaving = None if old is None else pod_info_of(old, minor)
            arriving = None if new is None else pod_info_of(new, minor)
            _add_pod_keys(leaving, arriving, state, write_set)
        elif isinstance(record, Node):
            _add_node_keys(old, new, state, write_set)
        for index in state.key_indexes_of(record):
            index.conflict_keys(old, new, write_set)
    return write_set


def keys_of_difference(earlier: Sequence[Change], now: Sequence[Change], state: ClusterState) -> set[str]:
    """The keys that it would write to turn an earlier attempt's changes into the present ones, which the state has."""
    before = {key: old for key, old, _ in now} | {key: new for key, _, new in earlier}
    changes = [(key, old, new) for key, old in before.items() if (new := state.records.get(key)) is not old]
    write_set = write_set_of(changes, state)
    return write_set.checked | write_set.announced


def _add_node_keys(old: Record | None, new: Record | None, state: ClusterState, write_set: WriteSet) -> None:
    if _may_change_release(old, new, state):
        write_set.announced.add(CONFIGURATION)
    if not isinstance(old, Node):
        write_set.announced.add(NODES_CHANGED)
        return
    labels = new.meta.labels if isinstance(new, Node) else {}
    changed = {label for label, _ in old.meta.labels.items() ^ labels.items()}
    write_set.announced.update(map(node_label_key, changed))
    if changed or not isinstance(new, Node) or old.taints != new.taints:
        write_set.announced.add(NODES_CHANGED)


def _may_change_release(old: Record | None, new: Record | None, state: ClusterState) -> bool:
    """Whether a change to a node can have changed the release that is inferred from the kubelets."""
    before, after = (node.kubelet_minor if isinstance(node, Node) else 0 for node in (old, new))
    return before != after and not state.settings.kubernetes_minor and max(before, after) >= state.newest_kubelet()


def _add_hold_keys(old: Record | None, new: Record | None, write_set: WriteSet) -> None:
    """A hold uses its pod's key, so that reserving for a pod conflicts with an Apply of the same pod."""
    if isinstance(old, Hold) and isinstance(new, Hold) and _is_confirmation(old, new):
        write_set.checked.add(pod_key(new.pod.meta.key))
        write_set.announced.add(confirmation_key(new.reservation))
        return
    for hold in (old, new):
        if isinstance(hold, Hold):
            write_set.checked.add(pod_key(hold.pod.meta.key))
            write_set.checked.add(keys.reservation_key(hold.reservation))
    # A hold must not be displaced for lack of room that another pod has given back meanwhile.
    if isinstance(new, Hold) and new.displaced:
        write_set.checked.add(departure_key(new.node))


def _is_confirmation(old: Hold, new: Hold) -> bool:
    return old.phase is Phase.LEASED and new.phase is Phase.CONFIRMED and replace(old, phase=new.phase) == new


def _add_record_keys(key: str, record: Record, write_set: WriteSet) -> None:
    write_set.checked.add(key)
    if isinstance(record, KubeObject):
        write_set.checked.add(keys.version_key(key))
    if isinstance(record, Reservation):
        if record.request_id:
            write_set.checked.add(request_key(record.owner, record.request_id))
    elif isinstance(record, Tombstone):
        write_set.checked.update((keys.deleted_key(key), keys.version_key(keys.deleted_key(key))))
    elif isinstance(record, Unreadable):
        write_set.checked.add(keys.version_key(keys.observed_key(record.kind, record.key)))
        write_set.announced.add(CONFIGURATION)
    elif isinstance(record, _CONFIGURATION_TYPES):
        write_set.announced.add(CONFIGURATION)


def _add_pod_keys(leaving: PodInfo | None, arriving: PodInfo | None, state: ClusterState, write_set: WriteSet) -> None:
    # A change that cannot affect other pods, such as a new status, must not conflict with placements on the node.
    if leaving and arriving and footprint(leaving) == footprint(arriving):
        return
    if leaving:
        write_set.announced.add(departure_key(leaving.node))
        for index in state.pod_key_indexes:
            index.pod_conflict_keys(leaving, False, write_set)
    if arriving:
        write_set.checked.add(node_key(arriving.node))
        for index in state.pod_key_indexes:
            index.pod_conflict_keys(arriving, True, write_set)
