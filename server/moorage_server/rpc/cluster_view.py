"""A view of a cluster that stays true after the replica moves on. Taking one only copies references."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from moorage_server.manifests import KINDS
from moorage_server.model.base import Value
from moorage_server.model.budget import Budget
from moorage_server.model.claims import Allocation, ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.selectors import LabelSelector
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.dra.allocator.views import PoolView
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.utilisation import newest_by_pool
from moorage_server.plugins.group_resources.index import GroupIndex, GroupState
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo
from moorage_server.state.records import Hold, Phase, Reservation


class NodeView(Value, frozen=True):
    node: Node
    residents: tuple[PodInfo, ...]
    requested: Mapping[str, int]
    attached: Mapping[str, tuple[int, int | None]]
    groups: GroupState | None


class ClaimView(Value, frozen=True):
    key: str
    claim: ResourceClaim | None
    """None if it was deleted while a hold refers to it."""
    allocation: Allocation | None
    holds: tuple[Hold, ...]
    held: bool
    """The allocation is a hold's."""


@dataclass(slots=True)
class Wanted:
    nodes: Collection[str] = ()
    node_selector: LabelSelector | None = None
    node_details: bool = True
    claims: bool = True
    pools: bool = True
    devices: bool = False


@dataclass(slots=True)
class Snapshot:
    node_names: frozenset[str]
    """Every node that exists."""
    selected: frozenset[str] | None
    """The nodes that the filters leave. None: there is no filter."""
    pods: list[Pod]
    holds: dict[str, Hold]
    reservations: dict[str, Reservation]
    slices: list[ResourceSlice]
    allocations: list[Allocation]
    objects: Counter[str]
    unbound_volumes: frozenset[str]
    """The ids of the holds whose pods have a volume claim that is not bound."""
    nodes: list[NodeView] = field(default_factory=list)
    claims: list[ClaimView] = field(default_factory=list)
    volume_claims: Mapping[str, Collection[str]] = field(default_factory=dict)
    pool_problems: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    """For each pool that reaches a selected node: its own node, if it has one, and why it is unusable."""
    pool_views: dict[tuple[str, str], PoolView] = field(default_factory=dict)


def take_snapshot(state: ClusterState, wanted: Wanted, budget: Budget) -> Snapshot:
    rows = [row for row in state.nodes.by_name.values() if row.node is not None]
    names = frozenset(row.name for row in rows)
    filtered = bool(wanted.nodes) or wanted.node_selector is not None
    if filtered:
        rows = [row for row in rows if _is_selected(row, wanted)]
    holds = state.holds.by_id
    snapshot = Snapshot(
        names,
        frozenset([row.name for row in rows] + [n for n in wanted.nodes if n not in names]) if filtered else None,
        list(state.objects(Pod).values()),
        dict(holds),
        dict(state.holds.reservations),
        list(state.objects(ResourceSlice).values()),
        list(state.index(ClaimIndex).allocations.values()),
        Counter({name: len(state.objects(kind)) for name, kind in KINDS.items()}),
        frozenset(
            key for key, hold in holds.items() if hold.pod.volumes and not state.index(VolumeIndex).all_bound(hold.pod)
        ),
    )
    if wanted.node_details:
        snapshot.nodes = [_node_view(state, row) for row in rows]
    if wanted.claims:
        snapshot.claims = [
            _claim_view(state, key)
            for key in state.index(ClaimIndex).observed.keys() | state.index(ClaimIndex).held.keys()
        ]
        snapshot.volume_claims = state.index(VolumeIndex).claims_in_use()
    if wanted.pools:
        pools: Iterable[tuple[str, str]] = newest_by_pool(snapshot.slices)
        if filtered:
            pools = {pool for row in rows for pool in state.index(DeviceIndex).pools_at(row.row)}
        for pool in pools:
            budget.next_search()
            snapshot.pool_problems[pool] = state.index(DeviceIndex).standing(*pool)
            if wanted.devices and (view := state.index(DeviceIndex).view(*pool)):
                snapshot.pool_views[pool] = view
    return snapshot


def holds_by_pod(snapshot: Snapshot) -> dict[str, list[Hold]]:
    by_pod: dict[str, list[Hold]] = {}
    for hold in snapshot.holds.values():
        by_pod.setdefault(hold.pod.meta.key, []).append(hold)
    return by_pod


def _is_selected(row: NodeState, wanted: Wanted) -> bool:
    named = not wanted.nodes or row.name in wanted.nodes
    return named and (wanted.node_selector is None or wanted.node_selector.matches(row.existing.meta.labels))


def _node_view(state: ClusterState, row: NodeState) -> NodeView:
    attached = state.index(VolumeIndex).attached(row.row)
    return NodeView(
        row.existing, tuple(row.pods.values()), dict(row.requested), attached, state.index(GroupIndex).on(row)
    )


def _claim_view(state: ClusterState, key: str) -> ClaimView:
    book = state.index(ClaimIndex)
    holds = [state.holds.by_id[hold_id] for hold_id in sorted(book.holders(key))]
    claim, allocation = book.find(key), book.allocations.get(key)
    observed = book.observed.get(key)
    held = allocation is not None and (observed is None or observed.allocation is None)
    return ClaimView(key, claim, allocation, tuple(h for h in holds if held or h.phase is not Phase.BOUND), held)
