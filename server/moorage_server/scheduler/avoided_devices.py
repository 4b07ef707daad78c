"""Keeps a pod or gang off the devices that a request wants avoided, unless it fits nowhere without them.

A hold is the record that keeps a placed pod's node and devices. Changes inside `state.fork()` are undone unless kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.scheduler.decision import Decision
from moorage_server.state.records import Hold

T = TypeVar("T")


def place_avoiding(context: Context, place: Callable[[], T], decisions_of: Callable[[T], Iterable[Decision]]) -> T:
    """Run `place`, which leaves its holds in the state. A refusal is always explained with every device counted."""
    if not context.avoided_devices:
        return place()
    state = context.state

    def holds_of(result: T) -> list[Hold]:
        return [decision.hold for decision in decisions_of(result) if decision.hold]

    # Hiding devices rebuilds their pools, and few placements would choose one of them, so this tries without first.
    with state.fork() as fork:
        first = place()
        if not any(_takes_avoided_device(hold, context) for hold in holds_of(first)):
            fork.keep()
            return first
        first_changes = list(fork.changes())
    with state.index(DeviceIndex).hiding(context.avoided_devices), state.fork() as fork:
        second = place()
        if len(holds_of(second)) >= len(holds_of(first)):
            fork.keep()
            return second
    for key, _, record in first_changes:
        state.put(key, record)
    return first


def _takes_avoided_device(hold: Hold, context: Context) -> bool:
    return any(
        (result.driver, result.pool, result.device) in context.avoided_devices
        for claim in hold.claims
        if claim.reserves_devices
        for result in claim.allocation.results
    )
