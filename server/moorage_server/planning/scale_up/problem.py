"""Scale-up as vector bin packing: shapes of pods, and offers of nodes whose every dimension has a size of one.

The model is optimistic. What it rules out cannot fit, but only the real rules can say that something does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Counts = NDArray[np.int64]

SLACK = 1e-9
BARRED = 2.0
"""What a shape needs of every dimension of an offer that cannot take it."""


class Load(NamedTuple):
    """One node: its offer, and its pods' shapes in the order in which they take devices."""

    offer: int
    shapes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Problem:
    need: Reals
    """By dimension, offer and shape."""
    takes: Counts
    """By offer and shape: how many shareable devices a pod takes a share of."""
    share: Reals
    """By offer and shape: how much of each."""
    devices: Counts
    """How many shareable devices each offer has."""
    price: Reals
    family: Counts
    """For each offer, which of `limits` it counts against."""
    limits: Reals
    rank: Counts
    """For each shape. Where the limits leave too little room, higher ranks get it."""

    @property
    def allowed(self) -> NDArray[np.bool_]:
        """By offer and shape."""
        allowed: NDArray[np.bool_] = self.need[0] < BARRED
        return allowed

    def of_shapes(self, shapes: Counts) -> Problem:
        need, takes, share = self.need[:, :, shapes], self.takes[:, shapes], self.share[:, shapes]
        return replace(self, need=need, takes=takes, share=share, rank=self.rank[shapes])

    def worth(self) -> Reals:
        """A first guess at what each shape costs: the part that it fills of the offer that suits it best."""
        size = (self.need.max(axis=0) + self.need.mean(axis=0)) / 2
        cost = np.where(self.allowed, size * self.price[:, None], np.inf).min(axis=0, initial=np.inf)
        return np.where(np.isfinite(cost), np.maximum(cost, SLACK), 0)

    def empty_devices(self, offer: int) -> list[float]:
        return [1.0] * self.devices.item(offer)

    def shared_out(self, offer: int, shapes: Sequence[int], rooms: list[float]) -> list[float] | None:
        """The devices' room once each pod has taken the fullest ones that serve, as the packing policy does."""
        for shape in shapes:
            if takes := self.takes.item(offer, shape):
                share, rooms = self.share.item(offer, shape), sorted(rooms)
                first = next((index for index, room in enumerate(rooms) if room + SLACK >= share), len(rooms))
                if first + takes > len(rooms):
                    return None
                rooms[first : first + takes] = [room - share for room in rooms[first : first + takes]]
        return rooms

    def cheapest(self, shapes: Sequence[int], among: NDArray[np.bool_]) -> Load | None:
        """The cheapest of some offers that holds these pods; of equals, the first."""
        fits = among & (self.need[:, :, shapes].sum(axis=2) <= 1 + SLACK).all(axis=0)
        for offer in sorted(fits.nonzero()[0].tolist(), key=self.price.item):
            for order in (shapes, sorted(shapes, key=lambda shape: -self.share.item(offer, shape))):
                if self.shared_out(offer, order, self.empty_devices(offer)) is not None:
                    return Load(offer, tuple(order))
        return None

    def cost(self, loads: Sequence[Load]) -> float:
        return sum(self.price.item(load.offer) for load in loads)

    def spare(self, loads: Sequence[Load]) -> Reals:
        """What these nodes leave of the limits."""
        return self.limits - np.bincount(self.family[[load.offer for load in loads]], minlength=len(self.limits))


def fill(problem: Problem, offers: Counts, values: Reals, counts: Counts, thrift: Reals) -> list[Load]:
    """Fills one node of each offer greedily, all at once, with pods of the most value for the room that they take.

    `values` is by node and shape. `thrift` is by node: at 0 size is ignored, and at 1 value is divided by it.
    """
    shapes = np.flatnonzero((counts > 0) & (values > 0).any(axis=0))
    picks: list[list[int]] = [[] for _ in offers]
    grid = np.ix_(offers, shapes)
    need, takes, share = problem.need[:, grid[0], grid[1]], problem.takes[grid], problem.share[grid] - SLACK
    values, left = values[:, shapes], np.where(values[:, shapes] > 0, counts[shapes], 0)
    room = np.full((len(need), len(offers), 1), 1 + SLACK)
    width = int(problem.devices[offers].max(initial=0))
    # Sorted upwards, with a last column that any share fits, for the shapes that take none.
    rooms = np.where(np.arange(width, -1, -1) <= problem.devices[offers, None], 1.0, -1.0)
    rows = np.arange(len(offers))
    nth_roomiest = width - takes + rows[:, None] * (width + 1)
    while len(shapes):
        fits = (need <= room).all(axis=0) & (left > 0)
        if width:
            fits &= rooms.take(nth_roomiest) >= share
        if not (going := fits.any(axis=1)).any():
            break
        size = np.einsum("kns,kn->ns", need, 1 / (room[:, :, 0] + 0.02)) + SLACK
        pick = (fits * values / size ** thrift[:, None]).argmax(axis=1)
        left[rows, pick] -= going
        room[:, :, 0] -= need[:, rows, pick] * going
        if width:
            serves = rooms[:, :width] >= share[rows, pick, None]
            serves &= serves.cumsum(axis=1) <= (takes[rows, pick] * going)[:, None]
            rooms[:, :width] = np.sort(rooms[:, :width] - serves * (share[rows, pick, None] + SLACK), axis=1)
        for row, shape in zip(np.flatnonzero(going).tolist(), shapes[pick[going]].tolist(), strict=True):
            picks[row].append(shape)
    return [Load(offer, tuple(picked)) for offer, picked in zip(offers.tolist(), picks, strict=True)]


def classes_of(problem: Problem, most: int) -> Counts:
    """A class for each shape. Only equal shapes share one, unless that gives more than `most`: then similar ones do."""
    sizes = np.concatenate([problem.need.reshape(-1, len(problem.rank)), problem.share])
    exact = np.concatenate([problem.allowed, problem.takes, problem.rank[None]])
    kinds = _numbered(exact.T)
    classes = _numbered(np.column_stack([kinds, sizes.T]))
    # The largest part that a shape takes of any offer stands for all offers, or rounding would hardly ever agree.
    peaks = np.concatenate([np.where(problem.allowed, problem.need, 0).max(axis=1), problem.share.max(axis=0)[None]])
    for step in 0.002 * 1.3 ** np.arange(24):
        if classes.max() < most:
            break
        classes = _numbered(np.column_stack([kinds, np.ceil(np.log(peaks.T + 0.05) / step)]))
    return classes


def merged(problem: Problem, classes: Counts) -> Problem:
    """With a shape for each class, as large as the largest of its members."""
    order = np.argsort(classes, kind="stable")
    starts = np.searchsorted(classes[order], np.arange(classes.max() + 1))
    need = np.maximum.reduceat(problem.need[:, :, order], starts, axis=2)
    share = np.maximum.reduceat(problem.share[:, order], starts, axis=1)
    return replace(problem.of_shapes(order[starts]), need=need, share=share)


def _numbered(rows: NDArray[np.generic]) -> Counts:
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in np.ascontiguousarray(rows)], np.int64)
