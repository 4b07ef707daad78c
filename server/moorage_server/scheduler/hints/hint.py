"""A commit's queueing hint, and its form in the store's log."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

import msgspec


class Event(IntEnum):
    """A kind of change that can resolve some reasons for a refusal. The numbers are part of the stored format."""

    UNKNOWN = 0
    """Anything may have happened, on any node."""
    OTHER = 1
    """A node, a ResourceSlice or any configuration has changed, which may resolve any reason."""
    ROOM_FREED = 2
    POD_PLACED = 3
    POD_RELABELLED = 4
    """A placed pod has other labels, or has begun to terminate."""
    GANG_CHANGED = 5
    """A pod that may be a member of a gang has come, gone or changed its annotations."""
    OBJECT_AVAILABLE = 6
    """An object that pods refer to has been created, or a claim may accept another consumer."""
    CLAIM_ALLOCATED = 7
    """Something other than Moorage has allocated a claim that a pending pod may use."""
    VOLUMES_CHANGED = 8


class Hint(msgspec.Struct, array_like=True):
    events: set[int] = set()
    nodes: set[str] = set()
    """The nodes that have gained room."""
    pools: set[tuple[str, str]] = set()
    """The driver and name of each resource pool that has gained free devices."""

    def add(self, event: Event, node: str = "") -> None:
        self.events.add(event)
        if node:
            self.nodes.add(node)

    def including(self, notes: Iterable[str]) -> Hint:
        """Add these encoded hints to this one, and return it."""
        for other in map(_decode_note, set(notes)):
            self.events |= other.events
            self.nodes |= other.nodes
            self.pools |= other.pools
        return self


_decode = msgspec.json.Decoder(Hint).decode


def encode(hint: Hint) -> str:
    return msgspec.json.encode(hint).decode()


def _decode_note(note: str) -> Hint:
    """A commit without a hint, as by an import or an older release, may have done anything."""
    return _decode(note) if note else Hint({Event.UNKNOWN})
