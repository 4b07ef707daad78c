"""Parses store URLs, and hides their passwords for logs.

Errors never quote the URL, because any part of a malformed one may be the password.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import unquote

from moorage_store.contract import BadStoreUrl

MEMORY = ":memory:"

RedisMode = Literal["single", "sentinel", "cluster"]

_MODES: dict[str, RedisMode] = {"": "single", "+sentinel": "sentinel", "+cluster": "cluster"}
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_LOGIN = ("sentinel_username", "sentinel_password")
# A Redis URL, such as "rediss+sentinel://user:password@host-a:26379,host-b/service/0?ssl_ca_certs=ca.pem".
_REDIS = re.compile(
    r"redis(?P<tls>s?)(?P<mode>|\+sentinel|\+cluster)://(?:(?P<login>[^/?#]*)@)?"
    r"(?P<hosts>[^/?#@]*)(?:/(?P<path>[^?#@]*))?(?:\?(?P<query>[^#@]*))?"
)
# One host with an optional port, such as "redis.example:6379" or "[::1]".
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>(?:[\w-]{1,63}\.?)++))(?::(?P<port>\d{1,5}))?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True, slots=True)
class Login:
    username: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class SqliteUrl:
    path: str


@dataclass(frozen=True, slots=True)
class RedisUrl:
    mode: RedisMode
    addresses: tuple[Address, ...]
    """The one server, the Sentinels, or the Redis Cluster nodes to contact first, depending on the mode."""
    service: str
    """The name under which the Sentinels monitor the primary."""
    database: int
    login: Login
    sentinel_login: Login
    tls: dict[str, str] | None
    """Certificate files, under redis-py's names for them. None means plain TCP."""
    redacted: str
    """The URL without its passwords, for error messages."""


def redact(url: str) -> str:
    """The URL without its passwords, for logs. Where it is unclear what is secret, more is hidden."""
    if url.startswith("sqlite:"):
        return url
    scheme = re.match(r"([A-Za-z][\w+.-]*://)?", url)
    start = scheme.end() if scheme else 0
    login, at, rest = url[start:].rpartition("@")
    if re.search("(?i)password=", login):
        # The "@" may be part of a password in the query, so no part of the rest is safe to show.
        return f"{url[:start]}***"
    if at:
        username, colon, _ = login.partition(":")
        login = f"{username}:***@" if colon and start else "***@"
    return url[:start] + login + re.sub("(?is)(password=).*", r"\1***", rest)


def parse_url(url: str) -> SqliteUrl | RedisUrl:
    if url in ("memory", f"sqlite://{MEMORY}"):
        return SqliteUrl(MEMORY)
    if url.startswith("sqlite:"):
        path = url.removeprefix("sqlite:///")
        # `path` is still the whole URL if the three slashes were missing.
        if path in ("", url) or "\0" in path:
            raise BadStoreUrl("a SQLite URL is sqlite:///relative.db, sqlite:////absolute.db or sqlite://:memory:")
        return SqliteUrl(path)
    if parts := _REDIS.fullmatch(url):
        return _redis_url(parts)
    raise BadStoreUrl(
        "the store URL is not understood; use sqlite:///FILE, redis://HOST:PORT, redis+sentinel://HOSTS/SERVICE or "
        "redis+cluster://HOSTS (rediss for TLS), and percent-encode any of / ? # @ in a password"
    )


def _redis_url(parts: re.Match[str]) -> RedisUrl:
    mode = _MODES[parts["mode"]]
    addresses = tuple(_address(host, 26379 if mode == "sentinel" else 6379) for host in parts["hosts"].split(","))
    if mode == "single" and len(addresses) > 1:
        raise BadStoreUrl("a redis:// URL names one host; for several, use redis+sentinel:// or redis+cluster://")
    allowed = (_TLS_FILES if parts["tls"] else ()) + (_SENTINEL_LOGIN if mode == "sentinel" else ())
    query = _query(parts["query"] or "", allowed)
    service, database = _path(parts["path"] or "", mode)
    username, _, password = (parts["login"] or "").partition(":")
    return RedisUrl(
        mode=mode,
        addresses=addresses,
        service=service,
        database=database,
        login=Login(unquote(username) or None, unquote(password) or None),
        sentinel_login=Login(*map(query.get, _SENTINEL_LOGIN)),
        tls=_tls_files(query) if parts["tls"] else None,
        redacted=redact(parts.string),
    )


def _address(text: str, default_port: int) -> Address:
    parts = _HOST.fullmatch(text)
    if not parts or not 0 < (port := int(parts["port"] or default_port)) < 2**16:
        raise BadStoreUrl("a host in the store URL is malformed; use HOST or HOST:PORT, with a port from 1 to 65535")
    return Address(parts["ipv6"] or parts["name"], port)


def _path(path: str, mode: RedisMode) -> tuple[str, int]:
    """The Sentinel service name and the database number in a URL's path."""
    service = ""
    if mode == "sentinel":
        service, _, path = path.partition("/")
        if not service:
            raise BadStoreUrl("the store URL names no Sentinel service; use redis+sentinel://HOSTS/SERVICE")
    if not re.fullmatch("[0-9]{0,9}", path):
        raise BadStoreUrl("the database in the store URL is not a number; end the path with /0, or leave it out")
    database = int(path or 0)
    if database and mode == "cluster":
        raise BadStoreUrl("Redis Cluster has only database 0; remove the database from the store URL")
    return unquote(service), database


def _query(text: str, allowed: tuple[str, ...]) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split("&") if pair]
    if any(name not in allowed or not value for name, _, value in pairs):
        raise BadStoreUrl(
            f"the store URL has an unknown or empty parameter; rediss URLs take {', '.join(_TLS_FILES)}, "
            f"and Sentinel URLs take {', '.join(_SENTINEL_LOGIN)}"
        )
    return {name: unquote(value) for name, _, value in pairs}


def _tls_files(query: dict[str, str]) -> dict[str, str]:
    files = {name: query[name] for name in _TLS_FILES if name in query}
    for name, path in files.items():
        if not os.path.isfile(path):
            raise BadStoreUrl(f"{name} in the store URL is {path!r}, which is not a file; give the path of a PEM file")
    if "ssl_keyfile" in files and "ssl_certfile" not in files:
        raise BadStoreUrl("the store URL has ssl_keyfile without ssl_certfile; give both")
    return files
