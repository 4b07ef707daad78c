"""Records as the store keeps them: the msgpack array [format version, body].

An observed object's body is its scrubbed manifest. Field names here and in records.py are part of the stored format.
"""

from __future__ import annotations

from typing import TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from moorage_server.cluster import keys
from moorage_server.cluster.records import (
    HeldClaim,
    Hold,
    MirrorStatus,
    Phase,
    Record,
    Reservation,
    Settings,
    Tombstone,
    Victim,
    VolumeBinding,
)
from moorage_server.model.base import KubeObject
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.pods import Pod
from moorage_server.model.reading import KINDS, read_allocation, unpack_object
from moorage_server.model.storage import PersistentVolumeClaim

K = TypeVar("K", bound=KubeObject)

FORMAT = 1
_HEADER = bytes([0x92, FORMAT])


class UnreadableRecord(Exception):
    """A record is damaged, or a newer release wrote it."""


class _StoredClaim(msgspec.Struct, omit_defaults=True, gc=False):
    entry: str
    key: str
    allocation: bytes
    keeps: bool = True
    counters: tuple[tuple[tuple[str, str, str], ...] | None, ...] = ()
    """For each result. Amounts are text, because nano-units overflow msgpack's integers."""
    copy: bytes = b""
    generated: bool = False
    told_name: str = ""


class _StoredHold(msgspec.Struct, omit_defaults=True, gc=False):
    pod: Raw
    node: str
    reservation: str
    phase: Phase = Phase.LEASED
    claims: tuple[_StoredClaim, ...] = ()
    volume_claims: tuple[bytes, ...] = ()
    bindings: tuple[VolumeBinding, ...] = ()
    groups: str = ""
    by_claim: tuple[str, ...] = ()
    displaced: str = ""
    victims: tuple[Victim, ...] = ()


_encode = msgspec.msgpack.Encoder().encode
_decode_hold = msgspec.msgpack.Decoder(_StoredHold).decode
_PLAIN: dict[str, msgspec.msgpack.Decoder[Record]] = {
    kind.__name__: msgspec.msgpack.Decoder(kind) for kind in (Reservation, Tombstone, Settings, MirrorStatus)
}


def encode(record: Record) -> bytes:
    if isinstance(record, Hold):
        return _HEADER + _encode(_store_hold(record))
    return _HEADER + (record.packed if isinstance(record, KubeObject) else _encode(record))


def decode(key: str, value: bytes) -> Record:
    kind = key.partition("/")[0]
    if not value.startswith(_HEADER) or not (kind in KINDS or kind in _PLAIN or kind == keys.HOLD):
        if key == keys.IMPORTING:
            raise UnreadableRecord("an import of this cluster has not finished; wait for it, or run it again")
        raise UnreadableRecord(
            f"the record {key!r} is not in format {FORMAT}, the newest that this release reads; upgrade Moorage"
        )
    body = value[len(_HEADER) :]
    try:
        if kind in KINDS:
            return unpack_object(body)
        return _restore_hold(_decode_hold(body)) if kind == keys.HOLD else _PLAIN[kind].decode(body)
    except Exception as error:
        raise UnreadableRecord(f"the record {key!r} is damaged ({error}); run `moorage check`") from error


def _store_hold(hold: Hold) -> _StoredHold:
    return _StoredHold(
        Raw(hold.pod.packed),
        hold.node,
        hold.reservation,
        hold.phase,
        tuple([_store_claim(claim) for claim in hold.claims]) if hold.claims else (),
        tuple([claim.packed for claim in hold.volume_claims]) if hold.volume_claims else (),
        hold.bindings,
        hold.groups,
        tuple(sorted(hold.by_claim)) if hold.by_claim else (),
        hold.displaced,
        hold.victims,
    )


def _store_claim(claim: HeldClaim) -> _StoredClaim:
    counters = [
        None if result.counters is None else tuple([(group, name, str(n)) for group, name, n in result.counters])
        for result in claim.allocation.results
    ]
    copy = claim.copy.packed if claim.copy else b""
    return _StoredClaim(
        claim.entry,
        claim.key,
        claim.allocation.text,
        claim.keeps,
        tuple(counters),
        copy,
        claim.generated,
        claim.told_name,
    )


def _restore_hold(stored: _StoredHold) -> Hold:
    return Hold(
        _unpack(bytes(stored.pod), Pod),
        stored.node,
        stored.reservation,
        stored.phase,
        tuple(map(_restore_claim, stored.claims)),
        tuple(_unpack(packed, PersistentVolumeClaim) for packed in stored.volume_claims),
        stored.bindings,
        stored.groups,
        frozenset(stored.by_claim),
        stored.displaced,
        stored.victims,
    )


def _restore_claim(stored: _StoredClaim) -> HeldClaim:
    allocation = read_allocation(msgspec.json.decode(stored.allocation))
    results = tuple(
        result if drawn is None else replace(result, counters=tuple((g, name, int(n)) for g, name, n in drawn))
        for result, drawn in zip(allocation.results, stored.counters, strict=True)
    )
    allocation = replace(allocation, results=results, text=stored.allocation)
    copy = _unpack(stored.copy, ResourceClaim) if stored.copy else None
    return HeldClaim(stored.entry, stored.key, allocation, stored.keeps, copy, stored.generated, stored.told_name)


def _unpack(packed: bytes, kind: type[K]) -> K:
    obj = unpack_object(packed)
    if not isinstance(obj, kind):
        raise TypeError(f"a {obj.kind} stands where a {kind.kind} should")
    return obj
