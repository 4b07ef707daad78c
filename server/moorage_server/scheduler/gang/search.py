"""The complete search for members' nodes in one domain.

Members go into the state without their devices, so the ordinary rules judge each step and no device is ever fixed.
Three things keep it small. Members of one shape, and nodes that are twins, are never tried in each other's place. A
step that failed is forbidden to the steps that follow it, unless order matters. And counting ends hopeless branches.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from moorage_server.model.caching import BoundedCache
from moorage_server.plugins.base import Assignment
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.group_resources.plugin import GroupResources
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.gang.joint_devices import Chosen
from moorage_server.scheduler.gang.members import Member, Shape, judging
from moorage_server.scheduler.gang.supplies import Rows
from moorage_server.scheduler.gang.survey import Survey
from moorage_server.state import keys
from moorage_server.state.columns import Mask


@dataclass(slots=True)
class Plan:
    steps: list[tuple[Member, int]]
    """Members with their rows, in an order in which each passes every rule."""
    chosen: Chosen


@dataclass(slots=True)
class Allowance:
    """Steps, not seconds, so that every replica stops at the same point."""

    steps: float


class Search:
    """For one use. Raises MemberError and OutOfTime, and leaves the state as it was."""

    def __init__(self, survey: Survey, rows: Rows, target: int, allowance: Allowance) -> None:
        self._target = target
        self._survey, self._rows, self._allowance = survey, rows, allowance
        self._context = replace(survey.context, reads=set())
        self._bound = survey.bound(rows)
        self._shapes = sorted(survey.hardest_first, key=lambda shape: (shape.ordered, shape.waits))
        self._steps: list[tuple[Member, int]] = []
        self._loads: dict[int, tuple[int, ...]] = {}
        """The shapes at each position that has any."""
        self._failed: BoundedCache[Hashable, bool] = BoundedCache(1 << 16)
        self._kin_of: dict[Hashable, int] = {}
        self._twins = self._kin = rows[:0]
        """Kin are twins that have been given the same shapes. Both are worked out only if counting leaves hope."""
        self.proven = True
        """If nothing was found: nothing exists."""

    def find(self) -> Plan | None:
        """A plan for the target number of members."""
        if not self._hopeful():
            return None
        target, devices = self._target, self._survey.devices
        self._twins = self._survey.twins(self._rows)
        self._kin = self._twins.copy()
        devices.clear()
        with self._context.state.fork():
            # A stack of generators, since a gang may have more members than Python has frames.
            stack = [self._branches()]
            try:
                while stack and len(self._steps) < target and self._allowance.steps > 0:
                    if next(stack[-1], False):
                        stack.append(self._branches())
                    else:
                        stack.pop()
                if len(self._steps) == target:
                    return Plan(self._steps.copy(), devices.chosen(self._steps))
                self.proven &= not stack and not devices.doubtful
                return None
            finally:
                for branches in reversed(stack):
                    branches.close()

    def _branches(self) -> Generator[bool, None, None]:
        """Yields once for each next step, with that step taken. Being resumed means that it led nowhere."""
        bound = self._bound
        position = tuple(sorted(self._kin.item(at) for at in self._loads))
        if position in self._failed or not self._hopeful():
            return
        limits = bound.limits.copy()
        for shape in self._shapes:
            if not bound.left[shape.index]:
                continue
            member = shape.members[-bound.left[shape.index]]
            with judging(member.pod):
                fitting = CycleState(member.pod, self._context)
                for at in self._candidates(shape, fitting):
                    yield from self._step(shape, member, fitting, at)
                    if not shape.ordered and not self._forbid(shape, self._kin == self._kin[at]):
                        break
            if not (self._hopeful() if shape.ordered else self._forbid(shape, np.True_)):
                break
        bound.limits = limits
        self._failed.remember(position, True)

    def _forbid(self, shape: Shape, where: Mask | np.bool_) -> bool:
        """Whether there is still hope once no more members of a shape may go to these positions."""
        self._bound.limits[shape.index] = self._bound.limits[shape.index] * ~where
        return self._hopeful()

    def _hopeful(self) -> bool:
        return bool(len(self._steps) + self._bound.most()[0] >= self._target)

    def _candidates(self, shape: Shape, fitting: CycleState) -> list[int]:
        """One position of each kin, fullest first."""
        mask = fitting.feasible()
        for rule in fitting.searching:
            if not isinstance(rule, DynamicResources):
                rule.filter(mask)
        positions = self._bound.promising(shape, len(self._survey.members) - self._target)
        positions = positions[mask[self._rows[positions]]]
        return [int(at) for at in positions[np.sort(np.unique(self._kin[positions], return_index=True)[1])]]

    def _step(self, shape: Shape, member: Member, fitting: CycleState, at: int) -> Iterator[bool]:
        state, devices, row = self._context.state, self._survey.devices, self._rows.item(at)
        self._allowance.steps -= 1
        if (booking := self._book(member, fitting, at)) is None:
            return
        if devices.add(member, row):
            hold, kin, load = fitting.hold(booking), self._kin.item(at), self._loads.get(at, ())
            self._loads[at] = tuple(sorted((*load, shape.index)))
            key = (self._twins.item(at), self._loads[at])
            self._kin[at] = self._kin_of.setdefault(key, len(self._rows) + len(self._kin_of))
            self._steps.append((member, row))
            self._bound.note(shape, at, 1)
            with state.fork():
                state.put(keys.hold_key(hold), hold)
                yield True
            self._bound.note(shape, at, -1)
            self._steps.pop()
            self._kin[at], self._loads[at] = kin, load
            if not load:
                del self._loads[at]
        devices.remove(member, row)

    def _book(self, member: Member, fitting: CycleState, at: int) -> Assignment | None:
        """What the member takes besides devices. A member's volumes and group resources are not revisited."""
        row = self._rows.item(at)
        booking = Assignment(self._context.state.nodes.at(row))
        for rule in fitting.searching:
            if isinstance(rule, DynamicResources):
                booking.by_claim = rule.variant_on(row).by_claim
            elif rule.allocate(booking) is not None:
                if isinstance(rule, GroupResources):
                    shapes = (self._survey.shapes[index] for index in self._loads.get(at, ()))
                    rules = (other for shape in shapes for other in shape.first.fitting.searching)
                    self.proven &= not any(isinstance(other, GroupResources) for other in rules)
                return None
        if any(binding.volume for binding in booking.bindings):
            self.proven &= not any(other.pod.volumes for other in self._survey.members if other is not member)
        return booking
