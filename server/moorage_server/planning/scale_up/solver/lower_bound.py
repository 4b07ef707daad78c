"""A lower bound on the cost of a scale-up, which tells the caller how much a better plan could save at most.

Split each template's price among its dimensions (CPU, memory, devices and so on), and charge each pod for the fractions
that it uses, on the template where that is cheapest. The pods of any node are then charged no more than the node costs,
so all the charges add up to a lower bound, whatever the split. A linear program only chooses a good split: its
tolerances cannot make the bound wrong.

A *template* describes nodes that can be added, and has a *node type* for each choice of its labels. A *shape* is a
group of equivalent pods, and a *bucket* is a group of shapes of similar size. A *share* is the fraction of a device
that a pod takes, where several pods can use one device. The model is defined in `bin_packing`.
"""

from __future__ import annotations

import numpy as np

from moorage_server.planning.scale_up.solver.bin_packing import (
    DOES_NOT_FIT,
    EPSILON,
    BinPacking,
    Floats,
    Ints,
    bucket_shapes,
)
from moorage_server.planning.scale_up.solver.linear_program import LinearProgram

_MAX_BUCKETS = 128
_UNPLACED_COST = 1000.0
"""The cost of leaving a pod out, where the most expensive node costs 1. It keeps the linear program feasible."""


def lower_bound(problem: BinPacking, counts: Ints, shares_add_up: bool) -> float:
    """The bound for `counts` pods of each shape, all of which must fit some node type.

    `shares_add_up` says that each shareable device has a single capacity, so that the sizes of shares are exact.
    """
    shapes, max_price = counts.nonzero()[0], problem.price.max(initial=0)
    if not len(shapes) or not max_price:
        return 0.0
    problem, counts = problem.only_shapes(shapes), counts[shapes]
    templates = [group for group in np.unique(problem.node_group).tolist() if problem.limits[group] > 0]
    sizes = _sizes_with_rounded_dimensions(problem, shares_add_up)
    # A template has several node types. Taking the smallest size and the lowest price among them keeps the bound valid.
    sizes = np.stack([sizes[:, problem.node_group == group].min(axis=1) for group in templates], axis=1)
    price = np.array([problem.price[problem.node_group == group].min() for group in templates]) / max_price
    # Templates with equal sizes and prices, such as one size in several NodePools, count as one.
    keys = np.column_stack([price, sizes.transpose(1, 0, 2).reshape(len(price), -1)])
    _, firsts, merged = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    sizes, price = sizes[:, firsts], price[firsts]
    limits = np.bincount(merged.ravel(), problem.limits[templates]).astype(float)
    allowed = sizes[0] < DOES_NOT_FIT

    rates = _split_prices(sizes, counts, bucket_shapes(problem, _MAX_BUCKETS), price, limits)
    total, limited = rates.sum(axis=0), np.isfinite(limits)
    # The solver's tolerances can make the rates add up to more than the price. Scale them down to it.
    rates *= np.where(limited | (total <= price), 1, price / np.maximum(total, EPSILON))
    # [shape]: each size times its dimension's rate, summed, on the template where that is least.
    charges = np.where(allowed, np.einsum("kts,kt->ts", sizes, rates), np.inf).min(axis=0)
    # A template with a node limit may charge more than its price. The excess is subtracted for each node it allows.
    bound = charges @ counts - np.maximum(total - price, 0)[limited] @ limits[limited]
    # Every pod needs a whole node, so no plan costs less than the cheapest node for any one pod.
    single_pod_bound = np.where(allowed, price[:, None], np.inf).min(axis=0).max()
    return float(max(bound, single_pod_bound) * max_price)


def _sizes_with_rounded_dimensions(problem: BinPacking, shares_add_up: bool) -> Floats:
    """`problem.need`, plus dimensions that also charge a pod for the room that it makes unusable.

    For example, two pods of 60% cannot share a node, so each may be counted as 100%. Such roundings are known as dual
    feasible functions: sizes that add up to at most 1 still do so after rounding.
    """
    dimensions = [problem.need, *(_round_to_parts(problem.need, parts) for parts in (1, 2))]
    if shares_add_up and problem.share_count.any():
        share = problem.share_size
        fraction_of_devices = problem.share_count / np.maximum(problem.device_count, 1)[:, None]
        dimensions.append(np.stack([fraction_of_devices * _round_to_parts(share, parts) for parts in (1, 2, 3)]))
        for threshold in (0.2, 0.3, 0.4):
            # A share below the threshold counts as nothing, and one that leaves less than that as a whole device.
            rounded = np.where(share > 1 - threshold + EPSILON, 1, np.where(share >= threshold, share, 0))
            dimensions.append((fraction_of_devices * rounded)[None])
    return np.where(problem.allowed, np.concatenate(dimensions), DOES_NOT_FIT)


def _round_to_parts(sizes: Floats, parts: int) -> Floats:
    """Round sizes to multiples of 1/parts. With one part, a size over a half becomes 1, and any other becomes 0."""
    steps: Floats = np.maximum(np.ceil(sizes * (parts + 1) - EPSILON) - 1, 0)
    return steps / parts


def _split_prices(sizes: Floats, counts: Ints, buckets: Ints, price: Floats, limits: Floats) -> Floats:
    """[dimension, template]: what to charge for the whole of one dimension of one node.

    These are the dual values of a linear program that assigns the pods to templates and may buy fractions of nodes.
    To keep it small, the shapes in a bucket are treated as one shape of their mean size.
    """
    pods = np.bincount(buckets, counts)
    mean_sizes = np.zeros((len(pods), *sizes.shape[:2]))
    np.add.at(mean_sizes, buckets, (sizes * counts).transpose(2, 0, 1))
    mean_sizes /= pods[:, None, None]
    bucket_count, dimension_count, template_count = mean_sizes.shape
    capacity_count = dimension_count * template_count

    # The rows say that every pod is assigned, that the nodes bought have the capacity, and that the limits are kept.
    program = LinearProgram(
        row_lower=np.concatenate([pods, np.full(capacity_count + template_count, -np.inf)]),
        row_upper=np.concatenate([np.full(bucket_count, np.inf), np.zeros(capacity_count), limits]),
    )
    template_rows = bucket_count + np.arange(capacity_count + template_count).reshape(-1, template_count)
    capacity_rows = template_rows[:-1]

    # How many pods of a bucket go on a template.
    bucket, template = (mean_sizes[:, 0] < DOES_NOT_FIT - EPSILON).nonzero()
    rows = np.column_stack([bucket, capacity_rows[:, template].T])
    weights = np.column_stack([np.ones(len(bucket)), mean_sizes[bucket, :, template]])
    _add_variables(program, np.zeros(len(bucket)), rows, weights)
    # How many nodes of a template are bought. Each provides 1 of every dimension, and uses 1 of the limit.
    node_weights = np.append(np.full(dimension_count, -1.0), 1)
    _add_variables(program, price, template_rows.T, np.tile(node_weights, (template_count, 1)))
    # How many pods of a bucket are left out.
    bucket_rows = np.arange(bucket_count)[:, None]
    _add_variables(program, np.full(bucket_count, _UNPLACED_COST), bucket_rows, np.ones((bucket_count, 1)))

    _, duals = program.solve()
    rates: Floats = np.maximum(-duals[capacity_rows], 0)
    return rates


def _add_variables(program: LinearProgram, costs: Floats, rows: Ints, weights: Floats) -> None:
    """Variable v appears in the rows `rows[v]`, with the weights `weights[v]`."""
    variables, positions = (np.abs(weights) > EPSILON).nonzero()
    program.add_sparse_variables(costs, variables, rows[variables, positions], weights[variables, positions])
