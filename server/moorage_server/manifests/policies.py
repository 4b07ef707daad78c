"""Reads Namespaces, PriorityClasses, RuntimeClasses, PodGroups and PodDisruptionBudgets.

Each reader takes the object's top-level fields, its metadata and the bytes that will be stored for it.
"""

from __future__ import annotations

import re

from msgspec.structs import replace

from moorage_server.manifests.fields import INT32_MIN, Fields
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import LABEL_KEY, SUBDOMAIN
from moorage_server.manifests.pods import PREEMPTION_POLICIES, read_claim_entries
from moorage_server.manifests.resources import amounts, read_resource_list
from moorage_server.manifests.selectors import label_selector, node_toleration
from moorage_server.model.base import Meta
from moorage_server.model.errors import quote
from moorage_server.model.policies import Namespace, PodDisruptionBudget, PodGroup, PriorityClass, RuntimeClass

PRIORITY_CLASS_FIELDS = frozenset({"value", "globalDefault", "description", "preemptionPolicy"})
RUNTIME_CLASS_FIELDS = frozenset({"handler", "overhead", "scheduling"})

_GROUP_FIELDS = frozenset({
    "podGroupTemplateRef", "workloadRef", "schedulingPolicy", "schedulingConstraints", "resourceClaims",
    "disruptionMode", "priorityClassName", "priority", "preemptionPolicy", "parentCompositePodGroupName",
})  # fmt: skip
"""The fields of all versions."""


def read_namespace(root: Fields, meta: Meta, packed: bytes) -> Namespace:
    """Adds the name label that the API server gives every namespace, since namespace selectors rely on it."""
    return Namespace(replace(meta, labels={**meta.labels, "kubernetes.io/metadata.name": meta.name}), packed)


def read_priority_class(root: Fields, meta: Meta, packed: bytes) -> PriorityClass:
    preempts = root.enum("preemptionPolicy", PREEMPTION_POLICIES, "PreemptLowerPriority") != "Never"
    return PriorityClass(
        meta, packed, root.integer("value", INT32_MIN, default=0), root.boolean("globalDefault"), preempts
    )


def read_runtime_class(root: Fields, meta: Meta, packed: bytes) -> RuntimeClass:
    scheduling, overhead = root.child("scheduling"), root.child("overhead")
    scheduling.allow_only({"nodeSelector", "tolerations"})
    overhead.allow_only({"podFixed"})
    return RuntimeClass(
        meta,
        packed,
        selector=tuple(sorted(read_labels(scheduling.child("nodeSelector")).items())),
        tolerations=tuple(map(node_toleration, scheduling.children("tolerations"))),
        overhead=amounts(read_resource_list(overhead.child("podFixed")).items()),
    )


def read_pod_group(root: Fields, meta: Meta, packed: bytes) -> PodGroup:
    return _read_group(root, meta, packed, "minCount")


def read_composite_pod_group(root: Fields, meta: Meta) -> PodGroup:
    """A CompositePodGroup has the fields of a PodGroup, but its minimum counts groups."""
    return _read_group(root, meta, b"", "minGroupCount")


def _read_group(root: Fields, meta: Meta, packed: bytes, minimum_field: str) -> PodGroup:
    spec = root.child("spec").collecting_unsupported()
    spec.allow_only(_GROUP_FIELDS)
    min_count = read_minimum(spec.child("schedulingPolicy"), minimum_field)
    constraints = spec.child("schedulingConstraints")
    constraints.allow_only({"topology"})
    keys = []
    for each in constraints.children("topology", 1):
        each.allow_only({"key"})
        keys.append(each.name("key", LABEL_KEY))
    return PodGroup(
        meta,
        packed,
        min_count=min_count,
        topology_key=keys[0] if keys else "",
        claims=read_claim_entries(spec, root.child("status")),
        preempts=spec.enum("preemptionPolicy", PREEMPTION_POLICIES, "PreemptLowerPriority") != "Never",
        priority=spec.optional_integer("priority", INT32_MIN),
        priority_class=spec.optional_name("priorityClassName", SUBDOMAIN),
        disrupted_together=_is_disrupted_together(spec),
        parent=spec.optional_name("parentCompositePodGroupName", SUBDOMAIN),
        unsupported=spec.unsupported_paths("spec"),
    )


def read_minimum(policy: Fields, field: str) -> int | None:
    """The minimum of a scheduling policy. None for the basic policy."""
    policy.allow_only({"basic", "gang"})
    policy.child("gang").allow_only({field})
    policy.child("basic").allow_only(frozenset())
    # A policy from a later release is unsupported, and takes the place of both of these.
    known = policy.values.keys() <= {"basic", "gang"}
    return policy.child("gang").integer(field, 1) if known and policy.one_of("basic", "gang") == "gang" else None


def _is_disrupted_together(spec: Fields) -> bool:
    """disruptionMode is a word up to Kubernetes 1.36, and a mapping after it."""
    if type(spec.values.get("disruptionMode")) is str:
        return spec.enum("disruptionMode", ("Pod", "PodGroup"), "Pod") == "PodGroup"
    mode = spec.child("disruptionMode")
    mode.allow_only({"single", "all"})
    return mode.has("all")


def read_disruption_budget(root: Fields, meta: Meta, packed: bytes) -> PodDisruptionBudget:
    spec, status = root.child("spec"), root.child("status")
    spec.refuse_typos({"selector", "minAvailable", "maxUnavailable", "unhealthyPodEvictionPolicy"})
    if spec.has("minAvailable") and spec.has("maxUnavailable"):
        spec.refuse(None, "sets minAvailable and maxUnavailable", "keep one of them")
    return PodDisruptionBudget(
        meta,
        packed,
        selector=spec.optional("selector", label_selector),
        min_available=_count_or_percentage(spec, "minAvailable"),
        max_unavailable=_count_or_percentage(spec, "maxUnavailable"),
        allowed=status.integer("disruptionsAllowed", default=0) if status.values else None,
        disrupted=frozenset(map(str, status.child("disruptedPods").values)),
    )


def _count_or_percentage(spec: Fields, key: str) -> int | str | None:
    value = spec.values.get(key)
    if type(value) is not str:
        return spec.optional_integer(key)
    if not (percentage := re.fullmatch(r"0*((?:100|[0-9]{1,2})%)", value)):
        spec.refuse(key, f"{quote(value)} is not a percentage", 'write a count such as 2, or "0%" to "100%"')
    return percentage[1] if percentage else value
