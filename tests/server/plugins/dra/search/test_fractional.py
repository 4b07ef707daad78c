"""The bound from the linear relaxation, on bins with one dimension."""

import random

import pytest

from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.search import fractional
from moorage_server.plugins.dra.search.bins import Bin, BinCache
from moorage_server.plugins.dra.search.progress import SearchProgress


def is_refused(capacity, bin_count, sizes, item_counts):
    progress = SearchProgress(SearchBudget())
    source = Bin((capacity,), (None,), tuple((((0, size),),) for size in sizes))
    bin_counts = {BinCache(progress).bin_type(source): bin_count}
    bound, _ = fractional.pack_fractionally(bin_counts, item_counts, progress)
    return bound.is_exceeded(bin_counts, item_counts)


def test_it_refuses_items_whose_total_size_and_number_would_fit():
    # Each item of size 7 needs a bin to itself, and the items of size 4 go two to a bin.
    assert is_refused(10, 6, [7, 4], [4, 6])
    assert not is_refused(10, 7, [7, 4], [4, 6])


@pytest.mark.parametrize("solver", ["working", "stopped early", "wrong"])
def test_items_that_fit_are_never_refused_whatever_the_solver_returns(solver, monkeypatch):
    rng = random.Random(solver)
    if solver == "stopped early":
        monkeypatch.setattr(fractional, "MAX_ITERATIONS_PER_ROW", 0)
    if solver == "wrong":
        monkeypatch.setattr(fractional._PatternProgram, "item_weights", lambda _: rng.choices(range(100), k=3))
    for _ in range(50):
        # One item of each kind fills a bin exactly.
        sizes, bin_count = [rng.randint(1, 30) for _ in range(3)], rng.randint(1, 8)
        assert not is_refused(sum(sizes), bin_count, sizes, [bin_count] * 3)
