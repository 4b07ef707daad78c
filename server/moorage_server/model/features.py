"""What differs between clusters: their Kubernetes release, and the feature gates that they have turned off."""

from __future__ import annotations

import re
from enum import StrEnum

from moorage_server.model.base import Value

NEWEST_MINOR = 38
"""The newest Kubernetes release that Moorage knows is 1.NEWEST_MINOR."""
_VERSION = re.compile(r"v?1\.([1-9][0-9]{0,2})(?:[.+-].*)?")


def minor_of(version: str) -> int:
    """The minor number of a Kubernetes version, such as 36 for "1.36" or "v1.36.2-eks-4f8a". Zero if it is not one."""
    match = _VERSION.fullmatch(version)
    return int(match[1]) if match else 0


class Feature(StrEnum):
    ADMIN_ACCESS = "DRAAdminAccess"
    BINDING_CONDITIONS = "DRADeviceBindingConditions"
    CONSUMABLE_CAPACITY = "DRAConsumableCapacity"
    DEVICE_STATUS = "DRAResourceClaimDeviceStatus"
    DEVICE_TAINTS = "DRADeviceTaints"
    DEVICE_TAINT_RULES = "DRADeviceTaintRules"
    EXTENDED_RESOURCE = "DRAExtendedResource"
    LIST_ATTRIBUTES = "DRAListTypeAttributes"
    PARTITIONABLE_DEVICES = "DRAPartitionableDevices"
    PRIORITIZED_LIST = "DRAPrioritizedList"
    WORKLOAD_CLAIMS = "DRAWorkloadResourceClaims"


class Features(Value, frozen=True):
    """A cluster's feature gates and release. Every gate is on unless it is in `disabled`."""

    disabled: frozenset[Feature] = frozenset()
    minor: int = NEWEST_MINOR
    """Where releases give different answers, Moorage gives that of Kubernetes 1.<minor>."""

    def on(self, feature: Feature) -> bool:
        return feature not in self.disabled
