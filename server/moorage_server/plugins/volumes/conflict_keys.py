"""The conflict keys for volumes, which stop two concurrent commits from together breaking a volume rule.

A conflict key is a string that names something that a decision can depend on. The store rejects a commit that read a
key which another worker (a Moorage server process) has written in the meantime. This module names the keys, and says
which of them each change writes. `Volumes.conflict_keys` says which a placement reads. The strings are stored, so they
must never change.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from moorage_server.model.base import KubeObject
from moorage_server.model.pods import Pod
from moorage_server.model.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from moorage_server.plugins.volumes.matching import claim_keys, claim_ref_key
from moorage_server.state.conflict_keys import node_key
from moorage_server.state.records import Hold

STORAGE_CLASSES = "volume-classes"
"""Written when any StorageClass or CSIDriver changes."""
PROVISIONING = "volume-provisioning"
"""Written when a claim is assigned a node to be provisioned for, or that assignment is released.

It is read only by a pod that uses storage capacity which several nodes share.
"""


def of_claim(key: str) -> str:
    """The key for a claim, and for the volume that it is or will be bound to."""
    return f"volume-claim/{key}"


def of_claim_use(key: str) -> str:
    """The key for which pods use a claim.

    It is separate from `of_claim`, so that pods can share one without conflict.
    """
    return f"volume-claim-use/{key}"


def of_volume(name: str) -> str:
    return f"volume/{name}"


def of_capacity(key: str) -> str:
    return f"volume-capacity/{key}"


def written_by_object(old: KubeObject | None, new: KubeObject | None) -> Collection[str]:
    """The keys to write when a storage object is created, changed or deleted."""
    return {key for version in (old, new) if version is not None for key in _of_object(version)}


def written_by_pod(pod: Pod) -> Collection[str]:
    """The keys to write when a pod arrives on a node or leaves it."""
    return [of_claim_use(key) for key in claim_keys(pod)]


def written_by_hold(hold: Hold) -> Collection[str]:
    """The keys to write for the volumes and claims of a hold, which is the place reserved for one pod.

    The commit must not also read all of these: if it read PROVISIONING, any two pods that provision would conflict.
    """
    keys = {key for copy in hold.volume_claims for key in _of_object(copy)}
    for binding in hold.bindings:
        keys.update((of_claim(binding.claim), of_volume(binding.volume) if binding.volume else PROVISIONING))
    return keys


def _of_object(obj: KubeObject) -> Iterator[str]:
    match obj:
        case PersistentVolumeClaim():
            yield of_claim(obj.meta.key)
            if obj.spec.volume:
                yield of_volume(obj.spec.volume)
        case PersistentVolume():
            yield of_volume(obj.meta.name)
            if obj.claim:
                yield of_claim(claim_ref_key(obj))
        case StorageClass() | CSIDriver():
            yield STORAGE_CLASSES
        case CSIStorageCapacity():
            yield of_capacity(obj.meta.key)
        case CSINode():
            yield node_key(obj.meta.name)
        case VolumeAttachment():
            yield node_key(obj.node)
