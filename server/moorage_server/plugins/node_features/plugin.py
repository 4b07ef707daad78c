"""The plugin that rules out nodes which lack a feature that the pod needs, like kube-scheduler's NodeDeclaredFeatures.

A kubelet lists its optional features in the node's status.declaredFeatures. The pod reader works out from the spec
which of them a pod needs. A mask has one boolean for each row, which is a node's index in the NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins.base import Context, Plugin
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, NodeTable


class NodeFeatures(Plugin):
    __slots__ = ("_needed", "_nodes")
    modelled = True  # The features are in `Pod.node_constraints`, by which the shortcuts tell pods apart.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodeFeatures | None:
        needed = pod.node_constraints.features
        return cls(needed, context.state.nodes) if needed else None

    def __init__(self, needed: tuple[str, ...], nodes: NodeTable) -> None:
        self._needed, self._nodes = needed, nodes

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for feature in self._needed:
            yield _not_declared(feature), self._nodes.declaring(feature)

    def explain(self, node: NodeState) -> list[Reason]:
        return [
            Reason(_not_declared(feature), f"the pod needs {feature}, which is not in its status.declaredFeatures")
            for feature in self._needed
            if feature not in node.existing.declared_features
        ]


def _not_declared(feature: str) -> Cause:
    return Cause(CauseCode.NODE_FEATURES, feature, f"do not declare the feature {feature}")
