"""What the allocator gives out, behaviour by behaviour."""

import uuid

import pytest
from msgspec.structs import replace

from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.features import Feature
from moorage_server.model.placement_policy import Policy
from moorage_server.model.quantity import NANO
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.model.search_budget import OutOfTime, SearchBudget
from tests.support.device_cluster import DeviceCluster, allocation_json, device_names, typed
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


class ExpiredBudget(SearchBudget):
    def check(self):
        raise OutOfTime


def a_cluster(devices, *more, off=(), **spec):
    return DeviceCluster(a_node("n1"), a_class(), a_slice("n1", devices, **spec), *more, off=off)


def counter_sets(*names, memory=4):
    return {"sharedCounters": [{"name": name, "counters": {"memory": {"value": str(memory)}}} for name in names]}


def a_partition(name, memory, chip="chip", capacity=None, **fields):
    consumes = [{"counterSet": chip, "counters": {"memory": {"value": str(memory)}}}]
    return a_device(name, capacity, {"consumesCounters": consumes, **fields}, id=name, size=memory)


def where(condition):
    return f'device.attributes["{DRIVER}"].{condition}'


def claim_for(name, device, **exactly):
    return a_claim(name, a_request("gpu", 1, where(f'id == "{device}"'), **exactly))


def share(amount):
    return {"capacity": {"requests": {"share": str(amount)}}}


def coloured(*colours):
    return [a_device(f"gpu-{index}", colour=colour) for index, colour in enumerate(colours)]


def a_rule(**spec):
    return manifest("resource.k8s.io/v1alpha3", "DeviceTaintRule", "rule", spec={"taint": BROKEN, **spec})


def test_a_device_that_several_nodes_reach_is_given_once():
    cluster = DeviceCluster(a_node("n1"), a_node("n2"), a_class(), a_slice(None, gpus(1)))
    assert cluster.take(a_claim("a"), node="n1") == ["gpu-0"]
    assert (cluster.filtered_nodes(a_claim("b")), cluster.take(a_claim("b"), node="n2")) == ([], None)
    cluster.index.remove_allocation("default/a")
    assert cluster.take(a_claim("b"), node="n2") == ["gpu-0"]


def test_a_shared_devices_counters_are_charged_once_and_until_its_last_share_ends():
    half = a_partition("half", 2, capacity={"share": "10"}, **SHARED)
    cluster = a_cluster([half, a_partition("other", 2), a_partition("whole", 4)], **counter_sets("chip"))
    assert (
        cluster.take(claim_for("a", "half", **share(1))) == cluster.take(claim_for("b", "half", **share(1))) == ["half"]
    )
    assert cluster.allocate(claim_for("c", "other"))
    cluster.index.remove_allocation("default/a")
    assert cluster.allocate(claim_for("c", "whole")) is None
    cluster.index.remove_allocation("default/b")
    assert cluster.allocate(claim_for("c", "whole"))


def test_two_drivers_with_a_pool_of_one_name_do_not_share_counters():
    other = a_slice("n1", [a_partition("nic", 4)], driver="nic.example.com", **counter_sets("chip"))
    cluster = a_cluster([a_partition("gpu", 4)], other, a_class("nic", "nic.example.com"), **counter_sets("chip"))
    assert cluster.take(a_claim("both", a_request(), a_request("nic", device_class="nic"))) == ["gpu", "nic"]


def test_a_rejected_device_gives_back_its_counters():
    cluster = a_cluster([a_partition("tainted", 4, taints=[BROKEN]), a_partition("healthy", 4)], **counter_sets("chip"))
    assert cluster.take(a_claim("a")) == ["healthy"]


def test_red_blue_red_is_not_distinct():
    three = a_claim("a", a_request("gpu", 3), constraints=OWN_COLOUR)
    assert a_cluster(coloured("red", "blue", "red")).take(three) is None
    assert a_cluster(coloured("red", "blue", "red", "green")).take(three) == ["gpu-0", "gpu-1", "gpu-3"]


def test_a_match_on_lists_widens_again_on_backtracking():
    lists = [[1, 2], [1], [2], [2]]
    devices = [{"name": f"gpu-{index}", "attributes": {"colour": {"ints": each}}} for index, each in enumerate(lists)]
    assert a_cluster(devices).take(a_claim("a", a_request("gpu", 3), constraints=SAME_COLOUR)) == [
        "gpu-0",
        "gpu-2",
        "gpu-3",
    ]


def test_mode_all_fails_when_any_matching_device_is_taken():
    cluster, everything = a_cluster(gpus(3)), a_claim("all", a_request("gpu", None))
    cluster.take(a_claim("one"))
    assert cluster.take(everything) is None
    cluster.index.remove_allocation("default/one")
    assert cluster.take(everything) == ["gpu-0", "gpu-1", "gpu-2"]


@pytest.mark.parametrize(("republished", "left"), [(1, 1), (4, 0)])
def test_a_held_device_consumes_the_larger_of_its_recorded_and_published_counters(republished, left):
    cluster = a_cluster([a_partition("part", 3)], **counter_sets("chip"))
    cluster.take(a_claim("a"))
    cluster.apply(a_slice("n1", [a_partition("part", republished)], generation=2, **counter_sets("chip")))
    assert cluster.index.view(DRIVER, "n1").counters[0].left == left * NANO
    cluster.index.remove_allocation("default/a")
    assert cluster.index.view(DRIVER, "n1").counters[0].left == 4 * NANO


def test_32_devices_of_31_are_refused_without_a_search():
    cluster, claim = a_cluster(gpus(31)), a_claim("a", a_request("gpu", 32))
    assert cluster.filtered_nodes(claim) == []
    assert cluster.search(claim).statistics.steps == 0


@pytest.mark.parametrize("prepared", [False, True], ids=["among the selectors", "in the search"])
def test_running_out_of_time_is_not_remembered_as_a_refusal(prepared):
    cluster = a_cluster([*coloured("red", "red"), a_device("bare")])
    claim = a_claim("a", a_request("gpu", 2, where('colour == "red"')))
    if prepared:
        cluster.index.evaluate_selectors(cluster.demand(claim), SearchBudget())
    with pytest.raises(OutOfTime):
        cluster.index.search(cluster.demand(claim), cluster.row("n1"), Policy.SPREAD, ExpiredBudget())
    assert (cluster.filtered_nodes(claim), cluster.take(claim)) == (["n1"], ["gpu-0", "gpu-1"])


def test_a_selector_fails_only_once_the_search_gets_to_the_device():
    cluster = a_cluster([a_device("new", firmware=2), a_device("legacy", model="old")])
    claim = a_claim("a", a_request("gpu", 1, where("firmware > 1")))
    assert cluster.take(claim) == ["new"]
    assert cluster.index.may_abort(cluster.demand(claim))
    with pytest.raises(CannotEvaluate, match=r"on node n1.*request gpu.*legacy.*firmware.*model.*has\("):
        cluster.search(claim)
    cluster.apply(a_claim("b", status=allocated("n1", "legacy")))
    assert (cluster.index.may_abort(cluster.demand(claim)), cluster.allocate(claim)) == (False, None)


def test_a_failure_names_the_device_of_the_node_in_question():
    cluster = a_cluster([a_device("first")], a_node("n2"), a_slice("n2", [a_device("second")]))
    for node, device in (("n1", "first"), ("n2", "second")):
        with pytest.raises(CannotEvaluate, match=device):
            cluster.search(a_claim("a", a_request("gpu", 1, where("size > 1"))), node=node)


def test_a_device_with_fields_that_cannot_be_evaluated_is_an_error_where_it_would_be_given():
    published = typed(a_slice("n1", gpus(2)))
    plain, odd = published.devices
    cluster = DeviceCluster(
        a_node("n1"), a_class(), replace(published, devices=(plain, replace(odd, unsupported=("novelty",))))
    )
    assert cluster.take(a_claim("a")) == ["gpu-0"]
    with pytest.raises(CannotEvaluate, match="gpu-1, which sets novelty"):
        cluster.search(a_claim("b"))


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
        a_cluster(gpus(1), off=[feature]).demand(USES[feature])


def test_a_missing_class_is_named():
    with pytest.raises(Unschedulable) as caught:
        a_cluster(gpus(1)).demand(a_claim("a", a_request(device_class="tpu")))
    assert (caught.value.cause.code, caught.value.cause.subject) == (CauseCode.MISSING_OBJECT, "tpu")


def test_a_claim_with_fields_that_cannot_be_evaluated_is_an_error():
    with pytest.raises(CannotEvaluate, match=r"spec\.novelty"):
        a_cluster(gpus(1)).index.demand((replace(typed(a_claim("a")).spec, unsupported=("spec.novelty",)),))


def test_a_claim_over_the_device_limit_says_how_many_it_asks_for():
    claim = a_claim("a", a_request("x", 20), a_request("y", 13))
    with pytest.raises(CannotEvaluate, match=r"^a claim asks for 33 devices, and a claim may have at most 32$"):
        a_cluster(gpus(1)).demand(claim)


def test_admin_access_takes_nothing():
    cluster = a_cluster(gpus(1))
    assert cluster.take(a_claim("watch", a_request(adminAccess=True))) == cluster.take(a_claim("use")) == ["gpu-0"]
    assert cluster.index.view(DRIVER, "n1").devices[0].holders == ("default/use",)
    assert cluster.index.conflict("default/watch") is None


def test_a_claim_that_was_allocated_before_its_device_was_published_counts():
    cluster = DeviceCluster(
        a_claim("early", status=allocated("n1", "gpu-0")), a_slice("n1", gpus(2)), a_class(), a_node("n1")
    )
    assert cluster.take(a_claim("a")) == ["gpu-1"]


def test_share_ids_are_uuids_that_follow_from_the_seed():
    cluster = a_cluster([a_device("gpu", {"share": "10"}, SHARED)])

    def share_ids(name):
        (allocation,) = cluster.allocate(a_claim(name, a_request("x", **share(1)), a_request("y", **share(1))))
        return [result["shareID"] for result in allocation_json(allocation)["devices"]["results"]]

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
    cluster = a_cluster(coloured("red", "blue"), a_rule(**spec))
    assert cluster.take(a_claim("a")) == expected
    cluster.index.remove_allocation("default/a")
    cluster.delete(a_rule(**spec))
    assert cluster.take(a_claim("a")) == ["gpu-0"]


@pytest.mark.parametrize(("policy", "expected"), [(Policy.SPREAD, "a"), (Policy.PACK, "c")])
def test_packing_takes_the_fullest_device_that_has_room(policy, expected):
    cluster = a_cluster([a_device(name, {"share": "10"}, SHARED, id=name) for name in "abcd"])
    for name, amount in (("b", 2), ("c", 6), ("d", 9)):
        cluster.take(claim_for(name, name, **share(amount)))
    assert cluster.take(a_claim("new", a_request(**share(3))), policy=policy) == [expected]


@pytest.mark.parametrize(("policy", "expected"), [(Policy.SPREAD, "a-0"), (Policy.LEAST_FRAGMENTATION, "b-1")])
def test_small_partitions_fill_a_split_gpu_before_they_break_a_whole_one(policy, expected):
    parts = [a_partition(f"{chip}-{index}", size, chip) for chip in "ab" for index, size in enumerate([1, 1, 4])]
    cluster = a_cluster(parts, **counter_sets("a", "b"))
    cluster.take(claim_for("first", "b-0"))
    assert cluster.take(a_claim("new", a_request("gpu", 1, where("size == 1"))), policy=policy) == [expected]


def test_preferred_devices_come_first_where_they_fit():
    cluster = a_cluster(
        gpus(2), a_slice(None, [a_device("far")], pool="zz"), a_claim("b", status=allocated("n1", "gpu-1"))
    )
    assert cluster.take(a_claim("a", a_request("gpu", 2)), prefer=(1, 2)) == ["far", "gpu-0"]


def test_nodes_that_differ_only_in_names_and_unique_values_are_equivalent():
    def pair(node):
        return a_slice(node, [a_device(f"{node}-{index}", uuid=f"{node}-{index}", colour=node) for index in range(2)])

    cluster = DeviceCluster(a_class(), *[each for node in ("n1", "n2", "n3") for each in (a_node(node), pair(node))])
    cluster.take(a_claim("one"), node="n3")
    claim = a_claim("a", a_request("gpu", 2), constraints=SAME_COLOUR)
    classes = cluster.index.equivalence_classes(cluster.demand(claim))
    assert [classes[cluster.row(node)] == classes[cluster.row("n1")] for node in ("n1", "n2", "n3")] == [
        True,
        True,
        False,
    ]
    assert [device_names(cluster.allocate(claim, node=node)) for node in ("n1", "n2")] == [
        ["n1-0", "n1-1"],
        ["n2-0", "n2-1"],
    ]


def test_the_filter_remembers_a_failed_search_until_the_node_changes():
    cluster, claim = a_cluster(coloured("red", "blue")), a_claim("a", a_request("gpu", 2), constraints=SAME_COLOUR)
    assert (cluster.filtered_nodes(claim), cluster.allocate(claim), cluster.filtered_nodes(claim)) == (["n1"], None, [])
    cluster.apply(a_slice(None, coloured("blue")))
    assert (cluster.filtered_nodes(claim), cluster.take(claim)) == (["n1"], ["gpu-0", "gpu-1"])


def test_an_invalid_pool_affects_only_the_nodes_that_it_reaches():
    cluster = a_cluster([a_partition("part", 1, "nowhere")], a_node("n2"), a_slice("n2", gpus(1)))
    assert "consumes counter set nowhere" in cluster.search(a_claim("a")).problem
    assert cluster.take(a_claim("a", a_request("gpu", None)), node="n2") == ["gpu-0"]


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
        [*gpus(1), a_partition("a", 3), a_partition("b", 3)],
        a_claim("train", a_request("gpu", 2)),
        "claim train request gpu cannot be met from the 2 devices that it could use: "
        "every choice overdraws a shared counter",
        "have no set of free devices that go together for request gpu",
    ),
}


@pytest.mark.parametrize(("devices", "claim", "detail", "cause"), EXPLANATIONS.values(), ids=EXPLANATIONS.keys())
def test_explanations(devices, claim, detail, cause):
    cluster = a_cluster(devices, a_claim("holder", status=allocated("n1", "gpu-0")), **counter_sets("chip"))
    assert cluster.allocate(claim) is None
    phrase, _ = cluster.index.refusal(cluster.demand(claim), cluster.row("n1"), Policy.SPREAD, SearchBudget())
    assert (cluster.explain(claim)[0], phrase) == (detail, cause)


def test_a_funnel_counts_each_step_and_names_the_blocking_claims():
    room = {"share": "2"}
    devices = [
        a_partition("odd", 2),
        a_partition("held", 1, "b", room),
        a_partition("tainted", 1, "b", room, taints=[BROKEN]),
    ]
    devices += [a_partition("small", 1, "b"), a_partition("blocked", 3, capacity=room)]
    cluster = a_cluster(devices, a_slice("n1", gpus(1), driver="nic.example.com"), **counter_sets("chip", "b"))
    cluster.take(claim_for("neighbour", "odd"), claim_for("owner", "held"), claim_for("bystander", "small"))
    cluster.index.remove_allocation("default/bystander")
    (funnel,) = cluster.explain(a_claim("a", a_request("gpu", 1, where("size != 2"), **share(2))))[1]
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
        a_slice("n1", [a_partition("part", 2, capacity={"share": "1"}, **SHARED)], **counter_sets("chip")),
        "has 1 of share, and its shares take 2",
    ),
}


@pytest.mark.parametrize(("change", "why"), CONFLICTS.values(), ids=CONFLICTS.keys())
def test_conflicts(change, why):
    cluster = a_cluster(
        [a_partition("part", 2, capacity={"share": "4"}, **SHARED), a_partition("big", 4)], **counter_sets("chip")
    )
    cluster.take(a_claim("a", a_request(**share(2))))
    cluster.apply(change)
    assert cluster.index.conflict("default/a") == (why and f"device {DRIVER}/n1/part {why}")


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
def test_devices_that_the_caller_chose(picks, why):
    cluster = a_cluster(coloured("red", "red", "red", "blue"), a_claim("holder", status=allocated("n1", "gpu-0")))
    claim = a_claim("a", a_request("x", 1, where('colour == "red"')), a_request("y"), constraints=SAME_COLOUR)
    chosen = Allocation(tuple(DeviceResult(request, DRIVER, "n1", device) for request, device in picks), None, b"{}")
    verdict = cluster.index.validate(typed(claim).spec, chosen, cluster.row("n1"), SearchBudget())
    if why:
        assert why in verdict
    else:
        assert device_names([verdict]) == ["gpu-2", "gpu-1"]
        assert allocation_json(verdict)["nodeSelector"] == allocated("n1")["allocation"]["nodeSelector"]


def test_a_view_shows_holders_consumption_and_what_can_still_be_had():
    half = a_partition("half", 2, capacity={"share": "4"}, **SHARED)
    cluster = a_cluster([half, a_partition("other", 2), a_partition("whole", 4)], **counter_sets("chip"))
    cluster.take(claim_for("a", "half", **share(3)))
    seen = [(each.holders, each.consumed, each.available) for each in cluster.index.view(DRIVER, "n1").devices]
    assert seen == [(("default/a",), (("share", 3 * NANO),), True), ((), (), True), ((), (), False)]
    cluster.take(claim_for("b", "half", **share(1)))
    assert not cluster.index.view(DRIVER, "n1").devices[0].available
