"""The words of a refusal for quota: the queue, the limit that stops the pod, and who uses it."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from moorage_server.model.quantity import NANO, format_amount
from moorage_server.model.reasons import Cause, CauseCode, Unschedulable
from moorage_server.plugins.quota.accounts import Account, FlavorResource, Shortage
from moorage_server.plugins.quota.ledger import Ledger

_MAX_SHOWN = 3


def refusal(queue_name: str, text: str) -> Unschedulable:
    return Unschedulable(Cause(CauseCode.QUOTA, queue_name, text))


def describe_all(shortages: Iterable[Shortage], ledger: Ledger) -> str:
    """One clause for each of the first few flavors."""
    distinct = list({shortage[:3]: shortage for shortage in shortages}.values())
    text = "; ".join(describe(shortage, ledger) for shortage in distinct[:_MAX_SHOWN])
    return text + ("; other flavors lack quota too" if len(distinct) > _MAX_SHOWN else "")


def describe(shortage: Shortage, ledger: Ledger) -> str:
    queue, flavor, resource, wanted = shortage
    if not flavor:
        return f"{queue.title} has no quota for {resource}; add it to the queue's coveredResources"
    key = flavor, resource
    free, limiting = queue.tightest(key)
    if limiting is queue:
        users = ledger.largest_users(queue, key, _MAX_SHOWN + 1)
    else:
        users = [(each.title, each.used.get(key, 0) - each.kept.get(key, 0)) for each in limiting.children]
    # The least that a part of a device can cost is not an amount worth showing.
    wants = "some" if wanted < NANO // 10**6 else describe_amount(resource, wanted)
    return (
        f"{queue.title} has too little quota of {resource} in flavor {flavor}: wants {wants}, "
        f"{describe_amount(resource, max(free, 0))} is free, as {_limit(limiting, key, limiting is queue)} "
        f"and {describe_amount(resource, limiting.used.get(key, 0))} is used{_largest(users, resource)}"
    )


def _limit(account: Account, key: FlavorResource, is_own: bool) -> str:
    total, quota = describe_amount(key[1], account.total.get(key, 0)), account.quotas.get(key)
    text = f"its nominalQuota is {total}" if is_own else f"{account.title} has {total} to share"
    if account.parent is not None and quota is not None and quota.borrowing_limit is not None:
        text += f" with a borrowingLimit of {describe_amount(key[1], quota.borrowing_limit)},"
    return text


def _largest(users: Iterable[tuple[str, int]], resource: str) -> str:
    largest = heapq.nsmallest(_MAX_SHOWN + 1, ((-amount, name) for name, amount in users if amount > 0))
    parts = [f"{describe_amount(resource, -amount)} by {name}" for amount, name in largest[:_MAX_SHOWN]]
    return f" ({', '.join(parts)}{' and more by others' if largest[_MAX_SHOWN:] else ''})" if parts else ""


def describe_amount(resource: str, nanos: int) -> str:
    unit = NANO // 1000 if resource == "cpu" else NANO
    return f"{nanos / NANO:.6g}" if nanos % unit else format_amount(resource, nanos // unit)
