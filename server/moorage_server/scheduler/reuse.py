"""Runs one placement as a step: a part of a request that is kept after a commit conflict that did not touch it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Set
from functools import partial
from typing import TypeVar, cast

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.avoided_devices import place_avoiding
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.scheduler.gang.report import GangPlacement
from moorage_server.scheduler.held_room import has_held_room, place_outside_held_room
from moorage_server.state.columns import Mask
from moorage_server.state.steps import Step, Steps

T = TypeVar("T")


def keep_or_place(pod: Pod, context: Context, considered: Mask | None, candidates: int) -> Decision:
    def decide() -> Decision:
        return place_avoiding(context, lambda: place(pod, context, considered, candidates), lambda each: [each])

    run = decide
    if has_held_room(context.state):
        run = partial(place_outside_held_room, (pod,), None, context, decide, lambda each: [each])
    if context.steps is None:
        return run()
    return _step(
        context.steps,
        context,
        pod.meta.key,
        run,
        lambda decision: decision.hold is not None,
    )


def keep_or_place_gang(gang: Group, context: Context, considered: Mask | None, candidates: int) -> GangPlacement:
    """A gang is one step. It also relies on whatever the request has read to find out who belongs to it."""

    def decide() -> GangPlacement:
        return place_avoiding(
            context, lambda: place_gang(gang, context, considered, candidates), lambda placed: placed.decisions.values()
        )

    run = decide
    if has_held_room(context.state):
        run = partial(
            place_outside_held_room, gang.all_pods, gang, context, decide, lambda each: each.decisions.values()
        )
    if context.steps is None:
        return run()
    return _step(
        context.steps,
        context,
        tuple(pod.meta.key for pod in gang.all_pods),
        run,
        lambda placed: bool(placed.decisions) and all(decision.hold for decision in placed.decisions.values()),
        context.reads,
    )


def _step(
    steps: Steps,
    context: Context,
    name: Hashable,
    decide: Callable[[], T],
    all_placed: Callable[[T], bool],
    shared_reads: Set[str] = frozenset(),
) -> T:
    if kept := steps.keep(name):
        return cast(T, kept.result)
    request_reads, context.reads = context.reads, set()
    try:
        with context.state.fork() as fork:
            result = decide()
            fork.keep()
            steps.add(Step(name, result, fork.changes(), context.reads, shared_reads, all_placed(result)))
    finally:
        context.reads = request_reads
    return result
