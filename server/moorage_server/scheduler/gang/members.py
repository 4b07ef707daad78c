"""The members of a gang, and their grouping into shapes.

A gang is a set of pods, its members, that must be placed together. A shape is a set of members that could swap nodes
without changing whether anything fits. The search tries only one member of a shape at each step, and the bounds count
members by shape.

An unmodelled plugin is one whose rule the shortcuts here do not account for (see `Plugin.modelled`). A row is a node's
index in the NumPy arrays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from moorage_server.model.base import Value
from moorage_server.model.claims import ClaimSpec
from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.claims import EXTENDED_ENTRY
from moorage_server.plugins.dra.plugin import ClaimVariant, DynamicResources
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.nominated_pods.plugin import nominated_in
from moorage_server.plugins.pod_topology.affinity_terms import AffinityRules, PodSelector, affinity_rules
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import SpreadRule, spread_rules
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state.columns import Mask

DeviceName = tuple[str, str, str]
"""Driver, pool and device."""


class MemberError(Exception):
    """A member's constraints cannot be evaluated, as when a CEL selector fails. The gang is tried again without it."""

    def __init__(self, pod: Pod, message: str) -> None:
        super().__init__(message)
        self.pod = pod


@contextmanager
def errors_attributed_to(pod: Pod) -> Iterator[None]:
    """Turn CannotEvaluate into a MemberError that names this pod."""
    try:
        yield
    except CannotEvaluate as error:
        raise MemberError(pod, str(error)) from None


def all_modelled(pods: Iterable[Pod], context: Context) -> bool:
    """Whether no unmodelled plugin applies to any of these pods. Pods that cannot be prepared are ignored."""
    for pod in pods:
        with suppress(Unschedulable, CannotEvaluate):
            if not all(plugin.modelled for plugin in CycleState(pod, context).plugins):
                return False
    return True


class ClaimUse(Value, frozen=True):
    """A member's use of a ResourceClaim that is not allocated yet."""

    key: str
    entry: str
    """The pod's name for the claim."""
    spec: ClaimSpec
    fixed: frozenset[tuple[str, DeviceName]] | None
    """The devices that the caller chose, each with the name of its request. None if the scheduler is to choose."""

    @property
    def admin(self) -> bool:
        return any(option.admin for request in self.spec.requests for option in request.alternatives)


class PreparedMember:
    """One pod of a gang. The constructor raises Unschedulable and CannotEvaluate, as CycleState does."""

    def __init__(self, pod: Pod, context: Context) -> None:
        self.pod = pod
        self.cycle = CycleState(pod, context)
        """Its plugins, prepared before any member was placed."""
        self.modelled = all(plugin.modelled for plugin in self.cycle.plugins)
        """Whether the gang's shortcuts account for all its plugins. See `Plugin.modelled`."""
        self.nominated = nominated_in(self.cycle.plugins)
        """The rule of the nominated pods that keep room from it, if any do."""
        self.devices = next((plugin for plugin in self.cycle.plugins if isinstance(plugin, DynamicResources)), None)
        self.variants = self.devices.variants if self.devices else []
        """Its sets of claims, each for some of the nodes. They differ where DRA provides an extended resource."""
        self.uses = [_claim_uses(variant) for variant in self.variants]
        """The unallocated claims of each variant."""

    def uses_on(self, row: int) -> list[ClaimUse]:
        variants = zip(self.variants, self.uses, strict=True)
        return next((uses for variant, uses in variants if variant.rows is None or variant.rows[row]), [])

    @property
    def uses_on_every_node(self) -> list[ClaimUse]:
        """The claims that it needs wherever it goes, which leaves out the one for extended resources."""
        return [use for use in self.uses[0] if use.entry != EXTENDED_ENTRY] if self.uses else []


@dataclass(slots=True, eq=False)
class MemberShape:
    """Members that are interchangeable."""

    index: int
    pod: Pod
    """The first member's pod, after admission."""
    affinities: AffinityRules
    spreads: tuple[SpreadRule, ...]
    """Its topology spread constraints with DoNotSchedule."""
    claims: Hashable
    """Equal for shapes whose claims are interchangeable."""
    group: Group | None
    """The group that all its members are in, if shapes are kept apart by group."""
    members: list[PreparedMember] = field(default_factory=list)
    allowed: Mask = field(init=False)
    """The nodes that it could ever go to. Placing other members never adds to them."""
    may_wait_for_others: bool = False
    """Placing another member may make a node feasible for it, as with pod affinity."""
    order_matters: bool = False
    """True if placing it before other members, rather than after them, can change what fits."""

    @property
    def first(self) -> PreparedMember:
        return self.members[0]


def claim_users(members: Sequence[PreparedMember]) -> Counter[str]:
    """How many members use each unallocated claim, by claim key."""
    return Counter(key for member in members for key in {use.key for uses in member.uses for use in uses})


def shapes_of(members: Sequence[PreparedMember], context: Context, tree: GangTree | None) -> list[MemberShape]:
    """Group the members into shapes, in order of each shape's first member. With a tree, a shape is in one group."""
    users = claim_users(members)
    topology_rules = {member: _topology_rules(member.cycle.pod) for member in members}
    selectors = list(
        dict.fromkeys(
            selector
            for affinity_terms, hard_spreads in set(topology_rules.values())
            for selector in _hard_selectors(affinity_terms, hard_spreads)
        )
    )
    topology_index = context.state.index(TopologyIndex)
    modelled = all(member.modelled for member in members)
    shapes: dict[Hashable, MemberShape] = {}
    for member in members:
        context.budget.check()
        pod, (affinity_terms, hard_spreads) = member.cycle.pod, topology_rules[member]
        # Labels are compared by which selectors match them. Otherwise each pod of a StatefulSet would be a shape.
        selected = (
            tuple([selector.matches(pod.meta, topology_index.namespace_labels) for selector in selectors]),
            tuple([spread.self_match_count(pod.meta.labels) for spread in hard_spreads]),
            frozenset(each.rule for each in topology_index.rules_selecting(pod.meta) if each.rule.weight is None),
        )
        requirements = (
            pod.requests,
            pod.node_constraints,
            pod.node,
            pod.ports,
            pod.topology,
            pod.volumes,
            pod.extended,
        )
        group_requests = group_resources.pod_groups(pod) if pod.meta.annotations else None
        group, claims = tree.group_of(pod) if tree else None, _claims_key(member, users)
        key: Hashable = (
            requirements,
            selected,
            pod.meta.namespace,
            group,
            group_requests,
            claims,
            member.nominated and member.nominated.key,
            context.gang_flavors and context.gang_flavors.get(pod.meta.key),
        )
        if not modelled:
            # An unmodelled plugin may tell any two members apart, so each is a shape of its own.
            key = member
        if (shape := shapes.get(key)) is None:
            shapes[key] = shape = MemberShape(len(shapes), pod, affinity_terms, hard_spreads, claims, group)
        shape.members.append(member)
    return list(shapes.values())


def _topology_rules(pod: Pod) -> tuple[AffinityRules, tuple[SpreadRule, ...]]:
    topology = pod.topology or PodTopologyRules()
    return affinity_rules(topology), spread_rules(topology.spread, pod.meta.namespace, pod.node_constraints)[0]


def _hard_selectors(affinity_terms: AffinityRules, hard_spreads: tuple[SpreadRule, ...]) -> list[PodSelector]:
    """The pod selectors of a member's required affinity, anti-affinity and spread constraints."""
    forbidding = [
        term.pod_selector
        for term in (*affinity_terms.anti_affinity, *affinity_terms.for_later_pods)
        if term.weight is None
    ]
    return [
        selector
        for selector in (affinity_terms.required_pods, *forbidding, *(spread.pod_selector for spread in hard_spreads))
        if selector is not None
    ]


def _claims_key(member: PreparedMember, users: Counter[str]) -> Hashable:
    """Equal for members whose claims are interchangeable. A claim's name counts only if members share the claim."""
    unallocated = [
        (use.spec, use.fixed, use.key if users[use.key] > 1 else None) for uses in member.uses for use in uses
    ]
    wanted = (claim for variant in member.variants for claim in variant.claims)
    return (*unallocated, *(claim.allocation.node_requirements for claim in wanted if claim.allocation is not None))


def _claim_uses(variant: ClaimVariant) -> list[ClaimUse]:
    uses = [ClaimUse(claim.key, claim.entry, claim.claim.spec, None) for claim in variant.to_allocate]
    for claim, allocation in variant.preselected:
        fixed = frozenset((each.request, (each.driver, each.pool, each.device)) for each in allocation.results)
        uses.append(ClaimUse(claim.key, claim.entry, claim.claim.spec, fixed))
    return uses
