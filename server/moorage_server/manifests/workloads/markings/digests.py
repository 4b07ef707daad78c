"""Keeps the markings that Moorage adds to a built-in workload out of a request's digest.

Stored digests were computed from such a workload's unmarked pods, and a retry must still match them.
"""

from __future__ import annotations

import re
from itertools import islice

from moorage_server.manifests.fields import pack
from moorage_server.manifests.workloads.base import DraftPod
from moorage_server.model.base import Json, KubeObject
from moorage_server.model.pods import Pod

_UNMARKED = "moorage/unmarked-keys"
"""On a pod, how many labels and annotations it had before it was marked, as in "3,1". Markings come after those."""
_GENERATED = "moorage/generated"
"""On a PodGroup that is only a marking."""


def key_counts(pod: DraftPod) -> str:
    return f"{len(pod.labels)},{len(pod.annotations)}"


def note_markings(pods: list[DraftPod], counts_before: list[str], groups: list[Json]) -> None:
    """Note what `digested_bytes` is to leave out, given each pod's `key_counts` before it was marked."""
    for pod, before in zip(pods, counts_before, strict=True):
        if key_counts(pod) != before:
            pod.annotations[_UNMARKED] = before
    for group in groups:
        group["metadata"]["annotations"] = {_GENERATED: "true"}


def digested_bytes(obj: KubeObject) -> bytes:
    """The bytes by which one of a demand's objects enters the request's digest."""
    if not isinstance(obj, Pod):
        return b"" if _GENERATED in obj.meta.annotations else obj.packed
    noted = obj.meta.annotations.get(_UNMARKED)
    counts = noted and re.fullmatch(r"([0-9]{1,9}),([0-9]{1,9})", noted)
    if not counts:
        return obj.packed
    manifest = obj.document()
    metadata = dict(manifest["metadata"])
    metadata["labels"] = dict(islice((metadata.get("labels") or {}).items(), int(counts[1])))
    metadata["annotations"] = dict(islice(metadata["annotations"].items(), int(counts[2])))
    if not metadata["annotations"]:
        del metadata["annotations"]
    return pack({**manifest, "metadata": metadata})
