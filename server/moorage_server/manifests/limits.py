"""How much one request may hold, checked before the work that it would cause."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from moorage_server.model.errors import InvalidInput

LARGEST_TEXT = 64 * 1024 * 1024
DEEPEST = 100
MOST_OBJECTS = 250_000
MOST_MARKS = 4_000_000
MOST_ALIASED_VALUES = 1_000_000


def too_deep() -> InvalidInput:
    return InvalidInput("", f"the manifest nests more than {DEEPEST} levels deep", "flatten it")


def check_size(text: str) -> None:
    """A value takes far more memory than its text, so the marks that separate values are limited too."""
    fix = "send them in several requests"
    if len(text) > LARGEST_TEXT or (not text.isascii() and len(text.encode(errors="replace")) > LARGEST_TEXT):
        raise InvalidInput("", f"the manifests take more than {LARGEST_TEXT >> 20} MiB", fix)
    for noun, marks in (
        ("opening brackets", ("[", "{")),
        ("commas", (",",)),
        ("lines", ("\n",)),
        ("list entries", ("- ",)),
    ):
        if sum(map(text.count, marks)) > MOST_MARKS:
            raise InvalidInput("", f"the manifests have more than {MOST_MARKS:,} {noun}", fix)


def check_depth(documents: list[Any]) -> None:
    for _ in levels(documents):
        pass


def levels(documents: list[Any]) -> Iterator[list[Any]]:
    """The values of a tree, one depth at a time."""
    level = documents
    for _ in range(DEEPEST + 1):
        if not level:
            return
        yield level
        # The collector lists the members of dicts and lists in C, some twenty times faster than a loop here.
        level = gc.get_referents(*level)
    if level:
        raise too_deep()
