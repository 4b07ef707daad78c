"""What a gang must meet, from the demand, its PodGroups, and the members that are placed already."""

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
from moorage_server.scheduler.demand import Gang
from moorage_server.scheduler.eviction import placed_on
from moorage_server.state import keys
from moorage_server.state.conflict_keys import pod_group_key, pod_key
from moorage_server.state.records import GangOutcome, Phase

_JOIN = "demand.gang.join_reservation_id"


@dataclass(slots=True, eq=False)
class GangSpec:
    pod_group: str
    """Empty for the demand's own gang."""
    pods: list[Pod]
    """The members that are to be placed."""
    needed: int
    settled: int
    """The members that are held or bound already. They count toward `needed`."""
    topology_key: str
    domain: str | None = None
    """Set if there is no choice."""
    obstacle: str = ""
    """Why no placement can meet the terms."""
    parts: list[GangSpec] = field(default_factory=list)
    """The PodGroups within the demand's own gang. Their terms hold too."""

    @property
    def name(self) -> str:
        return f"PodGroup {self.pod_group}" if self.pod_group else "the gang"

    @property
    def lacking(self) -> int:
        """How many of `pods` must fit."""
        return max(self.needed - self.settled, 0, *(part.lacking for part in self.parts))


def group_of(pod: Pod, context: Context) -> PodGroup | None:
    """The pod's group, if it ties its members together. One that is missing or unreadable fails each pod by itself."""
    if not pod.group:
        return None
    try:
        group = context.find(PodGroup, object_key(pod.meta.namespace, pod.group))
    except Unschedulable:
        return None
    return group if not group.unsupported and (group.min_count or group.topology_key) else None


def groups_among(pods: Iterable[Pod], context: Context) -> list[tuple[PodGroup, list[Pod]]]:
    found: dict[str, tuple[PodGroup, list[Pod]]] = {}
    for pod in pods:
        if (group := group_of(pod, context)) is not None:
            found.setdefault(group.meta.key, (group, []))[1].append(pod)
    return list(found.values())


def of_group(group: PodGroup, pods: Sequence[Pod], context: Context) -> GangSpec:
    context.reads.add(pod_group_key(group.meta.namespace, group.meta.name))
    nodes = _nodes_of_members(group, context)
    terms = GangSpec(group.meta.key, _waiting(pods, context), group.min_count or 0, len(nodes), group.topology_key)
    _pin(terms, nodes, context)
    _count(terms)
    return terms


def of_demand(gang: Gang, pods: Sequence[Pod], context: Context) -> GangSpec:
    state, nodes = context.state, {}
    for pod in pods:
        key, uid = pod.meta.key, pod.meta.uid
        if node := placed_on(state, key, uid):
            context.reads.add(pod_key(key))
            if not ((hold := state.holds.of_pod(key, uid)) and hold.displaced):
                nodes[key] = node
    terms = GangSpec("", _waiting(pods, context), gang.min_count or len(pods), len(nodes), gang.topology_key)
    if gang.join and (joined := _joined(gang, context)).topology_key:
        terms.topology_key, terms.domain = joined.topology_key, joined.domain
    _pin(terms, nodes, context)
    _count(terms)
    for group, members in groups_among(terms.pods, context):
        terms.parts.append(part := of_group(group, members, context))
        terms.obstacle = terms.obstacle or part.obstacle
    _check_minimums(terms)
    return terms


def _waiting(pods: Sequence[Pod], context: Context) -> list[Pod]:
    return [pod for pod in pods if not placed_on(context.state, pod.meta.key, pod.meta.uid)]


def _nodes_of_members(group: PodGroup, context: Context) -> dict[str, str]:
    """By pod key. A member that is on its way out, or whose hold cannot be confirmed, does not count."""
    state, name = context.state, group.meta.name
    holds = [hold for hold in state.holds.by_id.values() if hold.pod.group == name]
    placed = [(hold.pod, hold.node) for hold in holds if hold.phase is not Phase.BOUND and not hold.displaced]
    placed += [(pod, pod.node) for pod in state.objects(Pod).values() if pod.group == name and not pod.finished]
    ours = ((pod.meta, node) for pod, node in placed if node and pod.meta.namespace == group.meta.namespace)
    nodes = {meta.key: node for meta, node in ours if not meta.deleting}
    context.reads.update(map(pod_key, nodes))
    return nodes


def _pin(terms: GangSpec, nodes: dict[str, str], context: Context) -> None:
    """A change of any node's labels conflicts with every placement, so these need no guard of their own."""
    key = terms.topology_key
    for pod, name in sorted(nodes.items()) if key else ():
        if (node := context.state.nodes.find(name)) is None:
            continue
        value = node.existing.meta.labels.get(key)
        if value is None:
            terms.obstacle = f"{terms.name} has member {pod} on {name}, which lacks label {key}"
        elif terms.domain not in (None, value):
            terms.obstacle = f"{terms.name} is in {key}={terms.domain}, but member {pod} is on {name}, in {value}"
        else:
            terms.domain = value


def _count(terms: GangSpec) -> None:
    if terms.settled + len(terms.pods) < terms.needed:
        terms.obstacle = (
            f"{terms.name} has too few members: it needs {terms.needed}, the demand brings {len(terms.pods)}, "
            f"and {terms.settled} are held or bound"
        )


def _check_minimums(terms: GangSpec) -> None:
    """One minimum is all that a search counts toward."""
    if terms.needed - terms.settled >= len(terms.pods):
        return
    for part in terms.parts:
        if part.lacking and len(part.pods) < len(terms.pods):
            problem = f"it could leave {part.name}, which has only some of the pods, below its own minCount"
            raise InvalidInput("demand.gang.min_count", problem, "leave it out, or reserve the group by itself")


def _joined(gang: Gang, context: Context) -> GangOutcome:
    reservation = context.state.holds.reservations.get(gang.join)
    if reservation is None:
        raise PreconditionFailed(f"there is no reservation {quote(gang.join)} to join")
    # A swap has just ended the reservation that it replaces, in its own name.
    if reservation.ending and not (context.reservation and context.reservation in reservation.ending):
        raise PreconditionFailed(f"reservation {reservation.id} cannot be joined, as it ended: {reservation.ending}")
    context.reads.add(keys.reservation_key(reservation.id))
    gangs = [each for each in reservation.gangs if each.placed]
    if not gangs:
        raise InvalidInput(_JOIN, f"reservation {reservation.id} holds no gang", "name one that does")
    if gang.topology_key:
        gangs = [each for each in gangs if each.topology_key == gang.topology_key]
    elif not gangs[0].pod_group and gangs[0].topology_key:
        gangs = gangs[:1]
    if not gangs:
        problem = f"the gang of reservation {reservation.id} does not keep to {quote(gang.topology_key)}"
        raise InvalidInput("demand.gang.topology_key", problem, "leave it out, and that gang's key is used")
    gangs = [each for each in gangs if each.topology_key] or gangs
    if len({(each.topology_key, each.domain) for each in gangs}) > 1:
        problem = f"reservation {reservation.id} holds gangs in several domains"
        raise InvalidInput(_JOIN, problem, "leave it out: a pod joins the domain of its PodGroup by itself")
    return gangs[0]
