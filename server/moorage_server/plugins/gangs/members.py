"""The members of a gang, and how a reader makes groups of them. A pod is held while Reserve keeps room for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.topology import GroupLevels
from moorage_server.state.records import Hold, Phase

H = TypeVar("H", bound=Hashable)

NO_LEVELS = GroupLevels()


class Member(NamedTuple):
    """A pod that needs a place, or that counts toward its gang's size already."""

    pod: Pod
    node: str = ""
    """Where it is held or bound, or where it ran."""
    succeeded: bool = False
    rank: int | None = None

    @property
    def is_pending(self) -> bool:
        return not self.node and not self.succeeded


def counted_member(record: Pod | Hold | None) -> Member | None:
    """The member that a record stands for. A failed or terminating pod is none, nor is a hold that no longer fits."""
    if isinstance(record, Hold):
        counts = record.phase is not Phase.BOUND and not record.displaced and not record.pod.meta.deleting
        return Member(record.pod, record.node) if counts else None
    if record is None or record.meta.deleting or record.phase == "Failed":
        return None
    return Member(record, record.node, record.finished) if record.node or record.finished else None


def split(members: Iterable[Member], key: Callable[[Pod], H]) -> dict[H, list[Member]]:
    parts: dict[H, list[Member]] = defaultdict(list)
    for member in members:
        parts[key(member.pod)].append(member)
    return dict(parts)


def group_of_pods(
    name: str,
    members: Sequence[Member],
    min_pods: int | None = None,
    levels: GroupLevels = NO_LEVELS,
) -> Group:
    """A group without subgroups. Unless `min_pods` is given, it needs all its members."""
    ranks = {member.pod.meta.key: member.rank for member in members if member.rank is not None}
    group = Group(
        name,
        [member.pod for member in members if member.is_pending],
        min_pods=len(members) if min_pods is None else min_pods,
        placed={member.pod.meta.key: member.node for member in members if member.node and not member.succeeded},
        succeeded=sum(member.succeeded for member in members),
        ranked=bool(ranks),
        ranks=ranks,
    )
    return with_levels(group, levels)


def group_of_groups(
    name: str,
    subgroups: list[Group],
    min_pods: int = 0,
    levels: GroupLevels = NO_LEVELS,
    *,
    min_subgroups: int | None = None,
    ranked: bool = False,
) -> Group:
    """A group without pods of its own. Unless `min_subgroups` is given, it needs all its subgroups."""
    needed = len(subgroups) if min_subgroups is None else min_subgroups
    return with_levels(Group(name, subgroups=subgroups, min_pods=min_pods, min_subgroups=needed, ranked=ranked), levels)


def with_levels(group: Group, levels: GroupLevels) -> Group:
    group.topology, group.required, group.preferred = levels.topology, levels.required, levels.preferred
    return group


def note_shortages(group: Group) -> int:
    """Set `impossible_because` wherever there are too few members or subgroups. Returns the most pods it can get."""
    placeable = len(group.pods) + sum(map(note_shortages, group.subgroups))
    failing = [each for each in group.subgroups if each.impossible_because]
    counted, usable = group.already_counted, len(group.subgroups) - len(failing)
    if not group.impossible_because and (counted + placeable < group.min_pods or usable < group.min_subgroups):
        if counted + len(group.all_pods) < group.min_pods:
            group.impossible_because = _too_few_members(group, len(group.all_pods))
        elif failing:
            group.impossible_because = failing[0].impossible_because
        else:
            problem = f"it needs {group.min_subgroups}, and has {usable}"
            group.impossible_because = f"{group.name} has too few subgroups: {problem}"
    return 0 if group.impossible_because else placeable


def _too_few_members(group: Group, pending: int) -> str:
    succeeded = sum(each.succeeded for each in group.walk())
    counts = {"pending": pending, "bound or reserved": group.already_counted - succeeded, "succeeded": succeeded}
    found = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    return f"{group.name} has too few members: it needs {group.min_pods}, and has {found or 'none'}"
