"""What a drain plan says about one node: how used it is, which of its pods must move, and what blocks it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.eviction_rules import Blocker
from moorage_server.planning.drain.node_pods import needs_new_node, pods_by_node
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.utilisation import most_utilised, node_utilisation
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo


@dataclass(slots=True)
class NodeDrain:
    """The result for one node."""

    name: str
    utilisation: float
    """The used fraction of `busiest`, which is its most used resource or device pool."""
    busiest: str
    moving: list[PodInfo]
    staying: list[PodInfo]
    """The pods that need no new node, such as those of DaemonSets."""
    verdict: Verdict = Verdict.POSSIBLE
    blockers: list[Blocker] = field(default_factory=list)

    def block(self, blocker: Blocker, verdict: Verdict = Verdict.BLOCKED) -> None:
        self.blockers.append(blocker)
        if self.verdict is not Verdict.BLOCKED:
            self.verdict = verdict


def least_utilised_first(node_states: Sequence[NodeState], context: Context) -> list[NodeDrain]:
    nodes, pods = [], pods_by_node(node_states, context.state)
    for node_state in node_states:
        context.budget.next_search()
        moving, staying = list[PodInfo](), list[PodInfo]()
        for pod_info in pods[node_state.name]:
            (moving if needs_new_node(pod_info, context.state) else staying).append(pod_info)
        busiest, utilisation = _utilisation(context.state, node_state, moving)
        nodes.append(NodeDrain(node_state.name, utilisation, busiest, moving, staying))
    return sorted(nodes, key=lambda node: (node.utilisation, node.name))


def _utilisation(state: ClusterState, node_state: NodeState, moving: Sequence[PodInfo]) -> tuple[str, float]:
    """The node's most used resource or device pool, and its used fraction. Only the requests of `moving` count."""
    requested = Counter[str]()
    for pod_info in moving:
        for resource, amount in pod_info.requests:
            requested[resource] += amount
    shares = [
        (resource, min(requested[resource] / total, 1.0))
        for resource, total in sorted(node_state.existing.allocatable.items())
        if total > 0 and (resource in ("cpu", "memory") or "/" in resource)
    ]
    device_index = state.index(DeviceIndex)
    if slices := device_index.slices_on(node_state.name):
        claims = {key for each in slices for key in device_index.claims_in_pool(each.driver, each.pool)}
        results = (result for key in claims for result in state.index(ClaimIndex).allocations[key].results)
        if pool := most_utilised(node_utilisation(slices, results)):
            shares.append((pool.name, pool.utilisation))
    return max(shares, key=lambda share: share[1], default=("", 0.0))
