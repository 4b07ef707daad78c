"""The gangs that bound and held pods belong to, and what is lost when some of their members are evicted.

A group is a gang or a part of one (see `Group`). It is lost if evictions take it below its minimum, since its other
pods then do no work. A group whose disruption mode is "all" is a unit: evicting one of its pods evicts them all.
Preempt and Drain both use this. A pod is held while Reserve keeps room for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import GangId
from moorage_server.plugins.gangs.markings.registry import gang_ids, is_marked
from moorage_server.plugins.gangs.reading import gang_of_placed
from moorage_server.scheduler.demand_gangs import restricts_placement
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo
from moorage_server.state.records import GangOutcome, Hold


class BrokenGang(NamedTuple):
    """A gang, or a part of one, that a plan takes below its minimum or evicts as a unit."""

    name: str
    pod_group: str
    members: int
    """How many of its pods were bound or held before."""
    evicted: int


@dataclass(slots=True, eq=False)
class RunningGroup:
    """A group as it was before any eviction."""

    group: Group
    parent: RunningGroup | None
    members: list[PodInfo] = field(default_factory=list)
    """Its bound and held pods, with those of its subgroups."""
    spare_pods: int = 0
    """How many pods it has beyond its minimum. Negative if it has too few."""
    spare_subgroups: int = 0
    unit: RunningGroup | None = None
    """The outermost group, this one or one above it, whose pods are evicted together."""

    @property
    def is_met(self) -> bool:
        return self.spare_pods >= 0 and self.spare_subgroups >= 0

    @property
    def root(self) -> RunningGroup:
        return self if self.parent is None else self.parent.root

    @property
    def name(self) -> str:
        """For a person. Many gangs have a "slice 0", so a part that no object declares is named with its gang."""
        stands_alone = self.parent is None or self.group.pod_group
        return self.group.name if stands_alone else f"{self.group.name} in {self.root.group.name}"

    def upwards(self) -> Iterator[RunningGroup]:
        """This group, and then each one above it."""
        group: RunningGroup | None = self
        while group is not None:
            yield group
            group = group.parent

    @property
    def priority(self) -> int | None:
        """The priority that stands for its pods'. As in Kubernetes, the outermost group that has one decides."""
        inherited = self.parent.priority if self.parent else None
        return self.group.priority if inherited is None else inherited

    @property
    def preemptible(self) -> bool:
        return all(each.group.preemptible for each in self.upwards())


class RunningGangs:
    """The gangs of some pods as they were at construction, whatever is evicted from the state later."""

    def __init__(self, pods: Iterable[PodInfo], context: Context) -> None:
        self._state = context.state
        self._groups: dict[tuple[str, str], RunningGroup] = {}
        self._terminating: dict[tuple[str, str], int | None] = {}
        self.add(pods, context)

    def add(self, pods: Iterable[PodInfo], context: Context, *, whole: bool = False) -> None:
        """Read the gangs of more pods. With `whole`, each of them that has a minimum is a unit."""
        # Reading a gang goes through all its members, so it is done once for all the pods with the same markings.
        marked: dict[tuple[GangId, ...], Group | None] = {}
        for pod_info in pods:
            pod, meta, gang = pod_info.pod, pod_info.pod.meta, None
            if (meta.key, meta.uid) in self._groups:
                continue
            if is_marked(pod):
                if (ids := tuple(gang_ids(pod))) not in marked:
                    marked[ids] = gang_of_placed(pod, context)
                gang = marked[ids]
            if (gang := gang or _gang_of_request(pod_info, context.state)) is None:
                continue
            if meta.deleting:
                self._terminating[meta.key, meta.uid] = gang.priority
            elif any(meta.key in group.placed for group in gang.walk()):
                gang.disrupted_together |= whole and restricts_placement(gang)
                self._add(gang, None)

    def __bool__(self) -> bool:
        return bool(self._groups or self._terminating)

    def group_of(self, pod_info: PodInfo) -> RunningGroup | None:
        """The innermost group of a member. A terminating pod is no member, since it has stopped working already."""
        return self._groups.get((pod_info.pod.meta.key, pod_info.pod.meta.uid))

    def priority_of(self, pod_info: PodInfo) -> int | None:
        """The priority of the pod's gang, if that has one."""
        group, meta = self.group_of(pod_info), pod_info.pod.meta
        return group.priority if group else self._terminating.get((meta.key, meta.uid))

    def has_units(self) -> bool:
        return any(group.unit for group in self._groups.values())

    def evicted_with(self, pods: Iterable[PodInfo]) -> list[PodInfo]:
        """The other pods of these pods' units."""
        given = {(each.pod.meta.key, each.pod.meta.uid): each for each in pods}
        units = dict.fromkeys(group.unit for group in map(self.group_of, given.values()) if group)
        members = (member for unit in units if unit for member in unit.members)
        return [each for each in members if (each.pod.meta.key, each.pod.meta.uid) not in given]

    def broken_by(self, evicted: Iterable[PodInfo]) -> list[BrokenGang]:
        """What these evictions break, sorted by name."""
        pods = list(evicted)
        groups = list(filter(None, map(self.group_of, pods + self.evicted_with(pods))))
        counts = Counter(above for group in groups for above in group.upwards())
        return sorted(
            BrokenGang(lost.name, lost.group.pod_group, len(lost.members), counts[lost]) for lost in lost_groups(groups)
        )

    def _add(self, group: Group, parent: RunningGroup | None) -> RunningGroup:
        running = RunningGroup(group, parent, spare_pods=group.already_counted - group.min_pods)
        running.unit = (parent and parent.unit) or (running if group.disrupted_together else None)
        for key, name in sorted(group.placed.items()):
            for pod_info in self._pods_named(key, name):
                self._groups[key, pod_info.pod.meta.uid] = running
                running.members.append(pod_info)
        subgroups = [self._add(subgroup, running) for subgroup in group.subgroups]
        running.members += [member for subgroup in subgroups for member in subgroup.members]
        running.spare_subgroups = sum(subgroup.is_met for subgroup in subgroups) - group.min_subgroups
        return running

    def _pods_named(self, key: str, node_name: str) -> list[PodInfo]:
        node = self._state.nodes.by_name.get(node_name)
        pods = node.pods.values() if node else ()
        return [each for each in pods if each.pod.meta.key == key and not each.pod.meta.deleting]


def declared_gang(hold: Hold, state: ClusterState) -> GangOutcome | None:
    """The outcome of the gang that the hold's request declared, if it declared one."""
    reservation = state.holds.reservations.get(hold.reservation)
    first = reservation.gangs[0] if reservation and reservation.gangs else None
    return first if first and first.placed and not first.pod_group else None


def _gang_of_request(pod_info: PodInfo, state: ClusterState) -> Group | None:
    """A gang that a request declared leaves no mark on its pods, so it is known only while they have holds."""
    if pod_info.hold and (outcome := declared_gang(pod_info.hold, state)):
        members = state.holds.of_reservation(state.holds.reservations[pod_info.hold.reservation])
        placed = {hold.pod.meta.key: hold.node for hold in members if not hold.displaced}
        return Group(f"the gang of reservation {pod_info.hold.reservation}", min_pods=outcome.needed, placed=placed)
    return None


def lost_groups(groups_of_victims: Iterable[RunningGroup]) -> list[RunningGroup]:
    """The outermost groups that are lost. The argument has the innermost group of each evicted member.

    A group that is below its minimum already cannot be taken below it, so only its evicted pods are lost.
    """
    evicted, units = Counter[RunningGroup](), set[RunningGroup]()
    for group in groups_of_victims:
        if group.unit is None:
            evicted.update(group.upwards())
        elif group.unit not in units:
            units.add(group.unit)
            evicted.update(dict.fromkeys(group.unit.upwards(), len(group.unit.members)))
    lost, lost_subgroups = [], Counter[RunningGroup | None]()
    for group in sorted(evicted, key=lambda each: len(list(each.upwards())), reverse=True):
        falls_short = evicted[group] > group.spare_pods or lost_subgroups[group] > group.spare_subgroups
        if group in units or (group.is_met and falls_short):
            lost.append(group)
            lost_subgroups[group.parent] += group.is_met
    all_lost = set(lost)
    return [group for group in lost if group.parent is None or all_lost.isdisjoint(group.parent.upwards())]
