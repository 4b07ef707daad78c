"""Scores the nodes for one pod, and gives the order in which they are tried.

Scores and masks (booleans) are NumPy arrays with one value for each node. A node's index in them is its row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from zlib import crc32

import numpy as np

from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.packing.scores import packing_parts
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.node_table import NodeTable

_PICKS_BEFORE_SORTING = 4
"""The best node nearly always fits, so the first few are found with argmax, and the rest are sorted only if needed."""
_SPREAD_BONUS = np.float32(10)
"""A preferred node may be this many points fuller, in the mean percentage of its CPU and memory, than the emptiest."""
_PACKING_BONUS = np.float32(2e-5)
"""Just enough to break a tie, since small differences in these scores decide how much fits in the end."""
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
"""2**64 divided by the golden ratio. Multiplying by it spreads a 32-bit checksum over 64 bits."""


def score_parts(pod: Pod, plugins: Sequence[Plugin], feasible: Mask, context: Context) -> list[tuple[str, Scores]]:
    """The named parts of each node's score: the policy's (spread or packing), and then each plugin's."""
    requests = dict(pod.requests)
    emptiness = context.state.resources.emptiness(requests.get("cpu", 0), requests.get("memory", 0))
    if context.policy is Policy.SPREAD:
        parts = [("spread", emptiness)]
    else:
        parts = packing_parts(pod, plugins, feasible, 100 - emptiness, context)
    for plugin in plugins:
        parts += plugin.scores(feasible)
    return parts


def total(parts: Sequence[tuple[str, Scores]]) -> Scores:
    scores = parts[0][1]
    for _, part in parts[1:]:
        scores = scores + part
    return scores


def ranking(parts: Sequence[tuple[str, Scores]], feasible: Mask, context: Context) -> Scores:
    """The total scores, with a bonus that puts the preferred nodes ahead of those that are only a little better.

    No node gets it that is worse than the best one in anything but the policy's own part, such as a preferred affinity.
    """
    scores, preferred = total(parts), context.preferred_nodes
    if preferred is None:
        return scores
    if context.policy is not Policy.SPREAD:
        return np.where(preferred, scores + _PACKING_BONUS, scores)
    if len(parts) > 1:
        preferences = total(parts[1:])
        preferred = preferred & (preferences >= preferences[np.where(feasible, scores, -np.inf).argmax()])
    return scores + preferred * _SPREAD_BONUS


def tie_breaker(pod: Pod, attempt: int) -> int:
    """A seed for choosing among nodes with equal scores, which is the same in every server process.

    It differs between pods and between attempts, so that servers placing pods at the same time choose different nodes.
    """
    return (crc32(pod.meta.key.encode(), attempt) + 1) * _HASH_MULTIPLIER % 2**64


def best_first(scores: Scores, mask: Mask, nodes: NodeTable, seed: int) -> Iterator[int]:
    """Yield the rows of a mask from the highest score down, clearing each. The caller may clear more as it goes."""
    salt = np.uint64(seed)
    for _ in range(_PICKS_BEFORE_SORTING):
        # Multiplying is several times faster than selecting, and leaves feasible rows on top if any scores above zero.
        masked = scores * mask
        row = int(masked.argmax())
        if not masked[row] > 0:
            break
        tied = (masked == masked[row]).nonzero()[0]
        if len(tied) > 1:
            salted = nodes.name_hashes.take(tied)
            salted ^= salt
            row = int(tied[salted.argmin()])
        mask[row] = False
        yield row
    rows = mask.nonzero()[0]
    # lexsort sorts by its last key first: highest score, and then the same tie-break as above.
    for row in rows[np.lexsort((nodes.name_hashes[rows] ^ salt, -scores[rows]))].tolist():
        if mask[row]:
            mask[row] = False
            yield row
