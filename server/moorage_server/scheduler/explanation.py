"""Explains why a pod fits on no node.

The explanation has two parts. The funnel counts each node once, under the first cause that rules it out, like
kube-scheduler's "0/5 nodes are available" message. Where that cause is a lack of one resource, it also names the others
that those nodes lack. The near misses are the few nodes that come closest, each with every way in which it fails.

Closeness is a distance that grows with each check that the node fails. Holders are the pods that use what the refused
pod needs. A row is a node's index in the NumPy arrays, and a mask has one boolean for each row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Reason
from moorage_server.model.resources import PODS
from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import UNRESOLVABLE, Assignment, Context, Plugin
from moorage_server.scheduler.decision import Decision, NearMiss
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.node_table import NodeState, NodeTable
from moorage_server.state.records import Outcome

NEAR_MISSES = 3
_MAX_CAUSES_SHOWN = 8
_MAX_HOLDERS_SHOWN = 3
_MAX_EXTRA_SEARCHES = 64
_NO_NODES = Cause(CauseCode.NO_NODES, "", "the cluster has no nodes")
_NOT_CONSIDERED = Cause(CauseCode.NOT_CONSIDERED, "", "are not among those to consider")
_CAUSED_BY_OTHER_PODS = frozenset(
    {
        CauseCode.INSUFFICIENT_RESOURCE,
        CauseCode.HOST_PORT,
        CauseCode.VOLUME_LIMIT,
        CauseCode.VOLUME_IN_USE,
        CauseCode.TOPOLOGY_SPREAD,
        CauseCode.POD_AFFINITY,
        CauseCode.POD_ANTI_AFFINITY,
        CauseCode.EXISTING_ANTI_AFFINITY,
    }
)
"""A node that fails only in these ways is nearer to fitting than one that would fail even if it were empty."""
_SINGULAR = {"have": "has", "are": "is", "do": "does", "cannot": "cannot", "would": "would", "can": "can"}


def refusal(pod: Pod, plugins: Sequence[Plugin], context: Context, considered: Mask | None) -> Decision:
    """The UNSCHEDULABLE decision for a pod that these plugins have rejected on every considered node."""
    nodes = context.state.nodes
    decision = Decision(pod.meta.key, pod.meta.uid, Outcome.UNSCHEDULABLE)
    if not nodes.count:
        decision.message, decision.funnel = _NO_NODES.phrase, [(_NO_NODES, 0)]
        return decision
    candidates = nodes.alive if considered is None else nodes.alive & considered
    funnel = Counter({_NOT_CONSIDERED: nodes.count - int(np.count_nonzero(candidates))})
    remaining, distance = candidates.copy(), np.zeros(nodes.size, np.float32)
    # For each resource, the rows that lack it. For each such cause, the rows that are counted under it.
    lacking: dict[str, Mask] = {}
    counted_rows: dict[Cause, Mask] = {}
    for plugin in plugins:
        for cause, passes in plugin.checks():
            fails = ~passes
            ruled_out = remaining & fails
            funnel[cause] += int(np.count_nonzero(ruled_out))
            if cause.code is CauseCode.INSUFFICIENT_RESOURCE:
                lacking[cause.subject] = fails | lacking.get(cause.subject, False)
                counted_rows[cause] = ruled_out | counted_rows.get(cause, False)
            remaining &= passes
            distance += fails * np.float32(1 if cause.code in _CAUSED_BY_OTHER_PODS else UNRESOLVABLE)
        if (extra := plugin.distance()) is not None:
            distance += extra
    for plugin in plugins:
        if plugin.searches:
            for cause, count in _count_search_failures(plugin, remaining, nodes, decision):
                funnel[cause] += count
    misses = (NearMiss(node.name, _reasons(plugins, node)) for node in _nearest(distance, candidates, nodes))
    decision.near_misses = [miss for miss in misses if miss.reasons]
    fuller = {
        cause: _with_other_shortages(cause, rows, lacking, plugins, nodes)
        for cause, rows in counted_rows.items()
        if funnel[cause]
    }
    decision.funnel = [(fuller.get(cause, cause), count) for cause, count in funnel.items() if count]
    decision.message = describe(nodes.count, decision.funnel, decision.near_misses)
    return decision


def describe(count: int, funnel: Sequence[tuple[Cause, int]], near_misses: Sequence[NearMiss] = ()) -> str:
    """A refusal as one line, such as "5,000 nodes: 4,200 lack label pool=gpu, 800 have too little memory"."""
    shown = sorted(funnel, key=lambda step: -step[1])[:_MAX_CAUSES_SHOWN]
    parts = [counted(nodes, cause.phrase) for cause, nodes in funnel if (cause, nodes) in shown]
    if rest := sum(nodes for _, nodes in funnel) - sum(nodes for _, nodes in shown):
        parts.append(counted(rest, "fail for other reasons"))
    noun = "node" if count == 1 else "nodes"
    text = f"{count:,} {noun}: {', '.join(parts)}."
    if near_misses:
        text += f" Nearest is {near_misses[0].node}: {'; '.join(map(_with_holders, near_misses[0].reasons))}."
    return text


def counted(count: int, phrase: str) -> str:
    """Put a count before a plural phrase, and make its verb singular for a count of one: "1 lacks label a=b"."""
    if count == 1:
        verb, _, rest = phrase.partition(" ")
        ending = "es" if verb.endswith(("ch", "sh", "s")) else "s"
        phrase = f"{_SINGULAR.get(verb, verb + ending)} {rest.replace('their ', 'its ')}"
    return f"{count:,} {phrase}"


def _with_other_shortages(
    cause: Cause, rows: Mask, lacking: Mapping[str, Mask], plugins: Sequence[Plugin], nodes: NodeTable
) -> Cause:
    """The cause, with what else its rows lack: "have too little cpu (also too little nvidia.com/gpu on 2)"."""
    shortages = {f"too little {name}": fails for name, fails in lacking.items() if name not in (cause.subject, PODS)}
    shortages["too few suitable devices"] = _rows_short_of_devices(plugins, rows, nodes)
    total, parts = np.count_nonzero(rows), []
    for words, fails in shortages.items():
        if count := np.count_nonzero(rows & fails):
            parts.append(words if count == total else f"{words} on {count:,}")
    return Cause(cause.code, cause.subject, f"{cause.phrase} (also {', '.join(parts)})") if parts else cause


def _rows_short_of_devices(plugins: Sequence[Plugin], rows: Mask, nodes: NodeTable) -> Mask:
    """Those of the rows that lack the devices for the pod's claims. None of them if that takes too many searches."""
    short = np.zeros_like(rows)
    for plugin in plugins:
        # The refusal is proven already, so a search that fails here must not change the answer.
        with suppress(OutOfTime, CannotEvaluate):
            if not plugin.searches or (classes := plugin.equivalence_classes()) is None:
                continue
            passing = rows.copy()
            for _, passes in plugin.checks():
                passing &= passes
            _, first = np.unique(classes[passing], return_index=True)
            if len(first) > _MAX_EXTRA_SEARCHES:
                continue
            failed = [
                classes[row]
                for row in passing.nonzero()[0][first].tolist()
                if (cause := plugin.why_not_allocated(Assignment(nodes.at(row)))) and cause.code is CauseCode.DEVICES
            ]
            short |= passing & np.isin(classes, failed)
    return short


def _with_holders(reason: Reason) -> str:
    if not reason.holders:
        return reason.detail
    more = " and others" if len(reason.holders) > _MAX_HOLDERS_SHOWN else ""
    return f"{reason.detail} (held by {', '.join(reason.holders[:_MAX_HOLDERS_SHOWN])}{more})"


def _count_search_failures(
    plugin: Plugin, remaining: Mask, nodes: NodeTable, decision: Decision
) -> Iterator[tuple[Cause, int]]:
    """Count by cause, and clear from `remaining`, the rows on which a plugin cannot allocate.

    Rows on which the plugin would get the same result form an equivalence class, and only one of each is searched. The
    statistics of the longest search go into the decision.
    """
    rows = remaining.nonzero()[0]
    classes = plugin.equivalence_classes()
    _, first, class_of_row, sizes = np.unique(
        rows if classes is None else classes[rows], return_index=True, return_inverse=True, return_counts=True
    )
    failures: Counter[Cause] = Counter()
    passed = np.ones(len(first), np.bool_)
    for number, (row, size) in enumerate(zip(rows[first].tolist(), sizes.tolist(), strict=True)):
        assignment = Assignment(nodes.at(row))
        if (cause := plugin.why_not_allocated(assignment)) is not None:
            failures[cause] += size
            passed[number] = False
            if assignment.search and (decision.search is None or assignment.search.steps > decision.search.steps):
                decision.search = assignment.search
    remaining[rows] = passed[class_of_row]
    return iter(sorted(failures.items(), key=lambda failure: (-failure[1], failure[0].phrase)))


def _nearest(distance: Scores, candidates: Mask, nodes: NodeTable) -> list[NodeState]:
    """The nodes with the smallest distance. Ties are broken by a hash of the name, so that all servers agree."""
    rows = candidates.nonzero()[0]
    # Keep only the rows that are as near as the last of the nearest few, to avoid sorting every node.
    if len(rows) > NEAR_MISSES:
        rows = rows[distance[rows] <= np.partition(distance[rows], NEAR_MISSES - 1)[NEAR_MISSES - 1]]
    nearest = rows[np.lexsort((nodes.name_hashes[rows], distance[rows]))[:NEAR_MISSES]].tolist()
    return sorted(map(nodes.at, nearest), key=lambda node: (distance[node.row], node.name))


def _reasons(plugins: Sequence[Plugin], node: NodeState) -> tuple[Reason, ...]:
    reasons: list[Reason] = []
    for plugin in plugins:
        # The refusal is proven already, so a search that fails while explaining it must not change the answer.
        try:
            reasons += plugin.explain(node)
        except (OutOfTime, CannotEvaluate):
            continue
    return tuple(reasons)
