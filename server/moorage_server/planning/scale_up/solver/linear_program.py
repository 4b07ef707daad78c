"""A thin wrapper around the HiGHS solver, for the linear programs that choose scale-up's nodes and bound their cost."""

from __future__ import annotations

import numpy as np

from moorage_server.planning.scale_up.solver.bin_packing import Floats, Ints

_MAX_BRANCHES = 100
"""The size limit of the branch-and-bound tree in `solve_integer`."""
_TIME_LIMIT_SECONDS = 2.0
"""The solver cannot be cancelled, so it must not run for long. Ordinary problems end far sooner."""


class LinearProgram:
    """Minimises the total cost of variables that are zero or more, while each row stays within its bounds.

    A row is a constraint: a weighted sum of the variables. The rows are fixed at the start, and variables are added
    later. After a change, the solver continues from its last answer.
    """

    def __init__(self, row_lower: Floats, row_upper: Floats) -> None:
        # Imported here so that a server process which never needs the solver does not load it.
        import highspy

        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self._integer = highspy.HighsVarType.kInteger
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("presolve", "off")
        count = len(row_lower)
        highs.addRows(count, row_lower, row_upper, 0, np.zeros(count, np.int32), np.zeros(0, np.int32), np.zeros(0))

    def add_variables(self, costs: Floats, weights: Floats) -> None:
        """Add one variable for each cost. `weights` is indexed by [new variable, row]."""
        variables, rows = weights.nonzero()
        self.add_sparse_variables(costs, variables, rows, weights[variables, rows])

    def add_sparse_variables(self, costs: Floats, variables: Ints, rows: Ints, weights: Floats) -> None:
        """Add one variable for each cost. The other three arrays list the weights that are not zero.

        `variables` must be sorted, and counts from zero among the variables being added.
        """
        count = len(costs)
        starts = np.searchsorted(variables, np.arange(count)).astype(np.int32)
        lower, upper = np.zeros(count), np.full(count, np.inf)
        self._highs.addCols(count, costs, lower, upper, len(rows), starts, rows.astype(np.int32), weights)

    def set_row_bounds(self, lower: Floats, upper: Floats) -> None:
        for row, bounds in enumerate(zip(lower.tolist(), upper.tolist(), strict=True)):
            self._highs.changeRowBounds(row, *bounds)

    def fix_at_zero(self, variables: Ints) -> None:
        zeros = np.zeros(len(variables))
        self._highs.changeColsBounds(len(variables), variables.astype(np.int32), zeros, zeros)

    def solve(self) -> tuple[Floats, Floats]:
        """The variables' values and the rows' dual values. They are not optimal if time ran out.

        A row's dual value is how much the total cost would change if the row's bound were one higher.
        """
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + _TIME_LIMIT_SECONDS)
        self._highs.run()
        solution = self._highs.getSolution()
        values, duals = np.zeros(self._highs.getNumCol()), np.zeros(self._highs.getNumRow())
        if solution.value_valid:
            values = np.nan_to_num(np.array(solution.col_value))
        if solution.dual_valid:
            duals = np.nan_to_num(np.array(solution.row_dual))
        return values, duals

    def solve_integer(self) -> Ints:
        """The best whole-number values that a short branch-and-bound search finds. All zero if it finds none."""
        highs, count = self._highs, self._highs.getNumCol()
        highs.changeColsIntegrality(count, np.arange(count, dtype=np.int32), np.full(count, self._integer))
        highs.setOptionValue("mip_max_nodes", _MAX_BRANCHES)
        # Stop once the answer is proven to be within 0.2% of the best possible.
        highs.setOptionValue("mip_rel_gap", 0.002)
        for heuristic in ("feasibility_jump", "rins", "rens", "root_reduced_cost"):
            highs.setOptionValue(f"mip_heuristic_run_{heuristic}", False)
        values, _ = self.solve()
        return np.rint(values).astype(np.int64)
