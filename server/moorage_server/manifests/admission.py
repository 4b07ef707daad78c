"""Does to a pod what the control plane would do before kube-scheduler sees it.

A pod in a request may never have been through an API server. So Moorage applies the Priority and RuntimeClass admission
plugins itself, and generates claims from templates as the ResourceClaim controller does.
"""

from __future__ import annotations

from functools import lru_cache

import msgspec

from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.objects import unpack_object
from moorage_server.manifests.resources import amounts, read_resource_list
from moorage_server.manifests.templates import owner_reference
from moorage_server.model.base import Json, Labels, Meta, OwnerRef, object_key
from moorage_server.model.claims import ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.reasons import CannotEvaluate

POD_CLAIM_ANNOTATION = "resource.kubernetes.io/pod-claim-name"

_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


def admit(pod: Pod, runtime_class: RuntimeClass | None, priority_class: PriorityClass | None) -> Pod:
    """The pod with its RuntimeClass and PriorityClass applied. Raises CannotEvaluate if the pod contradicts them.

    `priority_class` is the class that the pod names, or else the cluster's default. If there is nothing to apply, the
    pod itself is returned, and a priority of None then means zero.
    """
    if runtime_class is None and priority_class is None and pod.priority_class not in _BUILT_IN_PRIORITIES:
        return pod
    if pod.meta.created and pod.priority is not None:
        # The API server has already admitted this pod, and does not update it when a class changes.
        return pod
    changes = _priority_changes(pod, priority_class)
    if not changes and runtime_class is None:
        return pod
    document = pod.document()
    if runtime_class:
        changes |= _runtime_class_changes(pod, document["spec"], runtime_class)
    if not changes:
        return pod
    document["spec"] |= changes
    admitted = unpack_object(pack(document))
    assert isinstance(admitted, Pod)
    return admitted


def claim_from_template(template: ResourceClaimTemplate, owner: Pod | PodGroup, entry: str, name: str) -> ResourceClaim:
    """The claim that Kubernetes' controller would make for the owner's `entry` in spec.resourceClaims."""
    api_version, labels, annotations, spec = _template_parts(template.packed, entry)
    owner_version = "v1" if isinstance(owner, Pod) else owner.document()["apiVersion"]
    namespace = owner.meta.namespace
    metadata = {
        "name": name,
        "namespace": namespace,
        "annotations": annotations,
        "ownerReferences": [owner_reference(owner_version, owner.kind, owner.meta)],
    }
    if labels:
        metadata["labels"] = labels
    packed = pack({"apiVersion": api_version, "kind": "ResourceClaim", "metadata": metadata, "spec": spec})
    owners = (OwnerRef(owner_version, owner.kind, owner.meta.name, owner.meta.uid, controller=True),)
    meta = Meta(name, namespace, object_key(namespace, name), labels, annotations, owners=owners)
    return ResourceClaim(meta, packed, template.spec)


@lru_cache(maxsize=512)
def _template_parts(packed: bytes, entry: str) -> tuple[str, Labels, Labels, msgspec.Raw]:
    """The apiVersion, labels, annotations and encoded spec for a claim generated from this stored template."""
    document = msgspec.msgpack.decode(packed)
    template = document.get("spec") or {}
    metadata = template.get("metadata") or {}
    labels = {key: value or "" for key, value in (metadata.get("labels") or {}).items()}
    annotations = {key: value or "" for key, value in (metadata.get("annotations") or {}).items()}
    annotations[POD_CLAIM_ANNOTATION] = entry
    return document["apiVersion"], labels, annotations, msgspec.Raw(pack(template.get("spec") or {}))


def _priority_changes(pod: Pod, priority_class: PriorityClass | None) -> Json:
    """The fields to set in the pod's spec for its priority class."""
    if pod.priority is not None and not pod.priority_class:
        return {}
    if priority_class:
        name, value, preempts = priority_class.meta.name, priority_class.value, priority_class.preempts
    elif pod.priority_class in _BUILT_IN_PRIORITIES:
        name, value, preempts = pod.priority_class, _BUILT_IN_PRIORITIES[pod.priority_class], True
    else:
        return {}
    if pod.priority not in (None, value):
        raise CannotEvaluate(
            f"spec.priority is {pod.priority}, but PriorityClass {name} gives {value}; remove spec.priority"
        )
    changes: Json = {} if pod.priority == value else {"priorityClassName": name, "priority": value}
    return {**changes, "preemptionPolicy": "Never"} if pod.preempts and not preempts else changes


def _runtime_class_changes(pod: Pod, spec: Json, runtime_class: RuntimeClass) -> Json:
    """The fields to set in the pod's spec to add the class's overhead, node selector and tolerations."""
    changes: Json = {}
    source = f"RuntimeClass {runtime_class.meta.name}"
    own_overhead = Fields(spec.get("overhead") or {})
    own_overhead.ignored_errors = []  # The pod was validated when it was read.
    if own_overhead.values and amounts(read_resource_list(own_overhead).items()) != runtime_class.overhead:
        raise CannotEvaluate(
            f"spec.overhead is {quote(spec['overhead'])}, which is not that of {source}; remove spec.overhead"
        )
    if runtime_class.overhead and not own_overhead.values:
        changes["overhead"] = runtime_class.document()["overhead"]["podFixed"]

    selector = dict(pod.node_constraints.selector)
    for key, value in runtime_class.selector:
        if selector.setdefault(key, value) != value:
            raise CannotEvaluate(
                f"spec.nodeSelector wants {key}={selector[key]}, but {source} wants {key}={value}; remove one"
            )
    if len(selector) > len(pod.node_constraints.selector):
        changes["nodeSelector"] = selector

    missing = [
        index for index, each in enumerate(runtime_class.tolerations) if each not in pod.node_constraints.tolerations
    ]
    if missing:
        written = runtime_class.document()["scheduling"]["tolerations"]
        changes["tolerations"] = [*(spec.get("tolerations") or ()), *(written[index] for index in missing)]
    return changes
