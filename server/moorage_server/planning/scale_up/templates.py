"""Node templates, and the blueprints that they become once the cluster is known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from moorage_server.manifests import read_object
from moorage_server.model import taints
from moorage_server.model.base import Json, KubeObject
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import WELL_KNOWN_LABELS, normalise_label
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.requirements import Requirements
from moorage_server.model.selectors import Taint
from moorage_server.model.slices import ResourceSlice
from moorage_server.model.storage import CSINode
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.scheduler.eviction import observed_claims
from moorage_server.state.cluster_state import ClusterState

HOSTNAME = "kubernetes.io/hostname"
TEMPLATE_ANNOTATION = "moorage/template"

_KUBELET_LABELS = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
"""Every real node has these, and DaemonSets select on them, so a description that omits them gets the usual ones."""
_PASSING_TAINTS = frozenset(
    {
        taints.UNSCHEDULABLE.key,
        "DeletionCandidateOfClusterAutoscaler",
        "ToBeDeletedByClusterAutoscaler",
        "karpenter.sh/disrupted",
        "node.cloudprovider.kubernetes.io/shutdown",
        "node.kubernetes.io/disk-pressure",
        "node.kubernetes.io/memory-pressure",
        "node.kubernetes.io/out-of-service",
        "node.kubernetes.io/pid-pressure",
    }
)
"""They say what became of one machine, not what its kind is."""


@dataclass(frozen=True, slots=True)
class Template:
    name: str
    copy: str = ""
    """The node to copy. Empty: `objects` describe one."""
    objects: Sequence[KubeObject] = ()
    requirements: Requirements = Requirements()  # noqa: RUF009
    price: float | None = None
    max_count: int | None = None
    taints: Sequence[Taint] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Blueprint:
    """What every new node of a template is a copy of."""

    template: Template
    node: Node
    labels: dict[str, str]
    """Those that are fixed. The host name is not among them."""
    open: Requirements
    """Under the keys' current spellings."""
    unmentioned: frozenset[str]
    """Well-known keys that a description leaves to its pods."""
    slices: Sequence[ResourceSlice]
    csi: CSINode | None
    pods: Sequence[Pod] = ()
    claims: Sequence[ResourceClaim] = ()

    @property
    def open_keys(self) -> frozenset[str]:
        return self.unmentioned.union(item.key for item in self.open)


def blueprint_of(template: Template, state: ClusterState) -> Blueprint:
    return _copied(template, state) if template.copy else _described(template)


def is_daemon(pod: Pod) -> bool:
    """Whether the pod comes with its node: it is a DaemonSet's, or a static pod."""
    return any(owner.kind in ("DaemonSet", "Node") for owner in pod.meta.owners)


def reread(document: Json) -> KubeObject:
    obj = read_object(document)
    assert isinstance(obj, KubeObject)
    return obj


def as_ready(node: Node, dropped: Iterable[Taint]) -> Json:
    """The node's manifest without some of its taints, and with a Ready condition that holds."""
    document, gone = node.document(), {(taint.key, taint.effect) for taint in dropped}
    spec = document["spec"] = document.get("spec") or {}
    if kept := [each for each in spec.pop("taints", None) or () if (each["key"], each["effect"]) not in gone]:
        spec["taints"] = kept
    document["status"] = {**(document.get("status") or {}), "conditions": [{"type": "Ready", "status": "True"}]}
    return document


def _copied(template: Template, state: ClusterState) -> Blueprint:
    if (found := state.nodes.find(template.copy)) is None:
        problem, fix = f"there is no node {quote(template.copy)}", "name a node of the cluster, or describe one"
        raise InvalidInput("copy", problem, fix, f"template {template.name}")
    bound = (each.pod for _, each in sorted(found.pods.items()) if each.hold is None)
    pods = [pod for pod in bound if is_daemon(pod) and not pod.meta.deleting]
    slices = state.index(DeviceIndex).slices_on(found.name)
    local = {(each.driver, each.pool) for each in slices}
    claims = {}
    for pod in pods:
        for claim in observed_claims(state, pod):
            results = claim.allocation.results if claim.allocation else ()
            # Devices that are not the node's own cannot be copied, so each new node is given others.
            remote = any(not result.admin and (result.driver, result.pool) not in local for result in results)
            claims[claim.meta.key] = consumers.deallocate(claim) if remote and consumers.owned_by(claim, pod) else claim
    if any(each.slice_count > len(slices) for each in slices) or any(
        state.index(DeviceIndex).is_shared(*key) for key in local
    ):
        # A pool's counter sets may be published without a node's name.
        slices = [each for each in state.objects(ResourceSlice).values() if (each.driver, each.pool) in local]
    node, csi = _fresh(found.existing, template.taints), state.objects(CSINode).get(found.name)
    labels, requirements = _split(node.meta.labels.items(), template)
    return Blueprint(template, node, labels, requirements, frozenset(), slices, csi, pods, list(claims.values()))


def _described(template: Template) -> Blueprint:
    subject = f"template {template.name}"
    nodes = [each for each in template.objects if isinstance(each, Node)]
    if len(nodes) != 1:
        raise InvalidInput("manifests", f"they have {len(nodes)} Nodes", "describe exactly one", subject)
    name, slices, csi = nodes[0].meta.name, list[ResourceSlice](), None
    for each in template.objects:
        if isinstance(each, ResourceSlice) and each.reach is not None and each.reach.node == name:
            if any(other.meta.name == each.meta.name for other in slices):
                raise InvalidInput("manifests", f"ResourceSlice {each.meta.name} is there twice", "keep one", subject)
            slices.append(each)
        elif isinstance(each, CSINode) and each.meta.name == name:
            csi = each
        elif each is not nodes[0]:
            fix = "give only the Node, its CSINode, and slices with its nodeName; Apply the rest"
            raise InvalidInput("manifests", f"{each.kind} {each.meta.key} is not part of node {name}", fix, subject)
    given = nodes[0].meta.labels
    current = {normalise_label(key): value for key, value in given.items()}
    labels, requirements = _split((_KUBELET_LABELS | current | dict(given)).items(), template)
    unmentioned = WELL_KNOWN_LABELS.difference(labels, (item.key for item in requirements))
    return Blueprint(template, _fresh(nodes[0], template.taints), labels, requirements, unmentioned, slices, csi)


def _split(labels: Iterable[tuple[str, str]], template: Template) -> tuple[dict[str, str], Requirements]:
    requirements = template.requirements.normalised()
    for item in requirements:
        if item.key == HOSTNAME:
            problem = f"{HOSTNAME} is always the node's name"
        elif item.is_empty or not item.has_enough_values:
            problem = f"{item} leaves fewer than {max(item.min_values, 1)} of the label's values"
        else:
            continue
        raise InvalidInput("requirements", problem, "correct or remove the requirement", f"template {template.name}")
    fixed = {key: value for key, value in labels if key != HOSTNAME and not requirements.get(normalise_label(key))}
    return fixed, requirements


def _fresh(node: Node, added: Sequence[Taint]) -> Node:
    """As a new machine of this kind would be, once it has started."""
    passing = [each for each in node.taints if taints.is_startup_taint(each) or each.key in _PASSING_TAINTS]
    document = as_ready(node, passing)
    if added:
        merged = taints.merge((each for each in node.taints if each not in passing), added)
        document["spec"]["taints"] = [msgspec.structs.asdict(each) for each in merged]
    document["spec"].pop("unschedulable", None)
    for field in ("addresses", "images", "nodeInfo", "volumesAttached", "volumesInUse"):
        document["status"].pop(field, None)
    fresh = reread(document)
    assert isinstance(fresh, Node)
    return fresh
