"""The named string formats of Kubernetes' CEL library, as in `format.dns1123Label().validate(name)`.

They accept the same strings as in Kubernetes, but the error messages are worded differently.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date

from moorage_server.plugins.dra.cel.network import parse_url

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_NAME = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"

FormatCheck = Callable[[str], bool]


def parses_with(parse: Callable[..., object]) -> Callable[..., bool]:
    """Turn a parser that raises ValueError into a function that says whether the input is valid."""

    def check(*args: object) -> bool:
        try:
            parse(*args)
        except ValueError:
            return False
        return True

    return check


def _matching(pattern: str, max_length: int | None = None) -> FormatCheck:
    return lambda text: (max_length is None or len(text) <= max_length) and bool(re.fullmatch(pattern, text))


def _prefix_of(check: FormatCheck) -> FormatCheck:
    """The check for a generateName prefix, which may end in a dash because a suffix will follow it."""
    return lambda text: check(text[:-2] + "a" if len(text) > 1 and text.endswith("-") else text)


_is_label = _matching(_LABEL, 63)
_is_subdomain = _matching(rf"{_LABEL}(?:\.{_LABEL})*", 253)
_is_rfc_1035_label = _matching(rf"(?=[a-z]){_LABEL}", 63)
_is_name = _matching(_NAME, 63)
# The time of an RFC 3339 timestamp in lower case, such as "23:59:01.5z" or "08:00:00+02:00".
_is_time = _matching(r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:.[0-9]+)?(?:z|[+-][0-9]{2}:[0-9]{2})")


def _is_qualified_name(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return _is_name(name) and (not slash or _is_subdomain(prefix))


def _is_date(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text)) and parses_with(date.fromisoformat)(text)


def _is_datetime(text: str) -> bool:
    day, _, time = text.lower().partition("t")
    return _is_date(day) and _is_time(time)


FORMATS: dict[str, FormatCheck] = {
    "dns1123Label": _is_label,
    "dns1123Subdomain": _is_subdomain,
    "dns1035Label": _is_rfc_1035_label,
    "dns1123LabelPrefix": _prefix_of(_is_label),
    "dns1123SubdomainPrefix": _prefix_of(_is_subdomain),
    "dns1035LabelPrefix": _prefix_of(_is_rfc_1035_label),
    "qualifiedName": _is_qualified_name,
    "labelValue": _matching(f"(?:{_NAME})?", 63),
    "uri": parses_with(parse_url),
    "uuid": _matching(f"{_HEX}{{8}}(?:-?{_HEX}{{4}}){{3}}-?{_HEX}{{12}}"),
    # Padded base64 that is not empty, such as "aGk=".
    "byte": _matching(f"(?:{_BASE64}{{4}})*{_BASE64}{{2}}(?:==|{_BASE64}=|{_BASE64}{{2}})"),
    "date": _is_date,
    "datetime": _is_datetime,
}


def format_errors(name: str, text: str) -> list[str]:
    return [] if FORMATS[name](text) else [f"does not have the format {name}"]
