"""Shortens long node names by leaving out the parts that they share, wherever those are, or else the middle."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

_GAP = "…"
_PART = re.compile(r"[-._]*[^-._]+[-._]*$|[-._]*[^-._]+")


def short_names(names: Collection[str], width: int) -> dict[str, str]:
    """A different short form for each name. It is wider than `width` if the name would otherwise be mistaken."""
    if all(len(name) <= width for name in names):
        return {name: name for name in names}
    parts = {name: list(enumerate(_PART.findall(name))) for name in names}
    counts = Counter(part for each in parts.values() for part in each)
    short, unsettled = dict[str, str](), list(parts)
    while unsettled:
        short |= {name: _shorten(name, parts[name], counts, width) for name in unsettled}
        uses, width = Counter(short.values()), width + 4
        unsettled = [name for name in short if uses[short[name]] > 1 and short[name] != name]
    return short


def _shorten(name: str, parts: list[tuple[int, str]], counts: Counter[tuple[int, str]], width: int) -> str:
    kept = [text for _, text in parts]
    # A DNS name has its domain last, and other names have their cluster and pool first.
    side = -1 if "." in name else 1
    for position, text in sorted(parts, key=lambda part: (-counts[part], side * part[0])):
        if len(name) <= width or counts[position, text] == 1:
            break
        kept[position] = _GAP
        name = re.sub(f"{_GAP}+[-._]*", _GAP, "".join(kept))
    if len(name) <= width:
        return name
    start = (width - 1) // 2
    return f"{name[:start].rstrip(_GAP)}{_GAP}{name[start + 1 - width :].lstrip(_GAP)}"
