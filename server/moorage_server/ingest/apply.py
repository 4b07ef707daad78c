"""Writes and deletes the Kubernetes objects that callers report through Apply, Delete and Sync.

An object is accepted even if it overfills a node, because Kubernetes already has it. Only an outdated version is
ignored. A hold (room that Reserve keeps for a pod) that no longer fits is marked as displaced in the same commit.

Up to three records describe one object: the object itself, an Unreadable record if it could not be read, and a
NewestVersion record if its resourceVersion is newer than the stored object's. That last one keeps an update that
changes nothing else, such as a node's heartbeat, from conflicting with placements and from reaching watchers. A
tombstone remembers that a UID was deleted. A revision is the number of a commit in the store.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from moorage_server.ingest.hold_updates import POD_DELETED, HoldUpdater
from moorage_server.ingest.unreadable import FencedObject
from moorage_server.manifests import KINDS, same_content
from moorage_server.model.base import KubeObject, Meta, Value, same_uid
from moorage_server.model.pods import Pod
from moorage_server.reservations.leases import SECOND, end_holds
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import NewestVersion, Phase, Tombstone, Unreadable
from moorage_server.state.transaction import Transaction

TOMBSTONE_LIFE = 600 * SECOND
"""How long a deleted UID is remembered, so that a late update does not bring the object back."""
PRUNE_LIMIT = 20_000
"""How many objects one commit deletes at the end of a Sync."""

ReportedObject = KubeObject | FencedObject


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
    ignored: list[tuple[ReportedObject, str]] = field(default_factory=list)
    """The objects that were older than what is stored, each with the reason."""
    accepted: set[str] = field(default_factory=set)
    """The record keys of the others."""
    unreadable: list[Unreadable] = field(default_factory=list)


@dataclass(slots=True)
class Listing:
    """How far a Sync has come."""

    began: int
    """The revision at which it began."""
    listed: set[str] = field(default_factory=set)
    """The record keys, such as `Pod/default/web`, of the objects that its pages have had."""


class _BeforeSync:
    """Tells which records were last written before a Sync began. Its list is newer than those, whatever they say."""

    def __init__(self, state: ClusterState, listing: Listing) -> None:
        self._versions, self._listing = state.versions, listing
        # Other requests may share this commit, and what they wrote has no new version yet.
        self._just_written = state.uncommitted()

    def record_predates_sync(self, key: str) -> bool:
        return key not in self._just_written and self._versions.get(key, 0) <= self._listing.began

    def object_predates_sync(self, key: str) -> bool:
        """Whether all that is known of an object is from before the Sync, which has not listed it yet."""
        records = (key, keys.version_key(key), keys.unreadable_key(key))
        return key not in self._listing.listed and all(map(self.record_predates_sync, records))


def apply(transaction: Transaction, objects: Iterable[ReportedObject], listing: Listing | None = None) -> Applied:
    """Write the objects that are new or changed. One with a new UID replaces the old one, which counts as deleted.

    `listing` is given if the objects are a page of a Sync.
    """
    # A large Apply is not moved to the queue for slow requests, since every copy of the cluster must take it in anyway.
    state, applied, updater = transaction.state, Applied(), HoldUpdater(transaction)
    before_sync = _BeforeSync(state, listing) if listing else None
    for reported in objects:
        meta = reported.meta
        key = keys.observed_key(reported.kind, meta.key)
        tombstone = keys.tombstone_key(reported.kind, meta.key, meta.uid)
        transaction.reads.add(keys.version_key(key))
        sync_wins_over = before_sync if key not in applied.accepted else None
        reason = ""
        if tombstone in state.records and not (sync_wins_over and sync_wins_over.record_predates_sync(tombstone)):
            reason = _why_deleted(state, tombstone, meta)
        if not reason and not (sync_wins_over and sync_wins_over.object_predates_sync(key)):
            reason = _why_older(state, key, reported)
        if reason:
            applied.ignored.append((reported, reason))
            continue
        applied.accepted.add(key)
        state.put(tombstone, None)
        if _write(transaction, updater, key, reported):
            applied.written += 1
        else:
            applied.unchanged += 1
        if isinstance(reported, FencedObject):
            applied.unreadable.append(reported.record)
    updater.finish()
    return applied


def delete(transaction: Transaction, refs: Sequence[ObjectIdentity]) -> int:
    """Delete objects, and the holds of pods among them. Returns how many of the objects existed."""
    state, updater, deleted = transaction.state, HoldUpdater(transaction), 0
    for ref in refs:
        key = keys.observed_key(ref.kind, ref.key)
        transaction.reads.update((key, keys.version_key(key)))
        uid = _known_uid(state, key)
        exists = uid is not None and same_uid(uid, ref.uid)
        holds = state.holds_of(ref.key, ref.uid) if ref.kind == Pod.kind else []
        for hold in holds:
            updater.pod_gone(hold, POD_DELETED)
        if exists:
            _remove(state, updater, key)
        _add_tombstone(transaction, ObjectIdentity(ref.kind, ref.key, ref.uid or uid or ""))
        for hold in holds:
            _add_tombstone(transaction, ObjectIdentity(ref.kind, ref.key, hold.pod.meta.uid))
        if exists or holds:
            deleted += 1
    updater.finish()
    return deleted


def prune(transaction: Transaction, kinds: Collection[str], listing: Listing) -> int:
    """Delete up to PRUNE_LIMIT objects that a Sync did not list, and return how many were deleted.

    An object written since the Sync began is kept. If pods were synced, this also ends and counts the confirmed holds
    whose pods do not exist.
    """
    state, updater = transaction.state, HoldUpdater(transaction)
    before_sync = _BeforeSync(state, listing)
    known = [keys.key_of(obj) for kind in kinds for obj in state.objects(KINDS[kind]).values()]
    known += [key for key, record in state.unreadable.items() if record.kind in kinds and key not in state.records]
    stale = [key for key in known if key not in listing.listed and before_sync.object_predates_sync(key)][:PRUNE_LIMIT]
    for key in stale:
        # Nobody reported the deletion, so only the updates that are no newer than the stored one are ruled out.
        if version := _known_version(state, key):
            _add_tombstone(transaction, ObjectIdentity(*keys.split_key(key), _known_uid(state, key) or ""), version)
        _remove(state, updater, key, keep_holds=True)
    # A confirmed hold does not expire, so it would stay for ever if the deletion of its pod was missed.
    orphans = [
        hold
        for hold in (state.holds.by_id.values() if Pod.kind in kinds else ())
        if hold.phase is Phase.CONFIRMED
        and before_sync.record_predates_sync(keys.hold_key(hold))
        and state.observed_pod(hold.pod.meta.key, hold.pod.meta.uid) is None
    ][: PRUNE_LIMIT - len(stale)]
    end_holds(transaction, orphans, POD_DELETED)
    updater.finish()
    return len(stale) + len(orphans)


def _write(transaction: Transaction, updater: HoldUpdater, key: str, reported: ReportedObject) -> bool:
    """Store an accepted object. Returns False if at most its resourceVersion is newer."""
    state, meta = transaction.state, reported.meta
    new, unreadable = _readable_part(reported), reported.record if isinstance(reported, FencedObject) else None
    uid = _known_uid(state, key)
    if uid is not None and not same_uid(uid, meta.uid):
        _add_tombstone(transaction, ObjectIdentity(reported.kind, meta.key, uid))
        _remove(state, updater, key)
    old, known, version = _stored(state, key), _known_version(state, key), meta.resource_version
    # After a restore the whole object is written, so that it does not keep a resourceVersion from the lost history.
    went_back = version is not None and known is not None and version < known
    same = old is new or (old is not None and new is not None and not went_back and same_content(old, new))
    changed = not same or unreadable != state.unreadable.get(key)
    if not same:
        updater.observe(old, new)
    if unreadable != state.unreadable.get(key):
        updater.observe_unreadable(key, unreadable)
    if changed or version not in (None, known):
        stored = old if same else new
        in_object = version is None or (stored is not None and stored.meta.resource_version == version)
        state.put(keys.version_key(key), None if in_object or version is None else NewestVersion(version))
    return changed


def _remove(state: ClusterState, updater: HoldUpdater, key: str, *, keep_holds: bool = False) -> None:
    if old := _stored(state, key):
        updater.observe(old, None, keep_holds=keep_holds)
    if key in state.unreadable:
        updater.observe_unreadable(key, None)
    state.put(keys.version_key(key), None)


def _why_deleted(state: ClusterState, tombstone_key: str, meta: Meta) -> str:
    tombstone = state.records[tombstone_key]
    assert isinstance(tombstone, Tombstone)
    if 0 < tombstone.last_version < (meta.resource_version or 0):
        return ""
    return "an object with this UID was deleted in the last ten minutes; one created again has a new UID"


def _why_older(state: ClusterState, key: str, reported: ReportedObject) -> str:
    """Why a reported object must be an older version than what is known already. Empty if it may be written."""
    meta, known = reported.meta, _known_version(state, key)
    if known is not None and meta.resource_version is not None and meta.resource_version < known:
        return f"its resourceVersion, {meta.resource_version}, is older than the stored one, {known}"
    old, new = _stored(state, key), _readable_part(reported)
    if isinstance(new, Pod) and isinstance(old, Pod) and old.node and not new.node and meta.uid == old.meta.uid != "":
        return f"it is pending, but was already observed as bound to {old.node}, and a pod never leaves its node"
    return ""


def _readable_part(reported: ReportedObject) -> KubeObject | None:
    return reported.readable_part if isinstance(reported, FencedObject) else reported


def _stored(state: ClusterState, key: str) -> KubeObject | None:
    record = state.records.get(key)
    assert record is None or isinstance(record, KubeObject)
    return record


def _known_uid(state: ClusterState, key: str) -> str | None:
    """The UID of the object with this record key, whether or not it could be read. None if there is no such object."""
    if unreadable := state.unreadable.get(key):
        return unreadable.uid
    return obj.meta.uid if (obj := _stored(state, key)) else None


def _known_version(state: ClusterState, key: str) -> int | None:
    if isinstance(newest := state.records.get(keys.version_key(key)), NewestVersion):
        return newest.resource_version
    return obj.meta.resource_version if (obj := _stored(state, key)) else None


def _add_tombstone(transaction: Transaction, ref: ObjectIdentity, last_version: int = 0) -> None:
    """An existing tombstone is written again, since a Sync that began after it was written would overrule it."""
    if ref.uid:
        tombstone = Tombstone(transaction.now + TOMBSTONE_LIFE, last_version)
        transaction.state.put(keys.tombstone_key(ref.kind, ref.key, ref.uid), tombstone)
