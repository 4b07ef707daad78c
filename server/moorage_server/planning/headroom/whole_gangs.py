"""Headroom for a gang: places whole copies of it, one after another, with the gang search that Reserve uses.

Each copy is a gang of its own, so it may take other topology domains. A fork is a set of tentative changes to the
in-memory cluster state, which can be undone.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from moorage_server.manifests import MAX_DEMAND_PODS
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode
from moorage_server.planning.headroom.fill import MAX_PLACED, CountBound, FillResult, supply_by_node
from moorage_server.planning.headroom.gang_copies import GangCopier
from moorage_server.planning.headroom.leftovers import shared_supply
from moorage_server.planning.replacement_pods import pending_manifest, pod_from
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.gang_needs import with_followers
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome


def gang_to_count(demand: Demand, gangs: Sequence[Group], context: Context) -> Group | None:
    """One of the demand's `gangs`, with every member pending, or None if its pods are counted each by itself."""
    groups = [group for gang in gangs for group in gang.walk()]
    # One pod is asked about as a pod, unless that would ignore where its gang must be.
    is_several = len(with_followers(demand.pods, gangs)) > 1 and any(
        group.min_pods or group.min_subgroups for group in groups
    )
    if not gangs or not (demand.gang or is_several or any(group.required for group in groups)):
        return None
    first, *others = pending = [_as_pending(gang, context) for gang in gangs]
    members = {pod.meta.key for gang in pending for pod in gang.all_pods}
    if any(_outline(gang) != _outline(first) for gang in others) or not members.issuperset(
        pod.meta.key for pod in demand.pods
    ):
        raise _refusal(first, "the demand has other pods too, which are not more of the same", "give one gang")
    for group in first.walk():
        if len(group.all_pods) < group.min_pods or len(group.subgroups) < group.min_subgroups:
            raise _refusal(first, f"some members of {group.name} are not known", "give all its pods, or its workload")
    return first


def fill_with_gangs(gang: Group, considered: Mask, limit: int, context: Context) -> tuple[int, FillResult]:
    """How many copies fit, up to `limit`, and what their pods take. Leaves the state as it was."""
    result, size, copier = FillResult(), len(gang.all_pods), GangCopier(gang, context)
    limit, copies = limit or max(MAX_PLACED // size, 1), 0
    with context.state.fork():
        while True:
            with context.state.fork() as fork:
                try:
                    decisions = place_gang(copier.next_copy(), copier.context, considered, 0).decisions.values()
                except CannotEvaluate as error:
                    return copies, FillResult(bound=CountBound.ERROR, error=str(error))
                if refused := [decision for decision in decisions if decision.hold is None]:
                    _record_refusal(gang, refused, result)
                    break
                if copies == limit:
                    result.bound = CountBound.LIMIT
                    break
                fork.keep()
            copies += 1
            for hold in filter(None, (decision.hold for decision in decisions)):
                result.counts[hold.node] += 1
                result.taken.update({(hold.node, resource): amount for resource, amount in hold.requests})
        if result.global_limit is not None:
            result.remaining = supply_by_node(considered, (), context)
            result.shared_remaining = shared_supply(context.state, ())
            result.limits = dict.fromkeys(result.remaining, result.global_limit)
    return copies, result


def _record_refusal(gang: Group, refused: list[Decision], result: FillResult) -> None:
    if error := next((each for each in refused if each.outcome is Outcome.ERROR), None):
        result.bound, result.error = CountBound.ERROR, error.message
    elif any(each.outcome is Outcome.UNDECIDED for each in refused):
        result.bound = CountBound.UNDECIDED
    else:
        result.global_limit = Cause(CauseCode.GANG, gang.pod_group, refused[0].message)


def _as_pending(group: Group, context: Context) -> Group:
    """The group as if none of its members were placed, and all were needed.

    If it lacks members and those that it has are alike, the others are taken to be like them.
    """
    on_nodes = (context.state.nodes.by_name[node].pods.values() for node in set(group.placed.values()))
    placed = {each.pod.meta.key: each.pod for pods in on_nodes for each in pods if each.pod.meta.key in group.placed}
    pods = group.pods + [
        pod_from(pending_manifest(pod, placed=True), pod.meta.name) for _, pod in sorted(placed.items())
    ]
    if not group.subgroups and len(set(map(_shape, pods))) == 1 and group.min_pods <= MAX_DEMAND_PODS:
        pods += pods[:1] * (group.min_pods - len(pods))
    subgroups = [each for each in (_as_pending(each, context) for each in group.subgroups) if each.all_pods]
    pending = replace(group, pods=pods, subgroups=subgroups, placed={}, succeeded=0, domain=None)
    pending.min_pods = max(group.min_pods, len(pending.all_pods))
    pending.min_subgroups = max(group.min_subgroups, len(subgroups))
    pending.impossible_because = ""
    return pending


def _shape(pod: Pod) -> Hashable:
    return pod.requests, pod.node_constraints, pod.claims


def _outline(gang: Group) -> list[Hashable]:
    """Equal for gangs that need the same room."""
    return [(group.required and group.required.name, *map(_shape, group.pods)) for group in gang.walk()]


def _refusal(gang: Group, problem: str, fix: str) -> InvalidInput:
    return InvalidInput("demand.manifests", f"copies of {gang.name} cannot be counted: {problem}", fix)
