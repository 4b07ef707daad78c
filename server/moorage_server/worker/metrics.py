"""Collects a worker's Prometheus metrics, and serves them at /metrics.

The middleware records the metrics about calls. The rest are read from the worker when they are collected. With
`--workers N`, each process sends its metrics to the supervisor, which serves them all.

A worker is a Moorage server process, and a replica is its in-memory copy of one cluster. A hold is the room that is
reserved for one pod.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from moorage_server.model.nodes import Node
from moorage_server.worker import addresses

if TYPE_CHECKING:
    from moorage_server.commit.clusters import Cluster, Clusters
    from moorage_server.worker.server import Worker

_MAX_CLUSTERS = 100
"""Only this many of the largest clusters are reported, to bound the number of series."""


def collect(worker: Worker) -> list[Metric]:
    counters, middleware, clusters = worker.clusters.counters, worker.middleware, _largest(worker.clusters)
    in_progress = GaugeMetricFamily("moorage_calls_in_progress", "Calls being served.", labels=["kind"])
    for limit in middleware.limits:
        in_progress.add_metric([limit.kind], limit.in_progress)
    return [
        *middleware.metrics.registry.collect(),
        in_progress,
        CounterMetricFamily("moorage_commits", "Commits that the store accepted.", counters.commits),
        CounterMetricFamily("moorage_conflicts", "Commits rejected because of a conflict.", counters.conflicts),
        CounterMetricFamily(
            "moorage_placements_kept", "Placements that outlived a conflict.", counters.placements_kept
        ),
        CounterMetricFamily("moorage_placements_lost", "Placements lost to a conflict.", counters.placements_lost),
        CounterMetricFamily(
            "moorage_histories_lost", "Rollbacks and gaps in the store's log.", counters.histories_lost
        ),
        CounterMetricFamily("moorage_loads", "Whole clusters read from the store.", counters.loads),
        CounterMetricFamily("moorage_slow_requests", "Requests moved to the slow queue.", counters.slow_requests),
        GaugeMetricFamily("moorage_store_up", "Whether the store answered the last check.", worker.health.store_up),
        *_cluster_metrics(clusters),
        *worker.queue_metrics.collect(clusters),
        *ProcessCollector(registry=None).collect(),
    ]


def supervisor_metrics(running: int, restarts: int) -> list[Metric]:
    return [
        GaugeMetricFamily("moorage_processes", "Worker processes that are serving.", running),
        CounterMetricFamily("moorage_process_restarts", "Worker processes that died and were replaced.", restarts),
    ]


def label_by_process(by_process: Mapping[int, Iterable[Metric]]) -> list[Metric]:
    """Merges the metrics of several processes, and gives each sample a `process` label.

    They are not summed. A sum would fall when one process restarts, and Prometheus would take that for a reset of the
    whole counter.
    """
    families: dict[str, Metric] = {}
    for process, metrics in by_process.items():
        for metric in metrics:
            family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            for sample in metric.samples:
                family.samples.append(sample._replace(labels={**sample.labels, "process": str(process)}))
    return list(families.values())


@contextmanager
def metrics_server(address: str, get_metrics: Callable[[], list[Metric]]) -> Iterator[str]:
    """Serves /metrics, and yields the address that it bound. Raises CannotStart."""

    class CallbackCollector(Collector):
        def collect(self) -> list[Metric]:
            return get_metrics()

    registry = CollectorRegistry()
    registry.register(CallbackCollector())
    host, port = addresses.host_and_port(address)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise addresses.cannot_listen(address, error) from None
    try:
        yield addresses.with_port(address, server.server_port)
    finally:
        server.shutdown()
        server.server_close()


def _largest(clusters: Clusters) -> list[Cluster]:
    # A cluster that was never written to has revision 0. Skip those, so that a mistyped name creates no series.
    written = [cluster for cluster in clusters.in_memory() if cluster.queue.replica.position.revision]
    return sorted(written, key=lambda each: -len(each.queue.replica.state.records))[:_MAX_CLUSTERS]


def _cluster_metrics(clusters: Iterable[Cluster]) -> list[Metric]:
    nodes = GaugeMetricFamily("moorage_cluster_nodes", "Nodes.", labels=["cluster"])
    holds = GaugeMetricFamily("moorage_cluster_holds", "Current holds.", labels=["cluster"])
    revision = GaugeMetricFamily("moorage_cluster_revision", "The newest revision seen.", labels=["cluster"])
    for replica in (cluster.queue.replica for cluster in clusters):
        nodes.add_metric([replica.cluster], len(replica.state.objects(Node)))
        holds.add_metric([replica.cluster], len(replica.state.holds.by_id))
        revision.add_metric([replica.cluster], replica.position.revision)
    return [nodes, holds, revision]
