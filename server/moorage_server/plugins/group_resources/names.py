"""The hierarchy in a name: `gpugrp0/A/gpu/0/cards` is the leaf `cards` of `gpu/0`, inside `gpugrp0/A`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from moorage_server.plugins.group_resources.values import PREFIX

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Group(Generic[T]):
    """A group of a node or of a request. Groups compare by identity."""

    path: str
    """What the names in it start with."""
    kind: str
    """The path with each index written "*". A request can only be met by a resource of its own kind."""
    leaves: dict[str, T] = field(default_factory=dict)
    children: dict[str, list[Group[T]]] = field(default_factory=dict)
    """By type. Types, and the groups of a type, are in order of their text."""
    contents: list[T] = field(default_factory=list)
    """The leaves at every depth."""

    def walk(self) -> Iterator[Group[T]]:
        """Every group in this one, inner ones first, and then itself."""
        for children in self.children.values():
            for child in children:
                yield from child.walk()
        yield self


def split(name: str) -> tuple[list[tuple[str, str]], str]:
    """The type and index of each group, outermost first, and the leaf."""
    segments = name.removeprefix(PREFIX).split("/")
    grouped = (len(segments) - 1) // 2 * 2
    return list(zip(segments[:grouped:2], segments[1:grouped:2], strict=True)), "/".join(segments[grouped:])


def tree_of(named: Iterable[tuple[str, T]]) -> Group[T]:
    root: Group[T] = Group(PREFIX, PREFIX)
    for (levels, leaf), item in sorted(((split(name), item) for name, item in named), key=lambda pair: pair[0]):
        group = root
        group.contents.append(item)
        for group_type, index in levels:
            siblings = group.children.setdefault(group_type, [])
            path = f"{group.path}{group_type}/{index}/"
            if not siblings or siblings[-1].path != path:
                siblings.append(Group(path, f"{group.kind}{group_type}/*/"))
            group = siblings[-1]
            group.contents.append(item)
        group.leaves[leaf] = item
    return root
