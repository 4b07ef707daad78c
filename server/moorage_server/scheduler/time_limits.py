"""How long a pod may run, and so when it ends at the latest. Times are in microseconds, on the store's clock."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from math import inf

import msgspec

from moorage_server.model.pods import Pod

LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"
_SECOND = 1_000_000
_MAX_SECONDS = 2**31 - 1
_OVERRUN = 300 * _SECOND
"""A pod that is still there this long after its limit is taken to have none, since nothing may enforce the label."""


class _Spec(msgspec.Struct, rename="camel"):
    active_deadline_seconds: object = None


class _Pod(msgspec.Struct):
    spec: _Spec


_decode = msgspec.msgpack.Decoder(_Pod).decode


def time_limit(pod: Pod) -> float:
    """The shorter of activeDeadlineSeconds and Kueue's label. Infinite if it has neither, or neither is valid."""
    label = pod.meta.labels.get(LIMIT_LABEL, "")
    field = _decode(pod.packed).spec.active_deadline_seconds if b"activeDeadlineSeconds" in pod.packed else None
    given = (int(label) if label.isascii() and label.isdigit() and len(label) <= 10 else None, field)
    return min((each * _SECOND for each in given if type(each) is int and 0 < each <= _MAX_SECONDS), default=inf)


def longest_limit(pods: Iterable[Pod]) -> float:
    return max(map(time_limit, pods), default=inf)


def end_of(pod: Pod, now: int) -> float:
    """When a placed pod is gone at the latest. One that no kubelet has started is taken to start now."""
    end = (_microseconds(pod.start_time) or now) + time_limit(pod)
    return end if now <= end + _OVERRUN else inf


@lru_cache(maxsize=1 << 16)
def _microseconds(timestamp: str) -> int:
    try:
        return int(datetime.fromisoformat(timestamp).timestamp()) * _SECOND
    except (ValueError, OverflowError):
        return 0
