"""Finds the pods and holds of each gang, and writes the conflict key by which racing workers notice each other.

A hold is the room that Reserve keeps for a pod. A placeholder is a hold for a pod that does not exist yet, and its slot
says which pods may take it over.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.markings.base import GangId
from moorage_server.plugins.gangs.markings.registry import gang_ids, is_marked, slot_of
from moorage_server.plugins.gangs.members import counted_member
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.index import Index
from moorage_server.state.records import Hold


class MemberIndex(Index):
    record_types = (Pod, Hold)

    def __init__(self) -> None:
        self._records: dict[Hashable, dict[str, Any]] = {}
        """By GangId, and then by pod key or hold id."""
        self.placeholders: dict[Hashable, dict[str, Hold]] = {}
        """By slot, and then by hold id."""

    def records_of(self, gang: GangId) -> Iterable[Pod | Hold]:
        """The gang's pods, in whatever phase, and its holds."""
        return self._records.get(gang, {}).values()

    def put(self, old: Any, new: Any) -> None:
        if old is not None and is_marked(pod := old if isinstance(old, Pod) else old.pod):
            for table, key, name in self._entries(old, pod):
                del table[key][name]
                if not table[key]:
                    del table[key]
        if new is not None and is_marked(pod := new if isinstance(new, Pod) else new.pod):
            for table, key, name in self._entries(new, pod):
                table.setdefault(key, {})[name] = new

    def accepts_outline(self, outline: Pod) -> bool:
        return not is_marked(outline)

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """A member that arrives may fix the gang's domain. One that leaves is noticed by its own pod's key."""
        if new is None or not is_marked(new if isinstance(new, Pod) else new.pod):
            return
        if (member := counted_member(new)) is not None:
            before = counted_member(old)
            known = gang_ids(before.pod) if before and before.node == member.node else []
            write_set.announced.update(gang.conflict_key for gang in gang_ids(member.pod) if gang not in known)

    def _entries(self, record: Pod | Hold, pod: Pod) -> list[tuple[dict[Hashable, dict[str, Any]], Hashable, str]]:
        """Where a record is filed: the table, and its two keys there."""
        name = record.id if isinstance(record, Hold) else pod.meta.key
        entries: list[tuple[dict[Hashable, dict[str, Any]], Hashable, str]]
        entries = [(self._records, gang, name) for gang in gang_ids(pod)]
        if isinstance(record, Hold) and record.placeholder and not record.planned:
            entries.append((self.placeholders, slot_of(pod), name))
        return entries
