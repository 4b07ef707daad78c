"""The pending pods of a Preempt call, as one workload of one ClusterQueue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.quota.accounts import Entry, QueueAccount
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.plugins.quota.priority import created_at, priority_of
from moorage_server.preemption.gang_needs import group_priorities, with_followers
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.pod_sets import FlavorChoice, PodSets, required_members
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.scheduler.held_room import KeptQuota, kept_quota


@dataclass(slots=True)
class PendingWorkload:
    ledger: Ledger
    queue: QueueAccount
    pod_sets: PodSets
    required: list[str]
    """The keys of the pods that must be placed. Nothing is evicted for a gang's members beyond its minimum."""
    priority: int
    created: float
    obstacle: str
    """Why it cannot start whatever is evicted. Empty if it may."""
    kept: list[KeptQuota]
    """The quota of its queue that is kept for a workload ahead of it in line."""

    @property
    def pods(self) -> list[Pod]:
        return [pod for key, pod in self.pod_sets.pods.items() if key not in self.pod_sets.refused]

    @property
    def may_prefer_preemption(self) -> bool:
        """Whether flavorFungibility can put a flavor that needs victims before one in which the pods fit."""
        order = self.queue.spec.fungibility
        prefers = not order.next_before_preempting or (order.next_before_borrowing and order.preempts_before_borrowing)
        return prefers and any(len(names) > 1 for names in self.pod_sets.flavors.values())

    def flavor_choices(self) -> Iterator[FlavorChoice]:
        flavors = self.pod_sets.flavors
        return (dict(zip(flavors, names, strict=True)) for names in product(*flavors.values()))

    def entries(self, choice: FlavorChoice) -> list[Entry]:
        return self.pod_sets.entries(self.required, choice).get(self.queue, [])


def pending_workload(demand: Demand, gangs: Sequence[Group], context: Context) -> PendingWorkload | None:
    """None if no pod waits for a queue's quota. Raises CannotEvaluate if the pods are not all of one queue."""
    state = context.state
    if (ledger := state.index(QuotaIndex).ledger()) is None:
        return None
    pods = [pod for pod in with_followers(demand.pods, gangs) if not is_placed(state, pod.meta.key, pod.meta.uid)]
    pod_sets = PodSets(pods, (group for gang in gangs for group in gang.walk()), context)
    if not pod_sets.requests:
        return None
    taken = [pod for pod in pods if pod.meta.key not in pod_sets.refused]
    queue, *others = dict.fromkeys(request.queue for request in pod_sets.requests.values())
    if others or any(pod.meta.key not in pod_sets.requests for pod in taken):
        other = others[0].title if others else "no queue"
        raise CannotEvaluate(f"some pods wait in {queue.title} and some in {other}; preempt for each set by itself")
    required, obstacle = set(pod_sets.pods), ""
    for tree in (GangTree(gang, state.nodes) for gang in gangs if gang.all_pods):
        obstacle = obstacle or tree.impossible.get(tree.root, "")
        if tree.needed[tree.root] and tree.allows([pod for pod in tree.pods if pod.meta.key not in pod_sets.refused]):
            required -= {pod.meta.key for pod in tree.pods} - required_members(tree, pod_sets.refused)
    obstacle = obstacle or next((each.message for key, each in pod_sets.refused.items() if key in required), "")
    of_groups = group_priorities(gangs)
    priority = min((priority_of(pod, state, of_groups.get(pod.meta.key)) for pod in taken), default=0)
    keys = [key for key in pod_sets.requests if key in required]
    kept = [each for each in kept_quota(pods, context.usable_rooms, context) if each.queue is queue]
    return PendingWorkload(ledger, queue, pod_sets, keys, priority, min(map(created_at, pods)), obstacle, kept)
