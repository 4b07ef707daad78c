"""Counts evictions in a row, so that reclaim always ends.

Kueue's policies allow cycles. For example, a queue reclaims its quota for a small workload, evicts that for a larger
one which borrows, and loses the larger one to a queue that then does the same.

So a workload's chain length is one more than the longest among its victims, or zero if it had none. Lengths would grow
for ever in a cycle, since each workload that evicts must be evicted before it can do so again. From some length on,
only a higher priority can evict, and priorities cannot rise for ever.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from moorage_server.model.pods import Pod
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.scheduler.eviction import is_placed
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold, Preemptors

SAFE_FROM_BORROWERS = 4
"""From this length on, only a workload that does not borrow may evict."""
SAFE_FROM_EQUALS = 8
"""From this length on, that workload needs a higher priority too."""


def chain_lengths(queue: str, state: ClusterState) -> dict[str, int]:
    """For the pods of a ClusterQueue that had victims, by namespace/name. Some may have ended since.

    A name stands for its pod, since a hold may be made before the pod has a UID.
    """
    record = state.records.get(keys.preemptors_key(queue))
    return dict(record.chain_lengths) if isinstance(record, Preemptors) else {}


def extend_chains(holds: Sequence[Hold], state: ClusterState) -> None:
    """Store the chain length of a new reservation's holds, which are in the state, and forget their victims'."""
    if not holds or not holds[0].victims or (ledger := state.index(QuotaIndex).ledger()) is None:
        return
    lengths: dict[str, dict[str, int]] = {}

    def lengths_in_queue_of(record_keys: Iterable[str]) -> dict[str, int]:
        if (queue := next(filter(None, map(ledger.queue_of, record_keys)), None)) is None:
            return {}
        if queue.name not in lengths:
            known = chain_lengths(queue.name, state)
            lengths[queue.name] = {key: length for key, length in known.items() if is_placed(state, key, "")}
        return lengths[queue.name]

    longest = 0
    for victim in holds[0].victims:
        records = [keys.observed_key(Pod.kind, victim.key), *map(keys.hold_key, state.holds.named(victim.key))]
        longest = max(longest, lengths_in_queue_of(records).pop(victim.key, 0))
    for hold in holds:
        own, key = lengths_in_queue_of([keys.hold_key(hold)]), hold.pod.meta.key
        own[key] = min(max(longest + 1, own.get(key, 0)), SAFE_FROM_EQUALS)
    for name, own in lengths.items():
        if own != chain_lengths(name, state):
            state.put(keys.preemptors_key(name), Preemptors(tuple(sorted(own.items()))) if own else None)
