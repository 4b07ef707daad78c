"""Parses the names of group resources (KubeDevice's hierarchical resources), and arranges them in a tree.

A name is a series of type/index pairs, each of which is a *group*, followed by a *leaf*. For example,
`gpugrp0/A/gpu/0/cards` is the leaf `cards` of the group `gpu/0`, which is inside the group `gpugrp0/A`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from moorage_server.plugins.group_resources.values import PREFIX

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class GroupNode(Generic[T]):
    """One group in the tree of a node's resources or of a container's requests. Groups compare by identity."""

    path: str
    """The prefix of all names in the group."""
    pattern: str
    """The path with each index replaced by "*". A request can be met only by a resource with the same pattern."""
    leaves: dict[str, T] = field(default_factory=dict)
    """The resources or requests directly in this group, by leaf name."""
    children: dict[str, list[GroupNode[T]]] = field(default_factory=dict)
    """The groups directly in this one, by type. Types and indexes are sorted as text."""
    all_leaves: list[T] = field(default_factory=list)
    """The leaves of this group and of all groups inside it."""

    def walk(self) -> Iterator[GroupNode[T]]:
        """All the groups inside this one and then itself, with children before their parents."""
        for children in self.children.values():
            for child in children:
                yield from child.walk()
        yield self


def split_resource_name(name: str) -> tuple[list[tuple[str, str]], str]:
    """The (type, index) of each group in the name, outermost first, and the leaf."""
    segments = name.removeprefix(PREFIX).split("/")
    # The number of segments that form whole pairs while leaving at least one for the leaf.
    grouped = (len(segments) - 1) // 2 * 2
    return list(zip(segments[:grouped:2], segments[1:grouped:2], strict=True)), "/".join(segments[grouped:])


def build_tree(items_by_name: Iterable[tuple[str, T]]) -> GroupNode[T]:
    """Arrange (name, item) pairs in a tree, and return its root."""
    root: GroupNode[T] = GroupNode(PREFIX, PREFIX)
    for (levels, leaf), item in sorted(
        ((split_resource_name(name), item) for name, item in items_by_name), key=lambda pair: pair[0]
    ):
        group = root
        group.all_leaves.append(item)
        for group_type, index in levels:
            siblings = group.children.setdefault(group_type, [])
            path = f"{group.path}{group_type}/{index}/"
            if not siblings or siblings[-1].path != path:
                siblings.append(GroupNode(path, f"{group.pattern}{group_type}/*/"))
            group = siblings[-1]
            group.all_leaves.append(item)
        group.leaves[leaf] = item
    return root
