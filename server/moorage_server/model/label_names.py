"""Label keys and values: their syntax, the well-known keys and their beta spellings, and suggestions for typos."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

WELL_KNOWN_LABELS = frozenset(
    {
        "karpenter.sh/capacity-type",
        "karpenter.sh/nodepool",
        "karpenter.sh/provisioner-name",
        "kubernetes.io/arch",
        "kubernetes.io/os",
        "node.kubernetes.io/instance-type",
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/zone",
    }
)
"""Labels that a node gets when an autoscaler creates it, whether or not its node template mentions them."""

_CURRENT_SPELLING = {
    "beta.kubernetes.io/arch": "kubernetes.io/arch",
    "beta.kubernetes.io/instance-type": "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/os": "kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
}

# Regular expressions for Kubernetes' name syntax. `manifests.names` builds on them too.
DNS_LABEL_PATTERN = r"[a-z0-9][-a-z0-9]*+(?<!-)"
SUBDOMAIN_PATTERN = rf"{DNS_LABEL_PATTERN}(?:\.{DNS_LABEL_PATTERN})*+"
_NAME_PATTERN = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY_PATTERN = rf"(?:(?=[^/]{{1,253}}/){SUBDOMAIN_PATTERN}/)?{_NAME_PATTERN}"
LABEL_VALUE_PATTERN = rf"(?:{_NAME_PATTERN})?"

_LABEL_KEY = re.compile(LABEL_KEY_PATTERN)
_LABEL_VALUE = re.compile(LABEL_VALUE_PATTERN)
_MAX_KEY_LENGTH = 253 + 1 + 63
_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,19})")
_MIN_SIMILARITY = 0.75

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def parse_int64(text: str) -> int | None:
    """Parse as Go's strconv.ParseInt does in base 10, or return None.

    Python's `int` would also accept spaces, underscores and non-ASCII digits.
    """
    match = _INTEGER.fullmatch(text)
    if match is None:
        return None
    number = int(match[1] + match[2])
    return number if INT64_MIN <= number <= INT64_MAX else None


def is_label_key(text: str) -> bool:
    return _LABEL_KEY.fullmatch(text) is not None


def is_label_value(text: str) -> bool:
    return _LABEL_VALUE.fullmatch(text) is not None


def normalise_label(key: str) -> str:
    """Replace a deprecated beta key with the current one.

    Use this only for node templates, because on a real node the two spellings are separate labels.
    """
    return _CURRENT_SPELLING.get(key, key)


def suggest_label(key: str, known: Iterable[str]) -> str | None:
    """The known key that `key` was probably meant to be. None if it is known itself, or nothing is close."""
    candidates = sorted(set(known))
    if key in candidates:
        return None
    if normalise_label(key) in candidates:
        return normalise_label(key)
    # Names are compared without their domains, or every key under kubernetes.io would look like every other.
    name = _name_of(key)
    similar = [other for other in candidates if _similarity(name, _name_of(other)) >= _MIN_SIMILARITY]
    return max(similar, key=lambda other: (_name_of(other) == name, _similarity(key, other)), default=None)


def _name_of(key: str) -> str:
    return key.rpartition("/")[2].lower()


def _similarity(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one[:_MAX_KEY_LENGTH], other[:_MAX_KEY_LENGTH]).ratio()
