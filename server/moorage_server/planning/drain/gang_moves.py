"""Moves the pods of drained nodes so that each gang keeps to the levels of its topology.

The members that stay fix the domain of each group, such as a slice's rack. A group may change its domain only if all
its pods move. A hold is Moorage's record that a node and devices are reserved for a pod. A fork is a set of tentative
changes to the in-memory cluster state, which can be undone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from moorage_server.model.pods import Pod
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode
from moorage_server.planning.drain.relocation import (
    MAX_PODS_SEARCHED,
    Relocation,
    depends_on_order,
    place_group,
    relocate,
)
from moorage_server.planning.drain.remove_nodes import RemovedNodes
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.topology.levels import levels_of_labels
from moorage_server.preemption.running_gangs import declared_gang
from moorage_server.scheduler.demand import Demand, Gang
from moorage_server.scheduler.demand_gangs import read_demand_gangs
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state.records import GangOutcome


def gang_blockers(gangs: Sequence[Group], removed: RemovedNodes, context: Context) -> Iterator[Blocker]:
    """A blocker for each replacement that Reserve would refuse even with room, as its gang is short or unreadable."""
    for gang in gangs:
        tree = GangTree(gang, context.state.nodes)
        met = tree.met(tree.counts(tree.pods))
        for pod in (pod for pod in tree.pods if pod.meta.key in removed.origins):
            if short := next((group for group in tree.path[tree.group_of(pod)] if group not in met), None):
                problem = tree.impossible.get(short, f"{short.name} has too few members that are placed or moving")
                origin = removed.origins[pod.meta.key].pod
                yield Blocker(BlockerCode.GANG, origin, gang.pod_group, f"its replacement would wait: {problem}")


def move_pods(
    removed: RemovedNodes, all_gangs: Sequence[Group], context: Context, *, exhaustive: bool, hints: Mapping[str, str]
) -> Relocation:
    """Like `relocate`, for replacement pods that may be members of `all_gangs`.

    A leader whose followers do not exist yet needs room for them too, so the result may have other pods as well.
    """
    as_groups = (
        gang
        for gang in all_gangs
        if any(each.topology for each in gang.walk())
        or any(pod.meta.key not in removed.origins for pod in gang.all_pods)
    )
    gangs = sorted(map(_needing_all, as_groups), key=lambda gang: -len(gang.all_pods))
    if not gangs:
        return relocate(removed.pods, context, exhaustive=exhaustive, hints=hints)
    members = {pod.meta.key for gang in gangs for pod in gang.all_pods}
    others = [pod for pod in removed.pods if pod.meta.key not in members]
    with context.state.fork() as fork:
        greedy = Relocation()
        for part in (
            *(place_group(gang, context) for gang in gangs),
            relocate(others, context, exhaustive=False, hints=hints),
        ):
            greedy.placed += part.placed
            greedy.refused += part.refused
        if not greedy.refused:
            fork.keep()
            return greedy
    if _some_part_is_blocked(gangs, others, context, exhaustive=exhaustive):
        return replace(greedy, verdict=Verdict.BLOCKED)
    if not exhaustive or len(removed.pods) > MAX_PODS_SEARCHED:
        return replace(greedy, verdict=Verdict.UNDECIDED)
    together = place_group(
        Group("the moving pods", others, gangs, sum(each.min_pods for each in gangs) + len(others), len(gangs)), context
    )
    return replace(greedy, verdict=together.verdict) if together.refused else together


def _some_part_is_blocked(gangs: Sequence[Group], others: Sequence[Pod], context: Context, *, exhaustive: bool) -> bool:
    """Whether it is proven that one gang cannot fit even by itself, or that the pods cannot even without any level."""
    for gang in gangs:
        # Affinity or spread may be satisfied only by another moving pod.
        if (len(gangs) == 1 and not others) or not any(map(depends_on_order, gang.all_pods)):
            with context.state.fork():
                if place_group(gang, context).verdict is Verdict.BLOCKED:
                    return True
    with context.state.fork():
        pods = [*others, *(pod for gang in gangs for pod in gang.all_pods)]
        return relocate(pods, context, exhaustive=exhaustive).verdict is Verdict.BLOCKED


def gangs_of_replacements(removed: RemovedNodes, context: Context) -> Iterator[Group]:
    """The gangs as Reserve would read them. One that a request declared is known only while its pods have holds."""
    by_reservation, others = defaultdict[str, list[Pod]](list), []
    for pod in removed.pods:
        hold = removed.origins[pod.meta.key].hold
        if hold is not None and (outcome := declared_gang(hold, context.state)) and outcome.topology_key:
            by_reservation[hold.reservation].append(pod)
        else:
            others.append(pod)
    yield from read_demand_gangs(Demand(others), context).roots
    for reservation_id, pods in by_reservation.items():
        reservation = context.state.holds.reservations[reservation_id]
        for gang in read_demand_gangs(Demand(pods, gang=Gang()), context).roots:
            _restore_level(gang, reservation.gangs[0], context)
            counted = {key for group in gang.walk() for key in group.placed}
            staying = (hold for hold in context.state.holds.of_reservation(reservation) if not hold.displaced)
            gang.placed |= {hold.pod.meta.key: hold.node for hold in staying if hold.pod.meta.key not in counted}
            yield gang


def _restore_level(gang: Group, outcome: GangOutcome, context: Context) -> None:
    """Give the gang the required level that its request asked for."""
    labels = tuple(label for label, _ in outcome.domains_used)
    labels = labels if outcome.topology_key in labels else (outcome.topology_key,)
    # The last label may be only a preferred one, which nodes need not have.
    optional = "" if labels[-1] == outcome.topology_key else labels[-1]
    gang.topology = levels_of_labels(context.state, labels, optional)
    gang.required = gang.topology[labels.index(outcome.topology_key)]


def _needing_all(group: Group) -> Group:
    """The group with minimums that need every one of its pending pods, and no more."""
    subgroups = [each for each in map(_needing_all, group.subgroups) if each.min_pods]
    moving = replace(group, subgroups=subgroups)
    moving.min_pods, moving.min_subgroups = moving.already_counted + len(moving.all_pods), len(subgroups)
    moving.impossible_because = ""
    return moving
