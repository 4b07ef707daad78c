"""What the blocking and the asyncio client share: channels, credentials, and when to try again."""

from __future__ import annotations

import copy
import itertools
import json
import math
import os
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import grpc

from moorage._calls import Call
from moorage._errors import InvalidArgument, MoorageError, error_for
from moorage._manifests import locate

ChannelT = TypeVar("ChannelT", grpc.Channel, grpc.aio.Channel)
Options = list[tuple[str, Any]]
Pem = str | os.PathLike[str] | bytes

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS: Options = [
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}),
    ),
    ("grpc.service_config_disable_resolution", 1),
    # Otherwise a new client inherits the failed connections, and the back-off, of others in its process.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # Workers allow a ping every ten seconds.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.dns_min_time_between_resolutions_ms", 2_000),
]
_HOST_AND_PORT = re.compile(r"(?:dns:///)?(?P<host>[\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)
_OTHER_TARGET = re.compile(r"(?:unix|unix-abstract):.+|dns://[^/]+/.+")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|\[::1\]")
_RETRIED = frozenset({grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED, grpc.StatusCode.CANCELLED})
"""gRPC cancels a call that races with a worker's shutdown. After the client's own close, the retry says so."""
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Each file is a path, or PEM bytes. `Tls()` trusts the public authorities."""

    ca: Pem | None = None
    """The authorities to trust instead."""
    cert: Pem | None = None
    """With `key`, for mutual TLS."""
    key: Pem | None = field(default=None, repr=False)
    server_name: str = ""
    """The name to expect in the server's certificate, where it is not the one in the address."""


class Connection(ABC, Generic[ChannelT]):
    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        cluster: str = "",
        token: str = "",
        tls: Tls | None = None,
        timeout: float = 60.0,
        retries: int = 5,
    ) -> None:
        """Connects on the first call.

        `address` is "host:port" or "unix:/path", or several as a list or with commas. Calls take turns among them, and
        among the healthy workers behind a name. `timeout` is the seconds that a call may take, retries included.
        """
        self._cluster = cluster
        self._timeout = _checked_timeout(timeout)
        self._retries = retries
        self._metadata = _authorization(token)
        credentials = _credentials(tls) if tls else None
        targets = _targets(address)
        # gRPC's own lists take only IP addresses of one family, and check them all against one certificate name.
        self._channels: list[ChannelT] = [self._open(each, credentials, _options(each, tls)) for each in targets]
        self._turns = itertools.count(random.randrange(len(targets)))

    @abstractmethod
    def _open(self, target: str, credentials: grpc.ChannelCredentials | None, options: Options) -> ChannelT: ...

    def using(self, *, cluster: str | None = None, timeout: float | None = None) -> Self:
        """A client with other settings on the same connections. Closing either closes both."""
        other = copy.copy(self)
        other._cluster = self._cluster if cluster is None else cluster
        other._timeout = self._timeout if timeout is None else _checked_timeout(timeout)
        return other

    def _attempts(self, call: Call[Any], timeout: float | None = None) -> Attempts[ChannelT]:
        if not self._channels:
            raise _closed()
        if "cluster" in call.request.DESCRIPTOR.fields_by_name:
            call.request.cluster = self._cluster
        turn = next(self._turns) % len(self._channels)
        channels = self._channels[turn:] + self._channels[:turn]
        return Attempts(call, channels, self._metadata, timeout or self._timeout, self._retries)

    def _take_channels(self) -> list[ChannelT]:
        """Marks this client, and those that share its connections, as closed."""
        channels = self._channels.copy()
        self._channels.clear()
        return channels


class Attempts(Generic[ChannelT]):
    """The tries of one call, under one deadline. Every address is tried once before any pause."""

    def __init__(
        self,
        call: Call[Any],
        channels: list[ChannelT],
        metadata: tuple[tuple[str, str], ...],
        timeout: float,
        retries: int,
    ) -> None:
        self._call = call
        self._channels: list[ChannelT] = channels
        self._metadata = metadata
        self._deadline = time.monotonic() + timeout
        self._retries = retries
        self._failures = 0

    def start(self, requests: object = None) -> Any:
        """Makes the next try, and gives what gRPC gives. A two-way stream takes its `requests` from the caller."""
        channel: Any = self._channels[self._failures % len(self._channels)]
        path, shape = self._call.route
        left = self._deadline - time.monotonic()
        request = requests if shape == "stream_stream" else self._call.request
        try:
            method = getattr(channel, shape)(
                path, type(self._call.request).SerializeToString, self._call.response.FromString
            )
            return method(request, timeout=None if math.isinf(left) else left, metadata=self._metadata)
        except (ValueError, grpc.aio.UsageError) as error:
            # Another thread or task may close the client during a pause.
            if "closed" in str(error):
                raise _closed() from error
            raise

    def pause_after(self, error: grpc.RpcError) -> float:
        """The seconds to wait before the next try. Raises the client's own error if there is to be none."""
        pause = self.next_pause() if error.code() in _RETRIED else None
        if pause is None:
            raise translate(error, self._call) from error
        return pause

    def next_pause(self) -> float | None:
        self._failures += 1
        rounds, within = divmod(self._failures, len(self._channels))
        if within:
            return 0.0
        pause = min(_FIRST_PAUSE * 2.0 ** min(rounds - 1, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        return pause if rounds <= self._retries and time.monotonic() + pause < self._deadline else None


def translate(error: grpc.RpcError, call: Call[Any]) -> MoorageError:
    status = error.code().name
    message = error.details() or status
    failure = error_for(status, locate(message, call.sources) if status == "INVALID_ARGUMENT" else message)
    if "demand" in call.request.DESCRIPTOR.fields_by_name:
        failure.request_id = getattr(call.request, "request_id", "")
    return failure


def _closed() -> MoorageError:
    return error_for("CANCELLED", "the client is closed")


def _targets(address: str | Sequence[str]) -> list[str]:
    targets = [each.strip() for each in (address.split(",") if isinstance(address, str) else address)]
    for target in targets or [""]:
        match = _HOST_AND_PORT.fullmatch(target)
        if not (0 < int(match["port"]) < 65536 if match else _OTHER_TARGET.fullmatch(target)):
            shown = re.sub(r"[^/]*@", "...@", target)
            raise InvalidArgument(f"address: {shown!r} is not an address; write HOST:PORT or unix:/path")
    return targets


def _options(target: str, tls: Tls | None) -> Options:
    options = _OPTIONS.copy()
    match = _HOST_AND_PORT.fullmatch(target)
    if match and _LOOPBACK.fullmatch(match["host"]):
        options.append(("grpc.enable_http_proxy", 0))
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options


def _authorization(token: str) -> tuple[tuple[str, str], ...]:
    # gRPC's own complaint would quote the secret.
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgument("token: holds a line break, or another character that is not printable ASCII; remove it")
    return (("authorization", f"Bearer {token}"),) if token else ()


def _checked_timeout(timeout: float) -> float:
    if not (0 < timeout < 1e9 or timeout == math.inf):
        raise InvalidArgument(f"timeout: {timeout!r} is out of range; give seconds above zero, or math.inf")
    return timeout


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise InvalidArgument("tls: a client certificate and its key go together; give both")
    return grpc.ssl_channel_credentials(_pem("ca", tls.ca), _pem("key", tls.key), _pem("cert", tls.cert))


def _pem(name: str, given: Pem | None) -> bytes | None:
    if given is None:
        return None
    if isinstance(given, str) and "-----BEGIN" in given:
        given = given.encode()
    try:
        pem = given if isinstance(given, bytes) else Path(given).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"tls {name}: cannot read {os.fspath(given)!r}: {error.strerror}") from error
    if b"-----BEGIN" not in pem:
        raise InvalidArgument(f"tls {name}: is not PEM; give a file with a -----BEGIN line")
    return pem
