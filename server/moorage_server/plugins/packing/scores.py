"""The parts that the packing policies give a node's score. Together they span 0 to 100."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.policy import Policy
from moorage_server.model.resources import without
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.dra.plugin import DynamicResources, Variant
from moorage_server.plugins.packing import extended_resources as extended
from moorage_server.plugins.packing import group_resources as grouped
from moorage_server.plugins.packing.claimed_devices import ClaimedDevices
from moorage_server.plugins.packing.fragmentation import Rows, loss
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.pod_mix import PodMix, extended_among, running_groups
from moorage_server.plugins.packing.unit_catalogue import WHOLE
from moorage_server.state.columns import Mask, Scores

MOST_SHAPES = 48
MOST_GROUP_SHAPES = 8

_DEVICES_WEIGHT = 0.7
_IDLE_WEIGHT = 0.75
_FRAGMENTATION_WEIGHT = 0.99
_SPLIT_WEIGHT = 0.51
"""Over half, so that it outweighs all the rest."""


def packing_parts(
    pod: Pod, rules: Sequence[Plugin], feasible: Mask, fullness: Scores, context: Context
) -> list[tuple[str, Scores]]:
    """`fullness` is that of CPU and memory. Also tells the pod's device rule which devices to try first."""
    parts = [("pack", fullness)]
    if not feasible.any():
        return parts
    survey = _Survey(pod, feasible, context)
    rule = next((rule for rule in rules if isinstance(rule, DynamicResources)), None)
    for variant in rule.variants if rule is not None else (None,):
        rows = (feasible if variant is None or variant.rows is None else feasible & variant.rows).nonzero()[0]
        if len(rows):
            survey.cover(variant, rows)

    if survey.fullness.any():
        parts = _joined(parts, "pack-devices", _DEVICES_WEIGHT, survey.fullness)
    elif (
        rule is None
        and not running_groups(pod)
        and (idle := context.state.index(PackingIndex).data().idle() * feasible).any()
    ):
        parts = _joined(parts, "no-idle-devices", _IDLE_WEIGHT, WHOLE / (WHOLE + idle))
    if survey.mix is not None and (least := survey.loss.min()) < np.inf:
        parts = _joined(parts, "least-fragmentation", _FRAGMENTATION_WEIGHT, 1 / (1 + (survey.loss - least)))
    counts = survey.broken[survey.broken >= 0]
    if len(counts) and counts.min() < counts.max():
        parts = _joined(parts, "split-devices-first", _SPLIT_WEIGHT, survey.broken == counts.min())
    return parts


def _joined(
    parts: list[tuple[str, Scores]], name: str, weight: float, merit: np.typing.ArrayLike
) -> list[tuple[str, Scores]]:
    """A new part, from a merit between 0 and 1. It takes its weight from the others."""
    part = np.multiply(merit, 100 * weight).astype(np.float32)
    return [(name, part), *[(other, scores * np.float32(1 - weight)) for other, scores in parts]]


class _Survey:
    """What the pod would do to the devices of each row."""

    def __init__(self, pod: Pod, feasible: Mask, context: Context) -> None:
        self._pod, self._context = pod, context
        self.fullness = np.zeros(len(feasible))
        self.loss = np.full(len(feasible), np.inf)
        self.broken = np.full(len(feasible), -1)
        self.mix: PodMix | None = None
        """Set if there is anything to learn from."""
        if context.policy is Policy.LEAST_FRAGMENTATION:
            mix = context.state.index(PackingIndex).data().mix()
            self.mix = mix if mix.claimed or mix.extended or mix.grouped else None

    def cover(self, variant: Variant | None, rows: Rows) -> None:
        pod, context, mix = self._pod, self._context, self.mix
        requests = pod.requests if variant is None else without(pod.requests, variant.by_claim)
        demand, counted = variant.demand if variant else None, extended_among(requests)
        shapes = mix.claimed.commonest(MOST_SHAPES) if mix else []
        outlooks = []
        if counted:
            self.fullness[rows] = extended.fullness(counted, rows, context.state)
        if demand or shapes:
            claimed = ClaimedDevices(demand, shapes, rows, context)
            if not (served := claimed.served()).any():
                return
            if variant is not None and demand:
                self.fullness[rows] = claimed.fullness() * served
                self.broken[rows] = np.where(served, claimed.broken(shares=mix is None), -1)
                variant.preferred = claimed.preferred if shapes else None
            rows = rows[served]
            if shapes:
                outlooks.append(claimed.outlook(served))
        if mix is None:
            return
        if mix.extended:
            outlooks += extended.outlooks(counted, mix.extended.commonest(MOST_SHAPES), rows, context.state)
        if mix.grouped:
            outlooks.append(
                grouped.outlook(running_groups(pod), mix.grouped.commonest(MOST_GROUP_SHAPES), rows, context)
            )
        amounts = dict(requests)
        self.loss[rows] = loss(outlooks, rows, amounts.get("cpu", 0), amounts.get("memory", 0), context.state)
