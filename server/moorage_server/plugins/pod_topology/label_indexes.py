"""Two inverted indexes by label, with which TopologyIndex avoids testing every selector against every pod.

PodsByLabel finds the pods that a selector matches, and SelectorsByLabel finds the selectors that match a pod. Both use
one label to find a few candidates, and then test each candidate in full. A row is a node's position in the node table.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import chain, product
from typing import Generic, TypeVar

import msgspec

from moorage_server.model.base import Meta
from moorage_server.model.selectors import LabelSelector
from moorage_server.plugins.pod_topology.affinity_terms import NamespaceLabels, PodSelector

T = TypeVar("T", bound=Hashable)

_encode = msgspec.msgpack.Encoder(order="deterministic", enc_hook=dict).encode
_MAX_INDEXED_NAMESPACES = 8
"""A selector that lists more namespaces is indexed once, for any namespace, instead of once for each."""


class IdenticalPods(msgspec.Struct, eq=False, gc=False):
    """A group of pods with the same namespace, labels and terminating state, which no selector can tell apart."""

    meta: Meta
    """The metadata of any one of them."""
    rows: dict[int, int]
    """How many are on each row."""


class _NamespacePods:
    """The groups of identical pods in one namespace, indexed by label."""

    __slots__ = ("by_label", "groups")

    def __init__(self) -> None:
        self.groups: dict[bytes, IdenticalPods] = {}
        # By label key and value. A single group is stored without a set, because many labels are unique to one pod,
        # and their sets would take most of the memory.
        self.by_label: dict[str, dict[str, IdenticalPods | set[IdenticalPods]]] = {}

    def add_group(self, group_key: bytes, meta: Meta) -> IdenticalPods:
        group = self.groups[group_key] = IdenticalPods(meta, {})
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

    def remove_group(self, group_key: bytes) -> None:
        group = self.groups.pop(group_key)
        for key, value in group.meta.labels.items():
            by_value = self.by_label[key]
            others = by_value[value]
            if isinstance(others, set) and len(others) > 1:
                others.remove(group)
            elif len(by_value) > 1:
                del by_value[value]
            else:
                del self.by_label[key]

    def candidates(self, selector: LabelSelector) -> Collection[IdenticalPods]:
        """The groups that match the selector's most selective In or Exists expression, or else all groups."""
        narrowest: list[Collection[IdenticalPods]] = [self.groups.values()]
        fewest = len(self.groups)
        # In expressions go first because they are cheap to look up. An Exists, which has to list every value of its
        # key, is then skipped if the key has at least as many values as there are candidates so far.
        for expression in sorted(selector.expressions, key=lambda expression: expression.operator != "In"):
            by_value = self.by_label.get(expression.key, {})
            if expression.operator == "In":
                entries = [by_value[value] for value in set(expression.values) if value in by_value]
            elif expression.operator == "Exists" and len(by_value) < fewest:
                entries = list(by_value.values())
            else:
                continue
            parts: list[Collection[IdenticalPods]] = [
                entry if isinstance(entry, set) else (entry,) for entry in entries
            ]
            if (count := sum(map(len, parts))) < fewest:
                narrowest, fewest = parts, count
        return list(chain.from_iterable(narrowest))


class PodsByLabel:
    """The pods that are on nodes, grouped by namespace, labels and terminating state."""

    def __init__(self) -> None:
        self._namespaces: dict[str, _NamespacePods] = {}

    def add(self, meta: Meta, rows: Iterable[int]) -> None:
        if (pods := self._namespaces.get(meta.namespace)) is None:
            pods = self._namespaces[meta.namespace] = _NamespacePods()
        group_key = _encode((meta.deleting, meta.labels))
        # The first pod with these labels creates the group.
        counts = (pods.groups.get(group_key) or pods.add_group(group_key, meta)).rows
        for row in rows:
            counts[row] = counts.get(row, 0) + 1

    def remove(self, meta: Meta, rows: Iterable[int]) -> None:
        pods = self._namespaces[meta.namespace]
        group_key = _encode((meta.deleting, meta.labels))
        counts = pods.groups[group_key].rows
        # A row, a group and a namespace are each deleted with their last pod.
        for row in rows:
            if remaining := counts.pop(row) - 1:
                counts[row] = remaining
        if not counts:
            pods.remove_group(group_key)
            if not pods.groups:
                del self._namespaces[meta.namespace]

    def matching(self, pod_selector: PodSelector, labels_of: NamespaceLabels) -> Iterator[IdenticalPods]:
        listed = pod_selector.namespaces
        for namespace in self._namespaces if listed is None else listed:
            if (pods := self._namespaces.get(namespace)) and pod_selector.covers_namespace(namespace, labels_of):
                yield from (
                    group
                    for group in pods.candidates(pod_selector.selector)
                    if pod_selector.matches(group.meta, labels_of)
                )


_Label = tuple[str, str | None] | None
"""What a pod must have for a selector to be worth trying: a key and value, a key with any value, or nothing."""


class SelectorsByLabel(Generic[T]):
    """A set of items that each have a pod selector. An item is indexed under a label that its selector requires."""

    __slots__ = ("_buckets_of", "_by_namespace")

    def __init__(self) -> None:
        self._by_namespace: dict[str | None, dict[_Label, dict[T, PodSelector]]] = {}
        """The items by namespace, where None means any, and then by label. Each innermost dict is a bucket."""
        self._buckets_of: dict[T, list[tuple[str | None, _Label]]] = {}
        """For each item, the namespace and label of every bucket that it is in."""

    def add(self, item: T, pod_selector: PodSelector) -> None:
        listed = pod_selector.namespaces
        namespaces: Collection[str | None] = (
            (None,) if listed is None or len(listed) > _MAX_INDEXED_NAMESPACES else listed
        )
        # Each option is the buckets that the item would go in if it were indexed by one of its expressions.
        options = [list(product(namespaces, labels)) for labels in _required_labels(pod_selector.selector)]
        # Take the least used label, since thousands of selectors may share one such as component=server.
        bucket_keys = self._buckets_of[item] = min(options, key=self._count_items_in)
        for namespace, label in bucket_keys:
            self._by_namespace.setdefault(namespace, {}).setdefault(label, {})[item] = pod_selector

    def remove(self, item: T) -> None:
        for namespace, label in self._buckets_of.pop(item):
            by_label = self._by_namespace[namespace]
            del by_label[label][item]
            if not by_label[label]:
                del by_label[label]
            if not by_label:
                del self._by_namespace[namespace]

    def matching(self, meta: Meta, labels_of: NamespaceLabels) -> list[T]:
        """The items whose selector matches this pod, in no fixed order."""
        found = []
        for namespace in (meta.namespace, None):
            if (by_label := self._by_namespace.get(namespace)) is None:
                continue
            buckets = [by_label[None]] if None in by_label else []
            for label in meta.labels.items():
                key, _ = label
                if label in by_label:
                    buckets.append(by_label[label])
                if (any_value := (key, None)) in by_label:
                    buckets.append(by_label[any_value])
            for bucket in buckets:
                for item, pod_selector in bucket.items():
                    if pod_selector.matches(meta, labels_of):
                        found.append(item)
        return found

    def _count_items_in(self, bucket_keys: list[tuple[str | None, _Label]]) -> int:
        return sum(len(self._by_namespace.get(namespace, {}).get(label, ())) for namespace, label in bucket_keys)


def _required_labels(selector: LabelSelector) -> list[list[_Label]]:
    """The ways to index a selector. Each is a list of labels, of which every matching pod has exactly one."""
    by_value: list[list[_Label]] = [
        [(expression.key, value) for value in set(expression.values)]
        for expression in selector.expressions
        if expression.operator == "In"
    ]
    by_key: list[list[_Label]] = [
        [(expression.key, None)] for expression in selector.expressions if expression.operator == "Exists"
    ]
    # Prefer In to Exists. A selector with neither goes under None, where it is tried for every pod.
    return by_value or by_key or [[None]]
