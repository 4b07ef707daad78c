"""A complete search for group resources (KubeDevice's hierarchical devices): it finds an assignment if one exists.

`node_fit` calls it for containers that the greedy search could not place. It is bin packing at each level of the
hierarchy, with the node's groups as bins and the requested groups as items. It fills one of the node's groups at a time
until nothing more can be added, and backtracks if the rest do not fit.

Requested groups that differ only in their indexes form a *request class*, so the search counts them and never tries
their orderings. Identical groups of the node form a *group class*, and share their answers. A *pattern* is a resource
name with its indexes written "*", such as `gpu/*/cards`.

A *group* is one level of a name, such as `gpu/0`, and its *leaves* are the resources directly in it. A resource is
either an amount that is used up (the LEFTOVER scorer) or a bitmask that requests are only compared with.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf

from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.group_resources.availability import GroupAvailability, Placement, passes_scorers
from moorage_server.plugins.group_resources.matching import can_match_all
from moorage_server.plugins.group_resources.names import GroupNode
from moorage_server.plugins.group_resources.values import GroupRequest, OfferedResource, Scorer

_MAX_CACHE_ENTRIES = 200_000

_Counts = tuple[int, ...]
"""How many requested groups there are of each class in a list of request classes."""


@dataclass(eq=False, slots=True)
class _RequestClass:
    """Stands for all the requested groups that differ only in their indexes."""

    leaves: dict[str, GroupRequest]
    children: dict[str, Counter[_RequestClass]]
    totals: Counter[str]
    """The amount that one such group requests of each pattern, including in the groups inside it."""


@dataclass(eq=False, slots=True)
class _GroupClass:
    """Stands for all the node's groups that have the same structure and the same amounts free."""

    totals: dict[str, float]
    """What one such group has free of each pattern, including in the groups inside it. A bitmask counts as infinite."""


_Requests = Mapping[_RequestClass, int]
"""How many requested groups there are of each class."""


_Member = tuple[GroupNode[GroupRequest], Placement]
"""A requested group, and the placement of the container that it belongs to."""


class CompleteSearch:
    def __init__(
        self,
        availability: GroupAvailability,
        free: Mapping[str, int],
        budget: SearchBudget,
        reusable: Mapping[str, int],
    ) -> None:
        """`reusable` is what the pod's other containers took. Their groups are filled first, and then the fullest."""
        self._availability, self._free, self._budget, self._reusable = availability, free, budget, reusable
        self._request_classes: dict[GroupNode[GroupRequest], _RequestClass] = {}
        self._request_classes_by_key: dict[Hashable, _RequestClass] = {}
        self._group_classes: dict[GroupNode[OfferedResource], _GroupClass] = {}
        self._group_classes_by_key: dict[Hashable, _GroupClass] = {}
        self._answers: dict[tuple[_GroupClass, frozenset[tuple[_RequestClass, int]]], bool] = {}

    def fits(self, requested: Sequence[GroupNode[GroupRequest]], group: GroupNode[OfferedResource]) -> bool:
        """Whether all these requested groups fit together in one group of the node."""
        return self._can_hold(group, Counter(map(self._request_class, requested)))

    def place(self, requested: Sequence[GroupNode[GroupRequest]]) -> list[Placement] | None:
        """A placement for each container's requests, or None if there is none."""
        root = self._availability.tree.root
        if not self.fits(requested, root):
            return None
        placements: list[Placement] = [[] for _ in requested]
        self._assign(list(zip(requested, placements, strict=True)), root)
        return placements

    def _assign(self, members: list[_Member], group: GroupNode[OfferedResource]) -> None:
        """Choose resources for requested groups that are known to fit in `group`, and add them to their placements."""
        children_by_type: dict[str, dict[_RequestClass, list[_Member]]] = {}
        for requested, placement in members:
            placement.extend((request, group.leaves[leaf]) for leaf, request in requested.leaves.items())
            for group_type, children in requested.children.items():
                by_class = children_by_type.setdefault(group_type, {})
                for child in children:
                    by_class.setdefault(self._request_class(child), []).append((child, placement))
        for group_type, by_class in children_by_type.items():
            counts = {request_class: len(unassigned) for request_class, unassigned in by_class.items()}
            distribution = self._distribute(group.children[group_type], counts)
            assert distribution is not None
            for node_group, requests in distribution:
                inside = [by_class[each].pop(0) for each, count in requests.items() for _ in range(count)]
                self._assign(inside, node_group)

    def _request_class(self, requested: GroupNode[GroupRequest]) -> _RequestClass:
        if requested not in self._request_classes:
            children = {name: Counter(map(self._request_class, groups)) for name, groups in requested.children.items()}
            totals = Counter(
                {requested.pattern + leaf: max(request.amount, 0) for leaf, request in requested.leaves.items()}
            )
            for requests in children.values():
                totals.update(_totals(requests))
            key = (
                requested.pattern,
                tuple((leaf, request.amount, request.scorer) for leaf, request in requested.leaves.items()),
                frozenset(pair for requests in children.values() for pair in requests.items()),
            )
            request_class = _RequestClass(requested.leaves, children, +totals)  # The plus drops zero counts.
            self._request_classes[requested] = self._request_classes_by_key.setdefault(key, request_class)
        return self._request_classes[requested]

    def _group_class(self, group: GroupNode[OfferedResource]) -> _GroupClass:
        if group not in self._group_classes:
            self._budget.check()
            inner = Counter(self._group_class(child) for children in group.children.values() for child in children)
            free = {leaf: self._free.get(resource.name, inf) for leaf, resource in group.leaves.items()}
            totals = {group.pattern + leaf: amount for leaf, amount in free.items()}
            for group_class, count in inner.items():
                for pattern, amount in group_class.totals.items():
                    totals[pattern] = totals.get(pattern, 0) + amount * count
            leaves = tuple(
                (leaf, item.allocatable, free[leaf], self._reusable.get(item.name))
                for leaf, item in group.leaves.items()
            )
            key = (group.pattern, leaves, frozenset(inner.items()))
            self._group_classes[group] = self._group_classes_by_key.setdefault(key, _GroupClass(totals))
        return self._group_classes[group]

    def _can_hold(self, group: GroupNode[OfferedResource], requests: _Requests) -> bool:
        self._budget.check()
        key = (self._group_class(group), frozenset(requests.items()))
        answer = self._answers.get(key)
        if answer is None:
            answer = self._can_hold_uncached(group, requests)
            if len(self._answers) >= _MAX_CACHE_ENTRIES:
                self._answers.clear()
            self._answers[key] = answer
        return answer

    def _can_hold_uncached(self, group: GroupNode[OfferedResource], requests: _Requests) -> bool:
        """Check the totals, then the group's own resources, and then whether the inner groups can be distributed."""
        free = self._group_class(group).totals
        if any(amount > free.get(pattern, 0) for pattern, amount in _totals(requests).items()):
            return False
        inner: dict[str, Counter[_RequestClass]] = {}
        for request_class, count in requests.items():
            for leaf, request in request_class.leaves.items():
                if leaf not in group.leaves or not passes_scorers(group.leaves[leaf], request, self._reusable):
                    return False
            for group_type, children in request_class.children.items():
                inner.setdefault(group_type, Counter()).update({child: n * count for child, n in children.items()})
        return all(self._distribute(group.children.get(name, []), part) is not None for name, part in inner.items())

    def _distribute(
        self, groups: list[GroupNode[OfferedResource]], requests: _Requests
    ) -> list[tuple[GroupNode[OfferedResource], _Requests]] | None:
        """Distribute requested groups among the node's groups of one type. None if they do not fit."""
        # Larger requests tend to come first: classes are compared by their (pattern, amount) pairs, descending.
        classes = sorted(requests, key=lambda request_class: sorted(request_class.totals.items()), reverse=True)
        # For each of the node's groups, the indexes of the classes of which it could hold at least one.
        usable = {
            group: frozenset(
                index for index, request_class in enumerate(classes) if self._can_hold(group, {request_class: 1})
            )
            for group in groups
        }
        # The most preferred group comes first. Among equals the last does, as in the greedy search.
        node_groups = sorted((group for group in reversed(groups) if usable[group]), key=self._preference, reverse=True)
        usable_in_order = [usable[node_group] for node_group in node_groups]

        def fillings(position: int, left: _Counts) -> Iterator[_Counts]:
            if not self._might_hold(node_groups[position:], usable_in_order[position:], classes, left):
                return
            # If only groups identical to this one can take the first remaining class, this one may as well take it.
            first = next(index for index, count in enumerate(left) if count)
            accepting = {
                self._group_class(node_group) for node_group in node_groups[position:] if first in usable[node_group]
            }
            is_forced = accepting == {self._group_class(node_groups[position])}
            for counts in self._maximal_fillings(node_groups[position], usable_in_order[position], classes, left):
                if is_forced and not counts[first]:
                    return
                yield counts

        # An explicit stack, because a node may have more groups than Python allows nested calls.
        start = tuple(requests[request_class] for request_class in classes)
        stack = [(start, fillings(0, start))]
        chosen: list[_Counts] = []
        dead_ends: set[tuple[int, _Counts]] = set()
        while stack:
            left, untried = stack[-1]
            position = len(stack) - 1
            counts = next(untried, None)
            if counts is None:
                stack.pop()
                if len(dead_ends) < _MAX_CACHE_ENTRIES:
                    dead_ends.add((position, left))
                continue
            chosen[position:] = [counts]
            rest = tuple(had - taken for had, taken in zip(left, counts, strict=True))
            if not any(rest):
                return [
                    (node_group, _as_requests(classes, taken))
                    for node_group, taken in zip(node_groups, chosen, strict=False)
                ]
            if (position + 1, rest) not in dead_ends:
                stack.append((rest, fillings(position + 1, rest)))
        return None

    def _preference(self, group: GroupNode[OfferedResource]) -> tuple[int, float]:
        """Higher for a group that should be filled earlier."""
        reused = [each for each in group.all_leaves if each.scorer is Scorer.LEFTOVER and each.name in self._reusable]
        return len(reused), self._availability.fullness(group)

    def _maximal_fillings(
        self,
        node_group: GroupNode[OfferedResource],
        usable: frozenset[int],
        classes: list[_RequestClass],
        left: _Counts,
    ) -> Iterator[_Counts]:
        """Each way to fill the group so that nothing more from `left` fits, with the most of early classes first."""
        order = [index for index in sorted(usable) if left[index]]
        counts = [0] * len(classes)

        def has_room_for(index: int) -> bool:
            if counts[index] == left[index]:
                return False
            requests = _as_requests(classes, counts)
            requests[classes[index]] = counts[index] + 1
            return self._can_hold(node_group, requests)

        # Fill greedily, then remove one of the last class that is present, and fill again from the class after it.
        settled = 0  # How many classes at the start of `order` keep their counts in the next round.
        while True:
            for index in order[settled:]:
                while has_room_for(index):
                    counts[index] += 1
            if not any(map(has_room_for, order[:settled])):
                yield tuple(counts)
            settled = next((place + 1 for place in reversed(range(len(order))) if counts[order[place]]), 0)
            if not settled:
                return
            counts[order[settled - 1]] -= 1

    def _might_hold(
        self,
        node_groups: list[GroupNode[OfferedResource]],
        usable: list[frozenset[int]],
        classes: list[_RequestClass],
        left: _Counts,
    ) -> bool:
        """A quick test, by totals and by matching. False proves that the node's groups cannot hold what is left.

        True is certain only if each of them can hold just one requested group.
        """
        requested = _totals(_as_requests(classes, left))
        free: dict[str, float] = dict.fromkeys(requested, 0)
        capacities: Counter[frozenset[int]] = Counter()
        group_classes = list(map(self._group_class, node_groups))
        usable_by_class = dict(zip(group_classes, usable, strict=True))
        for group_class, copies in Counter(group_classes).items():
            self._budget.check()
            accepted = frozenset(index for index in usable_by_class[group_class] if left[index])
            if not accepted:
                continue
            totals = [classes[index].totals for index in accepted for _ in range(left[index])]
            max_requests = len(totals)
            for pattern in requested:
                amount = group_class.totals.get(pattern, 0)
                free[pattern] += amount * copies
                # The largest number of requests fits when the smallest go first.
                running_sums = list(accumulate(sorted(total[pattern] for total in totals)))
                max_requests = min(max_requests, bisect_right(running_sums, amount))
            capacities[accepted] += max_requests * copies
        if any(amount > free[pattern] for pattern, amount in requested.items()):
            return False
        return can_match_all(left, capacities, self._budget)


def _as_requests(classes: Sequence[_RequestClass], counts: Sequence[int]) -> dict[_RequestClass, int]:
    return {request_class: count for request_class, count in zip(classes, counts, strict=True) if count}


def _totals(requests: _Requests) -> Counter[str]:
    totals: Counter[str] = Counter()
    for request_class, count in requests.items():
        for pattern, amount in request_class.totals.items():
            totals[pattern] += amount * count
    return totals
