"""How a search learns that it must stop, without reading a clock itself."""

from __future__ import annotations


class OutOfTime(Exception):
    """A search stopped before it knew the answer. This never means "does not fit"."""


class Budget:
    """The time that a request may search for. This base has no limit."""

    def check(self) -> None:
        """Raise OutOfTime once the time is spent. Call it at least once a millisecond."""

    def next_search(self) -> None:
        """Work starts on another pod or gang, which has a limit of its own."""
