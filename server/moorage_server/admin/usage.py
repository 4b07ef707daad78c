"""Adds up, for `moorage check`, how much is used of everything that has a limit, and explains each excess.

A *user* here is a pod, hold or claim that uses a resource. An excess is not always Moorage's fault, so each user has a
status. A *hold* is Moorage's record of what it has reserved for a pod, as opposed to the objects that it has *observed*
in the cluster through Apply or Sync.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from moorage_server.admin.findings import Finding, FindingKind

_MAX_USERS_NAMED = 10


class UserStatus(Enum):
    OBSERVED = auto()
    """A bound pod, allocated claim or bound volume in the cluster."""
    RESERVED = auto()
    """A hold that is still valid."""
    DISPLACED = auto()
    """A hold that Moorage has marked as no longer fitting."""
    VICTIM = auto()
    """A pod or claim that is due to be preempted, and whose resources are already reserved for the preemptor."""


class ResourceUser(NamedTuple):
    """A pod, hold or claim that uses something."""

    name: str
    """How findings refer to it, such as "pod default/web"."""
    status: UserStatus


class _RecordedUse(NamedTuple):
    user: ResourceUser
    amount: int
    shared_as: Hashable


@dataclass(slots=True)
class _LimitedResource:
    limit: int
    format_amount: Callable[[int], str]
    uses: list[_RecordedUse] = field(default_factory=list)


class UsageTotals:
    """All the uses of each resource. A resource is identified by its description, such as "cpu on node n1"."""

    def __init__(self) -> None:
        self._resources: dict[str, _LimitedResource] = {}

    def add(
        self,
        subject: str,
        user: ResourceUser,
        amount: int = 1,
        *,
        limit: int = 1,
        shared_as: Hashable = None,
        format_amount: Callable[[int], str] = str,
    ) -> None:
        """Record a use. Uses with the same `shared_as` count only once, as when several pods mount one volume."""
        if amount <= 0:
            return
        if subject not in self._resources:
            self._resources[subject] = _LimitedResource(limit, format_amount)
        self._resources[subject].uses.append(_RecordedUse(user, amount, user.name if shared_as is None else shared_as))

    def excesses(self) -> Iterator[Finding]:
        """A finding for each resource that is used beyond its limit."""
        for subject, resource in self._resources.items():
            if (total := _total(resource.uses)) > resource.limit:
                names = sorted({use.user.name for use in resource.uses})
                users = ", ".join(names[:_MAX_USERS_NAMED])
                if len(names) > _MAX_USERS_NAMED:
                    users += f" and {len(names) - _MAX_USERS_NAMED} more"
                amounts = f"{resource.format_amount(total)} taken of {resource.format_amount(resource.limit)}"
                yield Finding(_cause_of_excess(resource), subject, f"{amounts}, by {users}")


def _cause_of_excess(resource: _LimitedResource) -> FindingKind:
    def total(*statuses: UserStatus) -> int:
        return _total(use for use in resource.uses if use.user.status in statuses)

    observed = total(UserStatus.OBSERVED)
    # A commit that observes something which leaves a hold too little must also mark the hold as displaced. So a valid
    # hold that adds to an excess is always a fault.
    if total(UserStatus.OBSERVED, UserStatus.RESERVED) > max(resource.limit, observed):
        return FindingKind.PROMISED_TWICE
    if observed > resource.limit:
        return FindingKind.OBSERVED_OVERFILL
    return FindingKind.DISPLACED if total(UserStatus.DISPLACED) else FindingKind.NOMINATED


def _total(uses: Iterable[_RecordedUse]) -> int:
    """The sum of the amounts. Of the uses with the same `shared_as`, only the largest counts."""
    largest: dict[Hashable, int] = {}
    for use in uses:
        largest[use.shared_as] = max(use.amount, largest.get(use.shared_as, 0))
    return sum(largest.values())
