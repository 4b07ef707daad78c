"""The cheapest victims that make room on nodes for a demand (a request's pods).

One pod is handled node by node, and several by a search that tests the whole demand. A candidate is a pod that may be
evicted, and a victim is one that is chosen. To reprieve a victim is to keep it after all, as in kube-scheduler. An
unmodelled plugin is one whose rule the shortcuts here do not account for (see `Plugin.modelled`).
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.pods import Pod
from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.consumer_limit import evict_claim_consumers
from moorage_server.preemption.disruption_cost import Candidate, disruption_cost_of
from moorage_server.preemption.gang_needs import ties_pods_together
from moorage_server.preemption.pod_victims import PodVictimFinder, fits
from moorage_server.preemption.victim_search import Preemptor, reprieve
from moorage_server.preemption.whole_demand import WholeDemandSearch, verdict_on
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.gang.members import all_modelled
from moorage_server.scheduler.placement import place_all
from moorage_server.state.columns import Mask

_EXTRA_NODES = 100
"""How many more nodes are searched for cheaper victims, once one node works."""


def victims_for_room(
    pods: Sequence[Pod], demand: Demand, gangs: Sequence[Group], preemptor: Preemptor, awaited: Sequence[Candidate] = ()
) -> tuple[list[Candidate] | None, bool]:
    """The victims for the demand's pending `pods`, or None, and whether None proves that no victims would help.

    `awaited` are chosen already. It leaves the state as it was.
    """
    context = preemptor.context
    considered = considered_nodes(demand, context)
    with context.state.fork():
        preemptor.evict(awaited)
        consumers = evict_claim_consumers(pods, preemptor)
        modelled = all_modelled(pods, context)
        if len(demand.pods) == 1 and not any(map(ties_pods_together, gangs)) and modelled:
            victims, conclusive = _victims_for_one_pod(pods[0], considered, preemptor), True
        else:
            victims, conclusive = WholeDemandSearch(demand, gangs, considered, preemptor, modelled=modelled).victims()
    if any(map(_has_required_spread, pods)) and preemptor.candidates.gangs.has_units():
        # A unit's pods in other domains can make the skew worse, so more victims need not be better than fewer.
        preemptor.proven = conclusive = False
    if consumers or awaited:
        # These were chosen first. Others might have made a cheaper set with the remaining victims.
        preemptor.proven &= not awaited and len(consumers) == 1 and victims == []
        conclusive &= modelled and not any(pod.topology and pod.topology.affinity for pod in pods)
        victims = (
            None if victims is None else _combine_victims([*awaited, *consumers], victims, demand, gangs, preemptor)
        )
    return victims, conclusive


def considered_nodes(demand: Demand, context: Context) -> Mask:
    nodes = context.state.nodes
    return nodes.alive.copy() if (limited := demand.considered(nodes)) is None else limited


def _has_required_spread(pod: Pod) -> bool:
    return pod.topology is not None and any(each.required for each in pod.topology.spread)


def _combine_victims(
    first: list[Candidate], others: list[Candidate], demand: Demand, gangs: Sequence[Group], preemptor: Preemptor
) -> list[Candidate] | None:
    """Join the victims that were chosen before the search with the others, and reprieve any that are not needed."""
    is_enough = preemptor.victim_test(
        lambda: verdict_on(gangs, place_all(demand, preemptor.request_context)) is Verdict.POSSIBLE
    )
    victims = reprieve(first + others, is_enough)
    return victims if preemptor.accepts(victims, preemptor.cost_limit) else None


def _victims_for_one_pod(pod: Pod, considered: Mask, preemptor: Preemptor) -> list[Candidate] | None:
    node_victims = PodVictimFinder(preemptor).find(pod, considered, _EXTRA_NODES)
    if node_victims is None:
        return None
    victims, context = node_victims.victims, preemptor.context
    # Several sets on the node may cost the same. If kube-scheduler's is among them, take that one.
    on_node = context.state.nodes.named((node_victims.node.name,))
    is_enough = preemptor.victim_test(lambda: fits(pod, context, on_node))
    candidates = list(dict.fromkeys([*preemptor.candidates.on([node_victims.node]), *victims]))
    if victims and is_enough(candidates) and preemptor.accepts(theirs := reprieve(candidates, is_enough), None):
        victims = min(theirs, victims, key=disruption_cost_of)
    return reprieve(victims, preemptor.victim_test(lambda: fits(pod, context, considered)))
