"""Lets an operation see a demand's DeviceClasses, and the claim templates of its ComputeDomains, as the cluster's own.

A demand is the pods of one request, with the objects that came with them. The plugins' indexes know only what is in the
state, so these objects are put there for the length of the operation. They are never stored. A hold (the room that is
reserved for a pod) does not need them afterwards, since it has its own copy of each claim and its allocation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from moorage_server.model.base import KubeObject
from moorage_server.model.claims import DeviceClass
from moorage_server.model.policies import PriorityClass, RuntimeClass
from moorage_server.scheduler.demand import Demand, same_settings
from moorage_server.scheduler.what_if.changes import with_changes
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.transaction import Transaction

T = TypeVar("T")

_CLASSES = (DeviceClass, PriorityClass, RuntimeClass)


def assuming(demand: Demand, operation: Callable[[Transaction], T]) -> Callable[[Transaction], T]:
    """The operation, run with those of `demand.assumed` that the cluster lacks. It also sets `demand.overridden`.

    The operation also sees the demand and the cluster as the demand's `what_if` changes them.
    """
    if demand.what_if:
        operation = with_changes(demand, operation)
    if not demand.assumed and not demand.supplied:
        return operation

    def run(transaction: Transaction) -> T:
        state = transaction.state
        given = (*demand.assumed.values(), *demand.supplied.values())
        demand.overridden = [(obj, why) for obj in given if (why := _why_overridden(obj, state))]
        missing = {key: obj for obj in demand.assumed.values() if (key := keys.key_of(obj)) not in state.records}
        # The decision is outdated if the cluster gets one of these objects before it is committed.
        transaction.reads.update(missing)
        for obj, _ in demand.overridden:
            missing.pop(keys.key_of(obj), None)
        for key, obj in missing.items():
            state.put(key, obj)
        try:
            return operation(transaction)
        finally:
            for key in missing:
                state.put(key, None)

    return run


def _why_overridden(obj: KubeObject, state: ClusterState) -> str:
    """Why one of the cluster's classes is used in place of this object. Empty if none is."""
    if not isinstance(obj, _CLASSES):
        return ""
    if stored := state.objects(type(obj)).get(obj.meta.key):
        same = same_settings(obj, stored)
        return "" if same else "the cluster has a different one of this name, which was used instead"
    # Kubernetes knows only the cluster's class, so it would give the pod that class's devices.
    if isinstance(obj, DeviceClass) and (resource := obj.extended_resource):
        owners = [name for name, other in state.objects(DeviceClass).items() if other.extended_resource == resource]
        if owners:
            return f"its extendedResourceName, {resource}, belongs to the cluster's DeviceClass {min(owners)}"
    return ""
