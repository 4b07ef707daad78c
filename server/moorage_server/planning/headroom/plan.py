"""The Headroom call: how many more copies of a pod fit, and how many GPUs are free but stranded.

The pod is the caller's or, if none is given, each of the cluster's most common shapes (groups of pods that request the
same things) in turn. A GPU is stranded if it is still free when no further copy fits. With several shapes, it is
stranded only if every shape that uses its kind leaves it free. A kind of GPU is a DRA driver or an extended resource.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache

from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_health import takes_new_pods
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Unschedulable
from moorage_server.planning.headroom.common_pods import PodShape, common_shapes
from moorage_server.planning.headroom.fill import MAX_COUNTED, CountBound, FillResult, fill, supply_by_node
from moorage_server.planning.headroom.leftovers import GpuRoom, GpuSupply, SupplyByKind, shared_supply, stranded
from moorage_server.planning.headroom.pending_pods import PendingUse, place_pending
from moorage_server.planning.headroom.whole_gangs import fill_with_gangs, gang_to_count
from moorage_server.planning.replacement_pods import pending_manifest
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.reading import Refusal
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import read_demand_gangs
from moorage_server.scheduler.explanation import describe
from moorage_server.scheduler.placement import gangs_of, with_pending_members
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState

GpuRoomByKind = dict[str, GpuRoom]
"""By kind of GPU."""


@dataclass(slots=True)
class PodHeadroom:
    """The result for one shape of pod."""

    shape: PodShape
    count: int
    bound: CountBound
    limits: list[tuple[Cause, int]]
    """What stops the next copy, each cause with its number of nodes."""
    message: str
    stranded: float = 0.0
    gang: str = ""
    """The name of the pod's gang, if `count` is of whole copies of that."""
    gang_size: int = 0


@dataclass(slots=True)
class NodeHeadroom:
    name: str
    count: int = 0
    limit: Cause | None = None
    gpus: GpuRoomByKind = field(default_factory=dict)


@dataclass(slots=True)
class Headroom:
    pods: list[PodHeadroom]
    nodes: list[NodeHeadroom]
    gpus: GpuRoomByKind
    omitted: int = 0
    """How many pods have a shape that is too rare to be included."""
    pending: PendingUse | None = None


def headroom(demand: Demand, limit: int, context: Context) -> Headroom:
    """Count copies of the request's gang or first pod or, if `demand` has no pod, of the cluster's most common ones."""
    _validate(demand, limit)
    table = context.state.nodes
    considered = table.alive.copy() if (limited := demand.considered(table)) is None else limited
    with_members = with_pending_members(demand, context)
    if unreadable := read_demand_gangs(with_members, context).refused:
        return _unreadable_gang_headroom(demand.pods[0], next(iter(unreadable.values())), considered, context)
    gangs = gangs_of(with_members, context)
    if gang := gang_to_count(with_members, gangs, context):
        return _gang_headroom(gang, considered, limit, context)
    if len({(pod.requests, pod.node_constraints, pod.ports, pod.topology, pod.claims) for pod in demand.pods}) > 1:
        raise InvalidInput("demand.manifests", "there are pods of several shapes", "give one pod, or one workload")
    untouched = cache(lambda tolerations: supply_by_node(considered, tolerations, context))
    if demand.pods:
        pod = demand.pods[0]
        # Even a level that is only preferred keeps the pod to the nodes of its topology.
        for group in (group for gang in gangs for group in gang.walk() if group.topology):
            if any(member.meta.key == pod.meta.key for member in group.all_pods):
                considered &= group.topology[0].ids != 0
        # Copies of a running pod may go to any node. On a pod that is not running, nodeName is a constraint.
        running = (observed := context.state.observed_pod(pod.meta.key, pod.meta.uid)) and observed.node
        manifest = pending_manifest(pod, placed=bool(running) or pod.phase != "Pending")
        fills, omitted = [(PodShape(pod, True), fill(manifest, considered, limit, context, untouched))], 0
        pending = None
    else:
        context.state.undecoded.decode_all(context.budget)
        pending = place_pending(demand, context)
        shapes, omitted = common_shapes(context.state, context.budget)
        fills = []
        for shape in shapes:
            manifest, templates = shape.copy_manifest()
            fills.append((shape, fill(manifest, considered, limit, replace(context, supplied=templates), untouched)))
    stranded_gpus = _StrandedGpus(untouched(()), [shape.pod for shape, _ in fills], context)
    pods = [
        _summary(shape, filled, stranded_gpus.add_shape([shape.pod], filled, bool(demand.pods)))
        for shape, filled in fills
    ]
    return Headroom(pods, *stranded_gpus.totals(), omitted, pending)


def _validate(demand: Demand, limit: int) -> None:
    if limit > MAX_COUNTED:
        raise InvalidInput("limit", f"{limit} is too large", f"use at most {MAX_COUNTED}")
    if demand.chosen:
        raise InvalidInput("demand.devices", "copies cannot all have the same devices", "leave it out")
    if demand.gang and demand.gang.join:
        raise InvalidInput("demand.gang.join_reservation_id", "each copy is a gang of its own", "leave it out")


def _gang_headroom(gang: Group, considered: Mask, limit: int, context: Context) -> Headroom:
    pods, (copies, filled) = gang.all_pods, fill_with_gangs(gang, considered, limit, context)
    stranded_gpus = _StrandedGpus(supply_by_node(considered, (), context), pods, context)
    summary = _summary(PodShape(pods[0], True), filled, stranded_gpus.add_shape(pods, filled, from_caller=True))
    return Headroom([replace(summary, count=copies, gang=gang.name, gang_size=len(pods))], *stranded_gpus.totals())


def _unreadable_gang_headroom(pod: Pod, refusal: Refusal, considered: Mask, context: Context) -> Headroom:
    if isinstance(refusal, Unschedulable):
        filled = FillResult(global_limit=refusal.cause)
    else:
        filled = FillResult(bound=CountBound.ERROR, error=str(refusal))
    stranded_gpus = _StrandedGpus(supply_by_node(considered, (), context), [pod], context)
    summary = _summary(PodShape(pod, True), filled, stranded_gpus.add_shape([pod], filled, from_caller=True))
    return Headroom([summary], *stranded_gpus.totals())


def _summary(shape: PodShape, filled: FillResult, gpus: float) -> PodHeadroom:
    on_used_nodes = Counter(cause for name, cause in filled.limits.items() if filled.counts[name])
    on_all_nodes = Counter(filled.limits.values())
    # The causes that stop the most nodes that took a copy come first, since those limit the count.
    ranked = sorted(on_all_nodes, key=lambda cause: (-on_used_nodes[cause], -on_all_nodes[cause], cause.phrase))
    limits = [(cause, on_all_nodes[cause]) for cause in ranked]
    if filled.global_limit is not None:
        limits, message = [(filled.global_limit, 0)], filled.global_limit.phrase
    elif filled.bound is CountBound.EXACT:
        message = describe(on_all_nodes.total(), limits) if limits else "there is no node to consider"
    else:
        stopped = "counting stopped at the limit" if filled.bound is CountBound.LIMIT else "counting ran out of time"
        message = filled.error or stopped
    return PodHeadroom(shape, filled.counts.total(), filled.bound, limits, message, gpus)


class _StrandedGpus:
    """Keeps, for each node and kind of GPU, the least that any shape leaves stranded."""

    def __init__(self, device_supply: dict[str, SupplyByKind], pods: Iterable[Pod], context: Context) -> None:
        self._state = state = context.state
        asked = {resource for pod in pods for _, requests in pod.extended for resource, _ in requests}
        self._nodes: dict[str, NodeHeadroom] = {}
        self._shared = NodeHeadroom("", gpus=_rooms(shared_supply(state, ())))
        """Stands for the device pools that several nodes reach."""
        self._recorded: set[tuple[str, str]] = set()
        self._used_kinds: set[str] = set()
        for name, supplies in sorted(device_supply.items()):
            node = state.nodes.by_name[name]
            extended = (
                each
                for each in node.existing.allocatable
                if "/" in each and ("gpu" in each or "/mig-" in each or each in asked)
            )
            supplies = supplies | {
                each: _extended_supply(node, each, 0) for each in extended if node.existing.allocatable[each]
            }
            if not takes_new_pods(node.existing):
                # The GPUs of a dead or cordoned node count in the total, but are neither free nor stranded.
                supplies = {kind: GpuSupply(supply.total) for kind, supply in supplies.items()}
            self._nodes[name] = NodeHeadroom(name, gpus=_rooms(supplies))

    def add_shape(self, pods: Iterable[Pod], filled: FillResult, from_caller: bool) -> float:
        """Take one shape's result into account, and return how many GPUs that shape alone strands.

        A pod from the caller that uses no GPU still strands the GPUs of the nodes that it fills.
        """
        kinds = filled.drivers | {resource for pod in pods for resource, _ in pod.requests if "/" in resource}
        if from_caller and not kinds:
            kinds = {kind for node in (self._shared, *self._nodes.values()) for kind in node.gpus}
        self._used_kinds |= kinds
        total = 0.0
        if not kinds and not from_caller:
            return total
        for name, node in self._nodes.items():
            limit, count, node_state = filled.limits.get(name), filled.counts[name], self._state.nodes.by_name[name]
            if from_caller:
                node.count, node.limit = count, limit
            if not takes_new_pods(node_state.existing):
                node.limit = limit
                continue
            for kind in sorted(kinds.intersection(node.gpus)):
                remaining = filled.remaining.get(name, {}).get(kind)
                if "/" in kind:
                    remaining = _extended_supply(node_state, kind, filled.taken[name, kind])
                total += self._record(node, kind, remaining, limit, filled)
        if filled.bound is not CountBound.EXACT:
            return total
        # Shared pools belong to no node, so they get the nodes' most common cause, preferably one about devices.
        device_limits = Counter(each for each in filled.limits.values() if each.code is CauseCode.DEVICES)
        causes = device_limits or Counter(filled.limits.values())
        most_common = min(causes, key=lambda cause: (-causes[cause], cause.phrase), default=None)
        for kind in sorted(kinds.intersection(self._shared.gpus)):
            total += self._record(self._shared, kind, filled.shared_remaining.get(kind), most_common, filled)
        return total

    def totals(self) -> tuple[list[NodeHeadroom], GpuRoomByKind]:
        """The results by node, and for the cluster. Only kinds that some shape uses are shown, unless none uses any."""
        totals: defaultdict[str, GpuRoom] = defaultdict(GpuRoom)
        for node in (self._shared, *self._nodes.values()):
            node.gpus = {
                kind: room for kind, room in node.gpus.items() if kind in self._used_kinds or not self._used_kinds
            }
            for kind, room in node.gpus.items():
                totals[kind].add(room)
        return [node for node in self._nodes.values() if node.count or node.gpus], totals

    def _record(
        self, node: NodeHeadroom, kind: str, remaining: GpuSupply | None, limit: Cause | None, filled: FillResult
    ) -> float:
        # Where it is not known what stops the pod, nothing is called stranded.
        wanted = None if node.name in filled.without_matching_devices else filled.devices_wanted
        causes = stranded(kind, remaining, limit, wanted) if remaining is not None and limit is not None else {}
        room, amount = node.gpus[kind], sum(causes.values())
        if (node.name, kind) not in self._recorded or amount < room.stranded:
            self._recorded.add((node.name, kind))
            room.causes, node.limit = causes, limit
        return amount


def _extended_supply(node: NodeState, resource: str, taken: int) -> GpuSupply:
    """The node's supply of an extended resource, once copies and nominated pods have `taken` some of it."""
    supply = GpuSupply(node.existing.allocatable[resource])
    if (free := supply.total - node.requested.get(resource, 0) - taken) > 0:
        supply.free[None] = free
    return supply


def _rooms(supplies: SupplyByKind) -> GpuRoomByKind:
    return {kind: GpuRoom(supply.total, sum(supply.free.values())) for kind, supply in supplies.items()}
