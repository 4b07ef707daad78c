import random

import pytest

from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.search import (
    bin_packing,
    bins,
    compiled_problem,
    first_fit,
    ordered_search,
    propagation,
    solve,
)
from moorage_server.plugins.dra.search.progress import SearchProgress
from tests.server.plugins.dra.search import brute_force as model
from tests.server.plugins.dra.search.families import ProblemBuilder, planted

# Small problems reach the paths meant for large ones only if the thresholds are lowered.
THRESHOLDS = {
    "as shipped": [],
    "counters span blocks": [(compiled_problem, "MAX_BLOCK_SIZE", 2)],
    "packing gives up": [(bins, "MAX_ARRANGEMENTS", 0)],
    "packing is fractional at once": [(bin_packing, "QUICK_SEARCH_FACTOR", 0)],
    "nothing is remembered": [(bins, "MAX_CACHE_SIZE", 0), (bin_packing, "MAX_DEAD_ENDS", 0)],
    "solutions are repaired": [(ordered_search, "MIN_REQUESTS_TO_REPAIR", 0)],
    "claims are small": [
        (module, "MAX_DEVICES_PER_CLAIM", 3)
        for module in (first_fit, compiled_problem, propagation, ordered_search, model)
    ],
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_small_problems_have_the_solution_that_brute_force_finds_first(name, monkeypatch):
    for module, constant, value in THRESHOLDS[name]:
        monkeypatch.setattr(module, constant, value)
    solved = 0
    for seed in range(250):
        problem = model.random_problem(random.Random(f"{name} {seed}"))
        expected = model.brute_force(problem)
        assert solve(problem, SearchBudget()).choices == expected, seed
        assert ordered_search.first_solution(problem, SearchProgress(SearchBudget())) == expected, seed
        solved += expected is not None
    assert 50 < solved < 200


@pytest.mark.parametrize("quick_search_factor", [0, bin_packing.QUICK_SEARCH_FACTOR])
def test_nearly_full_nodes_have_the_solution_that_depth_first_search_finds(quick_search_factor, monkeypatch):
    monkeypatch.setattr(first_fit, "MAX_BACKTRACKS", 2000)
    monkeypatch.setattr(bin_packing, "QUICK_SEARCH_FACTOR", quick_search_factor)
    monkeypatch.setattr(ordered_search, "MIN_REQUESTS_TO_REPAIR", 0)
    compared = 0
    for seed in range(80):
        rng, builder = random.Random(f"{quick_search_factor} {seed}"), ProblemBuilder()
        planted(builder, rng, rng.randint(1, 2))
        builder.claims += rng.sample(builder.claims, seed % 3 == 0)
        problem = builder.problem(rng)
        try:
            expected = first_fit.FirstFit(problem, SearchProgress(SearchBudget())).run()
        except first_fit.FirstFitGaveUp:
            continue
        assert ordered_search.first_solution(problem, SearchProgress(SearchBudget())) == expected, seed
        compared += 1
    assert compared > 50
