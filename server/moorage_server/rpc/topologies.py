"""Reads a cluster's Topologies and HyperNodes for a Snapshot response."""

from __future__ import annotations

from moorage.v1 import snapshot_pb2 as pb
from moorage_server.model.custom_resources import HyperNode, KaiTopology, KueueTopology
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.topology import hypernode_levels
from moorage_server.plugins.gangs.topology.specs import read_spec, read_topology


def read_topologies(context: Context) -> tuple[list[pb.Topology], dict[str, list[str]]]:
    """The topologies, and `NodeState.hyper_nodes` for each node that is under a HyperNode."""
    state = context.state
    topologies = [
        pb.Topology(kind=kind.kind, name=name, levels=read_spec(obj, read_topology).labels)
        for kind in (KueueTopology, KaiTopology)
        for name, obj in sorted(state.objects(kind).items())
    ]
    if not (hyper_nodes := state.objects(HyperNode)):
        return topologies, {}
    try:
        levels = hypernode_levels(context, hard=False).topology
    except (CannotEvaluate, Unschedulable) as error:
        return [*topologies, pb.Topology(kind=HyperNode.kind, problem=str(error))], {}
    paths = {}
    for name, node in state.nodes.by_name.items():
        # For the gang search, a node that has no HyperNode at some tier is a domain by itself there.
        domains = (level.domains[level.ids[node.row]] for level in levels)
        if any(path := [domain if domain in hyper_nodes else "" for domain in domains]):
            paths[name] = path
    return [*topologies, pb.Topology(kind=HyperNode.kind, levels=[level.name for level in levels])], paths
