"""Allocates the DRA devices of a gang's members together, as one problem for the device solver.

The gang search adds and removes members here as it goes. Allocating one pod at a time could give an early member a
device that a later one needs. So nothing is written to the cluster state, and each added member makes all the claims
that compete with its own be solved again. A gang is a set of pods, its members, that must be placed together. A row is
a node's index in the NumPy arrays. A section is the devices of one pool that a node can reach, and a unit is a device
as the solver sees it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from moorage_server.model.caching import BoundedCache
from moorage_server.model.claims import ClaimSpec, DeviceResult
from moorage_server.model.placement_policy import Policy
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.allocator.build_problem import build_problem, device_union
from moorage_server.plugins.dra.allocator.choice import packing_order
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.plugins.dra.search import (
    Constraint,
    Option,
    RequestChoice,
    SearchDevice,
    SearchProblem,
    SearchRequest,
    solve,
)
from moorage_server.scheduler.gang.members import ClaimUse, DeviceName, PreparedMember

UseOnNode = tuple[ClaimUse, int]
"""A member's use of a claim, and the row of the node that the member is on."""
ChosenDevices = dict[tuple[str, str], tuple[DeviceResult, ...]]
"""Devices by pod key and the pod's name for the claim, as in `Context.chosen`."""


@dataclass(slots=True, eq=False)
class _ClaimProblem:
    """The solver's problem for one claim on one node, with the names that its numbers stand for."""

    problem: SearchProblem
    devices: list[DeviceName]
    """The name of each of the problem's devices."""
    counters: list[Hashable]
    """The pool and key of each of the problem's shared counters."""
    multi_node_devices: set[DeviceName]
    """The devices whose allocation is not tied to the node, so that pods on other nodes may share the claim."""
    pools: set[tuple[str, str]]


class JointDevices:
    """The claims of the members that the search has placed so far. The methods raise CannotEvaluate and OutOfTime."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._claim_problems: BoundedCache[tuple[ClaimSpec, int], _ClaimProblem | None] = BoundedCache(16384)
        self._solutions: BoundedCache[SearchProblem, tuple[RequestChoice, ...] | None] = BoundedCache(4096)
        self._uses_by_claim: dict[str, list[UseOnNode]] = {}
        self._claims_by_pool: dict[tuple[str, str], list[str]] = {}
        """The keys of the claims that may take devices from each pool."""
        self.refusal_is_uncertain = False
        """A refusal involved admin access. Its effect on other claims depends on their order, and only one is tried."""

    def add(self, member: PreparedMember, row: int) -> bool:
        """Add a member, and say whether all claims can still be allocated. Either way, `remove` must follow."""
        uses = member.uses_on(row)
        for use in uses:
            if use.key not in self._uses_by_claim:
                for pool in self._pools((use, row)):
                    self._claims_by_pool.setdefault(pool, []).append(use.key)
            self._uses_by_claim.setdefault(use.key, []).append((use, row))
        for keys in self._competing_sets(use.key for use in uses):
            claims = [self._uses_by_claim[key] for key in keys]
            if self._solve(claims) is None:
                if len(keys) > 1 and any(self._has_admin_access(key) for key in keys):
                    self.refusal_is_uncertain = True
                return False
        return True

    def remove(self, member: PreparedMember, row: int) -> None:
        """Remove the member that was added last."""
        for use in reversed(member.uses_on(row)):
            self._uses_by_claim[use.key].pop()
            if not self._uses_by_claim[use.key]:
                del self._uses_by_claim[use.key]
                for pool in self._pools((use, row)):
                    self._claims_by_pool[pool].pop()

    def clear(self) -> None:
        self._uses_by_claim, self._claims_by_pool, self.refusal_is_uncertain = {}, {}, False

    def fit(self, uses: Sequence[ClaimUse], row: int) -> bool:
        """Whether these claims, each counted as a separate one, can be allocated on a node that has no member yet."""
        return self._solve([[(use, row)] for use in uses]) is not None

    def chosen(self, placed: Iterable[tuple[PreparedMember, int]]) -> ChosenDevices:
        """Devices for the members that were added."""
        results: dict[str, tuple[DeviceResult, ...]] = {}
        for keys in self._competing_sets(self._uses_by_claim):
            solved = self._solve([self._uses_by_claim[key] for key in keys])
            assert solved is not None
            results.update(zip(keys, solved, strict=True))
        uses = ((member, use) for member, row in placed for use in member.uses_on(row) if use.fixed is None)
        return {(member.pod.meta.key, use.entry): results[use.key] for member, use in uses}

    def _competing_sets(self, keys: Iterable[str]) -> list[list[str]]:
        """These claims and all that compete with them, split into sets that have no pool in common."""
        seen: set[str] = set()
        pools: set[tuple[str, str]] = set()
        sets = []
        for start in keys:
            if start in seen:
                continue
            seen.add(start)
            found = [start]
            for key in found:
                for pool in self._pools(self._uses_by_claim[key][0]) - pools:
                    pools.add(pool)
                    found += [other for other in self._claims_by_pool[pool] if other not in seen]
                    seen.update(self._claims_by_pool[pool])
            # Claims with admin access go last, since they make a device unavailable to the requests after them.
            sets.append(sorted(found, key=lambda key: (self._has_admin_access(key), key)))
        return sets

    def _has_admin_access(self, claim_key: str) -> bool:
        use, _ = self._uses_by_claim[claim_key][0]
        return use.admin

    def _solve(self, claims: Sequence[Sequence[UseOnNode]]) -> list[tuple[DeviceResult, ...]] | None:
        """The devices for each claim, or None if they cannot all be allocated. A claim is given as its uses."""
        self._context.budget.check()
        parts = []
        for claim_uses in claims:
            per_user = [each for use, row in claim_uses if (each := self._claim_problem(use.spec, row)) is not None]
            if len(per_user) < len(claim_uses):
                return None
            parts.append((per_user[0], _requests_for_all_users(claim_uses, per_user)))
        problem, devices = _merge_problems(parts)
        if problem not in self._solutions:
            self._solutions.remember(problem, solve(problem, self._context.budget).choices)
        if (choices := self._solutions[problem]) is None:
            return None
        # The solver gives one choice for each request, in the order of the claims.
        remaining, allocations = iter(choices), []
        for (use, _), *_ in claims:
            results: list[DeviceResult] = []
            for request in use.spec.requests:
                choice = next(remaining)
                name = request.alternatives[choice.option].name
                results += [DeviceResult(name, *devices[unit]) for unit in choice.devices]
            allocations.append(tuple(results))
        return allocations

    def _pools(self, use_on_node: UseOnNode) -> set[tuple[str, str]]:
        use, row = use_on_node
        claim_problem = self._claim_problem(use.spec, row)
        return claim_problem.pools if claim_problem else set()

    def _claim_problem(self, spec: ClaimSpec, row: int) -> _ClaimProblem | None:
        """None if the claim cannot be allocated on that node even by itself."""
        if (spec, row) in self._claim_problems:
            return self._claim_problems[spec, row]
        return self._claim_problems.remember((spec, row), _build_claim_problem(spec, row, self._context))


def _build_claim_problem(spec: ClaimSpec, row: int, context: Context) -> _ClaimProblem | None:
    device_index = context.state.index(DeviceIndex)
    demand = device_index.demand((spec,))
    found = device_index.search(demand, row, context.policy, context.budget)
    if not isinstance(found, DevicesFound):
        return None
    node_devices = device_index.node_devices(demand, row)
    candidates = [node_devices.candidates(subrequest) for subrequest in demand.subrequests]
    if context.policy is not Policy.SPREAD:
        candidates = [sorted(group, key=packing_order(node_devices)) for group in candidates]
    device_refs = device_union(*candidates)
    claim_problem = _ClaimProblem(build_problem(node_devices, candidates, device_refs), [], [], set(), set())
    sections_with_counters = set()
    for (number, index), unit in zip(device_refs, claim_problem.problem.devices, strict=True):
        section = found.sections[number]
        pool, device, reach = (section.pool.driver, section.pool.name), section.devices[index], section.reaches[index]
        claim_problem.devices.append((*pool, device.name))
        claim_problem.pools.add(pool)
        # Pods on other nodes can share the device unless it is node-local, has bindsToNode, or has a node selector of
        # several terms.
        if not (reach.node or device.binds_to_node or (reach.selector is not None and len(reach.selector.terms) > 1)):
            claim_problem.multi_node_devices.add(claim_problem.devices[-1])
        # `build_problem` lists a section's counters when it first meets a device that consumes them.
        if unit.consumes_counters and number not in sections_with_counters:
            sections_with_counters.add(number)
            claim_problem.counters += [(pool, key) for key in section.counters]
    return claim_problem


def _requests_for_all_users(
    claim_uses: Sequence[UseOnNode], per_user: Sequence[_ClaimProblem]
) -> tuple[SearchRequest, ...]:
    """A claim's requests, limited to devices that all its users can reach, and to those that the caller chose."""
    first, fixed = per_user[0], {use.fixed for use, _ in claim_uses if use.fixed is not None}
    spans_nodes = len({row for _, row in claim_uses}) > 1
    if not fixed and not spans_nodes:
        return first.problem.requests
    common = set.intersection(*(each.multi_node_devices for each in per_user)) if spans_nodes else set(first.devices)

    def narrow(option: Option, name: str) -> Option:
        devices = (first.devices[unit] for unit in option.candidates)
        kept = [
            index
            for index, device in enumerate(devices)
            if device in common and all((name, device) in each for each in fixed)
        ]
        needs = tuple(option.needs[index] for index in kept) if option.needs else ()
        return Option(
            option.count, tuple(option.candidates[index] for index in kept), needs, option.constraints, option.admin
        )

    first_use, _ = claim_uses[0]
    requests = []
    for request, declared in zip(first.problem.requests, first_use.spec.requests, strict=True):
        names = [alternative.name for alternative in declared.alternatives]
        requests.append(SearchRequest(0, tuple(map(narrow, request.options, names))))
    return tuple(requests)


def _merge_problems(
    parts: Sequence[tuple[_ClaimProblem, tuple[SearchRequest, ...]]],
) -> tuple[SearchProblem, list[DeviceName]]:
    """Combine the problems of claims on any nodes into one, and give the name of each of its devices.

    A constraint applies only within its claim, so the numbers of attribute values need not agree between claims.
    """
    units: dict[DeviceName, SearchDevice] = {}
    counters: dict[Hashable, int] = {}
    left: list[int] = []
    for claim_problem in dict.fromkeys(claim_problem for claim_problem, _ in parts):
        for counter, amount in zip(claim_problem.counters, claim_problem.problem.counters, strict=True):
            # A counter that is met for the first time gets the next number.
            if counters.setdefault(counter, len(counters)) == len(left):
                left.append(amount)
        for device, unit in zip(claim_problem.devices, claim_problem.problem.devices, strict=True):
            consumed = tuple(
                [(counters[claim_problem.counters[counter]], amount) for counter, amount in unit.consumes_counters]
            )
            units[device] = SearchDevice(unit.shareable, unit.capacity, consumed)
    numbers = {device: number for number, device in enumerate(units)}
    requests: list[SearchRequest] = []
    constraints: list[Constraint] = []
    for claim, (claim_problem, claim_requests) in enumerate(parts):
        unit_numbers = [numbers[device] for device in claim_problem.devices]
        requests += [
            SearchRequest(
                claim, tuple([_renumber_option(option, unit_numbers, len(constraints)) for option in request.options])
            )
            for request in claim_requests
        ]
        for constraint in claim_problem.problem.constraints:
            values = dict(zip(claim_problem.devices, constraint.values, strict=True))
            constraints.append(
                Constraint(constraint.distinct, tuple([values.get(device, frozenset()) for device in units]))
            )
    return SearchProblem(tuple(units.values()), tuple(requests), tuple(left), tuple(constraints)), list(units)


def _renumber_option(option: Option, units: Sequence[int], first_constraint: int) -> Option:
    candidates = tuple([units[unit] for unit in option.candidates])
    constraints = tuple([first_constraint + number for number in option.constraints])
    return Option(option.count, candidates, option.needs, constraints, option.admin)
