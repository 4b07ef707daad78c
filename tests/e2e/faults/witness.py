"""Reads the commits that a Redis made from its append-only file, as an independent record for the checker.

The file keeps them even after the log is trimmed or the server crashes.
"""

import hiredis
import msgpack

from moorage_server.state import codec
from tests.e2e.faults.history import Bound, Commit, Hold, Lease, Node


def commits_of(server):
    reader, commits, pending = hiredis.Reader(), [], []
    reader.feed(max(server.folder.glob("appendonlydir/*.incr.aof")).read_bytes())
    while command := reader.gets():
        if command[0].upper() == b"XADD":
            pending.append(_commit(command[2], dict(zip(command[3::2], command[4::2], strict=True))))
        elif command[0].upper() == b"EXEC":
            commits += pending
            pending.clear()
    return commits


def _commit(entry, fields):
    writes, owners = [], {}
    for key, value in zip(*msgpack.unpackb(fields[b"body"], raw=True), strict=True):
        kind, name = key.decode().replace("/default/", "/").split("/")[:2]
        if kind in _FACTS:
            record = value and codec.decode(key.decode(), value)
            fact, read = _FACTS[kind]
            writes.append((fact.__name__, name, record and read(record)))
            if fact is Lease:
                owners[name] = record.owner
    revision = int(entry.partition(b"-")[0])
    return Commit(revision, fields[b"mark"].decode(), fields[b"previous"].decode(), tuple(writes), owners)


def _hold(hold):
    device = "".join(result.device for claim in hold.claims for result in claim.allocation.results)
    return Hold(hold.node, hold.reservation, device, hold.phase.name, bool(hold.displaced))


def _lease(reservation):
    pods = tuple(hold.split("/")[1] for hold in reservation.holds)
    lease = Lease(reservation.owner, pods, reservation.deadline, reservation.expired, bool(reservation.given_up))
    return None if reservation.end_cause else lease


_FACTS = {
    "Node": (Node, lambda node: Node(node.unschedulable)),
    "Pod": (Bound, lambda pod: Bound(pod.node)),
    "Hold": (Hold, _hold),
    "Reservation": (Lease, _lease),
}
