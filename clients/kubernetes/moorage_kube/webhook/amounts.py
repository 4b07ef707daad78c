"""Compares what a scheduler's write takes with what Moorage has reserved for it."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_kube.api.client import Json
from moorage_kube.binding.claims import devices_of


def takes_the_same(one: Json, other: Json) -> bool:
    """Whether two allocations take the same devices in the same way: whole, as equal shares, or with admin access."""
    return devices_of(one) == devices_of(other) and all(
        bool(first.get("adminAccess")) == bool(second.get("adminAccess"))
        and ("shareID" in first) == ("shareID" in second)
        and same_amounts(first.get("consumedCapacity", {}), second.get("consumedCapacity", {}))
        for first, second in zip(_sorted_results(one), _sorted_results(other), strict=True)
    )


def pod_total(extra_resources: Sequence[Json]) -> Json:
    """The requests for the whole pod in a value of status.extraNodeAllocatableResources."""
    return next((each.get("requests", {}) for each in extra_resources if not each.get("containerName")), {})


def same_amounts(one: Json, other: Json) -> bool:
    """Whether two maps of quantities are equal, however each is written. A missing one counts as zero."""
    if one == other:
        return True
    # The official client is slow to import, and is seldom needed.
    from kubernetes.utils.quantity import parse_quantity

    return all(
        parse_quantity(one.get(name, 0)) == parse_quantity(other.get(name, 0))  # type: ignore[no-untyped-call]
        for name in one.keys() | other.keys()
    )


def _sorted_results(allocation: Json) -> list[Json]:
    results = allocation.get("devices", {}).get("results", ())
    return sorted(results, key=lambda each: (each["request"], each["driver"], each["pool"], each["device"]))
