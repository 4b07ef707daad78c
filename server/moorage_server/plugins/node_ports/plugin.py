"""Host ports."""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.pods import HostPort, Pod
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.plugins.base import Context, Rule
from moorage_server.plugins.node_ports.index import PortIndex
from moorage_server.plugins.node_ports.ports import clash, describe
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState


def prepare(pod: Pod, context: Context) -> Rule | None:
    return PortRule(pod.ports, context.state.ports) if pod.ports else None


class PortRule(Rule):
    __slots__ = ("_index", "_ports")

    def __init__(self, ports: tuple[HostPort, ...], index: PortIndex) -> None:
        self._ports, self._index = ports, index

    def steps(self) -> Iterator[tuple[Cause, Mask]]:
        for port in self._ports:
            yield _taken(port), self._index.free(port)

    def check(self, node: NodeState) -> list[Reason]:
        reasons = []
        for port in self._ports:
            users = (pod.pod for pod in node.pods.values() if any(clash(port, used) for used in pod.pod.ports))
            if holders := tuple(sorted(user.meta.key for user in users)):
                reasons.append(Reason(_taken(port), f"host port {describe(port)} is taken", holders=holders))
        return reasons


def _taken(port: HostPort) -> Cause:
    return Cause(Code.HOST_PORT, describe(port), f"have port {describe(port)} taken")
