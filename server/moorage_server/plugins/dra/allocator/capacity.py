"""Works out how much of each of a device's capacities a request consumes (DRA consumable capacity).

A capacity may have a requestPolicy, which supplies a default and rounds a request up to a valid value or step.
"""

from __future__ import annotations

from moorage_server.model.quantity import NANO, Quantity
from moorage_server.model.slices import Capacity, RequestPolicy

Capacities = tuple[tuple[str, Capacity], ...]
"""A device's capacities, by name."""
RequestedCapacity = tuple[tuple[str, Quantity], ...]
"""A request's capacity.requests, by name."""


def consumption(capacities: Capacities, requested: RequestedCapacity) -> tuple[Quantity, ...] | None:
    """The amount consumed of each capacity, which is never less than was requested.

    Returns None if the device lacks a requested capacity, or if a request policy forbids the amount.
    """
    unmatched = dict(requested)
    amounts = []
    for name, capacity in capacities:
        amount = _amount(capacity, unmatched.pop(name, None))
        if amount is None:
            return None
        amounts.append(amount)
    return None if unmatched else tuple(amounts)


def _amount(capacity: Capacity, requested: Quantity | None) -> Quantity | None:
    """A request that does not mention the capacity consumes the policy's default, or else all of it."""
    policy = capacity.policy
    if policy is None:
        return capacity.value if requested is None else requested
    if requested is not None:
        amount = _round_up(requested, policy)
    else:
        amount = capacity.value if policy.default is None else policy.default
    return amount if _allows(policy, amount) else None


def _round_up(requested: Quantity, policy: RequestPolicy) -> Quantity:
    """Round up to the next of validValues, or else to the minimum or the next step of validRange."""
    if policy.minimum is None:
        return next((value for value in policy.valid_values if value.nanos >= requested.nanos), requested)
    if requested.nanos < policy.minimum.nanos:
        return policy.minimum
    if policy.step is None or policy.step.nanos <= 0:
        return requested
    # Kubernetes counts steps in whole units.
    to_next_step = (policy.minimum.whole - requested.whole) % policy.step.whole
    return Quantity((requested.whole + to_next_step) * NANO, "BinarySI")


def _allows(policy: RequestPolicy, amount: Quantity) -> bool:
    if policy.default is not None and amount.nanos == policy.default.nanos:
        return True
    if policy.minimum is None:
        return not policy.valid_values or any(value.nanos == amount.nanos for value in policy.valid_values)
    if policy.maximum is not None and amount.nanos > policy.maximum.nanos:
        return False
    if policy.step is None or policy.step.nanos <= 0:
        return True
    return (amount.whole - policy.minimum.whole) % policy.step.whole == 0
