"""Formats single values for people: counts, lists of names, resource quantities and durations."""

from __future__ import annotations

from collections.abc import Sequence

_BINARY_SUFFIXES = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_SINGULAR_VERBS = {"have": "has", "are": "is", "do": "does", "lack": "lacks", "fail": "fails"}


def escape_unprintable(text: str) -> str:
    """Escapes control and formatting characters, so that user text cannot control a terminal or fake a line."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def pluralize(count: int, noun: str) -> str:
    """A count with its noun: "1 pod", "2,000 pods"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_list(names: Sequence[str], limit: int = 6) -> str:
    """The first few names: "a, b, c and 4 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def format_devices(amount: float) -> str:
    """A number of devices. It is fractional if pods use only part of a device."""
    return f"{amount:,.2f}".rstrip("0").rstrip(".")


def format_quantity(resource: str, number: int) -> str:
    """An amount of a resource, given in millicores for CPU and in bytes for memory, as "1500m" or "1.5Gi"."""
    if resource == "cpu":
        return f"{number}m" if number % 1000 else str(number // 1000)
    if not (resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")) or abs(number) < 1024:
        return str(number)
    # The largest power of 1024 in the number. Each takes ten bits.
    power = (abs(number).bit_length() - 1) // 10
    whole, rest = divmod(number, 1024**power)
    suffix = _BINARY_SUFFIXES[power - 1]
    return f"{number / 1024**power:.1f}{suffix}" if rest else f"{whole}{suffix}"


def format_duration(seconds: float) -> str:
    """A duration as kubectl writes it: "1h30m"."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [f"{number}{unit}" for number, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if number]
    return "".join(parts) or "0s"


def format_age(seconds: float) -> str:
    """An age in its two largest units: "3d4h", "5h12m" or "40s"."""
    minutes, hours = max(int(seconds), 0) // 60, max(int(seconds), 0) // 3600
    if hours >= 24:
        return f"{hours // 24}d" + (f"{hours % 24}h" if hours % 24 and hours < 240 else "")
    return format_duration(minutes * 60 if minutes else max(int(seconds), 0))


def reason_for_node_count(nodes: int, message: str) -> str:
    """A reason's message, such as "have too little memory", with its verb in the singular if it is about one node.

    The API has only the plural form, so this depends on the server's wording. An unknown verb is left as it is.
    `test_a_pending_pod_gets_the_funnel_and_the_nearest_misses` checks both forms.
    """
    if nodes != 1:
        return message
    verb, space, rest = message.partition(" ")
    return _SINGULAR_VERBS.get(verb, verb) + space + rest
