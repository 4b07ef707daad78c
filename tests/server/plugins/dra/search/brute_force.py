"""The rules of a SearchProblem as a brute-force search, and small random problems on which to compare with it."""

from collections import Counter
from itertools import combinations
from math import comb, prod

from moorage_server.plugins.dra.search import (
    MAX_DEVICES_PER_CLAIM,
    Constraint,
    Option,
    RequestChoice,
    SearchDevice,
    SearchProblem,
    SearchRequest,
)

MAX_COMBINATIONS = 30_000


def brute_force(problem, chosen=()):
    if len(chosen) == len(problem.requests):
        return chosen
    for number, option in enumerate(problem.requests[len(chosen)].options):
        for devices in combinations(option.candidates, option.count) if option.count else ():
            longer = (*chosen, RequestChoice(number, devices))
            if is_allowed(problem, longer) and (found := brute_force(problem, longer)):
                return found
    return None


def is_allowed(problem: SearchProblem, choices: tuple[RequestChoice, ...]):
    """Whether the choices, for the first requests or for all, break no rule."""
    owners, sizes, used, consumed, values = {}, Counter(), Counter(), Counter(), {}
    for request, choice in zip(problem.requests, choices, strict=False):
        option = request.options[choice.option]
        if len(choice.devices) != option.count or list(choice.devices) != [
            u for u in option.candidates if u in choice.devices
        ]:
            return False
        sizes[request.claim] += option.count
        for index in choice.devices:
            device, claims = problem.devices[index], owners.setdefault(index, set())
            if device.shareable:
                for kind, need in enumerate(option.needs[option.candidates.index(index)] if option.needs else ()):
                    used[index, kind] += need
            elif request.claim in claims if option.admin else claims:
                return False
            for counter, amount in () if device.shareable and claims else device.consumes_counters:
                consumed[counter] += amount
            claims.add(request.claim)
            for number in option.constraints:
                values.setdefault(number, []).append(problem.constraints[number].values[index])
    return (
        all(size <= MAX_DEVICES_PER_CLAIM for size in sizes.values())
        and all(amount <= problem.devices[index].capacity[kind] for (index, kind), amount in used.items())
        and all(amount <= problem.counters[counter] for counter, amount in consumed.items())
        and all(_is_satisfied(problem.constraints[number], sets) for number, sets in values.items())
    )


def _is_satisfied(constraint, sets):
    if constraint.distinct:
        return all(sets) and all(one.isdisjoint(other) for one, other in combinations(sets, 2))
    return bool(frozenset.intersection(*sets))


def random_problem(rng):
    """Each feature is on or off for the whole problem, and parts repeat, so that symmetry arises."""
    shares, partitions, lists, admin, alternatives, selective = (
        rng.random() < p for p in (0.45, 0.45, 0.3, 0.2, 0.5, 0.6)
    )
    size = rng.randint(3, 8)
    counters = tuple(rng.choice([-1, 1, 1, 1, 2, 2, 3, 4, 4, 6, 6]) for _ in range(rng.randint(1, 4) * partitions))
    devices = []
    for _ in range(size):
        shareable = shares and rng.random() < 0.7
        consumed = rng.sample(range(len(counters)), min(len(counters), rng.choice([0, 1, 1, 2])))
        room = (rng.randint(3, 8), rng.randint(2, 5)) if shareable else ()
        fresh = SearchDevice(shareable, room, tuple((counter, rng.choice([0, 1, 1, 1, 2])) for counter in consumed))
        devices.append(rng.choice(devices) if devices and rng.random() < 0.4 else fresh)
    attributes = [_random_values(rng, size, lists) for _ in range(2)]
    requests, constraints = [], []
    for claim in range(rng.randint(1, 4)):
        if not claim or rng.random() < 0.55:
            rules = [Constraint(rng.random() < 0.4, rng.choice(attributes)) for _ in range(rng.choice([0, 1, 1, 2]))]
            wanted = []
            for _ in range(rng.choice([1, 1, 2, 3])):
                many = rng.randint(1, 3) if alternatives else 1
                fresh = [_random_option(rng, devices, len(rules), admin, selective) for _ in range(many)]
                wanted.append(wanted[-1] if wanted and rng.random() < 0.3 else fresh)
        for options in wanted:
            own = [Option(n, c, needs, tuple(len(constraints) + r for r in at), a) for n, c, needs, at, a in options]
            requests.append(SearchRequest(claim, tuple(own)))
        constraints += rules
    while prod(sum(comb(len(o.candidates), o.count) for o in r.options) or 1 for r in requests) > MAX_COMBINATIONS:
        requests.pop()
    return SearchProblem(tuple(devices), tuple(requests), counters, tuple(constraints))


def _random_values(rng, size, lists):
    span = range(rng.randint(2, 5))
    lengths = [0 if rng.random() < 0.04 else rng.randint(1, 1 + lists) for _ in range(size)]
    return tuple(frozenset(rng.sample(span, length)) for length in lengths)


def _random_option(rng, devices, rules, admin, selective):
    candidates = [device for device in range(len(devices)) if not selective or rng.random() < 0.7]
    if rng.random() < 0.3:
        rng.shuffle(candidates)
    need, uneven = (rng.randint(1, 4), rng.randint(0, 2)), rng.random() < 0.2
    needs = tuple((need[0] + uneven * rng.randint(0, 1), need[1]) if devices[u].shareable else () for u in candidates)
    bound = [rule for rule in range(rules) if rng.random() < 0.75]
    return (
        rng.choice([1, 1, 1, 2, 2, 3]),
        tuple(candidates),
        needs if any(needs) else (),
        bound,
        admin and rng.random() < 0.4,
    )
