"""Caches the levels of topologies, and writes the conflict keys of the objects that describe them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from moorage_server.model.caching import BoundedCache
from moorage_server.model.custom_resources import HyperNode, UntypedObject
from moorage_server.plugins.gangs.lookup import kind_key
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.index import Index

T = TypeVar("T")

_CACHE_ENTRIES = 64


class LevelCache(Index):
    """The levels that gangs have asked for. It is filled on first use, so a cluster without gangs pays nothing."""

    record_types = tuple(UntypedObject.__subclasses__())

    def __init__(self, state: ClusterState) -> None:
        self._changes = state.nodes.changes
        self._cursor = -1
        self._by_nodes: BoundedCache[Hashable, Any] = BoundedCache(_CACHE_ENTRIES)
        self._by_hypernodes: BoundedCache[Hashable, Any] = BoundedCache(_CACHE_ENTRIES)

    def put(self, old: Any, new: Any) -> None:
        if isinstance(new or old, HyperNode) and _spec(old) != _spec(new):
            self._by_hypernodes.clear()

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        if _spec(old) != _spec(new):
            write_set.announced.add(kind_key((new or old).kind))

    def until_nodes_change(self, key: Hashable, build: Callable[[], T]) -> T:
        """Cache what depends only on `key` and on the nodes' names and labels."""
        if self._cursor != self._changes.cursor:
            self._by_nodes.clear()
            self._cursor = self._changes.cursor
        return _cached(self._by_nodes, key, build)

    def until_hypernodes_change(self, key: Hashable, build: Callable[[], T]) -> T:
        """Cache what depends only on `key` and on the cluster's HyperNodes."""
        return _cached(self._by_hypernodes, key, build)


def _cached(cache: BoundedCache[Hashable, Any], key: Hashable, build: Callable[[], T]) -> T:
    return cast("T", cache[key] if key in cache else cache.remember(key, build()))


def _spec(obj: UntypedObject | None) -> object:
    return None if obj is None else obj.document().get("spec") or {}
