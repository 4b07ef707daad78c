"""Keeps the ledger of a cluster that enforces queues, and names the conflict keys of quota.

Conflict keys name what a commit read and wrote, so that the store can reject one that was decided on outdated data. Two
placements in one ClusterQueue always conflict. In different queues of one tree of cohorts they need not, because no
limit can be passed while every queue is within its nominalQuota. So a placement that leaves the tree without a borrower
relies only on nobody starting to borrow, and any other relies on the use of the whole tree.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from moorage_server.model.claims import DeviceClass, ResourceClaim
from moorage_server.model.features import Features
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.queues import QUEUE_KINDS, KueueWorkload, LocalQueue
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.quota.accounts import Entry, QueueAccount
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.conflict_keys import CONFIGURATION, WriteSet
from moorage_server.state.index import Index
from moorage_server.state.node_table import footprint, pod_info_of
from moorage_server.state.outlines import OutlinedPod
from moorage_server.state.records import Hold, Settings


class QuotaIndex(Index):
    """The ledger is made when it is first read, so a cluster without queues pays nothing for it."""

    record_types = (Pod, Hold, Node, ResourceClaim, ResourceSlice, DeviceClass, Settings, *QUEUE_KINDS)

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._local_queues = state.objects(LocalQueue)
        self._ledger: Ledger | None = None

    def ledger(self) -> Ledger | None:
        """The ledger, up to date. None if the cluster has no queues, or does not enforce them."""
        if not self._local_queues or not self._state.settings.enforces_queues:
            return None
        if self._ledger is None:
            self._ledger = Ledger(self._state)
        self._ledger.settle()
        return self._ledger

    def put(self, old: Any, new: Any) -> None:
        if (ledger := self._ledger) is None:
            return
        match record := new or old:
            case Hold():
                ledger.hold_changed(old, new)
            case Pod():
                ledger.record_changed(keys.key_of(record), new is not None)
            case Node():
                if _labels(old) != _labels(new):
                    ledger.node_changed(record.meta.name)
            case ResourceClaim():
                for claim in filter(None, (old, new)):
                    ledger.claim_changed(claim)
            case ResourceSlice():
                for resource_slice, step in ((old, -1), (new, 1)):
                    if resource_slice is not None:
                        ledger.slice_changed(resource_slice, step)
            case KueueWorkload():
                if _admission(old) != _admission(new):
                    ledger.workload_changed(old, new)
            case _ if isinstance(record, Settings) or _differ(old, new):
                self._ledger = None

    def set_features(self, features: Features) -> None:
        self._ledger = None

    def accepts_outline(self, outline: Pod) -> bool:
        return True

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        if self._ledger is not None:
            for pod in pods:
                self._ledger.record_changed(pod.key, step > 0)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """Quota that is given back makes no placement wrong, so only what may add to a queue's use writes a key."""
        record = new or old
        if isinstance(record, QUEUE_KINDS):
            if not isinstance(record, KueueWorkload) and _differ(old, new):
                write_set.announced.add(CONFIGURATION)
        elif self._local_queues and (ledger := self.ledger()):
            for key in self._charged_anew(old, new, ledger):
                if queue := ledger.queue_of(key):
                    write_set.announced.update(_keys_written(queue))

    def _charged_anew(self, old: Any, new: Any, ledger: Ledger) -> Iterable[str]:
        """The record keys of the holds and bound pods whose charge this change may raise, or move to another flavor."""
        match new:
            case Hold() | Pod() if self._what_is_charged(old) != self._what_is_charged(new):
                return [keys.hold_key(new) if isinstance(new, Hold) else keys.key_of(new)]
            case ResourceClaim() if new.allocation != (old and old.allocation):
                return ledger.users_of(new.meta.key)
            case Node() if _labels(old) != _labels(new):
                return ledger.records_on(new.meta.name)
        return ()

    def _what_is_charged(self, record: Hold | Pod | None) -> object:
        placed = pod_info_of(record, self._state.features.minor)
        return placed and (footprint(placed), placed.hold.claims if placed.hold else placed.pod.claims)


def keys_read(queue: QueueAccount, entries: Iterable[Entry] = ()) -> tuple[str, str]:
    """The conflict keys that a placement relies on. `entries` is its charge, unless the queue has that already."""
    is_contended = queue.root.borrowers or queue.would_borrow(entries)
    return queue_key(queue), _use_key(queue) if is_contended else _borrowing_key(queue)


def _keys_written(queue: QueueAccount) -> list[str]:
    return [queue_key(queue), _use_key(queue), *([_borrowing_key(queue)] if queue.is_borrowing() else [])]


def queue_key(queue: QueueAccount) -> str:
    return f"quota/queue/{queue.name}"


def _use_key(queue: QueueAccount) -> str:
    return f"quota/use/{queue.root.title}"


def _borrowing_key(queue: QueueAccount) -> str:
    return f"quota/borrowing/{queue.root.title}"


def _labels(node: Node | None) -> object:
    return node and node.meta.labels


def _admission(workload: KueueWorkload | None) -> object:
    return workload and workload.admission


def _differ(old: Any, new: Any) -> bool:
    """Kueue rewrites the status of its queues all the time, and that is not among their typed fields."""
    return old is None or new is None or replace(old, meta=new.meta, packed=new.packed) != new
