"""The list of plugins. The scheduling cycle and the commit loop know them only through this module.

A plugin is one scheduling rule. An index is data that a plugin derives from a cluster's stored objects.
"""

from __future__ import annotations

from moorage_server.plugins.base import Plugin
from moorage_server.plugins.dra.node_allocatable import NodeAllocatableDevices
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.gangs import topology
from moorage_server.plugins.gangs.index import MemberIndex
from moorage_server.plugins.gangs.markings.kubernetes import ChildIndex
from moorage_server.plugins.group_resources.plugin import GroupResources
from moorage_server.plugins.node_affinity.plugin import NodeAffinity
from moorage_server.plugins.node_features.plugin import NodeFeatures
from moorage_server.plugins.node_ports.plugin import NodePorts
from moorage_server.plugins.node_resources.plugin import NodeResources
from moorage_server.plugins.nominated_pods.plugin import NominatedPods
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.pod_topology.affinity import InterPodAffinity
from moorage_server.plugins.pod_topology.default_spread import DefaultSpread
from moorage_server.plugins.pod_topology.spread import PodTopologySpread
from moorage_server.plugins.quota.plugin import Quota
from moorage_server.plugins.unreadable.plugin import UnreadableObjects
from moorage_server.plugins.volumes.plugin import Volumes
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.index import Index
from moorage_server.state.priorities import PriorityIndex

# Unreadable objects come first, so that they are not reported as missing. The rest are in kube-scheduler's order,
# and then comes quota, which charges for the devices that were allocated.
# A refusal counts each node under the first plugin that rejects it.
PLUGINS: tuple[type[Plugin], ...] = (
    UnreadableObjects,
    NodeAffinity,
    NodeFeatures,
    NodePorts,
    NodeResources,
    Volumes,
    PodTopologySpread,
    DefaultSpread,
    InterPodAffinity,
    NominatedPods,
    GroupResources,
    DynamicResources,
    NodeAllocatableDevices,
    Quota,
)


# These run for every pod, and most plugins leave them empty, so only the others are listed.
VALIDATORS = (*(each.validate for each in PLUGINS if each.validate is not Plugin.validate), topology.validate)
COMMON_CONFLICT_KEYS = tuple(
    each.common_conflict_keys for each in PLUGINS if each.common_conflict_keys is not Plugin.common_conflict_keys
)


def empty_state() -> ClusterState:
    """The state of a cluster that has no records yet, with every plugin's indexes."""
    return ClusterState(_make_indexes)


def _make_indexes(state: ClusterState) -> list[Index]:
    # The packing policies and gangs rule out no node for a single pod, so they have no plugin.
    others = (PackingIndex(state), topology.LevelCache(state), MemberIndex(), ChildIndex(), PriorityIndex())
    return [*(index for plugin in PLUGINS for index in plugin.indexes(state)), *others]
