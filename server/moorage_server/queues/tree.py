"""The tree of cohorts and ClusterQueues, copied out of the accounts so that it can be shown while they move on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from moorage_server.model.queues import ClusterQueue, Cohort, ResourceQuota
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.quota.accounts import Account
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.plugins.quota.shares import Share, share_of
from moorage_server.queues.workloads import Workload, waiting_workloads
from moorage_server.state.cluster_state import ClusterState


class ResourceUse(NamedTuple):
    """Amounts are in billionths of a unit."""

    flavor: str
    resource: str
    quota: int
    used: int
    free: int
    limits: ResourceQuota | None


class QueueRow(NamedTuple):
    name: str
    spec: ClusterQueue | Cohort | None
    """None for a cohort that is only named by its members."""
    resources: list[ResourceUse]
    share: Share
    pending: int
    """How many workloads wait in it, or below it."""


def queue_tree(state: ClusterState) -> list[QueueRow]:
    """Every cohort and queue. Empty if the cluster enforces no queues."""
    if (ledger := state.index(QuotaIndex).ledger()) is None:
        return []
    return rows_of(ledger.queues, ledger, waiting_workloads(ledger, Context(state, SearchBudget())))


def rows_of(names: Collection[str], ledger: Ledger, workloads: Iterable[Workload]) -> list[QueueRow]:
    """These ClusterQueues and the cohorts above them, depth first."""
    ledger.settle()
    pending: Counter[Account] = Counter()
    for name, count in Counter(workload.cluster_queue for workload in workloads).items():
        if queue := ledger.queues.get(name):
            pending.update(dict.fromkeys(queue.path(), count))
    shown = {account for name in names if name in ledger.queues for account in ledger.queues[name].path()}
    rows, stack = [], _last_first(account for account in shown if account.parent is None)
    while stack:
        account = stack.pop()
        rows.append(QueueRow(account.name, account.spec, _resources(account), share_of(account), pending[account]))
        stack += _last_first(shown.intersection(account.children))
    return rows


def _last_first(accounts: Iterable[Account]) -> list[Account]:
    return sorted(accounts, key=lambda account: (account.name, account.title), reverse=True)


def _resources(account: Account) -> list[ResourceUse]:
    return [
        ResourceUse(*key, total, account.used.get(key, 0), max(account.free(key), 0), account.quotas.get(key))
        for key, total in sorted(account.total.items())
    ]
