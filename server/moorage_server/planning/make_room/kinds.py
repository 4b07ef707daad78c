"""Sorts pods into kinds, which counting cannot tell apart, and says what a pod of each kind needs on a node.

Needs may be understated and allowed nodes overstated, never the reverse, since the proofs rest on them. What counting
leaves out, such as a claim's matchAttribute, is found when the scheduler tries the moves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable
from moorage_server.model.resources import PODS, without
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode
from moorage_server.planning.make_room import pod_rules
from moorage_server.planning.make_room.movers import Mover, Movers, NodeRoom, Resource, evicted
from moorage_server.planning.replacement_pods import pending_manifest, pod_from
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, ResolvedRequest
from moorage_server.plugins.dra.allocator.usage import bits, capacity_consumed
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.gangs.groups import Level
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.preemption.pod_victims import UNRESOLVABLE_CAUSES
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import read_demand_gangs
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state.columns import Mask

Amounts = dict[Resource, int]
CAUSES_BEYOND_NODE = frozenset({CauseCode.POD_AFFINITY, CauseCode.TOPOLOGY_SPREAD, CauseCode.QUOTA})
"""The failures that do not come from the pods of the node itself."""


@dataclass(frozen=True, slots=True, eq=False)
class DeviceOptions:
    """The partitions or shares that could serve a request on a node, each as what it uses up."""

    each: tuple[Amounts, ...]


class Needs(NamedTuple):
    amounts: Amounts
    choices: tuple[tuple[DeviceOptions, int], ...] = ()
    """For each request whose devices differ in what they use up, how many of them it takes."""


class Claims(NamedTuple):
    """The claims that are allocated for a pod on some nodes."""

    by_claim: frozenset[str] = frozenset()
    """The extended resources that they provide."""
    entries: tuple[str, ...] = ()
    """The pod's name for each."""
    demand: DeviceDemand | None = None


@dataclass(slots=True, eq=False)
class Kind:
    pod: Pod | None
    """One of its pods. None stands for a pod that takes all of a node, and that every other pod is in the way of."""
    allowed: Mask
    """The nodes that it could go to if other pods moved."""
    reachable: Mask
    """Of those, the nodes where affinity and spread are met as the other pods are now."""
    fits_now: Mask
    variants: Sequence[tuple[Mask | None, Claims]] = ()
    """Its claims on each set of nodes, or on all for None. They differ if only some serve a resource through DRA."""
    in_the_way: pod_rules.PodsInTheWay | None = None
    together: Sequence[tuple[Hashable, Level]] = ()
    """For a pod of a unit: each group around it that must be in one domain of a level."""
    needs_by_devices: dict[Hashable, Needs] = field(default_factory=dict)

    def claims_on(self, row: int) -> Claims:
        return next((claims for rows, claims in self.variants if rows is None or rows[row]), Claims())


class Kinds:
    def __init__(self, movers: Movers, members: Sequence[Pod], context: Context) -> None:
        self._movers, self._members, self._context, self._state = movers, members, context, context.state
        self._selectors = list(dict.fromkeys(each for pod in members for each in pod_rules.hard_selectors(pod)))
        self._kinds: dict[Hashable, Kind] = {}
        self._options: dict[Hashable, DeviceOptions] = {}
        self.of_mover: dict[Mover, Kind] = {}
        self.replacements: dict[Mover, Pod] = {}
        self.has_unknown = False
        """A pod has stopped being a mover only because Moorage cannot tell where its replacement fits."""

    def of_members(self, cycles: Sequence[CycleState], considered: Mask) -> list[Kind]:
        shared = _shared_claims(cycles)
        return [self._kind(_PodChecks.of(cycle, considered, shared), is_member=True) for cycle in cycles]

    def prepare(self, mover: Mover) -> bool:
        """Find the kind of the mover's replacement. If that can go nowhere, the pod stops being a mover."""
        if mover in self.of_mover:
            return True
        self._context.budget.next_search()
        unit = self._movers.unit_of(mover)
        try:
            for each in unit:
                pod = each.info.pod
                self.replacements[each] = pod_from(pending_manifest(pod, placed=True), pod.meta.name)
            with evicted(unit, self._state):
                checks = self._read_replacements([self.replacements[each] for each in unit])
            kinds = [self._kind(checked, is_member=False) for checked in checks]
            # A pod without devices gains nothing by returning to its own node.
            if any(kind.allowed.sum() > (kind.allowed[mover.row] and not kind.variants) for kind in kinds):
                self.of_mover.update(zip(unit, kinds, strict=True))
                return True
            problem = "its rules allow no other node"
        except (Unschedulable, CannotEvaluate) as error:
            self.has_unknown |= isinstance(error, CannotEvaluate)
            problem = f"its replacement could not be placed: {error}"
        self._movers.rule_out(unit, Blocker(BlockerCode.NO_PLACE, mover.info.pod, "", problem))
        return False

    def needs(self, kind: Kind, room: NodeRoom) -> Needs:
        if kind.pod is None:
            return Needs({name: most for name in room.node.existing.allocatable if (most := room.most(name))})
        row, index = room.node.row, self._state.index(DeviceIndex)
        claims = kind.claims_on(row)
        devices, positions = None, None
        if claims.demand is not None:
            own, devices = index.local_pools().sections(row), index.node_devices(claims.demand, row)
            positions = tuple(own.index(each) if each in own else None for each in index.sections(claims.demand, row))
        key = (claims, devices and devices.projections, positions)
        if (needs := kind.needs_by_devices.get(key)) is None:
            needs = Needs({PODS: 1, **dict(without(kind.pod.requests, claims.by_claim))})
            if devices is not None and positions is not None:
                needs = self._with_devices(needs.amounts, devices, positions, room)
            kind.needs_by_devices[key] = needs
        return needs

    def _with_devices(
        self, amounts: Amounts, devices: NodeDevices, positions: tuple[int | None, ...], room: NodeRoom
    ) -> Needs:
        """`positions` has the number of each section among the node's own, or None for one that other nodes reach."""
        choices = Counter[DeviceOptions]()
        for request in devices.demand.requests:
            if (options := _device_options(request, devices, positions, room)) is None:
                continue
            count = min(each.alternative.count or 1 for each in request.subrequests)
            if all(len(option) == 1 and isinstance(next(iter(option)), int) for option in options):
                # Devices that use up nothing but themselves are counted together.
                matching = sum({key for option in options for key in option if isinstance(key, int)})
                amounts[matching] = amounts.get(matching, 0) + count
            else:
                key = tuple(tuple(option.items()) for option in options)
                choices[self._options.setdefault(key, DeviceOptions(tuple(options)))] += count
        return Needs(amounts, tuple(choices.items()))

    def _read_replacements(self, pods: list[Pod]) -> list[_PodChecks]:
        """Raises Unschedulable or CannotEvaluate, also if Reserve would keep a replacement waiting for its gang."""
        gangs, cycles = read_demand_gangs(Demand(pods), self._context), [CycleState(p, self._context) for p in pods]
        for error in gangs.refused.values():
            raise error
        shared = _shared_claims(cycles)
        checks = {cycle.pod.meta.key: _PodChecks.of(cycle, self._state.nodes.alive, shared) for cycle in cycles}
        for tree in (GangTree(gang, self._state.nodes) for gang in gangs.roots):
            met = tree.met(tree.counts(tree.pods))
            for pod in (pod for pod in tree.pods if pod.meta.key in checks):
                checked, path = checks[pod.meta.key], tree.path[tree.group_of(pod)]
                if short := next((group for group in path if group not in met), None):
                    problem = tree.impossible.get(short, f"{short.name} has too few members")
                    raise Unschedulable(Cause(CauseCode.GANG, short.name, problem))
                checked.allowed &= tree.mask(path[-1])
                checked.together = tuple((each, each.required) for each in path if each.required and len(pods) > 1)
        return list(checks.values())

    def _kind(self, checked: _PodChecks, *, is_member: bool) -> Kind:
        pod, state, allowed = checked.pod, self._state, checked.allowed
        if pod.topology and pod.topology.affinity and not self._affinity_may_change(pod):
            allowed &= checked.near
        rules = frozenset(each.rule for each in state.index(TopologyIndex).rules_selecting(pod.meta))
        # Labels are compared by what selects them. Otherwise each pod of a StatefulSet would be a kind.
        selected = (rules, tuple(pod_rules.selects(each, pod, state) for each in self._selectors))
        claims = tuple(claims for _, claims in checked.variants)
        key = (is_member, pod.requests, pod.ports, pod.topology, selected, claims, allowed.tobytes(), checked.together)
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = Kind(pod, allowed, allowed & checked.reachable, allowed & checked.fits_now)
            kind.variants, kind.together = checked.variants, checked.together
            if rules or pod.ports or pod.topology:
                kind.in_the_way = pod_rules.PodsInTheWay(pod, state)
        return kind

    def _affinity_may_change(self, pod: Pod) -> bool:
        """Whether the pod's required affinity selects a member or a mover."""
        selector = pod_rules.affinities(pod).required_pods
        return any(pod_rules.selects(selector, each, self._state) for each in self._members) or any(
            map(self._movers.of, pod_rules.selected_pods(selector, self._state))
        )


@dataclass(slots=True)
class _PodChecks:
    """What the plugins say about a pending pod. Unlike the plugins, it stays valid when the state changes."""

    pod: Pod
    allowed: Mask
    near: Mask
    """The nodes that meet its required affinity."""
    reachable: Mask
    fits_now: Mask
    variants: list[tuple[Mask | None, Claims]] = field(default_factory=list)
    together: tuple[tuple[Hashable, Level], ...] = ()

    @classmethod
    def of(cls, cycle: CycleState, considered: Mask, shared_claims: Collection[str]) -> _PodChecks:
        """A claim that several pods share is left out, since each pod may be the one that finds it allocated."""
        checked = cls(cycle.pod, considered.copy(), considered.copy(), considered.copy(), cycle.feasible(considered))
        for plugin in cycle.plugins:
            for cause, passes in plugin.checks():
                # No pod is moved to free quota. Any other rule that is not modelled may depend on where pods are.
                if cause.code is CauseCode.QUOTA or (plugin.modelled and cause.code in UNRESOLVABLE_CAUSES):
                    checked.allowed &= passes
                elif cause.code in CAUSES_BEYOND_NODE or not plugin.modelled:
                    checked.reachable &= passes
                    if cause.code is CauseCode.POD_AFFINITY:
                        checked.near &= passes
            if plugin.searches:
                plugin.filter(checked.fits_now)
            for variant in plugin.variants if isinstance(plugin, DynamicResources) else ():
                own = [claim for claim in variant.to_allocate if claim.key not in shared_claims]
                specs = tuple(claim.claim.spec for claim in own)
                demand = cycle.context.state.index(DeviceIndex).demand(specs) if specs else None
                checked.variants.append((variant.rows, Claims(variant.by_claim, tuple(c.entry for c in own), demand)))
        return checked


def _shared_claims(cycles: Sequence[CycleState]) -> set[str]:
    """The keys of the unallocated claims that several of these pods use."""
    users = Counter(key for cycle in cycles for key in _unallocated_claims(cycle))
    return {key for key, count in users.items() if count > 1}


def _unallocated_claims(cycle: CycleState) -> set[str]:
    plugins = (plugin for plugin in cycle.plugins if isinstance(plugin, DynamicResources))
    return {claim.key for plugin in plugins for variant in plugin.variants for claim in variant.to_allocate}


def _device_options(
    request: ResolvedRequest, devices: NodeDevices, positions: tuple[int | None, ...], room: NodeRoom
) -> list[Amounts] | None:
    """What each device that could serve the request uses up. None if the request may take nothing of this node's."""
    options: list[Amounts] = []
    for subrequest in request.subrequests:
        if subrequest.alternative.admin:
            return None
        for section, matching, usage in devices.matching(subrequest):
            for index in bits(matching.tolerated & ~usage.layout.disabled):
                if (number := positions[section]) is None:
                    return None
                if not usage.layout.could_serve(index, subrequest.capacity):
                    continue
                position, limits = room.offsets[number] + index, usage.layout.limits[index]
                if limits.shareable:
                    shares = enumerate(capacity_consumed(limits, subrequest.capacity) or ())
                    options.append({("capacity", position, each): amount for each, amount in shares if amount > 0})
                else:
                    counters = ((("counter", number, each), amount) for each, amount in limits.consumes if amount > 0)
                    options.append({1 << position: 1, **dict(counters)})
    return options
