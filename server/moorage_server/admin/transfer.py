"""Takes clusters out of a store, and puts them into another."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.admin.export_file import Records
from moorage_server.commit.clusters import DEFAULT
from moorage_server.model.call_errors import NotFound, PreconditionFailed
from moorage_server.model.errors import quote
from moorage_server.state import codec, keys
from moorage_server.state.conflict_keys import CONFIGURATION
from moorage_server.state.records import Reservation
from moorage_store import Commit, Committed, Image, Store

RECORDS_A_COMMIT = 20_000
BYTES_A_COMMIT = 16 * 2**20
"""Redis does nothing else while it commits."""

_Writes = dict[str, bytes | None]


def chosen_clusters(present: Collection[str], named: Sequence[str], source: str) -> list[str]:
    """Those named, or all."""
    for name in named:
        if name not in present and name != DEFAULT:
            raise NotFound(f"{source} has no cluster {quote(name)}; it has {quote(sorted(present))}")
    return sorted(set(named or present))


def records_of(store: Store, cluster: str) -> Records:
    """As of one revision. They are not read, so a damaged one can be saved too."""
    records = store.load(cluster).records
    if keys.IMPORTING in records:
        raise PreconditionFailed(f"an import of cluster {quote(cluster)} has not finished; run it again first")
    return {key: value for key, (_, value) in records.items()}


def import_clusters(store: Store, clusters: Mapping[str, Records]) -> Iterator[str]:
    """Gives each name once its cluster is in. Writes nothing unless all of them are empty in the store."""
    images = {name: store.load(name) for name in clusters}
    for name, image in images.items():
        if image.records and keys.IMPORTING not in image.records:
            raise PreconditionFailed(
                f"cluster {quote(name)} is not empty in this store, so nothing was imported; "
                "use a new store, or name the other clusters"
            )
    for name, records in clusters.items():
        _import(store, name, records, images[name])
        yield name


def _import(store: Store, cluster: str, records: Records, image: Image) -> None:
    """Until the last commit takes the marker away, workers refuse the cluster, and another import replaces it."""
    # The mirror missed whatever happened since the export, so it has to sync again before it is trusted.
    wanted = {key: value for key, value in records.items() if key != keys.MIRROR_STATUS}
    batches = list(_batches({**dict.fromkeys(image.records.keys() - {keys.IMPORTING}), **wanted}))
    position = image.position
    for number, writes in enumerate(batches, 1):
        identity = secrets.token_hex(8)
        for key, value in writes.items():
            if value is not None and keys.split_key(key)[0] == keys.RESERVATION:
                writes[key] = _made_by(identity, key, value)
        if len(batches) > 1 or image.records:
            writes[keys.IMPORTING] = None if number == len(batches) else b"unfinished"
        # Whatever a worker decided on the empty cluster read one of these.
        commit = Commit(position, identity, writes, bumps=(keys.SETTINGS, CONFIGURATION), exclusive=True)
        if not isinstance(outcome := store.commit(cluster, commit), Committed):
            raise PreconditionFailed(f"something else wrote to cluster {quote(cluster)}; stop it, and import again")
        position = outcome.position


def _batches(writes: _Writes) -> Iterator[_Writes]:
    batch: _Writes = {}
    size = 0
    for key, value in writes.items():
        if len(batch) >= RECORDS_A_COMMIT or size >= BYTES_A_COMMIT:
            yield batch
            batch, size = {}, 0
        batch[key] = value
        size += len(value or b"")
    yield batch


def _made_by(identity: str, key: str, value: bytes) -> bytes:
    """Revisions start again, so a retry of its request is told of the commit that imports it."""
    reservation = codec.decode(key, value)
    assert isinstance(reservation, Reservation)
    return codec.encode(replace(reservation, history=identity, revision=0, judged_at=(0, "")))
