"""A thin wrapper around HiGHS, for integer programs with several aims that are minimised one after another."""

from __future__ import annotations

import math
from itertools import accumulate, chain
from typing import Any

import numpy as np

from moorage_server.model.search_budget import SearchBudget

Terms = dict[int, float]
"""A weighted sum: the weight of each variable, by its number."""
_UNLIMITED = 2**31 - 1
_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": 0.0,
    # The limit on branches does not cover the work that these switch off, which can take seconds on a small problem.
    "mip_pscost_minreliable": 0,
    "mip_allow_restart": False,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class IntegerSolver:
    """Variables are whole numbers from zero up. Add them all, and the constraints, before the first `minimise`."""

    def __init__(self, budget: SearchBudget) -> None:
        self._budget = budget
        self._limits: list[int] = []
        self._constraints: list[tuple[Terms, float, float]] = []
        self._highs: Any = None
        self._stopped_by: Exception | None = None
        self.values: list[int] | None = None
        """The best solution so far."""
        self.bound = -math.inf
        """The last aim cannot be lower than this."""

    @property
    def size(self) -> int:
        return len(self._limits)

    def variable(self, limit: int) -> int:
        self._limits.append(limit)
        return len(self._limits) - 1

    def largest(self, variables: Terms) -> int:
        """The largest possible sum of these variables."""
        return sum(self._limits[variable] for variable in variables)

    def constrain(self, terms: Terms, lower: float = -math.inf, upper: float = math.inf) -> None:
        self._budget.check()
        self._constraints.append((terms, lower, upper))

    def minimise(self, aim: Terms, max_branches: int, until_found: bool = False) -> bool:
        """Lower a sum without raising those of earlier calls. Raises OutOfTime.

        Returns whether the result is proven: the sum is the lowest possible, or there is no solution at all. With
        `until_found`, the limit on branches applies only once there is a solution.
        """
        if not aim and self.values is not None:
            return True
        proven = self._run(aim, max_branches, max_solutions=_UNLIMITED)
        if self.values is None and not proven and until_found:
            proven = self._run(aim, _UNLIMITED, max_solutions=1)
        if (values := self.values) is not None:
            self.constrain(aim, upper=sum(weight * values[variable] for variable, weight in aim.items()))
        return proven

    def _run(self, aim: Terms, max_branches: int, max_solutions: int) -> bool:
        # Imported here so that a server process which never needs the solver does not load it.
        import highspy

        count = len(self._limits)
        everything = np.arange(count, dtype=np.int32)
        if self._highs is None:
            self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
            self._configure(**_OPTIONS)
            self._highs.addVars(count, np.zeros(count), np.array(self._limits, float))
            self._highs.changeColsIntegrality(count, everything, np.full(count, highspy.HighsVarType.kInteger))
        highs = self._highs
        self._pass_constraints()
        costs = np.zeros(count)
        costs[list(aim)] = list(aim.values())
        highs.changeColsCost(count, everything, costs)
        if self.values is not None:
            highs.setSolution(count, everything, np.array(self.values, float))
        self._configure(mip_max_nodes=max_branches, mip_max_improving_sols=max_solutions)
        highs.cbMipInterrupt.subscribe(self._check_budget)
        highs.run()
        highs.cbMipInterrupt.clear()
        if self._stopped_by is not None:
            raise self._stopped_by
        self.bound = highs.getInfo().mip_dual_bound
        if highs.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible:
            self.values = np.rint(highs.getSolution().col_value).astype(int).tolist()
        status = highspy.HighsModelStatus
        return bool(highs.getModelStatus() == (status.kInfeasible if self.values is None else status.kOptimal))

    def _configure(self, **options: float) -> None:
        for name, value in options.items():
            self._highs.setOptionValue(name, value)

    def _pass_constraints(self) -> None:
        if not self._constraints:
            return
        sums, lower, upper = zip(*self._constraints, strict=True)
        starts = np.array([0, *accumulate(map(len, sums))], np.int32)
        variables = np.fromiter(chain.from_iterable(sums), np.int32)
        weights = np.fromiter(chain.from_iterable(terms.values() for terms in sums), float)
        self._highs.addRows(len(sums), np.array(lower), np.array(upper), len(weights), starts[:-1], variables, weights)
        self._constraints.clear()

    def _check_budget(self, event: Any) -> None:
        """An exception must not pass through HiGHS, so it is kept until the solver has stopped."""
        try:
            self._budget.check()
        except Exception as error:
            self._stopped_by = error
            event.interrupt()
