"""Finds where a workload that does not fit now could start soonest, if nothing else started and nothing were evicted.

The placed pods are put in the order in which they are expected to end. They are taken out of a fork in that order, and
a search finds the fewest with which Reserve's own code places the workload.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.planning.daemon_pods import is_daemon_pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.node_affinity.plugin import NodeAffinity
from moorage_server.plugins.quota.accounts import FlavorResource
from moorage_server.plugins.quota.ledger import Ledger
from moorage_server.queues.line import try_to_place
from moorage_server.queues.workloads import Workload
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.eviction import evict, named_claims
from moorage_server.scheduler.held_room import usable_rooms
from moorage_server.scheduler.time_limits import end_of
from moorage_server.state.node_table import NodeState

_SERVICE_OWNERS = ("ReplicaSet", "StatefulSet", "ReplicationController")
_MAX_COUNTED_KINDS = 4


class Place(NamedTuple):
    nodes: dict[str, str]
    """The node of each member, by pod key."""
    quota: dict[FlavorResource, int]
    """What the workload is charged there."""
    start: int
    """When the last pod in its way ends. Zero if that is not known."""
    borrows: bool = False
    """Whether its queue is then over its nominalQuota."""


class _Ending(NamedTuple):
    """A placed pod, which sorts by when it is expected to end.

    First come the pods with a time limit, then the other jobs' pods, and then those of services, which seldom end.
    Those without a limit go node by node, from the node that has the fewest.
    """

    time: float
    is_service: bool
    similar_on_node: int
    """How many pods of its node have the same two fields above."""
    is_elsewhere: bool
    """Its node is not held for the workload yet."""
    node: str
    key: str
    uid: str


class PlaceFinder:
    def __init__(self, context: Context, ledger: Ledger, now: int) -> None:
        self._ledger = ledger
        # A workload starts later than now, so it cannot count on ending before other held room is needed.
        self._context, self._now = replace(context, now=None), now
        self._endings: dict[tuple[str, int], list[_Ending]] = {}
        """By node and the number of its pods, which only grows while a finder is in use."""

    def soonest(self, workload: Workload, held: frozenset[str]) -> Place | None:
        """None if it would not fit the emptied cluster. Among equals, the `held` nodes are kept. Raises OutOfTime."""
        state, budget = self._context.state, self._context.budget
        endings, kept_claims, place = self._endings_in_order(workload, held), named_claims(workload.pods), None
        too_few, enough = -1, len(endings) + 1
        with state.fork() as fork:
            while too_few + 1 < enough:
                # The count doubles until one is enough, so the work depends on the pods in the way.
                count = (too_few + enough) // 2 if place else min(max(2 * too_few + 1, 0), len(endings))
                mark = fork.mark()
                for ending in endings[max(too_few, 0) : count]:
                    budget.next_search()
                    budget.check()
                    evict(state, ending.key, ending.uid, kept_claims)
                if found := self._place(workload, endings[count - 1].time if count else self._now):
                    place, enough = found, count
                    fork.undo(mark)
                else:
                    too_few = count
        return place

    def free_nodes(self, workload: Workload) -> int:
        """A quick count of the nodes that have room now, for the kind of member that has the fewest."""
        context = replace(self._context, usable_rooms=usable_rooms(workload.pods, workload.gang, self._context))
        kinds = {(pod.node_constraints, pod.requests, len(pod.claims)): pod for pod in workload.pods}
        return min(_count_passing(pod, context) for pod in islice(kinds.values(), _MAX_COUNTED_KINDS))

    def _place(self, workload: Workload, start: float) -> Place | None:
        assert workload.need is not None
        queue, ledger = workload.need.queue, self._ledger
        ledger.settle()
        before = dict(queue.used)
        with self._context.state.fork():
            verdict, decided = try_to_place(workload, self._context)
            if verdict is Verdict.UNDECIDED:
                raise OutOfTime
            if verdict is Verdict.BLOCKED:
                return None
            ledger.settle()
            quota = {key: added for key, used in queue.used.items() if (added := used - before.get(key, 0)) > 0}
            borrows = any(map(queue.borrowed, quota))
        nodes = {decision.key: decision.node for decision in decided.decisions if decision.hold}
        return Place(nodes, quota, int(start) if start < inf else 0, borrows)

    def _endings_in_order(self, workload: Workload, held: frozenset[str]) -> list[_Ending]:
        own_members = {key for group in workload.gang.walk() for key in group.placed} if workload.gang else ()
        endings: list[_Ending] = []
        for node in _usable_nodes(workload.members, self._context):
            if (on_node := self._endings.get(key := (node.name, len(node.pods)))) is None:
                on_node = self._endings[key] = self._endings_on(node)
            endings += [each._replace(is_elsewhere=False) for each in on_node] if node.name in held else on_node
        return sorted(each for each in endings if each.key not in own_members)

    def _endings_on(self, node: NodeState) -> list[_Ending]:
        self._context.budget.next_search()
        self._context.budget.check()
        pods = [each.pod for each in node.pods.values() if not is_daemon_pod(each.pod)]
        kinds = [
            (end_of(pod, self._now), any(each.kind in _SERVICE_OWNERS for each in pod.meta.owners)) for pod in pods
        ]
        counts = Counter(kinds)
        return [
            _Ending(*kind, counts[kind], True, node.name, pod.meta.key, pod.meta.uid)
            for kind, pod in zip(kinds, pods, strict=True)
        ]


def _count_passing(pod: Pod, context: Context) -> int:
    context.budget.next_search()
    try:
        cycle = CycleState(pod, context)
        mask = cycle.feasible()
        for plugin in cycle.searching:
            plugin.filter(mask)
    except (Unschedulable, CannotEvaluate, OutOfTime):
        return 0
    return int(mask.sum())


def _usable_nodes(pods: Sequence[Pod], context: Context) -> list[NodeState]:
    """The nodes that some pod's selectors and tolerations allow, and that have the extended resources that it needs."""
    state, usable = context.state, dict[int, NodeState]()
    for pod in {(pod.node_constraints, pod.requests): pod for pod in pods}.values():
        mask = state.nodes.alive.copy()
        if rule := NodeAffinity.prepare(pod, context):
            rule.filter(mask)
        wanted = {name for _, requests in pod.extended for name, _ in requests}.difference(backing_classes(pod, state))
        nodes = map(state.nodes.at, mask.nonzero()[0].tolist())
        usable |= {node.row: node for node in nodes if wanted <= node.existing.allocatable.keys()}
    return list(usable.values())
