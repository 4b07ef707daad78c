"""Turns the gang that a request declares (`demand.gang`) into a tree of groups.

A reservation is the holds (reserved places) that one Reserve call made. A domain is a part of the topology, such as one
rack. `context.reads` collects conflict keys, which name what a placement relied on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.members import NO_LEVELS, Member, group_of_groups, group_of_pods, with_levels
from moorage_server.plugins.gangs.reading import Gangs
from moorage_server.plugins.gangs.topology import GroupLevels, find_levels, label_levels
from moorage_server.scheduler.demand import Gang, Subgroup, TopologyRequest
from moorage_server.scheduler.eviction import placed_on
from moorage_server.state import keys
from moorage_server.state.conflict_keys import pod_key
from moorage_server.state.records import GangOutcome

_NAME = "the gang"
_NO_WISH = TopologyRequest()
_JOIN_FIELD = "demand.gang.join_reservation_id"


def requested_gang(gang: Gang, pods: Sequence[Pod], context: Context, found: Gangs) -> Group:
    """Raises InvalidInput and PreconditionFailed. A level that cannot be resolved is noted in `found`."""
    listed = list(_keys_in(gang.subgroups)) or [pod.meta.key for pod in pods]
    ranks = {key: rank for rank, key in enumerate(listed)} if gang.subgroups or gang.topology != _NO_WISH else {}
    members = {pod.meta.key: member for pod in pods if (member := _member(pod, ranks.get(pod.meta.key), context))}
    # A whole Subgroup stands for the root, so that one function builds every group.
    own = () if gang.subgroups else tuple(listed)
    request = Subgroup(_NAME, own, gang.min_count, gang.topology, gang.subgroups, gang.min_subgroups)
    try:
        root = _group(request, members, context, NO_LEVELS)
        if gang.topology_key:
            with_levels(root, label_levels(context, gang.topology_key))
        if gang.join:
            _join(root, gang, context)
    except (CannotEvaluate, Unschedulable) as error:
        pending = [member.pod for member in members.values() if member.is_pending]
        return found.refuse(_NAME, "", [*pending, *found.placeholders.values()], error)
    _add_placeholders(root, list(found.placeholders.values()))
    return root


def _member(pod: Pod, rank: int | None, context: Context) -> Member | None:
    """None for a pod whose hold is displaced: it has stopped fitting its node, so it does not count as placed."""
    key, uid = pod.meta.key, pod.meta.uid
    if node := placed_on(context.state, key, uid):
        context.reads.add(pod_key(key))
        if (hold := context.state.holds.of_pod(key, uid)) and hold.displaced:
            return None
    return Member(pod, node, rank=rank)


def _group(request: Subgroup, members: dict[str, Member], context: Context, above: GroupLevels) -> Group:
    levels = _levels(request.topology, next((member.pod for member in members.values()), None), context, above)
    name, minimum = request.name, request.min_count or sum(1 for _ in _keys_in([request]))
    if not request.subgroups:
        return group_of_pods(name, [members[key] for key in request.pods if key in members], minimum, levels)
    subgroups = [_group(each, members, context, levels if levels.topology else above) for each in request.subgroups]
    return group_of_groups(name, subgroups, minimum, levels, min_subgroups=request.min_subgroups, ranked=True)


def _keys_in(subgroups: Sequence[Subgroup]) -> Iterator[str]:
    for subgroup in subgroups:
        yield from subgroup.pods
        yield from _keys_in(subgroup.subgroups)


def _levels(request: TopologyRequest, pod: Pod | None, context: Context, above: GroupLevels) -> GroupLevels:
    required, preferred = request.required_level, request.preferred_level
    return find_levels(context, required, preferred, name=request.topology, pod=pod, parent=above)


def _add_placeholders(root: Group, placeholders: list[Pod]) -> None:
    """They must fit as well, and keep to the gang's level."""
    if not placeholders:
        return
    root.min_pods += len(placeholders)
    if root.subgroups:
        root.subgroups.append(Group("the members that do not exist yet", placeholders, min_pods=len(placeholders)))
        root.min_subgroups += 1
    else:
        root.pods += placeholders
        root.ranks = {}


def _join(root: Group, gang: Gang, context: Context) -> None:
    joined = _joined_gang(gang, root.required.name if root.required else "", context)
    if not joined.topology_key:
        return
    if root.required is None:
        # The domain of a Topology's level is a path of label values, and that of a plain label is one value.
        if "/" in joined.domain or root.preferred:
            wish = gang.topology
            levels = find_levels(context, joined.topology_key, wish.preferred_level, name=wish.topology)
        else:
            levels = label_levels(context, joined.topology_key)
        with_levels(root, levels)
    root.domain = joined.domain


def _joined_gang(gang: Gang, level: str, context: Context) -> GangOutcome:
    """The gang, in an earlier reservation, whose domain the request asks to join."""
    reservation = context.state.holds.reservations.get(gang.join)
    if reservation is None:
        raise PreconditionFailed(f"there is no reservation {quote(gang.join)} to join")
    # A request may join the reservation that it replaces, although that one has just ended.
    if reservation.end_cause and reservation.id != context.replaces:
        raise PreconditionFailed(f"reservation {reservation.id} cannot be joined, as it ended: {reservation.end_cause}")
    context.reads.add(keys.reservation_key(reservation.id))
    gangs = [each for each in reservation.gangs if each.placed]
    if not gangs:
        raise InvalidInput(_JOIN_FIELD, f"reservation {reservation.id} holds no gang", "name one that does")
    if level:
        gangs = [each for each in gangs if each.topology_key == level]
    # The gang that the earlier request declared is listed first, and its domain covers its PodGroups.
    elif not gangs[0].pod_group and gangs[0].topology_key:
        gangs = gangs[:1]
    if not gangs:
        problem = f"the gang of reservation {reservation.id} does not keep to {quote(level)}"
        field = "topology_key" if gang.topology_key else "topology.required_level"
        raise InvalidInput(f"demand.gang.{field}", problem, "leave it out, and that gang's key is used")
    gangs = [each for each in gangs if each.topology_key] or gangs
    if len({(each.topology_key, each.domain) for each in gangs}) > 1:
        problem = f"reservation {reservation.id} holds gangs in several domains"
        raise InvalidInput(_JOIN_FIELD, problem, "leave it out: a pod joins the domain of its PodGroup by itself")
    return gangs[0]
