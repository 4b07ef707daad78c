"""Pods."""

from __future__ import annotations

from moorage_server.manifests.affinity import Subject, read_choice, read_topology
from moorage_server.manifests.fields import INT32, Fields, memoised, pack
from moorage_server.manifests.names import DNS_LABEL, KEY, SUBDOMAIN
from moorage_server.manifests.pod_fields import CONTAINER_FIELDS, POD_SPEC_FIELDS, Treatment
from moorage_server.manifests.resources import (
    Container,
    PodResources,
    bound_requests,
    container_resources,
    pod_level_requests,
    resource_list,
)
from moorage_server.manifests.storage import pod_volumes
from moorage_server.model.base import Json, Meta, Value
from moorage_server.model.errors import quote
from moorage_server.model.pods import Amounts, HostPort, NodeChoice, Pod, PodClaim, Topology

PREEMPTION_POLICIES = ("PreemptLowerPriority", "Never")

_SUPPORTED = frozenset(name for name, treatment in POD_SPEC_FIELDS.items() if treatment is not Treatment.REFUSED)
_PER_POD = frozenset({"nodeName", "resourceClaims", "volumes", "hostname"})
_PHASES = ("Pending", "Running", "Succeeded", "Failed", "Unknown")
_CLAIM_FIELDS = frozenset({"name", "resourceClaimName", "resourceClaimTemplateName"})
_PORT_FIELDS = frozenset({"name", "hostPort", "containerPort", "protocol", "hostIP"})
_RESIZE_FIELDS = ("containerStatuses", "initContainerStatuses", "resources", "nodeAllocatableResourceClaimStatuses")
_NO_EXTENDED_CLAIM: tuple[str, frozenset[str]] = ("", frozenset())
_CHOICE_FIELDS = ("nodeSelector", "affinity", "tolerations")
_TOPOLOGY_FIELDS = ("affinity", "topologySpreadConstraints")


class _Shape(Value, frozen=True):
    """What the pods of one workload have in common."""

    resources: PodResources
    requests: Amounts
    extended: tuple[tuple[str, Amounts], ...]
    choice: NodeChoice
    ports: tuple[HostPort, ...]
    topology: Topology | None
    uses_label_keys: bool
    used_claims: tuple[str, ...]
    priority: int | None
    priority_class: str
    preempts: bool
    runtime_class: str
    scheduler: str
    gates: tuple[str, ...]
    group: str
    unsupported: tuple[str, ...]


def read_pod(root: Fields, meta: Meta, packed: bytes) -> Pod:
    spec = root.child("spec")
    values = spec.values
    spec.notes = []
    own = not _PER_POD.isdisjoint(values)
    shape = _shape(spec.having(_shared_part(values)) if own else spec, meta.namespace)
    requests, topology = shape.requests, shape.topology
    if shape.uses_label_keys:
        subject = Subject(meta.namespace, tuple(meta.labels.items()), bool(meta.created))
        topology = read_topology(_part(spec, _TOPOLOGY_FIELDS), subject)

    node = spec.optional_name("nodeName", SUBDOMAIN) if own else ""
    status = root.child("status") if "status" in root.values else None
    claims = read_claim_entries(spec, status) if "resourceClaims" in values else ()
    for name in shape.used_claims:
        if all(claim.name != name for claim in claims):
            spec.refuse("resourceClaims", f"lacks {quote(name)}, which a container uses", "add an entry of that name")
    volumes = pod_volumes(spec, meta.name) if "volumes" in values else ()
    phase = "Pending"
    extended_claim, extended_by_claim = _NO_EXTENDED_CLAIM
    if status:
        phase = status.choice("phase", _PHASES, "Pending")
        if "extendedResourceClaimStatus" in status.values:
            extended_claim, extended_by_claim = _extended_claim(status.child("extendedResourceClaimStatus"))
        if node and not status.values.keys().isdisjoint(_RESIZE_FIELDS):
            requests = bound_requests(status, shape.resources)
    return Pod(
        meta,
        packed,
        requests,
        shape.choice,
        node,
        phase,
        shape.ports,
        topology,
        volumes,
        claims,
        shape.extended,
        extended_claim,
        extended_by_claim,
        shape.priority,
        shape.priority_class,
        shape.preempts,
        shape.runtime_class,
        shape.scheduler,
        shape.gates,
        shape.group,
        tuple(sorted({*shape.unsupported, *spec.unsupported("spec")})) if spec.notes else shape.unsupported,
    )


def read_claim_entries(spec: Fields, status: Fields | None) -> tuple[PodClaim, ...]:
    """The resourceClaims of a pod or a pod group."""
    generated = {}
    if status:
        for each in status.children("resourceClaimStatuses"):
            generated[each.text("name")] = each.optional_name("resourceClaimName", SUBDOMAIN)
    claims = []
    for entry in spec.children("resourceClaims"):
        entry.only(_CLAIM_FIELDS)
        name = entry.name("name", DNS_LABEL)
        if len(entry.values) != 2:
            entry.one_of("resourceClaimName", "resourceClaimTemplateName")
        if entry.values.get("resourceClaimTemplateName"):
            claims.append(PodClaim(name, "", entry.name("resourceClaimTemplateName", SUBDOMAIN), generated.get(name)))
        else:
            claims.append(PodClaim(name, entry.name("resourceClaimName", SUBDOMAIN)))
    if len(claims) > 1:
        spec.distinct("resourceClaims", [claim.name for claim in claims])
    return tuple(claims)


def _shared_part(spec: Json) -> Json:
    """The spec without what differs between replicas. Mounts do, since each token volume has a random name."""
    shared = spec.copy()
    for key in _PER_POD:
        shared.pop(key, None)
    if "volumes" in spec:
        for key in ("containers", "initContainers"):
            if type(containers := shared.get(key)) is list:
                shared[key] = [{**each, "volumeMounts": None} if type(each) is dict else each for each in containers]
    return shared


def _part(spec: Fields, keys: tuple[str, ...]) -> Fields:
    values = spec.values
    return spec.having({key: values[key] for key in keys if key in values})


@memoised
def _shape(spec: Fields, namespace: str) -> _Shape:
    spec = spec.noting()
    spec.only(_SUPPORTED)
    containers, ports, used_claims = _containers(spec)
    resources = PodResources(
        containers,
        pod_level_requests(spec.child("resources"), containers) if spec.has("resources") else (),
        tuple(resource_list(spec.child("overhead")).items()) if spec.has("overhead") else (),
    )
    rules = _part(spec, _TOPOLOGY_FIELDS)
    return _Shape(
        resources,
        resources.total(),
        resources.extended(),
        read_choice(_part(spec, _CHOICE_FIELDS)),
        ports,
        read_topology(rules, Subject(namespace)) if rules.values else None,
        bool(rules.values) and b"atchLabelKeys" in pack(rules.values),
        used_claims,
        spec.optional_integer("priority", -INT32 - 1),
        spec.optional_name("priorityClassName", SUBDOMAIN),
        spec.choice("preemptionPolicy", PREEMPTION_POLICIES, "PreemptLowerPriority") != "Never",
        spec.optional_name("runtimeClassName", SUBDOMAIN),
        spec.text("schedulerName", "default-scheduler"),
        tuple([gate.name("name", KEY) for gate in spec.children("schedulingGates")]),
        spec.optional("schedulingGroup", _group) or "",
        spec.unsupported("spec"),
    )


def _containers(spec: Fields) -> tuple[tuple[Container, ...], tuple[HostPort, ...], tuple[str, ...]]:
    """The containers, the host ports that they keep open, and the names of the claims that they use."""
    spec.require("containers")
    host_network = spec.flag("hostNetwork")
    # kube-scheduler 1.36 keeps two rare kinds of pod to the nodes that declare support for them.
    if host_network and spec.values.get("hostUsers") is False:
        spec.cannot_evaluate("hostUsers")
    containers: list[Container] = []
    ports: list[HostPort] = []
    used_claims: list[str] = []
    for init, key in ((True, "initContainers"), (False, "containers")):
        for fields in spec.children(key):
            fields.only(CONTAINER_FIELDS)
            for rule in fields.children("restartPolicyRules"):
                if rule.text("action") == "RestartAllContainers":
                    rule.cannot_evaluate("action")
            sidecar = init and fields.choice("restartPolicy", ("Always", "OnFailure", "Never"), "") == "Always"
            requests, claims = container_resources(fields.child("resources"))
            containers.append(Container(fields.name("name", DNS_LABEL), requests, init, sidecar))
            used_claims += claims
            opened = [port for each in fields.children("ports") if (port := _host_port(each, host_network))]
            if sidecar or not init:
                ports += opened
    if len(containers) > 1:
        spec.distinct("containers", [container.name for container in containers])
    return tuple(containers), tuple(dict.fromkeys(ports)), tuple(dict.fromkeys(used_claims))


def _host_port(fields: Fields, host_network: bool) -> HostPort | None:
    fields.only(_PORT_FIELDS)
    protocol = fields.choice("protocol", ("TCP", "UDP", "SCTP"), "TCP")
    port = fields.integer("hostPort", 0, 65535, default=0)
    if host_network:
        inner = fields.integer("containerPort", 1, 65535)
        if port not in (0, inner):
            fields.refuse("hostPort", f"{port} differs from containerPort {inner}", "with hostNetwork, make them equal")
        port = inner
    return HostPort(port, protocol, fields.text("hostIP", "0.0.0.0")) if port else None


def _group(fields: Fields) -> str:
    fields.only({"podGroupName"})
    return fields.name("podGroupName", SUBDOMAIN)


def _extended_claim(fields: Fields) -> tuple[str, frozenset[str]]:
    provided = frozenset(each.text("resourceName") for each in fields.children("requestMappings"))
    return fields.optional_name("resourceClaimName", SUBDOMAIN), provided
