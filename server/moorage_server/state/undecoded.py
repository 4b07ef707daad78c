"""Keeps the records of bound pods and holds as the store gave them, until something reads them.

Most are never read: placing a pod needs only what the others use of each node. So a record that comes from the store is
counted by its outline (see outlines.py), in the nodes' sums and in the indexes. Decoding it later changes none of
those counts.

Code outside `state` need not know. `state.records`, `state.objects(Pod)`, `state.holds` and `NodeState.pods` decode
whatever is read from them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from itertools import chain
from typing import Any, TypeVar

from moorage_server.model.search_budget import SearchBudget
from moorage_server.state.outlines import HOLD_PREFIX, POD_PREFIX, OutlinedPod

T = TypeVar("T")

_RECORDS_BETWEEN_CHECKS = 128
_UNLIMITED = SearchBudget()


class UndecodedRecords:
    """The bound pods and the holds that are not decoded yet, by record key."""

    def __init__(self, add_decoded: Callable[[OutlinedPod], None]) -> None:
        self._pods: dict[str, OutlinedPod] = {}
        self._holds: dict[str, OutlinedPod] = {}
        self._add_decoded = add_decoded

    def __iter__(self) -> Iterator[OutlinedPod]:
        return chain(self._pods.values(), self._holds.values())

    def add(self, pods: Iterable[OutlinedPod]) -> None:
        for pod in pods:
            (self._pods if pod.reservation is None else self._holds)[pod.key] = pod

    def get(self, key: str) -> OutlinedPod | None:
        return self._pods.get(key) or self._holds.get(key)

    def take_out(self, record_keys: Collection[str]) -> list[OutlinedPod]:
        """Remove and return those of these records that are here."""
        return [part.pop(key) for part in (self._pods, self._holds) if part for key in record_keys if key in part]

    def view(self, prefix: str) -> DecodingView[Any]:
        """A mapping of the records whose keys have this prefix, by the rest of the key."""
        parts = {"": (self._pods, self._holds), POD_PREFIX: (self._pods,), HOLD_PREFIX: (self._holds,)}
        return DecodingView(self, prefix, parts[prefix])

    def decode(self, key: str) -> None:
        """Decode the record with this key, if it is here. Raises UnreadableRecord."""
        part = self._pods if key in self._pods else self._holds
        if key in part:
            self._add_decoded(part[key])
            del part[key]

    def decode_all(self, budget: SearchBudget) -> None:
        """Call this before reading every pod, so that other requests can take turns and no search is charged for it."""
        for part in (self._pods, self._holds):
            self.decode_part(part, budget)

    def decode_part(self, part: dict[str, OutlinedPod], budget: SearchBudget = _UNLIMITED) -> None:
        for count, key in enumerate(list(part), 1):
            self.decode(key)
            if not count % _RECORDS_BETWEEN_CHECKS:
                budget.next_search()
        # A dict keeps its size when it is emptied key by key.
        part.clear()


class DecodingView(Mapping[str, T]):
    """A read-only mapping of records. A lookup decodes one record, and going through the mapping decodes them all."""

    __slots__ = ("_parts", "_prefix", "_undecoded", "decoded")

    def __init__(self, undecoded: UndecodedRecords, prefix: str, parts: Sequence[dict[str, OutlinedPod]]) -> None:
        self.decoded: dict[str, T] = {}
        """Those that are decoded already. Only `state` changes it."""
        self._undecoded = undecoded
        self._prefix = prefix
        self._parts = parts

    def get(self, key: str, default: Any = None) -> Any:
        if (found := self.decoded.get(key)) is not None:
            return found
        self._undecoded.decode(self._prefix + key)
        return self.decoded.get(key, default)

    def __getitem__(self, key: str) -> T:
        if key not in self.decoded:
            self._undecoded.decode(self._prefix + key)
        return self.decoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self.decoded or any(f"{self._prefix}{key}" in part for part in self._parts)

    def __len__(self) -> int:
        return len(self.decoded) + sum(map(len, self._parts))

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def values(self) -> ValuesView[T]:
        return self._whole().values()

    def items(self) -> ItemsView[str, T]:
        return self._whole().items()

    def _whole(self) -> dict[str, T]:
        for part in self._parts:
            self._undecoded.decode_part(part)
        return self.decoded
