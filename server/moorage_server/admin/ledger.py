"""Adds up what is taken of everything that has a limit, and says whose doing an excess is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from moorage_server.admin.findings import Finding, Kind

_NAMED_TAKERS = 10


class Standing(Enum):
    OBSERVED = auto()
    PROMISED = auto()
    DISPLACED = auto()
    VICTIM = auto()
    """A nominated hold counts on its going."""


class Taker(NamedTuple):
    name: str
    standing: Standing


class _Entry(NamedTuple):
    taker: Taker
    amount: int
    use: Hashable


@dataclass(slots=True)
class _Account:
    limit: int
    show: Callable[[int], str]
    entries: list[_Entry] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def take(
        self,
        subject: str,
        taker: Taker,
        amount: int = 1,
        *,
        limit: int = 1,
        use: Hashable = None,
        show: Callable[[int], str] = str,
    ) -> None:
        """Takers that name the same `use` share it, as the holders of one claim do, so it counts once."""
        if amount > 0:
            account = self._accounts.get(subject) or self._accounts.setdefault(subject, _Account(limit, show))
            account.entries.append(_Entry(taker, amount, taker.name if use is None else use))

    def excesses(self) -> Iterator[Finding]:
        for subject, account in self._accounts.items():
            if (total := _total(account.entries)) > account.limit:
                names = sorted({entry.taker.name for entry in account.entries})
                takers = ", ".join(names[:_NAMED_TAKERS])
                takers += f" and {len(names) - _NAMED_TAKERS} more" * (len(names) > _NAMED_TAKERS)
                message = f"{account.show(total)} taken of {account.show(account.limit)}, by {takers}"
                yield Finding(_cause(account), subject, message)


def _cause(account: _Account) -> Kind:
    def total(*standings: Standing) -> int:
        return _total(entry for entry in account.entries if entry.taker.standing in standings)

    # When observation leaves a hold too little, the same commit must displace it.
    if total(Standing.OBSERVED, Standing.PROMISED) > max(account.limit, total(Standing.OBSERVED)):
        return Kind.PROMISED_TWICE
    if total(Standing.OBSERVED) > account.limit:
        return Kind.OBSERVED_OVERFILL
    return Kind.DISPLACED if total(Standing.DISPLACED) else Kind.NOMINATED


def _total(entries: Iterable[_Entry]) -> int:
    uses: dict[Hashable, int] = {}
    for entry in entries:
        uses[entry.use] = max(entry.amount, uses.get(entry.use, 0))
    return sum(uses.values())
