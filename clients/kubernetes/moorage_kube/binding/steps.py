"""What is written to Kubernetes for one unit, a pod or a gang, and how it is undone.

`prepare` makes room, allocates the ResourceClaims, starts to bind the volumes, and waits for all of that. `bind` then
binds the pods. If either fails, `undo` must finish before the unit's holds are released.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from moorage import FailedPrecondition, MoorageError
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import Decision
from moorage.v1.hold_pb2 import Hold
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.kinds import PODS, APIResource
from moorage_kube.api.pods import events_path, new_condition, new_event, pod_path, some_of, status_patch
from moorage_kube.binding import claims, extended_resources, victims, volumes
from moorage_kube.binding.reservation import Reservation, name_of
from moorage_kube.binding.units import Unit
from moorage_kube.binding.writer import MAX_WAIT_SECONDS, AttemptAborted, LeasedWriter, retry_on_conflict, run_all

STARTING_GANG_ANNOTATION = "moorage/starting-gang"
"""On a bound pod whose gang's other members are still to be bound. Its value is the gang's name."""

# Tells KubeDevice's runtime on the node which devices were chosen for a pod's group resources.
_GROUP_ANNOTATION = "KubeDevice/DeviceInfo"
_MAX_WRITES = 32


@dataclass
class BindingSettings:
    """What all the bindings of one scheduler share."""

    kube: Kubernetes
    claim_api: APIResource
    scheduler_name: str
    may_evict: bool = False
    on_eviction: Callable[[Json, Json], object] = lambda victim, preemptor: None
    write_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MAX_WRITES))


class UnitBinding:
    """One attempt to bind a unit. `bound` has the pods that are known to be bound so far."""

    def __init__(self, settings: BindingSettings, reservation: Reservation, unit: Unit) -> None:
        self.unit = unit
        self.bound: list[tuple[Json, Decision]] = []
        self._settings, self._client = settings, reservation.client
        self._writer = LeasedWriter(settings.kube, reservation, settings.write_slots, self._announce_wait)
        self._writer.writes_settled_at = unit.unsettled_until
        self._writer.pods = set(map(name_of, unit.held))
        self._unready_claims: list[str] = []
        """The API paths of the claims whose devices have binding conditions to wait for."""

    @property
    def unbound(self) -> list[tuple[Json, Decision]]:
        uids = {decision.pod.uid for _, decision in self.bound}
        return [(pod, decision) for pod, decision in self.unit.pods if decision.pod.uid not in uids]

    async def prepare(self) -> None:
        """Does everything that can be undone, because a binding cannot."""
        unit, writer = self.unit, self._writer
        if unit.missing:
            raise AttemptAborted(f"{unit.missing[0].name}, of the same gang, is not waiting for this scheduler")
        if unit.victims:
            await self._make_room()
        await run_all([self._prepare_pod(pod, decision) for pod, decision in unit.pods])
        await writer.wait_for("devices to be ready", self._devices_ready)
        for _, decision in unit.pods:
            for volume in decision.volumes:
                is_bound = partial(volumes.is_bound, writer, decision.pod.namespace, volume)
                await writer.wait_for(f"volume claim {volume.claim} to be bound", is_bound)
        # Once the mirror has reported the volumes, the next renewal fails if a node cannot access one of them.
        await writer.wait_for("the mirror to see the volumes", self._volumes_seen)
        for member in unit.awaited:
            await writer.wait_for(f"{member.pod.name}, of the same gang, to be bound", partial(self._is_bound, member))
        if len(unit.pods) > 1:
            await self._require_all_members()

    async def bind(self) -> None:
        if self.unit.gang:
            # Giving up would leave the gang half bound.
            self._writer.retry_seconds = MAX_WAIT_SECONDS
        await run_all([self._bind_pod(pod, decision) for pod, decision in self.unit.pods])

    async def undo(self) -> None:
        """Takes back what it can, and returns once it is safe to release the holds of the unbound pods.

        It first waits until no unanswered write can still take effect. If anything remains in Kubernetes, it then waits
        for the mirror to have reported it, so that Moorage does not give the same resources out again.
        """
        await asyncio.sleep(self._writer.writes_settled_at - time.monotonic())
        fully_undone = await asyncio.gather(*(self._undo_pod(pod, decision) for pod, decision in self.unbound))
        if not all(fully_undone):
            await asyncio.sleep(self._writer.reservation.margin)

    async def _make_room(self) -> None:
        """Nominates the pods, evicts their victims, and waits until Moorage sees the victims and their claims gone."""
        writer = self._writer
        patches = [(pod, status_patch(pod, nominatedNodeName=decision.node)) for pod, decision in self.unit.pods]
        await run_all([writer.write("PATCH", f"{pod_path(pod)}/status", patch) for pod, patch in patches])
        running = {victim.uid: victim for victim in self.unit.victims} if self._settings.may_evict else {}

        async def room_is_free() -> bool:
            holds = await self._holds()
            if len(holds) < len(self.unit.pods):
                raise AttemptAborted("a pod that room was being made for has been deleted")
            if displaced := next((hold for hold in holds if hold.displaced), None):
                raise AttemptAborted(f"the hold of {name_of(displaced.pod)} is displaced: {displaced.displaced}")
            await run_all([self._evict_if_bound(victim, running) for victim in running.values()])
            return not any(hold.waiting_for for hold in holds)

        names = some_of([name_of(victim) for victim in self.unit.victims])
        await writer.wait_for(f"preempted pods to end: {names}", room_is_free)

    async def _evict_if_bound(self, victim: ObjectRef, running: dict[str, ObjectRef]) -> None:
        """A victim that is only reserved is evicted once it is bound, since its own binding may be writing claims."""
        pod = await self._writer.find(PODS.path(victim.namespace, victim.name))
        if pod and pod["metadata"]["uid"] == victim.uid and "deletionTimestamp" not in pod["metadata"]:
            if "nodeName" not in pod["spec"]:
                return
            message = f"{self._settings.scheduler_name}: preempting to accommodate a higher priority pod"
            if await victims.evict(self._writer.write, pod, message):
                here = (each for each, decision in self.unit.pods if decision.node == pod["spec"]["nodeName"])
                self._settings.on_eviction(pod, next(here, self.unit.pods[0][0]))
        del running[victim.uid]

    async def _prepare_pod(self, pod: Json, decision: Decision) -> None:
        """Allocates the pod's ResourceClaims, and starts to bind its volumes."""
        writer, claim_api, namespace = self._writer, self._settings.claim_api, decision.pod.namespace
        # The claim for extended resources is not in spec.resourceClaims, so EXTENDED_ENTRY stands for its name there.
        needs_extended_claim = any(each.pod_claim_name == claims.EXTENDED_ENTRY for each in decision.claims)
        if claims.EXTENDED_ENTRY in claims.claim_names(pod) and not needs_extended_claim:
            # An earlier attempt chose a node that provides the pod's extended resources through DRA. This node
            # provides them directly, so that claim must go.
            await self._release_claims(pod, decision)
            await extended_resources.set_pod_status(writer, pod, None)
            raise AttemptAborted("an earlier attempt's claim for extended resources was in the way")
        for decided in decision.claims:
            if decided.pod_claim_name == claims.EXTENDED_ENTRY:
                await extended_resources.create(writer, claim_api, pod, decided)
                name = decided.name
            else:
                name = await claims.generated_name(writer, pod, decided.pod_claim_name)
            path = claim_api.path(namespace, name)
            if not claims.devices_ready(await claims.allocate(writer, path, pod, decided)):
                self._unready_claims.append(path)
        for volume in decision.volumes:
            await retry_on_conflict(partial(volumes.start_binding, writer, namespace, volume))
        # The kubelet and every scheduler learn from this what the pod's devices take of the node. An empty list clears
        # what an earlier attempt wrote.
        extra = json.loads(decision.extra_node_allocatable_resources_json or "[]")
        if extra or pod.get("status", {}).get("extraNodeAllocatableResources"):
            patch = status_patch(pod, extraNodeAllocatableResources=extra)
            await writer.write("PATCH", f"{pod_path(pod)}/status", patch)

    async def _devices_ready(self) -> bool:
        """Checks every claim without stopping at an unready one, so that a failure of any of them ends the wait."""
        ready = [claims.devices_ready(await self._writer.read(path)) for path in self._unready_claims]
        return all(ready)

    async def _volumes_seen(self) -> bool:
        """Whether Moorage's copy of the cluster shows the pods' volumes as bound."""
        uids = {decision.pod.uid for _, decision in self.unit.pods if decision.volumes}
        return not uids or all(hold.volumes_bound for hold in await self._holds() if hold.pod.uid in uids)

    async def _holds(self) -> list[Hold]:
        """Those of the unit's pods that still have one."""
        holds = await self._writer.reservation.holds()
        return [hold for _, decision in self.unit.pods if (hold := holds.get(name_of(decision.pod)))]

    async def _require_all_members(self) -> None:
        """A deleted pod's hold just ends, and no renewal fails for that. Binding the rest would split the gang."""
        holds = await self._writer.reservation.holds()
        for _, decision in self.unit.pods:
            # The reservation's first owner may have bound it.
            if name_of(decision.pod) not in holds and await self._node_of(decision.pod) != decision.node:
                raise AttemptAborted(f"{decision.pod.name}, of the same gang, has lost its place")

    async def _is_bound(self, member: Decision) -> bool:
        """Raises if the member has lost the place that this unit counted on, since the gang would be split."""
        if await self._node_of(member.pod) == member.node:
            return True
        found = self._client.list_reservations(pod=member.pod)
        nodes = [hold.node async for each in found for hold in each.holds if hold.pod == member.pod]
        # Its hold also ends when it is bound, which may have happened since the first look.
        if member.node not in nodes and await self._node_of(member.pod) != member.node:
            raise AttemptAborted(f"{member.pod.name}, of the same gang, has lost its place")
        return False

    async def _node_of(self, ref: ObjectRef) -> str:
        pod = await self._writer.find(PODS.path(ref.namespace, ref.name))
        return str(pod["spec"].get("nodeName", "")) if pod and pod["metadata"]["uid"] == ref.uid else ""

    async def _announce_wait(self, what: str) -> None:
        """The reason is not "Unschedulable", for which an autoscaler would add a node."""

        async def announce(pod: Json, node: str) -> None:
            message = f"placed on {node}, and waiting for {what}"
            patch = status_patch(pod, conditions=[new_condition(pod, "PodScheduled", "False", "Waiting", message)])
            event = new_event(pod, self._settings.scheduler_name, "Normal", "Binding", "Waiting", message)
            with suppress(KubernetesError):
                await self._writer.write("PATCH", f"{pod_path(pod)}/status", patch)
                await self._writer.write("POST", events_path(pod), event)

        await run_all([announce(pod, decision.node) for pod, decision in self.unit.pods])

    async def _bind_pod(self, pod: Json, decision: Decision) -> None:
        # The API server copies a binding's annotations to the pod, in the same write.
        annotations = {_GROUP_ANNOTATION: decision.groups.annotation} if decision.groups.annotation else {}
        if self._settings.may_evict and decision.gang and len(self.unit.pods) > 1:
            annotations[STARTING_GANG_ANNOTATION] = decision.gang
        metadata = {"name": decision.pod.name, "uid": decision.pod.uid, "annotations": annotations}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": decision.node}}
        try:
            await self._writer.write("POST", f"{pod_path(pod)}/binding", binding)
        except (KubernetesError, FailedPrecondition) as error:
            # A write that got no answer, or the reservation's first owner, may have bound the pod. Another try then
            # meets a conflict, or finds that the reservation has ended.
            may_be_bound = isinstance(error, FailedPrecondition) or error.code == 409
            if not may_be_bound or await self._node_of(decision.pod) != decision.node:
                raise
        self._writer.pods.discard(name_of(decision.pod))
        self.bound.append((pod, decision))

    async def _undo_pod(self, pod: Json, decision: Decision) -> bool:
        """Frees the pod's claims. Returns True only if it is certain that nothing written for the pod remains."""
        with suppress(MoorageError):
            claims_freed = await self._release_claims(pod, decision) if decision.claims else True
            return claims_freed and not decision.volumes and not await self._node_of(decision.pod)
        return False

    async def _release_claims(self, pod: Json, decision: Decision) -> bool:
        async def held_by_another() -> bool:
            # An answer has all of a reservation's holds, so the members of a large gang share one.
            if name_of(decision.pod) in await self._writer.reservation.holds():
                return False
            found = [each.id async for each in self._client.list_reservations(pod=decision.pod)]
            return any(each != self._writer.reservation.id for each in found)

        async with self._settings.write_slots:
            return await claims.release(self._settings.kube, self._settings.claim_api, pod, held_by_another)
