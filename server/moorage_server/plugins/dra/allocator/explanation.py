"""Says why a node's devices cannot meet a demand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from moorage_server.model.budget import Budget, OutOfTime
from moorage_server.model.reasons import RequestFunnel
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices, build_problem, spots_in
from moorage_server.plugins.dra.allocator.choice import constraint_name
from moorage_server.plugins.dra.allocator.demand import ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.pools import Section
from moorage_server.plugins.dra.allocator.stock import Health, bits
from moorage_server.plugins.dra.search import MAX_DEVICES_PER_CLAIM, Problem, solve

STEPS = ("reachable", "class", "selector", "taken", "taint", "capacity", "counters", "constraint")

_SHORT = {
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


class _Funnel:
    def __init__(self, scene: NodeDevices, want: SubRequest) -> None:
        self.want = want
        counts = [0] * (len(STEPS) - 1)
        for _, sifted, usage in scene.sifted(want):
            free = sifted.selected if want.alternative.admin else sifted.selected & usage.free
            roomy = usage.with_room(free & sifted.tolerated, want.capacity)
            masks = (usage.frame.everything, sifted.of_class, sifted.selected, free, free & sifted.tolerated, roomy)
            for step, mask in enumerate((*masks, roomy & usage.affordable)):
                counts[step] += mask.bit_count()
        usable = scene.usable(want)
        bounds = [(_most_together(scene, number, usable), number) for number in want.constraints]
        most, self.tightest = min(bounds, default=(len(usable), -1))
        self.counts = dict(zip(STEPS, (*counts, most), strict=True))
        self.wanted = want.alternative.count or max(len(scene.members(want)), 1)
        self.short_at = next((step for step, count in self.counts.items() if count < self.wanted), "")


def short_cause(scene: NodeDevices) -> str:
    """A phrase to follow a plural count of nodes. It takes no search."""
    demand = scene.demand
    healths = {usage.frame.health for usage in scene.usages}
    if Health.INVALID in healths:
        return "have an invalid device pool"
    for ask in demand.requests:
        funnels = [_Funnel(scene, want) for want in ask.subrequests]
        if not all(funnel.short_at for funnel in funnels):
            continue
        if Health.INCOMPLETE in healths and all(funnel.short_at in STEPS[:3] for funnel in funnels):
            return "have an incomplete device pool"
        if len(funnels) != 1:
            return f"have too few devices for any alternative of request {ask.name}"
        return _SHORT[funnels[0].short_at].format(
            request=ask.name, device_class=ask.subrequests[0].alternative.device_class
        )
    if len(demand.requests) == 1:
        return f"have no set of free devices that go together for request {demand.requests[0].name}"
    return "have too few devices for all the requests together"


def coverage(scene: NodeDevices) -> tuple[float, float]:
    """What part of the demand the node could meet if all its devices were free, and what part the free ones meet.

    It looks at each request alone, so it is only good for ordering the nodes that fail.
    """
    equipped = part = 1.0
    for ask in scene.demand.requests:
        counts = [(want, want.alternative.count or 1) for want in ask.subrequests]
        owned = (sum(sifted.selected.bit_count() for _, sifted, _ in scene.sifted(want)) / n for want, n in counts)
        equipped = min(equipped, max(owned, default=0))
        part = min(part, max((len(scene.usable(want)) / count for want, count in counts), default=0))
    return equipped, part


def explain(
    scene: NodeDevices, sections: Sequence[Section], claim_keys: Sequence[str], budget: Budget
) -> tuple[str, tuple[RequestFunnel, ...]]:
    """One sentence, and a funnel for each alternative of each request."""
    asks = scene.demand.requests
    funnels = [[_Funnel(scene, want) for want in ask.subrequests] for ask in asks]
    for ask, own in zip(asks, funnels, strict=True):
        if all(funnel.short_at for funnel in own):
            detail = f"claim {claim_keys[ask.claim]} " + "; ".join(_shortfall(scene, funnel) for funnel in own)
            break
    else:
        detail = _joint_shortfall(scene, claim_keys, budget)
    reported = tuple(
        RequestFunnel(
            claim_keys[ask.claim],
            funnel.want.alternative.name,
            funnel.wanted,
            tuple(funnel.counts.items()),
            _holders(scene, sections, funnel.want),
        )
        for ask, own in zip(asks, funnels, strict=True)
        for funnel in own
    )
    return "; ".join([detail, *[section.problem for section in sections if section.problem]]), reported


def _most_together(scene: NodeDevices, constraint: int, spots: list[DeviceRef]) -> int:
    """No more of these devices than this can meet the constraint."""
    values = [found for spot in spots if (found := scene.values(constraint, spot))]
    frequency = Counter(value for found in values for value in found)
    if scene.demand.constraints[constraint][1]:
        return min(len(set(values)), len(frequency))
    return max(frequency.values(), default=0)


def _shortfall(scene: NodeDevices, funnel: _Funnel) -> str:
    alternative, counts = funnel.want.alternative, funnel.counts
    wanted = "all matching devices" if alternative.count is None else _devices(alternative.count)
    if funnel.want.capacity:
        wanted += " with " + _listed([f"{amount} of {name}" for name, amount in funnel.want.capacity])
    start = f"request {alternative.name} wants {wanted}"
    if not counts["reachable"]:
        return f"{start}: there are none here"
    clauses, before = [], counts["reachable"]
    for step in STEPS[1:]:
        count = counts[step]
        if before and (count < before or step == "selector"):
            clauses.append(_clause(scene, funnel, step, count))
        before = count
    return f"{start}: of {counts['reachable']} here, {', '.join(clauses)}"


def _clause(scene: NodeDevices, funnel: _Funnel, step: str, count: int) -> str:
    if step == "constraint":
        name = constraint_name(scene.demand, funnel.tightest)
        return f"at most {count} can meet {name}" if count else f"none can meet {name}"
    of_class = f"of class {funnel.want.alternative.device_class}"
    singular, plural = _CLAUSES.get(step, (f"is {of_class}", f"are {of_class}"))
    return f"{count} {plural}" if count > 1 else f"{count or 'none'} {singular}"


def _joint_shortfall(scene: NodeDevices, claim_keys: Sequence[str], budget: Budget) -> str:
    """Narrow the failure down to requests of which none can be left out, and name what they compete for."""
    demand = scene.demand
    candidates = [scene.candidates(want) for want in demand.subrequests]
    problem = build_problem(scene, candidates, spots_in(*candidates))
    core, limit = list(range(len(demand.requests))), ""
    with suppress(OutOfTime):  # What is known by then is still true, only less sharp.
        for dropped in reversed(core):
            rest = [index for index in core if index != dropped]
            if rest and not _fits(_only(problem, rest), budget):
                core = rest
        limit = _limit(scene, _only(problem, core), budget)
    asks = [demand.requests[index] for index in core]
    usable = len(spots_in(*[candidates[want.index] for ask in asks for want in ask.subrequests]))
    if len(asks) == 1:
        start = f"{_named(asks, claim_keys)} cannot be met from the {_devices(usable)} that it could use"
    else:
        start = f"{_named(asks, claim_keys)} cannot be met together from the {_devices(usable)} that they could use"
    return f"{start}: {limit}" if limit else start


def _limit(scene: NodeDevices, problem: Problem, budget: Budget) -> str:
    """The first kind of limit that the requests would fit without, lifting them one after another."""
    sizes: Counter[int] = Counter()
    for request in problem.requests:
        sizes[request.claim] += min([option.count for option in request.options if option.count], default=0)
    if max(sizes.values(), default=0) > MAX_DEVICES_PER_CLAIM:
        return f"a claim may have at most {MAX_DEVICES_PER_CLAIM} devices"
    bound = sorted({number for each in problem.requests for option in each.options for number in option.constraints})
    for lifted in [[number] for number in bound] + [bound] * (len(bound) > 1):
        if _fits(_without(problem, lifted), budget):
            return "no choice meets " + _listed([constraint_name(scene.demand, number) for number in lifted])
    problem = _without(problem, bound)
    if problem.counters:
        problem = replace(problem, units=tuple(replace(unit, draws=()) for unit in problem.units))
        if _fits(problem, budget):
            return "every choice overdraws a shared counter"
    if any(unit.shareable for unit in problem.units):
        return "the shares exceed the capacity that is left"
    return "there are too few to go round"


def _fits(problem: Problem, budget: Budget) -> bool:
    return solve(problem, budget).choices is not None


def _only(problem: Problem, requests: list[int]) -> Problem:
    return replace(problem, requests=tuple(problem.requests[index] for index in requests))


def _without(problem: Problem, lifted: list[int]) -> Problem:
    requests = []
    for request in problem.requests:
        options = [
            replace(option, constraints=tuple(number for number in option.constraints if number not in lifted))
            for option in request.options
        ]
        requests.append(replace(request, options=tuple(options)))
    return replace(problem, requests=tuple(requests))


def _holders(scene: NodeDevices, sections: Sequence[Section], want: SubRequest) -> tuple[str, ...]:
    """The claims that hold devices which would have done, or the counters that those need."""
    usable = set(scene.usable(want))
    claims: set[str] = set()
    for number, sifted, usage in scene.sifted(want):
        section, pool = sections[number], sections[number].pool
        lost = [index for index in bits(sifted.tolerated) if (number, index) not in usable]
        lost = [index for index in lost if usage.frame.could_serve(index, want.capacity)]
        keys = list(section.counters)
        short = {
            keys[counter]
            for index in lost
            for counter, amount in usage.frame.forms[index].draws
            if amount > usage.left[counter] and not usage.paid >> index & 1
        }
        names = {section.devices[index].name for index in lost}
        names.update(name for name, drawn in pool.drawn_by.items() if not short.isdisjoint(drawn))
        claims.update(claim for name in names for claim, _ in pool.holders.get(name, ()))
    return tuple(sorted(claims))


def _named(asks: list[ResolvedRequest], claim_keys: Sequence[str]) -> str:
    names: dict[int, list[str]] = {}
    for ask in asks:
        names.setdefault(ask.claim, []).append(ask.name)
    return _listed(
        [f"claim {claim_keys[claim]} request{'s' * (len(own) > 1)} {_listed(own)}" for claim, own in names.items()]
    )


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"


def _listed(items: list[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)
