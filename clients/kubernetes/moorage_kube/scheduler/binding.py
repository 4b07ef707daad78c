"""Carries one reservation out in Kubernetes: claims, volumes, bindings, Confirm. Or undoes it."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from moorage import Client, MoorageError
from moorage.v1.decision_pb2 import Decision
from moorage_kube.api.client import Json
from moorage_kube.api.kinds import Resource, key_of
from moorage_kube.scheduler import claims, volumes
from moorage_kube.scheduler import extended_resources as extended
from moorage_kube.scheduler.writer import GiveUp, Writer, retrying

_GROUP_ANNOTATION = "KubeDevice/DeviceInfo"

_log = logging.getLogger("moorage.schedule")


class Binding:
    def __init__(
        self, client: Client, writer: Writer, claim_api: Resource, placed: Sequence[tuple[Json, Decision]]
    ) -> None:
        self.writer = writer
        self._client, self._claim_api = client, claim_api
        self._unconfirmed = list(placed)
        self._unready_claims: list[str] = []

    def run(self) -> None:
        """A gang's first pod is bound only when all of them are ready to be, since a binding cannot be undone."""
        lease = self.writer.lease
        if any(decision.claims or decision.volumes for _, decision in self._unconfirmed):
            lease.renew()
        for pod, decision in self._unconfirmed:
            self._prepare(pod, decision)
        self._wait()
        lease.renew()
        while self._unconfirmed:
            pod, decision = self._unconfirmed[0]
            self._bind(pod, decision)
            lease.confirm(decision.pod)
            _log.info("bound %s to %s", key_of(pod), decision.node)
            del self._unconfirmed[0]

    def undo(self) -> None:
        """Returns once the holds can be released: what was written is gone, or the mirror has had time to see it."""
        self.writer.waiting = True
        time.sleep(max(0.0, self.writer.quiet_at - time.monotonic()))
        clean = [self._undo(pod, decision) for pod, decision in self._unconfirmed]
        if not all(clean):
            time.sleep(self.writer.margin)

    def _prepare(self, pod: Json, decision: Decision) -> None:
        writer, namespace = self.writer, decision.pod.namespace
        if "" in claims.claim_names(pod) and all(each.pod_claim_name for each in decision.claims):
            # Left by an attempt on a node that needed a claim for what this one offers itself.
            self._release_claims(pod)
            extended.name_in_status(writer, pod, None)
            raise GiveUp("an earlier attempt's claim for extended resources was in the way")
        for decided in decision.claims:
            if not decided.pod_claim_name:
                extended.create(writer, self._claim_api, pod, decided)
            name = claims.made_name(writer, pod, decided.pod_claim_name) if decided.pod_claim_name else decided.name
            path = self._claim_api.path(namespace, name)
            if not claims.devices_ready(claims.allocate(writer, path, pod, decided)):
                self._unready_claims.append(path)
        for volume in decision.volumes:
            retrying(partial(volumes.start_binding, writer, namespace, volume))

    def _wait(self) -> None:
        writer, kube = self.writer, self.writer.kube
        writer.wait_for("devices", self._devices_ready)
        with_volumes = [decision for _, decision in self._unconfirmed if decision.volumes]
        for decision in with_volumes:
            for volume in decision.volumes:
                writer.wait_for("volumes", partial(volumes.is_bound, kube, decision.pod.namespace, volume))
            # Once Moorage has seen the volumes, Renew fails if one of them is out of the node's reach.
            writer.wait_for("the mirror to see the volumes", partial(self._volumes_seen, decision))

    def _devices_ready(self) -> bool:
        """Looks at every claim, so that one failure ends the wait for the others."""
        ready = [claims.devices_ready(self.writer.kube.get(path)) for path in self._unready_claims]
        return all(ready)

    def _volumes_seen(self, decision: Decision) -> bool:
        found = self._client.list_reservations(pod=decision.pod)
        return any(hold.volumes_bound for each in found for hold in each.holds if hold.pod == decision.pod)

    def _bind(self, pod: Json, decision: Decision) -> None:
        metadata: Json = {"name": decision.pod.name, "uid": pod["metadata"]["uid"]}
        if decision.groups.annotation:
            # The API server copies a binding's annotations to the pod, in the same write.
            metadata["annotations"] = {_GROUP_ANNOTATION: decision.groups.annotation}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": decision.node}}
        self.writer.write("POST", f"{claims.pod_path(pod)}/binding", binding)

    def _undo(self, pod: Json, decision: Decision) -> bool:
        with suppress(MoorageError):
            freed = self._release_claims(pod) if decision.claims else True
            now = self.writer.kube.find(claims.pod_path(pod))
            return freed and not decision.volumes and not (now and "nodeName" in now["spec"])
        return False

    def _release_claims(self, pod: Json) -> bool:
        def held_by_another() -> bool:
            mine = self.writer.lease.reservation_id
            return any(each.id != mine for each in self._client.list_reservations(pod=key_of(pod)))

        return claims.release(self.writer.kube, self._claim_api, pod, held_by_another)
