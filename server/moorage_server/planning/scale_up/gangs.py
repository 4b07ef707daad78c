"""Room for a gang. Each domain in which nodes can be added is tried, and Reserve's own search has the last word."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import Draft, Gang
from moorage_server.planning.scale_up.growth import Scope, buy, settle
from moorage_server.planning.scale_up.templates import HOSTNAME
from moorage_server.plugins.base import Context
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.spec import groups_among, of_demand
from moorage_server.state.records import Outcome

_MOST_DOMAINS = 32
_SPARE_NODES = 4


def split_gangs(demand: Demand, context: Context) -> tuple[list[Gang], list[Pod]]:
    """The gangs, and the pods that are in none."""
    state = context.state

    def gang(pods: Sequence[Pod], key: str) -> Gang:
        waiting = [pod for pod in pods if not is_placed(state, pod.meta.key, pod.meta.uid)]
        return Gang(replace(demand, pods=pods), key, waiting)

    if demand.gang is not None:
        terms = of_demand(demand.gang, demand.pods, context)
        keys = (each.topology_key for each in (terms, *terms.parts) if each.topology_key)
        return [gang(demand.pods, next(keys, ""))], []
    groups = groups_among(demand.pods, context)
    members = {pod.meta.key for _, pods in groups for pod in pods}
    singles = [pod for pod in demand.pods if pod.meta.key not in members]
    return [gang(pods, group.topology_key) for group, pods in groups], singles


def place_whole(draft: Draft, gang: Gang, nodes: Iterable[str] | None = None) -> bool:
    """Places every member, or none."""
    mark = draft.mark()
    decisions = draft.place_gang(gang, nodes).decisions
    if all(each.outcome in (Outcome.PLACED, Outcome.ALREADY_PLACED) for each in decisions):
        return True
    draft.undo(mark)
    draft.unjudged.update((each.key, each) for each in decisions if each.outcome is Outcome.ERROR)
    return False


def cover(draft: Draft, gang: Gang) -> None:
    """Places as many members as can be, for the least. A gang that cannot reach its minimum adds no node."""
    if draft.nodes and place_whole(draft, gang):
        return
    mark, results = draft.mark(), []
    attempts: list[Callable[[], object]] = [partial(draft.place_gang, gang), *_attempts(draft, gang)]
    for attempt in attempts:
        draft.undo(mark)
        attempt()
        results.append(draft.score())
    if (best := results.index(min(results))) < len(attempts) - 1:
        draft.undo(mark)
        attempts[best]()


def _attempts(draft: Draft, gang: Gang) -> Iterator[Callable[[], object]]:
    catalogue, key = draft.catalogue, gang.topology_key
    problem, shapes = catalogue.problem, [draft.shapes[pod.meta.key].index for pod in gang.waiting]
    usable = catalogue.allowed[:, shapes].any(axis=1) & (draft.spare()[problem.family] > 0)
    usable[len(catalogue.designs) :] = False
    offers = sorted(usable.nonzero()[0].tolist(), key=problem.price.item)
    if not key:
        yield partial(_within, draft, gang, Scope(usable))
    elif key == HOSTNAME:
        roomy = (problem.need[:, :, shapes].sum(axis=2) <= 1.001).all(axis=0)
        for offer in sorted(offers, key=lambda offer: not roomy[offer])[:_MOST_DOMAINS]:
            yield partial(_on_one_node, draft, gang, offer)
    else:
        values = [design.labels.get(key) for design in catalogue.designs] + [None] * len(catalogue.standing)
        for value in list(dict.fromkeys(values[offer] for offer in offers))[:_MOST_DOMAINS]:
            if value is not None:
                inside = partial(draft.context.state.masks.label_equals, key, value)
                yield partial(
                    _within, draft, gang, Scope(usable & np.array([each == value for each in values]), inside)
                )


def _on_one_node(draft: Draft, gang: Gang, offer: int) -> None:
    mark = draft.mark()
    draft.place_gang(gang, [draft.add(offer)])
    if len(draft.steps) == mark.steps:
        draft.undo(mark)


def _within(draft: Draft, gang: Gang, scope: Scope) -> None:
    """Finds nodes for the members as if they were on their own, and then offers those nodes to the gang."""
    start = draft.mark()
    left = draft.place_each(sorted(gang.waiting, key=lambda pod: -draft.worth_of(pod)), scope.nodes())
    settle(draft, buy(draft, left, scope), scope)
    homes = [decision.node for step in draft.steps[start.steps :] for decision in step.placed]
    added = {node.name: node.offer for node in draft.nodes[start.nodes :]}
    draft.undo(start)
    names = [draft.add(added[name]) if name in added else name for name in dict.fromkeys(homes)]
    largest = max(added.values(), key=draft.catalogue.problem.price.item, default=None)
    for spares in range(_SPARE_NODES + 1):
        mark = draft.mark()
        fitted = sum(decision.hold is not None for decision in draft.place_gang(gang, names).decisions)
        # Reserve may not find so tight a packing. Then it is given more room.
        too_few = len(homes) < len(gang.waiting) and not fitted
        if fitted >= len(homes) or too_few or largest is None or spares == _SPARE_NODES:
            break
        if draft.spare()[draft.catalogue.problem.family[largest]] <= 0:
            break
        draft.undo(mark)
        names.append(draft.add(largest))
    if not fitted:
        draft.undo(start)
