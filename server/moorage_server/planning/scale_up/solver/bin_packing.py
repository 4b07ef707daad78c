"""The numeric model of scale-up: vector bin packing, in which nodes are the bins and pods are the items.

Pods that are equivalent for scheduling form a *shape*, and each kind of node that can be added is a *node type*. Both
are plain array indexes here. A *dimension* is something that pods use up, such as CPU or GPUs, scaled so that an empty
node has exactly 1 of it. A device that pods can share is also tracked by itself, since a *share* (the fraction of a
device that one pod takes) must fit on one device.

The model is optimistic: what it rules out cannot fit, but only the scheduler's plugins can confirm that something does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

EPSILON = 1e-9
"""The tolerance for floating-point rounding."""
DOES_NOT_FIT = 2.0
"""A shape needs this much (twice the node) of every dimension of a node type on which it cannot run."""


class NodePattern(NamedTuple):
    """One way to fill one node."""

    node_type: int
    shapes: tuple[int, ...]
    """The shape of each pod on the node, in the order in which the pods are given devices."""


@dataclass(frozen=True, slots=True)
class BinPacking:
    """The sizes, prices and limits of a problem. The number of pods of each shape is passed separately."""

    need: Floats
    """[dimension, node type, shape]: the fraction of the node that one pod uses."""
    share_count: Ints
    """[node type, shape]: on how many shareable devices one pod needs a share."""
    share_size: Floats
    """[node type, shape]: the fraction of a device that each of those shares uses."""
    device_count: Ints
    """[node type]: how many shareable devices the node has."""
    price: Floats
    """[node type]: the price of one node."""
    node_group: Ints
    """[node type]: its index in `limits`. The node types that come from one template share a limit."""
    limits: Floats
    """First the shared limits. Then, for each node group, how many nodes may be added, which may be infinite."""
    shared_use: Floats
    """[node type, shared limit]: what one node uses of each limit that spans node groups, such as a pool's CPUs."""
    priority: Ints
    """[shape]: the pods' priority. It decides which pods get nodes when the limits leave too few."""

    @property
    def allowed(self) -> NDArray[np.bool_]:
        """[node type, shape]: whether one pod fits an empty node."""
        allowed: NDArray[np.bool_] = self.need[0] < DOES_NOT_FIT
        return allowed

    def only_shapes(self, shapes: Ints) -> BinPacking:
        """The same problem for some of the shapes, which are numbered from zero again."""
        return replace(
            self,
            need=self.need[:, :, shapes],
            share_count=self.share_count[:, shapes],
            share_size=self.share_size[:, shapes],
            priority=self.priority[shapes],
        )

    def only_node_types(self, node_types: Ints) -> BinPacking:
        """The same problem for some of the node types, which are numbered from zero again, and for their limits."""
        shared = np.flatnonzero(self.shared_use[node_types].any(axis=0))
        groups, node_group = np.unique(self.node_group[node_types], return_inverse=True)
        return replace(
            self,
            need=self.need[:, node_types],
            share_count=self.share_count[node_types],
            share_size=self.share_size[node_types],
            device_count=self.device_count[node_types],
            price=self.price[node_types],
            node_group=node_group + len(shared),
            limits=self.limits[np.append(shared, groups)],
            shared_use=self.shared_use[np.ix_(node_types, shared)],
        )

    def estimate_pod_costs(self) -> Floats:
        """[shape]: the part of a node's price that one pod uses, on its best node type. Zero if it fits none."""
        # A pod's size is taken as halfway between its largest and its mean need over the dimensions.
        size = (self.need.max(axis=0) + self.need.mean(axis=0)) / 2
        cost = np.where(self.allowed, size * self.price[:, None], np.inf).min(axis=0, initial=np.inf)
        return np.where(np.isfinite(cost), np.maximum(cost, EPSILON), 0)

    def empty_devices(self, node_type: int) -> list[float]:
        """The free fraction of each shareable device of an empty node."""
        return [1.0] * self.device_count.item(node_type)

    def take_shares(self, node_type: int, shapes: Sequence[int], free: list[float]) -> list[float] | None:
        """What is still free of each device after these pods take their shares, or None if they do not fit.

        Each pod takes the fullest devices that have room for it, as the `pack` policy does.
        """
        for shape in shapes:
            if count := self.share_count.item(node_type, shape):
                size, free = self.share_size.item(node_type, shape), sorted(free)
                first = next((index for index, room in enumerate(free) if room + EPSILON >= size), len(free))
                if first + count > len(free):
                    return None
                free[first : first + count] = [room - size for room in free[first : first + count]]
        return free

    def shares_fit(self, node_type: int, shapes: Sequence[int]) -> bool:
        """Whether these pods, in this order, all get their device shares on an empty node."""
        return self.take_shares(node_type, shapes, self.empty_devices(node_type)) is not None

    def cheapest_node(self, shapes: Sequence[int], among: NDArray[np.bool_]) -> NodePattern | None:
        """The cheapest single node for these pods, among the node types in a mask. The first wins a tie."""
        fits = among & (self.need[:, :, shapes].sum(axis=2) <= 1 + EPSILON).all(axis=0)
        for node_type in sorted(fits.nonzero()[0].tolist(), key=self.price.item):
            for order in (shapes, sorted(shapes, key=lambda shape: -self.share_size.item(node_type, shape))):
                if self.shares_fit(node_type, order):
                    return NodePattern(node_type, tuple(order))
        return None

    def cost(self, nodes: Sequence[NodePattern]) -> float:
        return sum(self.price.item(node.node_type) for node in nodes)

    def remaining_limits(self, node_types: Sequence[int]) -> Floats:
        """What one node of each listed type leaves of `limits`."""
        counts = np.bincount(np.array(node_types, np.int64), minlength=len(self.price))
        remaining: Floats = self.limits - np.bincount(self.node_group, counts, minlength=len(self.limits))
        remaining[: self.shared_use.shape[1]] -= counts @ self.shared_use
        return remaining

    def take(self, remaining: Floats, node_type: int, count: int = 1) -> None:
        """Subtract some nodes from the remaining limits. A negative count gives them back."""
        remaining[self.node_group[node_type]] -= count
        remaining[: self.shared_use.shape[1]] -= count * self.shared_use[node_type]

    def below_limit(self, remaining: Floats) -> NDArray[np.bool_]:
        """[node type]: whether the remaining limits allow one more node."""
        below: NDArray[np.bool_] = remaining[self.node_group] > 0
        if shared := self.shared_use.shape[1]:
            below &= (self.shared_use <= remaining[:shared]).all(axis=1)
        return below

    def max_nodes(self, remaining: Floats) -> Floats:
        """[node type]: how many more nodes the remaining limits allow."""
        use = self.shared_use
        counts = np.divide(remaining[: use.shape[1]], use, out=np.full(use.shape, np.inf), where=use > 0)
        most: Floats = np.minimum(np.floor(counts.min(axis=1, initial=np.inf)), remaining[self.node_group])
        return most


def fill_greedily(
    problem: BinPacking, node_types: Ints, values: Floats, counts: Ints, size_weights: Floats
) -> list[NodePattern]:
    """Fill one empty node for each entry of `node_types`, by the greedy heuristic for the knapsack problem.

    Each node keeps taking the pod with the best ratio of value to size, until no pod fits. The nodes are alternatives,
    so each may use up to `counts` pods of every shape. They are filled in step, to make the work vector operations.

    `values` is indexed by [node, shape]. `size_weights` has an exponent for each node: at 0 the sizes of pods are
    ignored, and at 1 a pod's value is divided by its size.
    """
    shapes = np.flatnonzero((counts > 0) & (values > 0).any(axis=0))
    nodes = np.arange(len(node_types))
    grid = np.ix_(node_types, shapes)
    need = problem.need[:, grid[0], grid[1]]
    share_count, share_size = problem.share_count[grid], problem.share_size[grid] - EPSILON
    values = values[:, shapes]
    pods_left = np.where(values > 0, counts[shapes], 0)
    free = np.full((len(need), len(nodes), 1), 1 + EPSILON)

    # Each row has the free fractions of one node's devices, in ascending order, padded on the left with -1. A pod that
    # needs n shares fits if the n-th emptiest device has room. A last column of 1 serves the pods that need none.
    max_devices = int(problem.device_count[node_types].max(initial=0))
    device_free = np.where(np.arange(max_devices, -1, -1) <= problem.device_count[node_types, None], 1.0, -1.0)
    nth_emptiest = max_devices - share_count + nodes[:, None] * (max_devices + 1)

    taken: list[list[int]] = [[] for _ in nodes]
    while len(shapes):
        fits = (need <= free).all(axis=0) & (pods_left > 0)
        if max_devices:
            fits &= device_free.take(nth_emptiest) >= share_size
        has_room = fits.any(axis=1)
        if not has_room.any():
            break
        # A dimension counts for more of a pod's size as the node runs out of it. Adding 0.02 caps that weight at 50.
        size = np.einsum("kns,kn->ns", need, 1 / (free[:, :, 0] + 0.02)) + EPSILON
        best = (fits * values / size ** size_weights[:, None]).argmax(axis=1)
        # Multiplying by the mask leaves the full nodes unchanged.
        pods_left[nodes, best] -= has_room
        free[:, :, 0] -= need[:, nodes, best] * has_room
        if max_devices:
            share, devices = share_size[nodes, best, None], device_free[:, :max_devices]
            chosen = devices >= share
            chosen &= chosen.cumsum(axis=1) <= (share_count[nodes, best] * has_room)[:, None]
            device_free[:, :max_devices] = np.sort(devices - chosen * (share + EPSILON), axis=1)
        for node, shape in zip(np.flatnonzero(has_room).tolist(), shapes[best[has_room]].tolist(), strict=True):
            taken[node].append(shape)
    return [NodePattern(node_type, tuple(pods)) for node_type, pods in zip(node_types.tolist(), taken, strict=True)]


def bucket_shapes(problem: BinPacking, max_buckets: int) -> Ints:
    """Give each shape the number of a bucket, to keep a linear program small.

    Shapes of equal size share a bucket. If that makes too many buckets, sizes are rounded ever more coarsely. Shapes
    that differ in priority, allowed node types or number of shares never share one, so `max_buckets` may be exceeded.
    """
    sizes = np.concatenate([problem.need.reshape(-1, len(problem.priority)), problem.share_size])
    must_match = _number_rows(np.concatenate([problem.allowed, problem.share_count, problem.priority[None]]).T)
    buckets = _number_rows(np.column_stack([must_match, sizes.T]))
    # Only a shape's largest size on any node type is rounded. Two shapes would hardly ever round alike on all of them.
    largest_need = np.where(problem.allowed, problem.need, 0).max(axis=1)
    largest = np.concatenate([largest_need, problem.share_size.max(axis=0)[None]])
    # Sizes are rounded on a logarithmic scale, in steps that grow from 0.2%. Adding 0.05 makes tiny sizes round alike.
    for step in 0.002 * 1.3 ** np.arange(24):
        if buckets.max() < max_buckets:
            break
        buckets = _number_rows(np.column_stack([must_match, np.ceil(np.log(largest.T + 0.05) / step)]))
    return buckets


def merge_buckets(problem: BinPacking, buckets: Ints) -> BinPacking:
    """A smaller problem with one shape for each bucket, which is as large as the largest shape in the bucket."""
    order = np.argsort(buckets, kind="stable")
    starts = np.searchsorted(buckets[order], np.arange(buckets.max() + 1))
    need = np.maximum.reduceat(problem.need[:, :, order], starts, axis=2)
    share_size = np.maximum.reduceat(problem.share_size[:, order], starts, axis=1)
    return replace(problem.only_shapes(order[starts]), need=need, share_size=share_size)


def _number_rows(rows: NDArray[np.generic]) -> Ints:
    """Number the distinct rows in order of first appearance, and return each row's number."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in np.ascontiguousarray(rows)], np.int64)
