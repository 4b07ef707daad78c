"""Reports the state of DRA devices in a Snapshot response: how used each is, and whether it is ready for binding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from moorage.v1 import snapshot_pb2
from moorage_server.model import taints
from moorage_server.model.claims import Allocation, DeviceStatus
from moorage_server.model.quantity import Quantity
from moorage_server.model.slices import Device
from moorage_server.plugins.dra.allocator.views import PoolView

_MODEL_ATTRIBUTES = ("productName", "model", "product")


def device_states(pool: PoolView) -> Iterator[snapshot_pb2.DeviceState]:
    counter_totals = {(counter.counter_set, counter.name): counter.total for counter in pool.counters}
    counters_per_set = Counter(counter.counter_set for counter in pool.counters if counter.total)
    for view in pool.devices:
        device, consumed = view.device, dict(view.consumed)
        state = snapshot_pb2.DeviceState(name=device.name, claims=view.holders, available=view.available)
        state.shareable, state.model = bool(device.shareable), _model(device)
        # A device that is allocated whole is fully used. A shared one is as used as its fullest capacity.
        state.used = 1.0 if view.holders and not consumed else 0.0
        state.taints.extend(map(taints.describe, view.taints))
        for name, capacity in device.capacity:
            state.capacity[name] = str(capacity.value)
            if name in consumed and capacity.value.nanos:
                state.consumed[name] = str(Quantity(consumed[name], capacity.value.format))
                state.used = max(state.used, min(consumed[name] / capacity.value.nanos, 1))
        if device.consumes:
            # A partition's share is its mean share of the set's counters, so partitions that fill a GPU add up to 1.
            state.counter_set, counters = device.consumes[0]
            shares = []
            for name, amount in counters:
                if total := counter_totals.get((state.counter_set, name)):
                    shares.append(amount / total)
            state.counter_share = sum(shares) / max(counters_per_set[state.counter_set], 1)
        yield state


def _model(device: Device) -> str:
    found = {name.rpartition("/")[2]: each.values[0] for name, each in device.attributes if each.values}
    return next((str(found[name]) for name in _MODEL_ATTRIBUTES if found.get(name)), "")


def binding_readiness(allocation: Allocation, statuses: Iterable[DeviceStatus]) -> tuple[bool, str]:
    """Returns whether the devices are ready for binding, and the first failure condition that is true, if any."""
    reported = {(s.driver, s.pool, s.device, s.share_id): s.true_conditions for s in statuses}
    ready, failure = True, ""
    for result in allocation.results:
        true_conditions = reported.get((result.driver, result.pool, result.device, result.share_id), frozenset())
        ready = ready and true_conditions.issuperset(result.binding_conditions)
        failure = failure or next((name for name in result.binding_failure_conditions if name in true_conditions), "")
    return ready and not failure, failure
