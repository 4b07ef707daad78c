"""A demand: the pods that one request wants placed, with the objects and options that came with them.

This module also runs the checks on objects that need the plugins, and so cannot be done by the manifest reader.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from moorage_server.manifests import Skipped
from moorage_server.manifests.compute_domains import ComputeDomain
from moorage_server.manifests.demand import DemandObject
from moorage_server.model import custom_resources
from moorage_server.model.base import KubeObject, Value
from moorage_server.model.changes import Change
from moorage_server.model.claims import DeviceClass, DeviceResult, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet, Namespace, PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.queues import ClusterQueue, LocalQueue, ResourceFlavor
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.registry import VALIDATORS
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable

MAX_ID_LENGTH = 512
INVALID_ID_FIX = f"use up to {MAX_ID_LENGTH} printable characters"

_SUPPORTING_KINDS = (
    ResourceClaim,
    ResourceClaimTemplate,
    PersistentVolumeClaim,
    PodGroup,
    Namespace,
    PriorityClass,
    RuntimeClass,
    custom_resources.CompositePodGroup,
    custom_resources.Workload,
    custom_resources.CoschedulingPodGroup,
    custom_resources.VolcanoPodGroup,
    custom_resources.HyperNode,
    custom_resources.KaiPodGroup,
    custom_resources.KaiTopology,
    custom_resources.KueueTopology,
    ResourceFlavor,
    ClusterQueue,
    LocalQueue,
    custom_resources.LeaderWorkerSet,
)
"""The kinds that pods refer to, which a request may bring along if the cluster does not have them yet."""


class TopologyRequest(Value, frozen=True):
    """The levels of a topology within which a request wants some pods. Each is empty if it is not asked for."""

    topology: str = ""
    """The name of the Topology object. Empty means the one that lists the levels."""
    required_level: str = ""
    preferred_level: str = ""


class Subgroup(Value, frozen=True):
    """A part of the gang that a request declares."""

    name: str
    pods: tuple[str, ...] = ()
    """The keys of its own pods, in order of rank."""
    min_count: int = 0
    """How many pods must fit, counting those of its subgroups. Zero means all of them."""
    topology: TopologyRequest = TopologyRequest()
    subgroups: tuple[Subgroup, ...] = ()
    min_subgroups: int | None = None
    """How many of its subgroups must be met. None means all of them."""


class Gang(Value, frozen=True):
    """Asks that a demand's pods be placed together or not at all."""

    topology_key: str = ""
    """A node label. If set, all the pods go to nodes that have the same value of it."""
    min_count: int = 0
    """How many of the pods must fit. Zero means all of them."""
    join: str = ""
    """The id of an earlier reservation whose topology domain the pods must share."""
    topology: TopologyRequest = TopologyRequest()
    subgroups: tuple[Subgroup, ...] = ()
    min_subgroups: int | None = None
    """How many of the subgroups must be met. None means all of them."""


@dataclass(slots=True)
class Demand:
    pods: Sequence[Pod]
    supplied: Mapping[tuple[str, str], KubeObject] = field(default_factory=dict)
    """The supporting objects that came with the pods, by kind and namespace/name."""
    skipped: Sequence[KubeObject | Skipped] = ()
    """The request's other objects, which are reported back as unused."""
    nodes: frozenset[str] | None = None
    """If set, only these nodes are considered."""
    policy: Policy = Policy.SPREAD
    gang: Gang | None = None
    chosen: Mapping[tuple[str, str], tuple[DeviceResult, ...]] = field(default_factory=dict)
    """Devices that the caller chose itself, by pod key and the pod's name for the claim."""
    assumed: Mapping[tuple[str, str], KubeObject] = field(default_factory=dict)
    """DeviceClasses, and the claim templates of ComputeDomains. See `assumed_objects`.

    They are no part of a request's digest, because stored digests were computed without them.
    """
    overridden: Sequence[tuple[KubeObject, str]] = ()
    """The request's objects that were not used because the cluster's own take precedence, each with the reason."""
    ignore_gang_markings: bool = False
    """Whether to place the pods without regard to the labels and annotations that make gangs of them."""
    add_pending_members: bool = False
    """Whether the cluster's other pending pods of the same gangs are decided along with these."""
    excluded_nodes: frozenset[str] = frozenset()
    avoided_devices: frozenset[tuple[str, str, str]] = frozenset()
    """The driver, pool and name of each device that a pod or gang gets only if it fits nowhere without them."""
    spread_replicas: bool = False
    """Whether to apply kube-scheduler's default topology spreading."""
    defer_queued: bool = False
    """Whether the pods that wait in a queue are refused without being tried."""
    what_if: Sequence[Change] = ()
    """Changes to assume. See the package `what_if`."""
    gang_revisions: Sequence[Callable[[Group], None]] = ()
    """The part of those changes that is made to each gang once it has been read."""

    def considered(self, table: NodeTable) -> Mask | None:
        """A new mask of the nodes that the pods may go to. None means all of them."""
        if self.nodes is not None:
            return table.named(self.nodes - self.excluded_nodes)
        return table.alive & ~table.named(self.excluded_nodes) if self.excluded_nodes else None


def demand_of(objects: Iterable[DemandObject]) -> Demand:
    """Sort a request's objects into pods, supporting objects and the rest, and validate them."""
    pods: dict[str, Pod] = {}
    supplied: dict[tuple[str, str], KubeObject] = {}
    assumed: dict[tuple[str, str], KubeObject] = {}
    skipped: list[KubeObject | Skipped] = []
    for obj in objects:
        if isinstance(obj, Pod):
            if pods.setdefault(obj.meta.key, obj) is not obj:
                raise InvalidInput("metadata.name", "the demand names this pod twice", "rename one", _subject(obj))
            _validate(obj)
        elif isinstance(obj, _SUPPORTING_KINDS):
            _validate(obj)
            first = supplied.setdefault((obj.kind, obj.meta.key), obj)
            if getattr(first, "spec", None) != getattr(obj, "spec", None):
                raise _given_twice(obj)
        elif isinstance(obj, DeviceClass):
            _validate(obj)
            if not same_settings(assumed.setdefault((obj.kind, obj.meta.key), obj), obj):
                raise _given_twice(obj)
        elif isinstance(obj, ComputeDomain):
            assumed[obj.template.kind, obj.template.meta.key] = obj.template
        elif isinstance(obj, DaemonSet):
            fix = "give one of its pods, or Apply it so that plans count it"
            raise InvalidInput("kind", "a DaemonSet does not stand for a fixed set of pods", fix, _subject(obj))
        else:
            skipped.append(obj)
    if assumed:
        assumed = {key: obj for key, obj in assumed.items() if key not in supplied}
    return Demand(list(pods.values()), supplied, skipped, assumed=assumed)


def same_settings(one: KubeObject, other: KubeObject) -> bool:
    """Whether two objects are equal in all that Moorage reads of them, apart from their metadata."""
    return msgspec.structs.replace(one, meta=other.meta, packed=other.packed) == other


def validate(obj: KubeObject) -> None:
    """Refuse an object of Apply or Sync that a plugin cannot read. For a bound pod, only the UID is checked."""
    if isinstance(obj, Pod) and obj.node:
        _validate_uid(obj)
    else:
        _validate(obj)


def is_valid_id(text: str) -> bool:
    """Whether a caller's text can be part of a record's key."""
    return len(text) <= MAX_ID_LENGTH and text.isprintable()


def _validate(obj: KubeObject) -> None:
    _validate_uid(obj)
    try:
        for validate_object in VALIDATORS:
            validate_object(obj)
    except InvalidInput as error:
        raise error.about(_subject(obj)) from None


def _validate_uid(obj: KubeObject) -> None:
    if not is_valid_id(obj.meta.uid):
        raise InvalidInput("metadata.uid", f"{quote(obj.meta.uid)} is not a UID", INVALID_ID_FIX, _subject(obj))


def _given_twice(obj: KubeObject) -> InvalidInput:
    return InvalidInput("spec", "the demand has it twice, with different specs", "keep one", _subject(obj))


def _subject(obj: KubeObject) -> str:
    return f"{obj.kind} {obj.meta.key}"
