"""First-fit decreasing. It is quick and often good, so it gives the linear program its start and a cost to beat."""

from __future__ import annotations

import numpy as np

from moorage_server.model.budget import Budget
from moorage_server.planning.scale_up.problem import SLACK, Counts, Load, Problem


def first_fit(problem: Problem, counts: Counts, budget: Budget) -> list[Load]:
    """A pod that fits no open node opens one of the offer on which its own part costs the least."""
    rates = np.where(problem.allowed, problem.need.max(axis=0) * problem.price[:, None], np.inf)
    devices = (problem.takes * problem.share).max(axis=0)
    spare, opened = problem.limits.copy(), 0
    offers, room = np.zeros(counts.sum(), np.int64), np.ones((len(problem.need), counts.sum()))
    held: list[list[int]] = []
    rooms: list[list[float]] = []

    def fill_up(node: int, shape: int, most: int) -> int:
        offer, taken = offers.item(node), 0
        need = problem.need[:, offer, shape]
        while taken < most and (need <= room[:, node] + SLACK).all():
            if (left := problem.shared_out(offer, (shape,), rooms[node])) is None:
                break
            room[:, node] -= need
            rooms[node], taken = left, taken + 1
        held[node] += [shape] * taken
        return taken

    for shape in np.lexsort((-rates.min(axis=0), -devices, -problem.rank)).tolist():
        budget.next_search()
        waiting = counts.item(shape)
        for node in np.flatnonzero((problem.need[:, offers[:opened], shape] <= room[:, :opened] + SLACK).all(axis=0)):
            if not (waiting := waiting - fill_up(int(node), shape, waiting)):
                break
        while waiting and np.isfinite(usable := np.where(spare[problem.family] > 0, rates[:, shape], np.inf)).any():
            offers[opened] = offer = int(usable.argmin())
            spare[problem.family[offer]] -= 1
            held.append([])
            rooms.append(problem.empty_devices(offer))
            waiting -= max(fill_up(opened, shape, waiting), 1)
            opened += 1
    return [Load(offers.item(node), tuple(shapes)) for node, shapes in enumerate(held) if shapes]
