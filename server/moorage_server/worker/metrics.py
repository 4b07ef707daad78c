"""Prometheus metrics. They are read off plain counters when asked for, so a call pays for none of this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from moorage.v1.decision_pb2 import Outcome
from moorage_server.model.nodes import Node
from moorage_server.rpc.middleware.meters import BOUNDS, Meter
from moorage_server.worker import addresses

if TYPE_CHECKING:
    from moorage_server.commit.clusters import Clusters
    from moorage_server.worker.server import Worker

MOST_CLUSTERS = 100
_OUTCOMES: dict[int, str] = {number: name.removeprefix("OUTCOME_").lower() for name, number in Outcome.items()}


def measure(worker: Worker) -> list[Metric]:
    tally, edge = worker.clusters.tally, worker.edge
    running = GaugeMetricFamily("moorage_calls_in_progress", "Calls being served.", labels=["kind"])
    for places in (edge.requests, edge.streams):
        running.add_metric([places.kind], places.taken)
    return [
        *_of_methods(edge.meters),
        running,
        CounterMetricFamily("moorage_commits", "Commits that the store took.", tally.commits),
        CounterMetricFamily("moorage_conflicts", "Commits that lost a race.", tally.conflicts),
        CounterMetricFamily("moorage_loads", "Whole clusters read from the store.", tally.loads),
        CounterMetricFamily("moorage_slow_requests", "Requests moved to the slow lane.", tally.slow_requests),
        GaugeMetricFamily("moorage_store_up", "Whether the store answered the last check.", worker.health.store_up),
        *_of_clusters(worker.clusters),
        *ProcessCollector(registry=None).collect(),
    ]


def of_supervisor(running: int, restarts: int) -> list[Metric]:
    return [
        GaugeMetricFamily("moorage_processes", "Worker processes that are serving.", running),
        CounterMetricFamily("moorage_process_restarts", "Worker processes that died and were replaced.", restarts),
    ]


def merged(by_process: Mapping[int, Iterable[Metric]]) -> list[Metric]:
    """Labelled by process and not added up: a sum would fall when one restarts, which reads as a reset of all."""
    families: dict[str, Metric] = {}
    for process, measured in by_process.items():
        for each in measured:
            family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            family.samples += [s._replace(labels={**s.labels, "process": str(process)}) for s in each.samples]
    return list(families.values())


@contextmanager
def exposed(address: str, collect: Callable[[], list[Metric]]) -> Iterator[str]:
    """Serves /metrics, and gives the address that it took. Raises CannotStart."""

    class Source(Collector):
        def collect(self) -> list[Metric]:
            return collect()

    registry = CollectorRegistry()
    registry.register(Source())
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


def _of_methods(meters: list[Meter]) -> list[Metric]:
    calls = CounterMetricFamily("moorage_requests", "Calls that have ended.", labels=["method", "status"])
    seconds = HistogramMetricFamily("moorage_request_duration_seconds", "How long calls took.", labels=["method"])
    pods = CounterMetricFamily("moorage_decisions", "Pods decided on.", labels=["method", "outcome"])
    for meter in meters:
        # Copies, since calls go on counting meanwhile.
        for status, count in meter.statuses.copy().items():
            calls.add_metric([meter.method, status], count)
        for outcome, count in meter.outcomes.copy().items():
            pods.add_metric([meter.method, _OUTCOMES[outcome]], count)
        buckets = zip((*map(str, BOUNDS), "+Inf"), accumulate(meter.buckets.copy()), strict=True)
        seconds.add_metric([meter.method], list(buckets), meter.seconds)
    return [calls, seconds, pods]


def _of_clusters(clusters: Clusters) -> list[Metric]:
    nodes = GaugeMetricFamily("moorage_cluster_nodes", "Nodes.", labels=["cluster"])
    holds = GaugeMetricFamily("moorage_cluster_holds", "Holds that stand.", labels=["cluster"])
    revision = GaugeMetricFamily("moorage_cluster_revision", "The newest revision seen.", labels=["cluster"])
    # A name that was only asked about has no revision, so mistyped ones make no series.
    replicas = [cluster.quick.replica for cluster in clusters.in_memory() if cluster.quick.replica.position.revision]
    for replica in sorted(replicas, key=lambda each: -len(each.state.records))[:MOST_CLUSTERS]:
        nodes.add_metric([replica.cluster], len(replica.state.objects(Node)))
        holds.add_metric([replica.cluster], len(replica.state.holds.by_id))
        revision.add_metric([replica.cluster], replica.position.revision)
    return [nodes, holds, revision]
