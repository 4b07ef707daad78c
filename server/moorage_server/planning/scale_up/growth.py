"""Adding nodes to a draft for pods that do not fit it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import Draft
from moorage_server.planning.scale_up.node_mix import cheapest_mix
from moorage_server.planning.scale_up.problem import BARRED, SLACK, Counts, fill
from moorage_server.planning.scale_up.shapes import Shape
from moorage_server.planning.scale_up.upcoming import is_blank
from moorage_server.state.columns import Mask

_FIRST = 1e6
"""Makes a fill start with the pod that the node is for."""


@dataclass(frozen=True, slots=True)
class Scope:
    """Where some pods may go."""

    offers: Mask
    nodes: Callable[[], Mask | None] = lambda: None
    """Asked anew each time, since nodes come and go. None: all."""


def everywhere(draft: Draft) -> Scope:
    return Scope(np.ones(len(draft.catalogue.allowed), np.bool_))


def buy(draft: Draft, pods: Sequence[Pod], scope: Scope) -> list[Pod]:
    """Adds the cheapest mix of nodes that the model finds. Gives the pods that it left out, or the rules refuse."""
    catalogue, table = draft.catalogue, draft.context.state.nodes
    designs, waiting = len(catalogue.designs), defaultdict(list)
    for pod in reversed(pods):
        if pod.meta.key not in draft.unjudged:
            waiting[draft.shapes[pod.meta.key].index].append(pod)
    blank = [[name for name in names if is_blank(table.by_name[name])] for names in catalogue.standing]
    limits = draft.spare()
    limits[len(limits) - len(blank) :] = [len(names) for names in blank]
    need = np.where(scope.offers[:, None], catalogue.problem.need, BARRED)
    counts = draft.counts(pod for listed in waiting.values() for pod in listed)
    loads = cheapest_mix(replace(catalogue.problem, need=need, limits=limits), counts, draft.context.budget)
    loads.sort(key=lambda load: load.offer)
    # All the nodes first: each new one makes the rules work their masks out again.
    names = [draft.add(offer) if offer < designs else blank[offer - designs].pop(0) for offer, _ in loads]
    placed = set()
    for name, load in zip(names, loads, strict=True):
        only = table.named((name,))
        placed |= {pod.meta.key for pod in (waiting[shape].pop() for shape in load.shapes) if draft.place(pod, only)}
    return [pod for pod in pods if pod.meta.key not in placed]


def settle(draft: Draft, pods: Sequence[Pod], scope: Scope) -> list[Pod]:
    """Places pods one by one, adding a node whenever the rules take a pod on it and on no other. Gives the rest."""
    while True:
        left, hopeless, counts = [], set[Shape](), draft.counts(pods)
        for pod in pods:
            shape = draft.shapes[pod.meta.key]
            if shape in hopeless or (draft.place_each([pod], scope.nodes()) and not _open(draft, pod, counts, scope)):
                left.append(pod)
                if pod.meta.key not in draft.unjudged:
                    hopeless.add(shape)
            counts[shape.index] -= 1
        # A pod may have been waiting for one that came after it.
        if len(left) in (0, len(pods)):
            return left
        pods = left


def _open(draft: Draft, pod: Pod, counts: Counts, scope: Scope) -> bool:
    """Tries first the offers that give the most for their price to this pod and those still to come."""
    catalogue, shape = draft.catalogue, draft.shapes[pod.meta.key].index
    problem = catalogue.problem
    usable = scope.offers & catalogue.allowed[:, shape] & (draft.spare()[problem.family] > 0)
    offers = usable[: len(catalogue.designs)].nonzero()[0]
    values = np.tile(catalogue.worth, (len(offers), 1))
    values[:, shape] = _FIRST * catalogue.worth.max()
    loads = fill(problem, offers, values, counts, np.ones(len(offers)))
    loads.sort(key=lambda load: problem.price[load.offer] / (catalogue.worth[list(load.shapes)].sum() + SLACK))
    for load in loads:
        if pod.meta.key in draft.unjudged:
            break
        mark = draft.mark()
        if draft.place_on(pod, draft.add(load.offer)):
            return True
        draft.undo(mark)
    return False
