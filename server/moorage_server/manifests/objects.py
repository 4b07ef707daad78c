"""Builds a typed object from one manifest or from its stored bytes, using the table of the kinds that Moorage reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from moorage_server.manifests import claims, nodes, pods, policies, queues, slices, storage, templates
from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.metadata import read_meta
from moorage_server.manifests.names import DNS_LABEL, PATH_SEGMENT, SUBDOMAIN, NameFormat
from moorage_server.manifests.scrub import (
    scrub_daemon_set,
    scrub_kueue_workload,
    scrub_leader_worker_set,
    scrub_metadata,
    scrub_node,
    scrub_pod,
)
from moorage_server.manifests.selectors import document_fields
from moorage_server.manifests.stored.node_cache import unpack_node
from moorage_server.manifests.stored.pod_cache import unpack_pod
from moorage_server.manifests.stored.slice_cache import unpack_slice
from moorage_server.model import custom_resources
from moorage_server.model.base import Json, KubeObject, Meta, Value
from moorage_server.model.claims import DeviceClass, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import (
    DaemonSet,
    Namespace,
    PodDisruptionBudget,
    PodGroup,
    PriorityClass,
    RuntimeClass,
)
from moorage_server.model.queues import (
    ClusterQueue,
    Cohort,
    KueueWorkload,
    LocalQueue,
    ResourceFlavor,
    WorkloadPriorityClass,
)
from moorage_server.model.slices import DeviceTaintRule, ResourceSlice
from moorage_server.model.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)

MAX_OBJECT_BYTES = 3 * 1024 * 1024

_HEADER = frozenset({"apiVersion", "kind", "metadata"})
_CORE = ("v1",)
_STORAGE = ("storage.k8s.io/v1",)
_DRA = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
_DRA_WITH_ALPHA = (*_DRA, "resource.k8s.io/v1alpha3")
_KUEUE = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_POD_GROUP = ("scheduling.k8s.io/v1beta1", "scheduling.k8s.io/v1alpha3", "scheduling.k8s.io/v1alpha2")

_unpack = msgspec.msgpack.Decoder().decode
_SHORTCUTS = [
    (pack("kind") + pack(kind.kind), unpack)
    for kind, unpack in ((Pod, unpack_pod), (ResourceSlice, unpack_slice), (Node, unpack_node))
]
"""A faster reader for each of the most numerous kinds, with bytes that its stored objects contain."""


class Skipped(Value, frozen=True):
    """Identifies an object that was not read, because its kind does not affect placement."""

    api_version: str
    kind: str
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class _KindSpec:
    """How to read one kind."""

    model: type[KubeObject]
    versions: tuple[str, ...]
    read: Callable[[Fields, Meta, bytes], KubeObject]
    """Builds the object from its top-level fields, its metadata and the bytes to store."""
    namespaced: bool = False
    scrub: Callable[[Json], Json] | None = None
    """Removes the fields that must not be stored."""
    name_format: NameFormat = SUBDOMAIN
    fields: frozenset[str] = _HEADER | {"spec", "status"}
    """The top-level fields that the kind has."""

    @property
    def manifest_kind(self) -> str:
        """The kind as a manifest has it, without the API group."""
        return self.model.kind.partition(".")[0]


def _untyped(
    model: type[KubeObject], *versions: str, namespaced: bool = False, scrub: Callable[[Json], Json] | None = None
) -> _KindSpec:
    """A kind that is stored as it comes, for a plugin to read. A kind without a group in its name is Kubernetes'."""
    group = model.kind.partition(".")[2] or "scheduling.k8s.io"

    def read(root: Fields, meta: Meta, packed: bytes) -> KubeObject:
        root.child("spec")  # Refuses a spec that is not a mapping.
        return model(meta, packed)

    return _KindSpec(model, tuple(f"{group}/{version}" for version in versions), read, namespaced, scrub)


_KINDS = {
    kind.model.kind: kind
    for kind in (
        _KindSpec(Node, _CORE, nodes.read_node, scrub=scrub_node),
        _KindSpec(Pod, _CORE, pods.read_pod, namespaced=True, scrub=scrub_pod),
        _KindSpec(Namespace, _CORE, policies.read_namespace, name_format=DNS_LABEL),
        _KindSpec(
            PriorityClass,
            ("scheduling.k8s.io/v1",),
            policies.read_priority_class,
            fields=_HEADER | policies.PRIORITY_CLASS_FIELDS,
        ),
        _KindSpec(
            RuntimeClass,
            ("node.k8s.io/v1",),
            policies.read_runtime_class,
            fields=_HEADER | policies.RUNTIME_CLASS_FIELDS,
        ),
        _KindSpec(PodGroup, _POD_GROUP, policies.read_pod_group, namespaced=True),
        _KindSpec(
            PodDisruptionBudget,
            ("policy/v1",),
            policies.read_disruption_budget,
            namespaced=True,
            name_format=PATH_SEGMENT,
        ),
        _KindSpec(DaemonSet, ("apps/v1",), templates.read_daemon_set, namespaced=True, scrub=scrub_daemon_set),
        _KindSpec(DeviceClass, _DRA_WITH_ALPHA, claims.read_device_class),
        _KindSpec(DeviceTaintRule, _DRA_WITH_ALPHA, slices.read_taint_rule),
        _KindSpec(ResourceSlice, _DRA, slices.read_slice),
        _KindSpec(ResourceClaim, _DRA, claims.read_claim, namespaced=True),
        _KindSpec(ResourceClaimTemplate, _DRA, claims.read_claim_template, namespaced=True),
        _KindSpec(PersistentVolume, _CORE, storage.read_volume, name_format=PATH_SEGMENT),
        _KindSpec(PersistentVolumeClaim, _CORE, storage.read_volume_claim, namespaced=True, name_format=PATH_SEGMENT),
        _KindSpec(StorageClass, _STORAGE, storage.read_storage_class, fields=_HEADER | storage.STORAGE_CLASS_FIELDS),
        _KindSpec(CSINode, _STORAGE, storage.read_csi_node),
        _KindSpec(CSIDriver, _STORAGE, storage.read_csi_driver, name_format=PATH_SEGMENT),
        _KindSpec(
            CSIStorageCapacity,
            _STORAGE,
            storage.read_storage_capacity,
            namespaced=True,
            fields=_HEADER | storage.CAPACITY_FIELDS,
        ),
        _KindSpec(VolumeAttachment, _STORAGE, storage.read_attachment),
        _KindSpec(ResourceFlavor, _KUEUE, queues.read_flavor),
        _KindSpec(Cohort, _KUEUE, queues.read_cohort),
        _KindSpec(ClusterQueue, _KUEUE, queues.read_cluster_queue),
        _KindSpec(LocalQueue, _KUEUE, queues.read_local_queue, namespaced=True),
        _KindSpec(WorkloadPriorityClass, _KUEUE, queues.read_priority_class, fields=_HEADER | {"value", "description"}),
        _KindSpec(KueueWorkload, _KUEUE, queues.read_workload, namespaced=True, scrub=scrub_kueue_workload),
        _untyped(custom_resources.CompositePodGroup, "v1alpha3", namespaced=True),
        _untyped(custom_resources.Workload, "v1beta1", "v1alpha3", "v1alpha2", "v1alpha1", namespaced=True),
        _untyped(custom_resources.CoschedulingPodGroup, "v1alpha1", namespaced=True),
        _untyped(custom_resources.VolcanoPodGroup, "v1beta1", namespaced=True),
        _untyped(custom_resources.HyperNode, "v1alpha1"),
        _untyped(custom_resources.KaiPodGroup, "v2alpha2", namespaced=True),
        _untyped(custom_resources.KaiTopology, "v1alpha1"),
        _untyped(custom_resources.KueueTopology, "v1beta2", "v1beta1", "v1alpha1"),
        _untyped(custom_resources.LeaderWorkerSet, "v1", namespaced=True, scrub=scrub_leader_worker_set),
    )
}
_BY_LOWER_CASE = {name.lower(): kind for name, kind in _KINDS.items()}
_BY_MANIFEST = {(version, kind.manifest_kind): kind for kind in _KINDS.values() for version in kind.versions}

KINDS: Mapping[str, type[KubeObject]] = {name: kind.model for name, kind in _KINDS.items()}
NAMESPACED = frozenset(name for name, kind in _KINDS.items() if kind.namespaced)
API_VERSIONS: Mapping[str, tuple[str, ...]] = {name: kind.versions for name, kind in _KINDS.items()}
"""The apiVersions that are read for each kind. The preferred one comes first."""


def read_object(document: Json) -> KubeObject | Skipped:
    """Validate one manifest and build its object, without the fields that are never stored.

    The document is left unchanged. Raises only InvalidInput.
    """
    try:
        name, version = (document.get("kind"), document.get("apiVersion")) if type(document) is dict else (None, None)
        kind = _BY_MANIFEST.get((version, name)) if type(name) is str and type(version) is str else None
        if kind is None:
            return _skip(document_fields(document, ""))
        stored = _scrub_and_default(document, kind)
        root = Fields(stored)
        packed = pack_within_limits(stored)
        if not stored.keys() <= kind.fields:
            _check_top_level(root, kind)
        return kind.read(root, read_meta(root.child("metadata"), kind.name_format, kind.namespaced), packed)
    except InvalidInput as error:
        raise error.about(describe(document)) from None


def kind_of(document: Json) -> str:
    """Moorage's name for a manifest's kind, which has the API group if it is a custom resource that Moorage stores.

    The manifest may be malformed. The name is empty if it has no kind.
    """
    name, version = document.get("kind"), document.get("apiVersion")
    if type(name) is not str:
        return ""
    with_group = f"{name}.{version.rpartition('/')[0]}" if type(version) is str else name
    return with_group if with_group in _KINDS else name


def unpack_object(packed: bytes) -> KubeObject:
    """Rebuild an object from its `packed` bytes. They were accepted once, so validation errors are ignored."""
    # The byte search is only a quick guess. Each shortcut also copes with an object of another kind.
    for marker, unpack in _SHORTCUTS:
        if marker in packed:
            return unpack(packed, _unpack_uncached)
    return _unpack_uncached(packed)


def _unpack_uncached(packed: bytes) -> KubeObject:
    root = Fields(_unpack(packed))
    root.ignored_errors = []
    kind = _KINDS[kind_of(root.values)]
    return kind.read(root, read_meta(root.child("metadata"), kind.name_format, kind.namespaced), packed)


def same_content(old: KubeObject, new: KubeObject) -> bool:
    """Whether the two differ at most in their resourceVersion and in the order of their keys."""
    if old.packed == new.packed:
        return True
    one, other = old.document(), new.document()
    one["metadata"].pop("resourceVersion", None)
    other["metadata"].pop("resourceVersion", None)
    return one == other


def pack_within_limits(document: Json) -> bytes:
    """The document as msgpack. Raises InvalidInput if it is too large or is not plain data."""
    try:
        packed = pack(document)
    except OverflowError:
        raise InvalidInput("", "holds an integer that does not fit in 64 bits", "put it in quotes") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput("", f"is not plain data ({quote(str(error))})", "use only what JSON can express") from None
    if len(packed) > MAX_OBJECT_BYTES:
        raise InvalidInput("", f"takes {len(packed):,} bytes", f"keep an object under {MAX_OBJECT_BYTES:,}")
    return packed


def describe(document: object) -> str:
    """Name an object for an error message, as in "Pod default/web". The document may be malformed."""
    if type(document) is not dict:
        return "object"
    kind, metadata = kind_of(document) or document.get("kind"), document.get("metadata")
    metadata = metadata if type(metadata) is dict else {}
    name, namespace = metadata.get("name") or metadata.get("generateName"), metadata.get("namespace")
    if type(kind) is str and kind in _KINDS:
        namespace = (namespace or "default") if kind in NAMESPACED else None
    key = "/".join(_safe_name(part) for part in (namespace, name) if part) if name else "without a name"
    return f"{_safe_name(kind) if kind else 'object'} {key}"


def check_version(root: Fields, kind: str, versions: tuple[str, ...]) -> None:
    """Refuse a manifest that resembles `kind` but has the wrong capitalisation or an unsupported apiVersion.

    A kind of the same name in a third party's API group is a different kind, and is not refused.
    """
    api_version = root.text("apiVersion")
    group = api_version.rpartition("/")[0]
    # Only Kubernetes' own API groups lack a dot, so a different group with a dot belongs to a custom resource.
    if "." in group and group != versions[0].rpartition("/")[0]:
        return
    if root.text("kind") != kind:
        root.refuse("kind", f"{quote(root.text('kind'))} is not a kind", f"did you mean {kind}?")
    if api_version not in versions:
        root.refuse(
            "apiVersion", f"{quote(api_version)} is not a version that Moorage reads", f"use {' or '.join(versions)}"
        )


def _skip(root: Fields) -> Skipped:
    """Identify an object that Moorage does not read, after checking that it is not a known kind written wrongly."""
    name, api_version = root.required_text("kind"), root.required_text("apiVersion")
    group = api_version.rpartition("/")[0]
    if kind := _BY_LOWER_CASE.get(f"{name}.{group}".lower()) or _BY_LOWER_CASE.get(name.lower()):
        check_version(root, kind.manifest_kind, kind.versions)
    metadata = root.child("metadata")
    return Skipped(api_version, name, metadata.text("namespace"), metadata.text("name"))


def _scrub_and_default(document: Json, kind: _KindSpec) -> Json:
    """The manifest as it is stored: without secrets, and in the default namespace if it needs one and has none."""
    given = document.get("metadata")
    if type(given) is dict:
        metadata = scrub_metadata(given)
        if kind.namespaced and metadata.get("namespace") in (None, ""):
            metadata = {**metadata, "namespace": "default"}
        if metadata is not given:
            document = {**document, "metadata": metadata}
    return kind.scrub(document) if kind.scrub else document


def _check_top_level(root: Fields, kind: _KindSpec) -> None:
    """Check an object that has unknown top-level fields.

    In a kind that has a spec, they come from wrong indentation. Kinds without a spec gain top-level fields in newer
    Kubernetes versions, so there only typos are refused.
    """
    if "spec" in kind.fields:
        root.allow_only(kind.fields)
    else:
        root.refuse_typos(kind.fields)


def _safe_name(part: object) -> str:
    """The value itself if it looks like an ordinary name, and otherwise quoted and escaped."""
    plain = type(part) is str and len(part) <= 253 and part.isascii() and part.isprintable() and " " not in part
    return str(part) if plain else quote(part)
