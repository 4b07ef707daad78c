"""What a waiting workload would be charged, without looking at any node.

It is a lower bound, so a workload that lacks the quota here is sure to be refused by Reserve. An entry is an amount of
one resource in one flavor.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import chain, islice, product
from math import prod
from operator import and_
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.queues import ResourceGroup
from moorage_server.plugins.gangs.markings.kueue import pod_set_name
from moorage_server.plugins.quota.accounts import Entry, QueueAccount, Shortage
from moorage_server.plugins.quota.admission import Request
from moorage_server.plugins.quota.charges import Charge
from moorage_server.plugins.quota.ledger import entries_of
from moorage_server.scheduler.gang.quota import MAX_FLAVOR_CHOICES


class Fit(NamedTuple):
    """How a need compares with the quota that is free."""

    entries: list[Entry]
    """The charge in the flavors that it would get. Without the quota, in those that it could reclaim, if any."""
    shortages: list[Shortage]
    """Empty if it has the quota."""
    borrows: bool


class Need:
    """What a workload asks of its ClusterQueue, before its flavors are chosen."""

    def __init__(self, queue: QueueAccount, slots: list[list[list[Entry]]]) -> None:
        """`slots` has, for each pod set and resource group, the charge in each flavor that it may use."""
        self.queue, self._slots = queue, slots

    def fit(self) -> Fit:
        """Against the accounts as they are now."""
        queue = self.queue
        usable = [[option for option in slot if not queue.shortage(option)] for slot in self._slots]
        if queue.spec.fungibility.next_before_borrowing:
            usable = [sorted(slot, key=queue.would_borrow) for slot in usable]
        lacking = (slot for slot, left in zip(self._slots, usable, strict=True) if not left)
        shortages = [shortage for slot in lacking for option in slot if (shortage := queue.shortage(option))]
        for choice in islice(product(*usable), MAX_FLAVOR_CHOICES):
            entries = list(chain.from_iterable(choice))
            if len(choice) == 1 or (shortage := queue.shortage(entries)) is None:
                return Fit(entries, [], queue.would_borrow(entries))
            shortages.append(shortage)
        entries = [entry for slot in self._slots for entry in min(slot, key=queue.would_borrow)]
        # With choices left untried it may have the quota after all, and Reserve decides.
        is_proven = prod(map(len, usable)) <= MAX_FLAVOR_CHOICES
        return Fit(entries, shortages if is_proven else [], queue.would_borrow(entries))


def need_of(requests: Sequence[tuple[Pod, Request]], needed: int) -> Need:
    """What the cheapest `needed` of these pods ask of the first pod's queue. Those of other queues cost it nothing."""
    queue = requests[0][1].queue
    pod_sets: dict[Hashable, list[Request]] = {}
    for pod, request in requests:
        if request.queue is queue:
            shape = pod_set_name(pod), pod.requests, pod.node_constraints, tuple(each.name for each in pod.claims)
            pod_sets.setdefault(shape, []).append(request)
        else:
            needed -= 1
    sets = list(pod_sets.values())
    if len(sets) > 1 and needed < sum(map(len, sets)):
        every_flavor = {group: group.flavors for group in queue.spec.groups if group.flavors}
        parts = [(_common_charge([each[0] for each in sets]) * needed, every_flavor)]
    else:
        parts = [(_total(each[: max(needed, 0)]), _flavors(each[0])) for each in sets]
    slots = [
        [entries_of(charge, queue, {group: name}) for name in names]
        for charge, flavors in parts
        for group, names in flavors.items()
    ]
    return Need(queue, slots)


def _flavors(request: Request) -> dict[ResourceGroup, tuple[str, ...]]:
    return {group: tuple(names) for group, names in request.flavors.items()}


def _total(requests: Sequence[Request]) -> Charge:
    """A claim that several pods share counts once."""
    amounts: dict[tuple[str, str], int] = {}
    for claim, resource, amount in chain.from_iterable(request.charge for request in requests):
        amounts[claim, resource] = amount + (0 if claim else amounts.get((claim, resource), 0))
    return tuple([(claim, resource, amount) for (claim, resource), amount in amounts.items()])


def _common_charge(requests: Sequence[Request]) -> Charge:
    """What each of these costs at least, for a gang that may choose among unlike members."""
    own = (Counter({name: amount for claim, name, amount in each.charge if not claim}) for each in requests)
    return tuple([("", resource, amount) for resource, amount in reduce(and_, own).items()])
