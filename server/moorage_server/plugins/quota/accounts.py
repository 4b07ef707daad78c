"""The arithmetic of quota in a tree of cohorts and ClusterQueues, as Kueue does it.

An account is the quota and the use of one ClusterQueue or cohort, for each flavor and resource. It keeps for itself the
part of its quota that is above its lendingLimit, and the rest adds to its parent's. So does its use beyond that part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self, cast

from moorage_server.model.queues import ClusterQueue, Cohort

FlavorResource = tuple[str, str]
Entry = tuple[str, FlavorResource, int]
"""A part of a pod's charge: the key of the ResourceClaim that it is for, or "", what it is of, and how much."""


class Account:
    def __init__(self, name: str, spec: ClusterQueue | Cohort | None) -> None:
        """A cohort that is only named by its members has no `spec`."""
        self.name, self.spec = name, spec
        self.parent: Account | None = None
        self.root: Account = self
        self.children: list[Account] = []
        groups = spec.groups if spec else ()
        self.quotas = {(each.flavor, each.resource): each for group in groups for each in group.quotas}
        self.total = {key: quota.nominal for key, quota in self.quotas.items()}
        """Its own quota, plus what its children lend."""
        self.kept: dict[FlavorResource, int] = {}
        self.used: dict[FlavorResource, int] = {}
        self.borrowers: set[tuple[str, FlavorResource]] = set()
        """For a root, each ClusterQueue of the tree that is over its nominalQuota, and in what."""

    @cached_property
    def title(self) -> str:
        return f"{'ClusterQueue' if isinstance(self.spec, ClusterQueue) else 'Cohort'} {self.name}"

    def path(self) -> Iterator[Account]:
        """This account and those above it."""
        account: Account | None = self
        while account is not None:
            yield account
            account = account.parent

    def copy(self, copies: dict[Account, Account]) -> Self:
        """Its copy in `copies`. A missing one is added with those above it, and is charged apart from the original."""
        if self not in copies:
            for account in reversed([each for each in self.path() if each not in copies]):
                new = copies[account] = copy(account)
                new.parent, new.root = account.parent and copies[account.parent], copies[account.root]
                new.used, new.borrowers = dict(account.used), set()
                if isinstance(new, QueueAccount):
                    new.claim_users = dict(new.claim_users)
        return cast(Self, copies[self])

    def borrowed(self, key: FlavorResource) -> int:
        return max(self.used.get(key, 0) - self.total.get(key, 0), 0)

    @cached_property
    def lendable(self) -> Counter[str]:
        """What would be free for it if the whole tree were unused, for each resource over all flavors."""
        amounts: Counter[str] = Counter()
        for key in self.root.total:
            amounts[key[1]] += self.most(key)
        return amounts

    def most(self, key: FlavorResource) -> int:
        """What would be free for it if the whole tree were unused."""
        most = self.root.total.get(key, 0)
        for account in reversed(list(self.path())[:-1]):
            most += account.kept.get(key, 0)
            if (quota := account.quotas.get(key)) and quota.borrowing_limit is not None:
                most = min(most, account.total[key] + quota.borrowing_limit)
        return most

    def free(self, key: FlavorResource) -> int:
        """How much more it can use, with borrowing. Negative if a quota was lowered, or passed by bound pods."""
        return self.tightest(key)[0]

    def tightest(self, key: FlavorResource) -> tuple[int, Account]:
        """What is free, and the account at or above this one whose limit decides that."""
        least: tuple[int, Account] | None = None
        account, unused_kept = self, 0
        while True:
            used, parent, quota = account.used.get(key, 0), account.parent, account.quotas.get(key)
            may_borrow = 0 if parent is None else quota.borrowing_limit if quota else None
            if may_borrow is not None:
                free = unused_kept + account.total.get(key, 0) + may_borrow - used
                if least is None or free < least[0]:
                    least = free, account
                if parent is None:
                    return least
            assert parent is not None
            unused_kept += max(account.kept.get(key, 0) - used, 0)
            account = parent


class Shortage(NamedTuple):
    queue: QueueAccount
    flavor: str
    """Empty if the queue has no quota for the resource in any flavor."""
    resource: str
    wanted: int


class QueueAccount(Account):
    spec: ClusterQueue

    def __init__(self, spec: ClusterQueue) -> None:
        super().__init__(spec.meta.name, spec)
        self.group_of = {resource: group for group in spec.groups for resource in group.resources}
        self.in_cycle = False
        """The cohorts above it are each other's parents, so it admits nothing."""
        self.claim_users: dict[Entry, int] = {}

    def wanted(self, entries: Iterable[Entry]) -> dict[FlavorResource, int]:
        """What these would add to its use. A claim counts once, however many of the queue's pods share it."""
        wanted: dict[FlavorResource, int] = {}
        claims = set()
        for entry in entries:
            claim, key, amount = entry
            if claim:
                if entry in claims or entry in self.claim_users:
                    continue
                claims.add(entry)
            wanted[key] = wanted.get(key, 0) + amount
        return wanted

    def shortage(self, entries: Iterable[Entry]) -> Shortage | None:
        """The first thing of which too little is free for these. None if they fit."""
        for key, amount in self.wanted(entries).items():
            if not key[0] or amount > self.free(key):
                return Shortage(self, *key, amount)
        return None

    def would_borrow(self, entries: Iterable[Entry]) -> bool:
        wanted = self.wanted(entries)
        return any(self.used.get(key, 0) + amount > self.total.get(key, 0) for key, amount in wanted.items())

    def is_borrowing(self) -> bool:
        return any(used > self.total.get(key, 0) for key, used in self.used.items())

    def charge(self, entries: Sequence[Entry], step: int) -> None:
        """Add these to its use if `step` is 1, or take them back if it is -1."""
        for entry in entries:
            claim, key, amount = entry
            if claim:
                before = self.claim_users.pop(entry, 0)
                if after := before + step:
                    self.claim_users[entry] = after
                if before and after:
                    continue
            self._add(key, step * amount)

    @contextmanager
    def charged(self, entries: Sequence[Entry], step: int = 1) -> Iterator[None]:
        """Charge these, or take them back, only until the block ends."""
        self.charge(entries, step)
        try:
            yield
        finally:
            self.charge(entries, -step)

    def _add(self, key: FlavorResource, amount: int) -> None:
        account: Account | None = self
        while account is not None and amount:
            before = account.used.get(key, 0)
            account.used[key] = before + amount
            if kept := account.kept.get(key):
                amount = max(before + amount - kept, 0) - max(before - kept, 0)
            account = account.parent
        if self.used.get(key, 0) > self.total.get(key, 0):
            self.root.borrowers.add((self.name, key))
        else:
            self.root.borrowers.discard((self.name, key))


def open_accounts(queues: Mapping[str, ClusterQueue], cohorts: Mapping[str, Cohort]) -> dict[str, QueueAccount]:
    """An unused account for each ClusterQueue, by name, with its cohorts above it."""
    accounts = {name: QueueAccount(queue) for name, queue in queues.items()}
    parents = {name: Account(name, cohort) for name, cohort in cohorts.items()}
    members = [*accounts.values(), *parents.values()]
    for account in members:
        if account.spec and (name := account.spec.parent):
            (parents.get(name) or parents.setdefault(name, Account(name, None))).children.append(account)
    # The list grows as it is read, so parents come before their children. A cycle has no root, and is never reached.
    ordered = [each for each in (*accounts.values(), *parents.values()) if not (each.spec and each.spec.parent)]
    for account in ordered:
        for child in account.children:
            child.parent, child.root = account, account.root
            ordered.append(child)
    for account in reversed(ordered):
        if (parent := account.parent) is not None:
            for key, total in account.total.items():
                quota = account.quotas.get(key)
                lent = total if quota is None or quota.lending_limit is None else min(total, quota.lending_limit)
                account.kept[key] = total - lent
                parent.total[key] = parent.total.get(key, 0) + lent
    for queue in accounts.values():
        queue.in_cycle = bool(queue.spec.parent) and queue.parent is None
    return accounts
