"""How much of a node's devices a pod takes at least, as dimensions of the numeric model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from moorage_server.plugins.dra.allocator.build_problem import DeviceRef, NodeDevices
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.stock import Form, needs_of

_MOST_DIMENSIONS = 8
_MOST_SHARED_DEVICES = 32
_WHOLE = ""
"""Stands for the capacity of a device that has one user at a time."""


@dataclass(slots=True)
class DeviceSizes:
    """For one node."""

    parts: dict[DeviceDemand, list[float]]
    """What each demand takes of each dimension."""
    shares: dict[DeviceDemand, tuple[int, float]]
    """For a demand that is one request for shares: of how many devices, and how much of each."""
    devices: int
    """How many devices those demands can share."""
    additive: bool
    """Each of these devices has one capacity, so that shares add up exactly."""


@dataclass(slots=True)
class _Least:
    """The least that a request takes, whichever alternative and devices it gets."""

    spots: frozenset[DeviceRef]
    capacities: dict[str, float]
    """In whole devices."""
    counters: dict[Hashable, float]


def device_sizes(scenes: Mapping[DeviceDemand, NodeDevices]) -> DeviceSizes:
    """Each demand fits the node on its own."""
    forms = {
        (section, index): form
        for scene in list(scenes.values())[:1]
        for section, usage in enumerate(scene.usages)
        for index, form in enumerate(usage.frame.forms)
    }
    names = sorted({name for form in set(forms.values()) if form.shareable for name, _ in form.capacity}) or [_WHOLE]
    asks = {demand: [_least(scene, ask, forms, names) for ask in demand.requests] for demand, scene in scenes.items()}
    every = [each for listed in asks.values() for each in listed if each.spots]
    # Requests that can only use a set of devices must all fit into that set.
    sets = [spots for spots, _ in Counter(each.spots for each in every).most_common(_MOST_DIMENSIONS)]
    pools = [(spots, name) for spots in dict.fromkeys([frozenset().union(*sets), *sets]) if spots for name in names]
    counters = list(dict.fromkeys(key for each in every for key in each.counters))
    parts = {
        demand: [
            *(
                sum(each.capacities[name] for each in listed if each.spots <= spots) / len(spots)
                for spots, name in pools[:_MOST_DIMENSIONS]
            ),
            *(sum(each.counters.get(key, 0) for each in listed) for key in counters[:_MOST_DIMENSIONS]),
        ]
        for demand, listed in asks.items()
    }
    shares, shared = {}, set[DeviceRef]()
    for demand, listed in asks.items():
        count = demand.subrequests[0].alternative.count if len(demand.subrequests) == 1 else None
        if count and listed[0].spots and all(forms[spot].shareable for spot in listed[0].spots):
            shares[demand] = count, max(listed[0].capacities.values()) / count
            shared |= listed[0].spots
    if len(shared) > _MOST_SHARED_DEVICES:
        return DeviceSizes(parts, {}, 0, True)
    return DeviceSizes(parts, shares, len(shared), len(names) == 1 or not shares)


def _least(scene: NodeDevices, ask: ResolvedRequest, forms: Mapping[DeviceRef, Form], names: list[str]) -> _Least:
    spots, ways = set[DeviceRef](), list[tuple[dict[str, float], dict[Hashable, float]]]()
    for want in ask.subrequests:
        if want.alternative.admin:
            return _Least(frozenset(), dict.fromkeys(names, 0), {})
        candidates = scene.candidates(want)
        spots.update(candidates)
        kinds = {(spot[0], forms[spot]) for spot in candidates}
        count = want.alternative.count or (1 if any(form.shareable for _, form in kinds) else len(candidates))
        ways += [(_capacities(form, want, count, names), _draws(scene, at, form, count)) for at, form in kinds]
    capacities = {name: min((way[name] for way, _ in ways), default=0) for name in names}
    drawn = sorted({key for _, draws in ways for key in draws}, key=str)
    counters = {key: min(draws.get(key, 0) for _, draws in ways) for key in drawn}
    return _Least(frozenset(spots), capacities, {key: part for key, part in counters.items() if part})


def _capacities(form: Form, want: SubRequest, count: int, names: list[str]) -> dict[str, float]:
    if not form.shareable:
        return dict.fromkeys(names, count)
    needs = zip(form.capacity, needs_of(form, want.capacity) or (), form.room, strict=True)
    return dict.fromkeys(names, 0.0) | {name: count * need / room for (name, _), need, room in needs if room > 0}


def _draws(scene: NodeDevices, section: int, form: Form, count: int) -> dict[Hashable, float]:
    """A pool's counter sets are taken together: the first counters of all as one, the second as another, and so on."""
    if form.shareable or not form.draws:
        return {}
    usage = scene.usages[section]
    seen, places, totals = Counter[int](), list[int](), Counter[int]()
    for (owner, _), left in zip(usage.frame.counters, usage.left, strict=True):
        places.append(seen[owner])
        totals[seen[owner]] += max(left, 0)
        seen[owner] += 1
    drawn = Counter[int]()
    for counter, amount in form.draws:
        drawn[places[counter]] += count * amount
    return {(section, place): amount / totals[place] for place, amount in drawn.items() if totals[place]}
