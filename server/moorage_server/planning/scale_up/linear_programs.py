"""Linear programs, solved by HiGHS, which is loaded when the first one is made."""

from __future__ import annotations

import numpy as np

from moorage_server.planning.scale_up.problem import Counts, Reals

_MOST_BRANCHES = 100
_LONGEST_SECONDS = 2.0
"""The solver cannot be cancelled, so it must not run for long. Ordinary problems end far sooner."""


class Program:
    """Minimises cost over variables of zero or more. It starts again from its last answer after a change."""

    def __init__(self, lower: Reals, upper: Reals) -> None:
        import highspy

        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self._integer = highspy.HighsVarType.kInteger
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("presolve", "off")
        nothing = np.zeros(0, np.int32)
        highs.addRows(len(lower), lower, upper, 0, np.zeros(len(lower), np.int32), nothing, np.zeros(0))

    def add(self, costs: Reals, columns: Reals) -> None:
        """`columns` is by variable and row."""
        variables, rows = columns.nonzero()
        self.add_sparse(costs, variables, rows, columns[variables, rows])

    def add_sparse(self, costs: Reals, variables: Counts, rows: Counts, entries: Reals) -> None:
        """`variables` count from zero among those being added, and are sorted."""
        count = len(costs)
        starts = np.searchsorted(variables, np.arange(count)).astype(np.int32)
        bounds = np.zeros(count), np.full(count, np.inf)
        self._highs.addCols(count, costs, *bounds, len(rows), starts, rows.astype(np.int32), entries)

    def bound_rows(self, lower: Reals, upper: Reals) -> None:
        for row, bounds in enumerate(zip(lower.tolist(), upper.tolist(), strict=True)):
            self._highs.changeRowBounds(row, *bounds)

    def forbid(self, variables: Counts) -> None:
        zeros = np.zeros(len(variables))
        self._highs.changeColsBounds(len(variables), variables.astype(np.int32), zeros, zeros)

    def solve(self) -> tuple[Reals, Reals]:
        """The variables' values, and the rows' duals. They are not optimal if time ran out."""
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + _LONGEST_SECONDS)
        self._highs.run()
        solution = self._highs.getSolution()
        values, duals = np.zeros(self._highs.getNumCol()), np.zeros(self._highs.getNumRow())
        if solution.value_valid:
            values = np.nan_to_num(np.array(solution.col_value))
        return values, np.nan_to_num(np.array(solution.row_dual)) if solution.dual_valid else duals

    def solve_whole(self) -> Counts:
        """The best whole numbers that a short search finds. All zero if it finds none."""
        highs, count = self._highs, self._highs.getNumCol()
        highs.changeColsIntegrality(count, np.arange(count, dtype=np.int32), np.full(count, self._integer))
        highs.setOptionValue("mip_max_nodes", _MOST_BRANCHES)
        highs.setOptionValue("mip_rel_gap", 0.002)
        for heuristic in ("feasibility_jump", "rins", "rens", "root_reduced_cost"):
            highs.setOptionValue(f"mip_heuristic_run_{heuristic}", False)
        return np.rint(self.solve()[0]).astype(np.int64)
