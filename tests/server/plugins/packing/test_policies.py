"""Where each packing policy puts a pod."""

import pytest

from moorage_server.model.policy import Policy
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.unit_table import MOST_VALUES
from moorage_server.state.records import Outcome
from tests.server.plugins.packing.yard import (
    LEAST,
    PACK,
    PLUGIN,
    Yard,
    cards,
    claiming,
    devices_of,
    gpu_node,
    group_node,
    having,
    mig_node,
    partition,
    parts_of,
    plain,
    plugin,
    plugin_node,
    share,
    where,
    whole,
)
from tests.support.objects import a_class, a_node, a_request, a_slice, gpus

both = pytest.mark.parametrize("policy", [PACK, LEAST])
sorts = pytest.mark.parametrize(
    ("node", "job"),
    [
        pytest.param(lambda name, count, cpu="32": gpu_node(name, count, cpu, shared=False), whole, id="whole"),
        pytest.param(mig_node, lambda count, cpu="1": partition("7g", count, cpu=cpu), id="partitions"),
        pytest.param(plugin_node, plugin, id="plugin"),
        pytest.param(lambda name, count, cpu="32": group_node(name, count, cpu=cpu), cards, id="groups"),
    ],
)


@both
def test_without_devices_the_fullest_node_comes_first(policy):
    yard = Yard(a_node("empty"), a_node("busy"))
    yard.place(plain("4"), on="busy")
    decision = yard.decide(plain(), policy)
    assert (decision.node, list(parts_of(decision)["busy"])) == ("busy", ["pack"])


@sorts
def test_pack_counts_devices_for_more_than_cpu(node, job):
    yard = Yard(*node("devices", 4), *node("cpu", 4))
    yard.place(job(3), on="devices")
    yard.place(plain("12"), on="cpu")
    assert yard.decide(job(1), PACK).node == "devices"


def test_pack_takes_the_fullest_device_of_any_node():
    yard = Yard(*gpu_node("a"), *gpu_node("b"))
    for amount, name in ((300, "a"), (800, "a"), (500, "b")):
        yard.place(share(amount), on=name)
    assert where(yard.decide(share(200), PACK)) == ("a", "gpu-1")


def test_pack_fills_a_shared_device_before_it_starts_on_another_of_a_fuller_node():
    yard = Yard(*gpu_node("full", 8), *gpu_node("started", 8))
    yard.place(whole(7, cpu="30"), on="full")
    yard.place(share(100), on="started")
    assert where(yard.decide(share(100), PACK)) == ("started", "gpu-0")


@both
@sorts
def test_a_pod_without_devices_keeps_off_a_node_whose_devices_are_idle(policy, node, job):
    yard = Yard(*node("gpus", 2), a_node("plain", "64", "512Gi"))
    yard.place(job(1, cpu="20"))
    assert yard.decide(plain(), policy).node == "plain"
    yard.place(job(1))
    assert yard.decide(plain(), policy).node == "gpus"


@both
def test_small_partitions_fill_a_split_gpu_on_any_node_before_they_break_a_whole_one(policy):
    yard = Yard(*mig_node("full"), *mig_node("split"))
    yard.expect(*[partition("3g") for _ in range(20)])
    yard.place(partition("7g", cpu="24"), on="full")
    yard.place(partition("3g"), on="split")
    placed = [where(yard.place(partition("1g"), policy)) for _ in range(4)]
    assert {(node, device[:5]) for node, device in placed} == {("split", "gpu-0")}


@both
def test_a_gpu_stays_whole_for_as_long_as_the_others_can_take_the_small_partitions(policy):
    yard = Yard(*mig_node("a"), *mig_node("b"))
    for profile in ["1g", "2g", "1g", "3g", "2g", "1g", "1g", "3g", "2g", "1g"]:
        yard.place(partition(profile), policy)
    assert yard.decide(partition("7g"), policy).outcome is Outcome.PLACED


def test_a_share_goes_where_what_it_leaves_is_of_use():
    yard = Yard(*gpu_node("a"))
    yard.place(share(500))
    yard.expect(*[share(500) for _ in range(5)])
    assert devices_of(yard.decide(share(300), PACK)) == ["gpu-0"]
    assert devices_of(yard.decide(share(300), LEAST)) == ["gpu-1"]


def test_the_same_share_goes_elsewhere_once_the_mix_wants_whole_devices():
    yard = Yard(*gpu_node("a"))
    yard.place(share(500))
    yard.expect(*[whole() for _ in range(5)])
    assert devices_of(yard.decide(share(300), LEAST)) == ["gpu-0"]


@sorts
def test_a_pod_that_needs_much_cpu_goes_where_it_strands_no_devices(node, job):
    yard = Yard(*node("lean", 2, "16"), *node("rich", 2, "64"))
    yard.expect(job(1, cpu="8"))
    assert yard.decide(job(1, cpu="15"), PACK).node == "lean"
    assert yard.decide(job(1, cpu="15"), LEAST).node == "rich"
    assert yard.decide(plain("15"), LEAST).node == "rich"


def test_memory_strands_devices_as_cpu_does():
    yard = Yard(*gpu_node("lean", memory="64Gi"), *gpu_node("rich", memory="256Gi"))
    yard.expect(whole(memory="32Gi"))
    assert yard.decide(plain(memory="60Gi"), LEAST).node == "rich"


@sorts
def test_a_small_pod_spares_the_node_that_has_just_enough_for_the_usual_one(node, job):
    yard = Yard(*node("two", 2), *node("three", 3))
    yard.expect(job(2))
    assert yard.decide(job(1), PACK).node == "two"
    assert yard.decide(job(1), LEAST).node == "three"


def test_group_requests_keep_their_shape_in_the_mix():
    yard = Yard(*group_node("pair", 2), *group_node("singles", 1, 1, 1, 1))
    yard.expect(cards(2))
    assert yard.decide(cards(1), LEAST).node == "singles"


@pytest.mark.parametrize(("wanted", "other"), ["ab", "ba"])
def test_a_pod_that_takes_any_model_leaves_the_one_that_others_insist_on(wanted, other):
    yard = Yard(*gpu_node("a", model="a"), *gpu_node("b", model="b"))
    yard.expect(whole(1, having("model", wanted)), whole())
    assert yard.decide(whole(), LEAST).node == other


@pytest.mark.parametrize(("wanted", "other"), ["ab", "ba"])
def test_node_selectors_say_which_model_a_plugin_pod_insists_on(wanted, other):
    yard = Yard(*plugin_node("a", 2, model="a"), *plugin_node("b", 2, model="b"))
    yard.expect(plugin(nodeSelector={"model": wanted}), plugin())
    assert yard.decide(plugin(), LEAST).node == other


@both
def test_an_extended_resource_is_scored_on_nodes_with_a_plugin_and_on_those_with_a_driver(policy):
    yard = Yard(a_class(extendedResourceName=PLUGIN), *plugin_node("plugin", 4), *gpu_node("driver", 4, shared=False))
    yard.place(plugin(1), on="plugin")
    yard.place(plugin(3), on="driver")
    decision = yard.decide(plugin(), policy)
    assert where(decision) == ("driver", "gpu-3")
    assert 0 < parts_of(decision)["plugin"]["pack-devices"] < parts_of(decision)["driver"]["pack-devices"]


def test_devices_of_a_shared_pool_leave_the_choice_to_what_the_pod_strands():
    fabric = a_slice(None, gpus(4), driver="net.example.com")
    yard = Yard(a_class("net", "net.example.com"), fabric, *gpu_node("lean", cpu="16"), *gpu_node("rich", cpu="64"))
    yard.expect(whole(cpu="8"))
    assert yard.decide(claiming(a_request(device_class="net"), cpu="15"), LEAST).node == "rich"


def test_a_pod_pinned_to_one_of_many_devices_gets_it_and_adds_no_makes():
    yard = Yard(*[each for number in range(MOST_VALUES // 8 + 1) for each in gpu_node(f"n{number}", 8)])
    yard.expect(whole(1, having("uuid", "n2-2")))
    assert where(yard.decide(share(100, having("uuid", "n3-5")), LEAST)) == ("n3", "gpu-5")
    assert yard.state.index(PackingIndex).data().units().catalogue.ignored == {"uuid"}


@pytest.mark.parametrize(
    "odd",
    [
        pytest.param(lambda: claiming(a_request(device_class="absent")), id="missing class"),
        pytest.param(lambda: whole(1, having("absent", "x")), id="failing selector"),
        pytest.param(lambda: whole(1, "device.("), id="invalid selector"),
        pytest.param(lambda: share("9E", cpu="9P", memory="7Ei"), id="huge share"),
        pytest.param(lambda: share(0, cpu="0", memory="0"), id="empty share"),
        pytest.param(lambda: whole(None), id="mode All"),
        pytest.param(lambda: plugin(2**62), id="huge count"),
        pytest.param(lambda: plain(claims=["absent"]), id="missing claim"),
        pytest.param(lambda: plain(annotations={"KubeDevice/DeviceInfo": "{"}), id="broken annotation"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_odd_pod_in_the_mix_does_no_harm_to_others(odd):
    yard = Yard(*gpu_node("a"), *plugin_node("b", 2), *group_node("c", 2))
    yard.expect(odd())
    decisions = [yard.decide(job, LEAST) for job in (share(100), plugin(), cards(1))]
    assert [decision.node for decision in decisions] == ["a", "b", "c"]
    assert all(0 <= decision.candidates[0].score <= 101 for decision in decisions)


def test_each_aim_is_a_named_part_of_the_score():
    yard = Yard(*mig_node("a"), *mig_node("b"))
    yard.place(partition("1g"), on="a")
    assert list(parts_of(yard.decide(partition("1g"), LEAST))["a"]) == [
        "split-devices-first",
        "least-fragmentation",
        "pack-devices",
        "pack",
    ]
    assert list(parts_of(yard.decide(plain(), PACK))["a"]) == ["no-idle-devices", "pack"]


def test_the_default_policy_builds_no_packing_index():
    yard = Yard(*gpu_node("a"))
    yard.place(share(100), Policy.SPREAD)
    assert yard.state.index(PackingIndex)._data is None


def test_the_indexes_are_dropped_once_no_request_has_read_them_for_long():
    yard = Yard(*gpu_node("a"))
    yard.place(share(100), LEAST)
    key, record = next(iter(yard.state.records.items()))
    for _ in range(5000):
        yard.state.put(key, record)
    assert yard.state.index(PackingIndex)._data is None
    assert devices_of(yard.place(share(100), LEAST)) == ["gpu-0"]
