"""Reads the values of a pod's labels and annotations, with errors that name the pod and the key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.names import LABEL_KEY
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod

T = TypeVar("T")


def malformed(pod: Pod, annotation: str, problem: str, fix: str) -> InvalidInput:
    return InvalidInput(f"annotation {annotation}", problem, fix, f"Pod {pod.meta.key}")


def whole_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) <= 9 else None


def count(pod: Pod, annotation: str, low: int = 1, default: int | None = None) -> int:
    """A number of pods. It is required unless there is a default."""
    text = pod.meta.annotations.get(annotation)
    number = default if text is None else whole_number(text)
    if number is None or (text is not None and number < low):
        problem = "is missing" if text is None else f"{quote(text)} is not a number of pods"
        raise malformed(pod, annotation, problem, 'write one such as "8"')
    return number


def level(pod: Pod, annotation: str) -> str:
    """The node label that an annotation names. Empty if it is absent."""
    text = pod.meta.annotations.get(annotation)
    if text is not None and not LABEL_KEY.matches(text):
        raise malformed(pod, annotation, f"{quote(text)} is not a node label's key", LABEL_KEY.fix)
    return text or ""


def json_list(pod: Pod, annotation: str, limit: int, read: Callable[[Fields], T]) -> list[T]:
    """The entries of an annotation that is a JSON list of objects."""
    try:
        entries = msgspec.json.decode(pod.meta.annotations[annotation], type=list[dict[str, object]])
    except (msgspec.DecodeError, RecursionError) as error:
        raise malformed(pod, annotation, f"cannot be read: {error}", "write a JSON list of objects") from None
    if not 1 <= len(entries) <= limit:
        raise malformed(pod, annotation, f"has {len(entries):,} entries", f"give 1 to {limit}")
    try:
        return [read(Fields(entry, None, f"annotation {annotation}", index)) for index, entry in enumerate(entries)]
    except InvalidInput as error:
        raise error.about(f"Pod {pod.meta.key}") from None


def agreeing(pods: Sequence[Pod], *annotations: str) -> Pod:
    """The first of the pods, which must all have the same values of these annotations."""
    first = pods[0]
    for key in annotations:
        value = first.meta.annotations.get(key)
        if other := next((pod for pod in pods if pod.meta.annotations.get(key) != value), None):
            own, others = (
                "absent" if each is None else quote(each) for each in (other.meta.annotations.get(key), value)
            )
            raise malformed(other, key, f"is {own}, but on {first.meta.key} it is {others}", "make them equal")
    return first
