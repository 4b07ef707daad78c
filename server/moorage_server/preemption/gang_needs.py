"""What a pending gang needs, read from its tree of groups: how many pods, in which domains, and at which priority."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import restricts_placement
from moorage_server.scheduler.placeholders import placeholders_for, take_over
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable


def fewest_new_pods(group: Group) -> int:
    """The group cannot be met with fewer new pods than this."""
    for_subgroups = sum(sorted(map(fewest_new_pods, group.subgroups))[: group.min_subgroups])
    return max(group.min_pods - group.already_counted, for_subgroups)


def ties_pods_together(gang: Group) -> bool:
    """False if each pending pod may go wherever it fits. Volcano and KAI, for example, give every pod a gang."""
    if any(group.topology or group.impossible_because for group in gang.walk()):
        return True
    if len(gang.all_pods) <= 1 or not restricts_placement(gang):
        return False
    return bool(gang.subgroups) or fewest_new_pods(gang) > 1


def take_held_places(demand: Demand, context: Context) -> dict[str, Decision]:
    """Place the pods for which room was held before they existed, as Reserve does first. Gives their decisions."""
    considered = demand.considered(context.state.nodes)
    pairs = placeholders_for(demand.pods, context.state, considered)
    return take_over(pairs, context, considered, candidates=0, only_remove=demand.gang is not None)


def with_followers(pods: Sequence[Pod], gangs: Iterable[Group]) -> list[Pod]:
    """These pods, and the members of their gangs that do not exist yet but need room too."""
    given = {pod.meta.key for pod in pods}
    return [*pods, *(pod for gang in gangs for pod in gang.all_pods if pod.meta.key not in given)]


def group_with_level(gang: Group) -> Group:
    """The outermost group that has a required level and all the gang's pending pods. Else the gang itself."""
    size = len(gang.all_pods)
    return next((group for group in gang.walk() if group.required and len(group.all_pods) == size), gang)


def domain_masks(group: Group, within: Mask, node_table: NodeTable) -> list[Mask]:
    """The nodes of each domain that the group may use, in order of the domain's name."""
    if (level := group.required) is None:
        return [within]
    numbers = set(np.unique(level.ids[within]).tolist()) - {0}
    for name in {name for each in group.walk() for name in each.placed.values()}:
        if (node := node_table.find(name)) is not None:
            numbers &= {level.ids.item(node.row)}
    allowed = (number for number in numbers if group.domain in (None, level.domains[number]))
    return [within & (level.ids == number) for number in sorted(allowed, key=level.domains.__getitem__)]


def group_priorities(groups: Iterable[Group]) -> dict[str, int]:
    """The priority of each pending pod, by key, for which a group's stands. The outermost such group decides."""
    priorities: dict[str, int] = {}
    for group in groups:
        if group.priority is None:
            priorities |= group_priorities(group.subgroups)
        else:
            priorities |= {pod.meta.key: group.priority for pod in group.all_pods}
    return priorities
