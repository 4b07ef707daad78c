import json
import random

import pytest

from moorage_server.model.caching import BoundedCache
from moorage_server.model.search_budget import OutOfTime, SearchBudget
from moorage_server.plugins import group_resources
from moorage_server.plugins.group_resources import GroupFit, GroupRefusal
from moorage_server.plugins.group_resources.availability import GroupAvailability, request_tree
from moorage_server.plugins.group_resources.complete_search import CompleteSearch
from moorage_server.plugins.group_resources.greedy import GreedySearch
from tests.server.plugins.group_resources.builders import (
    G,
    asking,
    assignment_exists,
    cards,
    fit,
    is_sound,
    named,
    node_with,
    offering,
    peak,
    pod_with,
    sources,
)


class StepLimit(SearchBudget):
    """Limits a search by its work, which unlike its time is the same on every machine."""

    def __init__(self, limit):
        self.left = limit

    def check(self):
        self.left -= 1
        if self.left < 0:
            raise OutOfTime


def memories(*amounts):
    return {f"gpu/{index}/memory": amount for index, amount in enumerate(amounts)}


def preset(requests, allocate_from):
    mapping = {G + request: G + source for request, source in allocate_from.items()}
    return {"runningcontainer": {"main": {"requests": named(requests), "allocatefrom": mapping}}}


PLACED = {
    "a tie goes to the last": (cards(3), cards(1), {"gpu/0/cards": "gpu/2/cards"}),
    "indexes sort as text": (cards(11), cards(1), {"gpu/0/cards": "gpu/9/cards"}),
    "the fullest result wins": (memories(16, 80), memories(16), {"gpu/0/memory": "gpu/0/memory"}),
    "two requests may share a group": (
        memories(10),
        memories(4, 6),
        {"gpu/0/memory": "gpu/0/memory", "gpu/1/memory": "gpu/0/memory"},
    ),
    "one common bit meets a mask": (
        {"gpu/0/enumType": 0b011, "gpu/1/enumType": 0b100},
        {"gpu/x/enumType": 0b1010},
        {"gpu/x/enumType": "gpu/0/enumType"},
    ),
    "the highest bit of a mask counts": ({"enumAll": -1}, {"enumAll": -(2**63)}, {"enumAll": "enumAll"}),
    "a group stays within one group": (
        cards(2, "rack/a/") | cards(1, "rack/b/"),
        cards(2, "rack/x/"),
        {"rack/x/gpu/0/cards": "rack/a/gpu/1/cards", "rack/x/gpu/1/cards": "rack/a/gpu/0/cards"},
    ),
    "an early greedy choice is undone": (
        memories(6, 5),
        memories(2, 3, 6),
        {"gpu/0/memory": "gpu/1/memory", "gpu/1/memory": "gpu/1/memory", "gpu/2/memory": "gpu/0/memory"},
    ),
}


@pytest.mark.parametrize(("node", "requests", "want"), PLACED.values(), ids=PLACED.keys())
def test_placement(node, requests, want):
    assert sources(fit(offering(node), asking(main=requests))) == {"main": want}


CARDS, MEMORY = G + "gpu/*/cards", G + "gpu/*/memory"
REFUSED = {
    "the node lacks the kind": (
        cards(2, "rack/a/"),
        asking(main=cards(1)),
        GroupRefusal(CARDS, f"container main wants {G}gpu/0/cards, and the node has no {CARDS}"),
    ),
    "one request is too large": (
        memories(16, 24),
        asking(main=memories(40)),
        GroupRefusal(
            MEMORY, f"container main wants 40 of {G}gpu/0/memory, and the most free in one place is 24", 40, 24
        ),
    ),
    "no bit in common": (
        {"enumType": 1},
        asking(main={"enumType": 6}),
        GroupRefusal(
            G + "enumType",
            f"container main wants a bit of 0b110 in {G}enumType, and no {G}enumType that could take it has one",
        ),
    ),
    "running containers add up": (
        cards(3),
        asking(a=cards(2), b=cards(2)),
        GroupRefusal(CARDS, f"containers a, b want 4 of {CARDS} in all, and the node has 3 free", 4, 3),
    ),
    "an init container is too large": (
        cards(1),
        asking(main=cards(1), init={"setup": cards(2)}),
        GroupRefusal(CARDS, f"container setup wants 2 of {CARDS} in all, and the node has 1 free", 2, 1),
    ),
    "enough, but not in one group": (
        cards(1, "rack/a/") | cards(1, "rack/b/"),
        asking(main=cards(2, "rack/x/")),
        GroupRefusal(
            G + "rack/*/gpu/*/cards",
            f"container main wants 2 of {G}rack/*/gpu/*/cards within {G}rack/x, and the most free in one group is 1",
            2,
            1,
        ),
    ),
    "no group has both leaves": (
        {"gpu/0/cards": 1, "gpu/1/memory": 8},
        asking(main=cards(1) | memories(8)),
        GroupRefusal(
            G + "gpu/*", f"container main wants all of {G}gpu/0 in one group, and no {G}gpu/* has all of it free"
        ),
    ),
    "the pieces do not pack": (
        memories(10, 10),
        asking(main=memories(6, 6, 6)),
        GroupRefusal(G + "gpu/*", f"container main wants 3 groups {G}gpu/*; each fits alone, but not all together"),
    ),
    "a preset leaves out a request": (
        cards(2),
        preset(cards(2), {"gpu/0/cards": "gpu/0/cards"}),
        GroupRefusal(G + "gpu/1/cards", f"the allocatefrom of container main leaves out {G}gpu/1/cards"),
    ),
    "a preset names an unknown resource": (
        cards(1),
        preset(cards(1), {"gpu/0/cards": "gpu/7/cards"}),
        GroupRefusal(
            G + "gpu/7/cards", f"the allocatefrom of container main names '{G}gpu/7/cards', which the node lacks"
        ),
    ),
    "a preset takes too much": (
        cards(2),
        preset(cards(2), {"gpu/0/cards": "gpu/0/cards", "gpu/1/cards": "gpu/0/cards"}),
        GroupRefusal(
            G + "gpu/0/cards", f"the allocatefrom of container main takes 2 of {G}gpu/0/cards, with 1 free", 2, 1
        ),
    ),
    "a preset has no bit in common": (
        {"enumType": 1},
        preset({"enumType": 2}, {"enumType": "enumType"}),
        GroupRefusal(G + "enumType", f"container main wants a bit of 0b10 in {G}enumType, which is 0b1"),
    ),
    "a negative mask cannot give an amount back": (
        {"seats": 1},
        preset({"enumType": -1}, {"enumType": "seats"}),
        GroupRefusal(G + "seats", f"the allocatefrom of container main puts a mask on {G}seats, which is an amount"),
    ),
}


@pytest.mark.parametrize(("node", "pod", "want"), REFUSED.values(), ids=REFUSED.keys())
def test_refusal(node, pod, want):
    assert fit(offering(node), pod) == want


def test_the_score_is_the_mean_fullness_of_every_resource():
    node = offering(cards(2) | {"enumType": 0b1111, "none": 0})
    assert fit(node, asking(main=cards(1) | {"enumType": 0b1})).score == (1 + 0 + 0.25 + 0) / 4


def test_an_init_container_that_wants_two_cards_gets_two_and_reuses_the_running_one():
    pod = preset(cards(1), {"gpu/0/cards": "gpu/0/cards"})
    pod["initcontainer"] = {"setup": {"requests": named(cards(2))}}
    assert set(sources(fit(offering(cards(4)), pod))["setup"].values()) == {"gpu/0/cards", "gpu/3/cards"}


def test_a_preset_is_kept_when_an_earlier_container_would_have_taken_it():
    pod = preset(cards(1), {"gpu/0/cards": "gpu/1/cards"})
    pod["runningcontainer"]["first"] = {"requests": named(cards(1))}
    want = {"first": {"gpu/0/cards": "gpu/0/cards"}, "main": {"gpu/0/cards": "gpu/1/cards"}}
    assert sources(fit(offering(cards(2)), pod)) == want


def test_the_annotations_own_used_adds_to_what_pods_take():
    node, used = offering({"seats": 4}, used={"seats": 1}), ((G + "seats", 2),)
    assert isinstance(fit(node, asking(main={"seats": 1}), used), GroupFit)
    assert fit(node, asking(main={"seats": 2}), used).available == 1


def test_an_overcommitted_resource_is_full_and_affects_no_other():
    node, used = offering(cards(2)), ((G + "gpu/1/cards", 2),)
    assert fit(node, asking(main=cards(1)), used) == GroupFit(
        1.0, (("main", ((G + "gpu/0/cards", G + "gpu/0/cards"),)),)
    )
    assert fit(node, asking(main=cards(2)), used).available == 1


def test_prefer_used_fills_a_used_group_and_leaves_an_unused_one_whole():
    node, pod, used = offering(memories(80, 8)), asking(main=memories(8)), ((G + "gpu/0/memory", 40),)
    assert sources(fit(node, pod, used))["main"] == {"gpu/0/memory": "gpu/1/memory"}
    assert sources(fit(node, pod, used, prefer_used=True))["main"] == {"gpu/0/memory": "gpu/0/memory"}


def test_running_out_of_time_is_not_a_refusal_and_is_not_cached():
    node, pod = offering(cards(7, "slow/a/")), asking(main=cards(5, "slow/a/"))
    with pytest.raises(OutOfTime):
        fit(node, pod, budget=StepLimit(3))
    assert isinstance(fit(node, pod), GroupFit)


def racks(count, size):
    return {name: 1 for rack in range(count) for name in cards(size, f"rack/{rack}/")}


HARD = {
    "32 cards from 31": (cards(31), cards(32)),
    "17 pairs from 16 racks of three": (racks(16, 3), racks(17, 2)),
    "17 unlike large requests for 16 unlike large cards": (
        cards(32) | memories(*range(100, 116), *range(60, 76)),
        cards(17) | memories(*range(80, 97)),
    ),
    "33 unlike pieces, of which no card holds three": (
        memories(*range(100, 116)),
        memories(*range(40, 51), *[40] * 22),
    ),
}


@pytest.mark.parametrize(("node", "requests"), HARD.values(), ids=HARD.keys())
def test_a_hopeless_request_is_refused_without_trying_every_order(node, requests):
    assert isinstance(fit(offering(node), asking(main=requests), budget=StepLimit(10_000)), GroupRefusal)


def random_names(rng, count, amounts):
    """Resources at up to three depths, over so few names that requests compete."""
    places = rng.choice([["gpu/{}/"], ["rack/{}/gpu/{}/"], ["", "gpu/{}/", "rack/{}/", "rack/{}/gpu/{}/"]])
    leaves = rng.choice([["memory"], ["memory", "memory", "enumType"]])

    def some(count, amounts):
        paths = (rng.choice(places).format(rng.randrange(2), rng.randrange(3)) for _ in range(count))
        return {G + path + rng.choice(leaves): rng.choice(amounts) for path in paths}

    return some(count, amounts), some


def random_case(rng):
    allocatable, some = random_names(rng, 8, range(3, 9))
    used = {name: rng.randint(0, amount) for name, amount in allocatable.items() if rng.random() < 0.2}
    pod = {"runningcontainer": {}, "initcontainer": {}}
    for number, size in enumerate(rng.choice([[4], [3, 1], [2, 2], [2, 1, 1]])):
        container = {"requests": some(size, range(7))}
        if rng.random() < 0.1:
            amounts = [name for name in allocatable if name.endswith("memory")]
            container["requests"] = {G + "memory": rng.randrange(5)}
            container["allocatefrom"] = {G + "memory": rng.choice(amounts or [G + "unknown"])}
        pod[rng.choice(["runningcontainer", "runningcontainer", "initcontainer"])][f"c{number}"] = container
    return {"allocatable": allocatable, "used": used}, pod


@pytest.mark.parametrize(("seed", "greedy"), [(0, True), (1, True), (2, False), (3, False)])
def test_a_pod_fits_exactly_when_brute_force_finds_an_assignment(seed, greedy, monkeypatch):
    if not greedy:
        # Few small cases defeat the greedy search, so hand them all to the complete one.
        monkeypatch.setattr(GreedySearch, "propose", lambda *_: None)
        monkeypatch.setattr("moorage_server.plugins.group_resources.node_fit._answers", BoundedCache(1))
    rng, outcomes = random.Random(seed), []
    for _ in range(250):
        info, pod = random_case(rng)
        node, exists = group_resources.node_groups(node_with(info)), assignment_exists(info, pod)
        outcomes.append(exists)
        for prefer_used in (False, True):
            answer = fit(node, pod, prefer_used=prefer_used)
            assert isinstance(answer, GroupFit) == exists, (info, pod, answer)
            if exists:
                written = group_resources.annotation_with_assignment(pod_with(pod), "n1", answer.assignment)
                mappings, charged = group_resources.assignments(written), group_resources.pod_usage(node, written)
                assert is_sound(info, (), pod, mappings)
                assert dict(charged) == peak(info, pod, mappings)
                assert group_resources.overcommitted(node, charged) == []
                assert fit(node, json.loads(written)).assignment == answer.assignment
    assert 50 < sum(outcomes) < 200


def packs(items, bins):
    if not items:
        return True
    roomy = (index for index, room in enumerate(bins) if room >= items[0])
    return any(packs(items[1:], [*bins[:i], bins[i] - items[0], *bins[i + 1 :]]) for i in roomy)


def test_the_search_alone_packs_whatever_brute_force_packs():
    rng, outcomes = random.Random(0), []
    for _ in range(400):
        bins = [rng.choice([9, 10, 10, 12]) for _ in range(rng.randint(2, 4))]
        items = []
        while sum(items) < sum(bins) - 4:
            items.append(rng.randint(3, 8))
        availability, pod = GroupAvailability(offering(memories(*bins)), ()), asking(main=memories(*items))
        found = CompleteSearch(availability, availability.free, SearchBudget(), {}).place(
            [request_tree(group_resources.pod_groups(pod_with(pod)).running[0])]
        )
        outcomes.append(packs(sorted(items, reverse=True), bins))
        assert (found is not None) == outcomes[-1], (bins, items)
        if found:
            mapping = {request.name: resource.name for request, resource in found[0]}
            assert is_sound({"allocatable": named(memories(*bins))}, (), pod, {"main": mapping})
    assert 80 < sum(outcomes) < 320
