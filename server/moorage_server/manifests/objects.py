"""From one manifest, or its stored form, to a typed object."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from moorage_server.manifests import claims, nodes, pods, policies, slices, storage, templates
from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.metadata import read_meta
from moorage_server.manifests.names import DNS_LABEL, DRIVER, PATH_SEGMENT, SUBDOMAIN, Form
from moorage_server.manifests.scrub import scrub_daemon_set, scrub_metadata, scrub_node, scrub_pod
from moorage_server.manifests.selectors import document_fields
from moorage_server.manifests.siblings import unpack_pod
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

LARGEST_OBJECT = 3 * 1024 * 1024

_HEADER = frozenset({"apiVersion", "kind", "metadata"})
_CORE = ("v1",)
_STORAGE = ("storage.k8s.io/v1",)
_DRA = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
_DRA_WITH_ALPHA = (*_DRA, "resource.k8s.io/v1alpha3")

_unpack = msgspec.msgpack.Decoder().decode
_POD_KIND = pack("kind") + pack(Pod.kind)


class Skipped(Value, frozen=True):
    """An object whose kind does not matter to placement."""

    api_version: str
    kind: str
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class _Kind:
    model: type[KubeObject]
    versions: tuple[str, ...]
    read: Callable[[Fields, Meta, bytes], KubeObject]
    namespaced: bool = False
    scrub: Callable[[Json], Json] | None = None
    names: Form = SUBDOMAIN
    fields: frozenset[str] = _HEADER | {"spec", "status"}


_KINDS = {
    kind.model.kind: kind
    for kind in (
        _Kind(Node, _CORE, nodes.read_node, scrub=scrub_node),
        _Kind(Pod, _CORE, pods.read_pod, namespaced=True, scrub=scrub_pod),
        _Kind(Namespace, _CORE, policies.read_namespace, names=DNS_LABEL),
        _Kind(
            PriorityClass,
            ("scheduling.k8s.io/v1",),
            policies.read_priority_class,
            fields=_HEADER | policies.PRIORITY_CLASS_FIELDS,
        ),
        _Kind(
            RuntimeClass,
            ("node.k8s.io/v1",),
            policies.read_runtime_class,
            fields=_HEADER | policies.RUNTIME_CLASS_FIELDS,
        ),
        _Kind(PodGroup, ("scheduling.k8s.io/v1alpha2",), policies.read_pod_group, namespaced=True),
        _Kind(
            PodDisruptionBudget, ("policy/v1",), policies.read_disruption_budget, namespaced=True, names=PATH_SEGMENT
        ),
        _Kind(DaemonSet, ("apps/v1",), templates.read_daemon_set, namespaced=True, scrub=scrub_daemon_set),
        _Kind(DeviceClass, _DRA_WITH_ALPHA, claims.read_device_class),
        _Kind(DeviceTaintRule, _DRA_WITH_ALPHA, slices.read_taint_rule),
        _Kind(ResourceSlice, _DRA, slices.read_slice),
        _Kind(ResourceClaim, _DRA, claims.read_claim, namespaced=True),
        _Kind(ResourceClaimTemplate, _DRA, claims.read_claim_template, namespaced=True),
        _Kind(PersistentVolume, _CORE, storage.read_volume, names=PATH_SEGMENT),
        _Kind(PersistentVolumeClaim, _CORE, storage.read_volume_claim, namespaced=True, names=PATH_SEGMENT),
        _Kind(StorageClass, _STORAGE, storage.read_storage_class, fields=_HEADER | storage.STORAGE_CLASS_FIELDS),
        _Kind(CSINode, _STORAGE, storage.read_csi_node),
        _Kind(CSIDriver, _STORAGE, storage.read_csi_driver, names=DRIVER),
        _Kind(
            CSIStorageCapacity,
            _STORAGE,
            storage.read_storage_capacity,
            namespaced=True,
            fields=_HEADER | storage.CAPACITY_FIELDS,
        ),
        _Kind(VolumeAttachment, _STORAGE, storage.read_attachment),
    )
}
_BY_LOWER_CASE = {name.lower(): kind for name, kind in _KINDS.items()}

KINDS: Mapping[str, type[KubeObject]] = {name: kind.model for name, kind in _KINDS.items()}
NAMESPACED = frozenset(name for name, kind in _KINDS.items() if kind.namespaced)
API_VERSIONS: Mapping[str, tuple[str, ...]] = {name: kind.versions for name, kind in _KINDS.items()}
"""The preferred version comes first."""


def read_object(document: Json) -> KubeObject | Skipped:
    """Validates, scrubs and types one manifest, which it leaves unchanged. Raises only InvalidInput."""
    try:
        name = document.get("kind") if type(document) is dict else None
        kind = _KINDS.get(name) if type(name) is str else None
        if kind is None or document.get("apiVersion") not in kind.versions:
            return _skip(document_fields(document, ""))
        stored = _stored_form(document, kind)
        root = Fields(stored)
        packed = checked_pack(stored)
        if not stored.keys() <= kind.fields:
            _check_top_level(root, kind)
        return kind.read(root, read_meta(root.child("metadata"), kind.names, kind.namespaced), packed)
    except InvalidInput as error:
        raise error.about(describe(document)) from None


def unpack_object(packed: bytes) -> KubeObject:
    """Reads an object's `packed` bytes again. No rule of validation can refuse them."""
    return unpack_pod(packed, _unpack_in_full) if _POD_KIND in packed else _unpack_in_full(packed)


def _unpack_in_full(packed: bytes) -> KubeObject:
    root = Fields(_unpack(packed))
    root.lapses = []
    kind = _KINDS[root.values["kind"]]
    return kind.read(root, read_meta(root.child("metadata"), kind.names, kind.namespaced), packed)


def same_content(old: KubeObject, new: KubeObject) -> bool:
    """Whether the two differ at most in their resourceVersion and in the order of their keys."""
    if old.packed == new.packed:
        return True
    one, other = old.document(), new.document()
    one["metadata"].pop("resourceVersion", None)
    other["metadata"].pop("resourceVersion", None)
    return one == other


def checked_pack(document: Json) -> bytes:
    try:
        packed = pack(document)
    except OverflowError:
        raise InvalidInput("", "holds an integer that does not fit in 64 bits", "put it in quotes") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput("", f"is not plain data ({quote(str(error))})", "use only what JSON can express") from None
    if len(packed) > LARGEST_OBJECT:
        raise InvalidInput("", f"takes {len(packed):,} bytes", f"keep an object under {LARGEST_OBJECT:,}")
    return packed


def describe(document: object) -> str:
    """Names an object that may be malformed, as in "Pod default/web"."""
    if type(document) is not dict:
        return "object"
    kind, metadata = document.get("kind"), document.get("metadata")
    metadata = metadata if type(metadata) is dict else {}
    name, namespace = metadata.get("name") or metadata.get("generateName"), metadata.get("namespace")
    if type(kind) is str and kind in _KINDS:
        namespace = (namespace or "default") if kind in NAMESPACED else None
    key = "/".join(_shown(part) for part in (namespace, name) if part) if name else "without a name"
    return f"{_shown(kind) if kind else 'object'} {key}"


def check_version(root: Fields, kind: str, versions: tuple[str, ...]) -> None:
    """Refuses a near miss of a kind that Moorage reads. The same name in somebody else's API group is another kind."""
    api_version = root.text("apiVersion")
    group = api_version.rpartition("/")[0]
    # Only Kubernetes' own groups lack a dot.
    if "." in group and group != versions[0].rpartition("/")[0]:
        return
    if root.text("kind") != kind:
        root.refuse("kind", f"{quote(root.text('kind'))} is not a kind", f"did you mean {kind}?")
    if api_version not in versions:
        root.refuse(
            "apiVersion", f"{quote(api_version)} is not a version that Moorage reads", f"use {' or '.join(versions)}"
        )


def _skip(root: Fields) -> Skipped:
    name, api_version = root.required_text("kind"), root.required_text("apiVersion")
    if kind := _BY_LOWER_CASE.get(name.lower()):
        check_version(root, kind.model.kind, kind.versions)
    metadata = root.child("metadata")
    return Skipped(api_version, name, metadata.text("namespace"), metadata.text("name"))


def _stored_form(document: Json, kind: _Kind) -> Json:
    given = document.get("metadata")
    if type(given) is dict:
        metadata = scrub_metadata(given)
        if kind.namespaced and metadata.get("namespace") in (None, ""):
            metadata = {**metadata, "namespace": "default"}
        if metadata is not given:
            document = {**document, "metadata": metadata}
    return kind.scrub(document) if kind.scrub else document


def _check_top_level(root: Fields, kind: _Kind) -> None:
    """Beside a spec, a stray field is wrong indentation. Kinds without a spec gain top-level fields over time."""
    if "spec" in kind.fields:
        root.only(kind.fields)
    else:
        root.not_misspelt(kind.fields)


def _shown(part: object) -> str:
    plain = type(part) is str and len(part) <= 253 and part.isascii() and part.isprintable() and " " not in part
    return str(part) if plain else quote(part)
