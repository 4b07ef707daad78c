"""DeviceClasses, ResourceClaims and their allocations, for Dynamic Resource Allocation (DRA).

Every version of the resource.k8s.io API is read into these same types.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.quantity import Quantity
from moorage_server.model.selectors import NodeSelector, Toleration


class DeviceClass(KubeObject, frozen=True):
    kind = "DeviceClass"

    selectors: tuple[str, ...] = ()
    """CEL expressions."""
    config: tuple[bytes, ...] = ()
    """The `opaque` field of each entry of spec.config, as JSON."""
    extended_resource: str = ""
    """spec.extendedResourceName."""
    extended_capacity: tuple[tuple[str, Quantity], ...] | None = None
    """spec.extendedResourceRequest.capacity.requests: what one unit of the extended resource asks of a device."""
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may constrain requests for this class and that Moorage cannot evaluate."""


class Alternative(Value, frozen=True):
    """One way to satisfy a device request: its `exactly` field, or one subrequest of its `firstAvailable` list."""

    name: str
    """The name that allocation results use: "request" or "request/subrequest"."""
    device_class: str
    count: int | None = 1
    """None for allocationMode All."""
    selectors: tuple[str, ...] = ()
    """CEL expressions."""
    capacity: tuple[tuple[str, Quantity], ...] | None = None
    """capacity.requests, sorted by name. None if the request has no `capacity` field."""
    tolerations: tuple[Toleration, ...] = ()
    admin: bool = False
    """adminAccess."""


class DeviceRequest(Value, frozen=True):
    """An entry of spec.devices.requests."""

    name: str
    alternatives: tuple[Alternative, ...]
    """In order of preference. A request that uses `exactly` has one."""
    prioritised: bool = False
    """Whether the request uses `firstAvailable`."""


class DeviceConstraint(Value, frozen=True):
    attribute: str
    distinct: bool = False
    """True for distinctAttribute, False for matchAttribute."""
    requests: tuple[str, ...] = ()
    """The names of the requests that it applies to. Empty means all of them."""


class ClaimConfig(Value, frozen=True):
    """An entry of spec.devices.config."""

    opaque: bytes
    """The driver's configuration, as JSON."""
    requests: tuple[str, ...] = ()


class ClaimSpec(Value, frozen=True):
    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[ClaimConfig, ...] = ()
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may constrain the allocation and that Moorage cannot evaluate."""


class DeviceResult(Value, frozen=True):
    """One allocated device: an entry of status.allocation.devices.results."""

    request: str
    driver: str
    pool: str
    device: str
    admin: bool = False
    share_id: str = ""
    consumed: tuple[tuple[str, int], ...] = ()
    """consumedCapacity, sorted by name, in billionths of a unit."""
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    counters: tuple[tuple[str, str, int], ...] | None = None
    """The shared counters that the device consumed when Moorage allocated it.

    Each is (counter set, counter, amount in billionths). None if the allocation was read from a claim's status.
    """
    consumed_counters: tuple[tuple[str, str, int], ...] = ()
    """consumedCounters, in the same form. They depended on the request, and count besides the slice's fixed amounts."""
    skip_node_operations: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    """Fields that may say what else the result takes, and that Moorage cannot evaluate."""


class Allocation(Value, frozen=True):
    """A claim's status.allocation."""

    results: tuple[DeviceResult, ...]
    node_selector: NodeSelector | None
    """The nodes that can use the allocated devices. None means all nodes."""
    text: bytes
    """The whole AllocationResult, as JSON."""
    unsupported: tuple[str, ...] = ()
    """Fields, including those of the results, that may limit who can use it and that Moorage cannot evaluate."""

    @property
    def skips_node_operations(self) -> bool:
        return any(result.skip_node_operations for result in self.results)

    @property
    def node_requirements(self) -> tuple[NodeSelector | None, bool]:
        """Equal for allocations that the same nodes can use."""
        return self.node_selector, self.skips_node_operations


class Consumer(Value, frozen=True):
    """An entry of status.reservedFor."""

    resource: str
    name: str
    uid: str = ""
    api_group: str = ""


class DeviceStatus(Value, frozen=True):
    """An entry of a claim's status.devices, in which a driver reports on an allocated device."""

    driver: str
    pool: str
    device: str
    share_id: str = ""
    true_conditions: frozenset[str] = frozenset()
    """The types of the conditions whose status is "True"."""


class ResourceClaim(KubeObject, frozen=True):
    kind = "ResourceClaim"

    spec: ClaimSpec
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    device_status: tuple[DeviceStatus, ...] = ()
    unsupported_status: tuple[str, ...] = ()
    """Fields of the status, outside its allocation, that Moorage cannot evaluate."""


class ResourceClaimTemplate(KubeObject, frozen=True):
    kind = "ResourceClaimTemplate"

    spec: ClaimSpec
