"""Finds the device allocation that Kubernetes would find first, without trying every combination as Kubernetes does.

Kubernetes goes through the requests in order. For each it chooses an *option* (a subrequest), and then that option's
devices one by one. Each such choice is a *move*. This search makes the same moves in the same order, but makes only
the earliest move after which the rest can still be met, so it never backtracks. FeasibilitySearch says whether they
can, by returning any solution. The last solution is kept, because it often proves that the next move is safe too.

`solve` calls this when the simple depth-first search gives up. Sets of devices are bitmasks.

A *shareable* device has allowMultipleAllocations, and a *share* is one allocation of it. An option's `share_id` stands
for how much capacity each of its shares takes, and is unrelated to Kubernetes' shareID.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bitmasks import set_bits, union
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingOption, PendingRequest
from moorage_server.plugins.dra.search.feasibility import FeasibilitySearch, Picks
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM, RequestChoice, SearchProblem
from moorage_server.plugins.dra.search.progress import SearchProgress

MIN_REQUESTS_TO_REPAIR = 8
"""With fewer requests left, solving them all again costs no more than repairing the last solution."""

Solution = dict[int, tuple[int, int]]
"""For each request that is not yet met, the index of its option and the devices that it has yet to take."""


class _SearchPoint(NamedTuple):
    """The state after some moves."""

    allocation: AllocationState
    request_index: int
    """The first request that is not yet met."""
    option: PendingOption | None
    """That request's option. If it is None the next move is an option's index, and otherwise it is a device."""
    choices: tuple[RequestChoice, ...]


def first_solution(problem: SearchProblem, progress: SearchProgress) -> tuple[RequestChoice, ...] | None:
    """A choice for each request, or None if there is no solution."""
    return _OrderedSearch(problem, CompiledProblem(problem, progress)).run()


def _solution_from(picks: Picks) -> Solution:
    solution: Solution = {}
    for request_index, option_index, devices in picks:
        _add_devices(solution, request_index, option_index, devices)
    return solution


def _add_devices(solution: Solution, request_index: int, option_index: int, devices: int) -> None:
    _, earlier_devices = solution.get(request_index, (option_index, 0))
    solution[request_index] = option_index, earlier_devices | devices


class _OrderedSearch:
    def __init__(self, problem: SearchProblem, compiled: CompiledProblem) -> None:
        self.problem = problem
        self.compiled = compiled
        self.feasibility = FeasibilitySearch(compiled)
        self.requests = [compiled.easiest_options(request) for request in compiled.requests]
        """The requests, with only the options that matter to whether a solution exists."""
        self.taken_instead: dict[tuple[int, int], int] = defaultdict(int)
        """By (devices that an option had to skip, its share id), the devices that it took instead.

        A later option that accepts one of the taken devices cannot have a skipped one either. If it could, the two
        options could swap devices, and the first would not have had to skip any.
        """

    def run(self) -> tuple[RequestChoice, ...] | None:
        point = _SearchPoint(AllocationState(self.compiled), request_index=0, option=None, choices=())
        solution = self._complete(point)
        if solution is None:
            return None
        # The first allowed move is usually right many times in a row, and one feasibility search can confirm the whole
        # run. The length of the run that is tried doubles after a success and halves after a failure.
        stride = 2
        while point.request_index < len(self.requests):
            first_move = next(self._moves(point))
            if first_move == self._next_move_in(solution, point):
                point = self._advance(point, first_move)
            elif stride > 1:
                ahead = self._make_first_moves(point, stride)
                if ahead is not None and (found := self._complete(ahead)) is not None:
                    point, solution = ahead, found
                    stride *= 2
                else:
                    stride //= 2
            elif (repaired := self._repair(point, solution, first_move)) is not None:
                solution = repaired
                stride = 2
            else:
                solution = self._solution_with_earliest_move(point, solution)
                move = self._next_move_in(solution, point)
                point = self._advance(self._skip_to(point, move), move)
                stride = 2 if move == first_move else 1
        return point.choices

    def _make_first_moves(self, point: _SearchPoint, count: int) -> _SearchPoint | None:
        """Make the first allowed move `count` times. None if that leads to a point where no move is allowed."""
        for _ in range(count):
            if point.request_index == len(self.requests):
                break
            move = next(self._moves(point), None)
            if move is None:
                return None
            point = self._advance(point, move)
        return point

    def _solution_with_earliest_move(self, point: _SearchPoint, solution: Solution) -> Solution:
        """A solution whose next move is as early as possible.

        It tests all the moves before the known solution's at once, then the first alone, and then bisects the rest.
        """
        earlier = self._moves_before(point, self._next_move_in(solution, point))
        batch_sizes = iter([len(earlier), 1])
        needs_several = point.option is not None and point.option.count > 1
        while earlier:
            batch = earlier[: next(batch_sizes, (len(earlier) + 1) // 2)]
            if needs_several and any(self.compiled.shareable >> device & 1 for device in batch):
                # A batch splits the option in two, and both parts could then take a share of the same device.
                batch = batch[:1]
            found = self._complete_with_one_of(point, batch)
            if found is None:
                del earlier[: len(batch)]
            else:
                solution = found
                del earlier[earlier.index(self._next_move_in(solution, point)) :]
        return solution

    def _repair(self, point: _SearchPoint, solution: Solution, device: int) -> Solution | None:
        """Try to make the solution take `device` next, by solving again only the requests that conflict with that.

        None means only that this shortcut failed. Such a solution may still exist.
        """
        compiled, option = self.compiled, point.option
        if option is None or len(self.requests) - point.request_index < MIN_REQUESTS_TO_REPAIR:
            return None
        contested = compiled.with_linked_devices(1 << device)
        for constraint in option.match_constraints:
            attribute = compiled.attributes[constraint]
            contested |= attribute.devices_with_any(attribute.values_of[device])
        later = []
        for request_index in range(point.request_index + 1, len(self.requests)):
            option_index, devices = solution[request_index]
            later.append((self._option(request_index, option_index), devices))
        changed_claims = {option.claim, *(other.claim for other, devices in later if devices & contested)}

        allocation = point.allocation.copy()
        kept: Solution = {}
        to_solve: list[PendingRequest] = []
        for other, devices in later:
            is_constrained = other.match_constraints or other.distinct_constraints
            if devices & contested or (is_constrained and other.claim in changed_claims):
                to_solve.append(self.requests[other.request_index])
                continue
            compiled.progress.check_budget()
            kept[other.request_index] = other.option_index, devices
            for kept_device in set_bits(devices):
                allocation.take(other, kept_device)
        if len(to_solve) > len(kept) or not allocation.allowed(option, 1 << device):
            return None

        allocation.take(option, device)
        if option.count > 1:
            to_solve.append((option.after_taking(device),))
        picks = self.feasibility.find_any(allocation, to_solve)
        if picks is None:
            return None
        return kept | _solution_from([(option.request_index, option.option_index, 1 << device), *picks])

    def _complete_with_one_of(self, point: _SearchPoint, moves: list[int]) -> Solution | None:
        """Any solution that makes one of these moves, or None if there is none."""
        option = point.option
        if option is None:
            options = tuple(each for each in self.compiled.requests[point.request_index] if each.option_index in moves)
            return self._complete_as(point, [self.compiled.easiest_options(options)])
        if len(moves) == 1:
            found = self._complete(self._advance(point, moves[0]))
            if found is not None:
                _add_devices(found, point.request_index, option.option_index, 1 << moves[0])
            return found
        # Split the option into one device out of the moves, and the rest out of all its candidates.
        parts = [(replace(option, count=1, candidates=union(1 << device for device in moves)),)]
        if option.count > 1:
            parts.append((replace(option, count=option.count - 1),))
        return self._complete_as(point, parts)

    def _complete(self, point: _SearchPoint) -> Solution | None:
        """Any solution that continues from this point, or None if there is none."""
        if point.option is not None:
            return self._complete_as(point, [(point.option,)])
        # The slice is empty once every request is met.
        return self._complete_as(point, self.requests[point.request_index : point.request_index + 1])

    def _complete_as(self, point: _SearchPoint, current: Sequence[PendingRequest]) -> Solution | None:
        """Like `_complete`, with `current` in place of the point's own request."""
        picks = self.feasibility.find_any(point.allocation, [*current, *self.requests[point.request_index + 1 :]])
        return None if picks is None else _solution_from(picks)

    def _option(self, request_index: int, option_index: int) -> PendingOption:
        return next(option for option in self.compiled.requests[request_index] if option.option_index == option_index)

    def _ordered_candidates(self, option: PendingOption) -> tuple[int, ...]:
        return self.problem.requests[option.request_index].options[option.option_index].candidates

    def _moves(self, point: _SearchPoint) -> Iterator[int]:
        """The moves that are allowed at this point, in Kubernetes' order."""
        allocation = point.allocation
        if point.option is not None:
            allowed = allocation.allowed(point.option, point.option.candidates)
            return (device for device in self._ordered_candidates(point.option) if allowed >> device & 1)
        return (
            option.option_index
            for option in self.compiled.requests[point.request_index]
            if allocation.claim_sizes.get(option.claim, 0) + option.count <= MAX_DEVICES_PER_CLAIM
            and allocation.allowed(option, option.candidates).bit_count() >= option.count
        )

    def _moves_before(self, point: _SearchPoint, move: int) -> list[int]:
        return list(takewhile(lambda other: other != move, self._moves(point)))

    def _next_move_in(self, solution: Solution, point: _SearchPoint) -> int:
        option_index, devices = solution[point.request_index]
        if point.option is None:
            return option_index
        devices &= point.option.candidates
        return next(device for device in self._ordered_candidates(point.option) if devices >> device & 1)

    def _skip_to(self, point: _SearchPoint, move: int) -> _SearchPoint:
        """Remove the candidates before `move`, once it is proven that no solution gives them to this option."""
        option = point.option
        if option is None:
            return point
        skipped = union(1 << device for device in self._moves_before(point, move))
        if skipped and self._can_swap_devices(option):
            self.taken_instead[skipped, option.share_id] |= 1 << move
        return point._replace(option=replace(option, candidates=option.candidates & ~skipped))

    def _can_swap_devices(self, option: PendingOption) -> bool:
        """Whether any of the option's candidates could replace any other, whichever other devices it has."""
        if self.compiled.has_admin or option.match_constraints or option.distinct_constraints:
            return False
        return option.count == 1 or not option.candidates & self.compiled.shareable

    def _start_option(self, request_index: int, option_index: int) -> PendingOption:
        """The option, without the candidates that `taken_instead` rules out."""
        option = self._option(request_index, option_index)
        if not self._can_swap_devices(option):
            return option
        ruled_out = 0
        for (skipped, share_id), taken in self.taken_instead.items():
            if share_id == option.share_id and taken & option.candidates:
                ruled_out |= skipped
        return replace(option, candidates=option.candidates & ~ruled_out)

    def _advance(self, point: _SearchPoint, move: int) -> _SearchPoint:
        """The point after making the move."""
        self.compiled.progress.check_budget()
        allocation, request_index, option, choices = point
        if option is None:
            started = self._start_option(request_index, move)
            return _SearchPoint(allocation, request_index, started, (*choices, RequestChoice(move, ())))
        allocation = allocation.copy()
        allocation.take(option, move)
        choices = (*choices[:-1], RequestChoice(option.option_index, (*point.choices[-1].devices, move)))
        if option.count == 1:
            return _SearchPoint(allocation, request_index + 1, None, choices)
        return _SearchPoint(allocation, request_index, option.after_taking(move), choices)
