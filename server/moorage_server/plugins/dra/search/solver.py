"""The entry point of the search for devices, called by the DRA allocator and by gang scheduling.

It first runs Kubernetes' own simple search, which settles most claims. If that has to backtrack too often, it starts
again with a search that gives the same answer, but can rule out many combinations at once.
"""

from __future__ import annotations

from moorage_server.model.search_budget import OutOfTime, SearchBudget
from moorage_server.plugins.dra.search.admin_access import without_independent_admin
from moorage_server.plugins.dra.search.first_fit import FirstFit, FirstFitGaveUp
from moorage_server.plugins.dra.search.ordered_search import first_solution
from moorage_server.plugins.dra.search.problem import (
    AdminAccess,
    RequestChoice,
    SearchProblem,
    SearchResult,
    SearchTimedOut,
)
from moorage_server.plugins.dra.search.progress import SearchProgress


def solve(problem: SearchProblem, budget: SearchBudget) -> SearchResult:
    """Find the solution that Kubernetes would find first. Raises SearchTimedOut if the time budget runs out."""
    if any(option.admin is AdminAccess.INDEPENDENT for request in problem.requests for option in request.options):
        rewritten, originals = without_independent_admin(problem)
        result = solve(rewritten, budget)
        if result.choices is None:
            return result
        restored = [RequestChoice(each.option, tuple([originals[d] for d in each.devices])) for each in result.choices]
        return SearchResult(tuple(restored), result.statistics)
    progress = SearchProgress(budget)
    try:
        try:
            choices = FirstFit(problem, progress).run()
        except FirstFitGaveUp:
            choices = first_solution(problem, progress)
    except OutOfTime:
        raise SearchTimedOut(progress.statistics()) from None
    return SearchResult(choices, progress.statistics())
