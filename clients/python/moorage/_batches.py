"""Splits manifests that are too large for one Apply or Sync request into batches that the server accepts.

Text is split between objects: first between JSON values or YAML documents, then between the items of a List. It is
never parsed into values and written out again. So numbers and YAML types reach the server exactly as they were
written, the work is linear in the size, and YAML aliases that would expand enormously are never expanded.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

import msgspec

from moorage._errors import InvalidArgument
from moorage._manifests import ManifestText

MAX_REQUEST_BYTES = 64 * 2**20 - 2**16
"""The server's limit for one message, less some room for the request's other fields."""
# Input within both of these limits is sent as one request.
MAX_ATOMIC_BYTES = 16 * 2**20
MAX_ATOMIC_OBJECTS = 100_000
# Larger input is split into batches of about this size.
BATCH_BYTES = 4 * 2**20
BATCH_OBJECTS = 20_000

_TextT = TypeVar("_TextT", bound=str)

# These patterns start with a line break, which the regex engine finds many times faster than it tries `^`.
#
# The `---` that starts a YAML document, with any directives before it, such as `%YAML 1.2`.
_DOCUMENT_START = re.compile(r"\n(?:%.*\n){0,16}+---(?=\s)")
# A top-level kind that ends in List, such as `kind: PodList`, with or without quotes.
_LIST_KIND = re.compile(r"""\n["']?kind["']? *: +["']?\w*List\b""")
# A top-level `items:` line and any blank or comment lines, up to the first `- ` item. Group 1 is that item's indent.
_ITEMS_KEY = re.compile(r"""\n["']?items["']? *:[ \t]*(?:#.*)?\r?\n(?:[ \t]*(?:#.*)?\r?\n)*+(?=( *)-\s)""")
# A line that is not indented, blank, a comment or an item, such as `metadata:`. It ends the items.
_TOP_LEVEL_KEY = re.compile(r"\n(?![\s#]|-\s)")
# A top-level `items` or `kind` key.
_LIST_KEY = re.compile(r"""\n["']?(items|kind)["']? *:\s""")
# `&name` or `*name`.
_ANCHOR_OR_ALIAS = re.compile(r"([&*])([-\w]+)")
_SPACE = re.compile(r"\s*")


class _RepeatedKey(Exception):
    """A document has this top-level key twice. The server could not tell that from the document's pieces."""


def split_into_batches(texts: list[ManifestText]) -> list[list[ManifestText]]:
    """The texts of each request. Input within the atomic limits stays one batch, so that it is applied atomically."""
    if sum(map(request_size, texts)) <= MAX_ATOMIC_BYTES and sum(map(_estimate_objects, texts)) <= MAX_ATOMIC_OBJECTS:
        return [texts]
    pieces: list[ManifestText] = []
    for source in texts:
        try:
            pieces += [ManifestText(piece, source.name) for piece in _split_text(str(source))]
        except _RepeatedKey as error:
            raise InvalidArgument(
                f"{source.name or 'manifests'}: a document has the key {error.args[0]!r} more than once, so all but "
                "the last would be lost; write separate JSON objects, or put a line --- between appended YAML objects"
            ) from None
    for piece in pieces:
        if request_size(piece) > MAX_REQUEST_BYTES:
            raise InvalidArgument(
                f"{piece.name or 'manifests'}: {request_size(piece) >> 20} MiB of it "
                "cannot be cut into requests of 64 MiB; "
                "write it as JSON, as several documents, or as a block-style List whose items share no anchors"
            )
    return list(_group_into_batches(pieces))


def request_size(text: str) -> int:
    """The bytes that a text takes in a request, including about ten for protobuf's framing."""
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) + 10


def _estimate_objects(text: str) -> int:
    """An upper bound on the number of objects in a text, since every object has a `metadata` key."""
    return text.count("metadata")


def _is_small(text: str) -> bool:
    return request_size(text) <= BATCH_BYTES and _estimate_objects(text) <= BATCH_OBJECTS


def _group_into_batches(texts: Iterable[_TextT]) -> Iterator[list[_TextT]]:
    """Groups neighbouring texts up to the batch limits. A text that is over the limits forms a group alone."""
    group: list[_TextT] = []
    size = objects = 0
    for text in texts:
        text_size, text_objects = request_size(text), _estimate_objects(text)
        if group and (size + text_size > BATCH_BYTES or objects + text_objects > BATCH_OBJECTS):
            yield group
            group, size, objects = [], 0, 0
        group.append(text)
        size, objects = size + text_size, objects + text_objects
    if group:
        yield group


def _split_text(text: str) -> Iterable[str]:
    """Splits one text into valid JSON or YAML texts that are each within the batch limits, as far as possible."""
    if _is_small(text):
        return [text]
    if values := _json_values(text):
        return _join_documents(values, "\n", _split_json_list)
    starts = [match.start() for match in _DOCUMENT_START.finditer("\n" + text)]
    return _join_documents(_split_at(text, starts), "", _split_yaml_list)


def _join_documents(documents: list[str], separator: str, split_list: Callable[[str], list[str]]) -> Iterator[str]:
    """Joins small documents into texts of batch size. A document that is too large goes through `split_list`."""
    for group in _group_into_batches(documents):
        if len(group) == 1 and not _is_small(group[0]):
            yield from split_list(group[0])
        else:
            yield separator.join(group)


def _split_at(text: str, offsets: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *offsets, len(text)]) if start < end]


def _json_values(text: str) -> list[str]:
    """The text of each JSON value, if the text is one or several JSON values in a row. Otherwise an empty list."""
    # msgspec checks the usual case of a single value quickly. Only `json` can find where each of several ends.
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


def _split_json_list(text: str) -> list[str]:
    """Splits a JSON array or Kubernetes List into several with fewer items. Anything else is left whole."""
    try:
        document = msgspec.json.decode(text, type=dict[str, msgspec.Raw] | list[msgspec.Raw])
        if isinstance(document, list):
            items, head, tail = document, "[", "]"
        elif repeated := _repeated_json_key(text, document):
            raise _RepeatedKey(repeated)
        elif bytes(document["kind"]).endswith(b'List"'):
            items = msgspec.json.decode(document.pop("items"), type=list[msgspec.Raw])
            # Reopen the List's other fields by dropping their closing brace, so that each piece can add its items.
            head, tail = msgspec.json.encode(document).decode()[:-1] + ',"items":[', "]}"
        else:
            return [text]
    except (ValueError, KeyError, RecursionError):
        return [text]
    return [head + ",".join(group) + tail for group in _group_into_batches(bytes(item).decode() for item in items)]


def _repeated_json_key(text: str, members: dict[str, msgspec.Raw]) -> str | None:
    """A key that the object's text has more than once. `members` has only the last of its values."""
    # Each key has one colon, so counting them rules out a repeat without the slow parse.
    if text.count(":") == len(members) + sum(bytes(value).count(b":") for value in members.values()):
        return None
    return _first_repeated(json.loads(text, object_pairs_hook=lambda pairs: [key for key, _ in pairs]))


def _first_repeated(keys: Iterable[str]) -> str | None:
    return next((key for key, count in Counter(keys).items() if count > 1), None)


def _split_yaml_list(text: str) -> list[str]:
    """Splits a YAML List into several, each with some of the items. Anything else is left whole."""
    # A YAML document may be written as JSON.
    if len(_json_values(bare := text.removeprefix("---"))) == 1:
        return _split_json_list(bare)
    lines = "\n" + text
    if repeated := _first_repeated(_LIST_KEY.findall(lines)):
        raise _RepeatedKey(repeated)
    key = _ITEMS_KEY.search(lines)
    if not key or not _LIST_KIND.search(lines):
        return [text]
    after = _TOP_LEVEL_KEY.search(lines, key.end())
    end = after.end() if after else len(lines)
    # `body` is the items. Each piece repeats the text before and after them, less the line break added above.
    head, body, tail = lines[1 : key.end()], lines[key.end() : end], lines[end:]
    indent = key[1]
    starts = [0, *(match.start() + 1 for match in re.finditer(rf"\n{indent}-(?=\s)", body))]
    return [
        head + "".join(group) + tail
        for group in _group_into_batches(_split_at(body, _starts_outside_aliases(body, starts)))
    ]


def _starts_outside_aliases(body: str, starts: list[int]) -> list[int]:
    """Those of the items' start offsets at which a split would not separate a YAML anchor from an alias of it."""
    if "&" not in body or "*" not in body:
        return starts
    # Items are numbered from 0. These are the item that defines each anchor, and for each such item the last one that
    # has an alias of it.
    anchors: dict[str, int] = {}
    last_alias_item: dict[int, int] = {}
    for match in _ANCHOR_OR_ALIAS.finditer(body):
        item = bisect_right(starts, match.start()) - 1
        sign, name = match.groups()
        if sign == "&":
            # What looks like a later anchor of the same name may be inside a string, so the first one counts.
            anchors.setdefault(name, item)
        elif name in anchors:
            last_alias_item[anchors[name]] = item
    offsets, keep_together_until = [], -1
    for item, start in enumerate(starts):
        if item > keep_together_until:
            offsets.append(start)
        keep_together_until = max(keep_together_until, last_alias_item.get(item, -1))
    return offsets
