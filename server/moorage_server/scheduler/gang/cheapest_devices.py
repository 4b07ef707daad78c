"""Finds the nodes on which a pod's devices cost the least quota, as a share costs less of a larger device.

A row is a node's index in the NumPy arrays, and a mask has one boolean for each row.
"""

from __future__ import annotations

from collections import Counter
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Assignment, Context, Plugin
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.node_affinity.plugin import NodeAffinity
from moorage_server.plugins.quota.charges import Charge, charge_of_assignment
from moorage_server.state.columns import Mask


class Cheapest(NamedTuple):
    charge: Charge
    """On no node is the pod charged less."""
    nodes: Mask


def cheapest_devices(pod: Pod, flavor_rule: Plugin, context: Context) -> Cheapest | None:
    """None if the pod has no devices, or gets them on no node. Raises OutOfTime."""
    if (devices := DynamicResources.prepare(pod, context)) is None:
        return None
    nodes = context.state.nodes
    untried = nodes.alive.copy()
    for plugin in filter(None, (flavor_rule, NodeAffinity.prepare(pod, context), devices)):
        plugin.filter(untried)
    options: list[tuple[Counter[tuple[str, str]], Mask]] = []
    while untried.any():
        context.budget.check()
        row = int(untried.argmax())
        alike = np.arange(len(untried)) == row if (rows := devices.equivalent_rows(row)) is None else rows & untried
        untried &= ~alike
        if devices.allocate(assignment := Assignment(nodes.at(row))) is None:
            amounts = Counter[tuple[str, str]]()
            for claim, resource, amount in charge_of_assignment(pod, assignment, context.state):
                amounts[claim, resource] += amount
            options.append((amounts, alike))
    if not options:
        return None
    least = reduce(and_, (amounts for amounts, _ in options))
    lowest = min(amounts.total() for amounts, _ in options)
    cheapest = np.logical_or.reduce([alike for amounts, alike in options if amounts.total() == lowest])
    return Cheapest(tuple([(*key, amount) for key, amount in least.items()]), cheapest)
