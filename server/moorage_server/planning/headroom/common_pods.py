"""The cluster's own mix: the commonest shapes among its pending pods, and among those that use devices."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from moorage_server.manifests import read_object
from moorage_server.model.base import Json, KubeObject, object_key
from moorage_server.model.budget import Budget
from moorage_server.model.claims import ResourceClaim, ResourceClaimTemplate
from moorage_server.model.pods import Pod
from moorage_server.planning.replacement_pods import pending_manifest
from moorage_server.plugins import group_resources as groups
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Phase

MOST_SHAPES = 16
"""Of pending pods, and as many again of the others."""


@dataclass(slots=True)
class Shape:
    pod: Pod
    is_pending: bool
    """Whether `pod` is."""
    pending: int = 0
    running: int = 0
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    """By entry: the claims of `pod` that each copy is to have one of its own like."""

    def recipe(self) -> tuple[Json, dict[tuple[str, str], KubeObject]]:
        """A manifest to make copies from, and the templates that they need.

        A running pod stands only for the hardware that it asks for, not for its volumes or its place among others.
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


def mix_of(state: ClusterState, budget: Budget) -> tuple[list[Shape], int]:
    """The shapes, and how many pods have a rarer one."""
    shapes: dict[Hashable, Shape] = {}
    for pod, pending in _pods(state):
        budget.next_search()
        claims = _own_claims(state, pod, pending)
        key = _key(pod, pending, claims, state)
        shape = shapes.setdefault(key, Shape(pod, pending, claims=claims))
        if (not pending, pod.meta.key) < (not shape.is_pending, shape.pod.meta.key):
            shape.pod, shape.is_pending, shape.claims = pod, pending, claims
        shape.pending += pending
        shape.running += not pending
    ranked = sorted(shapes.values(), key=lambda shape: (-shape.pending, -shape.running, shape.pod.meta.key))
    waiting, others = [each for each in ranked if each.pending], [each for each in ranked if not each.pending]
    rare = waiting[MOST_SHAPES:] + others[MOST_SHAPES:]
    return waiting[:MOST_SHAPES] + others[:MOST_SHAPES], sum(each.pending + each.running for each in rare)


def _pods(state: ClusterState) -> Iterator[tuple[Pod, bool]]:
    for pod in state.objects(Pod).values():
        if pod.node:
            if (pod.claims or pod.extended) and not pod.finished:
                yield pod, False
        elif not pod.finished and not pod.meta.deleting and state.holds.of_pod(pod.meta.key, pod.meta.uid) is None:
            yield pod, True
    for hold in state.holds.by_id.values():
        if hold.phase is not Phase.BOUND and (hold.pod.claims or hold.pod.extended):
            yield hold.pod, False


def _own_claims(state: ClusterState, pod: Pod, pending: bool) -> dict[str, ResourceClaim]:
    """A pending pod that joins an allocated claim needs no devices of its own."""
    hold, claims = state.holds.of_pod(pod.meta.key, pod.meta.uid), {}
    held = {each.entry: each.key for each in hold.claims} if hold else {}
    for entry in pod.claims:
        key = held.get(entry.name) or object_key(pod.meta.namespace, entry.claim or entry.generated or "")
        claim = state.index(ClaimIndex).find(key) or state.index(ClaimIndex).generated_for(
            Pod.kind, pod.meta, entry.name
        )
        if claim is not None and not (pending and entry.claim and key in state.index(ClaimIndex).allocations):
            claims[entry.name] = claim
    return claims


def _key(pod: Pod, pending: bool, claims: dict[str, ResourceClaim], state: ClusterState) -> Hashable:
    templates, namespace = state.objects(ResourceClaimTemplate), pod.meta.namespace
    sources = (claims.get(e.name) or templates.get(object_key(namespace, e.template)) for e in pod.claims)
    specs = tuple(each.spec if each else (namespace, entry) for each, entry in zip(sources, pod.claims, strict=True))
    wanted = groups.cleared(groups.pod_annotation(pod)) if pod.meta.annotations else ""
    own = (pod.requests, pod.choice, pod.ports, specs, pod.runtime_class, wanted)
    ties = (pod.topology, pod.volumes, pod.gates, pod.group, pod.unsupported)
    return (own, namespace, ties) if pending and any(ties) else own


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
