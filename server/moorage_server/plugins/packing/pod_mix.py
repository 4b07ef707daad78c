"""What the cluster's held, bound and pending pods ask of devices, counted by shape."""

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
from moorage_server.model.pods import Amounts, NodeChoice, Pod
from moorage_server.model.resources import without
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.group_resources.values import Container
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import resized
from moorage_server.state.records import Hold, Phase, Record

N = TypeVar("N")
Running = tuple[Container, ...]
"""The group requests of containers that run together."""

_DIGEST_BYTES = 5
_MOST_PODS = 2**22


@dataclass(slots=True, eq=False)
class Shape(Generic[N]):
    """The pods that have one need on one choice of nodes."""

    need: N
    choice: NodeChoice | None
    digest: int
    """Orders shapes the same way in every replica."""
    slot: int
    pods: int = 0
    cpu: int = 0
    """Of all its pods together, like `memory`."""
    memory: int = 0


class Shapes(Generic[N]):
    def __init__(self) -> None:
        self._known: dict[tuple[N, NodeChoice | None], Shape[N]] = {}
        self._by_slot: dict[int, Shape[N]] = {}
        self._ranks = np.zeros(0, np.int64)
        self._spare: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._known)

    def commonest(self, limit: int) -> list[Shape[N]]:
        """In the order of their digests. Among shapes that are equally common, the digests draw the sample."""
        if len(self._known) <= limit:
            shapes = list(self._known.values())
        else:
            shapes = [self._by_slot[slot] for slot in self._ranks.argpartition(-limit)[-limit:].tolist()]
        return sorted(shapes, key=lambda shape: shape.digest)

    def shape(self, need: N, choice: NodeChoice | None) -> Shape[N]:
        """Count a pod for it at once: a shape without pods is not kept."""
        if (shape := self._known.get((need, choice))) is None:
            digest = int.from_bytes(blake2b(repr((need, choice)).encode(), digest_size=_DIGEST_BYTES).digest())
            slot = self._spare.pop() if self._spare else len(self._known)
            if slot >= len(self._ranks):
                self._ranks = resized(self._ranks, 2 * slot + 1)
            shape = self._known[need, choice] = self._by_slot[slot] = Shape(need, choice, digest, slot)
        return shape

    def count(self, shape: Shape[N], cpu: int, memory: int, sign: int) -> None:
        shape.pods += sign
        shape.cpu += sign * cpu
        shape.memory += sign * memory
        self._ranks[shape.slot] = shape.pods and min(shape.pods, _MOST_PODS) << 8 * _DIGEST_BYTES | shape.digest
        if not shape.pods:
            del self._known[shape.need, shape.choice], self._by_slot[shape.slot]
            self._spare.append(shape.slot)


@dataclass(slots=True)
class _Counted:
    """What one record added, so that exactly this can be taken back."""

    shapes: list[tuple[Shapes[Any], Shape[Any]]]
    cpu: int
    memory: int
    reads: set[str]


class PodMix:
    """Follows the records lazily: `note` each change, and `refresh` before reading."""

    def __init__(self, state: ClusterState) -> None:
        self.claimed: Shapes[Alternative] = Shapes()
        self.extended: Shapes[tuple[str, int]] = Shapes()
        self.grouped: Shapes[Running] = Shapes()
        self.stale = {key for key, record in state.records.items() if isinstance(record, Pod | Hold)}
        self._state = state
        self._counted: dict[str, _Counted] = {}
        self._readers: dict[str, set[str]] = {}
        """For the key of a claim or template, present or not, the records whose shapes depend on it."""

    def note(self, record: Record) -> None:
        if isinstance(record, Pod | ResourceClaim | ResourceClaimTemplate):
            self.stale.add(keys.key_of(record))
        elif isinstance(record, Hold):
            self.stale.update((keys.hold_key(record), keys.key_of(record.pod)))
            self.stale.update([keys.observed_key(ResourceClaim.kind, claim.key) for claim in record.claims])

    def refresh(self) -> None:
        for key in self.stale.union(*[self._readers.get(key, ()) for key in self.stale]):
            self._forget(key)
            record = self._state.records.get(key)
            if isinstance(record, Hold) and record.phase is not Phase.BOUND:
                self._learn(key, record.pod, record)
            elif isinstance(record, Pod) and not record.finished and (record.node or not self._is_held(record)):
                self._learn(key, record, None)
        self.stale.clear()

    def _is_held(self, pod: Pod) -> bool:
        hold = self._state.holds.of_pod(pod.meta.key, pod.meta.uid)
        return hold is not None and hold.phase is not Phase.BOUND

    def _learn(self, key: str, pod: Pod, hold: Hold | None) -> None:
        if not (pod.claims or pod.extended or pod.meta.annotations):
            return
        reads: set[str] = set()
        needs: list[tuple[Shapes[Any], Any]] = [(self.claimed, each) for each in _merged(self._specs(pod, hold, reads))]
        requests = without(pod.requests, hold.by_claim if hold else pod.extended_by_claim)
        needs += [(self.extended, each) for each in extended_among(requests)]
        if running := running_groups(pod):
            needs.append((self.grouped, running))
        if not needs and not reads:
            return
        amounts, selector, required = dict(requests), pod.choice.selector, pod.choice.required
        choice = NodeChoice(selector, required) if selector or required else None
        counted = self._counted[key] = _Counted([], amounts.get("cpu", 0), amounts.get("memory", 0), reads)
        for shapes, need in needs:
            counted.shapes.append((shapes, shape := shapes.shape(need, choice)))
            shapes.count(shape, counted.cpu, counted.memory, 1)
        for read in reads:
            self._readers.setdefault(read, set()).add(key)

    def _forget(self, key: str) -> None:
        if (counted := self._counted.pop(key, None)) is None:
            return
        for shapes, shape in counted.shapes:
            shapes.count(shape, counted.cpu, counted.memory, -1)
        for read in counted.reads:
            self._readers[read].remove(key)
            if not self._readers[read]:
                del self._readers[read]

    def _specs(self, pod: Pod, hold: Hold | None, reads: set[str]) -> Iterator[ClaimSpec]:
        """Each claim's spec, or its template's while the claim is not there."""
        namespace = pod.meta.namespace
        if hold is not None:
            sources = [(claim.key, "") for claim in hold.claims]
        else:
            named = [(each.claim or each.generated, each.template) for each in pod.claims if each.generated != ""]
            named.append((pod.extended_claim, ""))
            sources = [(object_key(namespace, name) if name else "", template) for name, template in named]
        for claim_key, template in sources:
            found: ResourceClaim | ResourceClaimTemplate | None = None
            if claim_key:
                reads.add(keys.observed_key(ResourceClaim.kind, claim_key))
                found = self._state.index(ClaimIndex).find(claim_key)
            if found is None and template:
                reads.add(keys.observed_key(ResourceClaimTemplate.kind, object_key(namespace, template)))
                found = self._state.objects(ResourceClaimTemplate).get(object_key(namespace, template))
            if found is not None:
                yield found.spec


def extended_among(requests: Amounts) -> Amounts:
    return tuple([(resource, amount) for resource, amount in requests if is_extended(resource)])


def running_groups(pod: Pod) -> Running:
    """Without names and preset sources, which would set like pods apart."""
    try:
        wanted = groups.pod_groups(pod) if pod.meta.annotations else None
    except InvalidInput:  # A bound pod is a fact, however its annotation is written.
        return ()
    return tuple([Container("", each.requests, None) for each in wanted.running if each.requests]) if wanted else ()


def _merged(specs: Iterator[ClaimSpec]) -> list[Alternative]:
    """The first alternative of each request that takes anything. Requests that are alike add up, and All is one."""
    counts: Counter[Alternative] = Counter()
    for spec in specs:
        for request in spec.requests:
            for first in request.alternatives[:1]:
                if not first.admin:
                    counts[replace(first, name="", count=1)] += first.count or 1
    return [replace(alternative, count=count) for alternative, count in counts.items()]
