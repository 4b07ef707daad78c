"""A cluster's records, sorted by type and nothing more. An audit must not share a mistake with a replica's indexes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar, cast

from moorage_server.model.base import KubeObject
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, MirrorStatus, Record, Reservation, Settings

K = TypeVar("K", bound=KubeObject)


class Contents:
    def __init__(self) -> None:
        self.holds: list[Hold] = []
        self.reservations: dict[str, Reservation] = {}
        self._objects: defaultdict[str, dict[str, KubeObject]] = defaultdict(dict)

    def add(self, record: Record) -> None:
        if isinstance(record, KubeObject):
            self._objects[record.kind][record.meta.key] = record
        elif isinstance(record, Hold):
            self.holds.append(record)
        elif isinstance(record, Reservation):
            self.reservations[record.id] = record

    def objects(self, kind: type[K]) -> Mapping[str, K]:
        return cast("Mapping[str, K]", self._objects[kind.kind])


def read_record(key: str, value: bytes) -> Record:
    """Raises UnreadableRecord, also for a record that stands under another's key."""
    record = codec.decode(key, value)
    if key != (own := _key_of(record) or key):
        raise codec.UnreadableRecord(f"the record {key!r} is damaged: it holds what belongs under {own!r}")
    return record


def _key_of(record: Record) -> str | None:
    if isinstance(record, KubeObject):
        return keys.key_of(record)
    if isinstance(record, Hold):
        return keys.hold_key(record)
    if isinstance(record, Reservation):
        return keys.reservation_key(record.id)
    if isinstance(record, Settings):
        return keys.SETTINGS
    return keys.MIRROR_STATUS if isinstance(record, MirrorStatus) else None
