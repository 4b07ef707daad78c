"""Reads whole clusters from a store and writes them to another, for `moorage export` and `moorage import`.

A store is the Redis or SQLite database in which Moorage keeps its records, separately for each named cluster.

Workers are the Moorage server processes that use it, and a revision is the number of one of its commits.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage_server.admin.export_file import Records
from moorage_server.commit.clusters import DEFAULT
from moorage_server.model.call_errors import NotFoundError, PreconditionFailed
from moorage_server.model.errors import quote
from moorage_server.state import codec, keys
from moorage_server.state.conflict_keys import CONFIGURATION
from moorage_server.state.records import Reservation
from moorage_store import Commit, Committed, Store, StoreSnapshot

MAX_RECORDS_PER_COMMIT = 20_000
MAX_BYTES_PER_COMMIT = 16 * 2**20
"""An import is split into commits of limited size, because Redis does nothing else while it commits."""

_Writes = dict[str, bytes | None]
"""The new value for each key. None deletes the record."""


def chosen_clusters(present: Collection[str], named: Sequence[str], source: str) -> list[str]:
    """The clusters that the user named, or all that are present if none was. `source` is for the error message."""
    for name in named:
        if name not in present and name != DEFAULT:
            raise NotFoundError(f"{source} has no cluster {quote(name)}; it has {quote(sorted(present))}")
    return sorted(set(named or present))


def records_of(store: Store, cluster: str) -> Records:
    """A cluster's records at one revision. They are not decoded, so that a damaged cluster can be exported too."""
    records = store.load(cluster).records
    if keys.IMPORTING in records:
        raise PreconditionFailed(f"an import of cluster {quote(cluster)} has not finished; run it again first")
    return {key: value for key, (_, value) in records.items()}


def import_clusters(store: Store, clusters: Mapping[str, Records]) -> Iterator[str]:
    """Import each cluster, and yield its name when it is done. Writes nothing if the store has data for any of them."""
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


def _import(store: Store, cluster: str, records: Records, image: StoreSnapshot) -> None:
    """Replace `image`, which is what the store has for the cluster: nothing, or an unfinished import.

    An import that takes several commits writes a marker record, which its last commit deletes. While the marker exists,
    workers refuse to serve the cluster, and another import may start over.
    """
    # Leave out the status of `moorage sync`. The cluster has changed since the export, so it must be synced again.
    wanted = {key: value for key, value in records.items() if key != keys.MIRROR_STATUS}
    deletions = dict.fromkeys(image.records.keys() - {keys.IMPORTING})
    batches = list(_batches({**deletions, **wanted}))
    position = image.position
    for number, writes in enumerate(batches, 1):
        commit_id = secrets.token_hex(8)
        for key, value in writes.items():
            if value is not None and keys.split_key(key)[0] == keys.RESERVATION:
                writes[key] = _with_new_history(commit_id, key, value)
        if len(batches) > 1 or image.records:
            writes[keys.IMPORTING] = None if number == len(batches) else b"unfinished"
        # Any decision that a worker made on the empty cluster read one of these keys, so the store will reject it.
        commit = Commit(position, commit_id, writes, write_set=(keys.SETTINGS, CONFIGURATION), exclusive=True)
        if not isinstance(outcome := store.commit(cluster, commit), Committed):
            raise PreconditionFailed(f"something else wrote to cluster {quote(cluster)}; stop it, and import again")
        position = outcome.position


def _batches(writes: _Writes) -> Iterator[_Writes]:
    batch: _Writes = {}
    size = 0
    for key, value in writes.items():
        if len(batch) >= MAX_RECORDS_PER_COMMIT or size >= MAX_BYTES_PER_COMMIT:
            yield batch
            batch, size = {}, 0
        batch[key] = value
        size += len(value or b"")
    yield batch


def _with_new_history(commit_id: str, key: str, value: bytes) -> bytes:
    """A stored reservation, changed to say that the importing commit created it.

    Revision numbers start again in the new store, so a retry of the reservation's request must not get the old ones.
    """
    reservation = codec.decode(key, value)
    assert isinstance(reservation, Reservation)
    return codec.encode(replace(reservation, history=commit_id, revision=0, decided_at=(0, "")))
