"""Cuts a large load into requests that a worker accepts.

Text is cut between objects and never built into values. So numbers and YAML's types reach the worker as they were
written, the work is linear in the size, and an alias bomb stays as small as it came.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

import msgspec

from moorage._errors import InvalidArgument
from moorage._manifests import Source

LARGEST_MESSAGE = 64 * 2**20 - 2**16
LARGEST_ATOMIC = 16 * 2**20
MOST_OBJECTS = 100_000
BATCH_BYTES = 4 * 2**20
BATCH_OBJECTS = 20_000

_TextT = TypeVar("_TextT", bound=str)

# Each starts with the line break before it, which the engine finds many times faster than it tries `^`.
_DOCUMENT_START = re.compile(r"\n(?:%.*\n){0,16}+---(?=\s)")
_LIST_KIND = re.compile(r"""\n["']?kind["']? *: +["']?\w*List\b""")
_ITEMS_KEY = re.compile(r"""\n["']?items["']? *:[ \t]*(?:#.*)?\r?\n(?:[ \t]*(?:#.*)?\r?\n)*+(?=( *)-\s)""")
_TOP_LEVEL_KEY = re.compile(r"\n(?![\s#]|-\s)")
_ANCHOR_OR_ALIAS = re.compile(r"([&*])([-\w]+)")
_SPACE = re.compile(r"\s*")


def batches(sources: list[Source]) -> list[list[Source]]:
    """One batch if everything fits comfortably, so that it is applied atomically."""
    if sum(map(size_of, sources)) <= LARGEST_ATOMIC and sum(map(_most_objects, sources)) <= MOST_OBJECTS:
        return [sources]
    pieces = [Source(piece, source.name) for source in sources for piece in _cut(str(source))]
    for piece in pieces:
        if size_of(piece) > LARGEST_MESSAGE:
            raise InvalidArgument(
                f"{piece.name or 'manifests'}: {size_of(piece) >> 20} MiB of it cannot be cut into requests of 64 MiB; "
                "write it as JSON, as several documents, or as a block-style List whose items share no anchors"
            )
    return list(_grouped(pieces))


def size_of(text: str) -> int:
    """With the few bytes that frame it in a request."""
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) + 10


def _most_objects(text: str) -> int:
    return text.count("metadata")


def _is_small(text: str) -> bool:
    return size_of(text) <= BATCH_BYTES and _most_objects(text) <= BATCH_OBJECTS


def _grouped(texts: Iterable[_TextT]) -> Iterator[list[_TextT]]:
    group: list[_TextT] = []
    size = objects = 0
    for text in texts:
        own_size, own_objects = size_of(text), _most_objects(text)
        if group and (size + own_size > BATCH_BYTES or objects + own_objects > BATCH_OBJECTS):
            yield group
            group, size, objects = [], 0, 0
        group.append(text)
        size, objects = size + own_size, objects + own_objects
    if group:
        yield group


def _cut(text: str) -> Iterable[str]:
    if _is_small(text):
        return [text]
    if values := json_values(text):
        return _regrouped(values, "\n", _cut_json)
    starts = [match.start() for match in _DOCUMENT_START.finditer("\n" + text)]
    return _regrouped(_slices(text, starts), "", _cut_yaml)


def _regrouped(documents: list[str], separator: str, cut: Callable[[str], list[str]]) -> Iterator[str]:
    for group in _grouped(documents):
        yield from cut(group[0]) if len(group) == 1 and not _is_small(group[0]) else [separator.join(group)]


def _slices(text: str, cuts: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)]) if start < end]


def json_values(text: str) -> list[str]:
    """The JSON values that the text consists of. Empty if it is anything else."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        pass
    else:
        return [text]
    decoder, values, position = json.JSONDecoder(), [], 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            position = decoder.raw_decode(text, space.end())[1]
            values.append(text[space.end() : position])
    except (ValueError, RecursionError):
        return []
    return values


def _cut_json(text: str) -> list[str]:
    try:
        found = msgspec.json.decode(text, type=dict[str, msgspec.Raw] | list[msgspec.Raw])
        if isinstance(found, list):
            items, head, tail = found, "[", "]"
        elif bytes(found["kind"]).endswith(b'List"'):
            items = msgspec.json.decode(found.pop("items"), type=list[msgspec.Raw])
            head, tail = msgspec.json.encode(found).decode()[:-1] + ',"items":[', "]}"
        else:
            return [text]
    except (ValueError, KeyError):
        return [text]
    return [head + ",".join(group) + tail for group in _grouped(bytes(item).decode() for item in items)]


def _cut_yaml(text: str) -> list[str]:
    """Each piece is the whole List with only some of its items. Anything but a List is left whole."""
    lines = "\n" + text
    key = _ITEMS_KEY.search(lines)
    if not key or not _LIST_KIND.search(lines):
        bare = text.removeprefix("---")
        return _cut_json(bare) if len(json_values(bare)) == 1 else [text]
    after = _TOP_LEVEL_KEY.search(lines, key.end())
    end = after.end() if after else len(lines)
    head, body, tail = lines[1 : key.end()], lines[key.end() : end], lines[end:]
    starts = [0, *(match.start() + 1 for match in re.finditer(rf"\n{key[1]}-(?=\s)", body))]
    return [head + "".join(group) + tail for group in _grouped(_slices(body, _unspanned(body, starts)))]


def _unspanned(body: str, starts: list[int]) -> list[int]:
    """The starts of items that do not lie between an anchor and one of its aliases."""
    if "&" not in body or "*" not in body:
        return starts
    anchors: dict[str, int] = {}
    reach: dict[int, int] = {}
    for match in _ANCHOR_OR_ALIAS.finditer(body):
        item = bisect_right(starts, match.start()) - 1
        if match[1] == "&":
            # What looks like a later anchor of the same name may be inside a string, so the first one counts.
            anchors.setdefault(match[2], item)
        elif match[2] in anchors:
            reach[anchors[match[2]]] = item
    cuts, tied_until = [], -1
    for item, start in enumerate(starts):
        if item > tied_until:
            cuts.append(start)
        tied_until = max(tied_until, reach.get(item, -1))
    return cuts
