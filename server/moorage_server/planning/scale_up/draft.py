"""A scale-up plan while it is being built: new nodes and placed pods, in a fork of the cluster's state.

Every pod is placed by the scheduler's own plugins, and gets a hold (the record of its node and devices) that later pods
see. The other scale-up modules try things on a draft and undo them back to a checkpoint. Nothing here is ever stored.

A fork is a set of tentative changes to the in-memory cluster state, which can be undone. A *shape* is a group of
equivalent pods, and a *node type* is a kind of node that can be added. A *template* describes nodes that can be added.
An *upcoming* node exists already, but is still starting.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moorage_server.model.base import KubeObject
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.planning.scale_up.node_types import NodeTypes, unused_names
from moorage_server.planning.scale_up.nodes.new_nodes import build_node
from moorage_server.planning.scale_up.nodes.simulation import best_assignment
from moorage_server.planning.scale_up.nodes.templates import ResolvedTemplate
from moorage_server.planning.scale_up.shapes import PendingShape
from moorage_server.planning.scale_up.solver.bin_packing import Floats, Ints
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.scheduler.cycle import CycleState, failed
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import Decisions, place_all
from moorage_server.state import keys
from moorage_server.state.cluster_state import Fork
from moorage_server.state.columns import Mask, resized
from moorage_server.state.records import GangOutcome, Outcome


@dataclass(frozen=True, slots=True, eq=False)
class PendingGang:
    """Pods that must be placed together."""

    demand: Demand
    """The request to place all the members."""
    group: Group
    """Its tree. The levels cover the existing nodes, and a sample of each node type, which is not in the draft."""
    sample_rows: Sequence[int]
    """[node type]: the row that its sample had."""
    affinity_levels: Sequence[Level]
    """The topology keys of the members' required pod affinity."""
    unknown_levels: Mapping[int, str]
    """The node types that it may not use, each with the required level that such a node is not known to have."""

    @property
    def waiting(self) -> Sequence[Pod]:
        """The members that were neither bound nor reserved before the plan."""
        return self.group.all_pods


@dataclass(frozen=True, slots=True)
class NewNode:
    name: str
    node_type: int
    objects: Sequence[KubeObject]
    """The Node, and then the slices, DaemonSet pods and other objects that come with it."""


@dataclass(frozen=True, slots=True)
class PlacementStep:
    """The placement of one pod or one gang. The caller carries each step out with one Reserve call."""

    subject: Pod | PendingGang
    decisions: Sequence[Decision]
    new_node_count: int
    """How many new nodes the draft had at the time."""
    gangs: Sequence[GangOutcome] = ()

    @property
    def placed(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.hold is not None]


class DraftCheckpoint(NamedTuple):
    """How many state changes, new nodes and steps a draft had at some moment."""

    changes: int
    nodes: int
    steps: int


class _NodeRows(NamedTuple):
    """Where the draft's nodes are in the state's NumPy columns."""

    existing: Mask
    new: Ints
    new_node_types: Ints


@dataclass(slots=True)
class DraftPlan:
    context: Context
    fork: Fork
    node_types: NodeTypes
    shapes: Mapping[str, PendingShape]
    """Each pending pod's group of equivalent pods, by pod key."""
    considered: Collection[str] | None
    """The existing nodes that may be used. None means all of them."""
    nodes: list[NewNode] = field(default_factory=list)
    steps: list[PlacementStep] = field(default_factory=list)
    search_errors: dict[str, Decision] = field(default_factory=dict)
    """The pods whose search failed or ran out of time, by key. That is not a lack of room, so they get no new node."""
    _rows: _NodeRows | None = None
    _names: dict[ResolvedTemplate, Iterator[str]] = field(default_factory=dict)

    def checkpoint(self) -> DraftCheckpoint:
        return DraftCheckpoint(self.fork.mark(), len(self.nodes), len(self.steps))

    def undo(self, checkpoint: DraftCheckpoint) -> None:
        self.fork.undo(checkpoint.changes)
        if checkpoint.nodes < len(self.nodes):
            self._rows = None
            self._names.clear()
        del self.nodes[checkpoint.nodes :]
        del self.steps[checkpoint.steps :]

    def add_node(self, node_type: int) -> str:
        """Add a node, with its DaemonSet pods, and return its name."""
        self.context.budget.next_search()
        variant = self.node_types.variants[node_type]
        names = self._names.setdefault(variant.template, unused_names(variant.template, self.context.state.nodes))
        name = next(names)
        self.nodes.append(NewNode(name, node_type, build_node(variant, name, self.context)))
        self._rows = None
        return name

    def remaining_limits(self) -> Floats:
        """What the new nodes leave of each limit. The last are the sizes of the groups of upcoming nodes."""
        return self.node_types.problem.remaining_limits([node.node_type for node in self.nodes])

    def below_limit(self) -> Mask:
        """[node type]: whether the limits allow another node."""
        return self.node_types.problem.below_limit(self.remaining_limits())

    def placed(self) -> list[Decision]:
        """The decisions of the placed pods, in the order of placement."""
        return [decision for step in self.steps for decision in step.placed]

    def score(self, since: DraftCheckpoint | None = None) -> tuple[int, int, float]:
        """A key to compare drafts by. The lower places more pods, then uses pools of more weight, then costs less."""
        steps, nodes = self.steps[since.steps if since else 0 :], self.nodes[since.nodes if since else 0 :]
        pods = Counter(decision.node for step in steps for decision in step.placed)
        used = [node for node in nodes if node.name in pods]
        ranks = sum(self.node_types.rank.item(node.node_type) * pods[node.name] for node in used)
        return -pods.total(), ranks, sum(self.node_types.problem.price.item(node.node_type) for node in used)

    def shape_of(self, pod: Pod) -> PendingShape:
        return self.shapes[pod.meta.key]

    def estimated_cost(self, pod: Pod) -> float:
        """Roughly what the pod costs on a new node. Zero if it fits none."""
        return self.node_types.pod_costs.item(self.shape_of(pod).index)

    def count_by_shape(self, pods: Iterable[Pod]) -> Ints:
        return np.bincount([self.shape_of(pod).index for pod in pods], minlength=len(self.node_types.pod_costs))

    def usable_nodes(self, pods: Iterable[Pod]) -> Mask:
        """The considered existing nodes, and the new nodes whose type allows at least one of these pods.

        The plugins alone would not do for new nodes, because they know nothing of a template's `min_values`.
        """
        rows = self._node_rows()
        mask = resized(rows.existing, self.context.state.nodes.size).copy()
        shapes = list({self.shape_of(pod).index for pod in pods})
        mask[rows.new] = self.node_types.allowed[:, shapes][rows.new_node_types].any(axis=1)
        return mask

    def usable_by_gang(self, gang: PendingGang) -> Mask:
        mask, (rows, node_types) = self.usable_nodes(gang.waiting), self.new_rows()
        mask[rows[np.isin(node_types, list(gang.unknown_levels))]] = False
        return mask

    def new_rows(self) -> tuple[Ints, Ints]:
        """The row of each new node, and its type."""
        rows = self._node_rows()
        return rows.new, rows.new_node_types

    def _node_rows(self) -> _NodeRows:
        table = self.context.state.nodes
        if self._rows is None:
            self._rows = _NodeRows(
                existing=table.alive.copy() if self.considered is None else table.named(frozenset(self.considered)),
                new=np.array([table.by_name[node.name].row for node in self.nodes], np.int64),
                new_node_types=np.array([node.node_type for node in self.nodes], np.int64),
            )
        return self._rows

    def feasible_nodes(self, pods: Sequence[Pod]) -> Mask:
        """The usable nodes on which at least one of these pods passes the filters that need no search."""
        mask = np.zeros(self.context.state.nodes.size, np.bool_)
        for shape in dict.fromkeys(map(self.shape_of, pods)):
            with suppress(Unschedulable, CannotEvaluate):
                mask |= CycleState(shape.pod, self.context).feasible()
        return mask & self.usable_nodes(pods)

    def place(self, pod: Pod, among: Mask) -> bool:
        """Place a pod on the best of some nodes. Unlike Reserve it does not explain a refusal, which is slow."""
        context, meta = self.context, pod.meta
        context.budget.next_search()
        if meta.key in self.search_errors:
            return False
        try:
            cycle = CycleState(pod, context)
            if (assignment := best_assignment(cycle, among)) is None:
                return False
        except Unschedulable:
            return False
        except (CannotEvaluate, OutOfTime) as error:
            self.search_errors[meta.key] = failed(pod, error)
            return False
        hold = cycle.hold(assignment)
        context.state.put(keys.hold_key(hold), hold)
        decision = Decision(meta.key, meta.uid, Outcome.PLACED, hold.node, hold, search=assignment.search)
        self.steps.append(PlacementStep(pod, [decision], len(self.nodes)))
        return True

    def place_on(self, pod: Pod, node: str) -> bool:
        return self.place(pod, self.context.state.nodes.named((node,)))

    def place_each(self, pods: Iterable[Pod], within: Mask | None = None) -> list[Pod]:
        """Place pods one by one without adding nodes, and return those that do not fit.

        Once a pod does not fit, the others of its shape are skipped. A shape that depends on other pods is tried again
        after another such pod has been placed, because that may have satisfied its affinity or spread.
        """
        unplaced: list[Pod] = []
        skipped: set[PendingShape] = set()
        for pod in pods:
            shape = self.shape_of(pod)
            if shape in skipped:
                unplaced.append(pod)
                continue
            among = self.usable_nodes([pod])
            if not self.place(pod, among if within is None else among & within):
                unplaced.append(pod)
                if pod.meta.key not in self.search_errors:
                    skipped.add(shape)
            elif shape.depends_on_others:
                skipped = {other for other in skipped if not other.depends_on_others}
        return unplaced

    def place_gang(self, gang: PendingGang, nodes: Iterable[str] | None = None) -> Decisions:
        """Place a gang as Reserve would, on the named nodes or else on any usable ones."""
        table = self.context.state.nodes
        if nodes is None and (self.considered is not None or self.nodes):
            nodes = (table.at(row).name for row in self.usable_by_gang(gang).nonzero()[0].tolist())
        names = None if nodes is None else keeping_markings(frozenset(nodes))
        decided = place_all(dataclasses.replace(gang.demand, nodes=names), self.context)
        step = PlacementStep(gang, decided.decisions, len(self.nodes), decided.gangs)
        if step.placed:
            self.steps.append(step)
        return decided


def keeping_markings(names: frozenset[str]) -> frozenset[str]:
    """Gang markings do not apply to one pod for one node, so a name that no node has is added to a single name."""
    return names | {""} if len(names) == 1 else names
