"""A plan in the making: new nodes and holds in a fork, each put there by the real rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moorage_server.model.base import KubeObject
from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.planning.scale_up.catalogue import Catalogue, unused_names
from moorage_server.planning.scale_up.new_nodes import best_booking, build
from moorage_server.planning.scale_up.problem import Counts, Reals
from moorage_server.planning.scale_up.shapes import Shape
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import CycleState, failed
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decided, place_all
from moorage_server.state import keys
from moorage_server.state.cluster_state import Fork
from moorage_server.state.columns import Mask, resized
from moorage_server.state.records import GangOutcome, Outcome


@dataclass(frozen=True, slots=True, eq=False)
class Gang:
    demand: Demand
    topology_key: str
    waiting: Sequence[Pod]
    """The members that have no place yet."""


@dataclass(frozen=True, slots=True)
class NewNode:
    name: str
    offer: int
    objects: Sequence[KubeObject]


@dataclass(frozen=True, slots=True)
class Step:
    """One Reserve: of a pod, or of a gang."""

    what: Pod | Gang
    decisions: Sequence[Decision]
    nodes: int
    """How many new nodes there were at the time."""
    gangs: Sequence[GangOutcome] = ()

    @property
    def placed(self) -> list[Decision]:
        return [each for each in self.decisions if each.hold is not None]


class Mark(NamedTuple):
    changes: int
    nodes: int
    steps: int


@dataclass(slots=True)
class Draft:
    context: Context
    fork: Fork
    catalogue: Catalogue
    shapes: Mapping[str, Shape]
    """By pod key."""
    considered: Collection[str] | None
    """The existing nodes that may be used. None: all."""
    nodes: list[NewNode] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    unjudged: dict[str, Decision] = field(default_factory=dict)
    """Pods whose search failed or ran out of time. That is not a lack of room, so they get no node."""
    _rows: tuple[Mask, Counts, Counts] | None = None
    _names: dict[object, Iterator[str]] = field(default_factory=dict)

    def mark(self) -> Mark:
        return Mark(self.fork.mark(), len(self.nodes), len(self.steps))

    def undo(self, mark: Mark) -> None:
        self.fork.undo(mark.changes)
        if mark.nodes < len(self.nodes):
            self._rows = None
            self._names.clear()
        del self.nodes[mark.nodes :], self.steps[mark.steps :]

    def add(self, offer: int) -> str:
        self.context.budget.next_search()
        design, table = self.catalogue.designs[offer], self.context.state.nodes
        name = next(self._names.setdefault(design.blueprint, unused_names(design.blueprint, table)))
        self.nodes.append(NewNode(name, offer, build(design, name, self.context)))
        self._rows = None
        return name

    def spare(self) -> Reals:
        """How many more nodes each template allows."""
        problem = self.catalogue.problem
        used = problem.family[[node.offer for node in self.nodes]]
        return problem.limits - np.bincount(used, minlength=len(problem.limits))

    def score(self) -> tuple[int, float]:
        """Lower is better: more pods placed, and then less cost."""
        placed = [decision.node for step in self.steps for decision in step.placed]
        used = set(placed)
        return -len(placed), sum(self.catalogue.problem.price.item(n.offer) for n in self.nodes if n.name in used)

    def worth_of(self, pod: Pod) -> float:
        """Roughly what the pod costs on a new node. Zero if none can take it."""
        return self.catalogue.worth.item(self.shapes[pod.meta.key].index)

    def counts(self, pods: Iterable[Pod]) -> Counts:
        shapes = [self.shapes[pod.meta.key].index for pod in pods]
        return np.bincount(shapes, minlength=len(self.catalogue.worth))

    def open_to(self, pods: Iterable[Pod]) -> Mask:
        """The nodes that any of these pods may use. The rules know nothing of a template's minimum values."""
        if self._rows is None:
            table = self.context.state.nodes
            existing = table.alive.copy() if self.considered is None else table.named(frozenset(self.considered))
            rows = np.array([table.by_name[node.name].row for node in self.nodes], np.int64)
            self._rows = existing, rows, np.array([node.offer for node in self.nodes], np.int64)
        existing, rows, offers = self._rows
        mask = resized(existing, self.context.state.nodes.size).copy()
        shapes = [self.shapes[pod.meta.key].index for pod in pods]
        mask[rows] = self.catalogue.allowed[:, shapes][offers].any(axis=1)
        return mask

    def place(self, pod: Pod, among: Mask) -> bool:
        """Unlike Reserve it does not explain a refusal, which takes far longer than to find one."""
        context, meta = self.context, pod.meta
        context.budget.next_search()
        if meta.key in self.unjudged:
            return False
        try:
            fitting = CycleState(pod, context)
            if (booking := best_booking(fitting, among)) is None:
                return False
        except Unschedulable:
            return False
        except (CannotEvaluate, OutOfTime) as error:
            self.unjudged[meta.key] = failed(pod, error)
            return False
        hold = fitting.hold(booking)
        context.state.put(keys.hold_key(hold), hold)
        decision = Decision(meta.key, meta.uid, Outcome.PLACED, hold.node, hold, search=booking.search)
        self.steps.append(Step(pod, [decision], len(self.nodes)))
        return True

    def place_on(self, pod: Pod, node: str) -> bool:
        return self.place(pod, self.context.state.nodes.named((node,)))

    def place_each(self, pods: Iterable[Pod], within: Mask | None = None) -> list[Pod]:
        """Gives the pods that do not fit. Once one fails, others of its shape are not tried until something helps."""
        left, full = [], set[Shape]()
        for pod in pods:
            shape = self.shapes[pod.meta.key]
            if shape not in full:
                among = self.open_to([pod])
                if self.place(pod, among if within is None else among & within):
                    full = {each for each in full if not each.tangled} if shape.tangled else full
                    continue
                if pod.meta.key not in self.unjudged:
                    full.add(shape)
            left.append(pod)
        return left

    def place_gang(self, gang: Gang, nodes: Iterable[str] | None = None) -> Decided:
        """As Reserve would, on these nodes or on any."""
        table = self.context.state.nodes
        if nodes is None and (self.considered is not None or self.nodes):
            nodes = (table.at(row).name for row in self.open_to(gang.waiting).nonzero()[0].tolist())
        decided = place_all(
            dataclasses.replace(gang.demand, nodes=None if nodes is None else frozenset(nodes)), self.context
        )
        if (step := Step(gang, decided.decisions, len(self.nodes), decided.gangs)).placed:
            self.steps.append(step)
        return decided
