"""Shares out the nodes among workers that place pods at the same time, so that their commits seldom conflict.

A worker is a Moorage server process. The ids of its commits all begin with the same random name, so each worker learns
from the store's log who else is placing pods. A node belongs to the worker for which a hash of both names is highest.
Workers therefore agree without talking, and when one comes or goes, only its own nodes change hands.

A worker only prefers its own nodes among those whose scores are nearly equal. It still considers every node, and its
commits are checked as always, so nothing breaks if workers disagree.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from hashlib import blake2b
from operator import methodcaller

import numpy as np
from numpy.typing import NDArray

from moorage_server.state import keys
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable
from moorage_store import LogEntry

_NAME_DIGITS, _RANDOM_DIGITS = 6, 16
_COMMITS_REMEMBERED = 256
_CONTENTION_SECONDS = 30.0
"""For how long after a race a worker prefers its own nodes."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_is_reservation = methodcaller("startswith", keys.RESERVATION)


def anonymous_identity() -> str:
    """A random id for a commit that places no pod."""
    return os.urandom(_RANDOM_DIGITS // 2).hex()


class Partition:
    """One worker's view of who places pods in one cluster."""

    def __init__(self) -> None:
        self._name = os.urandom(_NAME_DIGITS // 2).hex()
        self._recent_writers: deque[str] = deque(maxlen=_COMMITS_REMEMBERED)
        self._contended_until = float("-inf")
        self._cached: tuple[object, Mask] | None = None

    @property
    def contended(self) -> bool:
        return time.monotonic() < self._contended_until

    def new_identity(self) -> str:
        """A random id for one of this worker's commits."""
        return self._name + anonymous_identity()

    def observe(self, entries: Sequence[LogEntry], *, raced: bool) -> None:
        """Note the commits of others. `raced` says that they were made while this worker was deciding."""
        for entry in entries:
            name = entry.position.identity[:-_RANDOM_DIGITS]
            if name not in ("", self._name) and any(map(_is_reservation, entry.writes)):
                self._recent_writers.append(name)
                if raced:
                    self._contended_until = time.monotonic() + _CONTENTION_SECONDS

    def own_nodes(self, nodes: NodeTable) -> Mask | None:
        """A mask of this worker's nodes, which the caller must not change. None if it has no reason to prefer any."""
        if not self.contended:
            return None
        others = set(self._recent_writers)
        version = (others, nodes, nodes.size, nodes.changes.cursor)
        if self._cached is None or self._cached[0] != version:
            best_of_others = np.max([_hashes(name, nodes) for name in others], axis=0)
            self._cached = version, _hashes(self._name, nodes) > best_of_others
        return self._cached[1]


def _hashes(worker: str, nodes: NodeTable) -> NDArray[np.uint64]:
    """For each node, a hash of its name and the worker's."""
    salt = np.uint64(int.from_bytes(blake2b(worker.encode(), digest_size=8).digest()))
    mixed = (nodes.name_hashes ^ salt) * _MIXER
    hashes: NDArray[np.uint64] = (mixed ^ (mixed >> np.uint64(32))) * _MIXER
    return hashes
