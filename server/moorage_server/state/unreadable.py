"""Puts into words an Unreadable record: an object that Kubernetes has, and that Moorage could not read.

Such an object is *fenced off*: what it may affect is not given out, and the rest of the cluster is served as usual.
ingest/unreadable.py makes the records, and plugins/unreadable/ refuses the placements.
"""

from __future__ import annotations

from moorage_server.model.policies import DaemonSet, PodDisruptionBudget
from moorage_server.model.queues import ClusterQueue, Cohort, LocalQueue
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import CSIStorageCapacity
from moorage_server.state import keys
from moorage_server.state.records import Unreadable


def explain(record: Unreadable) -> str:
    return f"{record.kind} {record.key} cannot be read: {record.problem}"


def effect(record: Unreadable) -> str:
    """What is refused because of the object, as a clause."""
    if record.kind == PodDisruptionBudget.kind:
        return f"no pod in namespace {keys.split_object_key(record.key)[0]} can be drained"
    if record.kind == DaemonSet.kind:
        return "the room that it needs on new nodes is unknown"
    if record.kind == CSIStorageCapacity.kind:
        return "its capacity is not used"
    if record.kind in (ClusterQueue.kind, Cohort.kind):
        return "where queues are enforced, neither its pods nor those of any queue in a cohort are placed"
    if record.kind == LocalQueue.kind:
        return f"where queues are enforced, no pod in namespace {keys.split_object_key(record.key)[0]} is placed"
    if record.pools:
        drivers = ", ".join(sorted({driver or "any driver" for driver, _ in record.pools}))
        if record.kind == ResourceSlice.kind:
            return f"no device of {drivers} is allocated" + (f" on node {record.node}" if record.node else "")
        pools = ", ".join(sorted({pool or "any pool" for _, pool in record.pools}))
        return f"no device of {drivers} is allocated on the nodes that reach {pools}"
    if record.node:
        domains = "".join(f", and its anti-affinity applies to the whole {key}" for key in sorted(dict(record.domains)))
        return f"node {record.node} takes no new pods{domains}"
    return "it is not placed" if record.kind == "Pod" else "pods that refer to it are not placed"
