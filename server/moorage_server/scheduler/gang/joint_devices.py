"""The devices of several members, solved as one problem. Nothing is charged, so no choice is ever final."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import ClaimSpec, DeviceResult
from moorage_server.model.policy import Policy
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.build_problem import build_problem, spots_in
from moorage_server.plugins.dra.allocator.choice import packing_order
from moorage_server.plugins.dra.index.devices import DeviceIndex, Found
from moorage_server.plugins.dra.search import Choice, Constraint, Option, Problem, Request, Unit, solve
from moorage_server.scheduler.gang.members import DeviceName, Member, Use

Site = tuple[Use, int]
"""A use of a claim, and the row of its member."""
Chosen = dict[tuple[str, str], tuple[DeviceResult, ...]]


@dataclass(slots=True, eq=False)
class _Posed:
    """One claim on one node."""

    problem: Problem
    devices: list[DeviceName]
    """For each unit."""
    counters: list[Hashable]
    portable: set[DeviceName]
    """The devices whose allocation is not tied to the node."""
    pools: set[tuple[str, str]]


class JointDevices:
    """The methods raise Unjudgeable and OutOfTime."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._posed: BoundedCache[tuple[ClaimSpec, int], _Posed | None] = BoundedCache(16384)
        self._solved: BoundedCache[Problem, tuple[Choice, ...] | None] = BoundedCache(4096)
        self._sites: dict[str, list[Site]] = {}
        self._claims: dict[tuple[str, str], list[str]] = {}
        """The claims that may draw on each pool."""
        self.doubtful = False
        """A refusal involved admin access, whose effect on other claims depends on their order."""

    def add(self, member: Member, row: int) -> bool:
        """Whether all claims can still be met. Either way, `remove` must follow."""
        uses = member.uses_on(row)
        for use in uses:
            if use.key not in self._sites:
                for pool in self._pools((use, row)):
                    self._claims.setdefault(pool, []).append(use.key)
            self._sites.setdefault(use.key, []).append((use, row))
        for keys in self._rivals(use.key for use in uses):
            claims = [self._sites[key] for key in keys]
            if self._solve(claims) is None:
                self.doubtful |= len(claims) > 1 and any(sites[0][0].admin for sites in claims)
                return False
        return True

    def remove(self, member: Member, row: int) -> None:
        """The member that was added last."""
        for use in reversed(member.uses_on(row)):
            self._sites[use.key].pop()
            if not self._sites[use.key]:
                del self._sites[use.key]
                for pool in self._pools((use, row)):
                    self._claims[pool].pop()

    def clear(self) -> None:
        self._sites, self._claims, self.doubtful = {}, {}, False

    def fit(self, uses: Sequence[Use], row: int) -> bool:
        """Whether these claims, taken as different ones, can be met on a node that has no member yet."""
        return self._solve([[(use, row)] for use in uses]) is not None

    def chosen(self, placed: Iterable[tuple[Member, int]]) -> Chosen:
        """Devices for the members that were added, in the form of `Context.chosen`."""
        results: dict[str, tuple[DeviceResult, ...]] = {}
        for keys in self._rivals(self._sites):
            solved = self._solve([self._sites[key] for key in keys])
            assert solved is not None
            results.update(zip(keys, solved, strict=True))
        uses = ((member, use) for member, row in placed for use in member.uses_on(row) if use.fixed is None)
        return {(member.pod.meta.key, use.entry): results[use.key] for member, use in uses}

    def _rivals(self, keys: Iterable[str]) -> list[list[str]]:
        """These claims and all that they compete with, in sets that have no pool in common."""
        seen: set[str] = set()
        pools: set[tuple[str, str]] = set()
        sets = []
        for start in keys:
            if start in seen:
                continue
            seen.add(start)
            found = [start]
            for key in found:
                for pool in self._pools(self._sites[key][0]) - pools:
                    pools.add(pool)
                    found += [other for other in self._claims[pool] if other not in seen]
                    seen.update(self._claims[pool])
            # Admin access closes a device to the requests after it.
            sets.append(sorted(found, key=lambda key: (self._sites[key][0][0].admin, key)))
        return sets

    def _solve(self, claims: Sequence[Sequence[Site]]) -> list[tuple[DeviceResult, ...]] | None:
        self._context.budget.check()
        parts = []
        for sites in claims:
            posed = [each for use, row in sites if (each := self._pose(use.spec, row)) is not None]
            if len(posed) < len(sites):
                return None
            parts.append((posed[0], _narrowed(sites, posed)))
        problem, devices = _merged(parts)
        if problem not in self._solved:
            self._solved.remember(problem, solve(problem, self._context.budget).choices)
        if (choices := self._solved[problem]) is None:
            return None
        picks = iter(choices)
        return [
            tuple(
                DeviceResult(request.alternatives[choice.option].name, *devices[unit])
                for request, choice in zip(sites[0][0].spec.requests, picks, strict=False)
                for unit in choice.units
            )
            for sites in claims
        ]

    def _pools(self, site: Site) -> set[tuple[str, str]]:
        return posed.pools if (posed := self._pose(site[0].spec, site[1])) else set()

    def _pose(self, spec: ClaimSpec, row: int) -> _Posed | None:
        """None if the claim cannot be met there even alone."""
        if (spec, row) in self._posed:
            return self._posed[spec, row]
        return self._posed.remember((spec, row), _pose(spec, row, self._context))


def _pose(spec: ClaimSpec, row: int, context: Context) -> _Posed | None:
    book = context.state.index(DeviceIndex)
    demand = book.demand((spec,))
    found = book.search(demand, row, context.policy, context.budget)
    if not isinstance(found, Found):
        return None
    scene = book.node_devices(demand, row)
    candidates = [scene.candidates(want) for want in demand.subrequests]
    if context.policy is not Policy.SPREAD:
        candidates = [sorted(group, key=packing_order(scene)) for group in candidates]
    spots = spots_in(*candidates)
    posed = _Posed(build_problem(scene, candidates, spots), [], [], set(), set())
    drawn_on = set()
    for (number, index), unit in zip(spots, posed.problem.units, strict=True):
        section = found.sections[number]
        pool, device, reach = (section.pool.driver, section.pool.name), section.devices[index], section.reaches[index]
        posed.devices.append((*pool, device.name))
        posed.pools.add(pool)
        if not (reach.node or device.binds_to_node or (reach.selector is not None and len(reach.selector.terms) > 1)):
            posed.portable.add(posed.devices[-1])
        # `pose` lists a section's counters when it first meets a device that draws on them.
        if unit.draws and number not in drawn_on:
            drawn_on.add(number)
            posed.counters += [(pool, key) for key in section.counters]
    return posed


def _narrowed(sites: Sequence[Site], posed: Sequence[_Posed]) -> tuple[Request, ...]:
    """The first user's requests, with only the devices that every user can reach and accepts."""
    first, fixed = posed[0], {use.fixed for use, _ in sites if use.fixed is not None}
    spanning = len({row for _, row in sites}) > 1
    if not fixed and not spanning:
        return first.problem.requests
    common = set.intersection(*(each.portable for each in posed)) if spanning else set(first.devices)

    def narrow(option: Option, name: str) -> Option:
        devices = (first.devices[unit] for unit in option.candidates)
        kept = [at for at, one in enumerate(devices) if one in common and all((name, one) in each for each in fixed)]
        needs = tuple(option.needs[at] for at in kept) if option.needs else ()
        return Option(
            option.count, tuple(option.candidates[at] for at in kept), needs, option.constraints, option.admin
        )

    return tuple(
        Request(0, tuple(map(narrow, request.options, (each.name for each in asked.alternatives))))
        for request, asked in zip(first.problem.requests, sites[0][0].spec.requests, strict=True)
    )


def _merged(parts: Sequence[tuple[_Posed, tuple[Request, ...]]]) -> tuple[Problem, list[DeviceName]]:
    """One problem for claims on any nodes. A constraint stays within its claim, so values need no common numbers."""
    units: dict[DeviceName, Unit] = {}
    counters: dict[Hashable, int] = {}
    left: list[int] = []
    for posed in dict.fromkeys(posed for posed, _ in parts):
        for counter, amount in zip(posed.counters, posed.problem.counters, strict=True):
            if counters.setdefault(counter, len(counters)) == len(left):
                left.append(amount)
        for device, unit in zip(posed.devices, posed.problem.units, strict=True):
            draws = tuple([(counters[posed.counters[counter]], amount) for counter, amount in unit.draws])
            units[device] = Unit(unit.shareable, unit.room, draws)
    numbers = {device: number for number, device in enumerate(units)}
    requests: list[Request] = []
    constraints: list[Constraint] = []
    for claim, (posed, own) in enumerate(parts):
        moved = [numbers[device] for device in posed.devices]
        requests += [
            Request(claim, tuple([_moved(option, moved, len(constraints)) for option in request.options]))
            for request in own
        ]
        for constraint in posed.problem.constraints:
            values = dict(zip(posed.devices, constraint.values, strict=True))
            constraints.append(Constraint(constraint.distinct, tuple([values.get(one, frozenset()) for one in units])))
    return Problem(tuple(units.values()), tuple(requests), tuple(left), tuple(constraints)), list(units)


def _moved(option: Option, units: Sequence[int], first_constraint: int) -> Option:
    candidates = tuple([units[unit] for unit in option.candidates])
    constraints = tuple([first_constraint + number for number in option.constraints])
    return Option(option.count, candidates, option.needs, constraints, option.admin)
