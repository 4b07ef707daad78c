"""The way in: first fit where that settles the matter, the guided search where it does not."""

from __future__ import annotations

from moorage_server.model.budget import Budget, OutOfTime
from moorage_server.plugins.dra.search.first_fit import FirstFit, NotEasy
from moorage_server.plugins.dra.search.meter import Meter
from moorage_server.plugins.dra.search.ordered import first_solution
from moorage_server.plugins.dra.search.problem import Problem, Result, SearchTimedOut


def solve(problem: Problem, budget: Budget) -> Result:
    """The first solution in Kubernetes' order. Raises SearchTimedOut when the budget is spent."""
    meter = Meter(budget)
    try:
        try:
            choices = FirstFit(problem, meter).run()
        except NotEasy:
            choices = first_solution(problem, meter)
    except OutOfTime:
        raise SearchTimedOut(meter.statistics()) from None
    return Result(choices, meter.statistics())
