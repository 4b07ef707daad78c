"""Turns a plan, which gives members their nodes, into decisions that every plugin has checked.

A row is a node's index in the NumPy arrays. A domain is a part of the topology, such as one rack.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.attempts import GangAttempt, place_member
from moorage_server.scheduler.gang.members import PreparedMember, errors_attributed_to
from moorage_server.scheduler.gang.nested.room import Steps
from moorage_server.scheduler.gang.tree import GangTree, domain_ids
from moorage_server.state.columns import Mask


class PlanRunner:
    """Raises MemberError and OutOfTime. It puts holds in the state, so the caller runs it in a fork."""

    def __init__(self, tree: GangTree, analysis: GangAnalysis, considered: Mask, steps: Steps, candidates: int) -> None:
        self._tree, self._analysis, self._considered = tree, analysis, considered
        self._steps, self._candidates = steps, candidates
        self._rows = tree.rows_by_group((member.pod, row) for member, row in steps)
        self._was_refused = False

    def run(self) -> GangAttempt:
        """Place the planned members, or as many of them as the plugins allow. Required levels are always kept."""
        context = self._analysis.context
        with context.state.fork() as fork:
            fork.keep()
            # The scores choose among the nodes that the topology does not tell apart, unless that leaves one out.
            attempt = self._place_all(self._steps, self._same_domains, context, GangAttempt())
            if len(attempt.placed) == len(self._steps):
                return attempt
            fork.undo()
        attempt = self._place_all(self._steps, self._same_node, self._with_joint_devices(), GangAttempt())
        rest = [(member, row) for member, row in self._steps if member not in attempt.placed]
        return self._place_all(rest, self._nearest_first, context, attempt)

    def _place_all(
        self,
        steps: Steps,
        masks: Callable[[PreparedMember, int], Iterator[Mask]],
        context: Context,
        attempt: GangAttempt,
    ) -> GangAttempt:
        """A member that may be waiting for others, as with pod affinity, is tried again after them."""
        context = replace(context, reads=attempt.reads)
        while steps:
            refused = [
                (member, row)
                for member, row in steps
                if not any(self._place(member, mask, context, attempt) for mask in masks(member, row))
            ]
            waiting = [step for step in refused if self._analysis.shape_of[step[0]].may_wait_for_others]
            steps = waiting if len(refused) < len(steps) else []
        return attempt

    def _place(self, member: PreparedMember, mask: Mask, context: Context, attempt: GangAttempt) -> bool:
        # Explaining a refusal costs far more than trying twice, and after one refusal more are likely.
        if self._was_refused and not _fits(member, mask, context):
            return False
        refusal = place_member(member, mask, context, self._candidates, attempt)
        self._was_refused |= refusal is not None
        return refusal is None

    def _with_joint_devices(self) -> Context:
        """A context in which the members' devices are chosen together, so that none takes what a later one needs."""
        context, devices = self._analysis.context, self._analysis.devices
        devices.clear()
        served: Steps = []
        for member, row in self._steps:
            with errors_attributed_to(member.pod):
                if devices.add(member, row):
                    served.append((member, row))
                else:
                    devices.remove(member, row)
        return replace(context, chosen={**context.chosen, **devices.chosen(served)})

    def _groups(self, member: PreparedMember) -> tuple[Group, ...]:
        return self._tree.path[self._tree.group_of(member.pod)]

    def _same_node(self, member: PreparedMember, row: int) -> Iterator[Mask]:
        yield np.arange(len(self._considered)) == row

    def _same_domains(self, member: PreparedMember, row: int) -> Iterator[Mask]:
        groups = self._groups(member)
        mask = self._considered & self._tree.mask(groups[-1])
        narrowest = {
            group.topology[-1]
            for group in groups
            if group.topology and (group.required or group.preferred or group.ranked)
        }
        for level in narrowest:
            mask &= level.ids == level.ids[row]
        yield mask

    def _nearest_first(self, member: PreparedMember, row: int) -> Iterator[Mask]:
        """The domains that the member's group was to use, narrowest first, and then all that its levels allow."""
        groups = self._groups(member)
        mask = self._considered & self._tree.mask(groups[-1])
        for level in (group.required for group in groups if group.required):
            mask &= level.ids == level.ids[row]
        if outermost := next((group for group in groups if group.required or group.preferred), None):
            for level in reversed(outermost.topology):
                yield mask & np.isin(level.ids, list(domain_ids(level, self._rows[outermost])))
        yield mask


def _fits(member: PreparedMember, mask: Mask, context: Context) -> bool:
    context.budget.check()
    with errors_attributed_to(member.pod), suppress(Unschedulable):
        return next(CycleState(member.pod, context).assignments(mask), None) is not None
    return False
