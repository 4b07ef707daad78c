"""A device search with Kubernetes taken out: devices, counters and attribute values are just numbers.

Selectors, taints and what other claims hold have been applied before a Problem is made.
"""

from __future__ import annotations

from moorage_server.model.base import Value
from moorage_server.model.budget import OutOfTime
from moorage_server.model.statistics import Statistics

MAX_DEVICES_PER_CLAIM = 32


class Unit(Value, frozen=True):
    """A device."""

    shareable: bool = False
    """Several requests may each take a share. One request never takes the same device twice."""
    room: tuple[int, ...] = ()
    """What is left of each capacity of a shareable device."""
    draws: tuple[tuple[int, int], ...] = ()
    """(counter, amount), no counter twice. Charged once however many shares are taken: empty if held shares paid."""


class Option(Value, frozen=True):
    """One way to meet a request: `count` different devices out of `candidates`."""

    count: int
    """For allocation mode All, the number of candidates. An option with a count of 0 cannot be met."""
    candidates: tuple[int, ...]
    """Indexes into Problem.units, most preferred first."""
    needs: tuple[tuple[int, ...], ...] = ()
    """For each candidate, what a share takes of its `room`. Empty if no candidate is shareable."""
    constraints: tuple[int, ...] = ()
    """Indexes into Problem.constraints."""
    admin: bool = False
    """Admin access, as in Kubernetes 1.36.

    It may take an unshareable device that another claim holds or has just chosen, but not one that its own claim has
    chosen. What it takes is closed to every later request of the problem without admin access, in any claim. It draws
    the device's counters again, even if its holder has paid them, so keep `draws` on a held, unshareable device.
    On a shareable device it is an ordinary share, and needs room like any other.
    """


class Request(Value, frozen=True):
    claim: int
    """The requests of one claim are next to each other."""
    options: tuple[Option, ...]
    """Exactly one is used, the earlier the better."""


class Constraint(Value, frozen=True):
    distinct: bool
    """True: no two chosen devices share a value. False: one value is common to all of them."""
    values: tuple[frozenset[int], ...]
    """For each unit. Empty if it lacks the attribute, which rules it out."""


class Problem(Value, frozen=True):
    units: tuple[Unit, ...]
    requests: tuple[Request, ...]
    counters: tuple[int, ...] = ()
    """What is left of each counter."""
    constraints: tuple[Constraint, ...] = ()


class Choice(Value, frozen=True):
    option: int
    units: tuple[int, ...]
    """In the order of the option's candidates."""


class Result(Value, frozen=True):
    choices: tuple[Choice, ...] | None
    """One for each request: the first solution in Kubernetes' order. None: there is provably none."""
    statistics: Statistics


class SearchTimedOut(OutOfTime):
    """The budget ran out before the answer was known."""

    def __init__(self, statistics: Statistics) -> None:
        super().__init__(f"the search for devices ran out of time after {statistics.steps} steps")
        self.statistics = statistics
