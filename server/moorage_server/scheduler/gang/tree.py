"""The rules that a gang's tree of groups sets: which nodes each group may use, when it is met, and what is better.

A group is met if it has its minimum of pods and of subgroups. A domain is a part of the topology, such as one rack, and
a row is a node's index in the NumPy arrays. Nothing here asks whether a pod fits a node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable


@dataclass(frozen=True, slots=True, order=True)
class Cost:
    """How good a placement is. Lower is better, and an earlier field counts before a later one."""

    left_out: int
    """The pods that get no place."""
    domains: tuple[int, ...] = ()
    """The domains used, for each of `GangTree.aims`."""


class GangTree:
    def __init__(self, root: Group, nodes: NodeTable) -> None:
        self.root, self.groups = root, list(root.walk())
        self.pods, self._nodes = root.all_pods, nodes
        self.path: dict[Group, tuple[Group, ...]] = {root: (root,)}
        """The groups from the root down to each group."""
        for group in self.groups:
            self.path.update({subgroup: (*self.path[group], subgroup) for subgroup in group.subgroups})
        self._group_of = {pod.meta.key: group for group in self.groups for pod in group.pods}
        self.size = self.totals({group: len(group.pods) for group in self.groups})
        """How many pods of each group need a place. This and the other counts include the subgroups."""
        self.already_counted = self.totals({group: len(group.placed) + group.succeeded for group in self.groups})
        self.needed: dict[Group, int] = {}
        """At least how many more pods each group needs to be met."""
        for group in reversed(self.groups):
            cheapest = sorted(self.needed[subgroup] for subgroup in group.subgroups)[: group.min_subgroups]
            self.needed[group] = max(group.min_pods - self.already_counted[group], sum(cheapest))
        asking = [group for group in self.groups if group.required or group.preferred]
        self.outermost = [
            group for group in asking if not any(each.required or each.preferred for each in self.path[group][:-1])
        ]
        """The groups that ask for a level, and are not within another that does."""
        self.preferring = [group for group in asking if group.preferred and group not in self.outermost]
        """The groups within those that have a preferred level."""
        self.aims = self._aims()
        """What a placement should keep low, most important first. Each is a sum of groups' domains at some level."""
        self.placed_rows: dict[Group, list[int]] = {group: [] for group in self.groups}
        """The nodes of each group's members that are held or bound."""
        self.domain: dict[Group, str] = {group: group.domain for group in asking if group.domain is not None}
        """The domain of its required level that a group must use, if that is settled."""
        self.impossible = {group: group.impossible_because for group in self.groups if group.impossible_because}
        """Why a group cannot be met, wherever its pods go."""
        self._read_placed_members(nodes)
        self._masks: dict[Group | None, Mask] = {None: nodes.alive}

    def _aims(self) -> list[list[tuple[Group, Level]]]:
        """Widest level first. At each, an inner group's preference counts before the domains of the group around it."""
        aims: dict[tuple[int, bool], list[tuple[Group, Level]]] = {}
        for group in (*self.outermost, *self.preferring):
            is_outermost = group not in self.preferring
            for depth, level in enumerate(group.topology):
                if is_outermost or level is group.preferred:
                    aims.setdefault((depth, is_outermost), []).append((group, level))
        return [aims[key] for key in sorted(aims)]

    def with_preferred_as_required(self) -> GangTree:
        """The same tree, except that the preferred level of each inner group is required."""

        def copy(group: Group) -> Group:
            strict = replace(group, subgroups=[copy(subgroup) for subgroup in group.subgroups])
            if group in self.preferring:
                levels = (level for level in reversed(group.topology) if level in (group.required, group.preferred))
                strict.required, strict.preferred = group.required if group.domain else next(levels), None
            return strict

        return GangTree(copy(self.root), self._nodes)

    def _read_placed_members(self, nodes: NodeTable) -> None:
        """The nodes need no conflict keys, since whoever built a level has read the labels that it comes from."""
        placed = {pod: (group, name) for group in self.groups for pod, name in group.placed.items()}
        for pod, (own_group, name) in sorted(placed.items()):
            if (node := nodes.find(name)) is None:
                continue
            for group in self.path[own_group]:
                self.placed_rows[group].append(node.row)
                if (level := group.required) is None:
                    continue
                number = level.ids.item(node.row)
                if not number:
                    problem = f"has member {pod} on {name}, which lacks label {level.name}"
                elif (settled := self.domain.setdefault(group, level.domains[number])) != level.domains[number]:
                    problem = f"is in {level.name}={settled}, but member {pod} is on {name}, in {level.domains[number]}"
                else:
                    continue
                # A group that is split already gets no more pods, but does not hold up the rest of the gang.
                if self.size[group] or group is self.root:
                    self.impossible.setdefault(group, f"{group.name} {problem}")

    def group_of(self, pod: Pod) -> Group:
        """The innermost group that a pod is in."""
        return self._group_of[pod.meta.key]

    def members(self, group: Group) -> int:
        """How many members a group has, whether or not they need a place."""
        return self.already_counted[group] + self.size[group]

    def counts(self, pods: Iterable[Pod]) -> Counter[Group]:
        """How many of these pods each group has as its own."""
        return Counter(map(self.group_of, pods))

    def totals(self, own: Mapping[Group, int]) -> dict[Group, int]:
        """Adds to each group's own number those of all the groups within it."""
        totals: dict[Group, int] = {}
        for group in reversed(self.groups):
            totals[group] = own.get(group, 0) + sum(totals[subgroup] for subgroup in group.subgroups)
        return totals

    def met(self, own: Mapping[Group, int]) -> dict[Group, int]:
        """The groups that are met if each gets so many pods of its own, with how many they keep in all.

        The pods of a subgroup that is not met are not kept.
        """
        kept: dict[Group, int] = {}
        for group in reversed(self.groups):
            below = [kept[subgroup] for subgroup in group.subgroups if subgroup in kept]
            count = own.get(group, 0) + sum(below)
            enough = count + self.already_counted[group] >= group.min_pods and len(below) >= group.min_subgroups
            if enough and group not in self.impossible:
                kept[group] = count
        return kept

    def allows(self, pods: Sequence[Pod]) -> bool:
        """Whether placing exactly these pods meets the gang, and every group that gets one."""
        return self.met(self.counts(pods)).get(self.root) == len(pods)

    def mask(self, group: Group) -> Mask:
        """The nodes that the group and those around it leave to its pods. The caller must not change it."""
        if group not in self._masks:
            parent = self.path[group][-2] if group is not self.root else None
            mask = self.mask(parent) if parent else self._masks[None]
            if group.topology and (parent is None or parent.topology != group.topology):
                mask = mask & (group.topology[0].ids != 0)
            if (level := group.required) and (name := self.domain.get(group)) is not None:
                names = level.domains
                mask = mask & (level.ids == names.index(name, 1) if name in names[1:] else np.False_)
            self._masks[group] = mask
        return self._masks[group]

    def levels_around(self, level: Level | None) -> set[Level | None]:
        """The required levels, and None, that any pods keep to if they are in one domain of this level."""
        required = {group.required for group in self.groups}
        return {None, *(each for each in required if level and each and lies_within(level, each))}

    def rows_by_group(self, places: Iterable[tuple[Pod, int]]) -> dict[Group, list[int]]:
        """The nodes of each group's members, if these pods join those that are placed already."""
        rows = {group: placed.copy() for group, placed in self.placed_rows.items()}
        for pod, row in places:
            for group in self.path[self.group_of(pod)]:
                rows[group].append(row)
        return rows

    def cost(self, places: Sequence[tuple[Pod, int]]) -> Cost:
        """The cost of putting these pods on these rows."""
        rows = self.rows_by_group(places)
        domains = (sum(len(domain_ids(level, rows[group])) for group, level in aim) for aim in self.aims)
        return Cost(len(self.pods) - len(places), tuple(domains))


def domain_ids(level: Level, rows: Sequence[int]) -> set[int]:
    """The numbers of the domains that these rows are in."""
    return set(level.ids.take(rows).tolist()) - {0} if rows else set()


def domain_counts(levels: Sequence[Level], rows: Sequence[int]) -> tuple[int, ...]:
    return tuple(len(domain_ids(level, rows)) for level in levels)


def lies_within(narrow: Level, wide: Level) -> bool:
    """Whether the nodes of each domain of one level are all in the same domain of another."""
    around = np.zeros(len(narrow.domains), wide.ids.dtype)
    around[narrow.ids] = wide.ids
    return bool(((around[narrow.ids] == wide.ids) | (narrow.ids == 0)).all())


def has_shared_domains(level: Level) -> bool:
    """Whether some domain has several nodes, unlike those of kubernetes.io/hostname."""
    return len(level.domains) <= int(np.count_nonzero(level.ids))
