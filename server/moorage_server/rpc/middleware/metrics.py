"""Prometheus metrics about gRPC calls. The middleware records them, and `worker.metrics` serves them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from moorage.v1.decision_pb2 import Decision, Outcome

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_OUTCOME_LABELS = {number: name.removeprefix("OUTCOME_").lower() for name, number in Outcome.items()}

# The library would otherwise add a `_created` series beside every counter and histogram.
disable_created_metrics()  # type: ignore[no-untyped-call]


class CallMetrics:
    """One worker's metrics. They have their own registry, because a process may run several workers."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.calls = Counter("moorage_requests", "Calls that have ended.", ["method", "status"], registry=registry)
        self.durations = Histogram(
            "moorage_request_duration_seconds", "How long calls took.", ["method"], registry=registry, buckets=_BUCKETS
        )
        self.decisions = Counter("moorage_decisions", "Pods decided on.", ["method", "outcome"], registry=registry)


class MethodMetrics:
    """The series of one gRPC method. They are cached, because looking one up by its labels takes a lock."""

    def __init__(self, metrics: CallMetrics, method: str) -> None:
        self._calls = cache(lambda status: metrics.calls.labels(method, status))
        self._decisions = cache(lambda outcome: metrics.decisions.labels(method, _OUTCOME_LABELS[outcome]))
        self._duration = metrics.durations.labels(method)
        # Start this series at zero, so that `rate()` sees the first successful call.
        self._calls("OK")

    def record_call(self, status: str, seconds: float) -> None:
        self._calls(status).inc()
        self._duration.observe(seconds)

    def record_decisions(self, decisions: Iterable[Decision]) -> None:
        # Each increment takes a lock, so a large call makes one for each outcome, not for each pod.
        outcomes = [decision.outcome for decision in decisions]
        for outcome in set(outcomes):
            self._decisions(outcome).inc(outcomes.count(outcome))
