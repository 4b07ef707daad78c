"""Kubernetes' own depth-first search, allowed only a few wrong turns. It needs no preparation, so it is quick."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.plugins.dra.search.meter import Meter
from moorage_server.plugins.dra.search.problem import MAX_DEVICES_PER_CLAIM, Choice, Option, Problem

MAX_BACKTRACKS = 24
MAX_DEPTH = 128
"""Devices held at once. Each costs up to two Python frames."""

Seen = dict[int, frozenset[int]]
"""For a match constraint, the values still common. For a distinct one, the values used."""


class NotEasy(Exception):
    """First fit gave up without an answer."""


class FirstFit:
    __slots__ = ("choices", "counters", "holders", "meter", "path", "problem", "rooms")

    def __init__(self, problem: Problem, meter: Meter) -> None:
        self.problem = problem
        self.meter = meter
        self.counters: Sequence[int] = problem.counters
        self.holders: dict[int, int] = {}
        """The last claim to take each unshareable unit."""
        self.rooms: dict[int, Sequence[int]] = {}
        """What is left of each shareable unit that has been taken."""
        self.path: list[int] = []
        self.choices: list[Choice] = []

    def run(self) -> tuple[Choice, ...] | None:
        return tuple(reversed(self.choices)) if self._meet(0, 0, {}) else None

    def _meet(self, index: int, size: int, seen: Seen) -> bool:
        """Meet the requests from `index` on. The claim of the one before has `size` devices."""
        requests = self.problem.requests
        if index == len(requests):
            return True
        request = requests[index]
        if index:
            self.meter.check()
            if request.claim != requests[index - 1].claim:
                size = 0
        start = len(self.path)
        for number, option in enumerate(request.options):
            count = option.count
            if not 0 < count <= MAX_DEVICES_PER_CLAIM - size:
                continue
            candidates = self._compatible(option, option.candidates, seen) if option.constraints else option.candidates
            if self._pick(index, option, candidates, count, size + count, seen):
                self.choices.append(Choice(number, tuple(self.path[start : start + count])))
                return True
        return False

    def _pick(self, index: int, option: Option, candidates: Sequence[int], count: int, size: int, seen: Seen) -> bool:
        """Take `count` more of `candidates`, which all suit the constraints, then meet the later requests."""
        if len(candidates) < count:
            self.meter.pruned += 1
            return False
        if len(self.path) == MAX_DEPTH:
            raise NotEasy
        units, meter, holders, rooms, counters = self.problem.units, self.meter, self.holders, self.rooms, self.counters
        claim = self.problem.requests[index].claim
        for position in range(len(candidates) - count + 1):
            unit = candidates[position]
            if unit in holders and (not option.admin or holders[unit] == claim):
                continue
            device = units[unit]
            draws = () if unit in rooms else device.draws
            for counter, amount in draws:
                if amount > counters[counter]:
                    break
            else:
                if device.shareable:
                    room = self._room_after(option, unit)
                    if room is None:
                        continue
                    self.rooms = {**rooms, unit: room}
                else:
                    self.holders = {**holders, unit: claim}
                if draws:
                    self.counters = left = list(counters)
                    for counter, amount in draws:
                        left[counter] -= amount
                meter.steps += 1
                self.path.append(unit)
                after = self._seen_after(option, unit, seen) if option.constraints else seen
                if count == 1:
                    done = self._meet(index + 1, size, after)
                else:
                    rest = candidates[position + 1 :]
                    if after is not seen:
                        rest = self._compatible(option, rest, after)
                    done = self._pick(index, option, rest, count - 1, size, after)
                if done:
                    return True
                self.path.pop()
                self.holders, self.rooms, self.counters = holders, rooms, counters
                meter.backtracks += 1
                if meter.backtracks > MAX_BACKTRACKS:
                    raise NotEasy
        return False

    def _room_after(self, option: Option, unit: int) -> Sequence[int] | None:
        room = list(self.rooms.get(unit, self.problem.units[unit].room))
        for kind, need in enumerate(option.needs[option.candidates.index(unit)] if option.needs else ()):
            if need > room[kind]:
                return None
            room[kind] -= need
        return room

    def _seen_after(self, option: Option, unit: int, seen: Seen) -> Seen:
        """`seen` itself if the unit changes nothing."""
        for number in option.constraints:
            constraint = self.problem.constraints[number]
            values = constraint.values[unit]
            before = seen.get(number)
            if before is None:
                seen = {**seen, number: values}
            elif values != before:
                seen = {**seen, number: before | values if constraint.distinct else before & values}
        return seen

    def _compatible(self, option: Option, candidates: Sequence[int], seen: Seen) -> Sequence[int]:
        for number in option.constraints:
            constraint = self.problem.constraints[number]
            values = constraint.values
            before = seen.get(number)
            if before is None:
                candidates = [unit for unit in candidates if values[unit]]
            elif constraint.distinct:
                candidates = [unit for unit in candidates if values[unit] and before.isdisjoint(values[unit])]
            else:
                candidates = [unit for unit in candidates if not before.isdisjoint(values[unit])]
        return candidates
