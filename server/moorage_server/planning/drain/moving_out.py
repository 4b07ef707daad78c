"""Plans where the pods of some nodes go, and adds a blocker (a reason against the drain) for each that has no place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from moorage_server.model.nodes import Node
from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import CauseCode
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.destinations import EmptyNodes, close, empty_among
from moorage_server.planning.drain.eviction_rules import Blocker, BlockerCode
from moorage_server.planning.drain.gang_moves import gang_blockers, gangs_of_replacements, move_pods
from moorage_server.planning.drain.moves import Move
from moorage_server.planning.drain.node_drain import NodeDrain
from moorage_server.planning.drain.remove_nodes import remove_nodes, still_cordoned
from moorage_server.plugins.base import Context
from moorage_server.scheduler import explanation
from moorage_server.scheduler.decision import Decision
from moorage_server.state.records import Outcome

_MAX_RETRIED_MOVES = 2000
"""Limits the work of looking for a plan that fills fewer empty nodes."""


@dataclass(slots=True)
class _Attempt:
    nodes: list[NodeDrain]
    """Copies of the drained nodes, with only the blockers that this attempt met."""
    moves: list[Move]

    @property
    def places_all(self) -> bool:
        return all(blocker.code is not BlockerCode.NO_PLACE for node in self.nodes for blocker in node.blockers)

    @property
    def destinations(self) -> set[str]:
        return {move.decision.node for move in self.moves}


def plan_moves(
    nodes: Sequence[NodeDrain],
    waived: Collection[BlockerCode],
    empty_nodes: EmptyNodes,
    context: Context,
    *,
    exhaustive: bool = False,
    hints: Mapping[str, str] | None = None,
) -> list[Move]:
    """Like `move_out`, but it spares empty nodes, and leaves the state as it was."""
    state, packing = context.state, replace(context, policy=Policy.PACK)

    def attempt(closed: Collection[str], scoring: Context, *, searching: bool = False) -> _Attempt:
        copies = [replace(node, verdict=Verdict.POSSIBLE, blockers=[]) for node in nodes]
        with state.fork():
            close(closed, state)
            return _Attempt(copies, move_out(copies, waived, scoring, exhaustive=searching, hints=hints))

    # The first attempt may use any node, so that a refusal gives the real reasons.
    best = attempt((), context, searching=exhaustive)
    if empty_nodes is not EmptyNodes.ANY and best.places_all and (filled := empty_among(best.destinations, state)):
        empty = set(empty_among(state.objects(Node), state)).difference(node.name for node in nodes)
        without = attempt(empty, context, searching=exhaustive)
        if without.places_all:
            best = without
        elif empty_nodes is EmptyNodes.NEVER:
            best = without
            for node in best.nodes:
                node.blockers = [needing_empty_node(blocker, filled[0]) for blocker in node.blockers]
        else:
            best = _fill_fewest(best, empty, lambda closed: attempt(closed, packing))
    for node, result in zip(nodes, best.nodes, strict=True):
        for blocker in result.blockers:
            node.block(blocker, result.verdict)
    return best.moves


def _fill_fewest(best: _Attempt, empty: set[str], attempt: Callable[[set[str]], _Attempt]) -> _Attempt:
    """Pack tightly, and then try to do without each empty node that was filled, the one with fewest pods first."""
    if (packed := attempt(set())).places_all and len(packed.destinations & empty) < len(best.destinations & empty):
        best = packed
    pods = Counter(move.decision.node for move in best.moves if move.decision.node in empty)
    for name in sorted(pods, key=lambda name: (pods[name], name))[: _MAX_RETRIED_MOVES // len(best.moves)]:
        others = (best.destinations & empty) - {name}
        if others and name in best.destinations and (fewer := attempt(empty - others)).places_all:
            best = fewer
    return best


def needing_empty_node(blocker: Blocker, example: str) -> Blocker:
    """Reword a refusal that was made while the empty nodes were closed, since it would call them full."""
    if blocker.code is not BlockerCode.NO_PLACE:
        return blocker
    message = f"no node in use can take it, and empty nodes such as {example} are not filled"
    return replace(blocker, subject=example, message=message, refusal=None)


def move_out(
    nodes: Sequence[NodeDrain],
    waived: Collection[BlockerCode],
    context: Context,
    *,
    exhaustive: bool = False,
    hints: Mapping[str, str] | None = None,
) -> list[Move]:
    """Remove the nodes from the state and place their pods again. Adds blockers to the nodes, and returns the moves."""
    by_name = {node.name: node for node in nodes}
    removed = remove_nodes([context.state.nodes.by_name[name] for name in by_name], waived, context)
    for name, blocker in removed.blockers:
        by_name[name].block(blocker)
    with still_cordoned(removed, context.state):
        gangs = list(gangs_of_replacements(removed, context))
        for blocker in () if BlockerCode.GANG in waived else gang_blockers(gangs, removed, context):
            assert blocker.pod is not None
            by_name[removed.moved_for[blocker.pod.meta.key]].block(blocker)
        relocation = move_pods(removed, gangs, context, exhaustive=exhaustive, hints=hints or {})
    for pod, decision in relocation.refused:
        if (origin := removed.origins.get(pod.meta.key)) is None:
            continue
        _drop_near_misses(decision, by_name)
        verdict = relocation.verdict if decision.outcome is Outcome.UNSCHEDULABLE else Verdict.UNDECIDED
        blocker = Blocker(BlockerCode.NO_PLACE, origin.pod, "", decision.message, decision)
        by_name[removed.moved_for[pod.meta.key]].block(blocker, verdict)
    placed = (each for each in relocation.placed if each.key in removed.origins)
    return [Move(removed.origins[each.key], each, removed.gpus[each.key]) for each in placed]


def _drop_near_misses(decision: Decision, drained: Collection[str]) -> None:
    """A drained node is in the state only as a topology spread domain, so it is not a near miss."""
    if any(miss.node in drained for miss in decision.near_misses):
        decision.near_misses = [miss for miss in decision.near_misses if miss.node not in drained]
        if all(cause.code is not CauseCode.GANG for cause, _ in decision.funnel):
            node_count = sum(count for _, count in decision.funnel)
            decision.message = explanation.describe(node_count, decision.funnel, decision.near_misses)
