"""How commits and positions are encoded as bytes. Both back ends use it, and it is part of the stored format.

A commit is one atomic write of records. Its conflict keys are strings that name what it relied on (`reads`) and what it
changes (`write_set`). A position identifies a commit by its revision number, its random identity and, if its writer had
missed other commits, a lineage: a hash of the previous commit's mark.

A "mark" is the stored form of a position without its revision: the commit's identity, a newline, then the lineage.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgpack

from moorage_store.contract import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_RECORDS,
    Commit,
    HistoryLost,
    LogEntry,
    Position,
    TooLarge,
    UnknownFormat,
)

FORMAT = 1
"""The version of the store's own layout. The server versions the contents of record values separately."""
URGENT = b"!urgent\n"
"""The first line of an urgent commit's stored write set. commit.lua has it too."""
RENEWAL = URGENT + b"!renewal\n"
"""The first lines of a renewal's."""
_NOTE = b"\0"
"""Starts the last line of a stored write set if that is the commit's note. No conflict key has this byte."""


class EncodedCommit(NamedTuple):
    """The large parts of a commit, as bytes. In `reads` and `write_set`, each conflict key ends with a newline."""

    reads: bytes
    write_set: bytes
    body: bytes
    """The writes, as the msgpack array [keys, values]."""


def encode_commit(commit: Commit) -> EncodedCommit:
    """Raises TooLarge for a commit over the limits, and ValueError for a name that cannot be stored."""
    writes = commit.writes
    if len(writes) > MAX_COMMIT_RECORDS:
        raise TooLarge(f"a commit of {len(writes):,} records is over the limit of {MAX_COMMIT_RECORDS:,}; split it")
    if not commit.identity:
        raise ValueError("a commit's identity is empty; use a random one")
    _encode_names("identity", (commit.identity,))
    reads = _encode_names("conflict key", commit.reads)
    flags = RENEWAL if commit.renewal else URGENT if commit.urgent else b""
    write_set = flags + _encode_names("conflict key", commit.write_set)
    if commit.note:
        write_set += _NOTE + _encode_names("note", (commit.note,))
    values = list(writes.values())
    size = len(_encode_names("key", writes)) + len(reads) + len(write_set) + sum(map(len, filter(None, values)))
    if size > MAX_COMMIT_BYTES:
        raise TooLarge(f"a commit of {size:,} bytes is over the limit of {MAX_COMMIT_BYTES:,}; split it")
    return EncodedCommit(reads, write_set, _pack_for_lua((list(writes), values)))


def _pack_for_lua(value: object) -> bytes:
    """Encode as msgpack for the Lua scripts. Redis's decoder lacks the binary type, so bytes are written as strings."""
    packed: bytes = msgpack.Packer(use_bin_type=False, buf_size=1024).pack(value)
    return packed


def _encode_names(kind: str, names: Collection[str]) -> bytes:
    """The names, each followed by a newline. `kind` says what they are, for the error message."""
    if not names:
        return b""
    text = "\n".join(names) + "\n"
    if text.count("\n") != len(names) or "\0" in text:
        bad = next(name for name in names if "\n" in name or "\0" in name)
        raise ValueError(f"the {kind} {bad[:100]!r} holds a newline or a NUL; escape them")
    return text.encode()


def mark_of(position: Position) -> bytes:
    """The mark of a position.

    Compare it with a stored mark by prefix, since a position that was rebuilt from its revision and identity has no
    lineage.
    """
    return f"{position.identity}\n{position.lineage}".encode()


def position_at(revision: int, mark: bytes) -> Position:
    identity, _, lineage = mark.decode().partition("\n")
    return Position(revision, identity, lineage)


def entry_at(revision: int, mark: bytes, body: bytes, write_set: bytes) -> LogEntry:
    """`write_set` may be just the end of the stored one, with the note."""
    keys, values = msgpack.unpackb(body, raw=True)
    writes = dict(zip(map(bytes.decode, keys), values, strict=True))
    return LogEntry(position_at(revision, mark), writes, write_set.partition(_NOTE)[2][:-1].decode())


def history_lost(cluster: str, position: Position) -> HistoryLost:
    return HistoryLost(
        f"the log of cluster {cluster!r} does not continue from revision {position.revision}: "
        "it was trimmed, rolled back or flushed"
    )


def log_too_long(cluster: str, position: Position) -> TooLarge:
    return TooLarge(f"the log of cluster {cluster!r} is too long to read after revision {position.revision}")


def unknown_format(subject: str, found: int) -> UnknownFormat:
    return UnknownFormat(f"{subject} is in store format {found}, and this release reads {FORMAT}; upgrade Moorage")
