"""The export file: JSON lines. A header, then each cluster followed by its records, then a checksum of all that."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

import msgspec

from moorage_server.admin.contents import read_record
from moorage_server.commit.clusters import cluster_name
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.state.codec import UnreadableRecord
from moorage_store import UnknownFormat

FORMAT = 1
LONGEST_LINE = 64 * 2**20

Records = Mapping[str, bytes]
"""Values by key, as the store keeps them."""


class _Header(msgspec.Struct):
    """Every later format starts with these two fields too."""

    type: str
    format: int


class _Cluster(msgspec.Struct, tag="cluster", forbid_unknown_fields=True):
    name: str


class _Record(msgspec.Struct, tag="record", forbid_unknown_fields=True, gc=False):
    key: str
    value: bytes


class _End(msgspec.Struct, tag="end", forbid_unknown_fields=True):
    sha256: str


_HEADER = _Header("moorage-export", FORMAT)
_decode_line = msgspec.json.Decoder(_Cluster | _Record | _End).decode
_AGAIN = "copy the file again, or export again"


def write_export(file: IO[bytes], clusters: Iterable[tuple[str, Records]]) -> None:
    def entries() -> Iterator[msgspec.Struct]:
        yield _HEADER
        for name, records in clusters:
            yield _Cluster(name)
            yield from (_Record(key, records[key]) for key in sorted(records))

    digest = hashlib.sha256()
    for entry in entries():
        line = msgspec.json.encode(entry) + b"\n"
        digest.update(line)
        file.write(line)
    file.write(msgspec.json.encode(_End(digest.hexdigest())) + b"\n")


def read_export(file: IO[bytes]) -> dict[str, dict[str, bytes]]:
    """The records of each cluster, of which every one can be read. Raises InvalidInput or UnknownFormat."""
    clusters: dict[str, dict[str, bytes]] = {}
    records = None
    for place, entry in _verified_entries(file):
        if isinstance(entry, _Cluster):
            if entry.name in clusters or entry.name != cluster_name(entry.name):
                raise InvalidInput(place, f"the cluster name {quote(entry.name)} is empty or repeated", _AGAIN)
            records = clusters[entry.name] = {}
        elif records is None or entry.key in records or "\n" in entry.key or "\0" in entry.key:
            raise InvalidInput(place, f"the record {quote(entry.key)} is misnamed, misplaced or repeated", _AGAIN)
        else:
            records[entry.key] = entry.value
    # Only after the checksum, so that a file which was damaged on the way is not blamed on its store.
    for name, records in clusters.items():
        try:
            for key, value in records.items():
                read_record(key, value)
        except UnreadableRecord as error:
            raise UnknownFormat(f"cluster {quote(name)} of the export cannot be read: {error}") from error
    return clusters


def _verified_entries(file: IO[bytes]) -> Iterator[tuple[str, _Cluster | _Record]]:
    first = file.readline(LONGEST_LINE)
    _check_header(first)
    digest = hashlib.sha256(first)
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 2):
        place = f"line {number}"
        try:
            entry = _decode_line(line)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(place, f"the export is cut short or damaged ({quote(str(error))})", _AGAIN) from None
        if isinstance(entry, _End):
            if entry.sha256 != digest.hexdigest() or file.read(1):
                raise InvalidInput(place, "the export is damaged: it does not match its checksum", _AGAIN)
            return
        digest.update(line)
        yield place, entry
    raise InvalidInput("", "the export is cut short: it has no last line", _AGAIN)


def _check_header(line: bytes) -> None:
    try:
        header = msgspec.json.decode(line, type=_Header)
    except (ValueError, RecursionError):
        header = None
    if header is None or header.type != _HEADER.type or header.format < 1:
        raise InvalidInput("line 1", "this is not an export", "give a file that `moorage export` wrote, uncompressed")
    if header.format > FORMAT:
        raise UnknownFormat(
            f"the export is in format {quote(header.format)}, and this release reads {FORMAT}; upgrade Moorage"
        )
