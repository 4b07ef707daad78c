"""Applies the changes that a demand's `what_if` lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import TypeVar

from moorage_server.model.changes import Change, ChangeKind
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.plugins.base import Context
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import with_pending_members
from moorage_server.scheduler.what_if.claims import claim_edits
from moorage_server.scheduler.what_if.gangs import gang_changes
from moorage_server.scheduler.what_if.pods import lower_requests, removed_rules, tolerations
from moorage_server.scheduler.what_if.quota import more_quota
from moorage_server.scheduler.what_if.relaxation import Relaxation
from moorage_server.state.transaction import Transaction

T = TypeVar("T")

_MAX_SUBJECTS_SHOWN = 8


def request_relaxations(demand: Demand, context: Context) -> list[Relaxation]:
    """All that can be changed about the demand itself, in an order in which the changes can be made one by one."""
    finders = (gang_changes, lower_requests, claim_edits, tolerations, removed_rules)
    return [each for find in finders for each in find(demand, context)]


def with_changes(demand: Demand, operation: Callable[[Transaction], T]) -> Callable[[Transaction], T]:
    """The operation, run on a fork with the changes made. It refers to `demand`, so that is changed in place."""

    def run(transaction: Transaction) -> T:
        context, original = Context(transaction.state, transaction.budget, supplied=demand.supplied), replace(demand)
        with transaction.state.fork():
            changed = with_pending_members(demand, context)
            for change in demand.what_if:
                changed = _apply(change, changed, replace(context, supplied=changed.supplied))
            try:
                _copy_into(demand, changed)
                return operation(transaction)
            finally:
                # The operation may have to start again on another replica.
                _copy_into(demand, original)

    return run


def _apply(change: Change, demand: Demand, context: Context) -> Demand:
    found: Iterable[Relaxation] = (more_quota if change.kind is ChangeKind.QUOTA else request_relaxations)(
        demand, context
    )
    by_subject = {each.subject: each for each in found if each.kind is change.kind}
    try:
        if (relaxation := by_subject.get(change.subject)) is None:
            subjects = ", ".join(subject or "no subject" for subject in list(by_subject)[:_MAX_SUBJECTS_SHOWN])
            fix = f"use {subjects}" if by_subject else "leave it out"
            raise InvalidInput("subject", "it would change nothing about these pods", fix)
        relaxation.check(change.value)
        return relaxation.apply(change.value, demand, context)
    except InvalidInput as error:
        field = ": ".join(filter(None, (error.subject, error.field)))
        raise InvalidInput(field, error.problem, error.fix, f"what-if {quote(str(change))}") from None


def _copy_into(target: Demand, source: Demand) -> None:
    for field in fields(Demand):
        setattr(target, field.name, getattr(source, field.name))
