import random
from functools import partial

import pytest

from moorage_server.model.search_budget import OutOfTime, SearchBudget
from moorage_server.plugins.dra.search import RequestChoice, SearchTimedOut, solve
from tests.server.plugins.dra.search.brute_force import is_allowed
from tests.server.plugins.dra.search.families import FAMILIES, ProblemBuilder, mixture, packing_full, planted

MAX_STEPS = 40_000


class CheckLimit(SearchBudget):
    """Runs out after a number of checks, so that a search that blows up fails rather than hangs."""

    def __init__(self, allowed):
        self.allowed = allowed

    def check(self):
        self.allowed -= 1
        if self.allowed < 0:
            raise OutOfTime


def generate(family, seed, fits, scale=1):
    rng, builder = random.Random(seed), ProblemBuilder()
    family(builder, rng, fits, scale)
    return builder.problem(rng if seed % 2 else None)


def assert_decided(problem, fits):
    result = solve(problem, CheckLimit(2 * MAX_STEPS))
    assert (result.choices is not None) == fits
    assert not fits or (len(result.choices) == len(problem.requests) and is_allowed(problem, result.choices))
    assert result.statistics.steps < MAX_STEPS


@pytest.mark.parametrize("fits", [False, True], ids=["refused", "fits"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_hard_family_is_decided_in_few_steps(family, fits):
    for seed, scale in [(0, 1), (1, 1), (2, 1), (3, 2)]:
        assert_decided(generate(family, seed, fits, scale), fits)


@pytest.mark.parametrize("linked", [False, True], ids=["side by side", "linked"])
@pytest.mark.parametrize("seed", range(9))
def test_a_mixture_of_families_is_decided_in_few_steps(seed, linked):
    fits = seed % 3 > 0
    assert_decided(generate(partial(mixture, linked=linked), seed, fits), fits)


@pytest.mark.parametrize("seed", range(18))
def test_a_planted_solution_is_never_missed(seed):
    builder = ProblemBuilder()
    planted(builder, random.Random(seed), 4)
    assert_decided(builder.problem(), True)


def test_a_gang_larger_than_pythons_stack_is_solved():
    builder = ProblemBuilder()
    devices = builder.add(1200)
    builder.add_requests([(1, devices)] * 1199 + [(1, devices[:1])])
    expected = tuple(RequestChoice(0, (device,)) for device in [*devices[1:], 0])
    assert solve(builder.problem(), SearchBudget()).choices == expected


def test_running_out_of_time_is_never_reported_as_no_fit():
    problem, counter = generate(packing_full, 0, True), CheckLimit(MAX_STEPS)
    finished = solve(problem, counter).statistics
    needed, steps = MAX_STEPS - counter.allowed, []
    for allowed in range(0, needed, needed // 12):
        with pytest.raises(SearchTimedOut) as caught:
            solve(problem, CheckLimit(allowed))
        steps.append(caught.value.statistics.steps)
    assert isinstance(caught.value, OutOfTime)
    assert steps == sorted(steps)
    assert 0 < steps[0] < steps[-1] <= finished.steps
