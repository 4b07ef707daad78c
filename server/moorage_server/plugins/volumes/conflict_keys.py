"""The guards that keep concurrent commits from breaking a volume rule together."""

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
from moorage_server.plugins.volumes.matching import claim_keys, reserved_for
from moorage_server.state.conflict_keys import node_key
from moorage_server.state.records import Hold

CLASSES = "volume-classes"
"""Every StorageClass and CSIDriver."""
PROVISIONING = "volume-provisioning"
"""Every pin. Only a pod that draws on capacity which several nodes share reads it."""


def of_claim(key: str) -> str:
    """The claim, and what it is or will be bound to."""
    return f"volume-claim/{key}"


def of_claim_use(key: str) -> str:
    """Which pods use the claim. Apart from `of_claim`, so that pods which may share a claim do not conflict."""
    return f"volume-claim-use/{key}"


def of_volume(name: str) -> str:
    return f"volume/{name}"


def of_capacity(key: str) -> str:
    return f"volume-capacity/{key}"


def bumped_by_object(old: KubeObject | None, new: KubeObject | None) -> Collection[str]:
    return {guard for version in (old, new) if version is not None for guard in _of_object(version)}


def bumped_by_pod(pod: Pod) -> Collection[str]:
    return [of_claim_use(key) for key in claim_keys(pod)]


def bumped_by_hold(hold: Hold) -> Collection[str]:
    """To be bumped but not read: the rule says what to read, and reading PROVISIONING would make all pins conflict."""
    guards = {guard for copy in hold.volume_claims for guard in _of_object(copy)}
    for binding in hold.bindings:
        guards.update((of_claim(binding.claim), of_volume(binding.volume) if binding.volume else PROVISIONING))
    return guards


def _of_object(stored: KubeObject) -> Iterator[str]:
    match stored:
        case PersistentVolumeClaim():
            yield of_claim(stored.meta.key)
            if stored.spec.volume:
                yield of_volume(stored.spec.volume)
        case PersistentVolume():
            yield of_volume(stored.meta.name)
            if stored.claim:
                yield of_claim(reserved_for(stored))
        case StorageClass() | CSIDriver():
            yield CLASSES
        case CSIStorageCapacity():
            yield of_capacity(stored.meta.key)
        case CSINode():
            yield node_key(stored.meta.name)
        case VolumeAttachment():
            yield node_key(stored.node)
