"""Finds the most common kinds of pod in a cluster, for a Headroom call that gives no pod of its own.

Pods that request the same things have the same shape. Shapes are taken from the pending pods, and from the running pods
that use devices.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from moorage_server.manifests import read_object
from moorage_server.model.base import Json, KubeObject, object_key
from moorage_server.model.claims import ResourceClaim, ResourceClaimTemplate
from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import SearchBudget
from moorage_server.planning.replacement_pods import pending_manifest
from moorage_server.plugins import group_resources
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Phase

MAX_SHAPES = 16
"""The limit on shapes that have pending pods. As many again may have only running pods."""


@dataclass(slots=True)
class PodShape:
    """Pods that request the same things."""

    pod: Pod
    """The pod that represents them: a pending one if there is any."""
    is_pending: bool
    """Whether `pod` is pending."""
    pending: int = 0
    running: int = 0
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    """The claims of `pod` of which each copy needs its own, by the pod's name for the claim."""

    def copy_manifest(self) -> tuple[Json, dict[tuple[str, str], KubeObject]]:
        """A manifest to make copies from, and the ResourceClaimTemplates that they need, by kind and key.

        A running pod represents only the hardware that it requests, so its volumes, PodGroup, pod affinity and spread
        constraints are left out.
        """
        manifest, supplied = pending_manifest(self.pod, placed=not self.is_pending), {}
        spec = manifest["spec"]
        if not self.is_pending:
            for name in ("volumes", "topologySpreadConstraints", "schedulingGroup"):
                spec.pop(name, None)
            spec["affinity"] = {
                key: part for key, part in (spec.get("affinity") or {}).items() if key == "nodeAffinity"
            }
        for index, entry in enumerate(self.pod.claims):
            if (claim := self.claims.get(entry.name)) is not None:
                template = _template_like(claim, f"moorage-headroom-{index}")
                supplied[template.kind, template.meta.key] = template
                spec["resourceClaims"][index] = {"name": entry.name, "resourceClaimTemplateName": template.meta.name}
        return manifest, supplied


def common_shapes(state: ClusterState, budget: SearchBudget) -> tuple[list[PodShape], int]:
    """The most common shapes, and how many pods have a shape that was left out."""
    shapes: dict[Hashable, PodShape] = {}
    for pod, pending in _relevant_pods(state):
        budget.next_search()
        claims = _own_claims(state, pod, pending)
        key = _shape_key(pod, pending, claims, state)
        shape = shapes.setdefault(key, PodShape(pod, pending, claims=claims))
        # A pending pod is preferred to represent the shape, and then the lowest key.
        if (not pending, pod.meta.key) < (not shape.is_pending, shape.pod.meta.key):
            shape.pod, shape.is_pending, shape.claims = pod, pending, claims
        if pending:
            shape.pending += 1
        else:
            shape.running += 1
    ranked = sorted(shapes.values(), key=lambda shape: (-shape.pending, -shape.running, shape.pod.meta.key))
    waiting, others = [each for each in ranked if each.pending], [each for each in ranked if not each.pending]
    rare = waiting[MAX_SHAPES:] + others[MAX_SHAPES:]
    return waiting[:MAX_SHAPES] + others[:MAX_SHAPES], sum(each.pending + each.running for each in rare)


def pending_pods(state: ClusterState) -> Iterator[Pod]:
    for pod in state.objects(Pod).values():
        if not (pod.node or pod.finished or pod.meta.deleting or state.holds.of_pod(pod.meta.key, pod.meta.uid)):
            yield pod


def pending_shape(pod: Pod, state: ClusterState) -> Hashable:
    """Equal for pending pods that get the same answer. The labels of one controller's pods are taken to be alike."""
    meta, shape = pod.meta, _shape_key(pod, True, _own_claims(state, pod, True), state)
    has_own_claim = any(claim.allocation for claim in observed_claims(state, pod))
    identity = meta.name if has_own_claim else meta.owners or frozenset(meta.labels.items())
    return shape, meta.namespace, identity, pod.priority, pod.nominated_node


def _relevant_pods(state: ClusterState) -> Iterator[tuple[Pod, bool]]:
    """Each pod to count, and whether it is pending. A pod with a hold (a reserved place) counts as running."""
    yield from ((pod, True) for pod in pending_pods(state))
    for pod in state.objects(Pod).values():
        if pod.node and (pod.claims or pod.extended) and not pod.finished:
            yield pod, False
    for hold in state.holds.by_id.values():
        if hold.phase is not Phase.BOUND and (hold.pod.claims or hold.pod.extended):
            yield hold.pod, False


def _own_claims(state: ClusterState, pod: Pod, pending: bool) -> dict[str, ResourceClaim]:
    """The claims for `PodShape.claims`. A pending pod that joins an allocated claim needs no devices of its own."""
    hold, claims = state.holds.of_pod(pod.meta.key, pod.meta.uid), {}
    claim_index = state.index(ClaimIndex)
    held = {each.entry: each.key for each in hold.claims} if hold else {}
    for entry in pod.claims:
        key = held.get(entry.name) or object_key(pod.meta.namespace, entry.claim or entry.generated or "")
        claim = claim_index.find(key) or claim_index.generated_for(Pod.kind, pod.meta, entry.name)
        if claim is not None and not (pending and entry.claim and key in claim_index.allocations):
            claims[entry.name] = claim
    return claims


def _shape_key(pod: Pod, pending: bool, claims: dict[str, ResourceClaim], state: ClusterState) -> Hashable:
    templates, namespace = state.objects(ResourceClaimTemplate), pod.meta.namespace
    sources = (claims.get(entry.name) or templates.get(object_key(namespace, entry.template)) for entry in pod.claims)
    specs = tuple(each.spec if each else (namespace, entry) for each, entry in zip(sources, pod.claims, strict=True))
    group_requests = (
        group_resources.without_assignment(group_resources.pod_annotation(pod)) if pod.meta.annotations else ""
    )
    own = (pod.requests, pod.node_constraints, pod.ports, specs, pod.runtime_class, group_requests)
    constraints = (pod.topology, pod.volumes, pod.gates, pod.group, pod.unsupported)
    # Copies of a running pod drop these constraints, so they tell only pending pods apart.
    return (own, namespace, constraints) if pending and any(constraints) else own


def _template_like(claim: ResourceClaim, name: str) -> KubeObject:
    document = claim.document()
    template = read_object(
        {
            "apiVersion": document["apiVersion"],
            "kind": ResourceClaimTemplate.kind,
            "metadata": {"namespace": claim.meta.namespace, "name": name},
            "spec": {"spec": document.get("spec") or {}},
        }
    )
    assert isinstance(template, ResourceClaimTemplate)
    return template
