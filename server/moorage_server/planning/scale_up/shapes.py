"""Groups the pending pods of a scale-up into *shapes*: equivalence classes of pods that no plugin can tell apart.

The replicas of a Deployment are usually one shape. The rest of scale-up examines one pod of each shape instead of every
pod. This module also works out what that code must know about a shape: whether the bin packing model describes it
fully, and which node labels matter to it.

The *model* is the numeric description of pods and nodes in `bin_packing`. It knows sizes, but few scheduling rules.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from moorage_server.model.label_names import normalise_label
from moorage_server.model.node_selection import term_requirements
from moorage_server.model.pods import AffinityTerm, NodeConstraints, Pod, PodTopologyRules, SpreadConstraint
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.requirements import Requirements
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.selectors import NodeSelector
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import CSIStorageCapacity, PersistentVolume
from moorage_server.planning.scale_up.nodes.label_aliases import HOSTNAME, LabelAliases
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import ResolvedClaim, resolve_claims
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.registry import PLUGINS
from moorage_server.plugins.volumes.matching import ZONE, zones_of
from moorage_server.plugins.volumes.pod_claims import PodClaims, find_claims
from moorage_server.scheduler.cycle import CycleState, admitted
from moorage_server.state.cluster_state import ClusterState

TopologyTerm = AffinityTerm | SpreadConstraint
_PREPARE_ERRORS = (Unschedulable, CannotEvaluate, OutOfTime)


@dataclass(slots=True, eq=False)
class PendingShape:
    """A group of equivalent pending pods."""

    index: int
    """Its position in the arrays of the bin packing model."""
    pod: Pod
    """One of the pods, with its RuntimeClass and PriorityClass applied."""
    shares_claims: bool
    """Whether the pod has a ResourceClaim that another pending pod also uses."""
    may_fit: bool = True
    """False if something about the pod itself, such as a missing claim, rules out every node."""
    depends_on_others: bool = False
    """Whether its fit may depend on other pods in a way that the model leaves out. Such pods are placed one by one."""
    has_zonal_volume: bool = False
    """Whether one of its bound volumes has a zone label."""
    pinned_labels: set[str] = field(default_factory=set)
    """The node labels whose exact values matter to the pod, such as the zone label if it is spread over zones."""
    label_keys: set[str] = field(default_factory=set)
    """The node labels that matter to the pod in any way, spelt as the pod and its volumes spell them."""


def shapes_of(
    pods: Sequence[Pod], gang_labels: Mapping[str, tuple[str, ...]], aliases: LabelAliases, context: Context
) -> dict[str, PendingShape]:
    """Each pod's shape, by pod key. `gang_labels` has the labels of the gang's levels for every member of a gang."""
    topologies = {pod.topology for pod in pods}
    terms = list(dict.fromkeys(term for topology in topologies for term in required_terms(topology)))
    # To the built-in plugins, a pod's label matters only if some pod's affinity or spread selects on it.
    selected_labels = sorted({part.key for term in terms if term.selector for part in term.selector.expressions})
    topology_index = context.state.index(TopologyIndex)
    claims_by_pod = {pod.meta.key: _resolve_claims(pod, context) for pod in pods if pod.claims}
    claim_users = Counter(key for claims in claims_by_pod.values() for key in {claim.key for claim in claims or ()})
    with_chosen_devices = {pod_key for pod_key, _ in context.chosen}
    device_labels = _shared_device_labels(context.state)

    by_signature: dict[Hashable, PendingShape] = {}
    shapes = {}
    for pod in pods:
        meta = pod.meta
        resolved = claims_by_pod.get(meta.key, ())
        claims = resolved or ()
        # A shared or allocated claim is the same only as itself. Any other is the same as every claim with its spec.
        devices = [own.key if claim_users[own.key] > 1 or own.claim.allocation else own.claim.spec for own in claims]
        is_unique = resolved is None or meta.key in with_chosen_devices or any(claim.allocation for claim in claims)
        unmodelled = _unmodelled_plugin_applies(pod, context)
        # Pods with equal signatures are one shape. A part that is None makes no difference between such pods.
        signature = (
            (
                pod.requests,
                pod.node_constraints,
                pod.node,
                pod.ports,
                pod.topology,
                pod.volumes,
                pod.extended,
                *devices,
            ),
            (pod.priority, pod.priority_class, pod.runtime_class, pod.gates, pod.group, pod.unsupported),
            (meta.namespace, bool(meta.created), gang_labels.get(meta.key)),
            tuple(map(meta.labels.get, selected_labels)),
            frozenset(topology_index.rules_selecting(meta)),
            group_resources.pod_groups(pod) if meta.annotations else None,
            (frozenset(meta.labels.items()), frozenset(meta.annotations.items())) if unmodelled else None,
            meta.key if is_unique else None,
        )
        if (shape := by_signature.get(signature)) is None:
            context.budget.next_search()
            shares_claims = any(claim_users[claim.key] > 1 for claim in claims)
            shape = by_signature[signature] = PendingShape(len(by_signature), pod, shares_claims)
            shape.depends_on_others = shares_claims or unmodelled or meta.key in with_chosen_devices
            _analyse(shape, terms, device_labels, claims, context)
            shape.label_keys.update(gang_labels.get(meta.key, ()))
            _pin_labels(shape, aliases)
        shapes[meta.key] = shape
    return shapes


@lru_cache(maxsize=4096)
def label_alternatives(choice: NodeConstraints) -> tuple[Requirements, ...]:
    """A pod's node selector combined with each term of its required node affinity. A node must meet any one."""
    selector = Requirements.of_labels(choice.selector)
    if choice.required is None:
        return (selector,)
    terms = filter(None, map(term_requirements, choice.required.terms))
    return tuple(selector.intersection(labels) for labels, _ in terms)


def selects_labels_of(term: TopologyTerm, pod: Pod) -> bool:
    """Whether the term's label selector matches the pod. Namespaces are not compared."""
    return term.selector is not None and term.selector.matches(pod.meta.labels)


def is_per_node_term(term: TopologyTerm) -> bool:
    """Whether an anti-affinity term is of the common kind that the bin packing model can express: one pod per node."""
    return term.topology_key == HOSTNAME and isinstance(term, AffinityTerm) and term.namespace_selector is None


def required_terms(topology: PodTopologyRules | None) -> tuple[TopologyTerm, ...]:
    """A pod's required affinity, anti-affinity and topology spread constraints."""
    if topology is None:
        return ()
    return (*topology.affinity, *topology.anti_affinity, *(spread for spread in topology.spread if spread.required))


def _unmodelled_plugin_applies(pod: Pod, context: Context) -> bool:
    """Whether a plugin that this package knows nothing about applies to the pod. See `Plugin.modelled`."""
    try:
        return any(
            plugin.prepare(admitted(pod, context), context) is not None for plugin in PLUGINS if not plugin.modelled
        )
    except _PREPARE_ERRORS:
        return True


def _resolve_claims(pod: Pod, context: Context) -> list[ResolvedClaim] | None:
    """The pod's ResourceClaims, or None if one is missing or cannot be used."""
    try:
        return resolve_claims(pod, context)
    except _PREPARE_ERRORS:
        return None


def _analyse(
    shape: PendingShape,
    all_terms: Sequence[TopologyTerm],
    device_labels: list[str],
    claims: Sequence[ResolvedClaim],
    context: Context,
) -> None:
    """Fill in the rest of a new shape. `all_terms` are the required terms of all the pending pods."""
    try:
        pod = shape.pod = CycleState(shape.pod, context).pod
    except _PREPARE_ERRORS:
        shape.may_fit = False
        return
    terms = [*required_terms(pod.topology), *(term for term in all_terms if selects_labels_of(term, pod))]
    # The only term that the model can express is anti-affinity that keeps the pod's own replicas on separate nodes.
    anti_affinity = pod.topology.anti_affinity if pod.topology else ()
    modelled = [term for term in anti_affinity if is_per_node_term(term) and selects_labels_of(term, pod)]
    if any(term not in modelled for term in terms) or (pod.meta.annotations and group_resources.pod_groups(pod)):
        shape.depends_on_others = True

    terms_of_placed_pods = (each.rule for each in context.state.index(TopologyIndex).rules_selecting(pod.meta))
    labels = [term.topology_key for term in terms]
    # A term without a weight is required, not preferred.
    labels += [term.topology_key for term in terms_of_placed_pods if term.weight is None]
    labels += _label_keys(claim.allocation.node_selector for claim in claims if claim.allocation)
    if claims or pod.extended:
        labels += device_labels
    if pod.volumes:
        volume_claims = find_claims(pod, context)
        labels += _volume_labels(volume_claims, context.state)
        zone_keys = (key for claim in volume_claims.bound for key, _ in zones_of(claim.volume))
        shape.has_zonal_volume = ZONE in map(normalise_label, zone_keys)
    shape.label_keys = set(labels)


def _pin_labels(shape: PendingShape, aliases: LabelAliases) -> None:
    """Pin the labels found so far, under their standard keys. Then add those of the node selector and affinity."""
    selected = {each.key for alternative in label_alternatives(shape.pod.node_constraints) for each in alternative}
    # The plan chooses a label that follows the zone by choosing the zone.
    exact = shape.label_keys.union(filter(aliases.follows_zone, selected))
    shape.pinned_labels = {*map(aliases.standard, exact), *map(aliases.source, exact)}
    shape.label_keys |= selected


def _shared_device_labels(state: ClusterState) -> list[str]:
    """The node labels that decide which nodes can reach the devices that belong to no single node."""
    if not state.index(DeviceIndex).shared_pools():
        return []
    reaches = set()
    for resource_slice in state.objects(ResourceSlice).values():
        if resource_slice.available_on:
            reaches.add(resource_slice.available_on)
        else:
            reaches.update(device.available_on for device in resource_slice.devices if device.available_on)
    return sorted(set(_label_keys(reach.selector for reach in reaches)))


def _volume_labels(claims: PodClaims, state: ClusterState) -> Iterator[str]:
    """The node labels that decide where a pod's volumes can be used, bound or provisioned."""
    volumes = [claim.volume for claim in claims.bound]
    classes = {claim.storage_class.meta.name: claim.storage_class for claim in claims.unbound}
    if classes:
        yield from _label_keys(storage_class.allowed_topologies for storage_class in classes.values())
        for volume in state.objects(PersistentVolume).values():
            if volume.phase != "Bound" and volume.storage_class in classes:
                volumes.append(volume)
        for capacity in state.objects(CSIStorageCapacity).values():
            if capacity.storage_class in classes and capacity.topology:
                yield from (part.key for part in capacity.topology.expressions)
    yield from _label_keys(volume.affinity for volume in volumes)
    yield from (key for volume in volumes for key, _ in zones_of(volume))


def _label_keys(selectors: Iterable[NodeSelector | None]) -> list[str]:
    terms = (term for selector in selectors if selector for term in selector.terms)
    return [expression.key for term in terms for expression in term.expressions]
