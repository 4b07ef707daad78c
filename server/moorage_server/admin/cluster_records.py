"""A cluster's stored records, decoded and sorted by type, for `moorage check`.

It deliberately does not use the server's `ClusterState`, so that a bug in those indexes cannot hide from the check.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar, cast

from moorage_server.model.base import KubeObject
from moorage_server.model.features import NEWEST_MINOR
from moorage_server.model.nodes import Node
from moorage_server.state import codec, keys
from moorage_server.state.records import HeldRoom, Hold, MirrorStatus, Record, Reservation, Settings

K = TypeVar("K", bound=KubeObject)


class ClusterRecords:
    """The stored Kubernetes objects, and Moorage's own holds (what is reserved for one pod) and reservations."""

    def __init__(self) -> None:
        self.holds: list[Hold] = []
        self.reservations: dict[str, Reservation] = {}
        self._settings = Settings()
        self._objects: defaultdict[str, dict[str, KubeObject]] = defaultdict(dict)

    def add(self, record: Record) -> None:
        if isinstance(record, KubeObject):
            self._objects[record.kind][record.meta.key] = record
        elif isinstance(record, Hold):
            self.holds.append(record)
        elif isinstance(record, Reservation):
            self.reservations[record.id] = record
        elif isinstance(record, Settings):
            self._settings = record

    def kubernetes_minor(self) -> int:
        """The cluster's release: the configured one, or else that of its newest kubelet."""
        newest_kubelet = max((node.kubelet_minor for node in self.objects(Node).values()), default=0)
        return self._settings.kubernetes_minor or newest_kubelet or NEWEST_MINOR

    def objects(self, kind: type[K]) -> Mapping[str, K]:
        """The objects of one kind, by namespace/name."""
        return cast("Mapping[str, K]", self._objects[kind.kind])


def read_record(key: str, value: bytes) -> Record:
    """Decode a stored record. Raises UnreadableRecord if it is damaged, or is stored under the wrong key."""
    record = codec.decode(key, value)
    expected = _expected_key(record)
    if expected is not None and expected != key:
        raise codec.UnreadableRecord(f"the record {key!r} is damaged: it holds what belongs under {expected!r}")
    return record


def _expected_key(record: Record) -> str | None:
    if isinstance(record, KubeObject):
        return keys.key_of(record)
    if isinstance(record, Hold):
        return keys.hold_key(record)
    if isinstance(record, Reservation):
        return keys.reservation_key(record.id)
    if isinstance(record, HeldRoom):
        return keys.held_room_key(record)
    if isinstance(record, Settings):
        return keys.SETTINGS
    return keys.MIRROR_STATUS if isinstance(record, MirrorStatus) else None
