"""Which attributes and capacities an expression can depend on."""

from __future__ import annotations

from typing import NamedTuple

from moorage_server.plugins.dra.cel.shapes import Role, Shapes, looked_up
from moorage_server.plugins.dra.cel.tree import Node

_MAPS = (Role.DEVICE, Role.DOMAINS, Role.NAMES)


class Reads(NamedTuple):
    named: dict[str, str]
    """Each identifier that is looked up by a literal, with a map in which that is done."""
    others: bool
    """Whether the device's maps are used in any other way, and so anything in them may matter."""


def find_reads(root: Node, shapes: Shapes) -> Reads:
    """Follows each of the device's maps to its uses. Any use that is not known to be narrow counts as reading all."""
    named: dict[str, str] = {}
    others = shapes[root].role in _MAPS
    for node in shapes:
        if node.kind == "bind":  # It only hands on its value and its result, each with its shape.
            continue
        for arg in node.args:
            shape = shapes[arg]
            if shape.role not in _MAPS:
                continue
            container, key = _lookup(node, shape.role)
            if container is not arg or (key is None and shape.role is not Role.DOMAINS):
                others = True
            elif key is not None and shape.role is Role.NAMES:
                named.setdefault(key, shape.path)
    return Reads(named, others)


def _lookup(node: Node, role: Role) -> tuple[Node | None, str | None]:
    # Every domain can be looked up, but "in" tells whether the device has anything in one.
    if node.kind == "call" and node.name == "@in" and role is Role.NAMES:
        return node.args[1], node.args[0].text
    return looked_up(node) or (None, None)
