"""Makes levels of Volcano's HyperNodes, which describe a topology as a tree of objects and not by node labels.

Each tier is a level. A node's domain in it is the highest HyperNode above the node that has at most that tier, so the
tree may be uneven. A row is a node's index in the NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import re2

from moorage_server.model.custom_resources import HyperNode
from moorage_server.model.errors import quote
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable
from moorage_server.model.selectors import LabelSelector, NodeSelectorTerm
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Level
from moorage_server.plugins.gangs.lookup import depend_on_kind, require_mirrored, supplied_objects
from moorage_server.plugins.gangs.topology.index import LevelCache
from moorage_server.plugins.gangs.topology.levels import GroupLevels, LevelValues, number_domains
from moorage_server.plugins.gangs.topology.specs import (
    MAX_LEVELS,
    HyperNodeSpec,
    pattern_options,
    read_hypernode,
    read_spec,
)
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids
from moorage_server.state.conflict_keys import node_label_key

_MAX_PATTERNS_BYTES = 32 * 1024 * 1024
"""The memory that RE2 may use for all patterns together."""


def hypernode_levels(context: Context, *, hard: bool, tier: int | None = None, tier_name: str = "") -> GroupLevels:
    """The levels for Volcano's networkTopology. Raises CannotEvaluate or Unschedulable.

    A hard one requires a single HyperNode of at most the given tier, or of any tier if none is given. A soft one
    prefers the lowest tier, and rules out no node.
    """
    state, index = context.state, context.state.index(LevelCache)
    depend_on_kind(context, HyperNode)
    supplied = supplied_objects(context, HyperNode)
    tree = index.until_hypernodes_change(
        tuple(obj.packed for obj in supplied.values()), lambda: _Tree({**supplied, **state.objects(HyperNode)})
    )
    context.reads.update(tree.conflict_keys)
    if not hard:
        levels = tree.levels(state, None)
        return GroupLevels(levels, None, levels[-1]) if levels else GroupLevels()
    if not tree.tiers:
        require_mirrored(state, HyperNode)
    if tier_name and tree.tiers:
        tier = tree.tier_named(tier_name)
    highest = next((each for each in tree.tiers if tier is None or each <= tier), None)
    if highest is None:
        phrase = "there is no HyperNode" + ("" if tier is None else f" of tier {tier} or lower")
        raise Unschedulable(Cause(CauseCode.MISSING_OBJECT, HyperNode.kind, phrase))
    levels = tree.levels(state, highest)
    return GroupLevels(levels, levels[tree.tiers.index(highest)])


class _Tree:
    """All HyperNodes. Each has a number, from 1, in the order of their names."""

    def __init__(self, objects: Mapping[str, HyperNode]) -> None:
        self._specs = {name: read_spec(obj, read_hypernode) for name, obj in sorted(objects.items())}
        self._names = ["", *self._specs]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self.tiers = sorted({spec.tier for spec in self._specs.values()}, reverse=True)
        if len(self.tiers) > MAX_LEVELS:
            raise CannotEvaluate(f"the HyperNodes have {len(self.tiers):,} tiers; use at most {MAX_LEVELS}")
        self._node_members = _NamedMembers(self._specs, nodes=True)
        self._selectors: list[tuple[str, LabelSelector]] = [
            (name, each.labels)
            for name, spec in self._specs.items()
            for each in spec.members
            if each.labels is not None
        ]
        labels = {expression.key for _, selector in self._selectors for expression in selector.expressions}
        self.conflict_keys = frozenset(map(node_label_key, labels))
        self._domains = self._find_domains(self._find_parents())

    def tier_named(self, name: str) -> int:
        tiers = sorted({spec.tier for spec in self._specs.values() if spec.tier_name == name})
        if not tiers:
            raise CannotEvaluate(
                f"no HyperNode has the tierName {quote(name)}; use one that exists, or a tier's number"
            )
        if len(tiers) > 1:
            raise CannotEvaluate(f"tiers {tiers[0]} and {tiers[1]} both have the tierName {quote(name)}; rename one")
        return tiers[0]

    def levels(self, state: ClusterState, highest: int | None) -> tuple[Level, ...]:
        """A level for each tier. With `highest`, the nodes under no HyperNode of at most that tier are left out."""
        index = state.index(LevelCache)
        owners = index.until_nodes_change(self, lambda: self._find_owners(state))

        def for_requirement() -> tuple[Level, ...]:
            included = state.nodes.alive if highest is None else self._domains[highest][owners] != 0
            values = (LevelValues(self._level_name(t), self._domains[t][owners], self._names) for t in self.tiers)
            # Requirements that leave out the same nodes share their levels.
            return index.until_nodes_change(
                (self, included.tobytes()), lambda: number_domains(state.nodes, values, included, named_by_path=False)
            )

        return index.until_nodes_change((self, highest), for_requirement)

    def _level_name(self, tier: int) -> str:
        names = {spec.tier_name for spec in self._specs.values() if spec.tier == tier} - {""}
        return min(names) if len(names) == 1 and min(names).isprintable() else f"tier {tier}"

    def _find_parents(self) -> dict[str, str]:
        members, parents = _NamedMembers(self._specs, nodes=False), {}
        for name, spec in self._specs.items():
            # A pattern may well match its own HyperNode's name, so it selects only from lower tiers.
            matching = (other for other in members.matching(name) if self._specs[other].tier > spec.tier)
            if parent := _only_owner(f"HyperNode {name}", {*members.naming(name), *matching}):
                parents[name] = parent
        return parents

    def _find_domains(self, parents: Mapping[str, str]) -> dict[int, Ids]:
        """For each tier, the number of each HyperNode's domain, by the HyperNode's number. Zero if it has none."""
        domains = {tier: np.zeros(len(self._names), np.int32) for tier in self.tiers}
        for name in self._specs:
            path = [name]
            while parent := parents.get(path[-1]):
                if parent in path:
                    cycle = " in ".join((*path[path.index(parent) :], parent))
                    raise CannotEvaluate(f"the HyperNodes form a cycle, {cycle}; remove one of these members")
                path.append(parent)
                if len(path) > MAX_LEVELS:
                    raise CannotEvaluate(f"HyperNode {name} is nested too deeply; use at most {MAX_LEVELS} levels")
            for tier, column in domains.items():
                highest = next((each for each in reversed(path) if self._specs[each].tier <= tier), "")
                column[self._numbers[name]] = self._numbers[highest]
        return domains

    def _find_owners(self, state: ClusterState) -> Ids:
        """For each row, the number of the HyperNode that has the node as a member. Zero if none has."""
        table, members = state.nodes, self._node_members
        found = {
            node.name: {*members.naming(node.name), *members.matching(node.name)}
            for node in table.by_name.values()
            if node.node is not None
        }
        for name, selector in self._selectors:
            selected = state.masks.term(NodeSelectorTerm(selector.expressions)) if selector.expressions else table.alive
            for row in selected.nonzero()[0].tolist():
                found[table.at(row).name].add(name)
        owners = np.zeros(table.size, np.int32)
        for node_name in sorted(found):
            owners[table.by_name[node_name].row] = self._numbers[_only_owner(f"node {node_name}", found[node_name])]
        return owners


class _NamedMembers:
    """Finds the HyperNodes that select a member by its name, among either their Node or their HyperNode members."""

    def __init__(self, specs: Mapping[str, HyperNodeSpec], *, nodes: bool) -> None:
        self._by_name: dict[str, list[str]] = {}
        # RE2 reports running out of memory as no match, so the first pattern is one that always matches.
        self._patterns = re2.Set.SearchSet(pattern_options(_MAX_PATTERNS_BYTES))
        self._patterns.Add("")
        self._owners = [""]
        for name, spec in specs.items():
            for member in (each for each in spec.members if each.is_node == nodes):
                if member.name:
                    self._by_name.setdefault(member.name, []).append(name)
                elif member.pattern:
                    self._patterns.Add(member.pattern)
                    self._owners.append(name)
        try:
            self._patterns.Compile()
        except re2.error:
            raise _too_large() from None

    def naming(self, name: str) -> Iterable[str]:
        return self._by_name.get(name, ())

    def matching(self, name: str) -> Iterator[str]:
        if len(self._owners) > 1:
            if (numbers := self._patterns.Match(name)) is None:
                raise _too_large()
            yield from (self._owners[number] for number in numbers if number)


def _only_owner(member: str, owners: set[str]) -> str:
    if len(owners) > 1:
        one, other = sorted(owners)[:2]
        raise CannotEvaluate(f"{member} is a member of both HyperNode {one} and HyperNode {other}; remove it from one")
    return min(owners, default="")


def _too_large() -> CannotEvaluate:
    return CannotEvaluate("the HyperNodes' regexMatch patterns are too large together; use labelMatch or exactMatch")
