"""One try at placing members in one domain, by the rules and scores that any pod gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from moorage_server.model.budget import OutOfTime
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.members import Member, MemberError, Shape
from moorage_server.scheduler.gang.search import Plan
from moorage_server.scheduler.gang.spec import GangSpec
from moorage_server.scheduler.gang.survey import Survey
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome


@dataclass(slots=True)
class Attempt:
    """It is not in the state."""

    placed: dict[Member, Decision] = field(default_factory=dict)
    """In the order of placing."""
    refused: dict[Member, Decision] = field(default_factory=dict)
    """Each has the refusal of the first member of its shape that did not fit."""
    reads: set[str] = field(default_factory=set)
    domains: dict[GangSpec, str] = field(default_factory=dict)
    """Where the PodGroups within the gang went."""


def attempt(survey: Survey, order: Sequence[Member], mask: Mask, candidates: int, plan: Plan | None = None) -> Attempt:
    """Follow the plan, if any, and then give each other member its best node. Raises MemberError and OutOfTime."""
    result, state = Attempt(), survey.context.state
    context = replace(survey.context, reads=result.reads)
    shape_of = {member: shape for shape in survey.shapes for member in shape.members}
    with state.fork():
        if plan is not None:
            planned = replace(context, chosen={**context.chosen, **plan.chosen})
            for member, row in plan.steps:
                _place(member, state.nodes.named((state.nodes.at(row).name,)), planned, candidates, result)
        waiting = [member for member in order if member not in result.placed]
        refusals: dict[Shape, Decision] = {}
        while waiting:
            before = len(result.placed)
            refusals = {shape: refusal for shape, refusal in refusals.items() if not shape.waits}
            for member in waiting:
                if shape_of[member] not in refusals and (why := _place(member, mask, context, candidates, result)):
                    refusals[shape_of[member]] = why
            waiting = [member for member in waiting if member not in result.placed]
            if len(result.placed) == before:
                break
        result.refused = {member: refusals[shape_of[member]] for member in waiting}
    return result


def _place(member: Member, mask: Mask, context: Context, candidates: int, result: Attempt) -> Decision | None:
    """The refusal, if there is one."""
    context.budget.check()
    part, nodes = member.part, context.state.nodes
    if part is not None:
        label, value = nodes.label(part.topology_key), result.domains.get(part, part.domain)
        mask = mask & (label.ids != 0 if value is None else label.ids == label.id_of.get(value, -1))
    decision = place(member.pod, context, mask, candidates)
    if decision.outcome is Outcome.UNDECIDED:
        raise OutOfTime
    if decision.outcome is Outcome.ERROR:
        raise MemberError(member.pod, decision.message)
    if decision.hold is None:
        return decision
    result.placed[member] = decision
    if part is not None:
        result.domains[part] = nodes.by_name[decision.node].existing.meta.labels[part.topology_key]
    return None
