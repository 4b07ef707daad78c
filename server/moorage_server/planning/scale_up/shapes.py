"""Pods that no rule can tell apart are one shape, which is examined once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from moorage_server.model.budget import OutOfTime
from moorage_server.model.label_names import normalise_label
from moorage_server.model.node_selection import term_requirements
from moorage_server.model.pods import AffinityTerm, NodeChoice, Pod, SpreadConstraint, Topology
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.requirements import Requirements
from moorage_server.model.selectors import NodeSelector
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import CSIStorageCapacity, PersistentVolume
from moorage_server.planning.scale_up.templates import HOSTNAME
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import WantedClaim, wanted_claims
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.volumes.matching import zones_of
from moorage_server.plugins.volumes.pod_claims import find_claims
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.cluster_state import ClusterState

Term = AffinityTerm | SpreadConstraint
NO_VERDICT = (Unschedulable, CannotEvaluate, OutOfTime)


@dataclass(slots=True, eq=False)
class Shape:
    index: int
    pod: Pod
    """One of them, with its runtime and priority classes applied."""
    shares_claims: bool
    judgeable: bool = True
    """False if something about the pod itself rules out every node."""
    tangled: bool = False
    """Where it fits depends on other pods in a way that the numeric model does not know."""
    pins: set[str] = field(default_factory=set)
    """The labels whose exact values matter to it, such as the zone of a pod that is spread over zones."""


def shapes_of(pods: Sequence[Pod], gang_keys: Mapping[str, str], context: Context) -> dict[str, Shape]:
    """By pod key. `gang_keys` has the topology key of each member of a gang."""
    terms = list(
        dict.fromkeys(term for topology in {pod.topology for pod in pods} for term in required_terms(topology))
    )
    read = sorted({part.key for term in terms if term.selector for part in term.selector.expressions})
    claims = {pod.meta.key: _claims(pod, context) for pod in pods if pod.claims}
    users = Counter(key for wanted in claims.values() for key in {claim.key for claim in wanted or ()})
    chosen = {key for key, _ in context.chosen}
    fabric = _fabric_keys(context.state)
    known: dict[Hashable, Shape] = {}
    shapes = {}
    for pod in pods:
        meta, wanted = pod.meta, claims.get(pod.meta.key, ())
        shared = any(users[claim.key] > 1 for claim in wanted or ())
        devices = [
            each.key if users[each.key] > 1 or each.claim.allocation else each.claim.spec for each in wanted or ()
        ]
        key = (
            (pod.requests, pod.choice, pod.node, pod.ports, pod.topology, pod.volumes, pod.extended, *devices),
            (pod.priority, pod.priority_class, pod.runtime_class, pod.gates, pod.group, pod.unsupported),
            (meta.namespace, bool(meta.created), gang_keys.get(meta.key), *map(meta.labels.get, read)),
            frozenset(context.state.index(TopologyIndex).imposed_on(meta)),
            groups.pod_groups(pod) if meta.annotations else None,
            meta.key if wanted is None or meta.key in chosen or any(each.allocation for each in wanted) else "",
        )
        if (shape := known.get(key)) is None:
            context.budget.next_search()
            shape = known[key] = Shape(len(known), pod, shared, tangled=shared or meta.key in chosen)
            _examine(shape, terms, fabric, wanted or (), context)
            shape.pins |= {normalise_label(gang_keys.get(meta.key, ""))} - {""}
        shapes[meta.key] = shape
    return shapes


@lru_cache(maxsize=4096)
def alternatives(choice: NodeChoice) -> tuple[Requirements, ...]:
    """What a node's labels must meet: any one of these."""
    selector = Requirements.of_labels(choice.selector)
    if choice.required is None:
        return (selector,)
    terms = filter(None, map(term_requirements, choice.required.terms))
    return tuple(selector.intersection(labels) for labels, _ in terms)


def selects_pod(term: Term, pod: Pod) -> bool:
    """By labels alone."""
    return term.selector is not None and term.selector.matches(pod.meta.labels)


def keeps_replicas_apart(term: Term) -> bool:
    """Whether an anti-affinity term is of the common kind that the numeric model knows: one such pod to a node."""
    return term.topology_key == HOSTNAME and isinstance(term, AffinityTerm) and term.namespace_selector is None


def required_terms(topology: Topology | None) -> tuple[Term, ...]:
    if topology is None:
        return ()
    return (*topology.affinity, *topology.anti_affinity, *(each for each in topology.spread if each.required))


def _claims(pod: Pod, context: Context) -> list[WantedClaim] | None:
    try:
        return wanted_claims(pod, context)
    except NO_VERDICT:
        return None


def _examine(
    shape: Shape, terms: Sequence[Term], fabric: list[str], claims: Sequence[WantedClaim], context: Context
) -> None:
    try:
        pod = shape.pod = CycleState(shape.pod, context).pod
    except NO_VERDICT:
        shape.judgeable = False
        return
    own = required_terms(pod.topology)
    apart = pod.topology.anti_affinity if pod.topology else ()
    related = [*own, *(term for term in terms if selects_pod(term, pod))]
    shape.tangled |= bool(pod.meta.annotations and groups.pod_groups(pod)) or any(
        not (term in apart and keeps_replicas_apart(term) and selects_pod(term, pod)) for term in related
    )
    imposed = (each.stance for each in context.state.index(TopologyIndex).imposed_on(pod.meta))
    keys = [term.topology_key for term in related] + [each.topology_key for each in imposed if each.weight is None]
    keys += _keys_in(claim.allocation.node_selector for claim in claims if claim.allocation)
    if claims or pod.extended:
        keys += fabric
    if pod.volumes:
        keys += _volume_keys(pod, context)
    shape.pins = set(map(normalise_label, keys))


def _fabric_keys(state: ClusterState) -> list[str]:
    """The labels that decide which shared devices a node reaches."""
    if not state.index(DeviceIndex).shared_pools():
        return []
    slices = state.objects(ResourceSlice).values()
    reaches = {reach for each in slices for reach in ([each.reach] if each.reach else (d.reach for d in each.devices))}
    return sorted(set(_keys_in(reach.selector for reach in reaches if reach)))


def _volume_keys(pod: Pod, context: Context) -> Iterator[str]:
    claims, state = find_claims(pod, context), context.state
    volumes = [each.volume for each in claims.bound]
    classes = {each.storage_class.meta.name: each.storage_class for each in claims.waiting}
    if classes:
        yield from _keys_in(each.allowed_topologies for each in classes.values())
        volumes += [each for each in state.objects(PersistentVolume).values() if _is_on_offer(each, classes)]
        for capacity in state.objects(CSIStorageCapacity).values():
            if capacity.storage_class in classes and capacity.topology:
                yield from (part.key for part in capacity.topology.expressions)
    yield from _keys_in(volume.affinity for volume in volumes)
    yield from (key for volume in volumes for key, _ in zones_of(volume))


def _is_on_offer(volume: PersistentVolume, classes: Mapping[str, object]) -> bool:
    return volume.phase != "Bound" and volume.storage_class in classes


def _keys_in(selectors: Iterable[NodeSelector | None]) -> list[str]:
    return [part.key for selector in selectors if selector for term in selector.terms for part in term.expressions]
