"""Devices as drivers publish them, in one shape for every API version."""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.quantity import Quantity
from moorage_server.model.selectors import NodeSelector, Taint

Counters = tuple[tuple[str, int], ...]
"""Sorted by name, in nano-units."""


class Attribute(Value, frozen=True):
    type: str
    """int, bool, string or version."""
    values: tuple[int | bool | str, ...]
    """A scalar has exactly one."""
    is_list: bool = False


class RequestPolicy(Value, frozen=True):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    minimum: Quantity | None = None
    """Set if the policy has a validRange."""
    maximum: Quantity | None = None
    step: Quantity | None = None


class Capacity(Value, frozen=True):
    value: Quantity
    policy: RequestPolicy | None = None


class Reach(Value, frozen=True):
    """Which nodes can use a device. Exactly one field is set."""

    node: str = ""
    selector: NodeSelector | None = None
    all_nodes: bool = False


class Device(Value, frozen=True):
    name: str
    attributes: tuple[tuple[str, Attribute], ...] = ()
    """Sorted by name. Names are as published: one without a domain belongs to the driver's."""
    capacity: tuple[tuple[str, Capacity], ...] = ()
    consumes: tuple[tuple[str, Counters], ...] = ()
    """By counter set."""
    taints: tuple[Taint, ...] = ()
    shareable: bool | None = None
    """allowMultipleAllocations. None: unset."""
    reach: Reach | None = None
    """Set if the slice selects nodes per device."""
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    """Fields that may constrain the device's use and that Moorage cannot evaluate."""


class ResourceSlice(KubeObject, frozen=True):
    kind = "ResourceSlice"

    driver: str
    pool: str
    generation: int
    slice_count: int
    reach: Reach | None
    """None: each device says."""
    devices: tuple[Device, ...] = ()
    counter_sets: tuple[tuple[str, Counters], ...] = ()


class DeviceTaintRule(KubeObject, frozen=True):
    kind = "DeviceTaintRule"

    taint: Taint
    selects: bool
    """False if the rule has no deviceSelector, and so matches no device."""
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class: str | None = None
    """Up to Kubernetes 1.34, like `selectors`."""
    selectors: tuple[str, ...] = ()
