"""The connection settings that `Client` and `AsyncClient` share: addresses, gRPC channels, TLS and the bearer token.

A Moorage server consists of interchangeable processes, called workers, so any of them can answer any call.
"""

from __future__ import annotations

import copy
import itertools
import json
import math
import os
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import grpc

from moorage._calls import PreparedCall
from moorage._errors import InvalidArgument
from moorage._retries import CallAttempts, client_closed_error

ChannelT = TypeVar("ChannelT", grpc.Channel, grpc.aio.Channel)
ChannelOptions = list[tuple[str, Any]]
Pem = str | os.PathLike[str] | bytes

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL_OPTIONS: ChannelOptions = [
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}),
    ),
    ("grpc.service_config_disable_resolution", 1),
    # Otherwise a new client inherits the failed connections, and the back-off, of others in its process.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # A worker answers pings however busy it is, so one that does not is frozen or cut off. gRPC ignores the keepalive
    # time-out unless the time-out for all pings is set too.
    ("grpc.keepalive_time_ms", 3_000),
    ("grpc.keepalive_timeout_ms", 4_000),
    ("grpc.http2.ping_timeout_ms", 4_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.dns_min_time_between_resolutions_ms", 2_000),
]
_SERVING = b"\x08\x01"
"""An encoded HealthCheckResponse with the status SERVING, which saves a dependency on its generated class."""
# A name or IP address with a port, such as "moorage:50051", "dns:///moorage:50051" or "[::1]:50051".
_HOST_AND_PORT = re.compile(r"(?:dns:///)?(?P<host>[\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)
# A Unix socket, such as "unix:/run/moorage", or a name with its DNS server, such as "dns://10.0.0.10/moorage:50051".
_OTHER_TARGET = re.compile(r"(?:unix|unix-abstract):.+|dns://[^/]+/.+")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|\[::1\]")


@dataclass(frozen=True, kw_only=True)
class Tls:
    """TLS settings. Each file is a path or PEM bytes. `Tls()` trusts the public certificate authorities."""

    ca: Pem | None = None
    """The certificate authorities to trust instead of the public ones."""
    cert: Pem | None = None
    """The client's certificate for mutual TLS. It needs `key` too."""
    key: Pem | None = field(default=None, repr=False)
    server_name: str = ""
    """The name to expect in the server's certificate, where it is not the one in the address."""


class BaseClient(ABC, Generic[ChannelT]):
    """The base class of both clients. It holds one gRPC channel for each address, and none once it is closed."""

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

        `address` is "host:port" or "unix:/path", or several as a list or with commas. Calls are spread over them, and
        over the healthy workers behind a DNS name. `timeout` is the seconds that a call may take, retries included.
        """
        self._cluster = cluster
        self._timeout = _checked_timeout(timeout)
        self._retries = retries
        self._metadata = _authorization_metadata(token)
        credentials = _credentials(tls) if tls else None
        targets = _parse_addresses(address)
        # Each address gets its own channel, because gRPC's address lists take only IP addresses of one family, and
        # check them all against one certificate name.
        self._channels: list[ChannelT] = [
            self._open(target, credentials, _channel_options(target, tls)) for target in targets
        ]
        self._watches: set[Any] = set()
        """The streams of the asyncio client's open watches."""
        self._call_counter = itertools.count(random.randrange(len(targets)))

    @abstractmethod
    def _open(self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions) -> ChannelT: ...

    def using(self, *, cluster: str | None = None, timeout: float | None = None) -> Self:
        """A client with other settings on the same connections. Closing either closes both."""
        other = copy.copy(self)
        other._cluster = self._cluster if cluster is None else cluster
        other._timeout = self._timeout if timeout is None else _checked_timeout(timeout)
        return other

    def _attempts(self, call: PreparedCall[Any], timeout: float | None = None) -> CallAttempts:
        """Fills in the call's cluster, and prepares its attempts. Each call starts at the next address, round robin."""
        if not self._channels:
            raise client_closed_error()
        if "cluster" in call.request.DESCRIPTOR.fields_by_name:
            call.request.cluster = self._cluster
        first = next(self._call_counter) % len(self._channels)
        return CallAttempts(
            call,
            channels=self._channels[first:] + self._channels[:first],
            metadata=self._metadata,
            timeout=timeout or self._timeout,
            retries=self._retries,
            is_closed=lambda: not self._channels,
        )

    def _mark_closed(self) -> list[ChannelT]:
        """Marks this client, and those made from it by `using`, as closed. Returns the channels to close."""
        channels = self._channels.copy()
        self._channels.clear()
        return channels


def check_health(address: str, tls: Tls | None) -> bool | None:
    """Whether any of the servers says that it is serving. None if none of them can be reached.

    An ordinary call fails with UNAVAILABLE in both cases, because its channel avoids servers that are not serving.
    """
    answers: list[bytes] = []
    for target in _parse_addresses(address):
        # The service config is what makes a channel avoid those servers, so it is left out.
        options = [option for option in _channel_options(target, tls) if option[0] != "grpc.service_config"]
        if tls is None:
            channel = grpc.insecure_channel(target, options)
        else:
            channel = grpc.secure_channel(target, _credentials(tls), options)
        with channel, suppress(grpc.RpcError):
            check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
            answers.append(check(b"", timeout=2))
    return _SERVING in answers if answers else None


def _parse_addresses(address: str | Sequence[str]) -> list[str]:
    targets = [part.strip() for part in (address.split(",") if isinstance(address, str) else address)]
    for target in targets or [""]:
        match = _HOST_AND_PORT.fullmatch(target)
        valid = 0 < int(match["port"]) < 65536 if match else _OTHER_TARGET.fullmatch(target)
        if not valid:
            # A URL may have a password before its "@".
            shown = re.sub(r"[^/]*@", "...@", target)
            raise InvalidArgument(f"address: {shown!r} is not an address; write HOST:PORT or unix:/path")
    return targets


def _channel_options(target: str, tls: Tls | None) -> ChannelOptions:
    options = _CHANNEL_OPTIONS.copy()
    match = _HOST_AND_PORT.fullmatch(target)
    if match and _LOOPBACK.fullmatch(match["host"]):
        options.append(("grpc.enable_http_proxy", 0))
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options


def _authorization_metadata(token: str) -> tuple[tuple[str, str], ...]:
    # This is checked here because gRPC's own error message would quote the token.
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
    return grpc.ssl_channel_credentials(_read_pem("ca", tls.ca), _read_pem("key", tls.key), _read_pem("cert", tls.cert))


def _read_pem(name: str, given: Pem | None) -> bytes | None:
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
