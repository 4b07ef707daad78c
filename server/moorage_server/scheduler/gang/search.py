"""A backtracking search for nodes on which a target number of a gang's members fit, within one topology domain.

It runs when greedy placement falls short, and either finds a plan or proves that there is none. Each step puts one
member into a fork of the cluster state, so the ordinary plugins check the next. Devices are left out of the fork and
solved by `JointDevices`, so no choice of device is final. Three things keep the search small:

- Of interchangeable members (a shape) and interchangeable nodes (an equivalence class), only one is tried.
- A step that failed is not tried again deeper in its sibling branches, unless the order of placing matters.
- A branch ends as soon as the counting bound (an upper bound on how many members fit) falls below the target.

A gang is a set of pods, its members, that must be placed together, and a topology domain is the nodes that share a
value of its topology label. A fork is a set of tentative changes to the in-memory cluster state, which can be undone. A
hold is Moorage's record that a node and devices are reserved for a pod. An unmodelled plugin is one whose rule the
shortcuts here do not account for (see `Plugin.modelled`).
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from moorage_server.model.caching import BoundedCache
from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.base import Assignment
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.group_resources.plugin import GroupResources
from moorage_server.plugins.volumes.plugin import Volumes
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.joint_devices import ChosenDevices
from moorage_server.scheduler.gang.members import MemberShape, PreparedMember, errors_attributed_to
from moorage_server.scheduler.gang.resources import Rows
from moorage_server.scheduler.gang.tree import Cost
from moorage_server.state import keys
from moorage_server.state.columns import Mask

OPTIONAL_STEPS = 1000
"""The search steps that may be spent where a proof does not depend on them, such as to improve on a placement."""


@dataclass(slots=True)
class GangPlan:
    """A placement that the search found."""

    steps: list[tuple[PreparedMember, int]]
    """Members with the rows of their nodes, in an order in which each passes every plugin."""
    chosen: ChosenDevices


@dataclass(slots=True)
class StepLimit:
    """How many more steps the searches may take. Unlike a time limit, it gives the same result on every run."""

    steps: float


class GangSearch:
    """One search. Raises MemberError and OutOfTime, and leaves the state as it was.

    `rows` are the domain's nodes, as indexes in the cluster's NumPy arrays. A position is an index into `rows`.
    """

    def __init__(
        self, analysis: GangAnalysis, rows: Rows, target: int, step_limit: StepLimit, to_beat: Cost | None = None
    ) -> None:
        """If the analysis has a tree, a plan must also meet its groups, and cost less than `to_beat`."""
        self._target, self._to_beat = target, to_beat
        self._analysis, self._rows, self._step_limit = analysis, rows, step_limit
        self._context = replace(analysis.context, reads=set())
        self._bound = analysis.bound(rows)
        # Shapes that depend on other members go last. The sort is stable, so the hardest are otherwise still first.
        self._shapes = sorted(
            analysis.hardest_first, key=lambda shape: (shape.order_matters, shape.may_wait_for_others)
        )
        self._steps: list[tuple[PreparedMember, int]] = []
        self._shapes_at: dict[int, tuple[int, ...]] = {}
        """The shape indexes of the members at each position that has any."""
        self._dead_ends: BoundedCache[Hashable, bool] = BoundedCache(1 << 16)
        """The sets of placements that are known not to lead to the target."""
        self._class_numbers: dict[Hashable, int] = {}
        self._initial_classes = rows[:0]
        """The equivalence class of each position before any member is placed. `find` computes it only if needed."""
        self._classes = rows[:0]
        """The current classes. Two equivalent nodes stay so while they have the same shapes on them."""
        self.proven = True
        """If no plan was found, whether that proves that there is none."""

    def find(self) -> GangPlan | None:
        """A plan that places at least the target number of members, or None."""
        if not self._may_reach_target():
            return None
        devices = self._analysis.devices
        self._initial_classes = self._analysis.equivalence_classes(self._rows)
        self._classes = self._initial_classes.copy()
        devices.clear()
        members = self._analysis.members
        if any(member.devices for member in members) and not all(member.modelled for member in members):
            # An unmodelled plugin may depend on the members' devices, which are left out of the fork.
            self.proven = False
        with self._context.state.fork():
            # A stack of generators, since a gang may have more members than Python's recursion limit.
            stack = [self._branches()]
            try:
                while stack and not self._is_complete() and self._step_limit.steps > 0:
                    if next(stack[-1], False):
                        stack.append(self._branches())
                    else:
                        stack.pop()
                if self._is_complete():
                    return GangPlan(self._steps.copy(), devices.chosen(self._steps))
                self.proven &= not stack and not devices.refusal_is_uncertain
                return None
            finally:
                for branches in reversed(stack):
                    branches.close()

    def _branches(self) -> Generator[bool, None, None]:
        """Yields once for each possible next step, with that step taken. Being resumed means that the step failed."""
        bound = self._bound
        placements = tuple(sorted(self._classes.item(position) for position in self._shapes_at))
        if placements in self._dead_ends or not self._may_reach_target():
            return
        limits = bound.limits.copy()
        for shape in self._shapes:
            if not bound.left[shape.index]:
                continue
            # The first member of the shape that is not placed yet.
            member = shape.members[-bound.left[shape.index]]
            with errors_attributed_to(member.pod):
                try:
                    cycle = CycleState(member.pod, self._context)
                except Unschedulable:
                    # The members placed so far rule out every node for this one.
                    continue
                for position in self._candidate_positions(shape, cycle):
                    yield from self._try_step(shape, member, cycle, position)
                    if not shape.order_matters:
                        self._forbid(shape, self._classes == self._classes[position])
                        if not self._may_reach_target():
                            break
            if not shape.order_matters:
                # Every node has been tried for this shape, so the remaining branches place no more of it.
                self._forbid(shape, np.True_)
            if not self._may_reach_target():
                break
        bound.limits = limits
        self._dead_ends.remember(placements, True)

    def _forbid(self, shape: MemberShape, where: Mask | np.bool_) -> None:
        """Allow no more members of a shape at these positions."""
        self._bound.limits[shape.index] = np.where(where, 0, self._bound.limits[shape.index])

    def _may_reach_target(self) -> bool:
        bound, tree = self._bound, self._analysis.tree
        most = len(self._steps) + int(bound.max_members()[0])
        if tree is None or most < self._target:
            return most >= self._target
        placed = tree.counts(member.pod for member, _ in self._steps)
        possible = placed.copy()
        for shape in self._shapes:
            if left := bound.left[shape.index]:
                possible[tree.group_of(shape.pod)] += min(left, int(bound.room(shape).sum()))
        met = tree.met(possible)
        if not all(each in met for group in (tree.root, *placed) for each in tree.path[group]):
            return False
        most = min(most, met[tree.root])
        # Placing more members never lowers the number of domains.
        return most >= self._target and self._beats(len(tree.pods) - most)

    def _is_complete(self) -> bool:
        if (tree := self._analysis.tree) is None or len(self._steps) < self._target:
            return len(self._steps) >= self._target
        return tree.allows([member.pod for member, _ in self._steps]) and self._beats(len(tree.pods) - len(self._steps))

    def _beats(self, left_out: int) -> bool:
        """Whether the domains used so far, with so many pods left out, are better than the placement to beat."""
        if self._to_beat is None or (tree := self._analysis.tree) is None:
            return True
        cost = tree.cost([(member.pod, row) for member, row in self._steps])
        return replace(cost, left_out=left_out) < self._to_beat

    def _candidate_positions(self, shape: MemberShape, cycle: CycleState) -> list[int]:
        """One feasible position of each equivalence class, fullest first."""
        mask = cycle.feasible()
        for plugin in cycle.searching:
            if not isinstance(plugin, DynamicResources):
                plugin.filter(mask)
        positions = self._bound.promising_positions(shape, len(self._analysis.members) - self._target)
        positions = positions[mask[self._rows[positions]]]
        _, first_of_class = np.unique(self._classes[positions], return_index=True)
        return [int(position) for position in positions[np.sort(first_of_class)]]

    def _try_step(self, shape: MemberShape, member: PreparedMember, cycle: CycleState, position: int) -> Iterator[bool]:
        """Place the member, yield once if it fits, and then remove it again."""
        state, devices, row = self._context.state, self._analysis.devices, self._rows.item(position)
        self._step_limit.steps -= 1
        if (assignment := self._assign(member, cycle, position)) is None:
            return
        if devices.add(member, row):
            hold = cycle.hold(assignment)
            old_class, shapes_here = self._classes.item(position), self._shapes_at.get(position, ())
            self._shapes_at[position] = tuple(sorted((*shapes_here, shape.index)))
            key = (self._initial_classes.item(position), self._shapes_at[position])
            # New class numbers start above every initial one.
            self._classes[position] = self._class_numbers.setdefault(key, len(self._rows) + len(self._class_numbers))
            self._steps.append((member, row))
            self._bound.record_placement(shape, position, 1)
            with state.fork():
                state.put(keys.hold_key(hold), hold)
                yield True
            self._bound.record_placement(shape, position, -1)
            self._steps.pop()
            self._classes[position], self._shapes_at[position] = old_class, shapes_here
            if not shapes_here:
                del self._shapes_at[position]
        devices.remove(member, row)

    def _assign(self, member: PreparedMember, cycle: CycleState, position: int) -> Assignment | None:
        """What the member gets on a node besides devices, or None if it does not fit.

        The search never backtracks over a member's volumes or group resources. Where another choice of them could have
        helped, it clears `proven`.
        """
        row = self._rows.item(position)
        assignment = Assignment(self._context.state.nodes.at(row))
        for plugin in cycle.searching:
            if isinstance(plugin, DynamicResources):
                assignment.by_claim = plugin.variant_on(row).by_claim
            elif plugin.allocate(assignment) is not None:
                self.proven &= plugin.modelled
                if isinstance(plugin, GroupResources):
                    shapes = (self._analysis.shapes[index] for index in self._shapes_at.get(position, ()))
                    plugins = (other for shape in shapes for other in shape.first.cycle.searching)
                    self.proven &= not any(isinstance(other, GroupResources) for other in plugins)
                return None
        guessed = any(
            isinstance(each, Volumes) and each.guesses_topology(assignment.node.existing) for each in cycle.searching
        )
        if guessed or any(binding.volume for binding in assignment.bindings):
            self.proven &= not any(other.pod.volumes for other in self._analysis.members if other is not member)
        return assignment
