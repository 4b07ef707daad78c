"""Copies a node, with its devices and the pods on it, under a new name: what an autoscaler expects a new node to be."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from uuid import UUID

from moorage_server.manifests import read_object
from moorage_server.model.base import Json, KubeObject, object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.dra.consumers import owned_by, reservation, reserved_for
from moorage_server.plugins.dra.utilisation import PoolKey, newest_by_pool

_HOSTNAME = "kubernetes.io/hostname"
_LONGEST_NAME = 253
_LONGEST_LABEL = 63
_HISTORY = ("resourceVersion", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")
_MACHINE_IDENTITY = ("providerID", "podCIDR", "podCIDRs")


def copy_node(
    node: Node, slices: Iterable[ResourceSlice], pods: Sequence[Pod], claims: Iterable[ResourceClaim], new_name: str
) -> list[KubeObject]:
    """The new Node, then its slices, claims and pods. The same arguments always give the same objects.

    Every pod is copied, and bound to the new node. Of the slices, those local to the node are copied. Of the claims,
    those that a pod owns, or uses and that hold the node's own devices. Pods go on sharing any other claim.
    Raises InvalidInput for a bad name, or if a claim to be copied holds a device that is not the node's own.
    """
    pools = _local_pools(node, slices)
    copier = _Copier(node, new_name, set(pools))
    objects = [copier.node()]
    objects += [copier.slice(each, len(pool)) for pool in pools.values() for each in pool]
    users = {pod.meta.key: _claim_keys(pod) for pod in pods}
    copied = set()
    for claim in claims:
        owner = next((pod for pod in pods if owned_by(claim, pod)), None)
        consumers = [pod for pod in pods if pod is owner or claim.meta.key in users[pod.meta.key]]
        if owner or (consumers and copier.holds_local_device(claim)):
            objects.append(copier.claim(claim, owner, consumers))
            copied.add(claim.meta.key)
    return objects + [copier.pod(pod, copied) for pod in pods]


def _local_pools(node: Node, slices: Iterable[ResourceSlice]) -> dict[PoolKey, list[ResourceSlice]]:
    """Each pool's slices on this node, with the counter sets that their devices may draw on."""
    pools = {}
    for key, pool in newest_by_pool(slices).items():
        homes = [each.reach.node if each.reach else "" for each in pool]
        if node.meta.name in homes:
            pools[key] = [
                each
                for each, home in zip(pool, homes, strict=True)
                if home == node.meta.name or (each.counter_sets and not each.devices and not home)
            ]
    return pools


def _claim_keys(pod: Pod) -> set[str]:
    names = (pod.extended_claim, *(entry.claim or entry.generated for entry in pod.claims))
    return {object_key(pod.meta.namespace, name) for name in names if name}


class _Copier:
    def __init__(self, node: Node, new_name: str, pools: set[PoolKey]) -> None:
        self._node, self._new_name, self._pools = node, new_name, pools
        self._hostname = new_name if len(new_name) <= _LONGEST_LABEL else self._marked(new_name, "", _LONGEST_LABEL)

    def node(self) -> KubeObject:
        document = self._document(self._node, self._new_name)
        metadata = document["metadata"]
        metadata["labels"] = {**self._node.meta.labels, _HOSTNAME: self._hostname}
        for field in _MACHINE_IDENTITY:
            (document.get("spec") or {}).pop(field, None)
        return _read(document)

    def slice(self, original: ResourceSlice, count: int) -> KubeObject:
        document = self._document(original, self._name(original.meta.name))
        for owner in document["metadata"].get("ownerReferences") or ():
            if owner["kind"] == "Node":
                owner.update(name=self._new_name, uid=self._uid(self._node))
        spec = document["spec"]
        for field in ("allNodes", "nodeSelector", "perDeviceNodeSelection"):
            spec.pop(field, None)
        spec["nodeName"] = self._new_name
        spec["pool"].update(name=self._name(original.pool), resourceSliceCount=count)
        return _read(document)

    def holds_local_device(self, claim: ResourceClaim) -> bool:
        results = claim.allocation.results if claim.allocation else ()
        return any((result.driver, result.pool) in self._pools for result in results if not result.admin)

    def claim(self, original: ResourceClaim, owner: Pod | None, consumers: list[Pod]) -> KubeObject:
        document = self._document(original, self._name(original.meta.name))
        if owner:
            pod = {"apiVersion": "v1", "kind": "Pod", "name": self._name(owner.meta.name), "uid": self._uid(owner)}
            document["metadata"]["ownerReferences"] = [{**pod, "controller": True, "blockOwnerDeletion": True}]
        if original.allocation is None:
            document.pop("status", None)
        else:
            self._move_allocation(original, document["status"])
            document["status"]["reservedFor"] = [
                reservation(self._name(pod.meta.name), self._uid(pod))
                for pod in consumers
                if pod is owner or reserved_for(original, pod)
            ]
        return _read(document)

    def pod(self, original: Pod, copied_claims: set[str]) -> KubeObject:
        document = self._document(original, self._name(original.meta.name))
        spec, status = document["spec"], document.get("status") or {}
        spec["nodeName"] = self._new_name
        if _HOSTNAME in (spec.get("nodeSelector") or ()):
            spec["nodeSelector"][_HOSTNAME] = self._hostname
        if original.choice.required:
            self._repoint(spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"])
        references = (
            *(spec.get("resourceClaims") or ()),
            *(status.get("resourceClaimStatuses") or ()),
            *(status.get("nodeAllocatableResourceClaimStatuses") or ()),
            status.get("extendedResourceClaimStatus") or {},
        )
        for reference in references:
            name = reference.get("resourceClaimName")
            if name and object_key(original.meta.namespace, name) in copied_claims:
                reference["resourceClaimName"] = self._name(name)
        return _read(document)

    def _move_allocation(self, claim: ResourceClaim, status: Json) -> None:
        allocation = status["allocation"]
        results = (allocation.get("devices") or {}).get("results") or ()
        taken = [result for result in results if not result.get("adminAccess")]
        for result in taken:
            if (result["driver"], result["pool"]) not in self._pools:
                raise InvalidInput(
                    "status.allocation",
                    f"device {quote(result['device'])} of pool {quote(result['pool'])} is not local to node "
                    f"{self._node.meta.name}, so a copy would hold it a second time",
                    "leave its pod out of the copy",
                    f"ResourceClaim {claim.meta.key}",
                )
        moved = {_device_of(result) for result in taken}
        for entry in (*taken, *(entry for entry in status.get("devices") or () if _device_of(entry) in moved)):
            entry["pool"] = self._name(entry["pool"])
        if taken:
            on_node = {"key": "metadata.name", "operator": "In", "values": [self._new_name]}
            allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": [on_node]}]}
        elif allocation.get("nodeSelector"):
            self._repoint(allocation["nodeSelector"])

    def _repoint(self, selector: Json) -> None:
        """Makes a selector that asks for the old node by name, as a DaemonSet's pods do, ask for the new one."""
        renames = {
            ("metadata.name", self._node.meta.name): self._new_name,
            (_HOSTNAME, self._node.meta.labels.get(_HOSTNAME)): self._hostname,
        }
        for term in selector.get("nodeSelectorTerms") or ():
            for part in (*(term.get("matchFields") or ()), *(term.get("matchExpressions") or ())):
                if part["operator"] == "In":
                    part["values"] = [renames.get((part["key"], value), value) for value in part["values"]]

    def _document(self, original: KubeObject, name: str) -> Json:
        document = original.document()
        document["metadata"].update(name=name, uid=self._uid(original))
        for field in _HISTORY:
            document["metadata"].pop(field, None)
        return document

    def _name(self, old: str) -> str:
        return self._marked(f"{old}-{self._new_name}", old, _LONGEST_NAME)

    def _marked(self, name: str, old: str, longest: int) -> str:
        """A digest keeps names apart that are cut short, or that join up alike, as a-b on c and a on b-c do."""
        mark = self._digest(old).hex()[:10]
        return f"{name[: longest - len(mark) - 1].rstrip('-./')}-{mark}"

    def _uid(self, original: KubeObject) -> str:
        return str(UUID(bytes=self._digest(f"{original.kind} {original.meta.key} {original.meta.uid}"), version=4))

    def _digest(self, text: str) -> bytes:
        return hashlib.blake2b(f"{text}\n{self._new_name}".encode(), digest_size=16).digest()


def _device_of(entry: Json) -> tuple[object, ...]:
    return entry.get("driver"), entry.get("pool"), entry.get("device")


def _read(document: Json) -> KubeObject:
    copy = read_object(document)
    assert isinstance(copy, KubeObject)
    return copy
