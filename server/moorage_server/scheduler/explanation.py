"""Why no node takes a pod: a funnel that counts every node once, and the nodes that come closest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Reason
from moorage_server.plugins.base import UNRESOLVABLE, Assignment, Context, Plugin
from moorage_server.scheduler.decision import Decision, NearMiss
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.node_table import NodeState, NodeTable
from moorage_server.state.records import Outcome

NEAR_MISSES = 3
_CAUSES_IN_A_MESSAGE = 8
_HOLDERS_IN_A_MESSAGE = 3
_NO_NODES = Cause(Code.NO_NODES, "", "the cluster has no nodes")
_NOT_CONSIDERED = Cause(Code.NOT_CONSIDERED, "", "are not among those to consider")
_PASSING = frozenset(
    {
        Code.INSUFFICIENT_RESOURCE,
        Code.HOST_PORT,
        Code.VOLUME_LIMIT,
        Code.VOLUME_IN_USE,
        Code.TOPOLOGY_SPREAD,
        Code.POD_AFFINITY,
        Code.POD_ANTI_AFFINITY,
        Code.EXISTING_ANTI_AFFINITY,
    }
)
"""Failures that other pods cause. A node that has only these is nearer than one of the wrong kind."""
_SINGULAR = {"have": "has", "are": "is", "do": "does", "cannot": "cannot", "would": "would", "can": "can"}


def refusal(pod: Pod, rules: Sequence[Plugin], context: Context, considered: Mask | None) -> Decision:
    nodes = context.state.nodes
    decision = Decision(pod.meta.key, pod.meta.uid, Outcome.UNSCHEDULABLE)
    if not nodes.count:
        decision.message, decision.funnel = _NO_NODES.phrase, [(_NO_NODES, 0)]
        return decision
    pool = nodes.alive if considered is None else nodes.alive & considered
    funnel = Counter({_NOT_CONSIDERED: nodes.count - int(np.count_nonzero(pool))})
    left, distance = pool.copy(), np.zeros(nodes.size, np.float32)
    for rule in rules:
        for cause, passes in rule.checks():
            fails = ~passes
            funnel[cause] += int(np.count_nonzero(left & fails))
            left &= passes
            distance += fails * np.float32(1 if cause.code in _PASSING else UNRESOLVABLE)
        if (extra := rule.distance()) is not None:
            distance += extra
    for rule in rules:
        if rule.searches:
            for cause, count in _searched(rule, left, nodes, decision):
                funnel[cause] += count
    decision.funnel = [(cause, count) for cause, count in funnel.items() if count]
    misses = (NearMiss(node.name, _reasons(rules, node)) for node in _nearest(distance, pool, nodes))
    decision.near_misses = [miss for miss in misses if miss.reasons]
    decision.message = describe(nodes.count, decision.funnel, decision.near_misses)
    return decision


def describe(count: int, funnel: Sequence[tuple[Cause, int]], near_misses: Sequence[NearMiss] = ()) -> str:
    """Such as "5,000 nodes: 4,200 lack label pool=gpu, 800 have too little memory. Nearest is node-7: ..."."""
    shown = sorted(funnel, key=lambda step: -step[1])[:_CAUSES_IN_A_MESSAGE]
    parts = [counted(nodes, cause.phrase) for cause, nodes in funnel if (cause, nodes) in shown]
    if rest := sum(nodes for _, nodes in funnel) - sum(nodes for _, nodes in shown):
        parts.append(counted(rest, "fail for other reasons"))
    text = f"{count:,} node{'s' * (count != 1)}: {', '.join(parts)}."
    if near_misses:
        text += f" Nearest is {near_misses[0].node}: {'; '.join(map(_with_holders, near_misses[0].reasons))}."
    return text


def counted(count: int, phrase: str) -> str:
    if count == 1:
        verb, _, rest = phrase.partition(" ")
        ending = "es" if verb.endswith(("ch", "sh", "s")) else "s"
        phrase = f"{_SINGULAR.get(verb, verb + ending)} {rest.replace('their ', 'its ')}"
    return f"{count:,} {phrase}"


def _with_holders(reason: Reason) -> str:
    if not reason.holders:
        return reason.detail
    more = " and others" * (len(reason.holders) > _HOLDERS_IN_A_MESSAGE)
    return f"{reason.detail} (held by {', '.join(reason.holders[:_HOLDERS_IN_A_MESSAGE])}{more})"


def _searched(rule: Plugin, left: Mask, nodes: NodeTable, decision: Decision) -> Iterator[tuple[Cause, int]]:
    """Count and clear the rows that fail a search, asking about one row of each kind."""
    rows = left.nonzero()[0]
    kinds = rule.equivalence_classes()
    _, first, kind_of, sizes = np.unique(
        rows if kinds is None else kinds[rows], return_index=True, return_inverse=True, return_counts=True
    )
    failures: Counter[Cause] = Counter()
    passed = np.ones(len(first), np.bool_)
    for kind, (row, size) in enumerate(zip(rows[first].tolist(), sizes.tolist(), strict=True)):
        booking = Assignment(nodes.at(row))
        if (cause := rule.why_not_allocated(booking)) is not None:
            failures[cause] += size
            passed[kind] = False
            if booking.search and (decision.search is None or booking.search.steps > decision.search.steps):
                decision.search = booking.search
    left[rows] = passed[kind_of]
    return iter(sorted(failures.items(), key=lambda failure: (-failure[1], failure[0].phrase)))


def _nearest(distance: Scores, pool: Mask, nodes: NodeTable) -> list[NodeState]:
    rows = pool.nonzero()[0]
    if len(rows) > NEAR_MISSES:
        rows = rows[distance[rows] <= np.partition(distance[rows], NEAR_MISSES - 1)[NEAR_MISSES - 1]]
    nearest = rows[np.lexsort((nodes.salt[rows], distance[rows]))[:NEAR_MISSES]].tolist()
    return sorted(map(nodes.at, nearest), key=lambda node: (distance[node.row], node.name))


def _reasons(rules: Sequence[Plugin], node: NodeState) -> tuple[Reason, ...]:
    reasons: list[Reason] = []
    for rule in rules:
        # The refusal is proven already. A search that it never needed must not turn it into something else.
        try:
            reasons += rule.explain(node)
        except (OutOfTime, CannotEvaluate):
            continue
    return tuple(reasons)
