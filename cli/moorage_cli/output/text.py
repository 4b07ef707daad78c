"""Values as people read them."""

from __future__ import annotations

from collections.abc import Sequence

_BINARY = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def safe(text: str) -> str:
    """Spells out control and formatting characters, so that nobody's text can steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def amount(resource: str, number: int) -> str:
    """CPU comes in thousandths. Bytes that are not a whole number of their unit are rounded to a tenth of it."""
    if resource == "cpu":
        return f"{number}m" if number % 1000 else str(number // 1000)
    if not (resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")) or abs(number) < 1024:
        return str(number)
    power = (abs(number).bit_length() - 1) // 10
    whole, rest = divmod(number, 1024**power)
    return f"{f'{number / 1024**power:.1f}' if rest else whole}{_BINARY[power - 1]}"


def span(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [f"{number}{unit}" for number, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if number]
    return "".join(parts) or "0s"
