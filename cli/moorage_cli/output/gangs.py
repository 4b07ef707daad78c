"""Prints what became of gangs, which are pods that are placed together or not at all.

A gang that was not placed gets one refusal for all its members. A domain is one block, rack or the like of a topology.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from moorage.v1.decision_pb2 import (
    OUTCOME_ERROR,
    OUTCOME_UNDECIDED,
    OUTCOME_UNSCHEDULABLE,
    REASON_CODE_GANG,
    REASON_CODE_NOT_CONSIDERED,
    BrokenGang,
    Decision,
    GangOutcome,
    NearMiss,
)
from moorage_cli.output.refusals import show_node_reasons
from moorage_cli.output.screen import BAD, DIM, GOOD, WARNING, Screen, namespaced_name
from moorage_cli.output.text import pluralize

_MAX_EXPLAINED = 5
_MAX_LISTED = 20


def without_refused_gangs(decisions: Sequence[Decision], gangs: Sequence[GangOutcome]) -> list[Decision]:
    """The decisions that the refusal of a gang does not stand for."""
    refused = {gang.name for gang in gangs if gang.name and not gang.placed}
    covered = (OUTCOME_UNSCHEDULABLE, OUTCOME_UNDECIDED)
    return [decision for decision in decisions if decision.gang not in refused or decision.outcome not in covered]


def show_gangs(screen: Screen, gangs: Sequence[GangOutcome], decisions: Sequence[Decision]) -> None:
    """Says of each gang whether it fits. Those that do not come last, and the first few are explained in full."""
    members: dict[str, list[Decision]] = defaultdict(list)
    for decision in decisions:
        members[decision.gang].append(decision)
    # The other outcomes are of groups within these gangs.
    outermost = [gang for gang in gangs if gang.name in members] or gangs
    placed = [gang for gang in outermost if gang.placed]
    refused = [gang for gang in outermost if not gang.placed]
    for gang in placed[:_MAX_LISTED]:
        _show_placed(screen, gang)
    if len(placed) > _MAX_LISTED:
        screen.line((f"And {pluralize(len(placed) - _MAX_LISTED, 'more placed gang')}: see -o json.", DIM))
    for index, gang in enumerate(refused[:_MAX_EXPLAINED]):
        if placed or index:
            screen.line()
        _show_refused(screen, gang, members[gang.name])
    if len(refused) > _MAX_EXPLAINED:
        screen.line()
        screen.line((f"And {pluralize(len(refused) - _MAX_EXPLAINED, 'more refused gang')}: see -o json.", DIM))


def show_broken_gangs(screen: Screen, broken: Sequence[BrokenGang]) -> None:
    """Names the running gangs that a plan takes below their minimum, or evicts whole."""
    if broken:
        screen.line()
    for gang in broken[:_MAX_LISTED]:
        share = f"{gang.evicted:,} of its {pluralize(gang.members, 'pod')}"
        screen.line("It ", ("breaks", WARNING), f" {gang.name}, by evicting {share}.")
    if len(broken) > _MAX_LISTED:
        screen.line((f"And {pluralize(len(broken) - _MAX_LISTED, 'more gang')}: see -o json.", DIM))


def _title(gang: GangOutcome) -> str:
    return f"The gang {gang.pod_group}" if gang.pod_group else "The gang"


def _show_placed(screen: Screen, gang: GangOutcome) -> None:
    where = f" in {gang.domain}" if gang.domain else ""
    screen.line(f"{_title(gang)} ", ("fits", GOOD), f": {pluralize(gang.fitted, 'pod')}{where}.")
    if gang.domains_used:
        used = ", ".join(f"{level.count:,} of {level.level}" for level in gang.domains_used)
        proof = "This is proven best." if gang.proven_best else "This is not proven best."
        screen.line(f"Domains used: {used}. {proof}", indent=2)


def _show_refused(screen: Screen, gang: GangOutcome, members: Sequence[Decision]) -> None:
    """The members share one explanation, which is about the next member that found no node."""
    proven = all(member.outcome not in (OUTCOME_UNDECIDED, OUTCOME_ERROR) for member in members)
    screen.line(f"{_title(gang)} ", ("does not fit", BAD) if proven else ("was not placed", WARNING), ".")
    refusal = next((member for member in members if _has_gang_reason(member)), Decision())
    has_funnel = any(reason.nodes for reason in refusal.reasons)
    # The gang's message ends with a summary of the funnel, so it is printed only in the funnel's place.
    messages = [reason.message for reason in refusal.reasons if not reason.nodes] if has_funnel else [gang.message]
    for message in filter(None, messages):
        screen.line(f"{message.rstrip('.')}.", indent=2)
    if gang.closest:
        screen.line()
        rows = [[fit.domain, f"{fit.fitted:,}", fit.lacking] for fit in gang.closest]
        screen.table(["DOMAIN", "FIT", "WHAT STOPS THE REST"], rows, indent=2)
    # The gang's own domain may be wider than that of the subgroup that falls short.
    where = f" in {gang.closest[0].domain}" if gang.closest else ""
    reasons = [
        each for each in refusal.reasons if not ((where or gang.domain) and each.code == REASON_CODE_NOT_CONSIDERED)
    ]
    shown = Decision(reasons=reasons, near_misses=_telling_misses(refusal.near_misses, members))
    show_node_reasons(screen, shown, f"What stops the next member{where}")


def _has_gang_reason(decision: Decision) -> bool:
    return any(reason.code == REASON_CODE_GANG for reason in decision.reasons)


def _telling_misses(misses: Sequence[NearMiss], members: Sequence[Decision]) -> Sequence[NearMiss]:
    """Leaves out the nodes that only the gang's own members fill. One remains, to show what a member asks for."""
    own = {namespaced_name(member.pod) for member in members}
    telling = [miss for miss in misses if not all(each.holders and own >= set(each.holders) for each in miss.failures)]
    return telling or misses[:1]
