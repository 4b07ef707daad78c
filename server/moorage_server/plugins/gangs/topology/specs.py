"""Reads the objects that describe a topology: Kueue's and KAI's Topology, and Volcano's HyperNode.

`validate` runs the same readers when such an object is applied, or comes with a request.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import re2

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import LABEL_KEY, SUBDOMAIN
from moorage_server.manifests.selectors import label_selector
from moorage_server.model.base import KubeObject
from moorage_server.model.custom_resources import (
    HyperNode,
    KaiTopology,
    KueueTopology,
)
from moorage_server.model.errors import quote
from moorage_server.model.selectors import LabelSelector

T = TypeVar("T")

MAX_LEVELS = 16
MAX_PATTERN_LENGTH = 4096
_MAX_PATTERN_BYTES = 256 * 1024
"""The memory that RE2 may use for one pattern."""
_HOSTNAME = "kubernetes.io/hostname"


@dataclass(frozen=True, slots=True)
class TopologySpec:
    name: str
    labels: tuple[str, ...]
    """The node label of each level, widest first."""
    label_of: Mapping[str, str]
    """The label for each name of a level: the label itself, or an alias."""


@dataclass(frozen=True, slots=True)
class MemberSpec:
    """An entry of a HyperNode's members. It has a name, a pattern or a label selector."""

    is_node: bool
    name: str = ""
    pattern: str = ""
    labels: LabelSelector | None = None


@dataclass(frozen=True, slots=True)
class HyperNodeSpec:
    tier: int
    tier_name: str
    members: tuple[MemberSpec, ...]


def validate(obj: KubeObject) -> None:
    """Raise InvalidInput if the object describes a topology, and is malformed."""
    if read := _READERS.get(type(obj)):
        read_spec(obj, read)


def read_spec(obj: KubeObject, read: Callable[[Fields], T]) -> T:
    """The result of one of this module's readers for the object."""
    spec: T = _read_cached(obj.packed, read)
    return spec


@lru_cache(maxsize=256)
def _read_cached(packed: bytes, read: Callable[[Fields], Any]) -> Any:
    return read(Fields(msgspec.msgpack.decode(packed)))


def read_topology(root: Fields) -> TopologySpec:
    spec = root.child("spec")
    spec.require("levels")
    levels = spec.children("levels", MAX_LEVELS)
    labels = tuple(level.name("nodeLabel", LABEL_KEY) for level in levels)
    if _HOSTNAME in labels[:-1]:
        spec.refuse("levels", f"has {_HOSTNAME} before another level", "list the levels from the widest to the host")
    names = [(label, label) for label in labels]
    for level, label in zip(levels, labels, strict=True):
        level.refuse_typos({"nodeLabel", "alias"})
        if (alias := level.text("alias", label)) != label:
            names.append((alias, label))
    spec.require_unique("levels", (name for name, _ in names))
    return TopologySpec(root.child("metadata").text("name"), labels, dict(names))


def read_hypernode(root: Fields) -> HyperNodeSpec:
    spec = root.child("spec")
    spec.refuse_typos({"tier", "tierName", "members"})
    return HyperNodeSpec(spec.integer("tier"), spec.text("tierName"), tuple(map(_member, spec.children("members"))))


def pattern_options(max_bytes: int) -> re2.Options:
    """RE2 has the syntax of Go's regular expressions, which Volcano uses, and matches in linear time."""
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, max_bytes
    return options


def _member(member: Fields) -> MemberSpec:
    is_node = member.enum("type", ("Node", "HyperNode")) == "Node"
    selector = member.child("selector")
    match selector.one_of("exactMatch", "regexMatch", "labelMatch"):
        case "exactMatch":
            return MemberSpec(is_node, name=selector.child("exactMatch").name("name", SUBDOMAIN))
        case "regexMatch":
            return MemberSpec(is_node, pattern=_pattern(selector.child("regexMatch")))
    if not is_node:
        selector.refuse("labelMatch", "selects only members of type Node", "use exactMatch")
    return MemberSpec(is_node, labels=label_selector(selector.child("labelMatch")))


def _pattern(match: Fields) -> str:
    pattern = match.required_text("pattern")
    if len(pattern) > MAX_PATTERN_LENGTH:
        match.refuse("pattern", f"has {len(pattern):,} characters", f"use at most {MAX_PATTERN_LENGTH:,}")
    try:
        re2.compile(pattern, pattern_options(_MAX_PATTERN_BYTES))
    except re2.error as error:
        why = quote(error.args[0].decode(errors="replace"))
        match.refuse("pattern", f"{quote(pattern)} cannot be compiled ({why})", "use a small pattern in RE2 syntax")
    return pattern


_READERS: dict[type[KubeObject], Callable[[Fields], object]] = {
    KueueTopology: read_topology,
    KaiTopology: read_topology,
    HyperNode: read_hypernode,
}
