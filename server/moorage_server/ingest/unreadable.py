"""Works out what to store for an object of a real cluster that cannot be read.

Such an object is *fenced off*. An Unreadable record says what it may affect, and none of that is given out. For the
kinds that other objects depend on, the fields that can be read are also stored, as an ordinary object. An unreadable
pod thus still counts for the affinity of other pods, and an unreadable node still belongs to its zone.

The manifest may have any form, so every field is looked up without assuming its type.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from moorage_server.manifests import API_VERSIONS, KINDS, NAMESPACED, Skipped, kind_of, read_object
from moorage_server.manifests.metadata import resource_version
from moorage_server.model.base import Json, KubeObject, Meta, object_key
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.storage import DEFAULT_CLASS_ANNOTATIONS
from moorage_server.scheduler.demand import is_valid_id, validate
from moorage_server.state import keys
from moorage_server.state.records import Unreadable

_MAX_PROBLEM_LENGTH = 600
_MAX_READS = 300
"""How often one manifest is read again in the search for its readable fields."""


class _TooManyReads(Exception):
    """Ends the search for a manifest's readable fields."""


@dataclass(frozen=True, slots=True)
class FencedObject:
    """A reported object that could not be read."""

    record: Unreadable
    meta: Meta
    """Only its name, UID and resourceVersion."""
    readable_part: KubeObject | None

    @property
    def kind(self) -> str:
        return self.record.kind


def read_valid(document: Json) -> KubeObject | Skipped:
    """Read a manifest of Apply or Sync, with the plugins' checks. Raises InvalidInput."""
    obj = read_object(document)
    if not isinstance(obj, Skipped):
        validate(obj)
    return obj


def read_or_fence(document: Json) -> KubeObject | Skipped | FencedObject:
    """Like `read_valid`, but raises only if the manifest does not say which object it is, or which node it is on."""
    try:
        return read_valid(document)
    except InvalidInput as error:
        if (meta := _identity(document)) is None:
            raise
        problem = str(InvalidInput(error.field, error.problem, error.fix))[:_MAX_PROBLEM_LENGTH]
    part = _readable_part(document, meta)
    record = Unreadable(
        kind_of(document),
        meta.key,
        meta.uid,
        problem,
        _node(document),
        _pools(document),
        _references(document, meta, part),
        _domains(document, meta, part),
    )
    return FencedObject(record, meta, part)


def _identity(document: Json) -> Meta | None:
    kind = kind_of(document) if type(document) is dict else ""
    if kind not in KINDS:
        return None
    name, namespace, uid = (_get(document, "metadata", field) or "" for field in ("name", "namespace", "uid"))
    namespace = (namespace or "default") if kind in NAMESPACED else ""
    node = _get(document, "spec", "nodeName") or ""
    if not name or not all(type(part) is str and is_valid_id(part) for part in (name, namespace, uid, node)):
        return None
    if "/" in name + namespace or (kind == Pod.kind and type(document.get("spec")) is not dict):
        return None
    version = resource_version(_get(document, "metadata", "resourceVersion"))
    return Meta(name, namespace, object_key(namespace, name), {}, {}, uid, version)


def _node(document: Json) -> str:
    match kind_of(document):
        case "Node" | "CSINode":
            return _text(document, "metadata", "name")
        case "VolumeAttachment" | "ResourceSlice":
            return _text(document, "spec", "nodeName")
        case "Pod" if _get(document, "status", "phase") not in ("Succeeded", "Failed"):
            return _text(document, "spec", "nodeName") or _text(document, "status", "nominatedNodeName")
    return ""


def _pools(document: Json) -> tuple[tuple[str, str], ...]:
    match kind_of(document):
        case "ResourceSlice":
            return ((_text(document, "spec", "driver"), _text(document, "spec", "pool", "name")),)
        case "DeviceTaintRule":
            named = [_get(document, "spec", "deviceSelector")]
        case "ResourceClaim" if _get(document, "status", "allocation") is not None:
            # If the results cannot be found, the devices may be in any pool.
            named = _list(document, "status", "allocation", "devices", "results") or [None]
        case _:
            return ()
    return tuple(sorted({(_text(each, "driver"), _text(each, "pool")) for each in named}))


def _references(document: Json, meta: Meta, part: KubeObject | None) -> tuple[str, ...]:
    """The other keys by which a pod can depend on the object. A class without a name stands for the default one."""
    match kind_of(document):
        case "DeviceClass" if resource := _text(document, "spec", "extendedResourceName"):
            return (keys.extended_resource_key(resource),)
        case "StorageClass" if _is_default_class(document):
            return (keys.observed_key("StorageClass", ""),)
        case "PriorityClass" if document.get("globalDefault"):
            return (keys.observed_key("PriorityClass", ""),)
        case "Pod" if _node(document):
            # A claim that is not counted as used by this pod may be ReadWriteOncePod.
            named = {_text(each, "persistentVolumeClaim", "claimName") for each in _list(document, "spec", "volumes")}
            counted = {volume.claim for volume in part.volumes} if isinstance(part, Pod) else set()
            claims = sorted(named - counted - {""})
            return tuple(keys.observed_key("PersistentVolumeClaim", object_key(meta.namespace, n)) for n in claims)
    return ()


def _is_default_class(document: Json) -> bool:
    return any(_text(document, "metadata", "annotations", name) == "true" for name in DEFAULT_CLASS_ANNOTATIONS)


def _domains(document: Json, meta: Meta, part: KubeObject | None) -> tuple[tuple[str, str], ...]:
    """The required anti-affinity terms of a placed pod that are missing from its readable part."""
    if document["kind"] != Pod.kind or not _node(document):
        return ()
    path = ("spec", "affinity", "podAntiAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    kept = _list(part.document(), *path) if part else []
    domains = set()
    for term in _list(document, *path):
        if term not in kept and (topology_key := _text(term, "topologyKey")):
            other_namespaces = term.get("namespaces") or term.get("namespaceSelector") is not None
            domains.add((topology_key, "" if other_namespaces else meta.namespace))
    return tuple(sorted(domains))


def _readable_part(document: Json, meta: Meta) -> KubeObject | None:
    """The object with as many of its fields as can be read. None if its kind is better left out."""
    if (body := _smallest_body(document)) is None:
        return None
    kind, reads_left = document["kind"], _MAX_READS
    found: KubeObject | None = None

    def is_readable(candidate: Json) -> bool:
        nonlocal found, reads_left
        if not reads_left:
            raise _TooManyReads
        reads_left -= 1
        try:
            obj = read_valid(candidate)
        except InvalidInput:
            return False
        # Another API group would make it a kind that Moorage skips.
        if isinstance(obj, Skipped):
            return False
        found = obj
        return True

    identity = {"name": meta.name, "namespace": meta.namespace, "uid": meta.uid}
    metadata = {field: value for field, value in identity.items() if value}
    smallest = {"apiVersion": API_VERSIONS[kind][0], "kind": kind, "metadata": metadata, **body}
    if is_readable(smallest):
        # Sorted, so that the metadata comes before the spec, which is read differently for a pod that was created.
        wanted = dict(sorted(document.items(), key=lambda field: str(field[0])))
        with suppress(_TooManyReads):
            _add_readable_fields(smallest, wanted, is_readable)
    return found


def _smallest_body(document: Json) -> Json | None:
    """The fields that a valid object of this kind needs besides its metadata, if a part of it is to be stored.

    An object that offers something, such as a ResourceSlice or a free volume, is left out, because the field that
    cannot be read may be the one that limits the offer.
    """
    match kind_of(document):
        case "Node" | "Namespace" | "PriorityClass" | "RuntimeClass":
            return {}
        case "Pod":
            node = _text(document, "spec", "nodeName")
            return {"spec": {"containers": [{"name": "unreadable"}], **({"nodeName": node} if node else {})}}
        case "PodGroup":
            return {"spec": {"schedulingPolicy": {"basic": {}}}}
        case "ResourceClaim":
            return {"spec": {}}
        case "PersistentVolumeClaim":
            return {"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}}
        case "PersistentVolume" if _text(document, "spec", "claimRef", "name"):
            # Its source still counts against the attach limit of the node that uses it.
            source = {
                field: _text(document, "spec", "csi", field) or "unreadable" for field in ("driver", "volumeHandle")
            }
            claim = {field: _text(document, "spec", "claimRef", field) for field in ("namespace", "name")}
            size = {"storage": "1"}
            return {"spec": {"accessModes": ["ReadWriteOnce"], "capacity": size, "claimRef": claim, "csi": source}}
    return None


def _add_readable_fields(base: Any, wanted: Any, accepts: Callable[[Any], bool]) -> Any:
    """`base`, with each part of `wanted` that is accepted. The last value that `accepts` takes is the result."""
    if accepts(wanted):
        return wanted
    if type(wanted) is list:
        entries: list[Any] = []
        for entry in wanted:
            if accepts([*entries, entry]):
                entries.append(entry)
        return entries or base
    if type(wanted) is not dict:
        return base
    fields = dict(base) if type(base) is dict else {}
    for name, value in wanted.items():

        def accepts_field(candidate: Any, name: str = name) -> bool:
            return accepts({**fields, name: candidate})

        if value == fields.get(name):
            continue
        if (extended := _add_readable_fields(fields.get(name), value, accepts_field)) is not None:
            fields[name] = extended
    return fields or base


def _get(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value


def _text(value: Any, *path: str) -> str:
    found = _get(value, *path)
    return found if type(found) is str and is_valid_id(found) else ""


def _list(value: Any, *path: str) -> list[Any]:
    found = _get(value, *path)
    return found if type(found) is list else []
