"""Reads and validates an object's metadata: its name, namespace, labels, annotations and owners."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.manifests.fields import Fields, memoised
from moorage_server.manifests.names import DNS_LABEL, LABEL_KEY, LABEL_VALUE, NameFormat
from moorage_server.model.base import Labels, Meta, OwnerRef

_BASIC_FIELDS = frozenset({"name", "namespace", "labels"})
_FIELDS = _BASIC_FIELDS | {
    "annotations", "uid", "resourceVersion", "ownerReferences", "creationTimestamp", "deletionTimestamp",
    "generateName", "generation", "deletionGracePeriodSeconds", "finalizers", "managedFields", "selfLink",
}  # fmt: skip
_EMPTY: Mapping[str, str] = {}
_MAX_ANNOTATIONS_LENGTH = 256 * 1024


def read_meta(fields: Fields, name_format: NameFormat, namespaced: bool) -> Meta:
    values = fields.values
    name = fields.name("name", name_format)
    namespace = ""
    if namespaced:
        namespace = "default" if values.get("namespace") == "default" else fields.name("namespace", DNS_LABEL)
    key = f"{namespace}/{name}" if namespaced else name
    labels = read_labels(fields.child("labels")) if "labels" in values else _EMPTY
    # A shortcut for speed. It gives the same result as the code below.
    if values.keys() <= _BASIC_FIELDS:
        return Meta(name, namespace, key, labels, _EMPTY)
    fields.refuse_typos(_FIELDS)
    return Meta(
        name,
        namespace,
        key,
        labels,
        annotations=read_annotations(fields.child("annotations")) if "annotations" in values else _EMPTY,
        uid=fields.text("uid"),
        resource_version=resource_version(values.get("resourceVersion")),
        owners=_owners(fields.subset(("ownerReferences",))) if "ownerReferences" in values else (),
        deleting=bool(fields.text("deletionTimestamp")),
        created=fields.text("creationTimestamp"),
    )


@memoised
def read_labels(fields: Fields) -> Labels:
    return {fields.check_format(key, key, LABEL_KEY): fields.optional_name(key, LABEL_VALUE) for key in fields.values}


@memoised
def read_annotations(fields: Fields) -> Mapping[str, str]:
    annotations = {str(key): fields.text(key) for key in fields.values}
    fields.check_limit(None, sum(map(len, annotations.values())), _MAX_ANNOTATIONS_LENGTH, "characters")
    return annotations


@memoised
def _owners(fields: Fields) -> tuple[OwnerRef, ...]:
    return tuple(
        OwnerRef(
            owner.text("apiVersion"),
            owner.required_text("kind"),
            owner.required_text("name"),
            owner.text("uid"),
            owner.boolean("controller"),
        )
        for owner in fields.children("ownerReferences")
    )


def resource_version(value: object) -> int | None:
    """A resourceVersion as a number.

    Kubernetes calls versions opaque. One that is not a 64-bit number cannot be ordered, so it counts as absent.
    """
    text = value if type(value) is str else str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 2**64 else None
