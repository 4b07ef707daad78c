"""ResourceSlices, in which DRA drivers publish their devices, and DeviceTaintRules.

Every version of the resource.k8s.io API is read into these same types.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Value
from moorage_server.model.quantity import Quantity
from moorage_server.model.selectors import NodeSelector, Taint

OPTIONAL_NODE_OPERATIONS = "DRAOptionalNodeOperations"
"""A node must declare this feature to use the devices of a slice that sets skipNodeOperations."""

Counters = tuple[tuple[str, int], ...]
"""(counter name, amount) pairs, sorted by name. Amounts are in billionths of a unit."""


class Attribute(Value, frozen=True):
    """The value of a device attribute."""

    type: str
    """int, bool, string or version."""
    values: tuple[int | bool | str, ...]
    """Exactly one value, unless the attribute is a list."""
    is_list: bool = False


class RequestPolicy(Value, frozen=True):
    """A capacity's requestPolicy, which says what amounts of a shared device a request may consume."""

    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    minimum: Quantity | None = None
    """Set if the policy has a validRange."""
    maximum: Quantity | None = None
    step: Quantity | None = None


class Capacity(Value, frozen=True):
    value: Quantity
    policy: RequestPolicy | None = None


class NodeResourceUse(Value, frozen=True):
    """What a device takes of one of its node's allocatable resources. Amounts are in billionths."""

    mapped: bool = False
    """Whether it has a `mapping`, which says that the device is itself some of the node's CPU or memory."""
    per_device: int = 0
    """mapping.deviceMultiplier, plus overhead.perPod."""
    capacity_key: str = ""
    capacity_multiplier: int = 0
    per_container: int = 0


class NodeAvailability(Value, frozen=True):
    """The nodes that can use a device: nodeName, nodeSelector or allNodes. Exactly one field is set."""

    node: str = ""
    selector: NodeSelector | None = None
    all_nodes: bool = False
    feature: str = ""
    """The nodes that declare this feature. No slice can say so, but the device index groups nodes by it."""


class Device(Value, frozen=True):
    name: str
    attributes: tuple[tuple[str, Attribute], ...] = ()
    """Sorted by name. Names are kept as published, and one without a domain is in the driver's domain."""
    capacity: tuple[tuple[str, Capacity], ...] = ()
    consumes: tuple[tuple[str, Counters], ...] = ()
    """consumesCounters, as (counter set name, counters) pairs."""
    taints: tuple[Taint, ...] = ()
    shareable: bool | None = None
    """allowMultipleAllocations, or None if that is not set."""
    available_on: NodeAvailability | None = None
    """Set only if the slice has perDeviceNodeSelection."""
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    """Fields that may constrain the device's use and that Moorage cannot evaluate."""
    unsupported_limits: tuple[str, ...] = ()
    """Such fields that bear only on allocating the device, so that a pod may join a claim that already has it."""
    skip_node_operations: tuple[str, ...] = ()
    """The skipNodeOperations of its slice."""
    node_resources: tuple[tuple[str, NodeResourceUse], ...] = ()
    """nodeAllocatableResources, sorted by resource."""


class ResourceSlice(KubeObject, frozen=True):
    kind = "ResourceSlice"

    driver: str
    pool: str
    generation: int
    """pool.generation."""
    slice_count: int
    """pool.resourceSliceCount: how many slices make up this generation of the pool."""
    available_on: NodeAvailability | None
    """None if the slice has perDeviceNodeSelection, in which case each device has its own."""
    devices: tuple[Device, ...] = ()
    counter_sets: tuple[tuple[str, Counters], ...] = ()
    """sharedCounters, as (counter set name, counters) pairs."""
    unsupported: tuple[str, ...] = ()
    """Fields that Moorage cannot evaluate, and that may constrain any device of the pool."""
    unsupported_counters: tuple[tuple[str, str], ...] = ()
    """Such fields that bear on a whole counter set, as (counter set name, path) pairs."""


class DeviceTaintRule(KubeObject, frozen=True):
    """Taints the devices that match its deviceSelector. A part of the selector that is None matches any device."""

    kind = "DeviceTaintRule"

    taint: Taint
    selects: bool
    """False if the rule has no deviceSelector, and so matches no device."""
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class: str | None = None
    """Only Kubernetes 1.34 and earlier have this field and `selectors`."""
    selectors: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    """Fields that Moorage cannot evaluate. They may affect any device that the rest of the selector matches."""
