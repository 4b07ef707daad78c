"""What Kubernetes knows about labels: their syntax, the well-known keys, and their older spellings."""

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
"""Labels that a new node gets whether or not its template mentions them."""

_CURRENT_SPELLING = {
    "beta.kubernetes.io/arch": "kubernetes.io/arch",
    "beta.kubernetes.io/instance-type": "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/os": "kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
}

_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_DOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LONGEST_DOMAIN = 253
_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,19})")
_LEAST_LIKENESS = 0.75

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def parse_int64(text: str) -> int | None:
    """As Go's strconv.ParseInt in base 10. Python's int would also take spaces, underscores and other scripts."""
    match = _INTEGER.fullmatch(text)
    if match is None:
        return None
    number = int(match[1] + match[2])
    return number if INT64_MIN <= number <= INT64_MAX else None


def is_label_key(text: str) -> bool:
    domain, slash, name = text.rpartition("/")
    if slash and (len(domain) > _LONGEST_DOMAIN or not _DOMAIN.fullmatch(domain)):
        return False
    return _NAME.fullmatch(name) is not None


def is_label_value(text: str) -> bool:
    return not text or _NAME.fullmatch(text) is not None


def normalise_label(key: str) -> str:
    """The current spelling of a key. Only for node templates: on a real node the two spellings are separate labels."""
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
    alike = [other for other in candidates if _likeness(name, _name_of(other)) >= _LEAST_LIKENESS]
    return max(alike, key=lambda other: (_name_of(other) == name, _likeness(key, other)), default=None)


def _name_of(key: str) -> str:
    return key.rpartition("/")[2].lower()


def _likeness(one: str, other: str) -> float:
    longest = _LONGEST_DOMAIN + 64
    return difflib.SequenceMatcher(None, one[:longest], other[:longest]).ratio()
