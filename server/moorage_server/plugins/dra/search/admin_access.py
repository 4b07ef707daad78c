"""Rewrites the input of the device search so that it has no adminAccess, and the search needs no rule for that.

From Kubernetes 1.38, admin access is independent: it takes nothing from other claims. So an option (a request, or one
of its subrequests) that has it gets its own copy of each candidate device, without counters or capacity. Devices,
claims and counters are numbers here.

One rule remains: a claim never has a device twice, unless the device is shareable (allowMultipleAllocations). Added
counters of size 1 enforce it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from msgspec.structs import replace

from moorage_server.plugins.dra.search.problem import AdminAccess, Option, SearchDevice, SearchProblem


def without_independent_admin(problem: SearchProblem) -> tuple[SearchProblem, list[int]]:
    """A problem with the same solutions in the same order, and the original of each of its devices."""
    # For each unshareable device, the claims that may take it with admin access, and those that may without.
    admin_claims: defaultdict[int, set[int]] = defaultdict(set)
    users: defaultdict[int, set[int]] = defaultdict(set)
    for request in problem.requests:
        for option in request.options:
            for device in option.candidates:
                if not problem.devices[device].shareable:
                    (admin_claims if option.admin else users)[device].add(request.claim)
    devices: list[SearchDevice] = []
    originals: list[int] = []
    numbers: dict[Hashable, int] = {}
    added_counters: dict[Hashable, int] = {}

    def exclusive_counter(*key: int) -> tuple[int, int]:
        """The use of a counter that lets only one of its consumers be chosen."""
        return added_counters.setdefault(key, len(problem.counters) + len(added_counters)), 1

    def copy_for(claim: int, admin: bool, device: int) -> int:
        spec = problem.devices[device]
        # These claims may take the device in either way, so each needs a copy for ordinary use as well.
        mixed = admin_claims[device] & users[device]
        if claim in mixed and users[device] == {claim} and not spec.consumes_counters:
            # Here the two ways do not differ, and a single device is quicker to search.
            admin, mixed = False, set()
        key = (device, admin, claim if admin or claim in mixed else None)
        if key not in numbers:
            if admin:
                spec = SearchDevice(spec.shareable)
            added = [exclusive_counter(device, claim)] if claim in mixed else []
            if mixed and not admin:
                added.append(exclusive_counter(device))
            numbers[key] = len(devices)
            devices.append(replace(spec, consumes_counters=(*spec.consumes_counters, *added)))
            originals.append(device)
        return numbers[key]

    def rewritten(claim: int, option: Option) -> Option:
        candidates = tuple([copy_for(claim, bool(option.admin), device) for device in option.candidates])
        needs = ((),) * len(option.needs) if option.admin else option.needs
        return Option(option.count, candidates, needs, option.constraints, AdminAccess.NONE)

    requests = tuple(
        replace(request, options=tuple([rewritten(request.claim, option) for option in request.options]))
        for request in problem.requests
    )
    constraints = tuple(
        replace(constraint, values=tuple([constraint.values[device] for device in originals]))
        for constraint in problem.constraints
    )
    return SearchProblem(
        tuple(devices), requests, problem.counters + (1,) * len(added_counters), constraints
    ), originals
