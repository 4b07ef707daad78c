"""The input and output of the search for devices. Devices, counters and attribute values are given as numbers.

The DRA allocator builds a SearchProblem after it has applied selectors and taints, and subtracted what other claims
use. The search therefore needs to know nothing about Kubernetes objects.
"""

from __future__ import annotations

from enum import IntEnum

from moorage_server.model.base import Value
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.statistics import Statistics

MAX_DEVICES_PER_CLAIM = 32
"""Kubernetes' limit on the number of results in one claim's allocation."""


class SearchDevice(Value, frozen=True):
    """A device of a ResourceSlice, with what is still free of it."""

    shareable: bool = False
    """allowMultipleAllocations: several requests may each take a share. One request never takes two shares of it."""
    capacity: tuple[int, ...] = ()
    """For a shareable device, what is left of each of its capacities."""
    consumes_counters: tuple[tuple[int, int], ...] = ()
    """consumesCounters, as (index into SearchProblem.counters, amount), with no counter twice.

    A shareable device consumes its counters only once, so this is empty if another claim already has a share of it.
    """


class AdminAccess(IntEnum):
    """With admin access, an option may take an unshareable device that another claim has, but not its own claim's."""

    NONE = 0
    COMPETING = 1
    """As up to Kubernetes 1.37. No later request of the problem may take the device without admin access.

    It consumes the device's counters a second time, so an unshareable device must list its counters even if it is
    already allocated. On a shareable device it takes an ordinary share, which needs free capacity like any other.
    """
    INDEPENDENT = 2
    """As from Kubernetes 1.38. It consumes no counters and no capacity, and keeps nothing from other claims."""


class Option(Value, frozen=True):
    """One way to meet a request: its `exactly`, or one subrequest of its `firstAvailable`."""

    count: int
    """How many different candidates it takes. For allocation mode All, that is all of them. 0 can never be met."""
    candidates: tuple[int, ...]
    """Indexes into SearchProblem.devices, most preferred first."""
    needs: tuple[tuple[int, ...], ...] = ()
    """For each candidate, how much of each capacity one share takes. Empty if no candidate is shareable."""
    constraints: tuple[int, ...] = ()
    """Indexes into SearchProblem.constraints."""
    admin: AdminAccess = AdminAccess.NONE


class SearchRequest(Value, frozen=True):
    """One of the requests of a ResourceClaim."""

    claim: int
    """Identifies the claim. The requests of one claim must be adjacent in the problem."""
    options: tuple[Option, ...]
    """Exactly one is used, and earlier ones are preferred."""


class Constraint(Value, frozen=True):
    """A matchAttribute or distinctAttribute constraint. It applies to the devices of the options that list it."""

    distinct: bool
    """If true, no two of those devices may share a value. If false, one value must be common to all of them."""
    values: tuple[frozenset[int], ...]
    """The attribute's values on each device. A device without the attribute has none, and cannot be chosen."""


class SearchProblem(Value, frozen=True):
    """Requests that must all be met at once, and the devices that they may use."""

    devices: tuple[SearchDevice, ...]
    requests: tuple[SearchRequest, ...]
    counters: tuple[int, ...] = ()
    """What is left of each shared counter."""
    constraints: tuple[Constraint, ...] = ()


class RequestChoice(Value, frozen=True):
    """How one request is met."""

    option: int
    """An index into the request's options."""
    devices: tuple[int, ...]
    """Indexes into SearchProblem.devices, in the order of the option's candidates."""


class SearchResult(Value, frozen=True):
    choices: tuple[RequestChoice, ...] | None
    """One for each request: the solution that Kubernetes would find first. None if it is proven that none exists."""
    statistics: Statistics


class SearchTimedOut(OutOfTime):
    """The time budget ran out before the answer was known."""

    def __init__(self, statistics: Statistics) -> None:
        super().__init__(f"the search for devices ran out of time after {statistics.steps} steps")
        self.statistics = statistics
