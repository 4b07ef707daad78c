"""Two indexes by label: from a selector to the pods that it matches, and from a pod to the selectors that match it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from itertools import chain
from typing import Generic, TypeVar

import msgspec

from moorage_server.model.base import Meta
from moorage_server.model.selectors import LabelSelector
from moorage_server.plugins.pod_topology.affinity_terms import NamespaceLabels, Peers

T = TypeVar("T", bound=Hashable)

_encode = msgspec.msgpack.Encoder(order="deterministic", enc_hook=dict).encode
_MOST_NAMESPACES = 8
"""A selector that lists more is filed once for all namespaces, so that its entries do not multiply."""


class PodGroup(msgspec.Struct, eq=False, gc=False):
    """Pods that no selector can tell apart."""

    meta: Meta
    """That of any one of them."""
    rows: dict[int, int]
    """How many are on each row."""


class _NamespacePods:
    __slots__ = ("by_label", "groups")

    def __init__(self) -> None:
        self.groups: dict[bytes, PodGroup] = {}
        # A label that only one group has gets no set: a set for every pod's own name would dwarf all the rest.
        self.by_label: dict[str, dict[str, PodGroup | set[PodGroup]]] = {}

    def open(self, shape: bytes, meta: Meta) -> PodGroup:
        group = self.groups[shape] = PodGroup(meta, {})
        for key, value in meta.labels.items():
            if (by_value := self.by_label.get(key)) is None:
                self.by_label[key] = {value: group}
            elif (others := by_value.get(value)) is None:
                by_value[value] = group
            elif isinstance(others, set):
                others.add(group)
            else:
                by_value[value] = {others, group}
        return group

    def close(self, shape: bytes) -> None:
        group = self.groups.pop(shape)
        for key, value in group.meta.labels.items():
            by_value = self.by_label[key]
            others = by_value[value]
            if isinstance(others, set) and len(others) > 1:
                others.remove(group)
            elif len(by_value) > 1:
                del by_value[value]
            else:
                del self.by_label[key]

    def candidates(self, selector: LabelSelector) -> Collection[PodGroup]:
        """The groups that meet the selector's narrowest expression."""
        narrowest: list[Collection[PodGroup]] = [self.groups.values()]
        fewest = len(self.groups)
        for expression in sorted(selector.expressions, key=lambda expression: expression.operator != "In"):
            by_value = self.by_label.get(expression.key, {})
            if expression.operator == "In":
                entries = [by_value[value] for value in set(expression.values) if value in by_value]
            elif expression.operator == "Exists" and len(by_value) < fewest:
                entries = list(by_value.values())
            else:
                continue
            parts: list[Collection[PodGroup]] = [entry if isinstance(entry, set) else (entry,) for entry in entries]
            if (count := sum(map(len, parts))) < fewest:
                narrowest, fewest = parts, count
        return list(chain.from_iterable(narrowest))


class PodsByLabel:
    """The placed pods, grouped by namespace, labels and deletion mark."""

    def __init__(self) -> None:
        self._namespaces: dict[str, _NamespacePods] = {}

    def add(self, meta: Meta, row: int) -> None:
        if (pods := self._namespaces.get(meta.namespace)) is None:
            pods = self._namespaces[meta.namespace] = _NamespacePods()
        shape = _encode((meta.deleting, meta.labels))
        rows = (pods.groups.get(shape) or pods.open(shape, meta)).rows
        rows[row] = rows.get(row, 0) + 1

    def remove(self, meta: Meta, row: int) -> None:
        pods = self._namespaces[meta.namespace]
        shape = _encode((meta.deleting, meta.labels))
        rows = pods.groups[shape].rows
        if left := rows.pop(row) - 1:
            rows[row] = left
        elif not rows:
            pods.close(shape)
            if not pods.groups:
                del self._namespaces[meta.namespace]

    def matching(self, peers: Peers, labels_of: NamespaceLabels) -> Iterator[PodGroup]:
        listed = peers.namespaces
        for namespace in self._namespaces if listed is None else listed:
            if (pods := self._namespaces.get(namespace)) and peers.reach(namespace, labels_of):
                yield from (group for group in pods.candidates(peers.selector) if peers.include(group.meta, labels_of))


_Label = tuple[str, str | None] | None
"""What a pod must have for a selector to be worth trying: a key and value, a key with any value, or nothing."""


class SelectorsByLabel(Generic[T]):
    """Items that each stand for some peers, filed under one label that all those peers have."""

    __slots__ = ("_filed", "shelves")

    def __init__(self) -> None:
        self.shelves: dict[str | None, dict[_Label, dict[T, Peers]]] = {}
        """By namespace, where None is any. Empty if there is no item."""
        self._filed: dict[T, list[tuple[str | None, _Label]]] = {}

    def add(self, item: T, peers: Peers) -> None:
        listed = peers.namespaces
        namespaces = (None,) if listed is None or len(listed) > _MOST_NAMESPACES else listed
        options = [
            [(namespace, label) for namespace in namespaces for label in labels] for labels in _needs(peers.selector)
        ]
        # Thousands of selectors may share component=server and differ in another label.
        places = self._filed[item] = min(options, key=self._crowd)
        for namespace, label in places:
            self.shelves.setdefault(namespace, {}).setdefault(label, {})[item] = peers

    def remove(self, item: T) -> None:
        for namespace, label in self._filed.pop(item):
            shelf = self.shelves[namespace]
            del shelf[label][item]
            if not shelf[label]:
                del shelf[label]
            if not shelf:
                del self.shelves[namespace]

    def matching(self, meta: Meta, labels_of: NamespaceLabels) -> list[T]:
        """The items whose peers include this pod, in no fixed order."""
        found = []
        for namespace in (meta.namespace, None):
            if (shelf := self.shelves.get(namespace)) is None:
                continue
            buckets = [shelf[None]] if None in shelf else []
            for label in meta.labels.items():
                if label in shelf:
                    buckets.append(shelf[label])
                if (any_value := (label[0], None)) in shelf:
                    buckets.append(shelf[any_value])
            for bucket in buckets:
                for item, peers in bucket.items():
                    if peers.include(meta, labels_of):
                        found.append(item)
        return found

    def _crowd(self, places: list[tuple[str | None, _Label]]) -> int:
        return sum(len(self.shelves.get(namespace, {}).get(label, ())) for namespace, label in places)


def _needs(selector: LabelSelector) -> list[list[_Label]]:
    """Lists of labels, such that a matching pod has exactly one label of each list."""
    by_value: list[list[_Label]] = [
        [(each.key, value) for value in set(each.values)] for each in selector.expressions if each.operator == "In"
    ]
    by_key: list[list[_Label]] = [[(each.key, None)] for each in selector.expressions if each.operator == "Exists"]
    return by_value or by_key or [[None]]
