"""How commits and positions are written down, in both back ends.

A *mark* is a position without its revision: the identity, a newline, then the lineage.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgpack

from moorage_store.contract import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_RECORDS,
    Commit,
    Entry,
    HistoryLost,
    Position,
    TooLarge,
    UnknownFormat,
)

FORMAT = 1
"""The version of the store's own layout. What is inside a record's value is its writer's business."""


class Packed(NamedTuple):
    reads: bytes
    bumps: bytes
    body: bytes


def pack(commit: Commit) -> Packed:
    """Checks the commit's names and size."""
    writes = commit.writes
    if len(writes) > MAX_COMMIT_RECORDS:
        raise TooLarge(f"a commit of {len(writes):,} records is over the limit of {MAX_COMMIT_RECORDS:,}; split it")
    if not commit.identity:
        raise ValueError("a commit's identity is empty; use a random one")
    _lines("identity", (commit.identity,))
    reads, bumps, values = _lines("guard", commit.reads), _lines("guard", commit.bumps), list(writes.values())
    size = len(_lines("key", writes)) + len(reads) + len(bumps) + sum(map(len, filter(None, values)))
    if size > MAX_COMMIT_BYTES:
        raise TooLarge(f"a commit of {size:,} bytes is over the limit of {MAX_COMMIT_BYTES:,}; split it")
    return Packed(reads, bumps, for_lua((list(writes), values)))


def for_lua(value: object) -> bytes:
    """Redis's msgpack reader does not know the bin type, so bytes go as strings."""
    packed: bytes = msgpack.Packer(use_bin_type=False, buf_size=1024).pack(value)
    return packed


def _lines(kind: str, names: Collection[str]) -> bytes:
    if not names:
        return b""
    text = "\n".join(names) + "\n"
    if text.count("\n") != len(names) or "\0" in text:
        bad = next(name for name in names if "\n" in name or "\0" in name)
        raise ValueError(f"the {kind} {bad[:100]!r} holds a newline or a NUL; escape them")
    return text.encode()


def mark_of(position: Position) -> bytes:
    """A prefix of the stored mark, also when the position was rebuilt without its lineage."""
    return f"{position.identity}\n{position.lineage}".encode()


def position_at(revision: int, mark: bytes) -> Position:
    identity, _, lineage = mark.decode().partition("\n")
    return Position(revision, identity, lineage)


def entry_at(revision: int, mark: bytes, body: bytes) -> Entry:
    keys, values = msgpack.unpackb(body, raw=True)
    return Entry(position_at(revision, mark), dict(zip(map(bytes.decode, keys), values, strict=True)))


def history_lost(cluster: str, position: Position) -> HistoryLost:
    return HistoryLost(
        f"the log of cluster {cluster!r} does not continue from revision {position.revision}: "
        "it was trimmed, rolled back or flushed"
    )


def unknown_format(subject: str, found: int) -> UnknownFormat:
    return UnknownFormat(f"{subject} is in store format {found}, and this release reads {FORMAT}; upgrade Moorage")
