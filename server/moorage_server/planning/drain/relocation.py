"""Find places for all of some pods at once, or show that there are none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.verdict import Verdict
from moorage_server.planning.replacement_pods import pod_from
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.scheduler.cycle import CycleState, failed, place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.scheduler.gang.spec import GangSpec
from moorage_server.state import keys
from moorage_server.state.records import Outcome

_MOST_PODS_SEARCHED = 64
_MOST_STEPS = 3000


@dataclass(slots=True)
class Relocation:
    placed: list[Decision] = field(default_factory=list)
    """In the order in which they were placed."""
    refused: list[tuple[Pod, Decision]] = field(default_factory=list)
    verdict: Verdict = Verdict.POSSIBLE


class _GaveUp(Exception):
    """The exhaustive search used up its steps."""


def relocate(
    pods: Sequence[Pod], context: Context, *, exhaustive: bool, hints: Mapping[str, str] | None = None
) -> Relocation:
    """Leaves the holds in the state if all the pods fit. `hints` are nodes that are worth trying, by pod key."""
    pods = sorted(pods, key=_hardest_first)
    first = _attempt(pods, context, {})
    if not first.refused:
        return first
    with suppress(OutOfTime, CannotEvaluate, _GaveUp):
        if _is_hopeless(pods, first, context):
            return replace(first, verdict=Verdict.BLOCKED)
        stuck, packing = {pod.meta.key for pod, _ in first.refused}, replace(context, policy=Policy.PACK)
        if hints and not (hinted := _attempt(pods, packing, hints)).refused:
            return hinted
        if not (packed := _attempt(sorted(pods, key=lambda pod: pod.meta.key not in stuck), packing, {})).refused:
            return packed
        if exhaustive and len(pods) <= _MOST_PODS_SEARCHED:
            if (found := _search(pods, packing, iter(range(_MOST_STEPS)))) is not None:
                return Relocation(found)
            if sum(map(_has_choices, pods)) < 2:
                return replace(first, verdict=Verdict.BLOCKED)
            together = _together(pods, packing)
            return together if together.placed else replace(first, verdict=together.verdict)
    return first


def _has_choices(pod: Pod) -> bool:
    """Whether it matters to other pods what this one is given on its node."""
    return bool(pod.claims or pod.extended or pod.volumes or groups.pod_annotation(pod))


def _together(pods: Sequence[Pod], context: Context) -> Relocation:
    """As a gang, whose search also revisits each pod's devices, and says when it has proven nothing."""
    decisions = list(place_gang(GangSpec("", list(pods), len(pods), 0, ""), context, None, 0).decisions.values())
    outcomes = {decision.outcome for decision in decisions}
    if outcomes == {Outcome.PLACED}:
        return Relocation(decisions)
    return Relocation(verdict=Verdict.BLOCKED if outcomes == {Outcome.UNSCHEDULABLE} else Verdict.UNDECIDED)


def _hardest_first(pod: Pod) -> tuple[object, ...]:
    requests = dict(pod.requests)
    return not (pod.claims or pod.extended), -requests.get("cpu", 0), -requests.get("memory", 0), pod.meta.key


def _attempt(pods: Sequence[Pod], context: Context, hints: Mapping[str, str]) -> Relocation:
    """One after another. A pod that waits for others, by affinity or spread, is tried again after them."""
    result = Relocation()
    with context.state.fork() as fork:
        while pods:
            before, waiting = len(result.placed), list[tuple[Pod, Decision]]()
            for pod in pods:
                decision = _place(pod, context, hints.get(pod.meta.key))
                if decision.hold is not None:
                    result.placed.append(decision)
                else:
                    (waiting if _depends_on_order(pod) else result.refused).append((pod, decision))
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


def _depends_on_order(pod: Pod) -> bool:
    topology = pod.topology
    return topology is not None and bool(topology.affinity or any(each.required for each in topology.spread))


def _shape(pod: Pod) -> Hashable:
    """Equal for pods that can stand in for each other."""
    own = (pod.meta.namespace, tuple(sorted(pod.meta.labels.items())), pod.node, pod.group, pod.runtime_class)
    return *own, pod.requests, pod.choice, pod.ports, pod.topology, pod.volumes, pod.claims, groups.pod_annotation(pod)


def _is_hopeless(pods: Sequence[Pod], attempt: Relocation, context: Context) -> bool:
    """Whether an easier question already has the answer no."""
    state, wanted = context.state, Counter({PODS: len(pods)})
    for pod in pods:
        backed = backing_classes(pod, state) if pod.extended else {}
        wanted.update({resource: amount for resource, amount in pod.requests if resource not in backed})
    if any(amount > sum(state.resources.free(resource).tolist()) for resource, amount in wanted.items()):
        return True
    stuck = {_shape(pod): pod for pod, decision in attempt.refused if decision.outcome is Outcome.UNSCHEDULABLE}
    for shape, pod in stuck.items():
        # The order in which like pods are placed does not matter, unless one's place decides where the next may go.
        is_tied = pod.volumes or pod.group or any(entry.claim for entry in pod.claims) or _repels_widely(pod)
        alike = [pod] if is_tied else [each for each in pods if _shape(each) == shape]
        if _are_too_many([_relaxed(each) for each in alike], context):
            return True
    return False


def _are_too_many(alike: Sequence[Pod], context: Context) -> bool:
    with context.state.fork():
        outcomes = (_place(pod, context, None).outcome for pod in alike)
        fitted = next((index for index, outcome in enumerate(outcomes) if outcome is Outcome.UNSCHEDULABLE), None)
    if not fitted or not _has_choices(alike[0]):
        return fitted is not None
    with context.state.fork():
        return _together(alike, context).verdict is Verdict.BLOCKED


def _repels_widely(pod: Pod) -> bool:
    return pod.topology is not None and len({term.topology_key for term in pod.topology.anti_affinity}) > 1


def _relaxed(pod: Pod) -> Pod:
    """Without the rules that other pods' arrival may come to satisfy."""
    if not _depends_on_order(pod):
        return pod
    manifest = pod.document()
    manifest["spec"].pop("topologySpreadConstraints", None)
    (manifest["spec"].get("affinity") or {}).pop("podAffinity", None)
    return pod_from(manifest, pod.meta.name)


def _search(pods: Sequence[Pod], context: Context, steps: Iterator[int]) -> list[Decision] | None:
    """Every node for every pod, in every order that can matter. None: there is no way."""
    if not pods:
        return []
    nexts = list({_shape(each): each for each in pods}.values()) if any(map(_depends_on_order, pods)) else pods[:1]
    for pod in nexts:
        rest = [each for each in pods if each is not pod]
        for decision in _options(pod, context, steps):
            assert decision.hold is not None
            with context.state.fork() as fork:
                context.state.put(keys.hold_key(decision.hold), decision.hold)
                if (found := _search(rest, context, steps)) is not None:
                    fork.keep()
                    return [decision, *found]
    return None


def _options(pod: Pod, context: Context, steps: Iterator[int]) -> Iterator[Decision]:
    """The state changes between one and the next, so the rules are prepared each time."""
    untried = context.state.nodes.alive.copy()
    while True:
        if next(steps, None) is None:
            raise _GaveUp
        context.budget.check()
        try:
            fitting = CycleState(pod, context)
        except Unschedulable:
            return
        if (booking := next(fitting.assignments(untried), None)) is None:
            return
        untried[booking.node.row] = False
        yield Decision(pod.meta.key, pod.meta.uid, Outcome.PLACED, booking.node.name, fitting.hold(booking))
