"""Finds the features that a pod needs its node to declare, and reports the pod's unknown fields on the way.

Both come from comparing the pod with the tables in `pod_fields`.
"""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.pod_fields import PLAIN_MOUNT_FIELDS, POD_SPEC, VOLUME, Needs, OneOf, Schema
from moorage_server.model.caching import BoundedCache

_MAX_CACHED_BYTES = 2048
_plain_volumes: BoundedCache[bytes, bool] = BoundedCache(4096)


def features_of_spec(spec: Fields) -> frozenset[str]:
    """The features that a pod's spec needs, apart from its volumes."""
    needed: set[str] = set()
    _collect(spec, POD_SPEC, needed)
    if spec.boolean("hostNetwork") and spec.values.get("hostUsers") is False:
        needed.add("UserNamespacesHostNetworkSupport")
    if "pids" in spec.child("resources").child("limits").values:
        needed.add("PerPodPIDLimit")
    return frozenset(needed)


def features_of_volumes(spec: Fields) -> set[str]:
    """The features that a pod's volumes need."""
    needed: set[str] = set()
    for volume in spec.children("volumes"):
        if not is_plain_volume(volume.values):
            _collect(volume, VOLUME, needed)
    return needed


def is_plain_volume(volume: Mapping[str, object]) -> bool:
    """Whether the volume needs no feature and has no unknown field. Its values may be undecoded msgpack."""
    # Every pod has a service account token volume, and those differ only in name.
    packed = pack({**volume, "name": None})
    plain = _plain_volumes.get(packed)
    if plain is None:
        fields = Fields(msgspec.msgpack.decode(packed)).collecting_unsupported()
        needed: set[str] = set()
        _collect(fields, VOLUME, needed)
        plain = not (needed or fields.collected_paths)
        if len(packed) <= _MAX_CACHED_BYTES:
            _plain_volumes.remember(packed, plain)
    return plain


def are_plain_mounts(mounts: object) -> bool:
    """Whether a container's volumeMounts need no feature and have no unknown field."""
    if type(mounts) is list:
        for mount in mounts:
            if type(mount) is dict and not mount.keys() <= PLAIN_MOUNT_FIELDS:
                return False
    return True


def _collect(fields: Fields, schema: Schema, needed: set[str]) -> None:
    """Add to `needed` the features that this mapping needs, at any depth. Types are left to the other readers."""
    for key, value in fields.values.items():
        if value is None:
            continue
        if key not in schema:
            fields.report_unsupported(key)
        elif (rule := schema[key]) is None:
            continue
        elif isinstance(rule, Needs):
            if value != []:
                needed.add(rule.feature)
        elif isinstance(rule, OneOf):
            if type(value) is str and value in rule.features:
                needed.add(rule.features[value])
            elif value not in rule.plain:
                fields.report_unsupported(key)
        elif type(value) is dict:
            _collect(Fields(value, fields, key), rule, needed)
        elif type(value) is list:
            for index, entry in enumerate(value):
                if type(entry) is dict:
                    _collect(Fields(entry, fields, key, index), rule, needed)
