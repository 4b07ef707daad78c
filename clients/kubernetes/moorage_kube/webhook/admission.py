"""Decides whether a scheduler's write may go ahead, and reserves in Moorage what the write will take.

A hold is the room that a reservation keeps for one pod. A pod's first write, usually a claim's allocation, reserves the
whole pod. Each later one replaces that reservation in one commit, and keeps whatever earlier writes have taken or may
still take. The webhook never confirms or releases: a hold ends when the mirror reports the pod as bound or deleted, or
when its lease expires, one margin after the last moment at which the write could take effect.

The mirror is `moorage sync`, which copies the cluster into Moorage, and the margin is the most by which that copy lags.

A hold is foreign if someone else made it, such as `moorage schedule`. Its pod gets only what that hold has.

A held plan keeps places that the other scheduler cannot see, so its choice is changed to the pod's place in the plan.

An entry is a pod's own name for a claim, in spec.resourceClaims.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, replace

from moorage import AsyncClient, FailedPrecondition, MoorageError
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE, ClaimAllocation, Decision, Failure
from moorage_kube.api.client import Json
from moorage_kube.api.pods import some_of
from moorage_kube.binding.claims import EXTENDED_ENTRY, claim_names, devices_of, stamped
from moorage_kube.webhook import demands
from moorage_kube.webhook.allowed_writes import AllowedWrites
from moorage_kube.webhook.amounts import pod_total, same_amounts, takes_the_same
from moorage_kube.webhook.lookups import Lookups, OwnedHold, PendingPod, allocation_of, entries_by_claim, version_of
from moorage_kube.webhook.writes import PROBE_STATUS, AllocationWrite, BindingWrite, Write

# The API server gives up on a write after 34 seconds. The rest allows for clocks that run at different speeds.
_WRITE_SECONDS = 40.0


class Denied(MoorageError):
    """The write could take something that is given out already, or breaks a scheduling rule."""


class Outdated(MoorageError):
    """The write's object has changed, so the API server would reject it too, with this HTTP status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Allowed:
    """What must be changed in the write."""

    pod_version: str = ""
    """The resourceVersion that a binding is to be conditional on."""
    allocation: Json | None = None
    """The allocation to write in place of the scheduler's own."""
    node: str = ""
    """The node to bind to in place of the scheduler's own."""


@dataclass(frozen=True)
class Admission:
    """The review of one write."""

    client: AsyncClient
    find: Lookups
    margin: float
    """The most seconds by which the mirror can be behind."""
    changes_nothing: bool
    """Only ask Moorage, for a dry run or an audit."""
    writer_renews: bool
    """The writer says that it ends its writes one margin before its lease. That saves a call while a margin is left."""
    mirror_problem: str
    """Why Moorage's copy of the cluster cannot be trusted, so that nothing may be reserved. Empty if it can."""

    async def judge(self, write: Write) -> Allowed:
        """Raises Denied, Outdated, or the error of a call that failed."""
        return await (self._binding(write) if isinstance(write, BindingWrite) else self._allocation(write))

    async def _binding(self, write: BindingWrite) -> Allowed:
        if write.probed_plan:
            await self._answer_probe(write.probed_plan)
        ref, version = write.pod, ""
        if not ref.uid:
            # Without a UID, the hold of an earlier pod of the same name could be taken for this one's.
            manifest = await self._pod_to_bind(ref, write)
            ref, version = demands.ref_of(manifest), manifest["metadata"]["resourceVersion"]
        held = await self.find.hold(ref)
        if held and held.is_foreign:
            await self._rely_on(held, write.node)
            return Allowed(pod_version=version)
        pod = await self.find.pending_pod(await self._pod_to_bind(ref, write), held)
        # Moorage would reserve a second set of devices for extended resources whose claim it does not know.
        extended = claim_names(pod.manifest).get(EXTENDED_ENTRY)
        if extended and not await self.find.mirrored_version(ref.namespace, extended):
            raise Denied(f"the mirror has not yet reported claim {extended}")
        allowed = replace(pod.outstanding, binding=version_of(pod.manifest))
        decision = await self._place(pod, allowed, pod.kept_allocations, write.node)
        _require_placed(decision, write.node)
        _require_true_status(pod.manifest, decision)
        return Allowed(pod_version=str(allowed.binding), node="" if decision.node == write.node else decision.node)

    async def _answer_probe(self, reservation_id: str) -> None:
        """Finding the plan shows that the webhook and the prober use the same cluster in Moorage."""
        if [each async for each in self.client.list_reservations(reservation_id=reservation_id)]:
            raise Outdated(PROBE_STATUS, "it is only a probe")

    async def _allocation(self, write: AllocationWrite) -> Allowed:
        manifest = None
        if write.consumer:
            held = await self.find.hold(write.consumer)
            if held and held.is_foreign:
                # This needs no request to Kubernetes. A hold has another name only for a claim that it generated.
                for claim in held.hold.claims:
                    if claim.name == write.claim.name:
                        return await self._allocation_under(held, claim, write)
            manifest = await self.find.pod(write.consumer)
            entry = entries_by_claim(manifest).get(write.claim.name) if manifest and _is_pending(manifest) else None
            if manifest and entry and not (held and held.is_foreign):
                return await self._reserve_allocation(await self.find.pending_pod(manifest, held), entry, write)
            if held and entry and (named := held.claim(entry)):
                return await self._allocation_under(held, named, write)
        # The claim is a PodGroup's, provides a pod's extended resources, or is for no pending pod.
        manifest = demands.stand_in_for(write.claim, manifest)
        pod = await self.find.pending_pod(manifest, await self.find.hold(demands.ref_of(manifest)))
        return await self._reserve_allocation(pod, demands.STAND_IN_ENTRY, write)

    async def _allocation_under(self, held: OwnedHold, claim: ClaimAllocation, write: AllocationWrite) -> Allowed:
        """Gives the claim the devices that a foreign hold has for it."""
        allowed = _allow_held_devices(claim, write)
        await self._rely_on(held, demands.node_of(write.allocation))
        return allowed

    async def _rely_on(self, held: OwnedHold, node: str) -> None:
        """Checks that a hold which is not the webhook's covers a write for this node, and will outlast the write."""
        hold = held.hold
        about = f"{held.owner or 'another caller'} has reserved the pod on {hold.node}, as {hold.reservation_id}"
        if node not in ("", hold.node):
            raise Denied(about)
        if problem := hold.displaced or hold.waiting_for:
            raise Denied(f"{about}, but {problem}")
        lasts_long_enough = self.writer_renews and held.expires_at > time.time() + self.margin
        if not (self.changes_nothing or lasts_long_enough):
            await self.client.renew(hold.reservation_id, ttl=_WRITE_SECONDS + self.margin)

    async def _reserve_allocation(self, pod: PendingPod, entry: str, write: AllocationWrite) -> Allowed:
        """Reserves the pod with the write's devices, or else with others that are within reach of the same nodes."""
        claim = pod.claims.get(entry)
        if claim is None:
            raise Outdated(404, "the claim does not exist")
        if allocation_of(claim) or write.versions - {claim["metadata"]["resourceVersion"]}:
            raise Outdated(409, "the claim has been modified")
        allowed = replace(pod.outstanding, claims={**pod.outstanding.claims, entry: version_of(claim)})
        node, kept = demands.node_of(write.allocation), pod.kept_allocations
        selector = None if node else write.allocation.get("nodeSelector")
        decision = await self._place(pod, allowed, {entry: write.allocation, **kept}, node, selector)
        if decision.outcome == OUTCOME_UNSCHEDULABLE and entry not in kept:
            decision = await self._place(pod, allowed, kept, node, selector)
        if decision.outcome == OUTCOME_UNSCHEDULABLE and entry in kept:
            earlier = f"an earlier allocation of {device_names(kept[entry])} may still be written"
            raise Denied(f"{earlier}, so the claim keeps them until its hold expires; {_why_not(decision, node)}")
        _require_placed(decision, node)
        return _allow_held_devices(next(each for each in decision.claims if each.pod_claim_name == entry), write)

    async def _place(
        self,
        pod: PendingPod,
        allowed: AllowedWrites,
        allocations: dict[str, Json],
        node: str,
        selector: Json | None = None,
    ) -> Decision:
        """Replaces the pod's reservation with one that records `allowed`. Nothing changes if the pod does not fit."""
        if self.mirror_problem:
            raise FailedPrecondition(self.mirror_problem)
        if pod.held and pod.held.hold.planned and not pod.held.hold.displaced:
            node, selector = pod.held.hold.node, None
        if pod.held and pod.outstanding.binding:
            if node not in ("", pod.held.hold.node):
                raise Denied(f"an earlier binding to {pod.held.hold.node} may still be written")
            node = pod.held.hold.node
        decision = await self._ask(pod, allowed, allocations, node, selector)
        if node and not pod.held and decision.outcome == OUTCOME_UNSCHEDULABLE and decision.reservation_id:
            # A held plan keeps a place for the pod, perhaps on another node.
            return await self._ask(pod, allowed, pod.kept_allocations, "", None)
        return decision

    async def _ask(
        self, pod: PendingPod, allowed: AllowedWrites, allocations: dict[str, Json], node: str, selector: Json | None
    ) -> Decision:
        # Moorage uses these copies of the claims until the mirror has reported them.
        manifests = [
            demands.lone_pod(pod.manifest, selector),
            *({**each, "status": {}} for each in pod.claims.values()),
        ]
        options: Json = {
            "nodes": node or None,
            "devices": demands.device_choices(pod.manifest, allocations),
            "ignore_gang_markings": True,
            "allocation_as_json": True,
        }
        if self.changes_nothing:
            return (await self.client.allocate(manifests, **options)).decisions[0]
        reserved = await self.client.reserve(
            manifests,
            ttl=_WRITE_SECONDS + self.margin,
            owner=allowed.to_owner(),
            replace=pod.held.hold.reservation_id if pod.held else "",
            **options,
        )
        return reserved.decisions[0]

    async def _pod_to_bind(self, ref: ObjectRef, write: BindingWrite) -> Json:
        pod = await self.find.pod(ref)
        if pod is None:
            raise Outdated(404, "the pod does not exist")
        if not _is_pending(pod):
            raise Outdated(409, "the pod is bound already, or is being deleted")
        if write.versions - {pod["metadata"]["resourceVersion"]}:
            raise Outdated(409, "the pod has been modified")
        return pod


def device_names(allocation: Json) -> str:
    return ", ".join(f"{pool}/{device}" for _, _, pool, device in devices_of(allocation)) or "no devices"


def _allow_held_devices(held: ClaimAllocation, write: AllocationWrite) -> Allowed:
    if held.already_allocated:
        # The hold does not keep these devices, so they would be free once the mirror caught up.
        raise Denied("the mirror has not yet reported that the claim's earlier allocation has ended")
    allocation = json.loads(held.allocation_json)
    if takes_the_same(allocation, write.allocation):
        return Allowed()
    return Allowed(allocation=stamped(allocation))


def _require_placed(decision: Decision, node: str) -> None:
    if decision.outcome != OUTCOME_PLACED:
        raise Denied(_why_not(decision, node))


def _require_true_status(pod: Json, decision: Decision) -> None:
    """A bound pod is counted by its status, which kube-scheduler fills in from the devices that it chose.

    After a swap those may take other amounts. Its next attempt starts from the claims as they are allocated.
    """
    taken = pod_total(json.loads(decision.extra_node_allocatable_resources_json or "[]"))
    stated = pod_total(pod.get("status", {}).get("extraNodeAllocatableResources", ()))
    if not same_amounts(taken, stated):
        raise Denied(
            f"the pod's devices take {json.dumps(taken)} from the node, "
            f"but its status.extraNodeAllocatableResources has {json.dumps(stated)}"
        )


def _why_not(decision: Decision, node: str) -> str:
    """The decision's own message also counts the nodes that were not asked about."""
    failures = [_with_holders(each) for miss in decision.near_misses if miss.node == node for each in miss.failures]
    return f"the pod does not fit on {node}: {'; '.join(failures)}" if failures else decision.message


def _with_holders(failure: Failure) -> str:
    """A holder may be only reserved, and then nothing in Kubernetes shows where the room has gone."""
    return f"{failure.message} (held by {some_of(failure.holders)})" if failure.holders else failure.message


def _is_pending(pod: Json) -> bool:
    return "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"]
