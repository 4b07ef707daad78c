"""Reads stored records, and of a bound pod or a hold just what it uses of its node, if that is enough.

A hold is the room that Reserve keeps for one pod until it is bound. A pod's outline is the part of it that affects
where other pods may go, as manifests/stored/pod_outlines.py explains. Outlines are worked out from the records and
never stored, so no release depends on what another one derived.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal

import zstandard
from msgspec import Struct
from msgspec.msgpack import Decoder

from moorage_server.manifests.fields import pack
from moorage_server.manifests.stored.fields import MAX_KEY_BYTES
from moorage_server.manifests.stored.pod_outlines import OutlineFields, make_anonymous, read_outline
from moorage_server.model.caching import BoundedCache
from moorage_server.model.pods import Pod
from moorage_server.state import codec, keys, stored
from moorage_server.state.records import HeldClaim, Record

POD_PREFIX = f"{Pod.kind}/"
HOLD_PREFIX = f"{keys.HOLD}/"

_BLOCK_RECORDS = 64
"""How many records are compressed together. Reading one of them unpacks them all."""
_MAX_CACHED_OUTLINES = 16384


class OutlinedPod(Struct, gc=False):
    """A bound pod or a hold whose record has not been decoded. Replicas share it, so it must not be changed."""

    key: str
    """The key of its record."""
    outline: Pod
    node: str
    data: bytes
    """The stored value of its record or, if `position` is set, a compressed block of values."""
    reservation: str | None = None
    """None for a bound pod."""
    claims: tuple[HeldClaim, ...] = ()
    """A hold's claims, without their copies."""
    position: int | None = None

    def counts_like(self, other: OutlinedPod) -> bool:
        """Whether the two take the same of the same node."""
        same_place = (other.node, other.reservation, other.claims) == (self.node, self.reservation, self.claims)
        return same_place and other.outline is self.outline

    def decode(self) -> Record:
        """Raises UnreadableRecord."""
        return codec.decode(self.key, self.data if self.position is None else _values_in(self.data)[self.position])


StoredRecord = Record | OutlinedPod


class _OrdinaryHold(Struct, gc=False, forbid_unknown_fields=True):
    """A StoredHold that is leased or confirmed. One with any other field, such as victims, does not fit this."""

    pod: OutlineFields
    node: str
    reservation: str
    phase: Literal[1, 2] = 1
    claims: tuple[stored.StoredClaim, ...] = ()


# A stored value is the array [format version, body].
_decode_pod = Decoder(tuple[Literal[1], OutlineFields]).decode
_decode_hold = Decoder(tuple[Literal[1], _OrdinaryHold]).decode
_decode_values = Decoder(list[bytes]).decode


class RecordReader:
    """Turns stored values into what `ClusterState.put_stored` takes."""

    def __init__(self, accepts_outline: Callable[[Pod], bool]) -> None:
        self._accepts_outline = accepts_outline
        self._outlines: BoundedCache[bytes, Pod | Literal[False]] = BoundedCache(_MAX_CACHED_OUTLINES)
        """By the anonymous fields. False if such pods must be decoded."""

    def read(self, key: str, value: bytes) -> StoredRecord:
        """Raises UnreadableRecord."""
        try:
            if key.startswith(POD_PREFIX):
                fields = _decode_pod(value)[1]
                if (node := fields.spec.node_name) and (outline := self._outline(fields, False)):
                    return OutlinedPod(key, outline, node, value)
            elif key.startswith(HOLD_PREFIX):
                hold = _decode_hold(value)[1]
                if outline := self._outline(hold.pod, True):
                    claims = tuple(map(codec.restore_claim_without_copy, hold.claims)) if hold.claims else ()
                    return OutlinedPod(key, outline, hold.node, value, hold.reservation, claims)
        except Exception:
            # The record is unusual or damaged, and decoding it tells which.
            return codec.decode(key, value)
        return codec.decode(key, value)

    def read_page(self, record_keys: Iterable[str], values: Iterable[bytes]) -> list[StoredRecord]:
        """Read records that are being loaded. Most of their pods will never be decoded, so those are compressed."""
        records = list(map(self.read, record_keys, values))
        pods = [record for record in records if type(record) is OutlinedPod]
        compress = zstandard.ZstdCompressor(level=1).compress
        for start in range(0, len(pods), _BLOCK_RECORDS):
            in_block = pods[start : start + _BLOCK_RECORDS]
            # The copy is needed because the compressor's result keeps the memory for the worst case.
            block = bytes(memoryview(compress(pack([pod.data for pod in in_block]))))
            for position, pod in enumerate(in_block):
                pod.data, pod.position = block, position
        return records

    def _outline(self, fields: OutlineFields, held: bool) -> Pod | Literal[False]:
        if not make_anonymous(fields, held):
            return False
        cache_key = pack(fields)
        if (outline := self._outlines.get(cache_key)) is None:
            pod = read_outline(fields)
            # Such pods take nothing of their node, or something else than their `requests`.
            unusual = pod.finished or pod.older_requests or pod.extended_by_claim
            outline = pod if not unusual and self._accepts_outline(pod) else False
            if len(cache_key) <= MAX_KEY_BYTES:
                self._outlines.remember(cache_key, outline)
        return outline


@lru_cache(maxsize=4)
def _values_in(block: bytes) -> list[bytes]:
    return _decode_values(zstandard.decompress(block))
