"""First-fit decreasing for scale-up's bin packing model (defined in `bin_packing`).

It takes the pods by highest priority, then largest use of shared devices, then highest cost. It puts each on the first
node with room, adding a node when there is none. It is quick and often good, so `node_mix` uses its answer as a
starting point and as the cost to beat.

A *shape* is a group of equivalent pods, and a *node type* is a kind of node that can be added. A *dimension* is
something that pods use up, such as CPU, scaled so that an empty node has 1 of it. A *share* is the fraction of a device
that a pod takes, where several pods can use one device. A *pattern* is one node's type and the shapes of its pods.
`problem.need` is indexed by [dimension, node type, shape].
"""

from __future__ import annotations

import numpy as np

from moorage_server.model.search_budget import SearchBudget
from moorage_server.planning.scale_up.solver.bin_packing import EPSILON, BinPacking, Ints, NodePattern


def first_fit(problem: BinPacking, counts: Ints, budget: SearchBudget) -> list[NodePattern]:
    """Nodes for `counts` pods of each shape. A new node is of the type on which the pod costs the least."""
    # [node type, shape]: the node's price times the largest fraction of any dimension that the pod uses.
    pod_costs = np.where(problem.allowed, problem.need.max(axis=0) * problem.price[:, None], np.inf)
    device_use = (problem.share_count * problem.share_size).max(axis=0)
    # `lexsort` sorts by its last key first.
    order = np.lexsort((-pod_costs.min(axis=0), -device_use, -problem.priority))
    remaining = problem.limits.copy()
    nodes = _OpenNodes(problem, max_nodes=counts.sum())
    for shape in order.tolist():
        budget.next_search()
        waiting = counts.item(shape)
        for node in nodes.with_room_for(shape):
            waiting -= nodes.add_pods(node, shape, waiting)
            if not waiting:
                break
        while waiting:
            costs = np.where(problem.below_limit(remaining), pod_costs[:, shape], np.inf)
            if not np.isfinite(costs).any():
                break
            node_type = int(costs.argmin())
            problem.take(remaining, node_type)
            new_node = nodes.add_node(node_type)
            added = nodes.add_pods(new_node, shape, waiting)
            # A pod that does not even fit the empty node is left out, so that the loop ends.
            waiting -= max(added, 1)
    return nodes.patterns()


class _OpenNodes:
    """The nodes added so far, numbered from zero, with their pods and free room."""

    def __init__(self, problem: BinPacking, max_nodes: int) -> None:
        self._problem = problem
        self._node_types = np.zeros(max_nodes, np.int64)
        self._free = np.ones((len(problem.need), max_nodes))
        self._device_free: list[list[float]] = []
        self._shapes: list[list[int]] = []

    def add_node(self, node_type: int) -> int:
        node = len(self._shapes)
        self._node_types[node] = node_type
        self._shapes.append([])
        self._device_free.append(self._problem.empty_devices(node_type))
        return node

    def with_room_for(self, shape: int) -> list[int]:
        """The nodes with room in every dimension. Their shareable devices are only checked by `add_pods`."""
        count = len(self._shapes)
        need = self._problem.need[:, self._node_types[:count], shape]
        nodes: list[int] = np.flatnonzero((need <= self._free[:, :count] + EPSILON).all(axis=0)).tolist()
        return nodes

    def add_pods(self, node: int, shape: int, max_pods: int) -> int:
        """Put as many pods of a shape on the node as fit, and return how many that was."""
        node_type, added = self._node_types.item(node), 0
        need = self._problem.need[:, node_type, shape]
        while added < max_pods and (need <= self._free[:, node] + EPSILON).all():
            device_free = self._problem.take_shares(node_type, (shape,), self._device_free[node])
            if device_free is None:
                break
            self._free[:, node] -= need
            self._device_free[node] = device_free
            added += 1
        self._shapes[node] += [shape] * added
        return added

    def patterns(self) -> list[NodePattern]:
        return [NodePattern(self._node_types.item(node), tuple(pods)) for node, pods in enumerate(self._shapes) if pods]
