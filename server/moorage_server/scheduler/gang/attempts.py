"""One greedy attempt to place a gang's members on a set of nodes, with the filters and scores that any pod gets.

`flat.py` makes attempts in each topology domain, and also uses one to turn the result of the backtracking search into
real decisions. Members of one shape are interchangeable, so once one is refused the others are not tried.

A gang is a set of pods, its members, that must be placed together. A topology domain is a set of nodes such as a rack.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.members import MemberError, MemberShape, PreparedMember
from moorage_server.scheduler.gang.search import GangPlan
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable
from moorage_server.state.records import Outcome

CLOSEST_DOMAINS = 3
"""How many domains a refusal describes."""


@dataclass(slots=True)
class GangAttempt:
    """The result of an attempt. The caller adds its holds (reserved places) to the state if it keeps it."""

    placed: dict[PreparedMember, Decision] = field(default_factory=dict)
    """In the order in which they were placed."""
    refused: dict[PreparedMember, Decision] = field(default_factory=dict)
    """Each has the refusal of the first member of its shape that did not fit."""
    reads: set[str] = field(default_factory=set)
    """The conflict keys of what the placements read. A concurrent change to one of them fails the commit."""
    in_state: bool = False
    """Whether its holds are in the state already."""

    def unused(self, mask: Mask, nodes: NodeTable) -> Mask:
        """The nodes of the mask that have none of its members."""
        return mask & ~nodes.named([decision.node for decision in self.placed.values()])

    def places(self, nodes: NodeTable) -> list[tuple[Pod, int]]:
        """Each placed pod, with the row of its node."""
        return [(member.pod, nodes.by_name[decision.node].row) for member, decision in self.placed.items()]


@dataclass(slots=True)
class Shortfall:
    """How far the members of a group got in one domain."""

    domain: str | None
    """None stands for all the nodes that are considered."""
    fitted: int
    refusal: Decision | None
    """Why the next member does not fit there, if that is known."""
    unused: Mask
    """The domain's nodes that got no member."""
    subgroup: tuple[Group, Shortfall] | None = None
    """If single members would still fit: the next subgroup, and how far it got. The refusal is then its member's."""


@dataclass(slots=True)
class GangChoice:
    """The result of searching for a gang's placement."""

    best: GangAttempt
    """The attempt that placed the most members. They may still be too few."""
    proven: bool
    """It is proven that the gang cannot be met or, if `best` meets it, that no placement has more members."""
    timed_out: bool = False
    fewest_domains: bool = True
    """It is proven that no placement has as many members in fewer domains."""
    short_group: Group | None = None
    """If the gang is not met, the group that shows best why not. None stands for the whole gang."""
    closest: list[Shortfall] = field(default_factory=list)
    """The domains of its required level in which that group came closest, best first."""


def try_placing(
    analysis: GangAnalysis, order: Sequence[PreparedMember], mask: Mask, candidates: int, plan: GangPlan | None = None
) -> GangAttempt:
    """Follow the search's plan, if there is one, and then give each other member its best node in `mask`.

    `candidates` is how many scored nodes each decision lists. Raises MemberError and OutOfTime.
    """
    result, state = GangAttempt(), analysis.context.state
    context = replace(analysis.context, reads=result.reads)
    shape_of = analysis.shape_of
    with state.fork():
        if plan is not None:
            planned = replace(context, chosen={**context.chosen, **plan.chosen})
            for member, row in plan.steps:
                place_member(member, state.nodes.named((state.nodes.at(row).name,)), planned, candidates, result)
        waiting = [member for member in order if member not in result.placed]
        refusals: dict[MemberShape, Decision] = {}
        while waiting:
            placed_before = len(result.placed)
            # The members placed in the last round may have satisfied an affinity or spread constraint.
            refusals = {shape: refusal for shape, refusal in refusals.items() if not shape.may_wait_for_others}
            for member in waiting:
                if shape_of[member] not in refusals and (
                    refusal := place_member(member, mask, context, candidates, result)
                ):
                    refusals[shape_of[member]] = refusal
            waiting = [member for member in waiting if member not in result.placed]
            if len(result.placed) == placed_before:
                break
        result.refused = {member: refusals[shape_of[member]] for member in waiting}
    return result


def place_member(
    member: PreparedMember, mask: Mask, context: Context, candidates: int, result: GangAttempt
) -> Decision | None:
    """Place the member and add it to `result`. Returns the refusal if it does not fit."""
    context.budget.check()
    decision = place(member.pod, context, mask, candidates)
    if decision.outcome is Outcome.UNDECIDED:
        raise OutOfTime
    if decision.outcome is Outcome.ERROR:
        raise MemberError(member.pod, decision.message)
    if decision.hold is None:
        return decision
    result.placed[member] = decision
    return None
