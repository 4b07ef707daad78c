"""Finds nodes for all the pods of drained nodes at once, or proves that they cannot all fit.

Cheap methods come first: greedy placement, then quick proofs that the pods cannot fit, then greedy placement that packs
tightly. The last resort is a backtracking search. The verdict is BLOCKED only with a proof, and otherwise UNDECIDED.

A hold is Moorage's record that a node and devices are reserved for a pod. A fork is a set of tentative changes to the
in-memory cluster state, which can be undone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.planning.replacement_pods import pod_from
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.cycle import CycleState, failed, place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.members import all_modelled
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.state import keys
from moorage_server.state.records import Outcome

MAX_PODS_SEARCHED = 64
_MAX_STEPS = 3000


@dataclass(slots=True)
class Relocation:
    placed: list[Decision] = field(default_factory=list)
    """In the order in which they were placed."""
    refused: list[tuple[Pod, Decision]] = field(default_factory=list)
    verdict: Verdict = Verdict.POSSIBLE


class _StepLimitReached(Exception):
    """The backtracking search used up its steps."""


def relocate(
    pods: Sequence[Pod], context: Context, *, exhaustive: bool, hints: Mapping[str, str] | None = None
) -> Relocation:
    """Place all the pods, and leave their holds in the state if they all fit.

    `exhaustive` allows the backtracking search. `hints` gives a node that is worth trying first, by pod key.
    """
    pods = sorted(pods, key=_hardest_first)
    greedy = _place_greedily(pods, context, {})
    if not greedy.refused:
        return greedy
    if len(pods) == 1 and greedy.refused[0][1].outcome is Outcome.UNSCHEDULABLE:
        return replace(greedy, verdict=Verdict.BLOCKED)
    with suppress(OutOfTime, CannotEvaluate, _StepLimitReached):
        if _exceed_free_resources(pods, context):
            return replace(greedy, verdict=Verdict.BLOCKED)
        # The proofs in this module assume that they know which pods are interchangeable, and when order matters.
        modelled = len(pods) == 1 or all_modelled(pods, context)
        if modelled and _some_cannot_fit(pods, greedy, context):
            return replace(greedy, verdict=Verdict.BLOCKED)
        stuck, packing = {pod.meta.key for pod, _ in greedy.refused}, replace(context, policy=Policy.PACK)
        if hints and not (hinted := _place_greedily(pods, packing, hints)).refused:
            return hinted
        # The pods that the first attempt refused go first this time.
        if not (
            packed := _place_greedily(sorted(pods, key=lambda pod: pod.meta.key not in stuck), packing, {})
        ).refused:
            return packed
        if exhaustive and len(pods) <= MAX_PODS_SEARCHED:
            if modelled:
                if (found := _search(pods, packing, iter(range(_MAX_STEPS)))) is not None:
                    return Relocation(found)
                # `_search` tries one allocation on each node, which is enough unless two pods compete for them.
                if sum(map(_gets_allocations, pods)) < 2:
                    return replace(greedy, verdict=Verdict.BLOCKED)
            as_gang = _place_as_gang(pods, packing)
            return as_gang if as_gang.placed else replace(greedy, verdict=as_gang.verdict)
    return greedy


def _gets_allocations(pod: Pod) -> bool:
    """Whether the pod is given devices, volumes or group resources, the choice of which can affect other pods."""
    return bool(pod.claims or pod.extended or pod.volumes or group_resources.pod_annotation(pod))


def place_group(group: Group, context: Context) -> Relocation:
    """Use the gang search, which also backtracks over devices, and reports when it has no proof."""
    decisions = place_gang(group, context, considered=None, candidates=0).decisions
    outcomes = {decision.outcome for decision in decisions.values()}
    if outcomes <= {Outcome.PLACED}:
        return Relocation(list(decisions.values()))
    refused = [(pod, decisions[pod.meta.key]) for pod in group.all_pods]
    return Relocation([], refused, Verdict.BLOCKED if outcomes == {Outcome.UNSCHEDULABLE} else Verdict.UNDECIDED)


def _place_as_gang(pods: Sequence[Pod], context: Context) -> Relocation:
    return place_group(Group("the moving pods", list(pods), min_pods=len(pods)), context)


def _hardest_first(pod: Pod) -> tuple[object, ...]:
    """A sort key: pods that need devices first, then the most CPU, then the most memory."""
    requests = dict(pod.requests)
    return not (pod.claims or pod.extended), -requests.get("cpu", 0), -requests.get("memory", 0), pod.meta.key


def _place_greedily(pods: Sequence[Pod], context: Context, hints: Mapping[str, str]) -> Relocation:
    """Place the pods one after another. One with affinity or spread constraints is tried again after the others."""
    result = Relocation()
    with context.state.fork() as fork:
        while pods:
            before, waiting = len(result.placed), list[tuple[Pod, Decision]]()
            for pod in pods:
                decision = _place(pod, context, hints.get(pod.meta.key))
                if decision.hold is not None:
                    result.placed.append(decision)
                elif depends_on_order(pod):
                    waiting.append((pod, decision))
                else:
                    result.refused.append((pod, decision))
            if len(result.placed) == before:
                result.refused += waiting
                break
            pods = [pod for pod, _ in waiting]
        if result.refused:
            result.verdict = Verdict.UNDECIDED
        else:
            fork.keep()
    return result


def _place(pod: Pod, context: Context, hint: str | None) -> Decision:
    context.budget.next_search()
    try:
        context.budget.check()
    except OutOfTime as error:
        return failed(pod, error)
    if hint and (decision := place(pod, context, context.state.nodes.named((hint,)))).hold is not None:
        return decision
    return place(pod, context)


def depends_on_order(pod: Pod) -> bool:
    """Whether the pod has required affinity or spread constraints, which an earlier pod could satisfy."""
    topology = pod.topology
    return topology is not None and bool(topology.affinity or any(each.required for each in topology.spread))


def _equivalence_key(pod: Pod) -> Hashable:
    """A key that is equal for pods that are interchangeable."""
    own = (pod.meta.namespace, tuple(sorted(pod.meta.labels.items())), pod.node, pod.group, pod.runtime_class)
    return (
        *own,
        # Priority decides which nominated pods keep their room from this one.
        (pod.priority, pod.priority_class),
        pod.requests,
        pod.node_constraints,
        pod.ports,
        pod.topology,
        pod.volumes,
        pod.claims,
        group_resources.pod_annotation(pod),
    )


def _exceed_free_resources(pods: Sequence[Pod], context: Context) -> bool:
    """Whether the pods request more of some resource than is free on all the nodes that can take a pod."""
    state, wanted = context.state, Counter({PODS: len(pods)})
    for pod in pods:
        backed = backing_classes(pod, state) if pod.extended else {}
        wanted.update({resource: amount for resource, amount in pod.requests if resource not in backed})
    usable = state.resources.free(PODS) > 0
    return any(amount > sum(state.resources.free(resource)[usable].tolist()) for resource, amount in wanted.items())


def _some_cannot_fit(pods: Sequence[Pod], attempt: Relocation, context: Context) -> bool:
    """Whether a refused pod and the pods equivalent to it cannot all fit, even without the other pods."""
    stuck = {
        _equivalence_key(pod): pod for pod, decision in attempt.refused if decision.outcome is Outcome.UNSCHEDULABLE
    }
    for key, pod in stuck.items():
        # Greedy placement fits as many equivalent pods as is possible, unless the node that one gets decides where
        # the next may go. In that case only the refused pod is tested.
        choice_matters = (
            pod.volumes or pod.group or any(entry.claim for entry in pod.claims) or _has_several_anti_affinity_keys(pod)
        )
        alike = [pod] if choice_matters else [each for each in pods if _equivalence_key(each) == key]
        if _are_too_many([_without_ordering_rules(each) for each in alike], context):
            return True
    return False


def _are_too_many(alike: Sequence[Pod], context: Context) -> bool:
    """Whether it is proven that these interchangeable pods cannot all fit."""
    with context.state.fork():
        outcomes = (_place(pod, context, None).outcome for pod in alike)
        fitted = next((index for index, outcome in enumerate(outcomes) if outcome is Outcome.UNSCHEDULABLE), None)
    if fitted is None:
        return False
    if fitted == 0 or not _gets_allocations(alike[0]):
        return True
    with context.state.fork():
        return _place_as_gang(alike, context).verdict is Verdict.BLOCKED


def _has_several_anti_affinity_keys(pod: Pod) -> bool:
    return pod.topology is not None and len({term.topology_key for term in pod.topology.anti_affinity}) > 1


def _without_ordering_rules(pod: Pod) -> Pod:
    """The pod without its affinity and spread constraints, which other pods could satisfy by being placed first."""
    if not depends_on_order(pod):
        return pod
    manifest = pod.document()
    manifest["spec"].pop("topologySpreadConstraints", None)
    (manifest["spec"].get("affinity") or {}).pop("podAffinity", None)
    return pod_from(manifest, pod.meta.name)


def _search(pods: Sequence[Pod], context: Context, steps: Iterator[int]) -> list[Decision] | None:
    """Try every node for every pod, in every order that can matter. None if the pods do not all fit."""
    if not pods:
        return []
    next_pods = (
        list({_equivalence_key(each): each for each in pods}.values()) if any(map(depends_on_order, pods)) else pods[:1]
    )
    for pod in next_pods:
        rest = [each for each in pods if each is not pod]
        for decision in _placements(pod, context, steps):
            assert decision.hold is not None
            with context.state.fork() as fork:
                context.state.put(keys.hold_key(decision.hold), decision.hold)
                if (found := _search(rest, context, steps)) is not None:
                    fork.keep()
                    return [decision, *found]
    return None


def _placements(pod: Pod, context: Context, steps: Iterator[int]) -> Iterator[Decision]:
    """A decision for each node that the pod fits on. The state changes between them, so each has a new cycle."""
    untried = context.state.nodes.alive.copy()
    while True:
        if next(steps, None) is None:
            raise _StepLimitReached
        context.budget.check()
        try:
            cycle = CycleState(pod, context)
        except Unschedulable:
            return
        if (assignment := next(cycle.assignments(untried), None)) is None:
            return
        untried[assignment.node.row] = False
        yield Decision(pod.meta.key, pod.meta.uid, Outcome.PLACED, assignment.node.name, cycle.hold(assignment))
