"""Devices as a snapshot shows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from moorage.v1 import snapshot_pb2
from moorage_server.model import taints
from moorage_server.model.claims import Allocation, DeviceStatus
from moorage_server.model.quantity import Quantity
from moorage_server.plugins.dra.allocator.views import PoolView


def add_devices(message: snapshot_pb2.PoolState, pool: PoolView, which: slice) -> None:
    totals = {(counter.counter_set, counter.name): counter.total for counter in pool.counters}
    sizes = Counter(counter.counter_set for counter in pool.counters if counter.total)
    for view in pool.devices[which]:
        device, consumed = view.device, dict(view.consumed)
        state = message.devices.add(name=device.name, claims=view.holders, available=view.available)
        state.shareable, state.used = bool(device.shareable), bool(view.holders and not consumed)
        state.taints.extend(map(taints.describe, view.taints))
        for name, capacity in device.capacity:
            state.capacity[name] = str(capacity.value)
            if name in consumed and capacity.value.nanos:
                state.consumed[name] = str(Quantity(consumed[name], capacity.value.format))
                state.used = max(state.used, min(consumed[name] / capacity.value.nanos, 1))
        if device.consumes:
            # The mean over the set's counters, so that partitions which tile a GPU add up to one.
            state.counter_set, counters = device.consumes[0]
            shares = (amount / total for name, amount in counters if (total := totals.get((state.counter_set, name))))
            state.counter_share = sum(shares) / max(sizes[state.counter_set], 1)


def binding_state(allocation: Allocation, statuses: Iterable[DeviceStatus]) -> tuple[bool, str]:
    """Whether every binding condition is true, and a failure condition that is."""
    reported = {(s.driver, s.pool, s.device, s.share_id): s.true_conditions for s in statuses}
    ready, failure = True, ""
    for result in allocation.results:
        true = reported.get((result.driver, result.pool, result.device, result.share_id), frozenset())
        ready = ready and true.issuperset(result.binding_conditions)
        failure = failure or next((name for name in result.binding_failure_conditions if name in true), "")
    return ready and not failure, failure
