"""Makes one tree of gangs that have pods in common, so that a placement meets them all.

A pod may be in several gangs at once: Kueue's and Volcano's, say, or a PodGroup and the gang that its request declares.
Only the pods that need a place decide which gang goes within which.

A gang and each of its parts is a Group, with a minimum of pods and of subgroups. Its `pods` need a place, and its
`placed` members have a node already. It may have to stay within one domain, such as a rack, of a `required` level of
the topology. If it is `ranked`, its pods are in the order of their indexes in the job.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.members import note_shortages
from moorage_server.state.node_table import NodeTable


def overlapping(gangs: Sequence[Group]) -> list[list[Group]]:
    """Sorts the gangs into sets that are connected by common pods. Their order is kept."""
    roots = list(range(len(gangs)))

    def root_of(number: int) -> int:
        """The gang that stands for this one's set, as in a union-find structure."""
        while roots[number] != number:
            roots[number] = roots[roots[number]]
            number = roots[number]
        return number

    first_gang: dict[str, int] = {}
    for number, gang in enumerate(gangs):
        for other in {first_gang.setdefault(pod.meta.key, number) for pod in gang.all_pods}:
            roots[root_of(other)] = root_of(number)
    connected: dict[int, list[Group]] = {}
    for number, gang in enumerate(gangs):
        connected.setdefault(root_of(number), []).append(gang)
    return list(connected.values())


def nest(gangs: Sequence[Group], nodes: NodeTable, outermost: Group | None = None) -> Group:
    """One tree for connected gangs, which are left unchanged. Raises CannotEvaluate if two partly overlap."""
    # Of two gangs with the same pods, one without subgroups can hold the other.
    root, *others = sorted(gangs, key=lambda gang: (gang is not outermost, -len(gang.all_pods), bool(gang.subgroups)))
    tree = _Tree(_copy(root), nodes)
    crossing = next((gang for gang in others if not tree.insert(_copy(gang))), None)
    if crossing is None:
        return tree.root
    size = len(root.all_pods)
    if any(len(gang.all_pods) == size == _needed(gang) for gang in gangs):
        # If every pod is needed, the minimums of the parts do not matter, and only their levels must be kept.
        tree = _Tree(_undivided(root), nodes)
        checked = list(map(_copy, gangs))
        for gang in checked:
            note_shortages(gang)
        unmet = (each for gang in checked for each in gang.walk() if each is gang or each.all_pods)
        tree.root.impossible_because = next((each.impossible_because for each in unmet if each.impossible_because), "")
        parts = (each for gang in (root, *others) for each in gang.walk() if each.topology or each.pod_group)
        undivided = [_undivided(each) for each in parts if each is not root and each.all_pods]
        undivided.sort(key=lambda each: -len(each.pods))
        if (crossing := next((each for each in undivided if not tree.insert(each)), None)) is None:
            return tree.root
    raise CannotEvaluate(
        f"{crossing.name} partly overlaps another group of {root.name}, but one must contain the other; "
        "remove one of the markings, or set ignore_gang_markings"
    )


class _Tree:
    def __init__(self, root: Group, nodes: NodeTable) -> None:
        self.root, self._nodes = root, nodes
        self._paths: dict[str, tuple[Group, ...]] = {}
        """By pod key, the groups from the root down to the pod's own."""
        self._note_paths(root, ())

    def insert(self, gang: Group) -> bool:
        """Put the gang within the one group that has all its pods as its own. False if there is none."""
        keys = {pod.meta.key for pod in gang.all_pods}
        path, *others = {self._paths.get(key, ()) for key in keys}
        if others or not path:
            return False
        parent = path[-1]
        if parent.ranked and not gang.ranked and not gang.subgroups:
            gang.pods, gang.ranked = [pod for pod in parent.pods if pod.meta.key in keys], True
            gang.ranks = parent.ranks
        parent.pods = [pod for pod in parent.pods if pod.meta.key not in keys]
        parent.subgroups.append(gang)
        self._share_members(path, gang)
        if not parent.pods and len(parent.subgroups) == 1 and parent.min_pods > parent.already_counted:
            parent.min_subgroups = 1
        self._note_paths(gang, path)
        return True

    def _share_members(self, path: tuple[Group, ...], gang: Group) -> None:
        """Make the new gang's placed members count once in the groups above it, and only if they are members there."""
        parent, added = path[-1], gang.already_counted
        outsiders = set()
        for key in [key for group in gang.walk() for key in group.placed]:
            if parent.placed.pop(key, None) is None:
                outsiders.add(key)
            else:
                added -= 1
        in_common = min(parent.succeeded, sum(group.succeeded for group in gang.walk()))
        parent.succeeded -= in_common
        for group in path:
            group.min_pods += added - in_common if group.min_pods else 0
        if outsiders and any(group.required for group in path):
            self._count_without_nodes(gang, outsiders)

    def _count_without_nodes(self, gang: Group, keys: set[str]) -> None:
        """Make these members fix the domains of their own gang only, and not those of the groups above it."""
        for group in gang.walk():
            nodes = (self._nodes.find(node) for each in group.walk() for node in each.placed.values())
            if level := group.required:
                domains = {level.domains[level.ids[node.row]] for node in nodes if node}
                if len(domains) > 1:
                    group.impossible_because = f"{group.name} has members in more than one {level.name}"
                group.domain = min(domains, default=group.domain)
        for group in gang.walk():
            group.succeeded += len(keys & group.placed.keys())
            group.placed = {key: node for key, node in group.placed.items() if key not in keys}

    def _note_paths(self, group: Group, above: tuple[Group, ...]) -> None:
        path = (*above, group)
        self._paths.update({pod.meta.key: path for pod in group.pods})
        for subgroup in group.subgroups:
            self._note_paths(subgroup, path)


def _needed(group: Group) -> int:
    """At least how many more pods the group needs."""
    cheapest = sorted(map(_needed, group.subgroups))[: group.min_subgroups]
    return min(max(group.min_pods - group.already_counted, sum(cheapest)), len(group.all_pods))


def _copy(group: Group) -> Group:
    return replace(group, placed=dict(group.placed), subgroups=list(map(_copy, group.subgroups)))


def _undivided(group: Group) -> Group:
    """The group without subgroups, and needing all its pods."""
    pods, placed = group.all_pods, {key: node for each in group.walk() for key, node in each.placed.items()}
    succeeded = group.already_counted - len(placed)
    whole = replace(group, pods=pods, placed=placed, succeeded=succeeded, subgroups=[], min_subgroups=0)
    whole.ranks = {key: rank for each in group.walk() for key, rank in each.ranks.items()} if group.ranked else {}
    whole.min_pods = whole.already_counted + len(pods)
    return whole
