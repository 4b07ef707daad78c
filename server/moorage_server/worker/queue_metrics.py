"""The Prometheus metrics of each ClusterQueue and cohort.

Counting the waiting workloads needs the replica, the worker's in-memory copy of a cluster, and calls wait meanwhile. So
a count is kept until the cluster changes, and for longer the more it cost.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from moorage_server.commit.clusters import Cluster
from moorage_server.commit.timer import Timer
from moorage_server.model.call_errors import Abandoned
from moorage_server.model.quantity import NANO
from moorage_server.model.queues import ClusterQueue, LocalQueue
from moorage_server.queues.tree import QueueRow, queue_tree
from moorage_store import Position

MAX_QUEUES = 2000
"""This bounds the number of series."""
_WAIT_SECONDS = 0.25
"""If a replica stays busy for this long, its last count is served."""
_PAUSE_FACTOR = 50
"""After a count comes a pause this many times its CPU time."""
_LABELS = ["cluster", "kind", "queue"]


@dataclass(frozen=True)
class _Count:
    rows: Sequence[QueueRow] = ()
    position: Position | None = None
    next_at: float = 0.0


class QueueMetrics:
    def __init__(self) -> None:
        self._counts: WeakKeyDictionary[Cluster, _Count] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def collect(self, clusters: Sequence[Cluster]) -> list[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"moorage_queue_{name}", meaning, labels=[*_LABELS, *labels])

        quota = gauge("quota", "The nominal quota.", "flavor", "resource")
        used = gauge("used", "What held and bound pods use.", "flavor", "resource")
        borrowed = gauge("borrowed", "The use above the nominal quota.", "flavor", "resource")
        pending = gauge("pending_workloads", "Gangs and lone pods that wait.")
        share = gauge("share", "The weighted share, in thousandths.")
        with self._lock:
            rows = list(islice(self._rows(clusters), MAX_QUEUES))
        for cluster, row in rows:
            labels = [cluster, "ClusterQueue" if isinstance(row.spec, ClusterQueue) else "Cohort", row.name]
            pending.add_metric(labels, row.pending)
            share.add_metric(labels, row.share.value)
            for each in row.resources:
                for family, amount in ((quota, each.quota), (used, each.used), (borrowed, each.used - each.quota)):
                    family.add_metric([*labels, each.flavor, each.resource], max(amount, 0) / NANO)
        return [quota, used, borrowed, pending, share]

    def _rows(self, clusters: Sequence[Cluster]) -> Iterator[tuple[str, QueueRow]]:
        deadline = time.monotonic() + _WAIT_SECONDS
        for cluster in clusters:
            replica, last = cluster.queue.replica, self._counts.get(cluster, _Count())
            if not replica.state.objects(LocalQueue):
                continue
            if last.position != replica.position and last.next_at <= time.monotonic():
                with suppress(Abandoned):
                    last = self._counts[cluster] = _count(cluster, Timer(deadline - time.monotonic()))
            yield from ((cluster.name, row) for row in last.rows)


def _count(cluster: Cluster, timer: Timer) -> _Count:
    """It does not ask the store, so that a scrape is answered during an outage."""
    with cluster.queue.exclusively(timer) as replica:
        started = time.thread_time()
        rows = queue_tree(replica.state)
        return _Count(rows, replica.position, time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - started))
