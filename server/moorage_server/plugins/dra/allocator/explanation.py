"""Explains why a node's devices cannot meet a demand (the claims to allocate together).

The main tool is a funnel. For one subrequest, it counts how many of the node's devices remain after each test in STEPS.
If a count falls below what is requested, that test is the reason. If every request could be met on its own, further
searches find a minimal set of requests that cannot be met together, and what they compete for.

A subrequest is one way to meet a request: its `exactly` field, or an entry of `firstAvailable`. A section is the part
of one resource pool that the node can reach, and a set of its devices is a bitmask.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from moorage_server.model.reasons import RequestFunnel
from moorage_server.model.search_budget import OutOfTime, SearchBudget
from moorage_server.model.slices import OPTIONAL_NODE_OPERATIONS
from moorage_server.plugins.dra.allocator.build_problem import (
    DeviceRef,
    NodeDevices,
    build_problem,
    device_union,
    with_capacity,
    within_counters,
)
from moorage_server.plugins.dra.allocator.choice import constraint_name
from moorage_server.plugins.dra.allocator.demand import ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.allocator.usage import PoolHealth, bits
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, SearchProblem, solve

STEPS = ("reachable", "class", "selector", "taken", "taint", "capacity", "counters", "constraint")

_STEPS_BEFORE_USAGE = ("reachable", "class", "selector")
_SHORT_CAUSES = {
    "reachable": "have too few devices for request {request}",
    "class": "have too few devices of class {device_class} for request {request}",
    "selector": "have too few matching devices for request {request}",
    "taken": "have too few free devices for request {request}",
    "taint": "have device taints that request {request} does not tolerate",
    "capacity": "have too little device capacity for request {request}",
    "counters": "have too few shared counters left for request {request}",
    "constraint": "have too few free devices that meet the constraints on request {request}",
}
_CLAUSES = {
    "selector": ("matches", "match"),
    "taken": ("is free", "are free"),
    "taint": ("has no untolerated taint", "have no untolerated taint"),
    "capacity": ("has the capacity", "have the capacity"),
    "counters": ("fits the shared counters", "fit the shared counters"),
}
"""For each step, the singular and the plural of the words that follow its count."""


class _Funnel:
    """How many of a node's devices remain for one subrequest after each of the STEPS."""

    def __init__(self, node_devices: NodeDevices, subrequest: SubRequest) -> None:
        self.subrequest = subrequest
        self.counts = dict.fromkeys(STEPS, 0)
        self.lacks_node_feature = False
        """Whether some matching devices are not counted as reachable because the node lacks a feature."""
        for _, matching, usage in node_devices.matching(subrequest):
            free = matching.selected if subrequest.alternative.admin else matching.selected & usage.free
            large_enough = with_capacity(usage, free & matching.tolerated, subrequest)
            self.lacks_node_feature |= bool(matching.selected & usage.layout.lacking_node_feature)
            remaining = {
                "reachable": usage.layout.all_devices,
                "class": matching.of_class,
                "selector": matching.selected,
                "taken": free,
                "taint": free & matching.tolerated,
                "capacity": large_enough,
                "counters": large_enough & within_counters(usage, subrequest),
            }
            for step, mask in remaining.items():
                self.counts[step] += (mask & ~usage.layout.lacking_node_feature).bit_count()
        usable = node_devices.usable(subrequest)
        bounds = [(_max_meeting_constraint(node_devices, number, usable), number) for number in subrequest.constraints]
        self.counts["constraint"], self.tightest_constraint = min(bounds, default=(len(usable), -1))
        # Allocation mode All has no count. It wants every matching device, and at least one.
        self.wanted = subrequest.alternative.count or max(len(node_devices.all_mode_devices(subrequest)), 1)
        self.short_at = next((step for step, count in self.counts.items() if count < self.wanted), "")
        """The first step that leaves too few devices. Empty if none does."""


def short_cause(node_devices: NodeDevices) -> str:
    """A brief reason that completes a sentence such as "3 nodes ...". It is cheap, because it runs no search."""
    demand = node_devices.demand
    healths = {usage.layout.health for usage in node_devices.usages}
    if PoolHealth.INVALID in healths:
        return "have an invalid device pool"
    if PoolHealth.INCOMPLETE in healths and _first_asking_for_all(node_devices):
        return "have an incomplete device pool"
    for request in demand.requests:
        funnels = [_Funnel(node_devices, subrequest) for subrequest in request.subrequests]
        if not all(funnel.short_at for funnel in funnels):
            continue
        if PoolHealth.INCOMPLETE in healths and all(funnel.short_at in _STEPS_BEFORE_USAGE for funnel in funnels):
            return "have an incomplete device pool"
        if any(funnel.lacks_node_feature for funnel in funnels):
            return (
                f"do not declare the feature {OPTIONAL_NODE_OPERATIONS}, which devices for request {request.name} need"
            )
        if len(funnels) != 1:
            return f"have too few devices for any alternative of request {request.name}"
        return _SHORT_CAUSES[funnels[0].short_at].format(
            request=request.name, device_class=request.subrequests[0].alternative.device_class
        )
    if len(demand.requests) == 1:
        return f"have no set of free devices that go together for request {demand.requests[0].name}"
    return "have too few devices for all the requests together"


def coverage(node_devices: NodeDevices) -> tuple[float, float]:
    """The fraction of the demand that the node could meet if all its devices were free, and the fraction it can now.

    It considers each request on its own, so it is only good for ranking the nodes that do not fit.
    """
    if_empty = now = 1.0
    for request in node_devices.demand.requests:
        best_if_empty = best_now = 0.0
        for subrequest in request.subrequests:
            count = subrequest.alternative.count or 1
            selected = sum(matching.selected.bit_count() for _, matching, _ in node_devices.matching(subrequest))
            best_if_empty = max(best_if_empty, selected / count)
            best_now = max(best_now, len(node_devices.usable(subrequest)) / count)
        if_empty, now = min(if_empty, best_if_empty), min(now, best_now)
    return if_empty, now


def explain(
    node_devices: NodeDevices, sections: Sequence[PoolSection], claim_keys: Sequence[str], budget: SearchBudget
) -> tuple[str, tuple[RequestFunnel, ...]]:
    """A sentence that says why the demand does not fit, and a funnel for each subrequest."""
    requests = node_devices.demand.requests
    funnels = [[_Funnel(node_devices, subrequest) for subrequest in request.subrequests] for request in requests]
    for request, request_funnels in zip(requests, funnels, strict=True):
        if all(funnel.short_at for funnel in request_funnels):
            detail = f"claim {claim_keys[request.claim]} " + "; ".join(
                _describe_funnel(node_devices, funnel) for funnel in request_funnels
            )
            break
    else:
        if any(section.problem for section in sections) and (asking := _first_asking_for_all(node_devices)):
            detail = f"{_describe_requests([asking], claim_keys)} asks for all devices, so every pool must be usable"
        else:
            detail = _describe_joint_failure(node_devices, claim_keys, budget)
    if any(funnel.lacks_node_feature for request_funnels in funnels for funnel in request_funnels):
        detail += f"; devices with skipNodeOperations need the node to declare the feature {OPTIONAL_NODE_OPERATIONS}"
    reported = tuple(
        RequestFunnel(
            claim_keys[request.claim],
            funnel.subrequest.alternative.name,
            funnel.wanted,
            tuple(funnel.counts.items()),
            _blocking_claims(node_devices, sections, funnel.subrequest),
        )
        for request, request_funnels in zip(requests, funnels, strict=True)
        for funnel in request_funnels
    )
    return "; ".join([detail, *[section.problem for section in sections if section.problem]]), reported


def _first_asking_for_all(node_devices: NodeDevices) -> ResolvedRequest | None:
    """The first request that has a subrequest with allocation mode All."""
    requests = node_devices.demand.requests
    return next((each for each in requests if any(sub.alternative.count is None for sub in each.subrequests)), None)


def _max_meeting_constraint(node_devices: NodeDevices, constraint: int, refs: list[DeviceRef]) -> int:
    """An upper bound on how many of these devices can meet the constraint together."""
    values = [found for ref in refs if (found := node_devices.values(constraint, ref))]
    frequency = Counter(value for found in values for value in found)
    if node_devices.demand.constraints[constraint].distinct:
        return min(len(set(values)), len(frequency))
    return max(frequency.values(), default=0)


def _describe_funnel(node_devices: NodeDevices, funnel: _Funnel) -> str:
    """For example: "request gpu wants 3 devices: of 3 here, 3 match, 2 are free"."""
    alternative, counts = funnel.subrequest.alternative, funnel.counts
    wanted = "all matching devices" if alternative.count is None else _device_count(alternative.count)
    if funnel.subrequest.capacity:
        wanted += " with " + _join_with_and([f"{amount} of {name}" for name, amount in funnel.subrequest.capacity])
    start = f"request {alternative.name} wants {wanted}"
    if not counts["reachable"]:
        return f"{start}: there are none here"
    clauses, before = [], counts["reachable"]
    for step in STEPS[1:]:
        count = counts[step]
        # Mention each step that removes devices, and always the selectors, until no device is left.
        if before and (count < before or step == "selector"):
            clauses.append(_clause(node_devices, funnel, step, count))
        before = count
    return f"{start}: of {counts['reachable']} here, {', '.join(clauses)}"


def _clause(node_devices: NodeDevices, funnel: _Funnel, step: str, count: int) -> str:
    if step == "constraint":
        name = constraint_name(node_devices.demand, funnel.tightest_constraint)
        return f"at most {count} can meet {name}" if count else f"none can meet {name}"
    of_class = f"of class {funnel.subrequest.alternative.device_class}"
    singular, plural = _CLAUSES.get(step, (f"is {of_class}", f"are {of_class}"))
    return f"{count} {plural}" if count > 1 else f"{count or 'none'} {singular}"


def _describe_joint_failure(node_devices: NodeDevices, claim_keys: Sequence[str], budget: SearchBudget) -> str:
    """Explain a failure that no funnel shows.

    It drops one request at a time while the rest still fail, which leaves a minimal set that cannot be met together.
    """
    demand = node_devices.demand
    candidates = [node_devices.candidates(subrequest) for subrequest in demand.subrequests]
    problem = build_problem(node_devices, candidates, device_union(*candidates))
    conflicting, limit = list(range(len(demand.requests))), ""
    # If time runs out, the explanation is still true, but it may name more requests than necessary.
    with suppress(OutOfTime):
        for dropped in reversed(conflicting):
            rest = [index for index in conflicting if index != dropped]
            if rest and not _fits(_with_requests(problem, rest), budget):
                conflicting = rest
        limit = _describe_limit(node_devices, _with_requests(problem, conflicting), budget)
    requests = [demand.requests[index] for index in conflicting]
    usable = len(device_union(*[candidates[sub.index] for request in requests for sub in request.subrequests]))
    subject = _describe_requests(requests, claim_keys)
    if len(requests) == 1:
        start = f"{subject} cannot be met from the {_device_count(usable)} that it could use"
    else:
        start = f"{subject} cannot be met together from the {_device_count(usable)} that they could use"
    return f"{start}: {limit}" if limit else start


def _describe_limit(node_devices: NodeDevices, problem: SearchProblem, budget: SearchBudget) -> str:
    """Name what stops the requests from fitting, by removing one kind of limit after another until they fit."""
    sizes: Counter[int] = Counter()
    for request in problem.requests:
        sizes[request.claim] += min([option.count for option in request.options if option.count], default=0)
    if max(sizes.values(), default=0) > MAX_DEVICES_PER_CLAIM:
        return f"a claim may have at most {MAX_DEVICES_PER_CLAIM} devices"
    options = [option for request in problem.requests for option in request.options]
    constraints = sorted({number for option in options for number in option.constraints})
    # Try without each constraint in turn, and then without all of them.
    trials = [[number] for number in constraints]
    if len(constraints) > 1:
        trials.append(constraints)
    for removed in trials:
        if _fits(_without_constraints(problem, removed), budget):
            return "no choice meets " + _join_with_and(
                [constraint_name(node_devices.demand, number) for number in removed]
            )
    problem = _without_constraints(problem, constraints)
    if problem.counters:
        problem = replace(problem, devices=tuple(replace(unit, consumes_counters=()) for unit in problem.devices))
        if _fits(problem, budget):
            return "every choice overdraws a shared counter"
    if any(unit.shareable for unit in problem.devices):
        return "the shares exceed the capacity that is left"
    return "there are too few to go round"


def _fits(problem: SearchProblem, budget: SearchBudget) -> bool:
    return solve(problem, budget).choices is not None


def _with_requests(problem: SearchProblem, requests: list[int]) -> SearchProblem:
    return replace(problem, requests=tuple(problem.requests[index] for index in requests))


def _without_constraints(problem: SearchProblem, removed: list[int]) -> SearchProblem:
    requests = []
    for request in problem.requests:
        options = [
            replace(option, constraints=tuple(number for number in option.constraints if number not in removed))
            for option in request.options
        ]
        requests.append(replace(request, options=tuple(options)))
    return replace(problem, requests=tuple(requests))


def _blocking_claims(
    node_devices: NodeDevices, sections: Sequence[PoolSection], subrequest: SubRequest
) -> tuple[str, ...]:
    """The claims that hold a device which the subrequest could otherwise use, or the counters that it needs."""
    usable = set(node_devices.usable(subrequest))
    claims: set[str] = set()
    for number, matching, usage in node_devices.matching(subrequest):
        section, pool = sections[number], sections[number].pool
        blocked = [index for index in bits(matching.tolerated) if (number, index) not in usable]
        blocked = [index for index in blocked if usage.layout.could_serve(index, subrequest.capacity)]
        counter_keys = list(section.counters)
        # The counters of which a blocked device needs more than is left. A device with a share needs no more.
        exhausted = {
            counter_keys[counter]
            for index in blocked
            for counter, amount in usage.layout.limits[index].consumes
            if amount > usage.counters_left[counter] and not usage.counters_consumed >> index & 1
        }
        names = {section.devices[index].name for index in blocked}
        names.update(name for name, used in pool.counters_by_device.items() if not exhausted.isdisjoint(used))
        claims.update(claim for name in names for claim, _ in pool.holders.get(name, ()))
    return tuple(sorted(claims))


def _describe_requests(requests: list[ResolvedRequest], claim_keys: Sequence[str]) -> str:
    names_by_claim: dict[int, list[str]] = {}
    for request in requests:
        names_by_claim.setdefault(request.claim, []).append(request.name)
    parts = []
    for claim, names in names_by_claim.items():
        noun = "request" if len(names) == 1 else "requests"
        parts.append(f"claim {claim_keys[claim]} {noun} {_join_with_and(names)}")
    return _join_with_and(parts)


def _device_count(count: int) -> str:
    return "1 device" if count == 1 else f"{count} devices"


def _join_with_and(items: list[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)
