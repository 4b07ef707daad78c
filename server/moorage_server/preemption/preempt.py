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
from itertools import chain, combinations, islice

from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.model.policies import PodGroup
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.pod_topology.affinity_terms import affinity_rules
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.preemption.awaited_victims import awaited_victims
from moorage_server.preemption.consumer_limit import evict_claim_consumers, full_claims
from moorage_server.preemption.disruption_cost import Candidate, broken_budgets, disruption_cost_of
from moorage_server.preemption.gang_victims import GangVictimFinder, gangs_of
from moorage_server.preemption.pod_victims import PodVictimFinder, fits
from moorage_server.preemption.victim_search import Preemptor, VictimTest, reprieve
from moorage_server.scheduler.cycle import CycleState, admitted
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.members import all_modelled
from moorage_server.scheduler.placement import Decisions, place_all
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome

_EXTRA_NODES = 100
"""How many more nodes are searched for cheaper victims, once one node works."""
_MAX_CANDIDATES_SEARCHED = 24
"""The whole-demand search looks for the very cheapest victims only if at most this many pods may be evicted."""
_MAX_CANDIDATES_ENUMERATED = 8
"""If an unmodelled plugin applies, every subset is tried when at most this many pods may be evicted."""


@dataclass(slots=True)
class PlannedVictim:
    candidate: Candidate
    broken_budgets: Sequence[str]
    freed_claims: Sequence[str]
    """The ResourceClaims that are deallocated when it goes."""


@dataclass(slots=True)
class PreemptPlan:
    verdict: Verdict
    decided: Decisions
    """Where the pods go once the victims are gone or, if there is no plan, why they do not fit now."""
    message: str = ""
    victims: list[PlannedVictim] = field(default_factory=list)
    least_harm: bool = False
    """It is proven that no set of victims costs less, apart from the tie-break by start time."""


def preempt(demand: Demand, keep_budgets: bool, context: Context) -> PreemptPlan:
    """Choose victims, and say where the pods then go. Call it in a fork, since it changes the state.

    With `keep_budgets`, no victim may violate a PodDisruptionBudget.
    """
    with context.state.fork():
        without_victims = place_all(demand, context)
    if (verdict := _verdict(demand, without_victims)) is Verdict.POSSIBLE:
        return PreemptPlan(verdict, without_victims, least_harm=True)
    if verdict is Verdict.UNDECIDED:
        return PreemptPlan(verdict, without_victims, "it is not known whether the demand fits without victims")
    try:
        return _plan(demand, without_victims, keep_budgets, context)
    except Unschedulable as error:
        return PreemptPlan(Verdict.BLOCKED, without_victims, f"no eviction can help: {error}")
    except CannotEvaluate as error:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, str(error))
    except OutOfTime:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, "the search for victims ran out of time")


def _plan(demand: Demand, without_victims: Decisions, keep_budgets: bool, context: Context) -> PreemptPlan:
    pods, nodes = _pending_pods(demand, context), context.state.nodes
    if never_preempts := _never_preempting(pods, context):
        return PreemptPlan(Verdict.BLOCKED, without_victims, f"the preemptionPolicy of {never_preempts} is Never")
    priority = min((pod.priority or 0 for pod in pods), default=0)
    preemptor = Preemptor(demand.pods, priority, keep_budgets, context)
    considered = nodes.alive.copy() if (limited := demand.considered(nodes)) is None else limited
    awaited_by = {pod.meta.key: found for pod in pods if (found := awaited_victims(pod, considered, preemptor))}
    awaited, waits = list(dict.fromkeys(chain.from_iterable(awaited_by.values()))), _describe_wait(awaited_by)
    with context.state.fork():
        preemptor.evict(awaited)
        if awaited and (refused := _refused_while_waiting(awaited_by.keys(), demand, context)):
            reason = "It would not fit even then" if refused is Verdict.BLOCKED else "It may not fit even then"
            return PreemptPlan(refused, without_victims, f"{waits}. {reason}")
        consumers = evict_claim_consumers(pods, preemptor)
        modelled = all_modelled(pods, context)
        if len(demand.pods) == 1 and not without_victims.gangs and modelled:
            victims, conclusive = _victims_for_one_pod(pods[0], considered, preemptor), True
        else:
            victims, conclusive = _WholeDemandSearch(demand, considered, preemptor, modelled=modelled).victims()
    if consumers or awaited:
        # These were chosen first. Others might have made a cheaper set with the remaining victims.
        preemptor.proven &= not awaited and len(consumers) == 1 and victims == []
        conclusive &= modelled and not any(pod.topology and pod.topology.affinity for pod in pods)
        victims = None if victims is None else _combine_victims(awaited + consumers, victims, demand, preemptor)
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
    freed, broken = preemptor.evict(victims), broken_budgets(victims)
    context.budget.next_search()
    decided = place_all(demand, context)
    if _verdict(demand, decided) is not Verdict.POSSIBLE:
        return PreemptPlan(Verdict.UNDECIDED, without_victims, "the search ran out of time")
    ranked = sorted(victims, key=lambda candidate: (candidate.pod_info.node, candidate.ref))
    planned = [PlannedVictim(candidate, broken.get(candidate, ()), freed[candidate.ref]) for candidate in ranked]
    return PreemptPlan(Verdict.POSSIBLE, decided, waits, planned, preemptor.proven)


def _never_preempting(pods: Sequence[Pod], context: Context) -> str:
    """The name of a pod or PodGroup whose preemptionPolicy is Never. Empty if there is none."""
    for pod in pods:
        if not pod.preempts:
            return pod.meta.key
        if pod.group and not context.find(PodGroup, key := object_key(pod.meta.namespace, pod.group)).preempts:
            return f"PodGroup {key}"
    return ""


def _describe_wait(awaited_by: Mapping[str, Sequence[Candidate]]) -> str:
    """Says what the first of these nominated pods waits for. Empty if there are none."""
    for key, victims in awaited_by.items():
        node, first = victims[0].pod_info.node, victims[0].ref[0]
        terminating = f"{first} terminates" if len(victims) == 1 else f"{first} and {len(victims) - 1} more terminate"
        return f"{key} is nominated to {node}, and does not preempt again while {terminating} there"
    return ""


def _refused_while_waiting(waiting: Collection[str], demand: Demand, context: Context) -> Verdict | None:
    """The verdict if the demand needs one of these pods and that pod does not fit, since it gets no more victims."""
    with context.state.fork():
        decided = place_all(demand, context)
    if (verdict := _verdict(demand, decided)) is Verdict.POSSIBLE:
        return None
    return verdict if any(each.key in waiting and not each.node for each in decided.decisions) else None


def _combine_victims(
    first: list[Candidate], others: list[Candidate], demand: Demand, preemptor: Preemptor
) -> list[Candidate] | None:
    """Join the victims that were chosen before the search with the others, and reprieve any that are not needed."""
    is_enough = preemptor.victim_test(
        lambda: _verdict(demand, place_all(demand, preemptor.request_context)) is Verdict.POSSIBLE
    )
    victims = reprieve(first + others, is_enough)
    return victims if preemptor.cost_limit is None or disruption_cost_of(victims) < preemptor.cost_limit else None


def _pending_pods(demand: Demand, context: Context) -> list[Pod]:
    """The demand's unplaced pods, after admission has set their priorities.

    A pod that can go nowhere is left out, since a gang with a minimum may do without it. Raises if that leaves none.
    """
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


def _verdict(demand: Demand, decided: Decisions) -> Verdict:
    """POSSIBLE if the demand counts as placed. Members beyond a gang's minimum need not be."""
    # The gang that the request itself declares has an empty `pod_group`.
    met = {each.pod_group for each in decided.gangs if each.placed and each.needed}

    def is_optional(pod: Pod) -> bool:
        if demand.gang:
            return "" in met
        return bool(pod.group) and object_key(pod.meta.namespace, pod.group) in met

    outcomes = {
        decision.outcome for pod, decision in zip(demand.pods, decided.decisions, strict=True) if not is_optional(pod)
    }
    if Outcome.UNSCHEDULABLE in outcomes:
        return Verdict.BLOCKED
    return Verdict.UNDECIDED if outcomes & {Outcome.UNDECIDED, Outcome.ERROR} else Verdict.POSSIBLE


def _victims_for_one_pod(pod: Pod, considered: Mask, preemptor: Preemptor) -> list[Candidate] | None:
    node_victims = PodVictimFinder(preemptor).find(pod, considered, _EXTRA_NODES)
    if node_victims is None:
        return None
    victims, context = node_victims.victims, preemptor.context
    # Several sets on the node may cost the same. If kube-scheduler's is among them, take that one.
    on_node = context.state.nodes.named((node_victims.node.name,))
    is_enough = preemptor.victim_test(lambda: fits(pod, context, on_node))
    candidates = list(dict.fromkeys([*preemptor.candidates_on([node_victims.node]), *victims]))
    if victims and is_enough(candidates):
        victims = min(reprieve(candidates, is_enough), victims, key=disruption_cost_of)
    return reprieve(victims, preemptor.victim_test(lambda: fits(pod, context, considered)))


class _WholeDemandSearch:
    """Finds victims anywhere in the cluster, and tests them by placing the whole demand as Reserve would.

    It serves several pods, and any pod with a plugin that the per-node search does not model (see `Plugin.modelled`).
    """

    def __init__(self, demand: Demand, considered: Mask, preemptor: Preemptor, *, modelled: bool) -> None:
        self._demand, self._considered, self._preemptor = demand, considered, preemptor
        self._gangs = gangs_of(demand, preemptor.context)
        self._is_enough: VictimTest = preemptor.victim_test(self._fits)
        self._modelled = modelled
        # If a pod needs another that may be evicted, a failure with every candidate gone proves nothing. An unmodelled
        # plugin may have such a need.
        self._conclusive = modelled and not any(map(self._may_lose_affinity_target, demand.pods))

    def victims(self) -> tuple[list[Candidate] | None, bool]:
        """The victims, or None, and whether None is conclusive: that is, proves that no victims would help."""
        preemptor, node_table = self._preemptor, self._preemptor.context.state.nodes
        finder = GangVictimFinder(preemptor, self._considered)
        for gang in self._gangs:
            if not finder.domains(gang):
                return None, True
        evictable = (
            each for node in node_table.by_name.values() for each in node.pods.values() if preemptor.may_evict(each.pod)
        )
        # One more than the limit is enough to tell that there are too many.
        candidates = sorted(
            map(preemptor.candidate_for, islice(evictable, _MAX_CANDIDATES_SEARCHED + 1)),
            key=lambda candidate: candidate.importance,
        )
        if not self._modelled and len(candidates) <= _MAX_CANDIDATES_ENUMERATED:
            return self._try_every_subset(candidates)
        best = finder.greedy(self._gangs)
        best = preemptor.reprieve_quickly(best, self._fits) if best is not None and self._is_enough(best) else None
        if len(candidates) <= _MAX_CANDIDATES_SEARCHED:
            preemptor.proven = True
            cost_limit = preemptor.cost_limit if best is None else disruption_cost_of(best)
            better = preemptor.cheapest_victims(candidates, [], self._is_enough, cost_limit)
            best = best if better is None else reprieve(better, self._is_enough)
        else:
            preemptor.proven = False
            best = self._evict_all_then_reprieve(finder) if best is None else best
        preemptor.proven &= self._conclusive
        return best, self._conclusive

    def _try_every_subset(self, candidates: Sequence[Candidate]) -> tuple[list[Candidate] | None, bool]:
        """The cheapest victims, by brute force, which assumes nothing about the plugins."""
        self._conclusive, cost_limit = True, self._preemptor.cost_limit
        subsets = [list(subset) for size in range(len(candidates) + 1) for subset in combinations(candidates, size)]
        allowed = [subset for subset in subsets if cost_limit is None or disruption_cost_of(subset) < cost_limit]
        best = next(filter(self._is_enough, sorted(allowed, key=disruption_cost_of)), None)
        self._preemptor.proven = self._conclusive
        return best, self._conclusive

    def _evict_all_then_reprieve(self, finder: GangVictimFinder) -> list[Candidate] | None:
        """Evict every candidate, then reprieve those not needed. This finds placements that `greedy` misses."""
        preemptor, node_table = self._preemptor, self._preemptor.context.state.nodes
        domains = (
            finder.domains(self._gangs[0]) if len(self._gangs) == 1 and self._is_node_local() else [node_table.alive]
        )
        for domain in domains:
            candidates = preemptor.candidates_on(map(node_table.at, domain.nonzero()[0].tolist()))
            if preemptor.cost_limit is not None:
                candidates = [candidate for candidate in candidates if all(allowed for _, allowed in candidate.budgets)]
            if self._is_enough(candidates):
                victims = reprieve(candidates, self._is_enough)
                if preemptor.cost_limit is None or disruption_cost_of(victims) < preemptor.cost_limit:
                    return victims
                self._conclusive = False
        return None

    def _is_node_local(self) -> bool:
        """Whether a pod can be kept off a node only by the pods on that node."""
        state = self._preemptor.context.state
        if not self._modelled or state.index(DeviceIndex).shared_pools():
            return False
        return not any(
            pod.topology
            or pod.volumes
            or any(entry.claim for entry in pod.claims)
            or state.index(TopologyIndex).rules_selecting(pod.meta)
            for pod in self._demand.pods
        )

    def _may_lose_affinity_target(self, pod: Pod) -> bool:
        """Whether a pod that may be evicted matches this pod's required affinity."""
        state, selector = (
            self._preemptor.context.state,
            affinity_rules(pod.topology or PodTopologyRules()).required_pods,
        )
        index = state.index(TopologyIndex)
        return selector is not None and any(
            self._preemptor.may_evict(each.pod) and selector.matches(each.pod.meta, index.namespace_labels)
            for row in index.pod_counts(selector).rows
            for each in state.nodes.at(row).pods.values()
        )

    def _fits(self) -> bool:
        decided = place_all(self._demand, self._preemptor.request_context)
        if (verdict := _verdict(self._demand, decided)) is Verdict.POSSIBLE:
            return True
        # A member that cannot be evaluated makes the rest of its gang unschedulable, which proves nothing.
        self._conclusive &= verdict is Verdict.BLOCKED and all(
            each.outcome is not Outcome.ERROR for each in decided.decisions
        )
        return False
