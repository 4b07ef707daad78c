"""Sets of small numbers, stored as the bits of an integer. The search keeps sets of devices and of values this way."""

from __future__ import annotations

from collections.abc import Iterable

EVERYTHING = -1
"""The mask with every bit set."""


def set_bits(mask: int) -> list[int]:
    """The members of the set, in ascending order."""
    members = []
    while mask:
        lowest = mask & -mask
        members.append(lowest.bit_length() - 1)
        mask ^= lowest
    return members


def lowest_bit(mask: int) -> int:
    """The smallest member of the set."""
    return (mask & -mask).bit_length() - 1


def union(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total


def merge_overlapping(masks: Iterable[int]) -> list[int]:
    """Join masks that have a bit in common, until the remaining ones are disjoint."""
    merged: list[int] = []
    covered = 0
    for mask in dict.fromkeys(masks):
        if mask & covered:
            mask |= union(other for other in merged if other & mask)
            merged = [other for other in merged if not other & mask]
        covered |= mask
        merged.append(mask)
    return merged


def partition(members: int, masks: Iterable[int]) -> list[int]:
    """Split a set into parts, each of which lies wholly inside or wholly outside each of the masks."""
    parts = [members] if members else []
    for mask in masks:
        parts = [half for part in parts for half in (part & mask, part & ~mask) if half]
    return parts
