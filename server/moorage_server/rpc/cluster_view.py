"""Copies what the Snapshot RPC reports out of the server's in-memory state of a cluster.

No other request can use that state meanwhile, so `take_snapshot` does little more than copy references to immutable
objects. `convert.snapshots` builds the messages from the copy afterwards, while the state moves on. A hold is the place
(a node and devices) that a reservation keeps for a pod until the pod is bound.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from moorage.v1.snapshot_pb2 import Topology
from moorage_server.manifests import KINDS
from moorage_server.model.base import Value
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.queues import KueueWorkload, LocalQueue
from moorage_server.model.search_budget import SearchBudget
from moorage_server.model.selectors import LabelSelector
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.views import PoolView
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.utilisation import newest_by_pool
from moorage_server.plugins.group_resources.index import GroupIndex, GroupState
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.rpc.topologies import read_topologies
from moorage_server.scheduler.pod_gpus import GpuCounter
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.records import Hold, Phase, Reservation


class NodeView(Value, frozen=True):
    node: Node
    pods: tuple[PodInfo, ...]
    """The pods that are bound to the node or held on it."""
    requested: Mapping[str, int]
    attached: Mapping[str, tuple[int, int | None]]
    """For each CSI driver, the number of attached volumes and the limit, if there is one."""
    groups: GroupState | None
    """The hierarchical group resources that the node offers through an annotation, and their use."""


class ClaimView(Value, frozen=True):
    key: str
    claim: ResourceClaim | None
    """None if the claim was deleted while a hold still refers to it."""
    allocation: Allocation | None
    holds: tuple[Hold, ...]
    held: bool
    """The allocation comes from a hold, and is not in the claim's status yet."""


@dataclass(slots=True)
class SnapshotFilter:
    """Which nodes a snapshot covers, and which of its costly parts to include."""

    nodes: Collection[str] = ()
    node_selector: LabelSelector | None = None
    node_details: bool = True
    claims: bool = True
    pools: bool = True
    devices: bool = False
    pod_gpus: bool = False
    gpu_kinds: Collection[str] = ()


@dataclass(slots=True)
class Snapshot:
    node_names: frozenset[str]
    """Every node that exists."""
    selected: frozenset[str] | None
    """The names of the nodes that pass the filter, or None if there is no filter on nodes."""
    pods: list[Pod]
    holds: dict[str, Hold]
    reservations: dict[str, Reservation]
    slices: list[ResourceSlice]
    allocations: list[Allocation]
    objects: Counter[str]
    """The number of stored objects of each kind."""
    unbound_volumes: frozenset[str]
    """The ids of the holds whose pods have a volume claim that is not bound."""
    local_queues: list[LocalQueue]
    kueue_workloads: list[KueueWorkload]
    pod_gpus: dict[tuple[str, str], float] = field(default_factory=dict)
    """By the pod's key and UID."""
    topologies: list[Topology] = field(default_factory=list)
    hyper_nodes: Mapping[str, list[str]] = field(default_factory=dict)
    """The HyperNodes above each node, by the node's name."""
    nodes: list[NodeView] = field(default_factory=list)
    claims: list[ClaimView] = field(default_factory=list)
    volume_claims: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each PersistentVolumeClaim in use, the keys of the pods that use it."""
    pool_problems: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    """By (driver, pool), for each pool that a selected node can use: its node and why it is unusable, if any."""
    pool_views: dict[tuple[str, str], PoolView] = field(default_factory=dict)


def take_snapshot(state: ClusterState, include: SnapshotFilter, budget: SearchBudget) -> Snapshot:
    state.undecoded.decode_all(budget)
    claim_index, volume_index = state.index(ClaimIndex), state.index(VolumeIndex)
    node_states = [node_state for node_state in state.nodes.by_name.values() if node_state.node is not None]
    names = frozenset(node_state.name for node_state in node_states)
    selected = None
    if include.nodes or include.node_selector is not None:
        node_states = [node_state for node_state in node_states if _is_selected(node_state, include)]
        # A named node that does not exist is selected too, so that pods still bound to it are shown.
        selected = frozenset(node_state.name for node_state in node_states) | (frozenset(include.nodes) - names)
    holds = state.holds.by_id
    snapshot = Snapshot(
        node_names=names,
        selected=selected,
        pods=list(state.objects(Pod).values()),
        holds=dict(holds),
        reservations=dict(state.holds.reservations),
        slices=list(state.objects(ResourceSlice).values()),
        allocations=list(claim_index.allocations.values()),
        objects=Counter({name: len(state.objects(kind)) for name, kind in KINDS.items()}),
        unbound_volumes=frozenset(
            hold_id for hold_id, hold in holds.items() if hold.pod.volumes and not volume_index.all_bound(hold.pod)
        ),
        local_queues=list(state.objects(LocalQueue).values()),
        kueue_workloads=list(state.objects(KueueWorkload).values()),
    )
    if include.pod_gpus:
        counter, placed = GpuCounter(state, include.gpu_kinds), (each.pods.values() for each in node_states)
        snapshot.pod_gpus = {(i.pod.meta.key, i.pod.meta.uid): counter.of(i) for infos in placed for i in infos}
    if include.node_details:
        snapshot.topologies, snapshot.hyper_nodes = read_topologies(Context(state, budget))
        snapshot.nodes = [_node_view(state, node_state) for node_state in node_states]
    if include.claims:
        snapshot.claims = [_claim_view(state, key) for key in claim_index.observed.keys() | claim_index.held.keys()]
        snapshot.volume_claims = volume_index.claims_in_use()
    if include.pools:
        device_index = state.index(DeviceIndex)
        pools: Iterable[tuple[str, str]] = newest_by_pool(snapshot.slices)
        if selected is not None:
            pools = {pool for node_state in node_states for pool in device_index.pools_at(node_state.row)}
        for pool in pools:
            # Each pool gets a search time limit of its own.
            budget.next_search()
            snapshot.pool_problems[pool] = device_index.pool_status(*pool)
            if include.devices and (view := device_index.view(*pool)):
                snapshot.pool_views[pool] = view
    return snapshot


def holds_by_pod(snapshot: Snapshot) -> dict[str, list[Hold]]:
    by_pod: dict[str, list[Hold]] = {}
    for hold in snapshot.holds.values():
        by_pod.setdefault(hold.pod.meta.key, []).append(hold)
    return by_pod


def _is_selected(node_state: NodeState, include: SnapshotFilter) -> bool:
    if include.nodes and node_state.name not in include.nodes:
        return False
    return include.node_selector is None or include.node_selector.matches(node_state.existing.meta.labels)


def _node_view(state: ClusterState, node_state: NodeState) -> NodeView:
    return NodeView(
        node=node_state.existing,
        pods=tuple(node_state.pods.values()),
        requested=dict(node_state.requested),
        attached=state.index(VolumeIndex).attached(node_state.row),
        groups=state.index(GroupIndex).group_state(node_state),
    )


def _claim_view(state: ClusterState, key: str) -> ClaimView:
    claim_index = state.index(ClaimIndex)
    allocation, observed = claim_index.allocations.get(key), claim_index.observed.get(key)
    held = allocation is not None and (observed is None or observed.allocation is None)
    holds = [state.holds.by_id[hold_id] for hold_id in sorted(claim_index.holders(key))]
    if not held:
        # The claim's own status already lists the pods that are bound.
        holds = [hold for hold in holds if hold.phase is not Phase.BOUND]
    return ClaimView(key=key, claim=claim_index.find(key), allocation=allocation, holds=tuple(holds), held=held)
