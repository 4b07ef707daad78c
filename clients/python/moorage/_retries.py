"""Sends one call over gRPC, and decides whether and when to try it again. Both clients use it.

A failed attempt moves on to the next address at once. When every address has failed, the client waits with exponential
backoff and jitter, and starts another round. The waiting is left to the client, which may be blocking or asyncio.
"""

from __future__ import annotations

import math
import random
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from moorage._calls import PreparedCall
from moorage._errors import MoorageError, error_for
from moorage._manifests import ManifestText

_RETRIED_CODES = frozenset({grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED, grpc.StatusCode.CANCELLED})
"""CANCELLED is here because gRPC cancels a call that arrives while the server shuts down.

Closing the client cancels its calls too. Their next attempt then fails with `client_closed_error`.
"""
_MAX_FILES_NAMED = 3
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0


class CallAttempts:
    """The attempts of one call, which share one deadline. `retries` counts the extra rounds over all the channels."""

    def __init__(
        self,
        call: PreparedCall[Any],
        *,
        channels: Sequence[grpc.Channel | grpc.aio.Channel],
        metadata: tuple[tuple[str, str], ...],
        timeout: float,
        retries: int,
        is_closed: Callable[[], bool],
    ) -> None:
        self._call = call
        self._channels = channels
        self._metadata = metadata
        self._deadline = time.monotonic() + timeout
        self._retries = retries
        self._is_closed = is_closed
        self._failures = 0

    def start(self, requests: object = None) -> Any:
        """Starts the next attempt, and returns what gRPC returns: a response, a stream or an awaitable.

        A bidirectional stream sends `requests`, an iterator, instead of the call's own request.
        """
        channel = self._channels[self._failures % len(self._channels)]
        path, streaming = self._call.route
        seconds_left = self._deadline - time.monotonic()
        request = requests if streaming == "stream_stream" else self._call.request
        try:
            method = getattr(channel, streaming)(
                path, type(self._call.request).SerializeToString, self._call.response.FromString
            )
            return method(request, timeout=None if math.isinf(seconds_left) else seconds_left, metadata=self._metadata)
        except (ValueError, grpc.aio.UsageError) as error:
            # gRPC raises these for a closed channel. Another thread or task may close the client between attempts.
            if self._is_closed():
                raise client_closed_error() from error
            raise

    def retry_delay(self, error: grpc.RpcError) -> float:
        """The seconds to wait before the next attempt. Raises a MoorageError if the call is not to be retried."""
        delay = self.next_delay() if error.code() in _RETRIED_CODES else None
        if delay is None:
            raise to_moorage_error(error, self._call) from error
        return delay

    def next_delay(self) -> float | None:
        """Counts a failure, and returns the seconds to wait. Returns None if the retries or the time have run out."""
        self._failures += 1
        rounds, failures_this_round = divmod(self._failures, len(self._channels))
        if failures_this_round:
            return 0.0
        # The exponent is capped so that a very large `retries` cannot overflow the float.
        backoff = min(_FIRST_DELAY_SECONDS * 2.0 ** min(rounds - 1, 16), _MAX_DELAY_SECONDS)
        delay = backoff * random.uniform(0.5, 1)
        return delay if rounds <= self._retries and time.monotonic() + delay < self._deadline else None


def to_moorage_error(error: grpc.RpcError, call: PreparedCall[Any]) -> MoorageError:
    """The exception that the caller sees. It names the file of a bad manifest, and has a Reserve's request id."""
    status = error.code()
    message = error.details() or status.name
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == "moorage-manifests":
            message = _with_file_name(message, str(value), call.texts)
    failure = error_for(status.name, message)
    if "demand" in call.request.DESCRIPTOR.fields_by_name:
        failure.request_id = getattr(call.request, "request_id", "")
    return failure


def client_closed_error() -> MoorageError:
    return error_for("CANCELLED", "the client is closed")


def _with_file_name(message: str, indexes: str, texts: Sequence[ManifestText]) -> str:
    """Starts an error's message with the names of the files that it may be about, if they are few and all known.

    The server sees only texts, so it gives their `indexes` in the request, with commas. Empty means any of them.
    """
    wanted = set(indexes.split(","))
    names = list(dict.fromkeys(text.name for index, text in enumerate(texts) if not indexes or str(index) in wanted))
    if not 0 < len(names) <= _MAX_FILES_NAMED or not all(names):
        return message
    # A file's name says more than its place in the request, so drop a prefix such as "demand.manifests[2]: ".
    problem = re.sub(r"^(demand\.)?manifests(\[\d+\])?: ", "", message)
    return f"{' or '.join(names)}: {problem}"
