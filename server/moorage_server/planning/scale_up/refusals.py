"""Explains, template by template, why a scale-up plan adds no node for a pod.

It builds a sample node of every template in a fork of the cluster's state, and asks the scheduler's plugins why the pod
does not fit it. Equivalent pods (those of one *shape*) share an explanation.

A *template* describes nodes that can be added. The *draft* is the plan so far: nodes and pods added to the in-memory
cluster state, which can be undone. A fork is a set of tentative changes to the in-memory cluster state, which can be
undone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Reason, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.planning.scale_up.draft import DraftPlan, PendingGang
from moorage_server.planning.scale_up.node_types import build_samples
from moorage_server.planning.scale_up.nodes.templates import ResolvedTemplate
from moorage_server.planning.scale_up.open_labels import label_mismatches
from moorage_server.planning.scale_up.shapes import PendingShape
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.node_table import NodeState

_LABEL_CODES = (CauseCode.NODE_SELECTOR, CauseCode.NODE_AFFINITY)
_CONFLICTS_WITH_OTHER_PODS = Reason(
    Cause(CauseCode.TOPOLOGY_SPREAD, "", "would not suit the other pods"),
    "the pod would fit, but no order was found in which it and the other pods all do",
)


@dataclass(frozen=True, slots=True)
class ScaleUpRefusal:
    """Equivalent pods that got no node."""

    pods: Sequence[Pod]
    reasons: Mapping[str, Sequence[Reason]]
    """Why each template does not help them, by template name."""


def explain_refusals(draft: DraftPlan, pods: Sequence[Pod], gangs: Sequence[PendingGang]) -> list[ScaleUpRefusal]:
    """`pods` are those that the draft could not place."""
    if not pods:
        return []
    gang_of = {pod.meta.key: gang for gang in gangs for pod in gang.waiting}
    # The reasons of a gang that cannot use some node types, or any, are its own, since they name it.
    alike: dict[tuple[PendingShape, PendingGang | None], list[Pod]] = defaultdict(list)
    for pod in pods:
        gang = gang_of.get(pod.meta.key)
        has_own_reasons = gang and (gang.unknown_levels or gang.group.impossible_because)
        alike[draft.shape_of(pod), gang if has_own_reasons else None].append(pod)
    types_by_template: dict[ResolvedTemplate, list[int]] = defaultdict(list)
    for node_type, variant in enumerate(draft.node_types.variants):
        types_by_template[variant.template].append(node_type)
    refusals = []
    with draft.context.state.fork():
        samples = build_samples(draft.node_types.variants, draft.context)
        for (shape, gang), refused in alike.items():
            reasons = _reasons_by_template(draft, shape, types_by_template, samples)
            for template, node_types in types_by_template.items():
                if gang and (problem := _gang_problem(gang, node_types)):
                    reasons[template.spec.name].append(
                        Reason(Cause(CauseCode.GANG, gang.group.pod_group, problem), problem)
                    )
                if not reasons[template.spec.name]:
                    in_gang = refused[0].meta.key in gang_of
                    reasons[template.spec.name].append(
                        _gang_does_not_fit(draft, node_types[0]) if in_gang else _CONFLICTS_WITH_OTHER_PODS
                    )
            refusals.append(ScaleUpRefusal(refused, reasons))
    return refusals


def _gang_does_not_fit(draft: DraftPlan, node_type: int) -> Reason:
    limits = [each.text for each in draft.node_types.shared_limits if each.use.get(node_type)]
    within = f" within {' and '.join(limits)}" if limits else ""
    cause = Cause(CauseCode.GANG, "", "would not let the gang fit")
    return Reason(cause, f"the pod would fit, but its gang would not{within}")


def _limits_reached(draft: DraftPlan, template: ResolvedTemplate, node_types: Sequence[int]) -> list[Reason]:
    """Empty if another node of one of these types may be added."""
    if draft.below_limit()[node_types].any():
        return []
    problem, remaining, details = draft.node_types.problem, draft.remaining_limits(), {}
    for index, limit in enumerate(draft.node_types.shared_limits):
        if problem.shared_use[node_types[0], index] > remaining[index]:
            details[f"another node would pass {limit.text}"] = limit.field_name
    if not details or (remaining[problem.node_group[node_types[0]]] <= 0 and template.spec.pool is None):
        details = {f"the template is at its limit of {template.spec.max_count} new nodes": "max_count"}
    return [Reason(Cause(CauseCode.NOT_CONSIDERED, name, detail), detail) for detail, name in details.items()]


def _gang_problem(gang: PendingGang, node_types: Sequence[int]) -> str:
    """Why the gang can use no node of these types, however much room it has. Empty if it can."""
    if all(each in gang.unknown_levels for each in node_types):
        return gang.unknown_levels[node_types[0]]
    return gang.group.impossible_because


def _reasons_by_template(
    draft: DraftPlan,
    shape: PendingShape,
    types_by_template: Mapping[ResolvedTemplate, list[int]],
    samples: Sequence[NodeState],
) -> dict[str, list[Reason]]:
    """The list is empty for a template that allows another node, on which one such pod would fit."""
    draft.context.budget.next_search()
    try:
        cycle = CycleState(shape.pod, draft.context)
    except (Unschedulable, CannotEvaluate, OutOfTime) as error:
        return {template.spec.name: [_reason_from(error)] for template in types_by_template}
    by_template = {}
    for template, node_types in types_by_template.items():
        # A template has a node type for each choice of its open labels. Report on the one that comes closest.
        allowed = [node_type for node_type in node_types if draft.node_types.allowed[node_type, shape.index]]
        reasons = min((_explain(cycle, samples[node_type]) for node_type in allowed or node_types), key=len)
        if template.open_keys and (mismatches := label_mismatches(shape, template)):
            # Describe all the values that the template offers, instead of those that the sample happens to have.
            reasons = [reason for reason in reasons if reason.cause.code not in _LABEL_CODES]
            for mismatch in mismatches:
                reasons.append(
                    Reason(Cause(CauseCode.NODE_AFFINITY, mismatch.wanted.key, str(mismatch)), str(mismatch))
                )
        by_template[template.spec.name] = reasons or _limits_reached(draft, template, node_types)
    return by_template


def _explain(cycle: CycleState, sample: NodeState) -> list[Reason]:
    try:
        return cycle.explain(sample)
    except (CannotEvaluate, OutOfTime) as error:
        return [_reason_from(error)]


def _reason_from(error: Exception) -> Reason:
    detail = str(error) or "the search ran out of time"
    return Reason(error.cause if isinstance(error, Unschedulable) else Cause(CauseCode.DEVICES, "", detail), detail)
