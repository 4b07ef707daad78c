"""The IP, CIDR and URL types of Kubernetes' CEL library, for device selectors.

Kubernetes implements them with Go's net/netip and net/url, so this follows their rules where Python's differ.
"""

from __future__ import annotations

import re
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_address, ip_interface
from typing import NamedTuple
from urllib import parse

from moorage_server.model.errors import quote

IpAddress = IPv4Address | IPv6Address
Cidr = IPv4Interface | IPv6Interface

_PREFIX_LENGTH = re.compile(r"0|[1-9][0-9]{0,2}")
# Captures the scheme, authority, path and query, as in https://example.com:80/path?a=b#ignored.
_URL = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*):)?(?://([^/?]*))?([^?#]*)(?:\?([^#]*))?(?:#.*)?")
# Skips any user@, and captures host:port, the host alone (a name or [IPv6]) and the port, as in me@[::1]:80.
_AUTHORITY = re.compile(
    r"(?:[\w.~!$&'()*+,;=:%@-]*@)?"
    r"((\[[0-9A-Fa-f]*:[0-9A-Fa-f:.]+(?:%25[\w.-]+)?\]|[^\x00-\x20#%/:?@\[\\\]^`{|}]*)(?::([0-9]*))?)",
    re.ASCII,
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
_ESCAPED_PATH = re.compile(r"[\w.~!$&'()*+,;=:@/\[\]%-]*", re.ASCII)


def parse_ip(text: str) -> IpAddress:
    try:
        parsed = ip_address(text)
    except ValueError:
        raise ValueError(f"{quote(text)} is not an IP address") from None
    if isinstance(parsed, IPv6Address) and (parsed.scope_id or parsed.ipv4_mapped):
        raise ValueError(f"{quote(text)} has a zone or is IPv4-mapped, which Kubernetes does not allow")
    return parsed


def parse_cidr(text: str) -> Cidr:
    host, _, length = text.partition("/")
    if not _PREFIX_LENGTH.fullmatch(length) or int(length) > parse_ip(host).max_prefixlen:
        raise ValueError(f"{quote(text)} is not a CIDR range such as '10.0.0.0/8'")
    return ip_interface(text)


def contains_range(outer: Cidr, inner: Cidr) -> bool:
    return inner.ip in outer.network and outer.network.prefixlen <= inner.network.prefixlen


def is_link_local_multicast(ip: IpAddress) -> bool:
    """Whether it is in 224.0.0.0/24, or is an IPv6 multicast address with scope 2, such as ff02::1."""
    octets = ip.packed
    return octets[:3] == b"\xe0\x00\x00" if ip.version == 4 else octets[0] == 0xFF and octets[1] & 0x0F == 2


def is_global_unicast(ip: IpAddress) -> bool:
    broadcast = ip.packed == b"\xff" * 4
    return not (broadcast or ip.is_unspecified or ip.is_loopback or ip.is_multicast or ip.is_link_local)


class Url(NamedTuple):
    """A parsed URL. `host` includes any port, and `hostname` does not."""

    text: str
    scheme: str
    host: str
    hostname: str
    port: str
    path: str
    query: str

    def __str__(self) -> str:
        return self.text

    def escaped_path(self) -> str:
        if _ESCAPED_PATH.fullmatch(self.path):
            return self.path
        return parse.quote(parse.unquote_to_bytes(self.path), safe="$&+,/:;=@")

    def parameters(self) -> dict[str, list[str]]:
        """The query's parameters. As in Go, those with a semicolon or a bad escape are dropped."""
        pairs = [pair for pair in self.query.split("&") if ";" not in pair and not _BAD_ESCAPE.search(pair)]
        return parse.parse_qs("&".join(pairs), keep_blank_values=True)


def parse_url(text: str) -> Url:
    """Parse an absolute URL or an absolute path. Raises ValueError."""
    match = None if _CONTROL.search(text) else _URL.fullmatch(text)
    if match:
        scheme, authority, path, query = match.groups("")
        server = _AUTHORITY.fullmatch(authority)
        if server and (scheme or text.startswith("/") or text == "*") and not _BAD_ESCAPE.search(authority + path):
            host, hostname, port = server.groups("")
            opaque = scheme and not path.startswith("/")  # Such as mailto:name, which in Go has no path.
            return Url(text, scheme.lower(), host, hostname.strip("[]"), port, "" if opaque else path, query)
    raise ValueError(f"{quote(text)} is neither an absolute URL nor an absolute path")
