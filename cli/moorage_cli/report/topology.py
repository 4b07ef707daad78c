"""Chooses the levels by which the report groups nodes, such as blocks and racks, and finds each node's domains."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from moorage import InvalidArgument
from moorage.v1.snapshot_pb2 import NodeState, SnapshotResponse, Topology

_HOSTNAME = "kubernetes.io/hostname"
# Well-known topology labels, smallest domains first. They are used if no label has the word "rack" in its name.
_RACK_LABELS = (
    "nvidia.com/gpu.clique",
    "network.topology.nvidia.com/leaf",
    "cloud.google.com/gce-topology-subblock",
    "topology.k8s.aws/network-node-layer-3",
    "topology.kubernetes.io/zone",
)


@dataclass(frozen=True)
class Levels:
    names: Sequence[str]
    """Widest first: node labels, or the tiers of HyperNodes."""
    source: str = ""
    """The object that lists them, for a person. Empty if the user named them, or they are a guess."""
    are_tiers: bool = False

    def path_of(self, node: NodeState) -> tuple[str, ...]:
        """The node's domain at each level, or "" where it has none."""
        if self.are_tiers:
            return tuple(node.hyper_nodes) or ("",) * len(self.names)
        return tuple(node.labels.get(label, "") for label in self.names)


def choose_levels(
    snapshot: SnapshotResponse, gpu_nodes: Collection[str], labels: Sequence[str], topology: str | None
) -> Levels:
    """The user's labels or topology, or else the topology that has the most GPU nodes, or else a likely label."""
    if labels:
        known = {key for node in snapshot.nodes for key in node.labels}
        if unknown := [label for label in labels if label not in known]:
            close = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0.4)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidArgument(f"--level: no node has the label {unknown[0]!r}{hint}")
        return Levels(list(dict.fromkeys(labels)))
    nodes = [node for node in snapshot.nodes if node.name in gpu_nodes or not gpu_nodes]
    candidates = _named(snapshot.topologies, topology) if topology else snapshot.topologies

    def coverage(levels: Levels) -> tuple[int, int]:
        paths = map(levels.path_of, nodes)
        return sum(any(path) and (levels.are_tiers or all(path)) for path in paths), len(levels.names)

    best = max(map(_levels_of, candidates), key=coverage, default=None)
    return best if best and (topology or coverage(best)[0]) else Levels(_likely_label(nodes))


def _named(topologies: Sequence[Topology], name: str) -> list[Topology]:
    if not (found := [each for each in topologies if _name(each) == name]):
        known = ", ".join(sorted(set(map(_name, topologies)))[:20]) or "none; name node labels with --level"
        raise InvalidArgument(f"--topology: the cluster has no topology named {name!r}; there are: {known}")
    if found[0].problem:
        raise InvalidArgument(f"--topology: {found[0].problem}")
    return found


def _name(topology: Topology) -> str:
    """Only the tree of HyperNodes has no name of its own."""
    return topology.name or "HyperNodes"


def _levels_of(topology: Topology) -> Levels:
    if not topology.name:
        return Levels(list(topology.levels), _name(topology), are_tiers=True)
    return Levels([label for label in topology.levels if label != _HOSTNAME], f"Topology {topology.name}")


def _likely_label(nodes: Sequence[NodeState]) -> list[str]:
    labels = Counter(key for node in nodes for key in node.labels)
    # The label that the most nodes have comes first.
    named = sorted(filter(_has_word_rack, labels), key=lambda key: (-labels[key], key))
    return [key for key in (*named, *_RACK_LABELS) if key in labels][:1]


def _has_word_rack(label: str) -> bool:
    return "rack" in label.rpartition("/")[2].lower().replace(".", "-").replace("_", "-").split("-")
