import random

import pytest

from moorage_server.model.budget import Budget
from moorage_server.plugins.dra.search import bins, first_fit, layout, narrowing, ordered, packing, solve
from moorage_server.plugins.dra.search.meter import Meter
from tests.server.plugins.dra.search import brute_force as model
from tests.server.plugins.dra.search.families import Draft, planted

# Small problems reach the paths meant for large ones only if the thresholds are lowered.
THRESHOLDS = {
    "as shipped": [],
    "counters span blocks": [(layout, "MAX_BLOCK", 2)],
    "packing gives up": [(bins, "MAX_ARRANGEMENTS", 0)],
    "packing is fractional at once": [(packing, "PATIENCE", 0)],
    "nothing is remembered": [(bins, "MAX_REMEMBERED", 0), (packing, "MAX_DEAD_ENDS", 0)],
    "solutions are mended": [(ordered, "MIN_TO_MEND", 0)],
    "claims are small": [
        (module, "MAX_DEVICES_PER_CLAIM", 3) for module in (first_fit, layout, narrowing, ordered, model)
    ],
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_small_problems_have_the_solution_that_brute_force_finds_first(name, monkeypatch):
    for module, constant, value in THRESHOLDS[name]:
        monkeypatch.setattr(module, constant, value)
    solved = 0
    for seed in range(250):
        problem = model.random_problem(random.Random(f"{name} {seed}"))
        want = model.brute_force(problem)
        assert solve(problem, Budget()).choices == want, seed
        assert ordered.first_solution(problem, Meter(Budget())) == want, seed
        solved += want is not None
    assert 50 < solved < 200


@pytest.mark.parametrize("patience", [0, packing.PATIENCE])
def test_nearly_full_nodes_have_the_solution_that_depth_first_search_finds(patience, monkeypatch):
    monkeypatch.setattr(first_fit, "MAX_BACKTRACKS", 2000)
    monkeypatch.setattr(packing, "PATIENCE", patience)
    monkeypatch.setattr(ordered, "MIN_TO_MEND", 0)
    compared = 0
    for seed in range(80):
        rng, draft = random.Random(f"{patience} {seed}"), Draft()
        planted(draft, rng, rng.randint(1, 2))
        draft.claims += rng.sample(draft.claims, seed % 3 == 0)
        problem = draft.problem(rng)
        try:
            want = first_fit.FirstFit(problem, Meter(Budget())).run()
        except first_fit.NotEasy:
            continue
        assert ordered.first_solution(problem, Meter(Budget())) == want, seed
        compared += 1
    assert compared > 50
