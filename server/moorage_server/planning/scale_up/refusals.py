"""Why no template helps a pod."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Reason, Unschedulable
from moorage_server.planning.scale_up import open_labels as narrowing
from moorage_server.planning.scale_up.catalogue import build_samples
from moorage_server.planning.scale_up.draft import Draft
from moorage_server.planning.scale_up.shapes import Shape
from moorage_server.planning.scale_up.templates import Blueprint
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.node_table import NodeState

_LABEL_CODES = (Code.NODE_SELECTOR, Code.NODE_AFFINITY)
_GANG = Reason(Cause(Code.GANG, "", "would not let the gang fit"), "the pod would fit, but its gang would not")
_CROWDED = Reason(
    Cause(Code.TOPOLOGY_SPREAD, "", "would not suit the other pods"),
    "the pod would fit, but no order was found in which it and the other pods all do",
)


@dataclass(frozen=True, slots=True)
class Refusal:
    pods: Sequence[Pod]
    reasons: Mapping[str, Sequence[Reason]]
    """By template."""


def refusals(draft: Draft, pods: Sequence[Pod], in_gangs: Collection[str]) -> list[Refusal]:
    alike: dict[Shape, list[Pod]] = {}
    for pod in pods:
        alike.setdefault(draft.shapes[pod.meta.key], []).append(pod)
    if not alike:
        return []
    offers: dict[Blueprint, list[int]] = {}
    for offer, design in enumerate(draft.catalogue.designs):
        offers.setdefault(design.blueprint, []).append(offer)
    with draft.context.state.fork():
        samples = build_samples(draft.catalogue.designs, draft.context)
        return [
            Refusal(members, _reasons(draft, shape, offers, samples, members[0].meta.key in in_gangs))
            for shape, members in alike.items()
        ]


def _reasons(
    draft: Draft, shape: Shape, offers: Mapping[Blueprint, list[int]], samples: Sequence[NodeState], in_gang: bool
) -> dict[str, Sequence[Reason]]:
    draft.context.budget.next_search()
    try:
        fitting = CycleState(shape.pod, draft.context)
    except (Unschedulable, CannotEvaluate, OutOfTime) as error:
        return {blueprint.template.name: [_from_error(error)] for blueprint in offers}
    spare, reasons = draft.spare(), dict[str, Sequence[Reason]]()
    for family, (blueprint, own) in enumerate(offers.items()):
        suited = [offer for offer in own if draft.catalogue.allowed[offer, shape.index]] or own
        found = min((_check(fitting, samples[offer]) for offer in suited), key=len)
        if blueprint.open_keys and (mismatches := narrowing.mismatches(shape, blueprint)):
            found = [each for each in found if each.cause.code not in _LABEL_CODES]
            found += [Reason(Cause(Code.NODE_AFFINITY, each.wanted.key, str(each)), str(each)) for each in mismatches]
        if not found and spare[family] <= 0:
            detail = f"the template is at its limit of {blueprint.template.max_count} new nodes"
            found = [Reason(Cause(Code.NOT_CONSIDERED, "max_count", detail), detail)]
        reasons[blueprint.template.name] = found or [_GANG if in_gang else _CROWDED]
    return reasons


def _check(fitting: CycleState, sample: NodeState) -> list[Reason]:
    try:
        return fitting.explain(sample)
    except (CannotEvaluate, OutOfTime) as error:
        return [_from_error(error)]


def _from_error(error: Exception) -> Reason:
    detail = str(error) or "the search ran out of time"
    return Reason(error.cause if isinstance(error, Unschedulable) else Cause(Code.DEVICES, "", detail), detail)
