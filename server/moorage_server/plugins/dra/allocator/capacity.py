"""Works out how much of each of a device's capacities a request consumes (DRA consumable capacity).

A capacity may have a requestPolicy, which supplies a default and rounds a request up to a valid value or step.
"""

from __future__ import annotations

from moorage_server.model.base import Value
from moorage_server.model.label_names import INT64_MAX
from moorage_server.model.quantity import NANO, Quantity
from moorage_server.model.slices import Capacity, RequestPolicy

Capacities = tuple[tuple[str, Capacity], ...]
"""A device's capacities, by name."""
RequestedCapacity = tuple[tuple[str, Quantity], ...]
"""A request's capacity.requests, by name."""

_MILLI = NANO // 1000


class CapacityRules(Value, frozen=True):
    """How the capacities of one driver's devices are named and rounded in Kubernetes 1.<minor>."""

    driver: str
    minor: int

    def key(self, name: str) -> str:
        """Equal for the names of one capacity. From 1.38, a name means the same with the driver's domain or without."""
        return name.removeprefix(f"{self.driver}/") if self.minor >= 38 else name

    def effective(self, capacities: Capacities) -> Capacities:
        """If a device has both spellings of a name, only the one with the domain counts."""
        hidden = {key for name, _ in capacities if "/" in name and (key := self.key(name)) != name}
        return tuple([entry for entry in capacities if entry[0] not in hidden]) if hidden else capacities

    def consumption(self, capacities: Capacities, requested: RequestedCapacity) -> tuple[Quantity, ...] | None:
        """The amount consumed of each of the effective capacities, which is never less than was requested.

        Returns None if the device lacks a requested capacity, or if a request policy forbids the amount.
        """
        unmatched = {self.key(name): amount for name, amount in requested}
        amounts = []
        for name, capacity in capacities:
            amount = self._amount(capacity, unmatched.pop(self.key(name), None))
            if amount is None:
                return None
            amounts.append(amount)
        return None if unmatched else tuple(amounts)

    def within_totals(self, capacities: Capacities, requested: RequestedCapacity) -> bool:
        """Whether the device has each requested amount in all, whatever its request policies say."""
        totals = {self.key(name): capacity.value.nanos for name, capacity in capacities}
        return all(amount.nanos <= totals.get(self.key(name), -1) for name, amount in requested)

    def error(self, capacities: Capacities, requested: RequestedCapacity, admin: bool) -> str:
        """Why Kubernetes 1.38 gives up on a request when it comes to this device. Empty if it does not."""
        published = {self.key(name): capacity for name, capacity in self.effective(capacities)}
        keys = [self.key(name) for name, _ in requested]
        if twice := [key for key in published if keys.count(key) > 1]:
            return f"asks for capacity {twice[0]} both with and without the domain {self.driver}; keep one of them"
        if admin or not published.keys() >= set(keys):
            return ""
        for key, (name, amount) in zip(keys, requested, strict=True):
            policy = published[key].policy
            if policy and policy.minimum and policy.step and amount.nanos >= policy.minimum.nanos:
                unit = self._unit(policy)
                too_fine = unit == _MILLI and amount.nanos % _MILLI
                if too_fine or self._round_up(amount, policy).nanos > INT64_MAX * unit:
                    return f"asks for {amount} of {name}, which Kubernetes cannot round to a step of {policy.step}"
        return ""

    def _amount(self, capacity: Capacity, requested: Quantity | None) -> Quantity | None:
        """A request that does not mention the capacity consumes the policy's default, or else all of it."""
        policy = capacity.policy
        if policy is None:
            return capacity.value if requested is None else requested
        if requested is not None:
            amount = self._round_up(requested, policy)
        else:
            amount = capacity.value if policy.default is None else policy.default
        return amount if self._allows(policy, amount) else None

    def _round_up(self, requested: Quantity, policy: RequestPolicy) -> Quantity:
        """Round up to the next of validValues, or else to the minimum or the next step of validRange."""
        if policy.minimum is None:
            return next((value for value in policy.valid_values if value.nanos >= requested.nanos), requested)
        if requested.nanos < policy.minimum.nanos:
            return policy.minimum
        if policy.step is None or policy.step.nanos <= 0:
            return requested
        unit = self._unit(policy)
        amount, minimum, step = (_in_units(each, unit) for each in (requested, policy.minimum, policy.step))
        rounded = amount + (minimum - amount) % step
        return Quantity(rounded * unit, policy.step.format if self.minor >= 38 else "BinarySI")

    def _allows(self, policy: RequestPolicy, amount: Quantity) -> bool:
        if policy.default is not None and amount.nanos == policy.default.nanos:
            return True
        if policy.minimum is None:
            return not policy.valid_values or any(value.nanos == amount.nanos for value in policy.valid_values)
        if policy.maximum is not None and amount.nanos > policy.maximum.nanos:
            return False
        if policy.step is None or policy.step.nanos <= 0:
            return True
        unit = self._unit(policy)
        return (_in_units(amount, unit) - _in_units(policy.minimum, unit)) % _in_units(policy.step, unit) == 0

    def _unit(self, policy: RequestPolicy) -> int:
        """Steps are counted in whole units. From 1.38 they are in thousandths, if the range can be written in those."""
        bounds = [each.nanos for each in (policy.minimum, policy.maximum, policy.step) if each is not None]
        in_thousandths = all(each % _MILLI == 0 and each <= INT64_MAX * _MILLI for each in bounds)
        return _MILLI if self.minor >= 38 and in_thousandths else NANO


def may_be_an_error(requested: RequestedCapacity) -> bool:
    """False if `CapacityRules.error` is empty for every device, short of a step of several pebibytes."""
    identifiers = {name.split("/", 1)[-1] for name, _ in requested}
    return len(identifiers) < len(requested) or any(
        amount.nanos % _MILLI or amount.nanos > INT64_MAX * _MILLI // 2 for _, amount in requested
    )


def _in_units(amount: Quantity, unit: int) -> int:
    """Rounded up."""
    return -(-amount.nanos // unit)
