"""The Preempt call: looks for pods to evict so that a demand (a request's pods) fits.

The pods of a queue evict by its policies, which the `reclaim` package applies. Any others evict the cheapest pods of
lower priority, by the disruption cost of `disruption_cost.py`. The verdict is BLOCKED only if no eviction that is
allowed helps, and UNDECIDED if the search merely found none.

A candidate is a pod that may be evicted, and a victim is one that is chosen. Everything happens in a fork, a set of
tentative changes to the in-memory cluster state, so nothing is really evicted.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.awaited_victims import awaited_victims
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.candidates import PriorityCandidates
from moorage_server.preemption.consumer_limit import full_claims
from moorage_server.preemption.disruption_cost import Candidate, broken_budgets, with_units
from moorage_server.preemption.gang_needs import group_priorities, take_held_places, with_followers
from moorage_server.preemption.reclaim.pending import PendingWorkload, pending_workload
from moorage_server.preemption.reclaim.search import Reclaim, Refused
from moorage_server.preemption.room_victims import considered_nodes, victims_for_room
from moorage_server.preemption.running_gangs import BrokenGang, RunningGangs
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.preemption.whole_demand import verdict_on
from moorage_server.scheduler.cycle import CycleState, admitted
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placement import Decisions, gangs_of, place_all, with_pending_members


@dataclass(slots=True)
class PlannedVictim:
    candidate: Candidate
    broken_budgets: Sequence[str]
    freed_claims: Sequence[str]
    """The ResourceClaims that are deallocated when it goes."""
    cluster_queue: str = ""
    reason: str = ""
    """Kueue's reason for its preemption. This and `cluster_queue` are set only by reclaim."""

    @property
    def gang(self) -> str:
        """The name of its gang. Empty if it is in none."""
        return self.candidate.group.root.group.name if self.candidate.group else ""


@dataclass(slots=True)
class PreemptPlan:
    verdict: Verdict
    decided: Decisions
    """Where the pods go once the victims are gone or, if there is no plan, why they do not fit now."""
    message: str = ""
    victims: list[PlannedVictim] = field(default_factory=list)
    least_harm: bool = False
    """It is proven that no set of victims costs less, apart from the tie-break by start time."""
    broken_gangs: list[BrokenGang] = field(default_factory=list)


def preempt(demand: Demand, keep_budgets: bool, context: Context) -> PreemptPlan:
    """Choose victims, and say where the pods then go. Call it in a fork, since it changes the state.

    With `keep_budgets`, no victim may violate a PodDisruptionBudget.
    """
    demand = with_pending_members(demand, context)
    taken = take_held_places(demand, context)
    plan = _plan_or_refusal(demand, keep_budgets, context)
    plan.decided.decisions = [taken.get(decision.key, decision) for decision in plan.decided.decisions]
    return plan


def _plan_or_refusal(demand: Demand, keep_budgets: bool, context: Context) -> PreemptPlan:
    gangs = gangs_of(demand, context)
    with context.state.fork():
        without_victims = place_all(demand, context)
    if (verdict := verdict_on(gangs, without_victims)) is Verdict.UNDECIDED:
        return PreemptPlan(verdict, without_victims, "it is not known whether the demand fits without victims")
    plan = None
    try:
        queued = pending_workload(demand, gangs, context)
        if queued and (verdict is Verdict.BLOCKED or queued.may_prefer_preemption):
            plan = _plan_by_queue_policies(queued, demand, gangs, without_victims, keep_budgets, context)
        elif verdict is Verdict.BLOCKED:
            plan = _plan_by_priority(demand, gangs, without_victims, keep_budgets, context)
    except Unschedulable as error:
        plan = PreemptPlan(Verdict.BLOCKED, without_victims, f"no eviction can help: {error}")
    except CannotEvaluate as error:
        plan = PreemptPlan(Verdict.UNDECIDED, without_victims, str(error))
    except OutOfTime:
        plan = PreemptPlan(Verdict.UNDECIDED, without_victims, "the search for victims ran out of time")
    if plan is None or (verdict is Verdict.POSSIBLE and not plan.victims):
        return PreemptPlan(verdict, without_victims, least_harm=True)
    return plan


def _plan_by_queue_policies(
    queued: PendingWorkload,
    demand: Demand,
    gangs: Sequence[Group],
    without_victims: Decisions,
    keep_budgets: bool,
    context: Context,
) -> PreemptPlan:
    if queued.obstacle:
        return PreemptPlan(Verdict.BLOCKED, without_victims, f"no eviction can help: {queued.obstacle}")
    if never_preempts := _never_preempting([admitted(pod, context) for pod in queued.pods], gangs):
        return PreemptPlan(Verdict.BLOCKED, without_victims, never_preempts)
    if isinstance(found := Reclaim(queued, demand, gangs, keep_budgets, context).victims(), Refused):
        return PreemptPlan(found.verdict, without_victims, found.message)
    plan = _plan_with(found.victims, found.preemptor, demand, gangs, without_victims, context)
    for victim in plan.victims:
        victim.cluster_queue, victim.reason = found.queues_and_reasons[victim.candidate.ref]
    plan.least_harm = False
    return plan


def _plan_by_priority(
    demand: Demand, gangs: Sequence[Group], without_victims: Decisions, keep_budgets: bool, context: Context
) -> PreemptPlan:
    pods, state = _pending_pods(with_followers(demand.pods, gangs), context), context.state
    if never_preempts := _never_preempting(pods, gangs):
        return PreemptPlan(Verdict.BLOCKED, without_victims, never_preempts)
    of_groups = group_priorities(gangs)
    priority = min((of_groups.get(pod.meta.key, pod.priority or 0) for pod in pods), default=0)
    fellow_members = {key for gang in gangs for group in gang.walk() for key in group.placed}
    state.undecoded.decode_all(context.budget)
    running = RunningGangs((each for node in state.nodes.by_name.values() for each in node.pods.values()), context)
    candidates = PriorityCandidates(demand.pods, fellow_members, priority, running, DisruptionBudgets(state), state)
    preemptor = Preemptor(with_followers(demand.pods, gangs), candidates, keep_budgets, context)
    considered = considered_nodes(demand, context)
    awaited_by = {pod.meta.key: found for pod in pods if (found := awaited_victims(pod, considered, preemptor))}
    awaited, waits = list(dict.fromkeys(chain.from_iterable(awaited_by.values()))), _describe_wait(awaited_by)
    with state.fork():
        preemptor.evict(awaited)
        if awaited and (refused := _refused_while_waiting(awaited_by.keys(), demand, gangs, context)):
            reason = "It would not fit even then" if refused is Verdict.BLOCKED else "It may not fit even then"
            return PreemptPlan(refused, without_victims, f"{waits}. {reason}")
    victims, conclusive = victims_for_room(pods, demand, gangs, preemptor, awaited)
    if victims is not None:
        return _plan_with(victims, preemptor, demand, gangs, without_victims, context, waits)
    within = ", within their budgets," if keep_budgets else ""
    # With `keep_budgets`, a search that was cut short may have missed the only sets that violate no budget.
    if conclusive and (preemptor.proven or not keep_budgets):
        message = f"evicting pods of priority below {priority}{within} does not help"
        if candidates.spares_queued_pods:
            message += ", and priority alone evicts no pod of a queue"
        return PreemptPlan(Verdict.BLOCKED, without_victims, message)
    return PreemptPlan(Verdict.UNDECIDED, without_victims, f"the search found no victims{within} and no proof of none")


def _plan_with(
    victims: Sequence[Candidate],
    preemptor: Preemptor,
    demand: Demand,
    gangs: Sequence[Group],
    without_victims: Decisions,
    context: Context,
    message: str = "",
) -> PreemptPlan:
    victims = with_units(victims)
    freed, broken = preemptor.evict(victims), broken_budgets(victims)
    context.budget.next_search()
    decided = place_all(demand, context)
    if verdict_on(gangs, decided) is not Verdict.POSSIBLE:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, "the search ran out of time")
    ranked = sorted(victims, key=lambda candidate: (candidate.pod_info.node, candidate.ref))
    planned = [PlannedVictim(candidate, broken.get(candidate, ()), freed[candidate.ref]) for candidate in ranked]
    broken_gangs = preemptor.candidates.gangs.broken_by(victim.pod_info for victim in victims)
    return PreemptPlan(Verdict.POSSIBLE, decided, message, planned, preemptor.proven, broken_gangs)


def _never_preempting(pods: Sequence[Pod], gangs: Sequence[Group]) -> str:
    """Names a pod or a group whose preemptionPolicy is Never. Empty if there is none."""
    names = [pod.meta.key for pod in pods if not pod.preempts]
    names += [group.name for gang in gangs for group in gang.walk() if not group.preempts and group.all_pods]
    return f"the preemptionPolicy of {names[0]} is Never" if names else ""


def _describe_wait(awaited_by: Mapping[str, Sequence[Candidate]]) -> str:
    """Says what the first of these nominated pods waits for. Empty if there are none."""
    for key, victims in awaited_by.items():
        node, first = victims[0].pod_info.node, victims[0].ref[0]
        terminating = f"{first} terminates" if len(victims) == 1 else f"{first} and {len(victims) - 1} more terminate"
        return f"{key} is nominated to {node}, and does not preempt again while {terminating} there"
    return ""


def _refused_while_waiting(
    waiting: Collection[str], demand: Demand, gangs: Sequence[Group], context: Context
) -> Verdict | None:
    """The verdict if the demand needs one of these pods and that pod does not fit, since it gets no more victims."""
    with context.state.fork():
        decided = place_all(demand, context)
    if (verdict := verdict_on(gangs, decided)) is Verdict.POSSIBLE:
        return None
    return verdict if any(each.key in waiting and not each.node for each in decided.decisions) else None


def _pending_pods(wanted: Sequence[Pod], context: Context) -> list[Pod]:
    """The unplaced ones of these pods, after admission has set their priorities.

    A pod that can go nowhere is left out, since a gang with a minimum may do without it. Raises if that leaves none.
    """
    pods, failure = [], None
    for pod in wanted:
        try:
            if not is_placed(context.state, pod.meta.key, pod.meta.uid):
                pods.append(admitted(pod, context) if full_claims(pod, context) else CycleState(pod, context).pod)
        except Unschedulable as error:
            failure = failure or error
    if failure is not None and not pods:
        raise failure
    return pods
