"""What the allocator gives out, behaviour by behaviour."""

import uuid

import pytest
from msgspec.structs import replace

from moorage_server.model.budget import Budget, OutOfTime
from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.features import Feature
from moorage_server.model.policy import Policy
from moorage_server.model.quantity import NANO
from moorage_server.model.reasons import CannotEvaluate, Code, Unschedulable
from tests.support.device_books import Shelf, device_names, typed, written
from tests.support.objects import (
    DRIVER,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_request,
    a_slice,
    allocated,
    cel,
    gpus,
    manifest,
)

SHARED = {"allowMultipleAllocations": True}
BROKEN = {"key": "broken", "effect": "NoSchedule"}
SAME_COLOUR = [{"matchAttribute": f"{DRIVER}/colour"}]
OWN_COLOUR = [{"distinctAttribute": f"{DRIVER}/colour"}]


class Spent(Budget):
    def check(self):
        raise OutOfTime


def a_shelf(devices, *more, off=(), **spec):
    return Shelf(a_node("n1"), a_class(), a_slice("n1", devices, **spec), *more, off=off)


def chips(*names, memory=4):
    return {"sharedCounters": [{"name": name, "counters": {"memory": {"value": str(memory)}}} for name in names]}


def a_part(name, memory, chip="chip", capacity=None, **fields):
    consumes = [{"counterSet": chip, "counters": {"memory": {"value": str(memory)}}}]
    return a_device(name, capacity, {"consumesCounters": consumes, **fields}, id=name, size=memory)


def where(condition):
    return f'device.attributes["{DRIVER}"].{condition}'


def wanting(name, device, **exactly):
    return a_claim(name, a_request("gpu", 1, where(f'id == "{device}"'), **exactly))


def share(amount):
    return {"capacity": {"requests": {"share": str(amount)}}}


def coloured(*colours):
    return [a_device(f"gpu-{index}", colour=colour) for index, colour in enumerate(colours)]


def a_rule(**spec):
    return manifest("resource.k8s.io/v1alpha3", "DeviceTaintRule", "rule", spec={"taint": BROKEN, **spec})


def test_a_device_that_several_nodes_reach_is_given_once():
    shelf = Shelf(a_node("n1"), a_node("n2"), a_class(), a_slice(None, gpus(1)))
    assert shelf.take(a_claim("a"), node="n1") == ["gpu-0"]
    assert (shelf.narrowed(a_claim("b")), shelf.take(a_claim("b"), node="n2")) == ([], None)
    shelf.book.refund("default/a")
    assert shelf.take(a_claim("b"), node="n2") == ["gpu-0"]


def test_a_shared_devices_counters_are_charged_once_and_until_its_last_share_ends():
    half = a_part("half", 2, capacity={"share": "10"}, **SHARED)
    shelf = a_shelf([half, a_part("other", 2), a_part("whole", 4)], **chips("chip"))
    assert shelf.take(wanting("a", "half", **share(1))) == shelf.take(wanting("b", "half", **share(1))) == ["half"]
    assert shelf.allocate(wanting("c", "other"))
    shelf.book.refund("default/a")
    assert shelf.allocate(wanting("c", "whole")) is None
    shelf.book.refund("default/b")
    assert shelf.allocate(wanting("c", "whole"))


def test_two_drivers_with_a_pool_of_one_name_do_not_share_counters():
    other = a_slice("n1", [a_part("nic", 4)], driver="nic.example.com", **chips("chip"))
    shelf = a_shelf([a_part("gpu", 4)], other, a_class("nic", "nic.example.com"), **chips("chip"))
    assert shelf.take(a_claim("both", a_request(), a_request("nic", device_class="nic"))) == ["gpu", "nic"]


def test_a_rejected_device_gives_back_its_counters():
    shelf = a_shelf([a_part("tainted", 4, taints=[BROKEN]), a_part("healthy", 4)], **chips("chip"))
    assert shelf.take(a_claim("a")) == ["healthy"]


def test_red_blue_red_is_not_distinct():
    three = a_claim("a", a_request("gpu", 3), constraints=OWN_COLOUR)
    assert a_shelf(coloured("red", "blue", "red")).take(three) is None
    assert a_shelf(coloured("red", "blue", "red", "green")).take(three) == ["gpu-0", "gpu-1", "gpu-3"]


def test_a_match_on_lists_widens_again_on_backtracking():
    lists = [[1, 2], [1], [2], [2]]
    devices = [{"name": f"gpu-{index}", "attributes": {"colour": {"ints": each}}} for index, each in enumerate(lists)]
    assert a_shelf(devices).take(a_claim("a", a_request("gpu", 3), constraints=SAME_COLOUR)) == [
        "gpu-0",
        "gpu-2",
        "gpu-3",
    ]


def test_mode_all_fails_when_any_matching_device_is_taken():
    shelf, everything = a_shelf(gpus(3)), a_claim("all", a_request("gpu", None))
    shelf.take(a_claim("one"))
    assert shelf.take(everything) is None
    shelf.book.refund("default/one")
    assert shelf.take(everything) == ["gpu-0", "gpu-1", "gpu-2"]


@pytest.mark.parametrize(("republished", "left"), [(1, 1), (4, 0)])
def test_a_held_device_draws_the_larger_of_what_it_drew_and_what_its_slice_now_says(republished, left):
    shelf = a_shelf([a_part("part", 3)], **chips("chip"))
    shelf.take(a_claim("a"))
    shelf.apply(a_slice("n1", [a_part("part", republished)], generation=2, **chips("chip")))
    assert shelf.book.view(DRIVER, "n1").counters[0].left == left * NANO
    shelf.book.refund("default/a")
    assert shelf.book.view(DRIVER, "n1").counters[0].left == 4 * NANO


def test_32_devices_of_31_are_refused_without_a_search():
    shelf, claim = a_shelf(gpus(31)), a_claim("a", a_request("gpu", 32))
    assert shelf.narrowed(claim) == []
    assert shelf.search(claim).statistics.steps == 0


@pytest.mark.parametrize("prepared", [False, True], ids=["among the selectors", "in the search"])
def test_running_out_of_time_is_not_remembered_as_a_refusal(prepared):
    shelf = a_shelf([*coloured("red", "red"), a_device("bare")])
    claim = a_claim("a", a_request("gpu", 2, where('colour == "red"')))
    if prepared:
        shelf.book.prepare(shelf.demand(claim), Budget())
    with pytest.raises(OutOfTime):
        shelf.book.search(shelf.demand(claim), shelf.row("n1"), Policy.SPREAD, Spent())
    assert (shelf.narrowed(claim), shelf.take(claim)) == (["n1"], ["gpu-0", "gpu-1"])


def test_a_selector_fails_only_once_the_search_gets_to_the_device():
    shelf = a_shelf([a_device("new", firmware=2), a_device("legacy", model="old")])
    claim = a_claim("a", a_request("gpu", 1, where("firmware > 1")))
    assert shelf.take(claim) == ["new"]
    assert shelf.book.may_fail(shelf.demand(claim))
    with pytest.raises(CannotEvaluate, match=r"on node n1.*request gpu.*legacy.*firmware.*model.*has\("):
        shelf.search(claim)
    shelf.apply(a_claim("b", status=allocated("n1", "legacy")))
    assert (shelf.book.may_fail(shelf.demand(claim)), shelf.allocate(claim)) == (False, None)


def test_a_failure_names_the_device_of_the_node_in_question():
    shelf = a_shelf([a_device("first")], a_node("n2"), a_slice("n2", [a_device("second")]))
    for node, device in (("n1", "first"), ("n2", "second")):
        with pytest.raises(CannotEvaluate, match=device):
            shelf.search(a_claim("a", a_request("gpu", 1, where("size > 1"))), node=node)


def test_a_device_with_fields_that_cannot_be_evaluated_is_an_error_where_it_would_be_given():
    published = typed(a_slice("n1", gpus(2)))
    plain, odd = published.devices
    shelf = Shelf(a_node("n1"), a_class(), replace(published, devices=(plain, replace(odd, unsupported=("novelty",)))))
    assert shelf.take(a_claim("a")) == ["gpu-0"]
    with pytest.raises(CannotEvaluate, match="gpu-1, which sets novelty"):
        shelf.search(a_claim("b"))


USES = {
    Feature.ADMIN_ACCESS: a_claim("a", a_request(adminAccess=True)),
    Feature.CONSUMABLE_CAPACITY: a_claim("a", a_request(**share(1))),
    Feature.DEVICE_TAINTS: a_claim("a", a_request(tolerations=[{"operator": "Exists"}])),
    Feature.PRIORITIZED_LIST: a_claim(
        "a", {"name": "gpu", "firstAvailable": [{"name": "x", "deviceClassName": "gpu"}]}
    ),
}


@pytest.mark.parametrize("feature", USES)
def test_a_claim_that_uses_a_feature_that_is_off_names_it(feature):
    with pytest.raises(CannotEvaluate, match=f"{feature} is switched off"):
        a_shelf(gpus(1), off=[feature]).demand(USES[feature])


def test_a_missing_class_is_named():
    with pytest.raises(Unschedulable) as caught:
        a_shelf(gpus(1)).demand(a_claim("a", a_request(device_class="tpu")))
    assert (caught.value.cause.code, caught.value.cause.subject) == (Code.MISSING_OBJECT, "tpu")


def test_a_claim_with_fields_that_cannot_be_evaluated_is_an_error():
    with pytest.raises(CannotEvaluate, match=r"spec\.novelty"):
        a_shelf(gpus(1)).book.demand((replace(typed(a_claim("a")).spec, unsupported=("spec.novelty",)),))


def test_admin_access_takes_nothing():
    shelf = a_shelf(gpus(1))
    assert shelf.take(a_claim("watch", a_request(adminAccess=True))) == shelf.take(a_claim("use")) == ["gpu-0"]
    assert shelf.book.view(DRIVER, "n1").devices[0].holders == ("default/use",)
    assert shelf.book.conflict("default/watch") is None


def test_a_claim_that_was_charged_before_its_device_was_published_counts():
    shelf = Shelf(a_claim("early", status=allocated("n1", "gpu-0")), a_slice("n1", gpus(2)), a_class(), a_node("n1"))
    assert shelf.take(a_claim("a")) == ["gpu-1"]


def test_share_ids_are_uuids_that_follow_from_the_seed():
    shelf = a_shelf([a_device("gpu", {"share": "10"}, SHARED)])

    def share_ids(name):
        (allocation,) = shelf.allocate(a_claim(name, a_request("x", **share(1)), a_request("y", **share(1))))
        return [result["shareID"] for result in written(allocation)["devices"]["results"]]

    assert share_ids("a") == share_ids("a")
    assert len({*share_ids("a"), *share_ids("b")}) == 4
    assert all(str(uuid.UUID(each, version=4)) == each for each in share_ids("a"))


RULES = {
    "one device": ({"deviceSelector": {"driver": DRIVER, "pool": "n1", "device": "gpu-0"}}, ["gpu-1"]),
    "another driver": ({"deviceSelector": {"driver": "nic.example.com"}}, ["gpu-0"]),
    "an empty selector matches all": ({"deviceSelector": {}}, None),
    "no selector matches none": ({}, ["gpu-0"]),
    "a class": ({"deviceSelector": {"deviceClassName": "gpu"}}, None),
    "a missing class": ({"deviceSelector": {"deviceClassName": "tpu"}}, ["gpu-0"]),
    "an expression": ({"deviceSelector": {"selectors": cel(where('colour == "red"'))}}, ["gpu-1"]),
}


@pytest.mark.parametrize(("spec", "expected"), RULES.values(), ids=RULES.keys())
def test_taint_rules(spec, expected):
    shelf = a_shelf(coloured("red", "blue"), a_rule(**spec))
    assert shelf.take(a_claim("a")) == expected
    shelf.book.refund("default/a")
    shelf.delete(a_rule(**spec))
    assert shelf.take(a_claim("a")) == ["gpu-0"]


@pytest.mark.parametrize(("policy", "expected"), [(Policy.SPREAD, "a"), (Policy.PACK, "c")])
def test_packing_takes_the_fullest_device_that_has_room(policy, expected):
    shelf = a_shelf([a_device(name, {"share": "10"}, SHARED, id=name) for name in "abcd"])
    for name, amount in (("b", 2), ("c", 6), ("d", 9)):
        shelf.take(wanting(name, name, **share(amount)))
    assert shelf.take(a_claim("new", a_request(**share(3))), policy=policy) == [expected]


@pytest.mark.parametrize(("policy", "expected"), [(Policy.SPREAD, "a-0"), (Policy.LEAST_FRAGMENTATION, "b-1")])
def test_small_partitions_fill_a_split_gpu_before_they_break_a_whole_one(policy, expected):
    parts = [a_part(f"{chip}-{index}", size, chip) for chip in "ab" for index, size in enumerate([1, 1, 4])]
    shelf = a_shelf(parts, **chips("a", "b"))
    shelf.take(wanting("first", "b-0"))
    assert shelf.take(a_claim("new", a_request("gpu", 1, where("size == 1"))), policy=policy) == [expected]


def test_preferred_devices_come_first_where_they_fit():
    shelf = a_shelf(gpus(2), a_slice(None, [a_device("far")], pool="zz"), a_claim("b", status=allocated("n1", "gpu-1")))
    assert shelf.take(a_claim("a", a_request("gpu", 2)), prefer=(1, 2)) == ["far", "gpu-0"]


def test_nodes_that_differ_only_in_names_and_unique_values_are_twins():
    def pair(node):
        return a_slice(node, [a_device(f"{node}-{index}", uuid=f"{node}-{index}", colour=node) for index in range(2)])

    shelf = Shelf(a_class(), *[each for node in ("n1", "n2", "n3") for each in (a_node(node), pair(node))])
    shelf.take(a_claim("one"), node="n3")
    claim = a_claim("a", a_request("gpu", 2), constraints=SAME_COLOUR)
    twins = shelf.book.twins(shelf.demand(claim), shelf.row("n1"))
    assert [twins[shelf.row(node)] for node in ("n1", "n2", "n3")] == [True, True, False]
    assert [device_names(shelf.allocate(claim, node=node)) for node in ("n1", "n2")] == [
        ["n1-0", "n1-1"],
        ["n2-0", "n2-1"],
    ]


def test_narrow_remembers_a_search_that_failed_until_the_node_changes():
    shelf, claim = a_shelf(coloured("red", "blue")), a_claim("a", a_request("gpu", 2), constraints=SAME_COLOUR)
    assert (shelf.narrowed(claim), shelf.allocate(claim), shelf.narrowed(claim)) == (["n1"], None, [])
    shelf.apply(a_slice(None, coloured("blue")))
    assert (shelf.narrowed(claim), shelf.take(claim)) == (["n1"], ["gpu-0", "gpu-1"])


def test_an_invalid_pool_spoils_only_the_nodes_that_it_reaches():
    shelf = a_shelf([a_part("part", 1, "nowhere")], a_node("n2"), a_slice("n2", gpus(1)))
    assert "consumes counter set nowhere" in shelf.search(a_claim("a")).problem
    assert shelf.take(a_claim("a", a_request("gpu", None)), node="n2") == ["gpu-0"]


EXPLANATIONS = {
    "taken": (
        gpus(3),
        a_claim("train", a_request("gpu", 3)),
        "claim train request gpu wants 3 devices: of 3 here, 3 match, 2 are free",
        "have too few free devices for request gpu",
    ),
    "selector": (
        coloured("red", "blue"),
        a_claim("train", a_request("gpu", 1, where('colour == "green"'))),
        "claim train request gpu wants 1 device: of 2 here, none matches",
        "have too few matching devices for request gpu",
    ),
    "capacity": (
        [*gpus(1), a_device("small", {"share": "2"}, SHARED)],
        a_claim("train", a_request(**share(3))),
        "claim train request gpu wants 1 device with 3 of share: of 2 here, 2 match, 1 is free, none has the capacity",
        "have too little device capacity for request gpu",
    ),
    "constraint": (
        coloured("red", "red", "blue"),
        a_claim("train", a_request("gpu", 2), constraints=SAME_COLOUR),
        "claim train request gpu wants 2 devices: of 3 here, 3 match, 2 are free, "
        f"at most 1 can meet matchAttribute {DRIVER}/colour",
        "have too few free devices that meet the constraints on request gpu",
    ),
    "only together": (
        coloured("red", "red", "blue"),
        a_claim(
            "train",
            *[a_request(n, 1, where(f'colour == "{c}"')) for n, c in zip("xyz", ["red", "blue", "red"], strict=True)],
        ),
        "claim train requests x and z cannot be met together from the 1 device that they could use: "
        "there are too few to go round",
        "have too few devices for all the requests together",
    ),
    "a constraint across requests": (
        coloured("red", "red", "blue"),
        a_claim("train", a_request("x"), a_request("y"), constraints=SAME_COLOUR),
        "claim train requests x and y cannot be met together from the 2 devices that they could use: "
        f"no choice meets matchAttribute {DRIVER}/colour",
        "have too few devices for all the requests together",
    ),
    "overlapping partitions": (
        [*gpus(1), a_part("a", 3), a_part("b", 3)],
        a_claim("train", a_request("gpu", 2)),
        "claim train request gpu cannot be met from the 2 devices that it could use: "
        "every choice overdraws a shared counter",
        "have no set of free devices that go together for request gpu",
    ),
}


@pytest.mark.parametrize(("devices", "claim", "detail", "cause"), EXPLANATIONS.values(), ids=EXPLANATIONS.keys())
def test_explanations(devices, claim, detail, cause):
    shelf = a_shelf(devices, a_claim("holder", status=allocated("n1", "gpu-0")), **chips("chip"))
    assert shelf.allocate(claim) is None
    phrase, _ = shelf.book.refusal(shelf.demand(claim), shelf.row("n1"), Policy.SPREAD, Budget())
    assert (shelf.explain(claim)[0], phrase) == (detail, cause)


def test_a_funnel_counts_each_step_and_names_who_is_in_the_way():
    room = {"share": "2"}
    devices = [a_part("odd", 2), a_part("held", 1, "b", room), a_part("tainted", 1, "b", room, taints=[BROKEN])]
    devices += [a_part("small", 1, "b"), a_part("blocked", 3, capacity=room)]
    shelf = a_shelf(devices, a_slice("n1", gpus(1), driver="nic.example.com"), **chips("chip", "b"))
    shelf.take(wanting("neighbour", "odd"), wanting("owner", "held"), wanting("bystander", "small"))
    shelf.book.refund("default/bystander")
    (funnel,) = shelf.explain(a_claim("a", a_request("gpu", 1, where("size != 2"), **share(2))))[1]
    steps = {"reachable": 6, "class": 5, "selector": 4, "taken": 3, "taint": 2, "capacity": 1, "counters": 0}
    assert funnel.steps == (*steps.items(), ("constraint", 0))
    assert funnel.holders == ("default/neighbour", "default/owner")


CONFLICTS = {
    "nothing changed": (a_node("n2"), None),
    "the device is gone": (a_slice("n1", gpus(1)), "is gone from its pool"),
    "the pool is being updated": (a_slice("n1", gpus(1), slices=2), None),
    "the pool is gone": (a_slice("n1", gpus(1), name=f"n1-{DRIVER}", pool="new"), "is gone with its pool"),
    "another claim has it": (a_claim("b", status=allocated("n1", "part")), "is also allocated to claim default/b"),
    "a sibling overdraws": (
        a_claim("b", status=allocated("n1", "big")),
        "draws on counter memory of counter set chip, which is overdrawn",
    ),
    "the capacity shrank": (
        a_slice("n1", [a_part("part", 2, capacity={"share": "1"}, **SHARED)], **chips("chip")),
        "has 1 of share, and its shares take 2",
    ),
}


@pytest.mark.parametrize(("change", "why"), CONFLICTS.values(), ids=CONFLICTS.keys())
def test_conflicts(change, why):
    shelf = a_shelf([a_part("part", 2, capacity={"share": "4"}, **SHARED), a_part("big", 4)], **chips("chip"))
    shelf.take(a_claim("a", a_request(**share(2))))
    shelf.apply(change)
    assert shelf.book.conflict("default/a") == (why and f"device {DRIVER}/n1/part {why}")


CHOICES = {
    "valid": ([("x", "gpu-2"), ("y", "gpu-1")], None),
    "held": ([("x", "gpu-0"), ("y", "gpu-1")], "gpu-0 is held by claim default/holder"),
    "unknown device": ([("x", "gpu-9")], "reaches no device"),
    "unknown request": ([("z", "gpu-1")], "no request z; it has x, y"),
    "a request left out": ([("x", "gpu-1")], "request y is given no devices"),
    "too many": ([("x", "gpu-1"), ("x", "gpu-2"), ("y", "gpu-3")], "wants 1 of the devices here and is given 2"),
    "one device twice": ([("x", "gpu-1"), ("y", "gpu-1")], "cannot be had together"),
    "not selected": ([("x", "gpu-3"), ("y", "gpu-1")], "gpu-3 does not match the selectors"),
    "constraint": ([("x", "gpu-1"), ("y", "gpu-3")], "do not meet matchAttribute"),
}


@pytest.mark.parametrize(("picks", "why"), CHOICES.values(), ids=CHOICES.keys())
def test_devices_of_a_callers_own_choosing(picks, why):
    shelf = a_shelf(coloured("red", "red", "red", "blue"), a_claim("holder", status=allocated("n1", "gpu-0")))
    claim = a_claim("a", a_request("x", 1, where('colour == "red"')), a_request("y"), constraints=SAME_COLOUR)
    chosen = Allocation(tuple(DeviceResult(request, DRIVER, "n1", device) for request, device in picks), None, b"{}")
    verdict = shelf.book.validate(typed(claim).spec, chosen, shelf.row("n1"), Budget())
    if why:
        assert why in verdict
    else:
        assert device_names([verdict]) == ["gpu-2", "gpu-1"]
        assert written(verdict)["nodeSelector"] == allocated("n1")["allocation"]["nodeSelector"]


def test_a_view_shows_holders_consumption_and_what_can_still_be_had():
    half = a_part("half", 2, capacity={"share": "4"}, **SHARED)
    shelf = a_shelf([half, a_part("other", 2), a_part("whole", 4)], **chips("chip"))
    shelf.take(wanting("a", "half", **share(3)))
    seen = [(each.holders, each.consumed, each.available) for each in shelf.book.view(DRIVER, "n1").devices]
    assert seen == [(("default/a",), (("share", 3 * NANO),), True), ((), (), True), ((), (), False)]
    shelf.take(wanting("b", "half", **share(1)))
    assert not shelf.book.view(DRIVER, "n1").devices[0].available
