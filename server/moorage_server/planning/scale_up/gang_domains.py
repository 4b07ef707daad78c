"""Which topology domain each node of a scale-up plan is in, and the domains in which a group of a gang can be tried.

A level (see `Level`) is valid only until a node is added, and a plan adds many. So the levels are read once, with a
sample node of each type in the cluster, and a new node is then in the domain of its type's sample.

The *draft* is the plan so far: nodes and pods added to the in-memory cluster state, which can be undone. A *node type*
is a kind of node that can be added, and comes from a *template*.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from moorage_server.planning.scale_up.draft import DraftPlan, PendingGang
from moorage_server.planning.scale_up.growth import AllowedNodes
from moorage_server.planning.scale_up.solver.bin_packing import EPSILON
from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.state.columns import Ids, Mask, resized

DomainEntry = Callable[[], AllowedNodes]
"""Gives the nodes of one domain. If the domain is a new host, it adds that node to the draft."""


class LevelInDraft:
    """One level of a gang's topology, as it applies to the draft's existing and new nodes."""

    def __init__(self, level: Level, gang: PendingGang, draft: DraftPlan) -> None:
        self._level, self._draft = level, draft
        variants = draft.node_types.variants
        self._of_types = np.zeros(len(draft.node_types.allowed), np.int64)
        """[node type]: the number of its domain. Zero for the types that stand for nodes that are still starting."""
        self._of_types[: len(variants)] = level.ids[gang.sample_rows]
        self._is_per_host = any(level.name in variant.template.own_labels for variant in variants)

    @property
    def types_in_topology(self) -> Mask:
        in_topology: Mask = self._of_types != 0
        return in_topology

    def existing_domains(self, group: Group, within: AllowedNodes) -> Iterator[DomainEntry]:
        """The domains of the draft's nodes, in which no node may be added. Those with most suitable nodes are first."""
        suitable = self._draft.feasible_nodes(group.all_pods)
        if (nodes := within.nodes()) is not None:
            suitable &= nodes
        for number, _ in Counter(self._ids()[suitable].tolist()).most_common():
            if self._may_use(group, number):
                yield partial(self._domain, number, within, np.zeros_like(within.node_types))

    def growing_domains(self, group: Group, within: AllowedNodes) -> Iterator[DomainEntry]:
        """The domains in which nodes can be added, those whose limits leave room for all first, and then by price."""
        draft, problem = self._draft, self._draft.node_types.problem
        shapes = [draft.shape_of(pod).index for pod in group.all_pods]
        usable = within.node_types & draft.node_types.allowed[:, shapes].any(axis=1) & draft.below_limit()
        types = [each for each in usable.nonzero()[0].tolist() if self._may_use(group, self._of_types.item(each))]
        room = problem.max_nodes(draft.remaining_limits())
        largest = np.where(problem.allowed[:, shapes], problem.need[:, :, shapes].max(axis=0), 0)
        # A pod that needs 0.4 of a node takes half of one.
        needed = (1 / np.floor(1.001 / np.clip(largest, EPSILON, 1))).sum(axis=1)
        types.sort(
            key=lambda each: (room[each] + 0.001 < needed[each], draft.node_types.rank[each], problem.price[each])
        )
        if self._is_per_host:
            # Needs are fractions of an empty node, and 1.001 allows for rounding. Types with room for all go first.
            holds_all = (problem.need[:, :, shapes].sum(axis=2) <= 1.001).all(axis=0)
            first_alike = draft.node_types.first_alike
            types = [*{first_alike.item(each): each for each in reversed(types)}.values()][::-1]
            yield from (partial(self._new_host, each) for each in sorted(types, key=lambda each: not holds_all[each]))
        else:
            occupied, seen = set(self._ids()[draft.context.state.nodes.alive].tolist()), set()
            for number in dict.fromkeys(self._of_types[types].tolist()):
                inside = usable & (self._of_types == number)
                # Of the new domains that are empty and alike, one is enough to try.
                kind = draft.node_types.first_alike[inside].tobytes(), room[inside].tobytes()
                if number not in occupied and kind in seen:
                    continue
                if number not in occupied:
                    seen.add(kind)
                yield partial(self._domain, number, within, inside)

    def _may_use(self, group: Group, number: int) -> bool:
        """False if the group is required to be in another domain, such as that of its placed members."""
        if not number or group.required is not self._level:
            return bool(number)
        if group.domain is not None and (
            number >= len(self._level.domains) or group.domain != self._level.domains[number]
        ):
            return False
        nodes = (self._draft.context.state.nodes.find(name) for each in group.walk() for name in each.placed.values())
        return all(self._level.ids[node.row] == number for node in nodes if node is not None)

    def _domain(self, number: int, within: AllowedNodes, node_types: Mask) -> AllowedNodes:
        def nodes() -> Mask:
            in_domain: Mask = self._ids() == number
            return in_domain if (outer := within.nodes()) is None else in_domain & outer

        return AllowedNodes(node_types, nodes)

    def _new_host(self, node_type: int) -> AllowedNodes:
        name = self._draft.add_node(node_type)
        return AllowedNodes(
            np.zeros(len(self._of_types), np.bool_), partial(self._draft.context.state.nodes.named, (name,))
        )

    def _ids(self) -> Ids:
        """The number of each row's domain, as the draft is at present."""
        rows, types = self._draft.new_rows()
        ids: Ids = resized(self._level.ids, self._draft.context.state.nodes.size).copy()
        own_domains = len(self._level.domains) + np.arange(len(rows))
        ids[rows] = np.where(self._of_types[types] != 0, own_domains, 0) if self._is_per_host else self._of_types[types]
        return ids
