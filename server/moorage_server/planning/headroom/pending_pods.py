"""Places the cluster's pending pods together on a fork, to measure how many of the free GPUs they can use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from moorage_server.model.pods import Pod
from moorage_server.planning.headroom.common_pods import pending_pods, pending_shape
from moorage_server.planning.headroom.fill import MAX_PLACED, CountBound, supply_by_node
from moorage_server.planning.headroom.leftovers import shared_supply
from moorage_server.plugins.base import Context
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import may_have_gangs
from moorage_server.scheduler.placement import place_all
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome


@dataclass(slots=True)
class PendingUse:
    pods: int = 0
    """How many of the pending pods fit together."""
    taken: Counter[str] = field(default_factory=Counter)
    """What they take of each DRA driver and extended resource."""
    bound: CountBound = CountBound.EXACT


def place_pending(demand: Demand, context: Context) -> PendingUse:
    """`demand` has only the nodes to consider. Leaves the state as it was."""
    use, state = PendingUse(), context.state
    with_devices = set[str]()
    with state.fork():
        for decision in _decisions(demand, replace(context, describes_refusals=False), use):
            if decision.hold is not None and decision.outcome is Outcome.PLACED:
                use.pods += decision.key in state.objects(Pod)  # A placeholder for a gang's missing member is not.
                use.taken.update({name: amount for name, amount in decision.hold.requests if "/" in name})
                if decision.hold.claims:
                    with_devices.add(decision.node)
        if not with_devices:
            return use
        # Comparing what is free is right even for a pod that joins a claim which has its devices already.
        nodes = state.nodes.named(frozenset(with_devices))
        use.taken.subtract(_free_devices(nodes, context))
    use.taken.update(_free_devices(nodes, context))
    return use


def _decisions(demand: Demand, context: Context, use: PendingUse) -> Iterator[Decision]:
    """Places each pod, with its gang, by priority and then by age. Sets `use.bound` if that leaves a doubt."""
    decided, refused = set[str](), set[Hashable]()
    for pod in sorted(pending_pods(context.state), key=_order):
        if pod.meta.key in decided:
            continue
        alone = replace(demand, pods=[pod], add_pending_members=True)
        # A refusal is slow, and the replicas of a pod that was refused fare no better.
        shape = None if may_have_gangs(alone) else pending_shape(pod, context.state)
        if shape in refused:
            continue
        if len(decided) >= MAX_PLACED:
            use.bound = CountBound.LIMIT
            return
        for decision in place_all(alone, context).decisions:
            decided.add(decision.key)
            if decision.outcome is Outcome.UNDECIDED:
                use.bound = CountBound.UNDECIDED
                return
            if decision.outcome is Outcome.ERROR:
                use.bound = CountBound.ERROR
            if shape and decision.outcome is not Outcome.PLACED:
                refused.add(shape)
            yield decision


def _order(pod: Pod) -> tuple[int, str, str]:
    return -(pod.priority or 0), pod.meta.created, pod.meta.key


def _free_devices(nodes: Mask, context: Context) -> Counter[str]:
    free = Counter[str]()
    for supplies in (*supply_by_node(nodes, (), context).values(), shared_supply(context.state, ())):
        free.update({driver: sum(supply.free.values()) for driver, supply in supplies.items()})
    return free
