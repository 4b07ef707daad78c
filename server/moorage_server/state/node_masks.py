"""Evaluates node selectors and tolerations for all nodes at once.

Each result is a mask: a boolean array with one value for each node, at an index called the node's row. Results are
cached until a node is added or removed, or its labels, taints or cordon change.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from moorage_server.model.caching import BoundedCache
from moorage_server.model.node_selection import term_requirements
from moorage_server.model.pods import NodeConstraints
from moorage_server.model.requirements import Requirement
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm, Taint, Toleration
from moorage_server.model.taints import untolerated
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable

T = TypeVar("T")


class NodeMasks:
    """The masks are shared: callers must not write to them. They are false for rows without a node."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._cursor = -1
        self._cache: BoundedCache[Hashable, object] = BoundedCache(1024)

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Cache anything that depends only on `key` and on the nodes' names, labels, taints and cordons."""
        if self._cursor != self._table.changes.cursor:
            self._cache.clear()
            self._cursor = self._table.changes.cursor
        found = self._cache.get(key)
        return self._cache.remember(key, build()) if found is None else found  # type: ignore[return-value]

    def requirement(self, requirement: Requirement) -> Mask:
        """The nodes whose labels meet one requirement."""
        column = self._table.label(requirement.key)
        values = requirement.finite_values
        if values is not None and len(values) == 1 and not requirement.admits(None):
            # The hostname label has as many values as there are nodes, so testing each value would be slow.
            # No row has the id -1, so a value that no node has matches nothing.
            equal: Mask = column.ids == column.id_of.get(next(iter(values)), -1)
            return equal
        return self.cached(requirement, lambda: column.where(requirement.admits) & self._table.alive)

    def label_equals(self, key: str, value: str) -> Mask:
        return self.requirement(Requirement.of(Expression(key, "In", (value,))))

    def term(self, term: NodeSelectorTerm) -> Mask:
        """The nodes that meet every expression of a node selector term."""
        return self.cached(term, lambda: self._term(term))

    def selector(self, selector: NodeSelector) -> Mask:
        """The nodes that meet any term of a node selector."""

        def build() -> Mask:
            mask = np.zeros(self._table.size, np.bool_)
            for term in selector.terms:
                mask |= self.term(term)
            return mask

        return self.cached(selector, build)

    def chosen(self, choice: NodeConstraints) -> Mask:
        """The nodes that meet a pod's node selector and required node affinity."""

        def build() -> Mask:
            mask = (self._table.alive if choice.required is None else self.selector(choice.required)).copy()
            for key, value in choice.selector:
                mask &= self.label_equals(key, value)
            return mask

        return self.cached(("chosen", choice.selector, choice.required), build)

    def tolerated(self, tolerations: tuple[Toleration, ...]) -> Mask:
        """The nodes with no NoSchedule or NoExecute taint beyond these tolerations. Cordons do not count."""

        def tolerates(value: tuple[tuple[Taint, ...], bool] | None) -> bool:
            if value is None:
                return False
            taints, _cordoned = value
            return not untolerated(taints, tolerations)

        return self.cached(
            ("tolerated", tolerations),
            lambda: self._table.taints().where(tolerates),
        )

    def _term(self, term: NodeSelectorTerm) -> Mask:
        parts = term_requirements(term)
        if parts is None:
            return np.zeros(self._table.size, np.bool_)
        labels, fields = parts
        mask = self._table.alive.copy()
        for requirement in labels:
            mask &= self.requirement(requirement)
        for requirement in fields:
            names = requirement.finite_values
            if names is None:
                names = frozenset(filter(requirement.admits, self._table.by_name))
            mask &= self._table.named(names)
        return mask
