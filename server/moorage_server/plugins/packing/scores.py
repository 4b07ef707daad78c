"""Scores nodes for the policies PACK and LEAST_FRAGMENTATION. The scheduler calls `packing_parts` for each pod.

The score is a sum of named parts, which together span 0 to 100. From the least to the most important, they prefer:

- pack: the node whose CPU and memory are fullest.
- pack-devices: the node whose devices would be fullest.
- no-idle-devices: for a pod that uses no devices, a node that has no free ones.
- least-fragmentation (that policy only): the node that loses the least device capacity that would be useful to the pod
  mix, which is the cluster's pods counted by their device requests.
- split-devices-first: the node on which the pod starts to use the fewest untouched devices without filling them.

A part that does not apply is left out. Arrays have one row for each node.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.resources import without
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.dra.plugin import ClaimVariant, DynamicResources
from moorage_server.plugins.packing import extended_resources, group_resources
from moorage_server.plugins.packing.claimed_devices import ClaimedDevices
from moorage_server.plugins.packing.fragmentation import Rows, value_lost
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.pod_mix import PodMix, extended_requests, group_requests
from moorage_server.plugins.packing.unit_catalogue import UNIT_CAPACITY
from moorage_server.state.columns import Mask, Scores

# Only this many of the most common requests in the pod mix are considered.
MAX_SHAPES = 48
MAX_GROUP_SHAPES = 8

# The fraction of the score that each part takes when it is added. The earlier parts share the rest.
_DEVICES_WEIGHT = 0.7
_IDLE_WEIGHT = 0.75
_FRAGMENTATION_WEIGHT = 0.99
_SPLIT_WEIGHT = 0.51
"""More than half, so that this part outweighs all the others together."""


def packing_parts(
    pod: Pod, plugins: Sequence[Plugin], feasible: Mask, fullness: Scores, context: Context
) -> list[tuple[str, Scores]]:
    """The parts of each node's score. `fullness` is that of CPU and memory, from 0 to 100.

    As a side effect, it tells the DRA plugin which devices to try first.
    """
    parts = [("pack", fullness)]
    if not feasible.any():
        return parts
    estimates = _DeviceEstimates(pod, feasible, context)
    dra = next((dra for dra in plugins if isinstance(dra, DynamicResources)), None)
    # A pod's claims can differ between nodes, where DRA provides an extended resource on only some of them.
    variants = (None,) if dra is None else dra.variants
    for variant in variants:
        mask = feasible if variant is None or variant.rows is None else feasible & variant.rows
        rows = np.flatnonzero(mask)
        if len(rows):
            estimates.estimate_rows(variant, rows)

    if estimates.fullness.any():
        parts = _with_part(parts, "pack-devices", _DEVICES_WEIGHT, estimates.fullness)
    elif dra is None and not group_requests(pod):
        idle = context.state.index(PackingIndex).data().idle() * feasible
        if idle.any():
            parts = _with_part(parts, "no-idle-devices", _IDLE_WEIGHT, UNIT_CAPACITY / (UNIT_CAPACITY + idle))
    if estimates.mix is not None and (least := estimates.value_lost.min()) < np.inf:
        parts = _with_part(
            parts, "least-fragmentation", _FRAGMENTATION_WEIGHT, 1 / (1 + (estimates.value_lost - least))
        )
    counts = estimates.newly_split[estimates.newly_split >= 0]
    # The part is left out if it would be the same for every node that has an estimate.
    if len(counts) and counts.min() < counts.max():
        parts = _with_part(parts, "split-devices-first", _SPLIT_WEIGHT, estimates.newly_split == counts.min())
    return parts


def _with_part(
    parts: list[tuple[str, Scores]], name: str, weight: float, values: np.typing.ArrayLike
) -> list[tuple[str, Scores]]:
    """Add a part made from values between 0 and 1, and scale the others down so that the total still spans 0 to 100."""
    part = np.multiply(values, 100 * weight).astype(np.float32)
    return [(name, part), *[(other, scores * np.float32(1 - weight)) for other, scores in parts]]


class _DeviceEstimates:
    """What placing the pod would do to the devices of each node. `estimate_rows` fills in the arrays."""

    def __init__(self, pod: Pod, feasible: Mask, context: Context) -> None:
        self._pod, self._context = pod, context
        self.fullness = np.zeros(len(feasible))
        self.value_lost = np.full(len(feasible), np.inf)
        """See `fragmentation.value_lost`. It is infinite for a row without an estimate."""
        self.newly_split = np.full(len(feasible), -1)
        """How many unused devices the pod would leave partly used. It is -1 for a row without an estimate."""
        self.mix: PodMix | None = None
        """None unless the policy is LEAST_FRAGMENTATION and some pod in the cluster requests devices."""
        if context.policy is Policy.LEAST_FRAGMENTATION:
            mix = context.state.index(PackingIndex).data().mix()
            self.mix = mix if mix.claimed or mix.extended or mix.grouped else None

    def estimate_rows(self, variant: ClaimVariant | None, rows: Rows) -> None:
        """Fill in the arrays for these nodes, on which the pod has the claims of `variant`, or none if that is None.

        It also sets `variant.preferred`, the order in which the DRA allocator tries a node's devices.
        """
        pod, context, mix = self._pod, self._context, self.mix
        requests = pod.requests if variant is None else without(pod.requests, variant.by_claim)
        demand = variant.demand if variant else None
        extended_amounts = extended_requests(requests)
        shapes = mix.claimed.most_common(MAX_SHAPES) if mix else []
        effects = []
        if extended_amounts:
            self.fullness[rows] = extended_resources.fullness(extended_amounts, rows, context.state)
        if demand or shapes:
            claimed = ClaimedDevices(demand, shapes, rows, context)
            if not (satisfied := claimed.satisfied_rows()).any():
                return
            if variant is not None and demand:
                self.fullness[rows] = claimed.fullness() * satisfied
                self.newly_split[rows] = np.where(satisfied, claimed.newly_split(shares=mix is None), -1)
                variant.preferred = claimed.preferred if shapes else None
            rows = rows[satisfied]
            if shapes:
                effects.append(claimed.placement_effect(satisfied))
        if mix is None:
            return
        if mix.extended:
            effects += extended_resources.placement_effects(
                extended_amounts, mix.extended.most_common(MAX_SHAPES), rows, context.state
            )
        if mix.grouped:
            group_shapes = mix.grouped.most_common(MAX_GROUP_SHAPES)
            effects.append(group_resources.placement_effect(group_requests(pod), group_shapes, rows, context))
        amounts = dict(requests)
        self.value_lost[rows] = value_lost(
            effects, rows, amounts.get("cpu", 0), amounts.get("memory", 0), context.state
        )
