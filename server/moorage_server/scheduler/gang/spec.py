"""Builds a GangSpec: which pods a gang has to place, how many must fit, and in which topology domain.

A gang is a set of pods, its members, that must be placed together. It is declared by the request (`demand.gang`) or by
a PodGroup. Members that are already bound or held (reserved on a node) count toward its minimum and fix its domain,
which is the value of its topology label that all members share.

A reservation is the holds (reserved places) that one Reserve call made. `context.reads` collects conflict keys, which
name what a placement relied on, so that a concurrent change to it fails the commit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from moorage_server.model.base import object_key
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.topology import label_levels
from moorage_server.scheduler.demand import Gang
from moorage_server.scheduler.eviction import placed_on
from moorage_server.state import keys
from moorage_server.state.conflict_keys import pod_group_key, pod_key
from moorage_server.state.records import GangOutcome, Phase

_JOIN_FIELD = "demand.gang.join_reservation_id"


@dataclass(slots=True, eq=False)
class GangSpec:
    """What a placement of one gang must meet."""

    pod_group: str
    """The PodGroup's key. Empty for a gang that the request declares."""
    pods: list[Pod]
    """The members that are to be placed."""
    needed: int
    """The gang's minimum size, like a PodGroup's minCount."""
    already_placed: int
    """How many members are held or bound already. They count toward `needed`."""
    topology_key: str
    domain: str | None = None
    """The value of the topology label, if placed members or a joined reservation have fixed it."""
    impossible_because: str = ""
    """Why no placement can meet the spec. Empty if one may."""
    subgroups: list[GangSpec] = field(default_factory=list)
    """The PodGroups within a gang that the request declares. Their specs must be met too."""

    @property
    def name(self) -> str:
        return f"PodGroup {self.pod_group}" if self.pod_group else "the gang"

    @property
    def still_needed(self) -> int:
        """How many of `pods` must fit."""
        return max(self.needed - self.already_placed, 0, *(subgroup.still_needed for subgroup in self.subgroups))


def as_group(spec: GangSpec, context: Context) -> Group:
    """The same gang as a tree of groups."""
    group = Group(spec.name, min_pods=spec.needed, succeeded=spec.already_placed, pod_group=spec.pod_group)
    group.subgroups = [as_group(subgroup, context) for subgroup in spec.subgroups]
    group.min_subgroups, group.impossible_because = len(group.subgroups), spec.impossible_because
    within = {pod.meta.key for subgroup in spec.subgroups for pod in subgroup.pods}
    group.pods = [pod for pod in spec.pods if pod.meta.key not in within]
    group.min_pods += group.already_counted - spec.already_placed
    if spec.topology_key:
        levels = label_levels(context, spec.topology_key)
        group.topology, group.required, group.domain = levels.topology, levels.required, spec.domain
    return group


def group_of(pod: Pod, context: Context) -> PodGroup | None:
    """The pod's PodGroup, if that has a minCount or a topology key.

    A group that is missing or cannot be evaluated gives None, since each of its pods is then refused individually.
    """
    if not pod.group:
        return None
    try:
        group = context.find(PodGroup, object_key(pod.meta.namespace, pod.group))
    except Unschedulable:
        return None
    return group if not group.unsupported and (group.min_count or group.topology_key) else None


def groups_among(pods: Iterable[Pod], context: Context) -> list[tuple[PodGroup, list[Pod]]]:
    """The PodGroups that make gangs of these pods, each with its pods."""
    found: dict[str, tuple[PodGroup, list[Pod]]] = {}
    for pod in pods:
        if (group := group_of(pod, context)) is not None:
            found.setdefault(group.meta.key, (group, []))[1].append(pod)
    return list(found.values())


def spec_for_group(group: PodGroup, pods: Sequence[Pod], context: Context) -> GangSpec:
    """The spec for placing these pods of a PodGroup."""
    context.reads.add(pod_group_key(group.meta.namespace, group.meta.name))
    nodes = _nodes_of_members(group, context)
    spec = GangSpec(group.meta.key, _unplaced(pods, context), group.min_count or 0, len(nodes), group.topology_key)
    _set_domain(spec, nodes, context)
    _check_member_count(spec)
    return spec


def spec_for_demand(gang: Gang, pods: Sequence[Pod], context: Context) -> GangSpec:
    """The spec for a gang that the request declares. Raises InvalidInput and PreconditionFailed."""
    state, nodes = context.state, {}
    for pod in pods:
        key, uid = pod.meta.key, pod.meta.uid
        if node := placed_on(state, key, uid):
            context.reads.add(pod_key(key))
            # A displaced hold has stopped fitting its node, so it does not count as placed.
            if not ((hold := state.holds.of_pod(key, uid)) and hold.displaced):
                nodes[key] = node
    spec = GangSpec("", _unplaced(pods, context), gang.min_count or len(pods), len(nodes), gang.topology_key)
    if gang.join and (joined := _joined_gang(gang, context)).topology_key:
        spec.topology_key, spec.domain = joined.topology_key, joined.domain
    _set_domain(spec, nodes, context)
    _check_member_count(spec)
    for group, members in groups_among(spec.pods, context):
        spec.subgroups.append(subgroup := spec_for_group(group, members, context))
        spec.impossible_because = spec.impossible_because or subgroup.impossible_because
    _check_minimums(spec)
    return spec


def _unplaced(pods: Sequence[Pod], context: Context) -> list[Pod]:
    return [pod for pod in pods if not placed_on(context.state, pod.meta.key, pod.meta.uid)]


def _nodes_of_members(group: PodGroup, context: Context) -> dict[str, str]:
    """The node of each placed member, by pod key. Terminating pods and holds that no longer fit do not count."""
    state, name = context.state, group.meta.name
    holds = [hold for hold in state.holds.by_id.values() if hold.pod.group == name]
    placed = [(hold.pod, hold.node) for hold in holds if hold.phase is not Phase.BOUND and not hold.displaced]
    placed += [(pod, pod.node) for pod in state.objects(Pod).values() if pod.group == name and not pod.finished]
    in_namespace = ((pod.meta, node) for pod, node in placed if node and pod.meta.namespace == group.meta.namespace)
    nodes = {meta.key: node for meta, node in in_namespace if not meta.deleting}
    context.reads.update(map(pod_key, nodes))
    return nodes


def _set_domain(spec: GangSpec, nodes: dict[str, str], context: Context) -> None:
    """Set the spec's domain from the nodes of its placed members, or record that they contradict it.

    The nodes need no conflict keys here, since a change to any node's labels conflicts with every placement.
    """
    key = spec.topology_key
    for pod, name in sorted(nodes.items()) if key else ():
        if (node := context.state.nodes.find(name)) is None:
            continue
        value = node.existing.meta.labels.get(key)
        if value is None:
            spec.impossible_because = f"{spec.name} has member {pod} on {name}, which lacks label {key}"
        elif spec.domain not in (None, value):
            spec.impossible_because = (
                f"{spec.name} is in {key}={spec.domain}, but member {pod} is on {name}, in {value}"
            )
        else:
            spec.domain = value


def _check_member_count(spec: GangSpec) -> None:
    if spec.already_placed + len(spec.pods) < spec.needed:
        spec.impossible_because = (
            f"{spec.name} has too few members: it needs {spec.needed}, the demand brings {len(spec.pods)}, "
            f"and {spec.already_placed} are held or bound"
        )


def _check_minimums(spec: GangSpec) -> None:
    """Refuse a gang whose PodGroups have separate minimums to meet, since the search counts toward only one."""
    if spec.needed - spec.already_placed >= len(spec.pods):
        return
    for subgroup in spec.subgroups:
        if subgroup.still_needed and len(subgroup.pods) < len(spec.pods):
            problem = f"it could leave {subgroup.name}, which has only some of the pods, below its own minCount"
            raise InvalidInput("demand.gang.min_count", problem, "leave it out, or reserve the group by itself")


def _joined_gang(gang: Gang, context: Context) -> GangOutcome:
    """The gang, in an earlier reservation, whose domain the request asks to join."""
    reservation = context.state.holds.reservations.get(gang.join)
    if reservation is None:
        raise PreconditionFailed(f"there is no reservation {quote(gang.join)} to join")
    # A request may join the reservation that it replaces. That one has just ended, with this request's id as the cause.
    if reservation.end_cause and not (context.reservation and context.reservation in reservation.end_cause):
        raise PreconditionFailed(f"reservation {reservation.id} cannot be joined, as it ended: {reservation.end_cause}")
    context.reads.add(keys.reservation_key(reservation.id))
    gangs = [each for each in reservation.gangs if each.placed]
    if not gangs:
        raise InvalidInput(_JOIN_FIELD, f"reservation {reservation.id} holds no gang", "name one that does")
    if gang.topology_key:
        gangs = [each for each in gangs if each.topology_key == gang.topology_key]
    # The gang that the earlier request declared is listed first, and its domain covers its PodGroups.
    elif not gangs[0].pod_group and gangs[0].topology_key:
        gangs = gangs[:1]
    if not gangs:
        problem = f"the gang of reservation {reservation.id} does not keep to {quote(gang.topology_key)}"
        raise InvalidInput("demand.gang.topology_key", problem, "leave it out, and that gang's key is used")
    gangs = [each for each in gangs if each.topology_key] or gangs
    if len({(each.topology_key, each.domain) for each in gangs}) > 1:
        problem = f"reservation {reservation.id} holds gangs in several domains"
        raise InvalidInput(_JOIN_FIELD, problem, "leave it out: a pod joins the domain of its PodGroup by itself")
    return gangs[0]
