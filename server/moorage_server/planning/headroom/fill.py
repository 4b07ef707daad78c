"""Fill the cluster with copies of one pod, and see what each node takes and has left."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

import numpy as np

from moorage_server.model.base import Json
from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.policy import Policy
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.model.selectors import Toleration
from moorage_server.planning.headroom.leftovers import Stocks, Why, own_stocks, shared_stocks
from moorage_server.planning.replacement_pods import pod_from
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state import keys
from moorage_server.state.columns import Mask

MOST_COUNTED = 1_000_000
MOST_PLACED = 5_000
_LONGEST_STEM = 40


class Bound(Enum):
    """Each has a twin in the API's CountBound."""

    EXACT = auto()
    LIMIT = auto()
    UNDECIDED = auto()
    ERROR = auto()


@dataclass(slots=True)
class Filled:
    counts: Counter[str] = field(default_factory=Counter)
    """By node."""
    limits: dict[str, Cause] = field(default_factory=dict)
    """What stops the next copy, on each node where that is known."""
    left: dict[str, Stocks] = field(default_factory=dict)
    """What the nodes' own pools have left then."""
    shared_left: Stocks = field(default_factory=dict)
    drivers: set[str] = field(default_factory=set)
    """Those with devices of a class that the pod asks for."""
    unsuited: set[str] = field(default_factory=set)
    """The nodes on which the pod's selectors choose no device at all."""
    devices_wanted: int = 0
    bound: Bound = Bound.EXACT
    obstacle: Cause | None = None
    """Set if what stops the next copy is not about any node."""
    error: str = ""


def fill(manifest: Json, considered: Mask, limit: int, context: Context) -> Filled:
    """`limit` may be zero, for the default. Leaves the state as it was."""
    filler = _Filler(manifest, considered, context)
    try:
        with context.state.fork():
            filler.run(limit)
    except Unschedulable as error:
        filler.result.obstacle = error.cause
    except CannotEvaluate as error:
        filler.result.bound, filler.result.error = Bound.ERROR, str(error)
    except OutOfTime:
        filler.result.bound = Bound.UNDECIDED
    return filler.result


class _Filler:
    def __init__(self, manifest: Json, considered: Mask, context: Context) -> None:
        self.result = Filled()
        self._manifest, self._considered, self._context, self._state = manifest, considered, context, context.state
        self._copies: list[Pod] = []
        self._names = self._unused_names(manifest["metadata"]["name"][:_LONGEST_STEM].rstrip("-."))
        self._tolerations: tuple[Toleration, ...] = ()

    def run(self, limit: int) -> None:
        fitting = self._fitting(0)
        rule = next((rule for rule in fitting.plugins if isinstance(rule, DynamicResources)), None)
        if rule is not None:
            self._note_devices(rule)
        if self._interacts(fitting.pod, rule):
            self._one_by_one(limit or MOST_PLACED)
        else:
            self._by_kind(fitting, limit or MOST_COUNTED)

    def _interacts(self, pod: Pod, rule: DynamicResources | None) -> bool:
        """Whether a copy on one node can change what another node takes, or devices are chosen by more than devices."""
        topology = pod.topology
        if topology and (topology.affinity or topology.anti_affinity or any(s.required for s in topology.spread)):
            return True
        pooled = any(driver in self.result.drivers for driver, _ in self._state.index(DeviceIndex).shared_pools())
        shares = pod.group or any(entry.claim for entry in pod.claims) or pooled
        return bool(pod.volumes or (rule and (shares or self._context.policy is Policy.LEAST_FRAGMENTATION)))

    def _one_by_one(self, limit: int) -> None:
        result, placed = self.result, 0
        try:
            while (booking := next((fitting := self._fitting(placed)).assignments(self._considered), None)) is not None:
                if placed == limit:
                    result.bound = Bound.LIMIT
                    break
                self._take(fitting, booking)
                result.counts[booking.node.name] += 1
                placed += 1
            self._note_failures(fitting, self._note_steps(fitting))
        except Unschedulable as error:
            result.obstacle = error.cause
            result.limits = dict.fromkeys(map(self._name, self._considered.nonzero()[0].tolist()), error.cause)
        self._note_left(self._considered)

    def _by_kind(self, fitting: CycleState, limit: int) -> None:
        """Resources are divided out. Devices are placed on one node of each kind, which stands for the others."""
        result, feasible = self.result, self._note_steps(fitting)
        rooms = self._rooms(fitting, feasible, limit + 1)
        self._note_left(self._considered & ~feasible if fitting.searching else self._considered)
        if not fitting.searching:
            result.counts.update({self._name(row): room for row, room in rooms.items()})
        for rows in self._kinds(fitting, feasible) if fitting.searching else ():
            self._fill_kind(rows, rooms, min(limit + 1, MOST_PLACED))
        if result.counts.total() > limit:
            result.bound = Bound.LIMIT
            for name in sorted(result.counts):
                result.counts[name] = min(result.counts[name], limit)
                limit -= result.counts[name]

    def _rooms(self, fitting: CycleState, feasible: Mask, most: int) -> dict[int, int]:
        """How many copies each node's resources and ports allow. Notes which of them runs out."""
        pod, resources = fitting.pod, self._state.resources
        backed = backing_classes(pod, self._state) if pod.extended else {}
        causes = [cause for rule in fitting.plugins for cause, _ in rule.checks()]
        ports = [cause for cause in causes if cause.code is Code.HOST_PORT][:1]
        short = {cause.subject: cause for cause in causes if cause.code is Code.INSUFFICIENT_RESOURCE}
        columns, limits = [np.ones(len(feasible), np.int64) for _ in ports], list(ports)
        for resource, amount in ((PODS, 1), *pod.requests):
            column = resources.free(resource) // min(amount, 2**63 - 1)
            columns.append(np.where(resources.offers(resource), column, 2**63 - 1) if resource in backed else column)
            limits.append(short[resource])
        rows = feasible.nonzero()[0]
        table = np.array(columns)[:, rows]
        for row, first in zip(rows.tolist(), table.argmin(axis=0).tolist(), strict=True):
            self.result.limits[self._name(row)] = limits[first]
        return dict(zip(rows.tolist(), np.minimum(table.min(axis=0), most).tolist(), strict=True))

    def _fill_kind(self, rows: list[int], rooms: dict[int, int], most: int) -> None:
        result, state = self.result, self._state
        node = state.nodes.at(max(rows, key=lambda row: (rooms[row], self._name(row))))
        stops, stocks = {rooms[row] for row in rows}, {}
        placed, cause = 0, None
        with state.fork():
            while placed < min(rooms[node.row], most):
                fitting, booking = self._fitting(placed), Assignment(node)
                if cause := next(filter(None, (rule.allocate(booking) for rule in fitting.searching)), None):
                    break
                self._take(fitting, booking)
                if (placed := placed + 1) in stops:
                    stocks[placed] = own_stocks(state, node, self._tolerations)
            last = stocks.get(placed) or own_stocks(state, node, self._tolerations)
        for row in rows:
            name = self._name(row)
            result.counts[name], result.left[name] = min(rooms[row], placed), stocks.get(rooms[row], last)
            if rooms[row] > placed and cause is not None:
                result.limits[name] = cause
            elif rooms[row] > placed:
                del result.limits[name]
                result.bound = Bound.LIMIT

    def _note_steps(self, fitting: CycleState) -> Mask:
        """Note the first step that each node fails, and give the nodes that pass them all."""
        passing = self._considered.copy()
        for rule in fitting.plugins:
            for cause, passes in rule.checks():
                self.result.limits.update(
                    dict.fromkeys(map(self._name, (passing & ~passes).nonzero()[0].tolist()), cause)
                )
                passing &= passes
        return passing

    def _note_failures(self, fitting: CycleState, passing: Mask) -> None:
        for rows in self._kinds(fitting, passing):
            self._context.budget.check()
            booking = Assignment(self._state.nodes.at(rows[0]))
            if cause := next(filter(None, (rule.why_not_allocated(booking) for rule in fitting.searching)), None):
                self.result.limits.update(dict.fromkeys(map(self._name, rows), cause))

    def _note_left(self, mask: Mask) -> None:
        self.result.left.update(stocks_by_node(mask, self._tolerations, self._context))
        self.result.shared_left = shared_stocks(self._state, self._tolerations)

    def _note_devices(self, rule: DynamicResources) -> None:
        book, result = self._state.index(DeviceIndex), self.result
        for variant in rule.variants:
            if (demand := variant.demand) is None:
                continue
            self._tolerations += tuple(each for want in demand.subrequests for each in want.alternative.tolerations)
            wanted = sum(min(want.alternative.count or 1 for want in ask.subrequests) for ask in demand.requests)
            result.devices_wanted = max(result.devices_wanted, wanted)
            rows = (self._state.nodes.alive if variant.rows is None else variant.rows).nonzero()[0]
            kinds, unsuited = book.kinds(demand)[rows], []
            for index in np.unique(kinds, return_index=True)[1].tolist():
                self._context.budget.check()
                scene = book.node_devices(demand, rows.item(index))
                sifted = [each for want in demand.subrequests for each in scene.sifted(want)]
                result.drivers.update(usage.frame.driver for _, found, usage in sifted if found.of_class)
                if not any(found.selected for _, found, _ in sifted):
                    unsuited.append(kinds[index])
            result.unsuited.update(map(self._name, rows[np.isin(kinds, unsuited)].tolist()))

    def _kinds(self, fitting: CycleState, mask: Mask) -> list[list[int]]:
        """The rows on which every search goes the same way, in order of name."""
        rows = np.array(sorted(mask.nonzero()[0].tolist(), key=self._name), np.intp)
        columns = [
            (rows if (kinds := rule.equivalence_classes()) is None else kinds[rows]).tolist()
            for rule in fitting.searching
        ]
        alike = defaultdict(list)
        for row, *kind in zip(rows.tolist(), *columns, strict=True):
            alike[tuple(kind)].append(row)
        return list(alike.values())

    def _fitting(self, index: int) -> CycleState:
        self._context.budget.next_search()
        self._context.budget.check()
        if index == len(self._copies):
            self._copies.append(pod_from(self._manifest, next(self._names)))
        return CycleState(self._copies[index], self._context)

    def _take(self, fitting: CycleState, booking: Assignment) -> None:
        hold = fitting.hold(booking)
        self._state.put(keys.hold_key(hold), hold)

    def _name(self, row: int) -> str:
        return self._state.nodes.at(row).name

    def _unused_names(self, stem: str) -> Iterator[str]:
        namespace = self._manifest["metadata"].get("namespace") or "default"
        for name in (f"{stem}-copy-{number}" for number in count()):
            if not self._state.holds.named(key := f"{namespace}/{name}") and key not in self._state.objects(Pod):
                yield name


def stocks_by_node(mask: Mask, tolerations: tuple[Toleration, ...], context: Context) -> dict[str, Stocks]:
    """What each node's own pools have left. Nodes whose devices are in the same state are looked at once."""
    state, found = context.state, {}
    kinds, known = state.index(DeviceIndex).kinds(state.index(DeviceIndex).demand(())), dict[int, Stocks]()
    for row in mask.nonzero()[0].tolist():
        node = state.nodes.at(row)
        if (stocks := known.get(kinds.item(row))) is None:
            context.budget.next_search()
            stocks = own_stocks(state, node, tolerations)
            # A state says nothing of the size of a pool that cannot be used.
            if not any(Why.POOL_PROBLEM in stock.free for stock in stocks.values()):
                known[kinds.item(row)] = stocks
        found[node.name] = stocks
    return found
