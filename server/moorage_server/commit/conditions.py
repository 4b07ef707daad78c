"""Turns a transaction's changes into a commit, with the conditions on which the store may accept it."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from moorage_server.scheduler.hints.hint import encode
from moorage_server.scheduler.hints.writing import hint_of
from moorage_server.state import codec
from moorage_server.state.records import Change, Record, Reservation
from moorage_server.state.transaction import Transaction
from moorage_server.state.write_set import write_set_of
from moorage_store import Commit


def commit_of(changes: Sequence[Change], transaction: Transaction, *, urgent: bool) -> Commit:
    """The changes must be in the transaction's state. An urgent commit is a lease call's, or one that ends leases."""
    write_set = write_set_of(changes, transaction.state)
    return Commit(
        transaction.base,
        transaction.identity,
        {key: None if record is None else codec.encode(record) for key, _, record in changes},
        reads=() if transaction.only_at_base else write_set.checked | transaction.reads,
        write_set=write_set.checked | write_set.announced,
        exclusive=transaction.exclusive or transaction.only_at_base,
        tolerates_urgent=not transaction.only_at_base,
        urgent=urgent,
        renewal=urgent and all(_is_renewal(old, new) for _, old, new in changes),
        ignores_renewals=not (urgent or transaction.only_at_base)
        and not any(_keeps_deadline(old, new) for _, old, new in changes),
        not_before=transaction.not_before,
        not_after=transaction.not_after,
        frees=urgent,
        note=encode(hint_of(changes, transaction.state).including(transaction.hints)),
    )


def _is_renewal(old: Record | None, new: Record | None) -> bool:
    if not (isinstance(old, Reservation) and isinstance(new, Reservation)):
        return False
    return new.deadline >= old.deadline and replace(old, deadline=new.deadline, revision=new.revision) == new


def _keeps_deadline(old: Record | None, new: Record | None) -> bool:
    """Whether a change rewrites a reservation that goes on, and so would undo a renewal that it had not seen."""
    return old is not None and isinstance(new, Reservation) and not new.end_cause
