"""Reads and writes the file that `moorage export` makes and `moorage import` loads.

Each line is a JSON object: first a header, then each cluster's name followed by its records, and last the SHA-256
checksum of all the earlier lines.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

import msgspec

from moorage_server.admin.cluster_records import read_record
from moorage_server.commit.clusters import cluster_name
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.state.codec import UnreadableRecord
from moorage_store import UnknownFormat

FORMAT = 1
_MAX_LINE_BYTES = 64 * 2**20

Records = Mapping[str, bytes]
"""One cluster's records: the encoded value for each key, exactly as the store keeps it."""


class _HeaderLine(msgspec.Struct):
    """The first line. Every later format must keep these two fields, so that this release can refuse it clearly."""

    type: str
    format: int


class _ClusterLine(msgspec.Struct, tag="cluster", forbid_unknown_fields=True):
    name: str


class _RecordLine(msgspec.Struct, tag="record", forbid_unknown_fields=True, gc=False):
    key: str
    value: bytes


class _ChecksumLine(msgspec.Struct, tag="end", forbid_unknown_fields=True):
    sha256: str


_HEADER = _HeaderLine("moorage-export", FORMAT)
_decode_line = msgspec.json.Decoder(_ClusterLine | _RecordLine | _ChecksumLine).decode
_FIX = "copy the file again, or export again"


def write_export(file: IO[bytes], clusters: Iterable[tuple[str, Records]]) -> None:
    def entries() -> Iterator[msgspec.Struct]:
        yield _HEADER
        for name, records in clusters:
            yield _ClusterLine(name)
            yield from (_RecordLine(key, records[key]) for key in sorted(records))

    digest = hashlib.sha256()
    for entry in entries():
        line = msgspec.json.encode(entry) + b"\n"
        digest.update(line)
        file.write(line)
    file.write(msgspec.json.encode(_ChecksumLine(digest.hexdigest())) + b"\n")


def read_export(file: IO[bytes]) -> dict[str, dict[str, bytes]]:
    """The records of each cluster, by cluster name.

    Raises InvalidInput if the file is damaged, and UnknownFormat if this release cannot decode it or a record in it.
    """
    clusters: dict[str, dict[str, bytes]] = {}
    records = None
    for place, entry in _verified_entries(file):
        if isinstance(entry, _ClusterLine):
            if entry.name in clusters or entry.name != cluster_name(entry.name):
                raise InvalidInput(place, f"the cluster name {quote(entry.name)} is empty or repeated", _FIX)
            records = clusters[entry.name] = {}
        # A record must follow a cluster's line, appear once, and have no newline or NUL in its key.
        elif records is None or entry.key in records or "\n" in entry.key or "\0" in entry.key:
            raise InvalidInput(place, f"the record {quote(entry.key)} is misnamed, misplaced or repeated", _FIX)
        else:
            records[entry.key] = entry.value
    # Records are decoded only after the checksum has passed, so that damage to the file is not blamed on the store.
    for name, records in clusters.items():
        try:
            for key, value in records.items():
                read_record(key, value)
        except UnreadableRecord as error:
            raise UnknownFormat(f"cluster {quote(name)} of the export cannot be read: {error}") from error
    return clusters


def _verified_entries(file: IO[bytes]) -> Iterator[tuple[str, _ClusterLine | _RecordLine]]:
    """Each line after the header, with its place for error messages. The checksum is verified at the end."""
    first = file.readline(_MAX_LINE_BYTES)
    _check_header(first)
    digest = hashlib.sha256(first)
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 2):
        place = f"line {number}"
        try:
            entry = _decode_line(line)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(place, f"the export is cut short or damaged ({quote(str(error))})", _FIX) from None
        if isinstance(entry, _ChecksumLine):
            if entry.sha256 != digest.hexdigest() or file.read(1):
                raise InvalidInput(place, "the export is damaged: it does not match its checksum", _FIX)
            return
        digest.update(line)
        yield place, entry
    raise InvalidInput("", "the export is cut short: it has no last line", _FIX)


def _check_header(line: bytes) -> None:
    try:
        header = msgspec.json.decode(line, type=_HeaderLine)
    except (ValueError, RecursionError):
        header = None
    if header is None or header.type != _HEADER.type or header.format < 1:
        raise InvalidInput("line 1", "this is not an export", "give a file that `moorage export` wrote, uncompressed")
    if header.format > FORMAT:
        raise UnknownFormat(
            f"the export is in format {quote(header.format)}, and this release reads {FORMAT}; upgrade Moorage"
        )
