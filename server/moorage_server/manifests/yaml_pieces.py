"""Parses long YAML text a piece at a time, cutting it between documents and between the items of a List.

The parser needs hundreds of bytes for each value, and no other thread runs until it returns. Pieces keep both costs
small, and let an object that is far too large be refused without being parsed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from moorage_server.manifests.limits import MAX_YAML_OBJECT_SEPARATORS
from moorage_server.manifests.yaml_text import (
    END_OF_ITEMS,
    FIRST_ITEM,
    UP_TO_BRACKET,
    may_have_aliases,
    parse_yaml,
)
from moorage_server.model.errors import InvalidInput

_PIECE_CHARACTERS = 64 << 10
# Every YAML value comes with one of these, so counting them bounds the number of values.
_SEPARATORS = ("\n", "\r", "\x85", "\u2028", "\u2029", ",", ":", "- ", "? ", "[", "{")
# The line break before a `---`, or before the directives that belong to it, such as `%YAML 1.1`.
_BEFORE_DOCUMENT = re.compile(r"\n(?:%.*+\n(?:[%#].*+\n|\r?\n){0,16}+)?---(?=\s)")
# Up to the bracket that opens a document which is an array in flow style, or else a List's items.
_FLOW_ITEMS = re.compile(r"""\A(?:---|\s|#.*+)*+\[|\bitems["']? *+:\s*+\[""")
_BETWEEN_ITEMS = re.compile(r"(?:\s|#.*+)*+,(?:\s|#.*+)*+")

_Span = tuple[int, int]


class _Piece(NamedTuple):
    """Whole documents, or some items of a List between the text that comes before and after all of its items."""

    start: int
    end: int
    head: _Span = (0, 0)
    tail: _Span = (0, 0)


def parse_in_pieces(text: str) -> Iterator[list[Any]]:
    """Yields the documents of each piece. A long List comes as several Lists. Raises InvalidInput."""
    if len(text) <= _PIECE_CHARACTERS:
        yield parse_yaml(text)
    elif may_have_aliases(text):
        # An item may refer to an earlier one, and the limit on aliases is for the whole text.
        for piece in _pieces(text):
            _check_size(text, piece)
        yield parse_yaml(text)
    else:
        for piece in _pieces(text):
            _check_size(text, piece)
            yield _parse(text, piece)


def _pieces(text: str) -> Iterator[_Piece]:
    starts = (match.start() + 1 for match in _BEFORE_DOCUMENT.finditer(text))
    for start, end in _grouped(0, starts, len(text)):
        items = _item_spans(text[start:end]) if end - start > _PIECE_CHARACTERS else []
        if not items:
            yield _Piece(start, end)
        for first, last in items:
            yield _Piece(start + first, start + last, (start, start + items[0][0]), (start + items[-1][1], end))


def _grouped(start: int, cuts: Iterable[int], end: int) -> Iterator[_Span]:
    """Divides a span at some of the cuts. Each part is no longer than a piece, or has no cut inside it."""
    previous = start
    for cut in chain(cuts, [end]):
        if cut - start > _PIECE_CHARACTERS and previous > start:
            yield start, previous
            start = previous
        previous = cut
    yield start, end


def _item_spans(document: str) -> list[_Span]:
    """Groups of the items, if the document is a List or an array. Otherwise none."""
    for find in (_block_item_spans, _flow_item_spans):
        if (spans := find(document)) and _is_empty_list(document[: spans[0][0]] + document[spans[-1][1] :]):
            return spans
    return []


def _block_item_spans(document: str) -> list[_Span]:
    header = "\n---\n"
    lines = f"{header}{document}\n"
    if (first := FIRST_ITEM.search(lines)) is None:
        return []
    end = END_OF_ITEMS.search(lines, first.end())
    assert end  # The text ends with a line break.
    dashes = re.compile(rf"\n{first[1]}-(?=\s)").finditer(lines, first.end(), end.end())
    cuts = (dash.start() + 1 - len(header) for dash in dashes)
    return list(_grouped(first.end() - len(header), cuts, min(end.end() - len(header), len(document))))


def _flow_item_spans(document: str) -> list[_Span]:
    if (opening := _FLOW_ITEMS.search(document, 0, _PIECE_CHARACTERS)) is None:
        return []
    cuts, depth, position = [], 1, opening.end()
    while depth:
        skipped = UP_TO_BRACKET.match(document, position)
        assert skipped
        position = skipped.end() + 1
        if (bracket := document[position - 1 : position]) in ("[", "{"):
            if depth == 1 and _BETWEEN_ITEMS.fullmatch(skipped[0]):
                cuts.append(position - 1)
            depth += 1
        elif bracket in ("]", "}"):
            depth -= 1
        else:
            return []
    return list(_grouped(opening.end(), cuts, position - 1))


def _is_empty_list(text: str) -> bool:
    """Whether the text that remains of a document shows that what was taken out were its items."""
    try:
        documents = parse_yaml(text) if len(text) <= _PIECE_CHARACTERS else [text]
    except InvalidInput:
        return False
    match documents:
        case [] | [None] | [[]]:
            return True
        case [{"kind": str(kind), "items": None | []}]:
            return kind.endswith("List")
    return False


def _check_size(text: str, piece: _Piece) -> None:
    start, end = piece.start, piece.end
    if end - start <= MAX_YAML_OBJECT_SEPARATORS:
        return
    count = sum(text.count(each, start, end) for each in _SEPARATORS) - text.count("\r\n", start, end)
    if count > MAX_YAML_OBJECT_SEPARATORS:
        line = text.count("\n", 0, start) + 1
        problem = (
            f"the YAML object at line {line:,} has more than {MAX_YAML_OBJECT_SEPARATORS:,} "
            "lines, commas, colons, list entries and opening brackets together"
        )
        raise InvalidInput("", problem, "make it smaller, or put a line --- between objects")


def _parse(text: str, piece: _Piece) -> list[Any]:
    spans = (piece.head, (piece.start, piece.end), piece.tail)
    try:
        return parse_yaml("".join(text[start:end] for start, end in spans))
    except InvalidInput:
        # Parse it again with blank lines for what is left out, so that the error has the right line number.
        padded, position = "", 0
        for start, end in spans:
            padded += "\n" * text.count("\n", position, start) + text[start:end]
            position = end
        parse_yaml(padded)
        raise
