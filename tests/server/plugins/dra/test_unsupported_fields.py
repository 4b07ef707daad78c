"""A field that Moorage cannot evaluate is refused by name, for what it can affect and no more."""

import pytest

from moorage_server.model.reasons import CannotEvaluate
from tests.support.answers import fits, outcome
from tests.support.device_cluster import DeviceCluster
from tests.support.objects import DRA, a_claim, a_class, a_node, a_pod, a_request, a_slice, allocated, gpus, manifest

ONE = {"value": "1"}


def partition(name, counter_set="s0", counter=ONE, **consumption):
    consumes = [{"counterSet": counter_set, "counters": {"slices": counter}, **consumption}]
    return {"name": name, "attributes": {"id": {"string": name}}, "consumesCounters": consumes}


def pool(first=None, counter=None, **counter_slice):
    """Devices a and b are on one counter set, and c is on another."""
    sets = [{"name": "s0", "counters": {"slices": {"value": "3", **(counter or {})}}}]
    sets.append({"name": "s1", "counters": {"slices": ONE}})
    return DeviceCluster(
        a_node("n1"),
        a_class(),
        a_slice("n1", [first or partition("a"), partition("b"), partition("c", "s1")], slices=2),
        a_slice("n1", [], name="counters", slices=2, sharedCounters=sets, **counter_slice),
    )


def answers(cluster, field):
    """For each of the devices a, b and c: + if it is allocated, - if it is not, and ! if the field is refused."""

    def answer(name):
        claim = a_claim("c", a_request("gpu", 1, f'device.attributes["gpu.example.com"].id == "{name}"'))
        try:
            return "+" if cluster.allocate(claim) else "-"
        except CannotEvaluate as error:
            return "!" if field in str(error) else str(error)

    return "".join(map(answer, "abc"))


def holding(device, **fields):
    status = allocated("n1", device)
    status["allocation"]["devices"]["results"][0] |= fields
    return a_claim("held", status=status)


def test_a_field_of_a_counter_set_affects_its_devices_and_one_of_a_slice_the_pool():
    assert answers(pool(counter={"consumptionPolicy": {"default": "2"}}), "consumptionPolicy") == "!!+"
    assert answers(pool(partition("a", counter={"valueFrom": {"capacityName": "slices"}})), "valueFrom") == "!!+"
    assert answers(pool(exclusivity="Rack"), "exclusivity") == "!!!"
    assert answers(pool(partitionTypeAttribute="gpu.example.com/id"), "") == "+++"
    assert answers(pool(partition("a", compatibilityGroups=[])), "") == "+++"


@pytest.mark.parametrize(
    ("field", "device"),
    [
        ("compatibilityGroups", partition("a", compatibilityGroups=["mig"])),
        ("exclusivity", partition("a") | {"exclusivity": "Rack"}),
        ("float", partition("a") | {"attributes": {"id": {"string": "a"}, "speed": {"float": 1.5}}}),
    ],
)
def test_a_field_of_a_device_affects_its_neighbours_while_it_is_allocated(field, device):
    cluster = pool(device)
    assert answers(cluster, field) == "!++"
    cluster.apply(holding("a"))
    assert answers(cluster, field) == "-!+"
    cluster.delete(holding("a"))
    assert answers(cluster, field) == "!++"


@pytest.mark.parametrize(("device", "amount", "expected"), [("a", "1", "-++"), ("a", "2", "--+"), ("gone", "3", "--+")])
def test_consumed_counters_count_besides_the_fixed_ones(device, amount, expected):
    cluster = pool()
    cluster.apply(holding(device, consumedCounters=[{"counterSet": "s0", "counters": {"slices": amount}}]))
    assert answers(cluster, "") == expected


@pytest.mark.parametrize(("device", "expected"), [("a", "-!+"), ("gone", "!!!")])
def test_a_field_of_a_result_affects_the_counters_of_its_device(device, expected):
    cluster = pool()
    cluster.apply(holding(device, borrowed="all"))
    assert answers(cluster, "borrowed of ResourceClaim default/held") == expected


@pytest.mark.parametrize(
    ("spec", "expected"), [({"deviceSelector": {"device": "b", "rack": "r"}}, "+!+"), ({"rack": "r"}, "!!!")]
)
def test_a_field_of_a_taint_rule_affects_what_the_rule_may_select(spec, expected):
    cluster = pool()
    rule = manifest(DRA, "DeviceTaintRule", "r", spec={"taint": {"key": "k", "effect": "NoSchedule"}, **spec})
    cluster.apply(rule)
    assert answers(cluster, "rack of DeviceTaintRule r") == expected
    cluster.delete(rule)
    assert answers(cluster, "") == "+++"


def refusal(api, *demand):
    (decision,) = api.allocate(list(demand)).decisions
    assert outcome(decision) == "ERROR"
    return decision.message


@pytest.mark.parametrize("spec", [{"rack": 1}, {"selectors": [{"rack": {}}]}, {"config": [{"rack": {}}]}])
def test_a_field_of_a_class_affects_only_requests_for_it(api, spec):
    api.apply([a_node("n1"), a_class(), a_class("odd", **spec), a_slice("n1", gpus(1))])
    assert fits(api, a_claim("c"), a_pod("p", claims=["c"]))
    assert "rack" in refusal(api, a_claim("c", a_request(device_class="odd")), a_pod("p", claims=["c"]))


@pytest.mark.parametrize(
    ("field", "claim"),
    [
        ("derivedAttributes", a_claim("c", a_request(derivedAttributes=[{"name": "a/b", "expression": "1"}]))),
        ("anyOf", a_claim("c", {"name": "gpu", "anyOf": {}})),
        ("nearAttribute", a_claim("c", constraints=[{"nearAttribute": "a/b"}])),
        ("rack", a_claim("c", status={"rack": "r"})),
        ("rack", a_claim("c", status={"allocation": {"rack": "r"}})),
        ("rack", a_claim("c", status=holding("gpu-0", rack="r")["status"])),
        ("rack", a_claim("c", status=allocated("n1", "odd"))),
    ],
)
def test_a_field_of_a_claim_or_of_its_device_affects_only_its_pods(api, field, claim):
    api.apply([a_node("n1"), a_class(), a_slice("n1", [*gpus(2), {"name": "odd", "rack": "r"}]), claim])
    assert fits(api, a_claim("other"), a_pod("p", claims=["other"]))
    assert field in refusal(api, a_pod("p", claims=["c"]))


def test_negative_counters_load_and_make_the_pool_invalid():
    found = pool(partition("a", counter={"value": "-1"})).search(a_claim("c"))
    assert "negative amount of counter slices" in found.problem
