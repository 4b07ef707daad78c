"""Object metadata."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.manifests.fields import Fields, memoised
from moorage_server.manifests.names import DNS_LABEL, KEY, LABEL_VALUE, Form
from moorage_server.model.base import Labels, Meta, OwnerRef

_COMMON = frozenset({"name", "namespace", "labels"})
_FIELDS = _COMMON | {
    "annotations", "uid", "resourceVersion", "ownerReferences", "creationTimestamp", "deletionTimestamp",
    "generateName", "generation", "deletionGracePeriodSeconds", "finalizers", "managedFields", "selfLink",
}  # fmt: skip
_NONE: Mapping[str, str] = {}
_LARGEST_ANNOTATIONS = 256 * 1024


def read_meta(fields: Fields, form: Form, namespaced: bool) -> Meta:
    values = fields.values
    name = key = fields.name("name", form)
    namespace = ""
    if namespaced:
        namespace = "default" if values.get("namespace") == "default" else fields.name("namespace", DNS_LABEL)
        key = f"{namespace}/{name}"
    labels = read_labels(fields.child("labels")) if "labels" in values else _NONE
    if values.keys() <= _COMMON:
        return Meta(name, namespace, key, labels, _NONE)
    fields.not_misspelt(_FIELDS)
    return Meta(
        name,
        namespace,
        key,
        labels,
        read_annotations(fields.child("annotations")) if "annotations" in values else _NONE,
        fields.text("uid"),
        resource_version(values.get("resourceVersion")),
        _owners(fields.having({"ownerReferences": values["ownerReferences"]})) if "ownerReferences" in values else (),
        bool(fields.text("deletionTimestamp")),
        fields.text("creationTimestamp"),
    )


@memoised
def read_labels(fields: Fields) -> Labels:
    return {fields.check(key, key, KEY): fields.optional_name(key, LABEL_VALUE) for key in fields.values}


@memoised
def read_annotations(fields: Fields) -> Mapping[str, str]:
    annotations = {str(key): fields.text(key) for key in fields.values}
    fields.at_most(None, sum(map(len, annotations.values())), _LARGEST_ANNOTATIONS, "characters")
    return annotations


@memoised
def _owners(fields: Fields) -> tuple[OwnerRef, ...]:
    return tuple(
        OwnerRef(
            owner.text("apiVersion"),
            owner.required_text("kind"),
            owner.required_text("name"),
            owner.text("uid"),
            owner.flag("controller"),
        )
        for owner in fields.children("ownerReferences")
    )


def resource_version(value: object) -> int | None:
    """Versions are opaque in principle. One that is not a 64-bit number cannot be ordered, so it counts as absent."""
    text = value if type(value) is str else str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 2**64 else None
