"""Requests for devices, and what they were given, in one shape for every API version."""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.quantity import Quantity
from moorage_server.model.selectors import NodeSelector, Toleration


class DeviceClass(KubeObject, frozen=True):
    kind = "DeviceClass"

    selectors: tuple[str, ...] = ()
    """CEL expressions."""
    config: tuple[bytes, ...] = ()
    """Each entry's `opaque`, as JSON."""
    extended_resource: str = ""


class Alternative(Value, frozen=True):
    """An exact request, or one subrequest of a prioritised list."""

    name: str
    """As results name it: "request" or "request/subrequest"."""
    device_class: str
    count: int | None = 1
    """None: allocation mode All."""
    selectors: tuple[str, ...] = ()
    capacity: tuple[tuple[str, Quantity], ...] | None = None
    """Sorted by name. None: the request has no `capacity` field."""
    tolerations: tuple[Toleration, ...] = ()
    admin: bool = False


class DeviceRequest(Value, frozen=True):
    name: str
    alternatives: tuple[Alternative, ...]
    prioritised: bool = False


class DeviceConstraint(Value, frozen=True):
    attribute: str
    distinct: bool = False
    requests: tuple[str, ...] = ()
    """Empty: all."""


class ClaimConfig(Value, frozen=True):
    opaque: bytes
    """As JSON."""
    requests: tuple[str, ...] = ()


class ClaimSpec(Value, frozen=True):
    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[ClaimConfig, ...] = ()
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may constrain the allocation and that Moorage cannot evaluate."""


class DeviceResult(Value, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin: bool = False
    share_id: str = ""
    consumed: tuple[tuple[str, int], ...] = ()
    """consumedCapacity, sorted by name, in nano-units."""
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    counters: tuple[tuple[str, str, int], ...] | None = None
    """(set, counter, nano-units) that the device drew when Moorage chose it. None for an observed allocation."""


class Allocation(Value, frozen=True):
    results: tuple[DeviceResult, ...]
    node_selector: NodeSelector | None
    text: bytes
    """Kubernetes' AllocationResult, as JSON."""


class Consumer(Value, frozen=True):
    """An entry of status.reservedFor."""

    resource: str
    name: str
    uid: str = ""
    api_group: str = ""


class DeviceStatus(Value, frozen=True):
    driver: str
    pool: str
    device: str
    share_id: str = ""
    true_conditions: frozenset[str] = frozenset()


class ResourceClaim(KubeObject, frozen=True):
    kind = "ResourceClaim"

    spec: ClaimSpec
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    device_status: tuple[DeviceStatus, ...] = ()


class ResourceClaimTemplate(KubeObject, frozen=True):
    kind = "ResourceClaimTemplate"

    spec: ClaimSpec
