"""The pod mix: the cluster's pending, held and bound pods, counted by what they request of devices.

The LEAST_FRAGMENTATION policy assumes that future pods will resemble these. Pods with the same device request and the
same node selection have one shape. A held pod is one for which a place is reserved, by a record called a hold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec.structs import replace

from moorage_server.manifests.resources import is_extended
from moorage_server.model.base import object_key
from moorage_server.model.claims import Alternative, ClaimSpec, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Amounts, NodeConstraints, Pod
from moorage_server.model.resources import without
from moorage_server.plugins import group_resources
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.group_resources.values import GroupContainer
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import resized
from moorage_server.state.outlines import OutlinedPod
from moorage_server.state.records import Hold, Phase, Record

N = TypeVar("N")
GroupRequests = tuple[GroupContainer, ...]
"""A pod's requests for KubeDevice's group resources, for each of the containers that run together."""

_DIGEST_BYTES = 5
_MAX_RANKED_PODS = 2**22
"""The cap on the number of pods in a rank, so that it fits in an int64 together with the digest."""


@dataclass(slots=True, eq=False)
class RequestShape(Generic[N]):
    """The pods that have the same device request and the same node selection."""

    need: N
    """The device request: a DRA request, an extended resource with its amount, or group requests."""
    choice: NodeConstraints | None
    """The node selector and required node affinity, or None if there is neither."""
    digest: int
    """A hash of `need` and `choice`, which orders shapes in the same way in every server process."""
    slot: int
    """Its position in `ShapeCounts._ranks`."""
    pods: int = 0
    cpu: int = 0
    """The total request of its pods, as is `memory`."""
    memory: int = 0


class ShapeCounts(Generic[N]):
    """The shapes for one way of requesting devices."""

    def __init__(self) -> None:
        self._known: dict[tuple[N, NodeConstraints | None], RequestShape[N]] = {}
        self._by_slot: dict[int, RequestShape[N]] = {}
        self._ranks = np.zeros(0, np.int64)
        """By slot, the number of pods in the high bits and the digest in the low bits, for selecting with NumPy."""
        self._free_slots: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._known)

    def most_common(self, limit: int) -> list[RequestShape[N]]:
        """The `limit` shapes with the most pods, with ties broken by digest. The result is sorted by digest."""
        if len(self._known) <= limit:
            shapes = list(self._known.values())
        else:
            shapes = [self._by_slot[slot] for slot in self._ranks.argpartition(-limit)[-limit:].tolist()]
        return sorted(shapes, key=lambda shape: shape.digest)

    def shape(self, need: N, choice: NodeConstraints | None) -> RequestShape[N]:
        """Find or create a shape. The caller must `count` a pod for it at once, since empty shapes are not kept."""
        if (shape := self._known.get((need, choice))) is None:
            digest = int.from_bytes(blake2b(repr((need, choice)).encode(), digest_size=_DIGEST_BYTES).digest())
            slot = self._free_slots.pop() if self._free_slots else len(self._known)
            if slot >= len(self._ranks):
                self._ranks = resized(self._ranks, 2 * slot + 1)
            shape = self._known[need, choice] = self._by_slot[slot] = RequestShape(need, choice, digest, slot)
        return shape

    def count(self, shape: RequestShape[N], cpu: int, memory: int, delta: int) -> None:
        shape.pods += delta
        shape.cpu += delta * cpu
        shape.memory += delta * memory
        if shape.pods:
            self._ranks[shape.slot] = (min(shape.pods, _MAX_RANKED_PODS) << (8 * _DIGEST_BYTES)) | shape.digest
        else:
            self._ranks[shape.slot] = 0
            del self._known[shape.need, shape.choice], self._by_slot[shape.slot]
            self._free_slots.append(shape.slot)


@dataclass(slots=True)
class _Contribution:
    """What one pod or hold added to the mix, so that exactly this can be subtracted later."""

    shapes: list[tuple[ShapeCounts[Any], RequestShape[Any]]]
    cpu: int
    memory: int
    dependencies: set[str]


class PodMix:
    """Updated lazily: call `record_change` for each changed record, and `refresh` before reading."""

    def __init__(self, state: ClusterState) -> None:
        self.claimed: ShapeCounts[Alternative] = ShapeCounts()
        """Requests in DRA claims."""
        self.extended: ShapeCounts[tuple[str, int]] = ShapeCounts()
        self.grouped: ShapeCounts[GroupRequests] = ShapeCounts()
        self.stale = {key for key, record in state.records.decoded.items() if isinstance(record, Pod | Hold)}
        """The keys of the records that have changed since the last refresh."""
        self.stale.update([pod.key for pod in state.undecoded if _may_request_devices(pod.outline)])
        self._state = state
        self._contributions: dict[str, _Contribution] = {}
        self._dependents: dict[str, set[str]] = {}
        """By the key of a claim or template, which need not exist, the pods and holds whose shapes depend on it."""

    def record_change(self, record: Record) -> None:
        if isinstance(record, Pod | ResourceClaim | ResourceClaimTemplate):
            self.stale.add(keys.key_of(record))
        elif isinstance(record, Hold):
            self.stale.update((keys.hold_key(record), keys.key_of(record.pod)))
            self.stale.update([keys.observed_key(ResourceClaim.kind, claim.key) for claim in record.claims])

    def record_outline(self, pod: OutlinedPod) -> None:
        """The same as `record_change`, but it leaves out what `refresh` would decode in vain."""
        if _may_request_devices(pod.outline):
            self.stale.add(pod.key)
        if pod.reservation is not None:
            namespace, name, _ = keys.split_hold_id(keys.split_key(pod.key)[1])
            if (pending := keys.observed_key(Pod.kind, object_key(namespace, name))) in self._state.records.decoded:
                self.stale.add(pending)
            self.stale.update([keys.observed_key(ResourceClaim.kind, claim.key) for claim in pod.claims])

    def refresh(self) -> None:
        for key in self.stale.union(*[self._dependents.get(key, ()) for key in self.stale]):
            self._remove(key)
            record = self._state.records.get(key)
            # A pod counts once: through its hold until it is bound, and otherwise through the Pod object.
            if isinstance(record, Hold) and record.phase is not Phase.BOUND:
                self._add(key, record.pod, record)
            elif isinstance(record, Pod) and not record.finished and (record.node or not self._is_held(record)):
                self._add(key, record, None)
        self.stale.clear()

    def _is_held(self, pod: Pod) -> bool:
        hold = self._state.holds.of_pod(pod.meta.key, pod.meta.uid)
        return hold is not None and hold.phase is not Phase.BOUND

    def _add(self, key: str, pod: Pod, hold: Hold | None) -> None:
        if not _may_request_devices(pod):
            return
        dependencies: set[str] = set()
        needs: list[tuple[ShapeCounts[Any], Any]] = [
            (self.claimed, each) for each in _merged_requests(self._claim_specs(pod, hold, dependencies))
        ]
        requests = without(pod.requests, hold.by_claim if hold else pod.extended_by_claim)
        needs += [(self.extended, each) for each in extended_requests(requests)]
        if running := group_requests(pod):
            needs.append((self.grouped, running))
        if not needs and not dependencies:
            return
        amounts, selector, required = dict(requests), pod.node_constraints.selector, pod.node_constraints.required
        choice = NodeConstraints(selector, required) if selector or required else None
        contribution = self._contributions[key] = _Contribution(
            [], amounts.get("cpu", 0), amounts.get("memory", 0), dependencies
        )
        for shapes, need in needs:
            shape = shapes.shape(need, choice)
            contribution.shapes.append((shapes, shape))
            shapes.count(shape, contribution.cpu, contribution.memory, 1)
        for dependency in dependencies:
            self._dependents.setdefault(dependency, set()).add(key)

    def _remove(self, key: str) -> None:
        if (contribution := self._contributions.pop(key, None)) is None:
            return
        for shapes, shape in contribution.shapes:
            shapes.count(shape, contribution.cpu, contribution.memory, -1)
        for dependency in contribution.dependencies:
            self._dependents[dependency].remove(key)
            if not self._dependents[dependency]:
                del self._dependents[dependency]

    def _claim_specs(self, pod: Pod, hold: Hold | None, dependencies: set[str]) -> Iterator[ClaimSpec]:
        """Each claim's spec, or its template's if the claim does not exist yet.

        Adds the keys read to `dependencies`.
        """
        namespace = pod.meta.namespace
        if hold is not None:
            sources = [(claim.key, "") for claim in hold.claims]
        else:
            # `generated` is empty if the pod's status says that the entry needs no claim, and None if not yet known.
            named = [(each.claim or each.generated, each.template) for each in pod.claims if each.generated != ""]
            named.append((pod.extended_claim, ""))
            sources = [(object_key(namespace, name) if name else "", template) for name, template in named]
        for claim_key, template in sources:
            found: ResourceClaim | ResourceClaimTemplate | None = None
            if claim_key:
                dependencies.add(keys.observed_key(ResourceClaim.kind, claim_key))
                found = self._state.index(ClaimIndex).find(claim_key)
            if found is None and template:
                dependencies.add(keys.observed_key(ResourceClaimTemplate.kind, object_key(namespace, template)))
                found = self._state.objects(ResourceClaimTemplate).get(object_key(namespace, template))
            if found is not None:
                yield found.spec


def extended_requests(requests: Amounts) -> Amounts:
    return tuple([(resource, amount) for resource, amount in requests if is_extended(resource)])


def _may_request_devices(pod: Pod) -> bool:
    return bool(pod.claims or pod.extended or group_resources.pod_annotation(pod))


def group_requests(pod: Pod) -> GroupRequests:
    """The pod's group requests, without container names and preassigned resources, so that similar pods are equal."""
    try:
        wanted = group_resources.pod_groups(pod) if pod.meta.annotations else None
    except InvalidInput:  # An observed pod may have a malformed annotation, which must not fail other pods.
        return ()
    if not wanted:
        return ()
    return tuple([GroupContainer("", each.requests, None) for each in wanted.running if each.requests])


def _merged_requests(specs: Iterator[ClaimSpec]) -> list[Alternative]:
    """The first alternative of each request, except for admin access, which takes nothing.

    Requests that differ only in name and count are added up. allocationMode All counts as one device.
    """
    counts: Counter[Alternative] = Counter()
    for spec in specs:
        for request in spec.requests:
            for first in request.alternatives[:1]:
                if not first.admin:
                    counts[replace(first, name="", count=1)] += first.count or 1
    return [replace(alternative, count=count) for alternative, count in counts.items()]
