"""Headroom: how many more of a pod fit, and how much GPU is free but stranded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, Code
from moorage_server.planning.headroom.common_pods import Shape, mix_of
from moorage_server.planning.headroom.fill import MOST_COUNTED, Bound, Filled, fill, stocks_by_node
from moorage_server.planning.headroom.leftovers import GpuRoom, Stock, Stocks, shared_stocks, stranded
from moorage_server.planning.replacement_pods import pending_manifest
from moorage_server.plugins.base import Context
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.explanation import describe
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState

Rooms = dict[str, GpuRoom]
"""By kind."""


@dataclass(slots=True)
class PodHeadroom:
    shape: Shape
    count: int
    bound: Bound
    limits: list[tuple[Cause, int]]
    message: str
    stranded: float = 0.0


@dataclass(slots=True)
class NodeHeadroom:
    name: str
    count: int = 0
    limit: Cause | None = None
    gpus: Rooms = field(default_factory=dict)


@dataclass(slots=True)
class Headroom:
    pods: list[PodHeadroom]
    nodes: list[NodeHeadroom]
    gpus: Rooms
    omitted: int = 0


def headroom(demand: Demand, limit: int, context: Context) -> Headroom:
    """For the demand's first pod or, if it has none, for the cluster's mix."""
    _vet(demand, limit)
    table = context.state.nodes
    considered = table.alive.copy() if demand.nodes is None else table.named(demand.nodes)
    if demand.pods:
        pod = demand.pods[0]
        # A copy of a pod that runs is wanted anywhere; nodeName on a pod that does not is a constraint.
        running = (observed := context.state.observed_pod(pod.meta.key, pod.meta.uid)) and observed.node
        manifest = pending_manifest(pod, placed=bool(running) or pod.phase != "Pending")
        fills, omitted = [(Shape(pod, True), fill(manifest, considered, limit, context))], 0
    else:
        shapes, omitted = mix_of(context.state, context.budget)
        recipes = ((shape, *shape.recipe()) for shape in shapes)
        fills = [(s, fill(made, considered, limit, replace(context, supplied=own))) for s, made, own in recipes]
    ledger = _Ledger(considered, [shape.pod for shape, _ in fills], context)
    pods = [_summary(shape, filled, ledger.charge(shape.pod, filled, bool(demand.pods))) for shape, filled in fills]
    return Headroom(pods, *ledger.close(), omitted)


def _vet(demand: Demand, limit: int) -> None:
    if limit > MOST_COUNTED:
        raise InvalidInput("limit", f"{limit} is too large", f"use at most {MOST_COUNTED}")
    for name, given in (("gang", demand.gang), ("devices", demand.chosen)):
        if given:
            raise InvalidInput(f"demand.{name}", "Headroom counts copies of one pod, each by itself", "leave it out")
    if len({(pod.requests, pod.choice, pod.ports, pod.topology, pod.claims) for pod in demand.pods}) > 1:
        raise InvalidInput("demand.manifests", "there are pods of several shapes", "give one pod, or one workload")


def _summary(shape: Shape, filled: Filled, gpus: float) -> PodHeadroom:
    taking = Counter(cause for name, cause in filled.limits.items() if filled.counts[name])
    every = Counter(filled.limits.values())
    limits = sorted(every.items(), key=lambda step: (-taking[step[0]], -step[1], step[0].phrase))
    if filled.obstacle is not None:
        limits, message = [(filled.obstacle, 0)], filled.obstacle.phrase
    elif filled.bound is Bound.EXACT:
        message = describe(every.total(), limits) if limits else "there is no node to consider"
    else:
        stopped = "counting stopped at the limit" if filled.bound is Bound.LIMIT else "counting ran out of time"
        message = filled.error or stopped
    return PodHeadroom(shape, filled.counts.total(), filled.bound, limits, message, gpus)


class _Ledger:
    """Keeps, for each node and kind of GPU, the least that any shape leaves over."""

    def __init__(self, considered: Mask, pods: Iterable[Pod], context: Context) -> None:
        self._state = state = context.state
        asked = {resource for pod in pods for _, requests in pod.extended for resource, _ in requests}
        self._nodes: dict[str, NodeHeadroom] = {}
        self._shared = NodeHeadroom("", gpus=_rooms(shared_stocks(state, ())))
        self._charged: set[tuple[str, str]] = set()
        self._kinds: set[str] = set()
        for name, stocks in sorted(stocks_by_node(considered, (), context).items()):
            node = state.nodes.by_name[name]
            extended = (each for each in node.existing.allocatable if "/" in each and ("gpu" in each or each in asked))
            stocks = stocks | {each: _extended(node, each, 0) for each in extended if node.existing.allocatable[each]}
            self._nodes[name] = NodeHeadroom(name, gpus=_rooms(stocks))

    def charge(self, pod: Pod, filled: Filled, given: bool) -> float:
        """Gives what this shape alone strands. A given pod that uses no GPU still strands those beside it."""
        requests = dict(pod.requests)
        kinds = filled.drivers | {resource for resource in requests if "/" in resource}
        if given and not kinds:
            kinds = {kind for node in (self._shared, *self._nodes.values()) for kind in node.gpus}
        self._kinds |= kinds
        total = 0.0
        for name, node in self._nodes.items() if kinds or given else ():
            limit, count, row = filled.limits.get(name), filled.counts[name], self._state.nodes.by_name[name]
            if given:
                node.count, node.limit = count, limit
            for kind in sorted(kinds.intersection(node.gpus)):
                left = filled.left.get(name, {}).get(kind)
                if "/" in kind:
                    left = _extended(row, kind, count * requests.get(kind, 0))
                total += self._note(node, kind, left, limit, filled)
        reaching = Counter(each for each in filled.limits.values() if each.code is Code.DEVICES)
        causes = reaching or Counter(filled.limits.values())
        commonest = min(causes, key=lambda cause: (-causes[cause], cause.phrase), default=None)
        for kind in sorted(kinds.intersection(self._shared.gpus)) if filled.bound is Bound.EXACT else ():
            total += self._note(self._shared, kind, filled.shared_left.get(kind), commonest, filled)
        return total

    def close(self) -> tuple[list[NodeHeadroom], Rooms]:
        """Only the kinds that some shape uses are shown, unless none uses any."""
        totals: defaultdict[str, GpuRoom] = defaultdict(GpuRoom)
        for node in (self._shared, *self._nodes.values()):
            node.gpus = {kind: room for kind, room in node.gpus.items() if kind in self._kinds or not self._kinds}
            for kind, room in node.gpus.items():
                totals[kind].add(room)
        return [node for node in self._nodes.values() if node.count or node.gpus], totals

    def _note(self, node: NodeHeadroom, kind: str, left: Stock | None, limit: Cause | None, filled: Filled) -> float:
        # Where it is not known what stops the pod, nothing is called stranded.
        wanted = None if node.name in filled.unsuited else filled.devices_wanted
        causes = stranded(kind, left, limit, wanted) if left is not None and limit is not None else {}
        room, amount = node.gpus[kind], sum(causes.values())
        if (node.name, kind) not in self._charged or amount < room.stranded:
            self._charged.add((node.name, kind))
            room.causes, node.limit = causes, limit
        return amount


def _extended(node: NodeState, resource: str, taken: int) -> Stock:
    stock = Stock(node.existing.allocatable[resource])
    if (free := stock.total - node.requested.get(resource, 0) - taken) > 0:
        stock.free[None] = free
    return stock


def _rooms(stocks: Stocks) -> Rooms:
    return {kind: GpuRoom(stock.total, sum(stock.free.values())) for kind, stock in stocks.items()}
