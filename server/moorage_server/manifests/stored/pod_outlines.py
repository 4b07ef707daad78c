"""Reads the outline of a stored pod: the part of it that affects where other pods may go.

An outline is a Pod that has only a namespace, labels, a terminating state, requests, host ports, claim entries, a
priority, a PodGroup, topology rules and the keys of its annotations. It has no name, so the pods of a workload share
one, and finding it costs a fraction of reading the pod.

The structs below list the fields that an outline is read from, and the decoder skips all others. The outline is read
from those fields alone, by the same code as a whole pod.
"""

from __future__ import annotations

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from moorage_server.manifests.fields import Fields, pack
from moorage_server.manifests.pods import read_pod
from moorage_server.manifests.storage import RELEVANT_IN_POD
from moorage_server.manifests.stored.fields import MAX_KEY_BYTES, NULL, Part
from moorage_server.manifests.stored.pod_cache import PodStatusFields
from moorage_server.model.base import Meta
from moorage_server.model.caching import BoundedCache
from moorage_server.model.pods import Pod

_ANY = "any"
"""Replaces a value that differs for each pod, where it matters only whether there is one."""


class _Metadata(Part):
    namespace: str
    labels: Raw = NULL
    annotations: dict[str, Raw] | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None


class _Container(Part):
    name: Raw = NULL
    resources: Raw = NULL
    ports: Raw = NULL
    restart_policy: Raw = NULL


class _Affinity(Part):
    pod_affinity: Raw = NULL
    pod_anti_affinity: Raw = NULL


class _ClaimEntry(Part):
    name: Raw = NULL
    resource_claim_name: str | None = None
    resource_claim_template_name: Raw = NULL


class _Spec(Part):
    node_name: str | None = None
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] | None = None
    resources: Raw = NULL
    overhead: Raw = NULL
    host_network: Raw = NULL
    priority: Raw = NULL
    affinity: _Affinity | None = None
    topology_spread_constraints: Raw = NULL
    scheduling_group: Raw = NULL
    workload_ref: Raw = NULL
    volumes: tuple[dict[str, Raw], ...] | None = None
    resource_claims: tuple[_ClaimEntry, ...] | None = None


class OutlineFields(Part):
    """The type to decode a stored pod into."""

    metadata: _Metadata
    spec: _Spec
    status: PodStatusFields | None = None


_without_metadata: BoundedCache[bytes, Pod] = BoundedCache(4096)
"""For the pods of StatefulSets and indexed Jobs, each of which has a label of its own."""
_decode_labels = msgspec.msgpack.Decoder(dict[str, str] | None).decode


def make_anonymous(fields: OutlineFields, held: bool) -> bool:
    """Remove from `fields` what tells the pods of a workload apart. Pods whose fields are then equal share an outline.

    Returns False if the pod has no outline, because it names a volume or a claim that it uses. The ResourceClaims of a
    `held` pod are no obstacle, since its hold lists them.
    """
    metadata, spec, status = fields.metadata, fields.spec, fields.status
    if spec.volumes:
        if not all(map(RELEVANT_IN_POD.isdisjoint, spec.volumes)):
            return False
        spec.volumes = None
    if spec.resource_claims:
        for entry in spec.resource_claims:
            if entry.resource_claim_name:
                if not held:
                    return False
                entry.resource_claim_name = _ANY
    if spec.node_name:
        spec.node_name = _ANY
    if metadata.creation_timestamp:
        metadata.creation_timestamp = _ANY
    if metadata.annotations:
        metadata.annotations = dict.fromkeys(metadata.annotations, NULL)
    if status is not None:
        status.start_time, status.resource_claim_statuses = None, NULL
    return True


def read_outline(fields: OutlineFields) -> Pod:
    """The outline of a pod whose fields have been made anonymous."""
    metadata = fields.metadata
    meta = Meta(
        name="",
        namespace=metadata.namespace,
        key="",
        labels=_decode_labels(metadata.labels) or {},
        annotations=dict.fromkeys(metadata.annotations or (), _ANY),
        deleting=bool(metadata.deletion_timestamp),
        created=metadata.creation_timestamp or "",
    )
    body = pack({"spec": fields.spec, "status": fields.status})
    # One byte search finds both matchLabelKeys and mismatchLabelKeys, with which the rules depend on the pod's labels.
    key = pack((meta.namespace, meta.created, metadata.labels if b"matchLabelKeys" in body else None, body))
    if (similar := _without_metadata.get(key)) is not None:
        return replace(similar, meta=meta)
    root = Fields(msgspec.msgpack.decode(body))
    root.ignored_errors = []
    outline = read_pod(root, meta, b"")
    if len(key) <= MAX_KEY_BYTES:
        _without_metadata.remember(key, outline)
    return outline
