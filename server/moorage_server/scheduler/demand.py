"""Checks that need more than the manifest reader knows, and the demand that a request's objects make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from moorage_server.manifests import Skipped
from moorage_server.model.base import KubeObject, Value
from moorage_server.model.claims import DeviceResult, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet, Namespace, PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.policy import Policy
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.registry import PLUGINS

LONGEST_ID = 512
PLAIN_TEXT = f"use up to {LONGEST_ID} printable characters"

_SUPPLIABLE = (
    ResourceClaim,
    ResourceClaimTemplate,
    PersistentVolumeClaim,
    PodGroup,
    Namespace,
    PriorityClass,
    RuntimeClass,
)


class Gang(Value, frozen=True):
    topology_key: str = ""
    min_count: int = 0
    """Zero: all."""
    join: str = ""
    """The id of the reservation whose domain the pods must share."""


@dataclass(slots=True)
class Demand:
    pods: Sequence[Pod]
    supplied: Mapping[tuple[str, str], KubeObject] = field(default_factory=dict)
    skipped: Sequence[KubeObject | Skipped] = ()
    nodes: frozenset[str] | None = None
    policy: Policy = Policy.SPREAD
    gang: Gang | None = None
    chosen: Mapping[tuple[str, str], tuple[DeviceResult, ...]] = field(default_factory=dict)


def demand_of(objects: Iterable[KubeObject | Skipped]) -> Demand:
    pods: dict[str, Pod] = {}
    supplied: dict[tuple[str, str], KubeObject] = {}
    skipped: list[KubeObject | Skipped] = []
    for obj in objects:
        if isinstance(obj, Pod):
            if pods.setdefault(obj.meta.key, obj) is not obj:
                raise InvalidInput("metadata.name", "the demand names this pod twice", "rename one", _subject(obj))
            _validate(obj)
        elif isinstance(obj, _SUPPLIABLE):
            _validate(obj)
            first = supplied.setdefault((obj.kind, obj.meta.key), obj)
            if getattr(first, "spec", None) != getattr(obj, "spec", None):
                raise InvalidInput("spec", "the demand has it twice, with different specs", "keep one", _subject(obj))
        elif isinstance(obj, DaemonSet):
            fix = "give one of its pods, or Apply it so that plans count it"
            raise InvalidInput("kind", "a DaemonSet does not stand for a fixed set of pods", fix, _subject(obj))
        else:
            skipped.append(obj)
    return Demand(list(pods.values()), supplied, skipped)


def validate(obj: KubeObject) -> None:
    """Refuse an observed object that a plugin cannot read. A bound pod is a fact, so it is always accepted."""
    if isinstance(obj, Pod) and obj.node:
        _validate_uid(obj)
    else:
        _validate(obj)


def is_plain(text: str) -> bool:
    """Whether a caller's text can be part of a record's key."""
    return len(text) <= LONGEST_ID and text.isprintable()


def _validate(obj: KubeObject) -> None:
    _validate_uid(obj)
    try:
        for plugin in PLUGINS:
            plugin.validate(obj)
    except InvalidInput as error:
        raise error.about(_subject(obj)) from None


def _validate_uid(obj: KubeObject) -> None:
    if not is_plain(obj.meta.uid):
        raise InvalidInput("metadata.uid", f"{quote(obj.meta.uid)} is not a UID", PLAIN_TEXT, _subject(obj))


def _subject(obj: KubeObject) -> str:
    return f"{obj.kind} {obj.meta.key}"
