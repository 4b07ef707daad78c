"""The Preempt call: looks for the cheapest lower-priority pods to evict so that a demand (a request's pods) fits.

Cost is the disruption cost of `disruption_cost.py`. One pod is handled node by node, and several by a search that tests
the whole demand. Everything happens in a fork of the cluster state, so nothing is really evicted. The verdict is
BLOCKED only if it is proven that no eviction helps, and UNDECIDED if the search merely found none.

A candidate is a pod that may be evicted, and a victim is one that is chosen. To reprieve a victim is to keep it after
all, as in kube-scheduler. A fork is a set of tentative changes to the in-memory cluster state, which can be undone. An
unmodelled plugin is one whose rule the shortcuts here do not account for (see `Plugin.modelled`).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.awaited_victims import awaited_victims
from moorage_server.preemption.candidates import Candidates
from moorage_server.preemption.consumer_limit import evict_claim_consumers, full_claims
from moorage_server.preemption.disruption_cost import Candidate, broken_budgets, disruption_cost_of, with_units
from moorage_server.preemption.gang_needs import group_priorities, take_held_places, ties_pods_together, with_followers
from moorage_server.preemption.pod_victims import PodVictimFinder, fits
from moorage_server.preemption.running_gangs import BrokenGang
from moorage_server.preemption.victim_search import Preemptor, reprieve
from moorage_server.preemption.whole_demand import WholeDemandSearch, verdict_on
from moorage_server.scheduler.cycle import CycleState, admitted
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.members import all_modelled
from moorage_server.scheduler.placement import Decisions, gangs_of, place_all, with_pending_members
from moorage_server.state.columns import Mask

_EXTRA_NODES = 100
"""How many more nodes are searched for cheaper victims, once one node works."""


@dataclass(slots=True)
class PlannedVictim:
    candidate: Candidate
    broken_budgets: Sequence[str]
    freed_claims: Sequence[str]
    """The ResourceClaims that are deallocated when it goes."""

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
    if (verdict := verdict_on(gangs, without_victims)) is Verdict.POSSIBLE:
        return PreemptPlan(verdict, without_victims, least_harm=True)
    if verdict is Verdict.UNDECIDED:
        return PreemptPlan(verdict, without_victims, "it is not known whether the demand fits without victims")
    if over_quota := _over_quota(without_victims):
        return PreemptPlan(Verdict.BLOCKED, without_victims, f"no pod is evicted to free quota: {over_quota}")
    try:
        return _plan(demand, gangs, without_victims, keep_budgets, context)
    except Unschedulable as error:
        return PreemptPlan(Verdict.BLOCKED, without_victims, f"no eviction can help: {error}")
    except CannotEvaluate as error:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, str(error))
    except OutOfTime:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, "the search for victims ran out of time")


def _plan(
    demand: Demand, gangs: Sequence[Group], without_victims: Decisions, keep_budgets: bool, context: Context
) -> PreemptPlan:
    pods, nodes = _pending_pods(with_followers(demand.pods, gangs), context), context.state.nodes
    if never_preempts := _never_preempting(pods, gangs):
        return PreemptPlan(Verdict.BLOCKED, without_victims, f"the preemptionPolicy of {never_preempts} is Never")
    of_groups = group_priorities(gangs)
    priority = min((of_groups.get(pod.meta.key, pod.priority or 0) for pod in pods), default=0)
    fellow_members = {key for gang in gangs for group in gang.walk() for key in group.placed}
    context.state.undecoded.decode_all(context.budget)
    candidates = Candidates(demand.pods, fellow_members, priority, context)
    preemptor = Preemptor(with_followers(demand.pods, gangs), candidates, keep_budgets, context)
    considered = nodes.alive.copy() if (limited := demand.considered(nodes)) is None else limited
    awaited_by = {pod.meta.key: found for pod in pods if (found := awaited_victims(pod, considered, preemptor))}
    awaited, waits = list(dict.fromkeys(chain.from_iterable(awaited_by.values()))), _describe_wait(awaited_by)
    with context.state.fork():
        preemptor.evict(awaited)
        if awaited and (refused := _refused_while_waiting(awaited_by.keys(), demand, gangs, context)):
            reason = "It would not fit even then" if refused is Verdict.BLOCKED else "It may not fit even then"
            return PreemptPlan(refused, without_victims, f"{waits}. {reason}")
        consumers = evict_claim_consumers(pods, preemptor)
        modelled = all_modelled(pods, context)
        if len(demand.pods) == 1 and not any(map(ties_pods_together, gangs)) and modelled:
            victims, conclusive = _victims_for_one_pod(pods[0], considered, preemptor), True
        else:
            victims, conclusive = WholeDemandSearch(demand, gangs, considered, preemptor, modelled=modelled).victims()
    if any(map(_has_required_spread, pods)) and candidates.gangs.has_units():
        # A unit's pods in other domains can make the skew worse, so more victims need not be better than fewer.
        preemptor.proven = conclusive = False
    if consumers or awaited:
        # These were chosen first. Others might have made a cheaper set with the remaining victims.
        preemptor.proven &= not awaited and len(consumers) == 1 and victims == []
        conclusive &= modelled and not any(pod.topology and pod.topology.affinity for pod in pods)
        victims = None if victims is None else _combine_victims(awaited + consumers, victims, demand, gangs, preemptor)
    if victims is None:
        within = ", within their budgets," if keep_budgets else ""
        # With `keep_budgets`, a search that was cut short may have missed the only sets that violate no budget.
        if conclusive and (preemptor.proven or not keep_budgets):
            return PreemptPlan(
                Verdict.BLOCKED, without_victims, f"evicting pods of priority below {priority}{within} does not help"
            )
        return PreemptPlan(
            Verdict.UNDECIDED, without_victims, f"the search found no victims{within} and no proof of none"
        )
    victims = with_units(victims)
    freed, broken = preemptor.evict(victims), broken_budgets(victims)
    context.budget.next_search()
    decided = place_all(demand, context)
    if verdict_on(gangs, decided) is not Verdict.POSSIBLE:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, "the search ran out of time")
    ranked = sorted(victims, key=lambda candidate: (candidate.pod_info.node, candidate.ref))
    planned = [PlannedVictim(candidate, broken.get(candidate, ()), freed[candidate.ref]) for candidate in ranked]
    broken_gangs = candidates.gangs.broken_by(victim.pod_info for victim in victims)
    return PreemptPlan(Verdict.POSSIBLE, decided, waits, planned, preemptor.proven, broken_gangs)


def _over_quota(decided: Decisions) -> str:
    """The refusal of a demand whose pods all lack quota, whatever the node. Empty for any other."""
    refused = [decision for decision in decided.decisions if not decision.node]
    if all([(cause.code, nodes) for cause, nodes in each.funnel] == [(CauseCode.QUOTA, 0)] for each in refused):
        return next((each.message for each in refused), "")
    return ""


def _never_preempting(pods: Sequence[Pod], gangs: Sequence[Group]) -> str:
    """The name of a pod or a group whose preemptionPolicy is Never. Empty if there is none."""
    names = [pod.meta.key for pod in pods if not pod.preempts]
    names += [group.name for gang in gangs for group in gang.walk() if not group.preempts and group.all_pods]
    return next(iter(names), "")


def _has_required_spread(pod: Pod) -> bool:
    return pod.topology is not None and any(each.required for each in pod.topology.spread)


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


def _combine_victims(
    first: list[Candidate], others: list[Candidate], demand: Demand, gangs: Sequence[Group], preemptor: Preemptor
) -> list[Candidate] | None:
    """Join the victims that were chosen before the search with the others, and reprieve any that are not needed."""
    is_enough = preemptor.victim_test(
        lambda: verdict_on(gangs, place_all(demand, preemptor.request_context)) is Verdict.POSSIBLE
    )
    victims = reprieve(first + others, is_enough)
    return victims if preemptor.cost_limit is None or disruption_cost_of(victims) < preemptor.cost_limit else None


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


def _victims_for_one_pod(pod: Pod, considered: Mask, preemptor: Preemptor) -> list[Candidate] | None:
    node_victims = PodVictimFinder(preemptor).find(pod, considered, _EXTRA_NODES)
    if node_victims is None:
        return None
    victims, context = node_victims.victims, preemptor.context
    # Several sets on the node may cost the same. If kube-scheduler's is among them, take that one.
    on_node = context.state.nodes.named((node_victims.node.name,))
    is_enough = preemptor.victim_test(lambda: fits(pod, context, on_node))
    candidates = list(dict.fromkeys([*preemptor.candidates.on([node_victims.node]), *victims]))
    if victims and is_enough(candidates):
        victims = min(reprieve(candidates, is_enough), victims, key=disruption_cost_of)
    return reprieve(victims, preemptor.victim_test(lambda: fits(pod, context, considered)))
