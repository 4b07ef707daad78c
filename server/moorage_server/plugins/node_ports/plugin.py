"""Host ports."""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.pods import HostPort, Pod
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.node_ports.index import PortIndex
from moorage_server.plugins.node_ports.ports import clash, describe
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold


class NodePorts(Plugin):
    __slots__ = ("_index", "_ports")
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodePorts | None:
        return cls(pod.ports, context.state.index(PortIndex)) if pod.ports else None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [PortIndex(state.nodes)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        rivals = [
            (resident.pod.meta.key, describe(port))
            for port in hold.pod.ports
            for resident in node.pods.values()
            if resident.hold is not hold and any(clash(port, used) for used in resident.pod.ports)
        ]
        return "pod {} took host port {}".format(*min(rivals)) if rivals else None

    def __init__(self, ports: tuple[HostPort, ...], index: PortIndex) -> None:
        self._ports, self._index = ports, index

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for port in self._ports:
            yield _taken(port), self._index.free(port)

    def explain(self, node: NodeState) -> list[Reason]:
        reasons = []
        for port in self._ports:
            users = (pod.pod for pod in node.pods.values() if any(clash(port, used) for used in pod.pod.ports))
            if holders := tuple(sorted(user.meta.key for user in users)):
                reasons.append(Reason(_taken(port), f"host port {describe(port)} is taken", holders=holders))
        return reasons


def _taken(port: HostPort) -> Cause:
    return Cause(Code.HOST_PORT, describe(port), f"have port {describe(port)} taken")
