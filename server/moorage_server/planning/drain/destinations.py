"""Keeps a drain's pods off nodes that are empty or dead.

Filling an empty node to empty another frees nothing, and uses up a whole node that a large job could have had. The
functions that change the state are called in a fork (a set of tentative changes), which the caller undoes.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from itertools import chain

from msgspec.structs import replace

from moorage_server.model import taints
from moorage_server.model.nodes import Node
from moorage_server.model.resources import PODS
from moorage_server.model.selectors import Taint
from moorage_server.planning.drain.node_pods import needs_new_node
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import pod_info_of

_NOT_READY = Taint("node.kubernetes.io/not-ready", "", "NoSchedule")


class EmptyNodes(Enum):
    """When pods may move to an empty node. The names match those of EmptyNodes in the API."""

    IF_NEEDED = auto()
    NEVER = auto()
    ANY = auto()


def empty_among(names: Iterable[str], state: ClusterState) -> list[str]:
    """The nodes that could be removed without moving a pod, sorted. DaemonSet pods do not count, for example."""
    nominated = {pod.nominated_node for pod in state.index(NominationIndex).waiting()}
    empty = []
    for name in sorted(set(names) - nominated):
        node = state.nodes.by_name[name]
        # One pod usually settles it, so the others stay undecoded. Those of DaemonSets have a node affinity.
        undecoded = sorted(node.undecoded_pods, key=lambda pod: pod.outline.node_constraints.required is not None)
        decoded = (pod_info_of(pod.decode(), state.features.minor) for pod in undecoded)
        if not any(each and needs_new_node(each, state) for each in chain(node.decoded_pods.values(), decoded)):
            empty.append(name)
    return empty


def close(names: Iterable[str], state: ClusterState) -> None:
    """Let the nodes take no pod, whatever it tolerates. They remain domains of topology spread constraints."""
    for name in names:
        node = state.nodes.by_name[name].existing
        state.put(keys.key_of(node), replace(node, allocatable={**node.allocatable, PODS: 0}))


def taint_unready(state: ClusterState) -> None:
    """Do what the node controller is about to do, so that no pod is moved to a node that has only just failed."""
    for node in [each for each in state.objects(Node).values() if each.ready is False]:
        if not any(taint.key in (_NOT_READY.key, "node.kubernetes.io/unreachable") for taint in node.taints):
            state.put(keys.key_of(node), replace(node, taints=taints.merge(node.taints, [_NOT_READY])))
