"""Lets an operation see a demand's DeviceClasses, and the claim templates of its ComputeDomains, as the cluster's own.

A demand is the pods of one request, with the objects that came with them. The plugins' indexes know only what is in the
state, so these objects are put there for the length of the operation. They are never stored. A hold (the room that is
reserved for a pod) does not need them afterwards, since it has its own copy of each claim and its allocation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from moorage_server.model.claims import DeviceClass
from moorage_server.model.policies import PriorityClass, RuntimeClass
from moorage_server.scheduler.demand import Demand, same_settings
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction

T = TypeVar("T")

_CLASSES = (DeviceClass, PriorityClass, RuntimeClass)


def assuming(demand: Demand, operation: Callable[[Transaction], T]) -> Callable[[Transaction], T]:
    """The operation, run with those of `demand.assumed` that the cluster lacks. It also sets `demand.overridden`."""
    if not demand.assumed and not demand.supplied:
        return operation

    def run(transaction: Transaction) -> T:
        state = transaction.state
        demand.overridden = [
            obj
            for obj in (*demand.assumed.values(), *demand.supplied.values())
            if isinstance(obj, _CLASSES) and not same_settings(obj, state.objects(type(obj)).get(obj.meta.key, obj))
        ]
        missing = {key: obj for obj in demand.assumed.values() if (key := keys.key_of(obj)) not in state.records}
        # The decision is outdated if the cluster gets one of these objects before it is committed.
        transaction.reads.update(missing)
        for key, obj in missing.items():
            state.put(key, obj)
        try:
            return operation(transaction)
        finally:
            for key in missing:
                state.put(key, None)

    return run
