"""Finds any way to meet a set of device requests, or proves that there is none. `ordered_search` calls it repeatedly.

It is a backtracking search that may choose in any order. Each step removes impossible candidates, splits the requests
into independent groups, and tries *relaxations* of each group: easier problems that ignore some rules (maximum flow and
bin packing). If a relaxation has no solution, neither has the real problem. If it has one, its devices are tried as
*hints*. Only if they fail does the search branch, first on options and matchAttribute values, and then on devices.

An *option* is one alternative (subrequest) of a request. A *decision* chooses an option or a matchAttribute value, and
an *outcome* is one way to make it. A *resource* is a shared counter, or a capacity of a device that allows multiple
allocations (*shares*). Sets of devices are bitmasks.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from math import comb
from typing import TypeVar

from msgspec.structs import replace

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bins import BinCache, TooManyArrangements
from moorage_server.plugins.dra.search.bitmasks import lowest_bit, merge_overlapping, set_bits
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingOption, PendingRequest
from moorage_server.plugins.dra.search.components import dependency_masks, find_bridges
from moorage_server.plugins.dra.search.decision_packing import pack_decisions
from moorage_server.plugins.dra.search.decisions import DecisionOutcome, OpenDecision, apply_outcomes, open_decisions
from moorage_server.plugins.dra.search.device_packing import pack_options, wide_counters_suffice
from moorage_server.plugins.dra.search.max_flow import count_max_shares, match_devices
from moorage_server.plugins.dra.search.propagation import propagate
from moorage_server.plugins.dra.search.symmetry import equivalent_decisions, equivalent_devices, options_are_equivalent

MAX_CACHED_ANSWERS = 2048

T = TypeVar("T")

Picks = list[tuple[int, int, int]]
"""A solution, as (request index, option index, devices). One request's devices may be spread over several entries."""

Solving = Generator[tuple[AllocationState, Sequence[PendingRequest]], Picks | None, Picks | None]
"""A step of the search. Instead of recursing, it yields each smaller problem and is sent that problem's answer.

This lets the search go deeper than Python's recursion limit. It returns None if there is no solution.
"""


class FeasibilitySearch:
    def __init__(self, compiled: CompiledProblem) -> None:
        self.compiled = compiled
        self.progress = compiled.progress
        self._bin_cache = BinCache(self.progress)
        self._answers: dict[Hashable, Picks | None] = {}
        self._too_large_to_pack: dict[Hashable, int] = {}
        """For each packing function that has given up, the number of items from which it is not tried again."""

    def find_any(self, allocation: AllocationState, requests: Sequence[PendingRequest]) -> Picks | None:
        """Devices that meet all the requests, given what is already allocated. None if that is impossible."""
        stack = [self._solve(allocation, requests)]
        answer: Picks | None = None
        while stack:
            self.progress.check_budget()
            try:
                subproblem = stack[-1].send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
            else:
                stack.append(self._solve(*subproblem))
                answer = None
        return answer

    def _solve(self, allocation: AllocationState, requests: Sequence[PendingRequest]) -> Solving:
        narrowed = propagate(allocation, requests)
        if narrowed is None:
            self.progress.pruned += 1
            return None
        picks: Picks = []
        for key, group in self._independent_groups(allocation, narrowed):
            if key in self._answers:
                answer = self._answers[key]
            else:
                answer = yield from self._solve_group(allocation, group)
                if len(self._answers) == MAX_CACHED_ANSWERS:
                    self._answers.clear()
                self._answers[key] = answer
            if answer is None:
                return None
            picks += answer
        return picks

    def _independent_groups(
        self, allocation: AllocationState, requests: list[PendingRequest]
    ) -> list[tuple[Hashable, list[PendingRequest]]]:
        """Groups that cannot affect each other, smallest first. Each has a cache key of all that decides its answer."""
        dependencies = dependency_masks(self.compiled, requests)
        groups: list[tuple[Hashable, list[PendingRequest]]] = []
        for component in merge_overlapping(dependencies):
            self.progress.check_budget()
            group = [request for request, mask in zip(requests, dependencies, strict=True) if mask & component]
            constraints = [each for request in group for option in request for each in option.match_constraints]
            match_values = map(allocation.common_values.get, constraints)
            claim_sizes = [allocation.claim_sizes.get(request[0].claim) for request in group if len(request) > 1]
            key = (*group, allocation.resource_key(component), *match_values, *claim_sizes)
            groups.append((key, group))
        return sorted(groups, key=lambda keyed_group: len(keyed_group[1]))

    def _solve_group(self, allocation: AllocationState, requests: list[PendingRequest]) -> Solving:
        """Try the relaxations from the cheapest to the most expensive, and branch if they leave the answer open."""
        compiled = self.compiled
        options = [compiled.relaxed_option(request) for request in requests]
        max_shares = count_max_shares(allocation, options)
        hints = _relax_exclusive_sets(options, lambda exclusive: match_devices(compiled, exclusive, max_shares))
        if hints is None:
            self.progress.pruned += 1
            return None
        decisions = open_decisions(allocation, requests)
        if not all(decision.outcomes for decision in decisions):
            self.progress.pruned += 1
            return None

        uses_resources = any(option.candidates & compiled.resource_users for option in options)
        if not decisions:
            if not uses_resources and not any(option.distinct_constraints or option.admin for option in options):
                # Maximum flow ignored no rule that applies here, so its answer is a real solution.
                return _picks_from(options, hints)
            picks, _ = _follow_hints(allocation, options, hints)
            if picks is not None:
                return picks

        if bridges := find_bridges(compiled, requests):
            # Without these requests the group falls into easier parts, whose leftover devices are often enough.
            picks = yield allocation, [request for position, request in enumerate(requests) if position not in bridges]
            if picks is None:
                return None
            bridge_requests = [requests[position] for position in sorted(bridges)]
            bridge_picks = yield _allocation_after(allocation, requests, picks), bridge_requests
            if bridge_picks is not None:
                return picks + bridge_picks

        if uses_resources:
            packed = _relax_exclusive_sets(options, partial(self._pack_devices, allocation))
            if packed is None:
                self.progress.pruned += 1
                return None
            if any(packed):
                hints = packed
        if decisions:
            return (yield from self._branch_on_decision(allocation, requests, decisions, max_shares))

        picks, unmet = _follow_hints(allocation, options, hints)
        if picks is not None:
            return picks
        position = _most_constrained(options, unmet)
        candidates = options[position].candidates
        hinted = hints[position] & candidates
        return (yield from self._branch_on_device(allocation, options, position, lowest_bit(hinted or candidates)))

    def _pack_devices(self, allocation: AllocationState, options: list[PendingOption]) -> list[int] | None:
        """Hints from bin packing, which are empty if it gave up. None proves that counters or capacity are short."""
        if not wide_counters_suffice(allocation, options):
            return None
        item_count = sum(option.count for option in options)
        no_hints: list[int] | None = [0] * len(options)
        return self._try_packing(partial(pack_options, allocation, options), item_count, default=no_hints)

    def _try_packing(self, packing: partial[T], item_count: int, default: T) -> T:
        """Run a packing, or return `default` if it gives up or is likely to, judging by earlier attempts."""
        limit = self._too_large_to_pack.get(packing.func)
        if limit is not None and item_count >= limit:
            return default
        if self._bin_cache.is_full():
            self._bin_cache = BinCache(self.progress)
        try:
            return packing(self._bin_cache)
        except TooManyArrangements:
            self._too_large_to_pack[packing.func] = item_count // 2
            return default

    def _branch_on_decision(
        self,
        allocation: AllocationState,
        requests: list[PendingRequest],
        decisions: list[OpenDecision],
        max_shares: dict[int, int],
    ) -> Solving:
        """Try bin packing's suggestion for all decisions. If that fails, branch on one outcome of one decision."""
        suggested: list[tuple[OpenDecision, DecisionOutcome]] | None = []
        if len(decisions) > 1 and not any(option.admin for request in requests for option in request):
            packing = partial(pack_decisions, allocation, requests, decisions, max_shares)
            suggested = self._try_packing(packing, len(decisions), default=suggested)
        if suggested is None:
            self.progress.pruned += 1
            return None
        if suggested:
            picks = yield allocation, apply_outcomes(allocation, requests, suggested)
            if picks is not None:
                return picks

        guesses = suggested or [(decision, decision.outcomes[0]) for decision in decisions]
        decision, outcome = min(guesses, key=lambda guess: len(guess[0].outcomes))
        if outcome.value is not None:
            # Branch on the value alone, so that a failure rules out the value with every choice of options.
            outcome = outcome._replace(option_positions=())
        self.progress.steps += 1
        picks = yield allocation, apply_outcomes(allocation, requests, [(decision, outcome)])
        if picks is not None:
            return picks

        self.progress.backtracks += 1
        allocation, requests = allocation.copy(), requests.copy()
        # Rule out the failed value or option, for this decision and for all that are interchangeable with it.
        for equivalent in equivalent_decisions(allocation, requests, decisions, decision):
            constraint = equivalent.match_constraint
            if constraint is not None and outcome.value is not None:
                allocation.common_values[constraint] = allocation.possible_values(constraint) & ~(1 << outcome.value)
            else:
                (position,), (failed,) = equivalent.request_positions, outcome.option_positions
                requests[position] = requests[position][:failed] + requests[position][failed + 1 :]
        return (yield allocation, requests)

    def _branch_on_device(
        self, allocation: AllocationState, options: list[PendingOption], position: int, device: int
    ) -> Solving:
        """Give the device to the option at `position`. If that fails, rule out that choice and all equivalent ones."""
        option = options[position]
        after = allocation.copy()
        after.take(option, device)
        rest: list[PendingRequest] = [(other,) for other in options if other is not option]
        if option.count > 1:
            rest.insert(position, (option.after_taking(device),))
        picks = yield after, rest
        if picks is not None:
            return [(option.request_index, option.option_index, 1 << device), *picks]

        self.progress.backtracks += 1
        candidates = option.candidates & ~equivalent_devices(allocation, options, device)
        narrowed: list[PendingRequest] = []
        for other in options:
            if options_are_equivalent(self.compiled, other, option):
                other = replace(other, candidates=candidates)
            narrowed.append((other,))
        return (yield allocation, narrowed)


def _relax_exclusive_sets(
    options: list[PendingOption], relaxation: Callable[[list[PendingOption]], list[int] | None]
) -> list[int] | None:
    """Run a relaxation on each set of options that may not have the same unshareable device, and merge the hints.

    Without admin access, all the options form one such set. A claim with admin access forms a set with the ordinary
    options of later claims.
    """
    admin_claims = sorted({option.claim for option in options if option.admin})
    exclusive_sets = [
        [
            at
            for at, option in enumerate(options)
            if option.claim == claim or (option.claim > claim and not option.admin)
        ]
        for claim in admin_claims
    ]
    # If the very first claim has admin access, its set already includes all the ordinary options.
    if not admin_claims or admin_claims[0] > min(option.claim for option in options):
        exclusive_sets.append([at for at, option in enumerate(options) if not option.admin])
    hints = [0] * len(options)
    for positions in exclusive_sets:
        found = relaxation([options[position] for position in positions])
        if found is None:
            return None
        for position, devices in zip(positions, found, strict=True):
            hints[position] = devices
    return hints


def _picks_from(options: list[PendingOption], devices: list[int]) -> Picks:
    return [(option.request_index, option.option_index, mask) for option, mask in zip(options, devices, strict=True)]


def _allocation_after(allocation: AllocationState, requests: list[PendingRequest], picks: Picks) -> AllocationState:
    options = {(option.request_index, option.option_index): option for request in requests for option in request}
    allocation = allocation.copy()
    for request_index, option_index, devices in picks:
        allocation.compiled.progress.check_budget()
        for device in set_bits(devices):
            allocation.take(options[request_index, option_index], device)
    return allocation


def _most_constrained(options: list[PendingOption], unmet: int) -> int:
    """The position to branch on: the unmet option or one that shares a distinct constraint, with the fewest choices."""
    constraints = set(options[unmet].distinct_constraints)
    related = [
        position
        for position, option in enumerate(options)
        if position == unmet or not constraints.isdisjoint(option.distinct_constraints)
    ]
    return min(related, key=lambda position: comb(options[position].candidates.bit_count(), options[position].count))


def _follow_hints(
    allocation: AllocationState, options: list[PendingOption], hints: list[int]
) -> tuple[Picks | None, int]:
    """Greedily take the hinted devices where they are allowed, and then any others.

    Returns (the solution, -1), or (None, the position of an option that could not be met).
    """
    allocation = allocation.copy()
    progress = allocation.compiled.progress
    taken = [0] * len(options)
    for position, option in enumerate(options):
        progress.check_budget()
        for device in set_bits(hints[position] & option.candidates):
            if allocation.allowed(option, 1 << device):
                allocation.take(option, device)
                taken[position] |= 1 << device
    for position, option in enumerate(options):
        while taken[position].bit_count() < option.count:
            progress.check_budget()
            allowed = allocation.allowed(option, option.candidates & ~taken[position])
            if not allowed:
                return None, position
            device = lowest_bit(allowed)
            allocation.take(option, device)
            taken[position] |= 1 << device
    return _picks_from(options, taken), -1
