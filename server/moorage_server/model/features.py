"""The Kubernetes feature gates that affect device allocation, and which of them a cluster has turned off."""

from __future__ import annotations

from enum import StrEnum

from moorage_server.model.base import Value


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
    """A cluster's feature gates. Every gate is on unless it is in `disabled`."""

    disabled: frozenset[Feature] = frozenset()

    def on(self, feature: Feature) -> bool:
        return feature not in self.disabled
