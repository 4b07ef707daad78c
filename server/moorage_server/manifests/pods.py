"""Reads a Pod manifest.

The replicas of a workload have nearly identical specs. So the part that they have in common is read once and cached,
and only the rest, such as the node, claims, volumes and status, is read for each pod.
"""

from __future__ import annotations

from collections.abc import Set

from msgspec.structs import replace

from moorage_server.manifests.affinity import OwningPod, read_node_constraints, read_topology
from moorage_server.manifests.bound_requests import STATUS_FIELDS, OlderRequests, requests_of_bound_pod
from moorage_server.manifests.fields import INT32_MIN, Fields, interned, memoised, pack
from moorage_server.manifests.names import DNS_LABEL, LABEL_KEY, SUBDOMAIN
from moorage_server.manifests.node_features import are_plain_mounts, features_of_spec, features_of_volumes
from moorage_server.manifests.resources import (
    ContainerRequests,
    PodResources,
    container_resources,
    pod_level_requests,
    read_resource_list,
)
from moorage_server.manifests.storage import pod_volumes
from moorage_server.model.base import Json, Meta, Value
from moorage_server.model.errors import quote
from moorage_server.model.pods import Amounts, HostPort, NodeConstraints, Pod, PodClaim, PodTopologyRules, PodVolume

PREEMPTION_POLICIES = ("PreemptLowerPriority", "Never")

_PER_POD_FIELDS = frozenset({"nodeName", "resourceClaims", "volumes", "hostname"})
_CLAIM_FIELDS = frozenset({"name", "resourceClaimName", "resourceClaimTemplateName"})
_PORT_FIELDS = frozenset({"name", "hostPort", "containerPort", "protocol", "hostIP"})
_NO_EXTENDED_CLAIM: tuple[str, frozenset[str]] = ("", frozenset())
_NODE_CONSTRAINT_FIELDS = ("nodeSelector", "affinity", "tolerations")
_TOPOLOGY_FIELDS = ("affinity", "topologySpreadConstraints")


class _CommonSpec(Value, frozen=True):
    """The part of a pod's spec that is the same for all replicas of a workload. Most fields are those of `Pod`."""

    resources: PodResources
    requests: Amounts
    extended: tuple[tuple[str, Amounts], ...]
    node_constraints: NodeConstraints
    ports: tuple[HostPort, ...]
    topology: PodTopologyRules | None
    uses_label_keys: bool
    """Whether `topology` may depend on the pod's own labels, in which case it is read again for each pod."""
    used_claims: tuple[str, ...]
    """The entries of spec.resourceClaims that the containers refer to."""
    priority: int | None
    priority_class: str
    preempts: bool
    runtime_class: str
    scheduler: str
    gates: tuple[str, ...]
    group: str
    workload_ref: tuple[str, ...]
    unsupported: tuple[str, ...]


def read_pod(root: Fields, meta: Meta, packed: bytes, *, accepted: bool = False) -> Pod:
    """Build a Pod from its top-level fields, its metadata and the bytes that will be stored for it.

    A spec field that Moorage cannot evaluate is not an error here. Its path goes into `Pod.unsupported`.

    Some rules apply only to a new pod, because the API server lets old pods and pod templates break them. `accepted`
    lifts those rules, as does having a node or a creationTimestamp.
    """
    spec = root.child("spec")
    values = spec.values
    spec.collected_paths = []
    has_per_pod_fields = not _PER_POD_FIELDS.isdisjoint(values)
    common_fields = spec.with_values(_without_per_pod_fields(values)) if has_per_pod_fields else spec
    node = spec.optional_name("nodeName", SUBDOMAIN) if has_per_pod_fields else ""
    accepted = accepted or bool(node or meta.created)
    common = _read_common_spec(common_fields, meta.namespace, accepted)
    requests, topology, node_constraints = common.requests, common.topology, common.node_constraints
    older_requests: OlderRequests = ()
    if common.uses_label_keys:
        owner = OwningPod(meta.namespace, accepted, tuple(meta.labels.items()), from_api_server=bool(meta.created))
        topology = read_topology(spec.subset(_TOPOLOGY_FIELDS), owner)

    status = root.child("status") if "status" in root.values else None
    claims = read_claim_entries(spec, status) if "resourceClaims" in values else ()
    for name in common.used_claims:
        if all(claim.name != name for claim in claims):
            spec.refuse("resourceClaims", f"lacks {quote(name)}, which a container uses", "add an entry of that name")
    volumes: tuple[PodVolume, ...] = ()
    if "volumes" in values:
        volumes = pod_volumes(spec, meta.name)
        node_constraints = _with_features(node_constraints, features_of_volumes(spec))
    phase = "Pending"
    extended_claim, extended_by_claim = _NO_EXTENDED_CLAIM
    if status:
        phase = status.text("phase", "Pending")
        if "extendedResourceClaimStatus" in status.values:
            extended_claim, extended_by_claim = _extended_claim(status.child("extendedResourceClaimStatus"))
        if node and not status.values.keys().isdisjoint(STATUS_FIELDS):
            requests, older_requests = requests_of_bound_pod(status, common.resources)
    unsupported = common.unsupported
    if spec.collected_paths:
        unsupported = tuple(sorted({*unsupported, *spec.unsupported_paths("spec")}))
    # The arguments are positional because this runs for every pod, and keywords are slower.
    return Pod(
        meta,
        packed,
        requests,
        node_constraints,
        node,
        phase,
        common.ports,
        topology,
        volumes,
        claims,
        common.extended,
        extended_claim,
        extended_by_claim,
        common.priority,
        common.priority_class,
        common.preempts,
        common.runtime_class,
        common.scheduler,
        common.gates,
        common.group,
        unsupported,
        status.text("nominatedNodeName") if status and not node else "",
        older_requests,
        status.text("startTime") if status else "",
        common.workload_ref,
    )


def read_claim_entries(spec: Fields, status: Fields | None) -> tuple[PodClaim, ...]:
    """The resourceClaims of a pod or a pod group."""
    generated = {}
    if status:
        for each in status.children("resourceClaimStatuses"):
            generated[each.text("name")] = each.optional_name("resourceClaimName", SUBDOMAIN)
    claims = []
    for entry in spec.children("resourceClaims"):
        entry.allow_only(_CLAIM_FIELDS)
        name = entry.name("name", DNS_LABEL)
        # An entry with only a name and one other field cannot set both, so the usual case skips this check.
        if len(entry.values) != 2:
            entry.one_of("resourceClaimName", "resourceClaimTemplateName")
        if entry.values.get("resourceClaimTemplateName"):
            template = entry.name("resourceClaimTemplateName", SUBDOMAIN)
            claims.append(PodClaim(name, template=template, generated=generated.get(name)))
        else:
            claims.append(PodClaim(name, entry.name("resourceClaimName", SUBDOMAIN)))
    if len(claims) > 1:
        spec.require_unique("resourceClaims", [claim.name for claim in claims])
    return tuple(claims)


def _without_per_pod_fields(spec: Json) -> Json:
    """The spec without the fields that differ between replicas.

    That includes ordinary volumeMounts, because each pod's service account token volume has a random name.
    """
    shared = spec.copy()
    for key in _PER_POD_FIELDS:
        shared.pop(key, None)
    if "volumes" in spec:
        for key in ("containers", "initContainers"):
            if type(containers := shared.get(key)) is list:
                shared[key] = list(map(_without_plain_mounts, containers))
    return shared


def _without_plain_mounts(container: object) -> object:
    if type(container) is dict and are_plain_mounts(container.get("volumeMounts")):
        return {**container, "volumeMounts": None}
    return container


def _with_features(constraints: NodeConstraints, features: Set[str]) -> NodeConstraints:
    if not features:
        return constraints
    return interned(replace(constraints, features=tuple(sorted({*constraints.features, *features}))))


@memoised
def _read_common_spec(spec: Fields, namespace: str, accepted: bool) -> _CommonSpec:
    spec = spec.collecting_unsupported()
    features = features_of_spec(spec)
    containers, ports, used_claims = _containers(spec)
    resources = PodResources(
        containers,
        pod_level_requests(spec.child("resources"), containers, compare=not accepted) if spec.has("resources") else (),
        tuple(read_resource_list(spec.child("overhead")).items()) if spec.has("overhead") else (),
    )
    rules = spec.subset(_TOPOLOGY_FIELDS)
    return _CommonSpec(
        resources=resources,
        requests=resources.total(),
        extended=resources.extended(),
        node_constraints=_with_features(read_node_constraints(spec.subset(_NODE_CONSTRAINT_FIELDS)), features),
        ports=ports,
        topology=read_topology(rules, OwningPod(namespace, accepted)) if rules.values else None,
        # One byte search finds both matchLabelKeys and mismatchLabelKeys, at any depth.
        uses_label_keys=bool(rules.values) and b"matchLabelKeys" in pack(rules.values),
        used_claims=used_claims,
        priority=spec.optional_integer("priority", INT32_MIN),
        priority_class=spec.optional_name("priorityClassName", SUBDOMAIN),
        preempts=spec.enum("preemptionPolicy", PREEMPTION_POLICIES, "PreemptLowerPriority") != "Never",
        runtime_class=spec.optional_name("runtimeClassName", SUBDOMAIN),
        scheduler=spec.text("schedulerName", "default-scheduler"),
        gates=tuple([gate.name("name", LABEL_KEY) for gate in spec.children("schedulingGates")]),
        group=spec.optional("schedulingGroup", _pod_group_name) or "",
        workload_ref=spec.optional("workloadRef", _workload_ref) or (),
        unsupported=spec.unsupported_paths("spec"),
    )


def _containers(spec: Fields) -> tuple[tuple[ContainerRequests, ...], tuple[HostPort, ...], tuple[str, ...]]:
    """The containers' requests, the host ports that stay open while the pod runs, and the claims that are used."""
    spec.require("containers")
    host_network = spec.boolean("hostNetwork")
    containers: list[ContainerRequests] = []
    ports: list[HostPort] = []
    used_claims: list[str] = []
    for init, key in ((True, "initContainers"), (False, "containers")):
        for fields in spec.children(key):
            sidecar = init and fields.enum("restartPolicy", ("Always", "OnFailure", "Never"), "") == "Always"
            requests, claims = container_resources(fields.child("resources"))
            containers.append(ContainerRequests(fields.name("name", DNS_LABEL), requests, init, sidecar))
            used_claims += claims
            host_ports = [port for each in fields.children("ports") if (port := _host_port(each, host_network, init))]
            if sidecar or not init:
                ports += host_ports
    if len(containers) > 1:
        spec.require_unique("containers", [container.name for container in containers])
    return tuple(containers), tuple(dict.fromkeys(ports)), tuple(dict.fromkeys(used_claims))


def _host_port(fields: Fields, host_network: bool, init: bool) -> HostPort | None:
    """The host port that an entry of a container's ports opens, if any. With hostNetwork, every entry opens one."""
    fields.allow_only(_PORT_FIELDS)
    protocol = fields.enum("protocol", ("TCP", "UDP", "SCTP"), "TCP")
    port = fields.integer("hostPort", 0, 65535, default=0)
    if host_network:
        container_port = fields.integer("containerPort", 1, 65535)
        # The API server does not compare the two in an init container or a sidecar.
        if port not in (0, container_port) and not init:
            fields.refuse(
                "hostPort", f"{port} differs from containerPort {container_port}", "with hostNetwork, make them equal"
            )
        port = port or container_port
    return HostPort(port, protocol, fields.text("hostIP", "0.0.0.0")) if port else None


def _pod_group_name(fields: Fields) -> str:
    fields.allow_only({"podGroupName"})
    return fields.name("podGroupName", SUBDOMAIN)


def _workload_ref(fields: Fields) -> tuple[str, ...]:
    fields.allow_only({"name", "podGroup", "podGroupReplicaKey"})
    names = (fields.name("name", SUBDOMAIN), fields.name("podGroup", DNS_LABEL))
    return (*names, replica) if (replica := fields.optional_name("podGroupReplicaKey", DNS_LABEL)) else names


def _extended_claim(fields: Fields) -> tuple[str, frozenset[str]]:
    """The name of the claim that was generated for the pod's extended resources, and the resources that it provides."""
    provided = frozenset(each.text("resourceName") for each in fields.children("requestMappings"))
    return fields.optional_name("resourceClaimName", SUBDOMAIN), provided
