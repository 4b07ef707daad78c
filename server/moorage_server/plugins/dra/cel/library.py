"""Kubernetes' functions, as tables of signatures and the Python that the engine calls for them.

A signature reads "Receiver.name(parameters) result". Names that start with @ cannot be written in a selector:
only `lowering` introduces them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from ipaddress import ip_address, ip_interface
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from moorage_server.model.quantity import NANO
from moorage_server.plugins.dra.cel import network, patterns
from moorage_server.plugins.dra.cel.amounts import Amount, amount, amount_as_written, version
from moorage_server.plugins.dra.cel.formats import FORMATS, accepted_by, complaints

MATCH_MARK = "\uffff\ufdd0match\ufdef"
"""Put round each match of a pattern. It is made of non-characters, which no text should hold."""

_SIGNATURE = re.compile(r"(?:([A-Z]\w*|list<~?\w+>|string|dyn|list<optional_type<~T>>)\.)?([\w@.<>=]+)\((.*)\) (.+)")


class Signature(NamedTuple):
    name: str
    member: bool
    parameters: tuple[str, ...]
    """Any receiver comes first."""
    result: str


def signature(text: str) -> Signature:
    receiver, name, parameters, result = _SIGNATURE.findall(text)[0]
    return Signature(name, bool(receiver), tuple(filter(None, (receiver, *parameters.split(", ")))), result)


def _compare(one: Any, other: Any) -> int:
    return int(one > other) - int(one < other)


def _comparisons(kind: str, key: Callable[[Any], Any]) -> dict[str, Callable[..., Any]]:
    return {
        f"{kind}.compareTo({kind}) int": lambda one, other: _compare(key(one), key(other)),
        f"{kind}.isGreaterThan({kind}) bool": lambda one, other: key(one) > key(other),
        f"{kind}.isLessThan({kind}) bool": lambda one, other: key(one) < key(other),
    }


def _comparable(items: list[Any]) -> list[Any]:
    if items and not isinstance(items[0], int | float | str | bytes | bytearray | timedelta | datetime):
        raise ValueError("the list's items have no order")
    return items


def _position_of(choose: Callable[..., int], items: list[Any]) -> int:
    if not items:
        raise ValueError(f"{choose.__name__} needs a list that is not empty")
    return choose(range(len(items)), key=_comparable(items).__getitem__)


def _sum(items: list[Any]) -> Any:
    """Durations come back as text, since the engine takes no timedelta for a result of unknown type."""
    if any(type(item) not in (int, float, timedelta) for item in items):
        raise ValueError("sum needs a list of numbers or durations")
    total = sum(items[1:], items[0]) if items else 0
    if isinstance(total, int) and not -(2**63) <= total < 2**63:
        raise ValueError("integer overflow")
    return f"{total // timedelta(microseconds=1)}us" if isinstance(total, timedelta) else total


def _merge(into: dict[Any, Any], entries: dict[Any, Any]) -> dict[Any, Any]:
    if into.keys() & entries.keys():
        raise ValueError("two entries of the new map have the same key")
    return into | entries


def _matches(marked: str, limit: int) -> Sequence[str]:
    found = marked.split(MATCH_MARK)[1::2]
    return found if limit < 0 else found[:limit]


def _fail(message: str) -> None:
    raise ValueError(message)


_QUANTITIES: dict[str, Callable[..., Any]] = {
    "quantity(string) Quantity": amount,
    "@quantityAsWritten(string) Quantity": amount_as_written,
    "isQuantity(string) bool": accepted_by(amount),
    "sign(Quantity) int": lambda quantity: _compare(quantity.nanos, 0),
    "Quantity.isInteger() bool": Amount.is_integer,
    "Quantity.asInteger() int": Amount.as_integer,
    "Quantity.asApproximateFloat() double": Amount.as_float,
    "Quantity.add(Quantity) Quantity": lambda one, other: one.plus(other, 1),
    "Quantity.sub(Quantity) Quantity": lambda one, other: one.plus(other, -1),
    "Quantity.add(int) Quantity": lambda one, units: one.plus(Amount(units * NANO), 1),
    "Quantity.sub(int) Quantity": lambda one, units: one.plus(Amount(units * NANO), -1),
    **_comparisons("Quantity", attrgetter("nanos")),
}
_VERSIONS: dict[str, Callable[..., Any]] = {
    "semver(string) Semver": version,
    "semver(string, bool) Semver": version,
    "isSemver(string) bool": accepted_by(version),
    "isSemver(string, bool) bool": accepted_by(version),
    **{f"Semver.{part}() int": attrgetter(part) for part in ("major", "minor", "patch")},
    **_comparisons("Semver", lambda semver: semver.order()),
}
_NETWORK: dict[str, Callable[..., Any]] = {
    "ip(string) IP": network.address,
    "isIP(string) bool": accepted_by(network.address),
    "ip.isCanonical(string) bool": lambda text: str(network.address(text)) == text,
    "IP.family() int": attrgetter("version"),
    "IP.isUnspecified() bool": attrgetter("is_unspecified"),
    "IP.isLoopback() bool": attrgetter("is_loopback"),
    "IP.isLinkLocalUnicast() bool": attrgetter("is_link_local"),
    "IP.isLinkLocalMulticast() bool": network.is_link_local_multicast,
    "IP.isGlobalUnicast() bool": network.is_global_unicast,
    "@string(IP) string": str,
    "cidr(string) CIDR": network.address_range,
    "isCIDR(string) bool": accepted_by(network.address_range),
    "CIDR.containsIP(IP) bool": lambda cidr, ip: ip in cidr.network,
    "CIDR.containsIP(string) bool": lambda cidr, text: network.address(text) in cidr.network,
    "CIDR.containsCIDR(CIDR) bool": network.contains_range,
    "CIDR.containsCIDR(string) bool": lambda cidr, text: network.contains_range(cidr, network.address_range(text)),
    "CIDR.ip() IP": attrgetter("ip"),
    "CIDR.masked() CIDR": attrgetter("network"),
    "CIDR.prefixLength() int": attrgetter("network.prefixlen"),
    "@string(CIDR) string": str,
    "url(string) URL": network.url,
    "isURL(string) bool": accepted_by(network.url),
    "URL.getScheme() string": attrgetter("scheme"),
    "URL.getHost() string": attrgetter("host"),
    "URL.getHostname() string": attrgetter("hostname"),
    "URL.getPort() string": attrgetter("port"),
    "URL.getEscapedPath() string": network.Url.escaped_path,
    "URL.getQuery() map<string,list<string>>": network.Url.parameters,
}
_FORMATS: dict[str, Callable[..., Any]] = {
    **{f"format.{name}() NamedFormat": name.__str__ for name in FORMATS},
    "@isFormat(string) bool": FORMATS.__contains__,
    "@format(string) NamedFormat": str,
    "@complaints(NamedFormat, string) list": complaints,
}
_HELPERS: dict[str, Callable[..., Any]] = {
    "@isSorted(list) bool": lambda items: not any(one > other for one, other in pairwise(_comparable(items))),
    "@positionOfMin(list) int": lambda items: _position_of(min, items),
    "@positionOfMax(list) int": lambda items: _position_of(max, items),
    "@sum(list) dyn": _sum,
    "@merge(map, map) map": _merge,
    "@bounded(string) string": patterns.bounded,
    "@matches(string, int) list": _matches,
    "@fail(string) dyn": _fail,
}

CALLBACKS = {
    signature(text): function
    for table in (_QUANTITIES, _VERSIONS, _NETWORK, _FORMATS, _HELPERS)
    for text, function in table.items()
}

TEXT_TYPES: dict[str, Callable[[str], Any]] = {
    "Semver": version,
    "IP": ip_address,
    "CIDR": ip_interface,
    "URL": network.url,
    "NamedFormat": str,
}
"""The types that travel through the engine as canonical text, each with the function that reads it back."""
