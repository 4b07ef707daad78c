"""What a request takes of a device's capacities, after the device's request policies."""

from __future__ import annotations

from moorage_server.model.quantity import NANO, Quantity
from moorage_server.model.slices import Capacity, RequestPolicy

Capacities = tuple[tuple[str, Capacity], ...]
Requested = tuple[tuple[str, Quantity], ...]


def consumption(capacities: Capacities, requested: Requested) -> tuple[Quantity, ...] | None:
    """The amount of each capacity, never less than was asked. None if one is missing or its policy forbids it."""
    asked = dict(requested)
    amounts = []
    for name, capacity in capacities:
        amount = _amount(capacity, asked.pop(name, None))
        if amount is None:
            return None
        amounts.append(amount)
    return None if asked else tuple(amounts)


def _amount(capacity: Capacity, asked: Quantity | None) -> Quantity | None:
    policy = capacity.policy
    if policy is None:
        return capacity.value if asked is None else asked
    if asked is not None:
        amount = _round_up(asked, policy)
    else:
        amount = capacity.value if policy.default is None else policy.default
    return amount if _allows(policy, amount) else None


def _round_up(asked: Quantity, policy: RequestPolicy) -> Quantity:
    if policy.minimum is None:
        return next((value for value in policy.valid_values if value.nanos >= asked.nanos), asked)
    if asked.nanos < policy.minimum.nanos:
        return policy.minimum
    if policy.step is None or policy.step.nanos <= 0:
        return asked
    # Kubernetes counts steps in whole units.
    return Quantity((asked.whole + (policy.minimum.whole - asked.whole) % policy.step.whole) * NANO, "BinarySI")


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
