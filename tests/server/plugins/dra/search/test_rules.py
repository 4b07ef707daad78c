import pytest

from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.search import (
    Constraint,
    Option,
    RequestChoice,
    SearchDevice,
    SearchProblem,
    SearchRequest,
    solve,
)
from moorage_server.plugins.dra.search.ordered_search import first_solution
from moorage_server.plugins.dra.search.progress import SearchProgress

PLAIN = (SearchDevice(),) * 40
SHARED = SearchDevice(True, (10,), ((0, 1),))
HALF = SearchDevice(consumes_counters=((0, 1),))


def request(count, candidates, *, claim=0, need=None, bound=False, admin=False):
    """`bound` puts the request under the problem's first constraint."""
    candidates = tuple(candidates)
    needs = ((need,),) * len(candidates) if need else ()
    return SearchRequest(claim, (Option(count, candidates, needs, (0,) if bound else (), admin),))


def first_available(*alternatives):
    return SearchRequest(0, tuple(alternative.options[0] for alternative in alternatives))


def constrained(distinct, values, count):
    constraint = Constraint(distinct, tuple(map(frozenset, values)))
    return SearchProblem(PLAIN[: len(values)], (request(count, range(len(values)), bound=True),), (), (constraint,))


CASES = {
    "no requests need nothing": (SearchProblem((), ()), []),
    "candidates are taken in the option's order": (SearchProblem(PLAIN, (request(2, [3, 1, 2]),)), [(3, 1)]),
    "a first choice that would block a later member is passed over": (
        SearchProblem(PLAIN, (request(1, [0, 1]), request(1, [0], claim=1))),
        [(1,), (0,)],
    ),
    "all of no devices cannot be met": (SearchProblem(PLAIN, (request(0, []),)), None),
    "32 devices where 31 match are refused": (SearchProblem(PLAIN, (request(32, range(31)),)), None),
    "a claim has at most 32 devices": (SearchProblem(PLAIN, (request(32, range(40)), request(1, range(40)))), None),
    "the limit is for each claim": (
        SearchProblem(PLAIN, (request(32, range(40)), request(1, range(40), claim=1))),
        [tuple(range(32)), (32,)],
    ),
    "red, blue and red are not distinct": (constrained(True, [[0], [1], [0]], 3), None),
    "distinct lists share no value": (constrained(True, [[0, 1], [1, 2], [2, 3]], 2), [(0, 2)]),
    "a match on lists widens again after backtracking": (constrained(False, [[1, 2], [1], [2], [2]], 3), [(0, 2, 3)]),
    "a match needs one value common to all, not to each pair": (constrained(False, [[0, 1], [1, 2], [0, 2]], 3), None),
    "a device without the attribute is ruled out": (constrained(False, [[], [0]], 1), [(1,)]),
    "a shared device's counters are charged once": (
        SearchProblem((SHARED,), (request(1, [0], need=5), request(1, [0], need=5, claim=1)), (1,)),
        [(0,), (0,)],
    ),
    "shares cannot exceed the room": (
        SearchProblem((SHARED,), (request(1, [0], need=5), request(1, [0], need=6)), (1,)),
        None,
    ),
    "one request does not take a shared device twice": (
        SearchProblem((SHARED,), (request(2, [0], need=1),), (1,)),
        None,
    ),
    "a rejected device gives back its counters": (
        SearchProblem((HALF, SearchDevice(), HALF), (request(1, [0, 1]), request(1, [2])), (1,)),
        [(1,), (2,)],
    ),
    "a rejected device gives back its capacity": (
        SearchProblem((SHARED, SHARED), (request(1, [0, 1], need=4), request(1, [0], need=10)), (2,)),
        [(1,), (0,)],
    ),
    "admin access takes what an earlier claim chose": (
        SearchProblem(PLAIN, (request(1, [0]), request(1, [0], claim=1, admin=True))),
        [(0,), (0,)],
    ),
    "admin access does not take what its own claim chose": (
        SearchProblem(PLAIN, (request(1, [0]), request(1, [0], admin=True))),
        None,
    ),
    "admin access closes a device to later claims": (
        SearchProblem(PLAIN, (request(1, [0], admin=True), request(1, [0], claim=1))),
        None,
    ),
    "admin access draws counters again": (
        SearchProblem((HALF,), (request(1, [0]), request(1, [0], claim=1, admin=True)), (1,)),
        None,
    ),
}


@pytest.mark.parametrize(("problem", "expected"), CASES.values(), ids=CASES.keys())
def test_rule(problem, expected):
    choices = None if expected is None else tuple(RequestChoice(0, devices) for devices in expected)
    assert solve(problem, SearchBudget()).choices == choices
    assert first_solution(problem, SearchProgress(SearchBudget())) == choices


def test_a_smaller_alternative_keeps_the_claim_within_its_limit():
    first = first_available(
        request(20, range(20)), request(19, range(20)), request(12, range(20)), request(11, range(20))
    )
    result = solve(SearchProblem(PLAIN, (first, request(20, range(20, 40)))), SearchBudget())
    assert result.choices == (RequestChoice(2, tuple(range(12))), RequestChoice(0, tuple(range(20, 40))))


def test_an_earlier_request_keeps_its_first_device_though_a_later_one_loses_its_first_alternative():
    result = solve(
        SearchProblem(PLAIN, (request(1, [0, 1]), first_available(request(1, [0]), request(1, [2])))), SearchBudget()
    )
    assert result.choices == (RequestChoice(0, (0,)), RequestChoice(1, (2,)))
