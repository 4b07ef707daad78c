"""Reads Karpenter's NodePools, with the kubelet settings of the node classes that they name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import LABEL_KEY, LABEL_VALUE, SUBDOMAIN
from moorage_server.manifests.objects import describe
from moorage_server.manifests.resources import in_units
from moorage_server.manifests.selectors import NODE_EFFECTS, taint
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import parse_int64
from moorage_server.model.node_pools import NODES, POOL_LABEL, KubeletSettings, NodePool
from moorage_server.model.requirements import Requirement, Requirements
from moorage_server.model.selectors import Expression

MAX_NODE_POOLS = 64

_VERSIONS = ("karpenter.sh/v1", "karpenter.sh/v1beta1")
_OTHER_KINDS = {
    "NodeOverlay": "leave it out, and give the prices and capacities that it sets in the node sizes",
    "Provisioner": "convert it to a NodePool",
}
_CLAIM_FIELDS = frozenset({
    "requirements", "taints", "startupTaints", "nodeClassRef", "kubelet", "expireAfter", "terminationGracePeriod",
})  # fmt: skip
_KUBELET_FIELDS = frozenset({
    "maxPods", "podsPerCore", "kubeReserved", "systemReserved", "evictionHard", "evictionSoft", "clusterDNS",
    "evictionSoftGracePeriod", "evictionMaxPodGracePeriod", "imageGCHighThresholdPercent",
    "imageGCLowThresholdPercent", "cpuCFSQuota",
})  # fmt: skip
_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte")
_COMPARISONS = {"Gt": ("Gt", 0), "Lt": ("Lt", 0), "Gte": ("Gt", -1), "Lte": ("Lt", 1)}
_EVICTION_SIGNALS = {"memory.available": "memory", "nodefs.available": "ephemeral-storage"}
_PLAIN_RESOURCES = ("cpu", "memory", "ephemeral-storage", "pods", NODES)
_STARTED_LABELS = {"karpenter.sh/initialized": "true", "karpenter.sh/registered": "true"}


def read_node_pools(documents: Sequence[Json]) -> list[NodePool]:
    """The documents are NodePools and node classes. Raises InvalidInput for any other kind."""
    classes: dict[str, KubeletSettings] = {}
    pools: dict[str, NodePool] = {}
    # The classes are read first, because the pools refer to them.
    for document in sorted(documents, key=lambda each: not _is_node_class(each)):
        try:
            if _is_node_class(document):
                classes[describe(document)] = _node_class_kubelet(Fields(document).child("spec"))
                continue
            pool = _node_pool(Fields(document), classes)
            if pools.setdefault(pool.name, pool) is not pool:
                raise InvalidInput("metadata.name", "two NodePools have this name", "keep one")
        except InvalidInput as error:
            raise error.about(describe(document)) from None
        if len(pools) > MAX_NODE_POOLS:
            raise InvalidInput("node_pools", f"there are more than {MAX_NODE_POOLS}", "leave some out")
    if documents and not pools:
        raise InvalidInput("node_pools", "there is a node class, but no NodePool", "give the NodePool too")
    return list(pools.values())


def _is_node_class(document: Json) -> bool:
    return str(document.get("kind")).endswith("NodeClass")


def _node_pool(root: Fields, classes: Mapping[str, KubeletSettings]) -> NodePool:
    if (kind := root.text("kind")) != "NodePool":
        root.refuse("kind", f"{quote(kind)} is not read", _OTHER_KINDS.get(kind, "give NodePools and node classes"))
    root.enum("apiVersion", _VERSIONS)
    root.allow_only({"apiVersion", "kind", "metadata", "spec", "status"})
    metadata, spec = root.child("metadata"), root.child("spec")
    name = metadata.check_format("name", metadata.name("name", SUBDOMAIN), LABEL_VALUE)
    spec.allow_only({"template", "limits", "weight", "replicas", "disruption"})
    spec.require("template")
    template = spec.child("template")
    template.allow_only({"metadata", "spec"})
    template.child("metadata").allow_only({"labels", "annotations"})
    claim = template.child("spec")
    # The API server prints an empty `resources` in every v1beta1 pool.
    claim.allow_only(_CLAIM_FIELDS if claim.child("resources").values else _CLAIM_FIELDS | {"resources"})

    labels = {**read_labels(template.child("metadata").child("labels")), **_STARTED_LABELS, POOL_LABEL: name}
    reference = claim.child("nodeClassRef")
    reference.allow_only({"group", "apiVersion", "kind", "name"})
    provider = reference.optional_name("group", SUBDOMAIN) or reference.text("apiVersion").partition("/")[0]
    if reference.text("group"):
        key = reference.check_format("kind", f"{provider}/{reference.required_text('kind').lower()}", LABEL_KEY)
        labels[key] = reference.name("name", LABEL_VALUE)
    node_class = describe({"kind": reference.text("kind"), "metadata": {"name": reference.text("name")}})
    return NodePool(
        name=name,
        labels=labels,
        requirements=_requirements(claim, labels),
        taints=tuple(taint(each, NODE_EFFECTS) for each in claim.children("taints")),
        startup_taints=frozenset(taint(each, NODE_EFFECTS).key for each in claim.children("startupTaints")),
        limits=_limits(spec.child("limits")),
        weight=spec.optional_integer("weight", 1, 100) or 0,
        provider=provider,
        kubelet=claim.optional("kubelet", _kubelet) or classes.get(node_class, KubeletSettings()),
        inactive_because=_inactive_because(root),
    )


def _inactive_because(root: Fields) -> str:
    if root.child("spec").optional_integer("replicas") is not None:
        return "spec.replicas is set, so it does not grow for pending pods"
    if root.child("metadata").has("deletionTimestamp"):
        return "it is being deleted"
    conditions = root.child("status").children("conditions")
    if any(each.text("type") == "Ready" and each.text("status") != "True" for each in conditions):
        return "it is not Ready"
    return ""


def _requirements(claim: Fields, labels: Mapping[str, str]) -> Requirements:
    requirements = Requirements.all_of(map(_requirement, claim.children("requirements", 100))).normalised()
    for each in requirements.intersection(Requirements.of_labels(labels.items())):
        if each.is_empty or not each.has_enough_values:
            problem = f"with the labels, they leave {each.key} fewer than {max(each.min_values, 1)} of its values"
            claim.refuse("requirements", problem, "correct or remove one")
    return requirements


def _requirement(fields: Fields) -> Requirement:
    fields.allow_only({"key", "operator", "values", "minValues"})
    key, operator = fields.name("key", LABEL_KEY), fields.enum("operator", _OPERATORS)
    if key == "kubernetes.io/hostname":
        fields.refuse("key", f"Karpenter does not allow {key}", "remove the requirement")
    values = tuple(fields.check_format("values", each, LABEL_VALUE) for each in fields.texts("values", 1000))
    if operator == "In":
        fields.require("values")
    elif operator in _COMPARISONS:
        if len(values) != 1 or (bound := parse_int64(values[0])) is None:
            raise InvalidInput(fields.path("values"), f"{quote(list(values))} is not one integer", "give exactly one")
        operator, shift = _COMPARISONS[operator]
        values = (str(bound + shift),)
    return Requirement.of(Expression(key, operator, values), fields.optional_integer("minValues", 1, 50) or 0)


def _limits(fields: Fields) -> dict[str, int]:
    for name in fields.sorted_keys(LABEL_KEY):
        # A misspelt limit would limit nothing.
        if name not in _PLAIN_RESOURCES and "/" not in name and not name.startswith("hugepages-"):
            fix = f"use {', '.join(_PLAIN_RESOURCES)} or a name such as nvidia.com/gpu"
            fields.refuse(name, "is not a resource of a node", fix)
    # A limit is rounded down, unlike a request.
    amounts = {name: fields.quantity(name).millis for name in fields.values if fields.has(name)}
    return {name: millis if name == "cpu" else millis // 1000 for name, millis in amounts.items()}


def _node_class_kubelet(spec: Fields) -> KubeletSettings:
    """Azure's class has `maxPods` in its spec. Each provider has further kubelet fields of its own."""
    kubelet = spec.child("kubelet").subset(_KUBELET_FIELDS)
    if (max_pods := spec.optional_integer("maxPods")) is not None:
        kubelet = kubelet.with_values({"maxPods": max_pods, **kubelet.values})
    return _kubelet(kubelet)


def _kubelet(fields: Fields) -> KubeletSettings:
    fields.allow_only(_KUBELET_FIELDS)
    reserved, percent = Counter[str](), {}
    for part in (fields.child("kubeReserved"), fields.child("systemReserved")):
        reserved.update({name: in_units(name, part.quantity(name).millis) for name in part.values})
    thresholds = fields.child("evictionHard")
    for signal, resource in _EVICTION_SIGNALS.items():
        if match := re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?)%", str(thresholds.values.get(signal))):
            # 100% turns the threshold off.
            percent[resource] = float(match[1]) % 100
        elif thresholds.has(signal):
            reserved[resource] += in_units(resource, thresholds.quantity(signal).millis)
    return KubeletSettings(
        fields.optional_integer("maxPods"), fields.integer("podsPerCore", default=0), reserved, percent
    )
