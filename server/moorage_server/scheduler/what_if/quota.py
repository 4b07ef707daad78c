"""Changes to the nominalQuota of the ClusterQueues that a request's pods are in."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from moorage_server.model.changes import ChangeKind
from moorage_server.model.queues import ClusterQueue, ResourceQuota
from moorage_server.plugins.base import Context
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.what_if.relaxation import Relaxation, nanos_of, quantity_text, step_of
from moorage_server.state import keys


class MoreQuota(Relaxation):
    steps = 2**62

    def __init__(self, queue: str, quota: ResourceQuota) -> None:
        super().__init__(ChangeKind.QUOTA, f"{queue}/{quota.flavor}/{quota.resource}")
        self.queue, self.key = queue, (quota.flavor, quota.resource)
        self._resource, self._nominal, self._step = quota.resource, quota.nominal, step_of(quota.resource)

    def steps_for(self, nanos: int) -> int:
        """How many steps add at least this much."""
        return -(-(self._nominal + nanos) // self._step) - self._nominal // self._step

    def value(self, step: int) -> str:
        return quantity_text(self._resource, (self._nominal // self._step + step) * self._step)

    def check(self, value: str) -> None:
        nanos_of(value)

    def apply(self, value: str, demand: Demand, context: Context) -> Demand:
        def changed(quota: ResourceQuota) -> ResourceQuota:
            return replace(quota, nominal=nanos_of(value)) if (quota.flavor, quota.resource) == self.key else quota

        queue = context.state.objects(ClusterQueue)[self.queue]
        groups = tuple(replace(group, quotas=tuple(map(changed, group.quotas))) for group in queue.groups)
        context.state.put(keys.key_of(queue), replace(queue, groups=groups))
        return demand

    def describe(self, value: str) -> str:
        flavor, resource = self.key
        old = quantity_text(resource, self._nominal)
        return f"raise ClusterQueue {self.queue}'s nominalQuota of {resource} in flavor {flavor} from {old} to {value}"


def more_quota(demand: Demand, context: Context) -> Iterator[MoreQuota]:
    if (ledger := context.state.index(QuotaIndex).ledger()) is None:
        return
    in_queues = (pod for pod in demand.pods if pod.meta.namespace in ledger.local_queues)
    names = {local.cluster_queue for pod in in_queues if (local := ledger.local_queue_of(pod))}
    for name in sorted(names & ledger.queues.keys()):
        yield from (MoreQuota(name, quota) for quota in ledger.queues[name].quotas.values())
