"""One greedy attempt to place a gang's members on a set of nodes, with the filters and scores that any pod gets.

`topology.py` makes attempts in each topology domain, and also uses one to turn the result of the backtracking search
into real decisions. Members of one shape are interchangeable, so once one is refused the others are not tried.

A gang is a set of pods, its members, that must be placed together. A topology domain is the nodes that share a value of
a label, and a subgroup is a PodGroup that keeps to a domain of its own within the gang.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.members import Member, MemberError, MemberShape
from moorage_server.scheduler.gang.search import GangPlan
from moorage_server.scheduler.gang.spec import GangSpec
from moorage_server.state.columns import Mask
from moorage_server.state.records import Outcome


@dataclass(slots=True)
class GangAttempt:
    """The result of an attempt. The caller adds its holds (reserved places) to the state if it keeps it."""

    placed: dict[Member, Decision] = field(default_factory=dict)
    """In the order in which they were placed."""
    refused: dict[Member, Decision] = field(default_factory=dict)
    """Each has the refusal of the first member of its shape that did not fit."""
    reads: set[str] = field(default_factory=set)
    """The conflict keys of what the placements read. A concurrent change to one of them fails the commit."""
    domains: dict[GangSpec, str] = field(default_factory=dict)
    """The topology domain that each PodGroup within the gang went to."""


def try_placing(
    analysis: GangAnalysis, order: Sequence[Member], mask: Mask, candidates: int, plan: GangPlan | None = None
) -> GangAttempt:
    """Follow the search's plan, if there is one, and then give each other member its best node in `mask`.

    `candidates` is how many scored nodes each decision lists. Raises MemberError and OutOfTime.
    """
    result, state = GangAttempt(), analysis.context.state
    context = replace(analysis.context, reads=result.reads)
    shape_of = {member: shape for shape in analysis.shapes for member in shape.members}
    with state.fork():
        if plan is not None:
            planned = replace(context, chosen={**context.chosen, **plan.chosen})
            for member, row in plan.steps:
                _place_member(member, state.nodes.named((state.nodes.at(row).name,)), planned, candidates, result)
        waiting = [member for member in order if member not in result.placed]
        refusals: dict[MemberShape, Decision] = {}
        while waiting:
            placed_before = len(result.placed)
            # The members placed in the last round may have satisfied an affinity or spread constraint.
            refusals = {shape: refusal for shape, refusal in refusals.items() if not shape.may_wait_for_others}
            for member in waiting:
                if shape_of[member] not in refusals and (
                    refusal := _place_member(member, mask, context, candidates, result)
                ):
                    refusals[shape_of[member]] = refusal
            waiting = [member for member in waiting if member not in result.placed]
            if len(result.placed) == placed_before:
                break
        result.refused = {member: refusals[shape_of[member]] for member in waiting}
    return result


def _place_member(
    member: Member, mask: Mask, context: Context, candidates: int, result: GangAttempt
) -> Decision | None:
    """Place the member and add it to `result`. Returns the refusal if it does not fit."""
    context.budget.check()
    subgroup, nodes = member.subgroup, context.state.nodes
    if subgroup is not None:
        label, value = nodes.label(subgroup.topology_key), result.domains.get(subgroup, subgroup.domain)
        # A label id of 0 means that the node lacks the label. No node has id -1, so an unknown value matches none.
        mask = mask & (label.ids != 0 if value is None else label.ids == label.id_of.get(value, -1))
    decision = place(member.pod, context, mask, candidates)
    if decision.outcome is Outcome.UNDECIDED:
        raise OutOfTime
    if decision.outcome is Outcome.ERROR:
        raise MemberError(member.pod, decision.message)
    if decision.hold is None:
        return decision
    result.placed[member] = decision
    if subgroup is not None:
        result.domains[subgroup] = nodes.by_name[decision.node].existing.meta.labels[subgroup.topology_key]
    return None
