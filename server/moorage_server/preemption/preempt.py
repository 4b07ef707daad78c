"""Preempt: the least harmful pods of lower priority whose going lets a demand fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from moorage_server.model.base import object_key
from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod, Topology
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.pod_topology.affinity_terms import affinities
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.preemption.consumer_limit import full_claims, make_way
from moorage_server.preemption.disruption_cost import Candidate, broken_budgets, disruption_cost_of
from moorage_server.preemption.gang_victims import GangHunt, units_of
from moorage_server.preemption.pod_victims import RoomFinder, fits
from moorage_server.preemption.victim_search import Enough, Preemptor, spare
from moorage_server.scheduler.cycle import CycleState, admitted
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placement import Decided, place_all
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome

_NODES_AFTER_THE_FIRST = 100
_MOST_PREY_SEARCHED = 24
"""A gang's victims are searched for exactly among up to this many."""


@dataclass(slots=True)
class PlannedVictim:
    prey: Candidate
    broken_budgets: Sequence[str]
    freed_claims: Sequence[str]


@dataclass(slots=True)
class PreemptPlan:
    verdict: Verdict
    decided: Decided
    message: str = ""
    victims: list[PlannedVictim] = field(default_factory=list)
    least_harm: bool = False


def preempt(demand: Demand, keep_budgets: bool, context: Context) -> PreemptPlan:
    with context.state.fork():
        as_it_is = place_all(demand, context)
    if (verdict := _verdict(demand, as_it_is)) is Verdict.POSSIBLE:
        return PreemptPlan(verdict, as_it_is, least_harm=True)
    if verdict is Verdict.UNDECIDED:
        return PreemptPlan(verdict, as_it_is, "it is not known whether the demand fits without victims")
    try:
        return _plan(demand, as_it_is, keep_budgets, context)
    except Unschedulable as error:
        return PreemptPlan(Verdict.BLOCKED, as_it_is, f"no eviction can help: {error}")
    except CannotEvaluate as error:
        return PreemptPlan(Verdict.UNDECIDED, as_it_is, str(error))
    except OutOfTime:
        return PreemptPlan(Verdict.UNDECIDED, as_it_is, "the search for victims ran out of time")


def _plan(demand: Demand, as_it_is: Decided, keep_budgets: bool, context: Context) -> PreemptPlan:
    pods, nodes = _admitted(demand, context), context.state.nodes
    if meek := next((pod for pod in pods if not pod.preempts), None):
        return PreemptPlan(Verdict.BLOCKED, as_it_is, f"the preemptionPolicy of {meek.meta.key} is Never")
    priority = min((pod.priority or 0 for pod in pods), default=0)
    hunt = Preemptor(demand.pods, priority, keep_budgets, context)
    considered = nodes.alive.copy() if demand.nodes is None else nodes.named(demand.nodes)
    with context.state.fork():
        consumers = make_way(pods, hunt)
        if len(demand.pods) == 1 and not as_it_is.gangs:
            victims, sure = _for_one(pods[0], considered, hunt), True
        else:
            victims, sure = _Several(demand, considered, hunt).victims()
    if consumers:
        # They were chosen first, and others might have gone better with the rest.
        hunt.proven &= len(consumers) == 1 and victims == []
        sure &= not any(pod.topology and pod.topology.affinity for pod in pods)
        victims = None if victims is None else _joined(consumers, victims, demand, hunt)
    if victims is None:
        within = ", within their budgets," * keep_budgets
        if sure and (hunt.proven or not keep_budgets):
            return PreemptPlan(
                Verdict.BLOCKED, as_it_is, f"evicting pods of priority below {priority}{within} does not help"
            )
        return PreemptPlan(Verdict.UNDECIDED, as_it_is, f"the search found no victims{within} and no proof of none")
    freed, broken = hunt.evict(victims), broken_budgets(victims)
    context.budget.next_search()
    decided = place_all(demand, context)
    if _verdict(demand, decided) is not Verdict.POSSIBLE:
        return PreemptPlan(Verdict.UNDECIDED, as_it_is, "the search ran out of time")
    ranked = sorted(victims, key=lambda prey: (prey.resident.node, prey.ref))
    planned = [PlannedVictim(prey, broken.get(prey, ()), freed[prey.ref]) for prey in ranked]
    return PreemptPlan(Verdict.POSSIBLE, decided, "", planned, hunt.proven)


def _joined(
    consumers: list[Candidate], others: list[Candidate], demand: Demand, hunt: Preemptor
) -> list[Candidate] | None:
    enough = hunt.trying(lambda: _verdict(demand, place_all(demand, hunt.context)) is Verdict.POSSIBLE)
    victims = spare(consumers + others, enough)
    return victims if hunt.ceiling is None or disruption_cost_of(victims) < hunt.ceiling else None


def _admitted(demand: Demand, context: Context) -> list[Pod]:
    """Those that wait, with their priorities. A gang with a minimum may do without one that can go nowhere."""
    pods, failure = [], None
    for pod in demand.pods:
        try:
            if not is_placed(context.state, pod.meta.key, pod.meta.uid):
                pods.append(admitted(pod, context) if full_claims(pod, context) else CycleState(pod, context).pod)
        except Unschedulable as error:
            failure = failure or error
    if failure is not None and not pods:
        raise failure
    return pods


def _verdict(demand: Demand, decided: Decided) -> Verdict:
    met = {gang.pod_group for gang in decided.gangs if gang.placed and gang.needed}
    outcomes = {
        decision.outcome
        for pod, decision in zip(demand.pods, decided.decisions, strict=True)
        if not ("" in met if demand.gang else pod.group and object_key(pod.meta.namespace, pod.group) in met)
    }
    if Outcome.UNSCHEDULABLE in outcomes:
        return Verdict.BLOCKED
    return Verdict.UNDECIDED if outcomes & {Outcome.UNDECIDED, Outcome.ERROR} else Verdict.POSSIBLE


def _for_one(pod: Pod, considered: Mask, hunt: Preemptor) -> list[Candidate] | None:
    room = RoomFinder(hunt).find(pod, considered, _NODES_AFTER_THE_FIRST)
    return None if room is None else spare(room.victims, hunt.trying(lambda: fits(pod, hunt.context, considered)))


class _Several:
    """Whatever the greedy search finds, placing the whole demand as Reserve does has the last word."""

    def __init__(self, demand: Demand, considered: Mask, hunt: Preemptor) -> None:
        self._demand, self._considered, self._hunt = demand, considered, hunt
        self._units = units_of(demand, hunt.context)
        self._enough: Enough = hunt.trying(self._fits)
        # If a member needs a pod that may be evicted, evicting all of them proves nothing.
        self._sure = not any(map(self._may_lose_companions, demand.pods))

    def victims(self) -> tuple[list[Candidate] | None, bool]:
        """And whether finding none proves that there are none."""
        hunt, table = self._hunt, self._hunt.context.state.nodes
        gangs = GangHunt(hunt, self._considered)
        for unit in self._units:
            if not gangs.domains(unit):
                return None, True
        best = gangs.greedy(self._units)
        best = hunt.minimal(best, self._fits) if best is not None and self._enough(best) else None
        everyone = (each for node in table.by_name.values() for each in node.pods.values() if hunt.may_evict(each.pod))
        few = [hunt.prey(each) for _, each in zip(range(_MOST_PREY_SEARCHED + 1), everyone, strict=False)]
        if len(few) <= _MOST_PREY_SEARCHED:
            hunt.proven = True
            pool, ceiling = (
                sorted(few, key=lambda prey: prey.importance),
                hunt.ceiling if best is None else disruption_cost_of(best),
            )
            better = hunt.least_harmful(pool, [], self._enough, ceiling)
            best = best if better is None else spare(better, self._enough)
        else:
            hunt.proven = False
            best = self._by_emptying(gangs) if best is None else best
        hunt.proven &= self._sure
        return best, self._sure

    def _by_emptying(self, gangs: GangHunt) -> list[Candidate] | None:
        """Evict all that may be, and reprieve. This finds what takes a cleverer placement than one by one."""
        hunt, table = self._hunt, self._hunt.context.state.nodes
        everywhere = [table.alive]
        is_local = not hunt.context.state.index(DeviceIndex).shared_pools() and not any(
            pod.topology
            or pod.volumes
            or any(entry.claim for entry in pod.claims)
            or hunt.context.state.index(TopologyIndex).imposed_on(pod.meta)
            for pod in self._demand.pods
        )
        by_domain = len(self._units) == 1 and is_local
        for domain in gangs.domains(self._units[0]) if by_domain else everywhere:
            pool = hunt.candidates_on(map(table.at, domain.nonzero()[0].tolist()))
            if hunt.ceiling is not None:
                pool = [prey for prey in pool if all(allowed for _, allowed in prey.budgets)]
            if self._enough(pool):
                victims = spare(pool, self._enough)
                if hunt.ceiling is None or disruption_cost_of(victims) < hunt.ceiling:
                    return victims
                self._sure = False
        return None

    def _may_lose_companions(self, pod: Pod) -> bool:
        state, peers = self._hunt.context.state, affinities(pod.topology or Topology()).companions
        return peers is not None and any(
            self._hunt.may_evict(each.pod) and peers.include(each.pod.meta, state.index(TopologyIndex).namespace_labels)
            for row in state.index(TopologyIndex).tally(peers).rows
            for each in state.nodes.at(row).pods.values()
        )

    def _fits(self) -> bool:
        decided = place_all(self._demand, self._hunt.context)
        if (verdict := _verdict(self._demand, decided)) is Verdict.POSSIBLE:
            return True
        # A member that cannot be judged makes the rest of its gang unschedulable, which proves nothing.
        self._sure &= verdict is Verdict.BLOCKED and all(
            each.outcome is not Outcome.ERROR for each in decided.decisions
        )
        return False
