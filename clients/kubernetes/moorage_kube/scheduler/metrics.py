"""The Prometheus metrics of `moorage schedule`. docs/reference/metrics.md describes them."""

from prometheus_client import Counter, Gauge, Histogram

PENDING = Gauge("moorage_scheduler_pending_pods", "Pods that wait for a node.", ["state"])
ATTEMPTS = Counter("moorage_scheduler_attempts", "Attempts to schedule a pod.", ["result"])
TIME_TO_BIND = Histogram(
    "moorage_scheduler_time_to_bind_seconds",
    "From when this copy first saw a pod as schedulable until it bound it.",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600),
)
EVICTIONS = Counter("moorage_scheduler_evictions", "Pods that this copy evicted.", ["cause"])
TAKE_OVERS = Counter("moorage_scheduler_take_overs", "Reservations taken over from a copy that stopped.")

# An alert cannot see the first increase of a series that did not exist before.
for result in ("scheduled", "unschedulable", "error"):
    ATTEMPTS.labels(result)
for cause in ("preemption", "incomplete_gang"):
    EVICTIONS.labels(cause)
