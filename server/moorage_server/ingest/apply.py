"""Writes and deletes the Kubernetes objects that callers report through Apply, Delete and Sync.

An object is accepted even if it overfills a node, because Kubernetes already has it. Only an outdated version is
ignored. A hold (room that Reserve keeps for a pod) that no longer fits is marked as displaced in the same commit.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from moorage_server.ingest.hold_updates import POD_DELETED, HoldUpdater
from moorage_server.manifests import KINDS, same_content
from moorage_server.model.base import KubeObject, Value, same_uid
from moorage_server.model.pods import Pod
from moorage_server.reservations.leases import SECOND, end_holds
from moorage_server.state import keys
from moorage_server.state.records import Phase, Tombstone
from moorage_server.state.transaction import Transaction

TOMBSTONE_LIFE = 600 * SECOND
"""How long a deleted UID is remembered, so that a late update does not bring the object back."""
PRUNE_LIMIT = 20_000
"""How many objects one commit deletes at the end of a Sync."""


class ObjectIdentity(Value, frozen=True):
    """Names an object by kind and namespace/name. An empty UID matches any."""

    kind: str
    key: str
    uid: str = ""


@dataclass(slots=True)
class Applied:
    """What became of the objects of one Apply."""

    written: int = 0
    unchanged: int = 0
    ignored: list[tuple[KubeObject, str]] = field(default_factory=list)
    """The objects that were older than what is stored, each with the reason."""


def apply(transaction: Transaction, objects: Iterable[KubeObject]) -> Applied:
    """Write the objects that are new or changed. One with a new UID replaces the old one, which counts as deleted."""
    # A large Apply is not moved to the queue for slow requests, since every copy of the cluster must take it in anyway.
    state, applied, updater = transaction.state, Applied(), HoldUpdater(transaction)
    # An unchanged object is not written, but its resourceVersion must still rule out older ones later in the request.
    newest_unchanged: dict[str, KubeObject] = {}
    for obj in objects:
        key = keys.key_of(obj)
        transaction.reads.add(key)
        old = state.records.get(key)
        assert old is None or isinstance(old, KubeObject)
        if reason := _why_stale(transaction, newest_unchanged.get(key, old), obj):
            applied.ignored.append((obj, reason))
        elif old is not None and same_content(old, obj):
            applied.unchanged += 1
            if obj.meta.resource_version is not None:
                newest_unchanged[key] = obj
        else:
            newest_unchanged.pop(key, None)
            applied.written += 1
            if old is not None and not same_uid(old.meta.uid, obj.meta.uid):
                _add_tombstone(transaction, ObjectIdentity(old.kind, old.meta.key, old.meta.uid))
                updater.observe(old, None)
                old = None
            updater.observe(old, obj)
    updater.finish()
    return applied


def delete(transaction: Transaction, refs: Sequence[ObjectIdentity]) -> int:
    """Delete objects, and the holds of pods among them. Returns how many of the objects existed."""
    state, updater, deleted = transaction.state, HoldUpdater(transaction), 0
    for ref in refs:
        transaction.reads.add(keys.observed_key(ref.kind, ref.key))
        old = state.objects(KINDS[ref.kind]).get(ref.key)
        if old is not None and not same_uid(old.meta.uid, ref.uid):
            old = None
        holds = state.holds_of(ref.key, ref.uid) if ref.kind == Pod.kind else []
        end_holds(transaction, holds, POD_DELETED)
        if old is not None:
            updater.observe(old, None)
        _add_tombstone(transaction, ObjectIdentity(ref.kind, ref.key, ref.uid or (old.meta.uid if old else "")))
        for hold in holds:
            _add_tombstone(transaction, ObjectIdentity(ref.kind, ref.key, hold.pod.meta.uid))
        if old is not None or holds:
            deleted += 1
    updater.finish()
    return deleted


def prune(transaction: Transaction, kinds: Collection[str], listed: Collection[str], began: int) -> int:
    """Delete up to PRUNE_LIMIT objects that a Sync did not list, and return how many were deleted.

    `listed` has record keys, such as `Pod/default/web`. An object written after revision `began`, when the Sync
    started, is kept. If pods were synced, this also ends and counts the confirmed holds whose pods do not exist.
    """
    state, updater = transaction.state, HoldUpdater(transaction)
    # Other requests may share this commit, and what they wrote has no new version yet.
    just_written = state.uncommitted()

    def is_old(key: str) -> bool:
        return key not in just_written and state.versions.get(key, began + 1) <= began

    stale = [
        obj
        for kind in kinds
        for obj in state.objects(KINDS[kind]).values()
        if (key := keys.key_of(obj)) not in listed and is_old(key)
    ][:PRUNE_LIMIT]
    for obj in stale:
        updater.observe(obj, None, keep_holds=True)
    # A confirmed hold does not expire, so it would stay for ever if the deletion of its pod was missed.
    orphans = [
        hold
        for hold in (state.holds.by_id.values() if Pod.kind in kinds else ())
        if hold.phase is Phase.CONFIRMED
        and is_old(keys.hold_key(hold))
        and state.observed_pod(hold.pod.meta.key, hold.pod.meta.uid) is None
    ][: PRUNE_LIMIT - len(stale)]
    end_holds(transaction, orphans, POD_DELETED)
    updater.finish()
    return len(stale) + len(orphans)


def _why_stale(transaction: Transaction, old: KubeObject | None, new: KubeObject) -> str:
    """Why `new` must be an older version than what is known already. Empty if it may be written."""
    meta = new.meta
    if meta.uid and keys.tombstone_key(new.kind, meta.key, meta.uid) in transaction.state.records:
        return "an object with this UID was deleted in the last ten minutes; one created again has a new UID"
    if old is None:
        return ""
    stored = old.meta.resource_version
    if stored is not None and meta.resource_version is not None and meta.resource_version < stored:
        return f"its resourceVersion, {meta.resource_version}, is older than the stored one, {stored}"
    if isinstance(new, Pod) and isinstance(old, Pod) and old.node and not new.node and meta.uid == old.meta.uid != "":
        return f"it is pending, but was already observed as bound to {old.node}, and a pod never leaves its node"
    return ""


def _add_tombstone(transaction: Transaction, ref: ObjectIdentity) -> None:
    if ref.uid:
        key = keys.tombstone_key(ref.kind, ref.key, ref.uid)
        if key not in transaction.state.records:
            transaction.state.put(key, Tombstone(transaction.now + TOMBSTONE_LIFE))
