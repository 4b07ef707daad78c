"""Converts records to and from the bytes that the store keeps: the msgpack array [format version, body].

The body of a Kubernetes object is its manifest, without the fields that are never stored. Moorage's own records take
the forms in stored.py.

Those records, such as Hold and Reservation, are explained in records.py.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from moorage_server.manifests import KINDS, unpack_object
from moorage_server.manifests.stored.plain_allocations import unpack_allocation
from moorage_server.model.base import KubeObject
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.features import Feature, Features
from moorage_server.model.pods import Pod
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.state import keys, stored
from moorage_server.state.records import (
    AnswerWithoutHold,
    DomainFit,
    GangOutcome,
    HeldClaim,
    HeldRoom,
    Hold,
    MirrorStatus,
    NewestVersion,
    Outcome,
    Phase,
    Preemptors,
    Record,
    Reservation,
    Settings,
    Tombstone,
    Unreadable,
    Victim,
    VolumeBinding,
    WaitingPod,
)

K = TypeVar("K", bound=KubeObject)

FORMAT = 1
_HEADER = bytes([0x92, FORMAT])
"""How every record begins. 0x92 is msgpack's marker for an array of two items."""
_encode = msgspec.msgpack.Encoder().encode
_NO_GANG_DETAILS = stored.StoredGangDetails()


class UnreadableRecord(Exception):
    """A record is damaged, or a newer release wrote it."""

    def __init__(self, problem: str, *, damaged: bool = False) -> None:
        super().__init__(f"{problem}; run `moorage check`" if damaged else problem)
        self.problem = problem


def encode(record: Record) -> bytes:
    if isinstance(record, KubeObject):
        return _HEADER + record.packed
    return _HEADER + _encode(_STORE[type(record)](record))


def decode(key: str, value: bytes) -> Record:
    kind = key.partition("/")[0]
    if not value.startswith(_HEADER) or not (kind in KINDS or kind in _RESTORE):
        if key == keys.IMPORTING:
            raise UnreadableRecord("an import of this cluster has not finished; wait for it, or run it again")
        raise UnreadableRecord(
            f"the record {key!r} is not in format {FORMAT}, the newest that this release reads; upgrade Moorage"
        )
    body = value[len(_HEADER) :]
    try:
        if kind in KINDS:
            return unpack_object(body)
        decoder, restore = _RESTORE[kind]
        return restore(decoder.decode(body))
    except Exception as error:
        raise UnreadableRecord(f"the record {key!r} is damaged ({error})", damaged=True) from error


def _store_hold(hold: Hold) -> stored.StoredHold:
    return stored.StoredHold(
        Raw(hold.pod.packed),
        hold.node,
        hold.reservation,
        hold.phase.value,
        tuple([_store_claim(claim) for claim in hold.claims]) if hold.claims else (),
        tuple([claim.packed for claim in hold.volume_claims]) if hold.volume_claims else (),
        tuple([stored.StoredBinding(b.claim, b.volume, b.node) for b in hold.bindings]) if hold.bindings else (),
        hold.groups,
        tuple(sorted(hold.by_claim)) if hold.by_claim else (),
        hold.displaced,
        tuple([stored.StoredVictim(v.key, v.uid, v.claims) for v in hold.victims]) if hold.victims else (),
        hold.device_requests,
        hold.extra_resources,
        hold.placeholder,
        hold.planned,
        hold.replaces,
    )


def _store_claim(claim: HeldClaim) -> stored.StoredClaim:
    counters = [
        None if result.counters is None else tuple([(group, name, str(n)) for group, name, n in result.counters])
        for result in claim.allocation.results
    ]
    copy = claim.copy.packed if claim.copy else b""
    return stored.StoredClaim(
        claim.entry,
        claim.key,
        claim.allocation.text,
        claim.reserves_devices,
        tuple(counters),
        copy,
        claim.generated,
        claim.told_name,
    )


def _restore_hold(form: stored.StoredHold) -> Hold:
    return Hold(
        _unpack(bytes(form.pod), Pod),
        form.node,
        form.reservation,
        Phase(form.phase),
        tuple(map(_restore_claim, form.claims)),
        tuple(_unpack(packed, PersistentVolumeClaim) for packed in form.volume_claims),
        tuple([VolumeBinding(b.claim, b.volume, b.node) for b in form.bindings]) if form.bindings else (),
        form.groups,
        frozenset(form.by_claim),
        form.displaced,
        tuple([Victim(v.key, v.uid, v.claims) for v in form.victims]) if form.victims else (),
        form.device_requests,
        form.extra_resources,
        form.placeholder,
        form.planned,
        form.replaces,
    )


def _restore_claim(form: stored.StoredClaim) -> HeldClaim:
    claim = restore_claim_without_copy(form)
    return replace(claim, copy=_unpack(form.copy, ResourceClaim)) if form.copy else claim


def restore_claim_without_copy(form: stored.StoredClaim) -> HeldClaim:
    counters = [
        tuple([(group, name, int(amount)) for group, name, amount in each]) if each else None if each is None else ()
        for each in form.counters
    ]
    allocation = unpack_allocation(form.allocation, counters)
    return HeldClaim(form.entry, form.key, allocation, form.keeps, None, form.generated, form.told_name)


def _unpack(packed: bytes, kind: type[K]) -> K:
    obj = unpack_object(packed)
    if not isinstance(obj, kind):
        raise TypeError(f"a {obj.kind} is stored in place of a {kind.kind}")
    return obj


def _store_reservation(reservation: Reservation) -> stored.StoredReservation:
    answers = [
        stored.StoredAnswer(a.position, a.key, a.uid, a.outcome.value, a.node, a.message)
        for a in reservation.other_answers
    ]
    gangs = [
        stored.StoredGang(g.pod_group, g.placed, g.needed, g.fitted, g.domain, g.topology_key)
        for g in reservation.gangs
    ]
    details = tuple(map(_store_gang_details, reservation.gangs))
    return stored.StoredReservation(
        id=reservation.id,
        holds=reservation.holds,
        history=reservation.history,
        deadline=reservation.deadline,
        revision=reservation.revision,
        owner=reservation.owner,
        request_id=reservation.request_id,
        digest=reservation.digest,
        unheld_details=tuple(
            [
                (a.position, a.reservation, a.preemption_cannot_help)
                for a in reservation.other_answers
                if a.reservation or a.preemption_cannot_help
            ]
        ),
        unheld=tuple(answers),
        details=reservation.details,
        gangs=tuple(gangs),
        judged_at=reservation.decided_at,
        expired=reservation.expired,
        given_up=reservation.given_up,
        ending=reservation.end_cause,
        forget_at=reservation.forget_at,
        gang_details=details if any(each != _NO_GANG_DETAILS for each in details) else (),
    )


def _store_gang_details(gang: GangOutcome) -> stored.StoredGangDetails:
    closest = tuple((fit.domain, fit.fitted, fit.lacking) for fit in gang.closest)
    return stored.StoredGangDetails(gang.name, gang.message, gang.domains_used, gang.proven_best, closest)


def _restore_gang(form: stored.StoredGang, details: stored.StoredGangDetails) -> GangOutcome:
    return GangOutcome(
        form.pod_group,
        form.placed,
        form.needed,
        form.fitted,
        form.domain,
        form.topology_key,
        details.name,
        details.message,
        details.domains_used,
        details.proven_best,
        tuple(DomainFit(*fit) for fit in details.closest),
    )


def _restore_reservation(form: stored.StoredReservation) -> Reservation:
    details = {each[0]: each[1:] for each in form.unheld_details}
    answers = [
        AnswerWithoutHold(
            a.position, a.key, a.uid, Outcome(a.outcome), a.node, a.message, *details.get(a.position, ("", False))
        )
        for a in form.unheld
    ]
    gangs = map(_restore_gang, form.gangs, form.gang_details or repeat(_NO_GANG_DETAILS))
    return Reservation(
        id=form.id,
        holds=form.holds,
        history=form.history,
        deadline=form.deadline,
        revision=form.revision,
        owner=form.owner,
        request_id=form.request_id,
        digest=form.digest,
        other_answers=tuple(answers),
        details=form.details,
        gangs=tuple(gangs),
        decided_at=form.judged_at,
        expired=form.expired,
        given_up=form.given_up,
        end_cause=form.ending,
        forget_at=form.forget_at,
    )


def _store_held_room(room: HeldRoom) -> stored.StoredHeldRoom:
    pods = [stored.StoredWaitingPod(p.key, p.uid, p.node, p.copy.packed if p.copy else b"") for p in room.pods]
    return stored.StoredHeldRoom(
        room.name,
        room.workload,
        room.queue,
        room.priority,
        tuple(pods),
        tuple([(flavor, resource, str(amount)) for flavor, resource, amount in room.quota]),
        room.borrows,
        room.expected_start,
        room.searched_at,
        room.deadline,
        room.forget_at,
        room.turn,
        room.free_nodes,
        room.staying_pods,
    )


def _restore_held_room(form: stored.StoredHeldRoom) -> HeldRoom:
    return HeldRoom(
        form.name,
        form.workload,
        form.queue,
        form.priority,
        tuple([WaitingPod(p.key, p.uid, p.node, _unpack(p.copy, Pod) if p.copy else None) for p in form.pods]),
        tuple([(flavor, resource, int(amount)) for flavor, resource, amount in form.quota]),
        form.borrows,
        form.expected_start,
        form.searched_at,
        form.deadline,
        form.forget_at,
        form.turn,
        form.free_nodes,
        form.staying_pods,
    )


def _store_settings(settings: Settings) -> stored.StoredSettings:
    disabled = tuple(sorted(feature.value for feature in settings.features.disabled))
    features = stored.StoredFeatures(disabled) if disabled else None
    return stored.StoredSettings(
        features,
        settings.mirrored,
        settings.mirrored_kinds,
        settings.silence_limit,
        settings.kubernetes_minor,
        settings.mirror_enforces_queues,
        settings.fair_sharing,
    )


def _restore_settings(form: stored.StoredSettings) -> Settings:
    disabled = frozenset(map(Feature, form.features.disabled if form.features else ()))
    return Settings(
        Features(disabled),
        form.mirrored,
        form.mirrored_kinds,
        form.silence_limit,
        form.kubernetes_minor,
        form.mirror_enforces_queues,
        form.fair_sharing,
    )


def _store_mirror_status(status: MirrorStatus) -> stored.StoredMirrorStatus:
    return stored.StoredMirrorStatus(tuple(sorted(status.synced_kinds)), status.heard_at, status.lag)


def _restore_mirror_status(form: stored.StoredMirrorStatus) -> MirrorStatus:
    return MirrorStatus(frozenset(form.synced_kinds), form.heard_at, form.lag)


def _store_unreadable(record: Unreadable) -> stored.StoredUnreadable:
    return stored.StoredUnreadable(
        record.kind,
        record.key,
        record.uid,
        record.problem,
        record.node,
        record.pools,
        record.references,
        record.domains,
    )


def _restore_unreadable(form: stored.StoredUnreadable) -> Unreadable:
    return Unreadable(form.kind, form.key, form.uid, form.problem, form.node, form.pools, form.references, form.domains)


_STORE: dict[type, Callable[[Any], msgspec.Struct]] = {
    Hold: _store_hold,
    Reservation: _store_reservation,
    HeldRoom: _store_held_room,
    Preemptors: lambda preemptors: stored.StoredPreemptors(preemptors.chain_lengths),
    Tombstone: lambda tombstone: stored.StoredTombstone(tombstone.forget_at, tombstone.last_version),
    NewestVersion: lambda version: stored.StoredVersion(version.resource_version),
    Unreadable: _store_unreadable,
    Settings: _store_settings,
    MirrorStatus: _store_mirror_status,
}
_RESTORE: dict[str, tuple[Decoder[Any], Callable[[Any], Record]]] = {
    keys.HOLD: (Decoder(stored.StoredHold), _restore_hold),
    keys.RESERVATION: (Decoder(stored.StoredReservation), _restore_reservation),
    keys.HELD_ROOM: (Decoder(stored.StoredHeldRoom), _restore_held_room),
    keys.PREEMPTORS: (Decoder(stored.StoredPreemptors), lambda form: Preemptors(form.chain_lengths)),
    keys.TOMBSTONE: (Decoder(stored.StoredTombstone), lambda form: Tombstone(form.forget_at, form.last_version)),
    keys.VERSION: (Decoder(stored.StoredVersion), lambda form: NewestVersion(form.resource_version)),
    keys.UNREADABLE: (Decoder(stored.StoredUnreadable), _restore_unreadable),
    keys.split_key(keys.SETTINGS)[0]: (Decoder(stored.StoredSettings), _restore_settings),
    keys.split_key(keys.MIRROR_STATUS)[0]: (Decoder(stored.StoredMirrorStatus), _restore_mirror_status),
}
"""The decoder of a stored form and the function that makes a record of it, by the type that begins the record's key."""
