"""A gang's members, sorted into shapes: members that could change places without anything else changing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from moorage_server.model.base import Value
from moorage_server.model.claims import ClaimSpec
from moorage_server.model.pods import Pod, Topology
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.plugins.dra.plugin import DynamicResources, Variant
from moorage_server.plugins.pod_topology.affinity_terms import Affinities, Peers, affinities
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import Spread, spreads
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.gang.spec import GangSpec
from moorage_server.state.columns import Mask

DeviceName = tuple[str, str, str]
"""Driver, pool and device."""


class MemberError(Exception):
    """A member turned out to be unjudgeable. The gang is tried again without it."""

    def __init__(self, pod: Pod, message: str) -> None:
        super().__init__(message)
        self.pod = pod


@contextmanager
def judging(pod: Pod) -> Iterator[None]:
    try:
        yield
    except CannotEvaluate as error:
        raise MemberError(pod, str(error)) from None


class Use(Value, frozen=True):
    """A member's use of a claim that has no devices yet."""

    key: str
    entry: str
    spec: ClaimSpec
    fixed: frozenset[tuple[str, DeviceName]] | None
    """The devices that the caller chose, each with its request."""

    @property
    def admin(self) -> bool:
        return any(option.admin for request in self.spec.requests for option in request.alternatives)


class Member:
    """Raises as Fitting does."""

    def __init__(self, pod: Pod, part: GangSpec | None, context: Context) -> None:
        self.pod = pod
        self.part = part
        """Its PodGroup, if that keeps to a topology domain of its own within the gang."""
        self.fitting = CycleState(pod, context)
        """As of before any member was placed."""
        self.devices = next((rule for rule in self.fitting.plugins if isinstance(rule, DynamicResources)), None)
        self.variants = self.devices.variants if self.devices else []
        self.uses = [_uses(variant) for variant in self.variants]
        """For each variant."""

    def uses_on(self, row: int) -> list[Use]:
        variants = zip(self.variants, self.uses, strict=True)
        return next((uses for variant, uses in variants if variant.rows is None or variant.rows[row]), [])

    @property
    def uses_everywhere(self) -> list[Use]:
        return [use for use in self.uses[0] if use.entry != EXTENDED_ENTRY] if self.uses else []


@dataclass(slots=True, eq=False)
class Shape:
    index: int
    pod: Pod
    """The first member, as admitted."""
    affinities: Affinities
    spreads: tuple[Spread, ...]
    """The hard ones."""
    members: list[Member] = field(default_factory=list)
    allowed: Mask = field(init=False)
    """The nodes that it could ever have. Other members can only take nodes from it."""
    waits: bool = False
    """Another member's arrival may open nodes to it."""
    ordered: bool = False
    """It matters whether it comes before or after other members."""

    @property
    def first(self) -> Member:
        return self.members[0]


def claim_users(members: Sequence[Member]) -> Counter[str]:
    return Counter(key for member in members for key in {use.key for uses in member.uses for use in uses})


def shapes_of(members: Sequence[Member], context: Context) -> list[Shape]:
    users = claim_users(members)
    rules = {member: _rules(member.fitting.pod) for member in members}
    watched = list(dict.fromkeys(peers for own, hard in set(rules.values()) for peers in _watched(own, hard)))
    index = context.state.index(TopologyIndex)
    shapes: dict[Hashable, Shape] = {}
    for member in members:
        context.budget.check()
        pod, (own, hard) = member.fitting.pod, rules[member]
        # Labels count only by who selects them, or a StatefulSet would have a shape for each pod.
        selected = (
            tuple([peers.include(pod.meta, index.namespace_labels) for peers in watched]),
            tuple([spread.own_count(pod.meta.labels) for spread in hard]),
            frozenset(each.stance for each in index.imposed_on(pod.meta) if each.stance.weight is None),
        )
        asked = (pod.requests, pod.choice, pod.node, pod.ports, pod.topology, pod.volumes, pod.extended)
        wanted = groups.pod_groups(pod) if pod.meta.annotations else None
        key = (asked, selected, pod.meta.namespace, member.part, wanted, _claims(member, users))
        if key not in shapes:
            shapes[key] = Shape(len(shapes), pod, own, hard)
        shapes[key].members.append(member)
    return list(shapes.values())


def _rules(pod: Pod) -> tuple[Affinities, tuple[Spread, ...]]:
    topology = pod.topology or Topology()
    return affinities(topology), spreads(topology.spread, pod.meta.namespace, pod.choice)[0]


def _watched(own: Affinities, hard: tuple[Spread, ...]) -> list[Peers]:
    forbidding = [stance.peers for stance in (*own.forbidden, *own.imposed) if stance.weight is None]
    return [peers for peers in (own.companions, *forbidding, *(spread.peers for spread in hard)) if peers is not None]


def _claims(member: Member, users: Counter[str]) -> Hashable:
    unallocated = [(use.spec, use.fixed, users[use.key] > 1 and use.key) for uses in member.uses for use in uses]
    wanted = (claim for variant in member.variants for claim in variant.wanted)
    return (*unallocated, *(claim.allocation.node_selector for claim in wanted if claim.allocation is not None))


def _uses(variant: Variant) -> list[Use]:
    uses = [Use(claim.key, claim.entry, claim.claim.spec, None) for claim in variant.open]
    for claim, allocation in variant.chosen:
        fixed = frozenset((each.request, (each.driver, each.pool, each.device)) for each in allocation.results)
        uses.append(Use(claim.key, claim.entry, claim.claim.spec, fixed))
    return uses
