"""The binding cycle of `moorage schedule`: writes one Moorage reservation to Kubernetes.

A reservation holds a node and devices for one pod or a gang of pods, under a lease that expires unless it is renewed.
The cycle allocates the pods' ResourceClaims, starts volume binding, waits for both, binds each pod, and confirms it to
Moorage. If a step fails, the scheduler calls `undo` before it releases the reservation.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from moorage import Client, MoorageError
from moorage.v1.decision_pb2 import Decision
from moorage_kube.api.client import Json
from moorage_kube.api.kinds import APIResource, key_of
from moorage_kube.scheduler import claims, extended_resources, volumes
from moorage_kube.scheduler.writer import AttemptAborted, LeasedWriter, retry_on_conflict

# Tells KubeDevice's runtime on the node which devices were chosen for a pod's group resources.
_GROUP_ANNOTATION = "KubeDevice/DeviceInfo"

_log = logging.getLogger("moorage.schedule")


class BindingCycle:
    """One attempt to bind the pods in `placed`, each given with Moorage's decision of its node and devices."""

    def __init__(
        self, client: Client, writer: LeasedWriter, claim_api: APIResource, placed: Sequence[tuple[Json, Decision]]
    ) -> None:
        self.writer = writer
        self._client, self._claim_api = client, claim_api
        self._unconfirmed = list(placed)
        self._unready_claims: list[str] = []
        """The API paths of the claims whose devices have binding conditions to wait for."""

    def run(self) -> None:
        """Binds the pods. None is bound until all of them are ready, because a binding cannot be undone."""
        lease = self.writer.lease
        if any(decision.claims or decision.volumes for _, decision in self._unconfirmed):
            # Renewing also checks that the reservation is still valid, before anything is written.
            lease.renew()
        for pod, decision in self._unconfirmed:
            self._prepare(pod, decision)
        self._wait_until_ready()
        lease.renew()
        while self._unconfirmed:
            pod, decision = self._unconfirmed[0]
            self._bind(pod, decision)
            lease.confirm(decision.pod)
            _log.info("bound %s to %s", key_of(pod), decision.node)
            del self._unconfirmed[0]

    def undo(self) -> None:
        """Takes back what it can, and returns once it is safe to release the reservation.

        It first waits until no unanswered write can still take effect. If anything remains in Kubernetes, it then waits
        for `moorage sync` to have reported it, so that Moorage does not give the same resources out again.
        """
        # An idle binding does not count against the scheduler's limit on active bindings.
        self.writer.waiting = True
        time.sleep(max(0.0, self.writer.writes_settled_at - time.monotonic()))
        fully_undone = [self._undo_pod(pod, decision) for pod, decision in self._unconfirmed]
        if not all(fully_undone):
            # The margin is the most that `moorage sync` can lag while Moorage still accepts reservations.
            time.sleep(self.writer.margin)

    def _prepare(self, pod: Json, decision: Decision) -> None:
        """Allocates the pod's ResourceClaims, and starts to bind its volumes."""
        writer, namespace = self.writer, decision.pod.namespace
        # The claim for extended resources is not in spec.resourceClaims, so EXTENDED_ENTRY stands for its name there.
        needs_extended_claim = any(each.pod_claim_name == claims.EXTENDED_ENTRY for each in decision.claims)
        if claims.EXTENDED_ENTRY in claims.claim_names(pod) and not needs_extended_claim:
            # An earlier attempt chose a node that provides the pod's extended resources through DRA. This node
            # provides them directly, so that claim must go.
            self._release_claims(pod)
            extended_resources.set_pod_status(writer, pod, None)
            raise AttemptAborted("an earlier attempt's claim for extended resources was in the way")
        for decided in decision.claims:
            if decided.pod_claim_name == claims.EXTENDED_ENTRY:
                extended_resources.create(writer, self._claim_api, pod, decided)
                name = decided.name
            else:
                name = claims.generated_name(writer, pod, decided.pod_claim_name)
            path = self._claim_api.path(namespace, name)
            if not claims.devices_ready(claims.allocate(writer, path, pod, decided)):
                self._unready_claims.append(path)
        for volume in decision.volumes:
            retry_on_conflict(partial(volumes.start_binding, writer, namespace, volume))
        # The kubelet and every scheduler learn from this what the pod's devices take of the node. An empty list clears
        # what an earlier attempt wrote.
        extra = json.loads(decision.extra_node_allocatable_resources_json or "[]")
        if extra or pod.get("status", {}).get("extraNodeAllocatableResources"):
            patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": {"extraNodeAllocatableResources": extra}}
            writer.write("PATCH", f"{claims.pod_path(pod)}/status", patch)

    def _wait_until_ready(self) -> None:
        writer, kube = self.writer, self.writer.kube
        writer.wait_for("devices", self._devices_ready)
        with_volumes = [decision for _, decision in self._unconfirmed if decision.volumes]
        for decision in with_volumes:
            for volume in decision.volumes:
                writer.wait_for("volumes", partial(volumes.is_bound, kube, decision.pod.namespace, volume))
            # Wait for `moorage sync` to report the bound volumes. The next renewal then fails if the node cannot
            # access one of them.
            writer.wait_for("the mirror to see the volumes", partial(self._volumes_seen, decision))

    def _devices_ready(self) -> bool:
        """Checks every claim without stopping at an unready one, so that a failure of any of them ends the wait."""
        ready = [claims.devices_ready(self.writer.kube.get(path)) for path in self._unready_claims]
        return all(ready)

    def _volumes_seen(self, decision: Decision) -> bool:
        """Whether Moorage's copy of the cluster shows the pod's volumes as bound. Each reserved pod has one hold."""
        found = self._client.list_reservations(pod=decision.pod)
        return any(hold.volumes_bound for each in found for hold in each.holds if hold.pod == decision.pod)

    def _bind(self, pod: Json, decision: Decision) -> None:
        metadata: Json = {"name": decision.pod.name, "uid": pod["metadata"]["uid"]}
        if decision.groups.annotation:
            # The API server copies a binding's annotations to the pod, in the same write.
            metadata["annotations"] = {_GROUP_ANNOTATION: decision.groups.annotation}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": decision.node}}
        self.writer.write("POST", f"{claims.pod_path(pod)}/binding", binding)

    def _undo_pod(self, pod: Json, decision: Decision) -> bool:
        """Frees the pod's claims. Returns True only if it is certain that nothing written for the pod remains."""
        with suppress(MoorageError):
            claims_freed = self._release_claims(pod) if decision.claims else True
            current = self.writer.kube.find(claims.pod_path(pod))
            is_bound = current is not None and "nodeName" in current["spec"]
            return claims_freed and not decision.volumes and not is_bound
        return False

    def _release_claims(self, pod: Json) -> bool:
        def held_by_another() -> bool:
            own_id = self.writer.lease.reservation_id
            return any(each.id != own_id for each in self._client.list_reservations(pod=key_of(pod)))

        return claims.release(self.writer.kube, self._claim_api, pod, held_by_another)
