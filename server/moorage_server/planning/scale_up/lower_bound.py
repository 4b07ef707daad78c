"""A cost that no mix of nodes can beat.

Split each template's price among its dimensions, and charge each pod for what it takes of them on the template where
that is cheapest. The pods of any node are then charged no more than the node costs, so the charges add up to a lower
bound, whatever the split. A linear program only chooses a good split: its tolerances cannot make the bound wrong.
"""

from __future__ import annotations

import numpy as np

from moorage_server.planning.scale_up.linear_programs import Program
from moorage_server.planning.scale_up.problem import BARRED, SLACK, Counts, Problem, Reals, classes_of

_MOST_CLASSES = 128
_UNPLACED = 1000.0


def lower_bound(problem: Problem, counts: Counts, devices_are_alike: bool) -> float:
    """For pods that the offers can hold. `devices_are_alike`: each shared device has one capacity."""
    shapes, scale = counts.nonzero()[0], problem.price.max(initial=0)
    if not len(shapes) or not scale:
        return 0.0
    problem, counts = problem.of_shapes(shapes), counts[shapes]
    families = [family for family in np.unique(problem.family).tolist() if problem.limits[family] > 0]
    sizes = _sizes(problem, devices_are_alike)
    # Each pod is let off with the least that it needs of any offer of the template.
    sizes = np.stack([sizes[:, problem.family == family].min(axis=1) for family in families], axis=1)
    price = np.array([problem.price[problem.family == family].min() for family in families]) / scale
    limits, allowed = problem.limits[families], sizes[0] < BARRED

    rates = _rates(sizes, counts, classes_of(problem, _MOST_CLASSES), price, limits)
    total, limited = rates.sum(axis=0), np.isfinite(limits)
    rates *= np.where(limited | (total <= price), 1, price / np.maximum(total, SLACK))
    charges = np.where(allowed, np.einsum("kts,kt->ts", sizes, rates), np.inf).min(axis=0)
    # A template with a limit may charge more than its price, and gives the excess back for every node that it allows.
    bound = charges @ counts - np.maximum(total - price, 0)[limited] @ limits[limited]
    dearest_pod = np.where(allowed, price[:, None], np.inf).min(axis=0).max()
    return float(max(bound, dearest_pod) * scale)


def _sizes(problem: Problem, devices_are_alike: bool) -> Reals:
    """The dimensions, and more of them in which awkward sizes count for the room that they spoil."""
    need = problem.need
    layers = [need, *(_rounded(need, parts) for parts in (1, 2))]
    if devices_are_alike and problem.takes.any():
        part = problem.takes / np.maximum(problem.devices, 1)[:, None]
        layers.append(np.stack([part * _rounded(problem.share, parts) for parts in (1, 2, 3)]))
        for least in (0.2, 0.3, 0.4):
            share = np.where(problem.share > 1 - least + SLACK, 1, problem.share * (problem.share >= least))
            layers.append((part * share)[None])
    return np.where(problem.allowed, np.concatenate(layers), BARRED)


def _rounded(sizes: Reals, parts: int) -> Reals:
    """Sizes that add up to at most one still do after this. With one part, what is over a half counts as a whole."""
    steps: Reals = np.maximum(np.ceil(sizes * (parts + 1) - SLACK) - 1, 0)
    return steps / parts


def _rates(sizes: Reals, counts: Counts, classes: Counts, price: Reals, limits: Reals) -> Reals:
    """By dimension and template: the duals of sharing the pods out among fractions of nodes."""
    totals = np.bincount(classes, counts)
    means = np.zeros((len(totals), *sizes.shape[:2]))
    np.add.at(means, classes, (sizes * counts).transpose(2, 0, 1))
    means /= totals[:, None, None]
    (kinds, dimensions, templates), capacities = means.shape, means[0].size
    program = Program(
        np.concatenate([totals, np.full(capacities + templates, -np.inf)]),
        np.concatenate([np.full(kinds, np.inf), np.zeros(capacities), limits]),
    )
    rows = kinds + np.arange(capacities + templates).reshape(dimensions + 1, templates)
    kind, template = (means[:, 0] < BARRED - SLACK).nonzero()
    _add(
        program,
        np.zeros(len(kind)),
        np.column_stack([kind, rows[:-1, template].T]),
        np.column_stack([np.ones(len(kind)), means[kind, :, template]]),
    )
    _add(program, price, rows.T, np.tile(np.append(np.full(dimensions, -1.0), 1), (templates, 1)))
    _add(program, np.full(kinds, _UNPLACED), np.arange(kinds)[:, None], np.ones((kinds, 1)))
    rates: Reals = np.maximum(-program.solve()[1][rows[:-1]], 0)
    return rates


def _add(program: Program, costs: Reals, rows: Counts, entries: Reals) -> None:
    """Both are by variable, and list its rows and its entries in them."""
    variables, places = (np.abs(entries) > SLACK).nonzero()
    program.add_sparse(costs, variables, rows[variables, places], entries[variables, places])
