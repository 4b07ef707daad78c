"""The functions that Kubernetes adds to CEL, such as quantity() and semver(), implemented in Python.

Each table maps a signature, written "Receiver.name(parameters) result", to the function that the CEL engine calls for
it. Names that start with @ are helpers that users cannot write. Only `rewrite` puts them into an expression.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from ipaddress import ip_address, ip_interface
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from moorage_server.model.quantity import NANO
from moorage_server.plugins.dra.cel import network
from moorage_server.plugins.dra.cel.formats import FORMATS, format_errors, parses_with
from moorage_server.plugins.dra.cel.quantities import CelQuantity, quantity, quantity_as_written
from moorage_server.plugins.dra.cel.regex_size import require_small_pattern
from moorage_server.plugins.dra.cel.semver import parse_semver

MATCH_MARK = "\uffff\ufdd0match\ufdef"
"""The engine lacks find() and findAll(), so they are done by having regex.replace put this around each match.

It is made with Unicode non-characters, which no real text should contain.
"""

# Captures the optional receiver, the name, the parameters and the result, as in "Quantity.add(int) Quantity".
_SIGNATURE = re.compile(r"(?:([A-Z]\w*|list<~?\w+>|string|dyn|list<optional_type<~T>>)\.)?([\w@.<>=]+)\((.*)\) (.+)")


class CelSignature(NamedTuple):
    name: str
    is_method: bool
    parameters: tuple[str, ...]
    """The names of their types. A method's receiver comes first."""
    result: str


def parse_signature(text: str) -> CelSignature:
    receiver, name, parameters, result = _SIGNATURE.findall(text)[0]
    return CelSignature(name, bool(receiver), tuple(filter(None, (receiver, *parameters.split(", ")))), result)


def _compare(one: Any, other: Any) -> int:
    if one == other:
        return 0
    return 1 if one > other else -1


def _comparison_methods(type_name: str, key: Callable[[Any], Any]) -> dict[str, Callable[..., Any]]:
    return {
        f"{type_name}.compareTo({type_name}) int": lambda one, other: _compare(key(one), key(other)),
        f"{type_name}.isGreaterThan({type_name}) bool": lambda one, other: key(one) > key(other),
        f"{type_name}.isLessThan({type_name}) bool": lambda one, other: key(one) < key(other),
    }


def _require_ordered(items: list[Any]) -> list[Any]:
    if items and not isinstance(items[0], int | float | str | bytes | bytearray | timedelta | datetime):
        raise ValueError("the list's items have no order")
    return items


def _position_of(choose: Callable[..., int], items: list[Any]) -> int:
    if not items:
        raise ValueError(f"{choose.__name__} needs a list that is not empty")
    return choose(range(len(items)), key=_require_ordered(items).__getitem__)


def _sum(items: list[Any]) -> Any:
    """A sum of durations is returned as text, because the engine refuses a timedelta as a result of type dyn."""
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


def _marked_matches(marked: str, limit: int) -> Sequence[str]:
    """The matches in a text that has MATCH_MARK around each. A negative limit means all of them."""
    found = marked.split(MATCH_MARK)[1::2]
    return found if limit < 0 else found[:limit]


def _fail(message: str) -> None:
    raise ValueError(message)


_QUANTITIES: dict[str, Callable[..., Any]] = {
    "quantity(string) Quantity": quantity,
    "@quantityAsWritten(string) Quantity": quantity_as_written,
    "isQuantity(string) bool": parses_with(quantity),
    "sign(Quantity) int": lambda value: _compare(value.nanos, 0),
    "Quantity.isInteger() bool": CelQuantity.is_integer,
    "Quantity.asInteger() int": CelQuantity.as_integer,
    "Quantity.asApproximateFloat() double": CelQuantity.as_float,
    "Quantity.add(Quantity) Quantity": CelQuantity.add,
    "Quantity.sub(Quantity) Quantity": CelQuantity.subtract,
    "Quantity.add(int) Quantity": lambda one, units: one.add(CelQuantity(units * NANO)),
    "Quantity.sub(int) Quantity": lambda one, units: one.subtract(CelQuantity(units * NANO)),
    **_comparison_methods("Quantity", attrgetter("nanos")),
}
_VERSIONS: dict[str, Callable[..., Any]] = {
    "semver(string) Semver": parse_semver,
    "semver(string, bool) Semver": parse_semver,
    "isSemver(string) bool": parses_with(parse_semver),
    "isSemver(string, bool) bool": parses_with(parse_semver),
    **{f"Semver.{part}() int": attrgetter(part) for part in ("major", "minor", "patch")},
    **_comparison_methods("Semver", lambda semver: semver.sort_key()),
}
_NETWORK: dict[str, Callable[..., Any]] = {
    "ip(string) IP": network.parse_ip,
    "isIP(string) bool": parses_with(network.parse_ip),
    "ip.isCanonical(string) bool": lambda text: str(network.parse_ip(text)) == text,
    "IP.family() int": attrgetter("version"),
    "IP.isUnspecified() bool": attrgetter("is_unspecified"),
    "IP.isLoopback() bool": attrgetter("is_loopback"),
    "IP.isLinkLocalUnicast() bool": attrgetter("is_link_local"),
    "IP.isLinkLocalMulticast() bool": network.is_link_local_multicast,
    "IP.isGlobalUnicast() bool": network.is_global_unicast,
    "@string(IP) string": str,
    "cidr(string) CIDR": network.parse_cidr,
    "isCIDR(string) bool": parses_with(network.parse_cidr),
    "CIDR.containsIP(IP) bool": lambda cidr, ip: ip in cidr.network,
    "CIDR.containsIP(string) bool": lambda cidr, text: network.parse_ip(text) in cidr.network,
    "CIDR.containsCIDR(CIDR) bool": network.contains_range,
    "CIDR.containsCIDR(string) bool": lambda cidr, text: network.contains_range(cidr, network.parse_cidr(text)),
    "CIDR.ip() IP": attrgetter("ip"),
    "CIDR.isMask() bool": lambda cidr: cidr.ip == cidr.network.network_address,
    "CIDR.masked() CIDR": attrgetter("network"),
    "CIDR.prefixLength() int": attrgetter("network.prefixlen"),
    "@string(CIDR) string": str,
    "url(string) URL": network.parse_url,
    "isURL(string) bool": parses_with(network.parse_url),
    "URL.getScheme() string": attrgetter("scheme"),
    "URL.getHost() string": attrgetter("host"),
    "URL.getHostname() string": attrgetter("hostname"),
    "URL.getPort() string": attrgetter("port"),
    "URL.getEscapedPath() string": network.Url.escaped_path,
    "URL.getQuery() map<string,list<string>>": network.Url.parameters,
}
_FORMATS: dict[str, Callable[..., Any]] = {
    **{f"format.{name}() NamedFormat": partial(str, name) for name in FORMATS},
    "@isFormat(string) bool": FORMATS.__contains__,
    "@format(string) NamedFormat": str,
    "@complaints(NamedFormat, string) list": format_errors,
}
_HELPERS: dict[str, Callable[..., Any]] = {
    "@isSorted(list) bool": lambda items: not any(one > other for one, other in pairwise(_require_ordered(items))),
    "@positionOfMin(list) int": lambda items: _position_of(min, items),
    "@positionOfMax(list) int": lambda items: _position_of(max, items),
    "@sum(list) dyn": _sum,
    "@merge(map, map) map": _merge,
    "@bounded(string) string": require_small_pattern,
    "@matches(string, int) list": _marked_matches,
    "@fail(string) dyn": _fail,
}

CALLBACKS = {
    parse_signature(text): function
    for table in (_QUANTITIES, _VERSIONS, _NETWORK, _FORMATS, _HELPERS)
    for text, function in table.items()
}

TEXT_TYPES: dict[str, Callable[[str], Any]] = {
    "Semver": parse_semver,
    "IP": ip_address,
    "CIDR": ip_interface,
    "URL": network.parse_url,
    "NamedFormat": str,
}
"""The types whose values are passed to and from the engine as text, each with the function that parses that text."""
