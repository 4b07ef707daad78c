"""The plugin that rules out nodes on which one of the pod's host ports is in use, like kube-scheduler's NodePorts.

`checks` tests all nodes at once, as masks with one boolean for each row (a node's index in the NumPy arrays). `explain`
names the pods that use the port on one node. A hold is the place reserved for a pod that is not bound yet.
"""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.pods import HostPort, Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.node_ports.index import PortIndex
from moorage_server.plugins.node_ports.ports import describe, ports_conflict
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold


class NodePorts(Plugin):
    __slots__ = ("_index", "_ports")
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodePorts | None:
        return cls(pod.ports, context.state.index(PortIndex)) if pod.ports else None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [PortIndex(state.nodes)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """A message that names another pod which has taken one of the hold's host ports, or None if there is none."""
        conflicts = [
            (pod_info.pod.meta.key, describe(port))
            for port in hold.pod.ports
            for pod_info in node.pods.values()
            if pod_info.hold is not hold and _has_conflicting_port(pod_info.pod, port)
        ]
        if not conflicts:
            return None
        # Take the first by pod key, so that the message does not depend on the order of the pods.
        pod_key, port_text = min(conflicts)
        return f"pod {pod_key} took host port {port_text}"

    def __init__(self, ports: tuple[HostPort, ...], index: PortIndex) -> None:
        self._ports, self._index = ports, index

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for port in self._ports:
            yield _port_in_use(port), self._index.rows_without_conflict(port)

    def explain(self, node: NodeState) -> list[Reason]:
        reasons = []
        for port in self._ports:
            pods = (pod_info.pod for pod_info in node.pods.values() if _has_conflicting_port(pod_info.pod, port))
            if holders := tuple(sorted(pod.meta.key for pod in pods)):
                reasons.append(Reason(_port_in_use(port), f"host port {describe(port)} is taken", holders=holders))
        return reasons


def _has_conflicting_port(pod: Pod, port: HostPort) -> bool:
    return any(ports_conflict(port, used) for used in pod.ports)


def _port_in_use(port: HostPort) -> Cause:
    return Cause(CauseCode.HOST_PORT, describe(port), f"have port {describe(port)} taken")
