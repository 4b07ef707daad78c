"""The depth-first search that Kubernetes' DRA allocator uses, with a limit on backtracking.

It gives each request the first devices that are allowed, and undoes a choice when a later request cannot be met. It
needs no preparation, so `solve` tries it first, and turns to a stronger search only if this one gives up.

An *option* is one alternative (subrequest) of a request. A *shareable* device has allowMultipleAllocations, and a
*share* is one allocation of it.
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM, Option, RequestChoice, SearchProblem
from moorage_server.plugins.dra.search.progress import SearchProgress

MAX_BACKTRACKS = 24
MAX_DEPTH = 128
"""The most devices that may be chosen at once. Each takes up to two frames of Python's stack."""

ConstraintValues = dict[int, frozenset[int]]
"""By constraint: the values that all chosen devices have (matchAttribute), or that any has (distinctAttribute)."""


class FirstFitGaveUp(Exception):
    """A limit was reached before the answer was known."""


class FirstFit:
    """One search. `counters`, `owners` and `capacities` are replaced rather than edited, which makes undoing easy."""

    __slots__ = ("capacities", "choices", "chosen", "counters", "owners", "problem", "progress")

    def __init__(self, problem: SearchProblem, progress: SearchProgress) -> None:
        self.problem = problem
        self.progress = progress
        self.counters: Sequence[int] = problem.counters
        """What is left of each shared counter."""
        self.owners: dict[int, int] = {}
        """For each unshareable device that has been chosen, the last claim that took it."""
        self.capacities: dict[int, Sequence[int]] = {}
        """For each shareable device that has been chosen, what is left of its capacities."""
        self.chosen: list[int] = []
        """The devices chosen so far, for all requests in order."""
        self.choices: list[RequestChoice] = []
        """Filled in as a successful search returns, and so with the last request first."""

    def run(self) -> tuple[RequestChoice, ...] | None:
        """A choice for each request, or None if there is no solution. Raises FirstFitGaveUp."""
        return tuple(reversed(self.choices)) if self._meet_requests(0, 0, {}) else None

    def _meet_requests(self, index: int, claim_size: int, seen: ConstraintValues) -> bool:
        """Meet the requests from `index` on. The previous request's claim has `claim_size` devices so far."""
        requests = self.problem.requests
        if index == len(requests):
            return True
        request = requests[index]
        if index > 0:
            self.progress.check_budget()
            if request.claim != requests[index - 1].claim:
                claim_size = 0
        start = len(self.chosen)
        for option_index, option in enumerate(request.options):
            count = option.count
            if not 0 < count <= MAX_DEVICES_PER_CLAIM - claim_size:
                continue
            candidates = self._compatible(option, option.candidates, seen) if option.constraints else option.candidates
            if self._choose_devices(index, option, candidates, count, claim_size + count, seen):
                self.choices.append(RequestChoice(option_index, tuple(self.chosen[start : start + count])))
                return True
        return False

    def _choose_devices(
        self, index: int, option: Option, candidates: Sequence[int], count: int, claim_size: int, seen: ConstraintValues
    ) -> bool:
        """Take `count` more of `candidates`, which all satisfy the constraints, and then meet the later requests."""
        progress = self.progress
        if len(candidates) < count:
            progress.pruned += 1
            return False
        if len(self.chosen) == MAX_DEPTH:
            raise FirstFitGaveUp
        owners, capacities, counters = self.owners, self.capacities, self.counters
        claim = self.problem.requests[index].claim
        for position in range(len(candidates) - count + 1):
            device = candidates[position]
            # Admin access may take a device that another claim has chosen, but not one that its own claim has.
            if device in owners and (not option.admin or owners[device] == claim):
                continue
            if not self._try_take(option, device, claim):
                continue
            progress.steps += 1
            self.chosen.append(device)
            seen_after = self._values_after(option, device, seen) if option.constraints else seen
            if count == 1:
                solved = self._meet_requests(index + 1, claim_size, seen_after)
            else:
                rest = candidates[position + 1 :]
                if seen_after is not seen:
                    rest = self._compatible(option, rest, seen_after)
                solved = self._choose_devices(index, option, rest, count - 1, claim_size, seen_after)
            if solved:
                return True
            self.chosen.pop()
            self.owners, self.capacities, self.counters = owners, capacities, counters
            progress.backtracks += 1
            if progress.backtracks > MAX_BACKTRACKS:
                raise FirstFitGaveUp
        return False

    def _try_take(self, option: Option, device: int, claim: int) -> bool:
        """Take the device, or a share of it. Returns False, and changes nothing, if counters or capacity are short."""
        spec = self.problem.devices[device]
        # Only the first share of a device consumes its counters.
        consumed = () if device in self.capacities else spec.consumes_counters
        for counter, amount in consumed:
            if amount > self.counters[counter]:
                return False
        if spec.shareable:
            capacity = self._capacity_after(option, device)
            if capacity is None:
                return False
            self.capacities = {**self.capacities, device: capacity}
        else:
            self.owners = {**self.owners, device: claim}
        if consumed:
            counters = list(self.counters)
            for counter, amount in consumed:
                counters[counter] -= amount
            self.counters = counters
        return True

    def _capacity_after(self, option: Option, device: int) -> Sequence[int] | None:
        """What would be left of a shareable device after one more share. None if the share does not fit."""
        left = list(self.capacities.get(device, self.problem.devices[device].capacity))
        share = option.needs[option.candidates.index(device)] if option.needs else ()
        for position, amount in enumerate(share):
            if amount > left[position]:
                return None
            left[position] -= amount
        return left

    def _values_after(self, option: Option, device: int, seen: ConstraintValues) -> ConstraintValues:
        """The constraints' values once the device is chosen. Returns `seen` itself if nothing changes."""
        for constraint_index in option.constraints:
            constraint = self.problem.constraints[constraint_index]
            values = constraint.values[device]
            before = seen.get(constraint_index)
            if before is None:
                seen = {**seen, constraint_index: values}
            elif values != before:
                seen = {**seen, constraint_index: before | values if constraint.distinct else before & values}
        return seen

    def _compatible(self, option: Option, candidates: Sequence[int], seen: ConstraintValues) -> Sequence[int]:
        """The candidates that the option's constraints allow, given the devices chosen so far."""
        for constraint_index in option.constraints:
            constraint = self.problem.constraints[constraint_index]
            values = constraint.values
            before = seen.get(constraint_index)
            if before is None:
                candidates = [device for device in candidates if values[device]]
            elif constraint.distinct:
                candidates = [device for device in candidates if values[device] and before.isdisjoint(values[device])]
            else:
                candidates = [device for device in candidates if not before.isdisjoint(values[device])]
        return candidates
