"""Copies a node under a new name, together with its ResourceSlices, its pods and their claims.

The scale-up planner uses the copy as its prediction of a new node of the same node group, as Cluster Autoscaler does
with a template node. Every copied object gets a new name and UID, and references between them are updated.
"""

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
from moorage_server.plugins.dra.consumers import owned_by, reserved_for, reserved_for_entry
from moorage_server.plugins.dra.utilisation import PoolKey, newest_by_pool

_HOSTNAME = "kubernetes.io/hostname"
_MAX_NAME_LENGTH = 253
_MAX_LABEL_LENGTH = 63
_LIFECYCLE_FIELDS = ("resourceVersion", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")
_MACHINE_FIELDS = ("providerID", "podCIDR", "podCIDRs")


def copy_node(
    node: Node, slices: Iterable[ResourceSlice], pods: Sequence[Pod], claims: Iterable[ResourceClaim], new_name: str
) -> list[KubeObject]:
    """Returns the new Node, followed by its slices, claims and pods. The same arguments always give the same objects.

    Every pod is copied, and bound to the new node. A slice is copied if it is local to the node. A claim is copied if
    one of the pods owns it, or if one of them uses it and it holds a device of this node. The copied pods share any
    other claim with the originals.

    Raises InvalidInput for an invalid name, or if a claim that must be copied holds a device that is not local to the
    node.
    """
    pools = _local_pools(node, slices)
    copier = _NodeCopier(node, new_name, set(pools))
    objects = [copier.node()]
    objects += [copier.slice(resource_slice, len(pool)) for pool in pools.values() for resource_slice in pool]
    claims_by_pod = {pod.meta.key: _claim_keys(pod) for pod in pods}
    copied = set()
    for claim in claims:
        owner = next((pod for pod in pods if owned_by(claim, pod)), None)
        consumers = [pod for pod in pods if pod is owner or claim.meta.key in claims_by_pod[pod.meta.key]]
        if owner or (consumers and copier.holds_local_device(claim)):
            objects.append(copier.claim(claim, owner, consumers))
            copied.add(claim.meta.key)
    return objects + [copier.pod(pod, copied) for pod in pods]


def _local_pools(node: Node, slices: Iterable[ResourceSlice]) -> dict[PoolKey, list[ResourceSlice]]:
    """Each pool's slices on this node, including slices that only define the pool's shared counters."""
    pools = {}
    for key, pool in newest_by_pool(slices).items():
        node_names = [
            resource_slice.available_on.node if resource_slice.available_on else "" for resource_slice in pool
        ]
        if node.meta.name in node_names:
            pools[key] = [
                resource_slice
                for resource_slice, node_name in zip(pool, node_names, strict=True)
                # Keep this node's slices, and those that have only counters and name no node.
                if node_name == node.meta.name
                or (resource_slice.counter_sets and not resource_slice.devices and not node_name)
            ]
    return pools


def _claim_keys(pod: Pod) -> set[str]:
    names = (pod.extended_claim, *(entry.claim or entry.generated for entry in pod.claims))
    return {object_key(pod.meta.namespace, name) for name in names if name}


class _NodeCopier:
    """Makes the copy of each kind of object. `pools` has the pools that are local to the original node."""

    def __init__(self, node: Node, new_name: str, pools: set[PoolKey]) -> None:
        self._node, self._new_name, self._pools = node, new_name, pools
        self._hostname = (
            new_name if len(new_name) <= _MAX_LABEL_LENGTH else self._with_hash_suffix(new_name, "", _MAX_LABEL_LENGTH)
        )

    def node(self) -> KubeObject:
        document = self._document(self._node, self._new_name)
        metadata = document["metadata"]
        metadata["labels"] = {**self._node.meta.labels, _HOSTNAME: self._hostname}
        for field in _MACHINE_FIELDS:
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
                reserved_for_entry(self._name(pod.meta.name), self._uid(pod))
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
        if original.node_constraints.required:
            self._select_new_node(spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"])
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
        """Edit a copied claim's status so that it names the new node and its pools."""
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
            self._select_new_node(allocation["nodeSelector"])

    def _select_new_node(self, selector: Json) -> None:
        """If a node selector names the original node, as that of a DaemonSet's pod does, make it name the new one."""
        renames = {
            ("metadata.name", self._node.meta.name): self._new_name,
            (_HOSTNAME, self._node.meta.labels.get(_HOSTNAME)): self._hostname,
        }
        for term in selector.get("nodeSelectorTerms") or ():
            for requirement in (*(term.get("matchFields") or ()), *(term.get("matchExpressions") or ())):
                if requirement["operator"] == "In":
                    requirement["values"] = [
                        renames.get((requirement["key"], value), value) for value in requirement["values"]
                    ]

    def _document(self, original: KubeObject, name: str) -> Json:
        """The object's manifest, with a new name and UID."""
        document = original.document()
        document["metadata"].update(name=name, uid=self._uid(original))
        for field in _LIFECYCLE_FIELDS:
            document["metadata"].pop(field, None)
        return document

    def _name(self, old: str) -> str:
        return self._with_hash_suffix(f"{old}-{self._new_name}", old, _MAX_NAME_LENGTH)

    def _with_hash_suffix(self, name: str, old: str, max_length: int) -> str:
        """Shorten a name to fit, and add a hash that keeps it unique.

        Without the hash, two names could collide after shortening, or after joining: pod a-b on node c, and a on b-c.
        """
        suffix = self._digest(old).hex()[:10]
        return f"{name[: max_length - len(suffix) - 1].rstrip('-./')}-{suffix}"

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
