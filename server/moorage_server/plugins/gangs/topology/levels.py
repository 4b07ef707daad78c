"""Numbers the domains of a topology. A row is a node's index in the NumPy arrays.

A domain is a whole path of values, so rack r1 in two blocks is two racks. Domains are numbered in the order of their
paths, so that the numbers do not depend on the order of the rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage_server.plugins.gangs.groups import Level
from moorage_server.plugins.gangs.topology.index import LevelCache
from moorage_server.plugins.gangs.topology.specs import TopologySpec
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask
from moorage_server.state.node_table import NodeTable


@dataclass(frozen=True, slots=True)
class GroupLevels:
    """The values for the fields of a Group that have the same names."""

    topology: tuple[Level, ...] = ()
    required: Level | None = None
    preferred: Level | None = None
    source: TopologySpec | None = None
    """The Topology object that lists the levels, if one does."""


@dataclass(frozen=True, slots=True)
class LevelValues:
    """Each node's own value at one level: `values[ids[row]]`. Id 0 stands for no value."""

    name: str
    ids: Ids
    values: Sequence[str | None]


def label_level(state: ClusterState, key: str) -> Level:
    """The level whose domains are the values of one node label."""
    return levels_of_labels(state, (key,))[0]


def levels_of_labels(state: ClusterState, labels: tuple[str, ...], optional: str = "") -> tuple[Level, ...]:
    """A level for each label, widest first. A node that lacks one is left out, unless that is the `optional` label."""

    def build() -> tuple[Level, ...]:
        columns = {label: state.nodes.label(label) for label in labels}
        included = state.nodes.alive.copy()
        for label in columns.keys() - {optional}:
            included &= columns[label].ids != 0
        values = (LevelValues(label, column.ids, column.values) for label, column in columns.items())
        return number_domains(state.nodes, values, included, named_by_path=True)

    return state.index(LevelCache).until_nodes_change((labels, optional), build)


def number_domains(
    table: NodeTable, levels: Iterable[LevelValues], included: Mask, *, named_by_path: bool
) -> tuple[Level, ...]:
    """The levels for the included rows. A node without a value at some level is a domain by itself there."""
    rows = included.nonzero()[0]
    parents = np.zeros(len(rows), np.int64)
    parent_names = [""]
    numbered: list[Level] = []
    for level in levels:
        ranks, values = _sorted_values(table, level, rows.astype(np.int32))
        width = max(len(values), 1)
        paths, numbers = np.unique(parents * width + ranks, return_inverse=True)
        names = [""]
        for path in paths.tolist():
            parent, value = divmod(path, width)
            names.append(f"{parent_names[parent]}/{values[value]}" if named_by_path and numbered else values[value])
        ids = np.zeros(table.size, np.int32)
        ids[rows] = parents = numbers + 1
        ids.flags.writeable = False
        numbered.append(Level(level.name, ids, names))
        parent_names = names
    return tuple(numbered)


def _sorted_values(table: NodeTable, level: LevelValues, rows: Ids) -> tuple[Ids, list[str]]:
    """The position of each row's value among the sorted values, and those values."""
    ids, values = level.ids[rows], [value or "" for value in level.values]
    for position in (ids == 0).nonzero()[0].tolist():
        ids[position] = len(values)
        # The space keeps it apart from every label value and every object's name.
        values.append(f"node {table.at(rows[position]).name}")
    order = sorted(range(len(values)), key=values.__getitem__)
    ranks = np.zeros(len(values), np.int32)
    ranks[order] = np.arange(len(values))
    return ranks[ids], [values[number] for number in order]
