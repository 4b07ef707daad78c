"""Limits on the size and nesting of the manifests in one request. They are checked before the costly work starts."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from moorage_server.model.errors import InvalidInput

MAX_TEXT_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 100
MAX_REQUEST_OBJECTS = 250_000
MAX_SEPARATORS = 4_000_000
"""The limit for each kind of separator that `check_size` counts, such as commas."""
MAX_YAML_OBJECT_SEPARATORS = 500_000
"""The limit for all kinds of separator together in one object of YAML text."""
MAX_ALIASED_VALUES = 1_000_000
"""How many values YAML aliases may add when they are expanded."""


def too_deep_error() -> InvalidInput:
    return InvalidInput("", f"the manifest nests more than {MAX_DEPTH} levels deep", "flatten it")


def check_size(text: str) -> None:
    """Refuse text that is too long, or that has too many values.

    A parsed value takes far more memory than its text. Counting separators bounds the values without parsing them.
    """
    fix = "send them in several requests"
    if len(text) > MAX_TEXT_BYTES or (not text.isascii() and len(text.encode(errors="replace")) > MAX_TEXT_BYTES):
        raise InvalidInput("", f"the manifests take more than {MAX_TEXT_BYTES >> 20} MiB", fix)
    for noun, separators in (
        ("opening brackets", ("[", "{")),
        ("commas", (",",)),
        ("lines", ("\n",)),
        ("list entries", ("- ",)),
    ):
        if sum(map(text.count, separators)) > MAX_SEPARATORS:
            raise InvalidInput("", f"the manifests have more than {MAX_SEPARATORS:,} {noun}", fix)


def check_depth(documents: list[Any]) -> None:
    """Refuse parsed documents that nest too deeply."""
    for _ in values_by_depth(documents):
        pass


def values_by_depth(documents: list[Any]) -> Iterator[list[Any]]:
    """Yield the documents, then their members, and so on, one list for each depth. Raises InvalidInput if too deep."""
    level = documents
    for _ in range(MAX_DEPTH + 1):
        if not level:
            return
        yield level
        # `get_referents` lists the members of dicts and lists in C, about twenty times faster than a Python loop.
        level = gc.get_referents(*level)
    if level:
        raise too_deep_error()
