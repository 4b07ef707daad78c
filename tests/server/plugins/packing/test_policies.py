"""Where each packing policy puts a pod."""

import pytest

from moorage_server.model.placement_policy import Policy
from moorage_server.plugins.packing.index import PackingIndex
from moorage_server.plugins.packing.unit_table import MAX_VALUES
from moorage_server.state.records import Outcome
from tests.server.plugins.packing.builders import (
    EXTENDED_GPU,
    LEAST_FRAGMENTATION,
    PACK,
    PackingCluster,
    claiming,
    devices_of,
    extended_pod,
    gpu_node,
    gpu_share,
    group_cards,
    group_node,
    having,
    mig_node,
    node_and_devices,
    partition,
    parts_of,
    plain_pod,
    plugin_node,
    whole_gpus,
)
from tests.support.objects import a_class, a_node, a_request, a_slice, gpus

both_policies = pytest.mark.parametrize("policy", [PACK, LEAST_FRAGMENTATION])
each_kind_of_device = pytest.mark.parametrize(
    ("node", "job"),
    [
        pytest.param(lambda name, count, cpu="32": gpu_node(name, count, cpu, shared=False), whole_gpus, id="whole"),
        pytest.param(mig_node, lambda count, cpu="1": partition("7g", count, cpu=cpu), id="partitions"),
        pytest.param(plugin_node, extended_pod, id="plugin"),
        pytest.param(lambda name, count, cpu="32": group_node(name, count, cpu=cpu), group_cards, id="groups"),
    ],
)


@both_policies
def test_without_devices_the_fullest_node_comes_first(policy):
    cluster = PackingCluster(a_node("empty"), a_node("busy"))
    cluster.place(plain_pod("4"), on="busy")
    decision = cluster.decide(plain_pod(), policy)
    assert (decision.node, list(parts_of(decision)["busy"])) == ("busy", ["pack"])


@each_kind_of_device
def test_pack_counts_devices_for_more_than_cpu(node, job):
    cluster = PackingCluster(*node("devices", 4), *node("cpu", 4))
    cluster.place(job(3), on="devices")
    cluster.place(plain_pod("12"), on="cpu")
    assert cluster.decide(job(1), PACK).node == "devices"


def test_pack_takes_the_fullest_device_of_any_node():
    cluster = PackingCluster(*gpu_node("a"), *gpu_node("b"))
    for amount, name in ((300, "a"), (800, "a"), (500, "b")):
        cluster.place(gpu_share(amount), on=name)
    assert node_and_devices(cluster.decide(gpu_share(200), PACK)) == ("a", "gpu-1")


def test_pack_fills_a_shared_device_before_it_starts_on_another_of_a_fuller_node():
    cluster = PackingCluster(*gpu_node("full", 8), *gpu_node("started", 8))
    cluster.place(whole_gpus(7, cpu="30"), on="full")
    cluster.place(gpu_share(100), on="started")
    assert node_and_devices(cluster.decide(gpu_share(100), PACK)) == ("started", "gpu-0")


@both_policies
@each_kind_of_device
def test_a_pod_without_devices_keeps_off_a_node_whose_devices_are_idle(policy, node, job):
    cluster = PackingCluster(*node("gpus", 2), a_node("plain", "64", "512Gi"))
    cluster.place(job(1, cpu="20"))
    assert cluster.decide(plain_pod(), policy).node == "plain"
    cluster.place(job(1))
    assert cluster.decide(plain_pod(), policy).node == "gpus"


@both_policies
def test_small_partitions_fill_a_split_gpu_on_any_node_before_they_break_a_whole_one(policy):
    cluster = PackingCluster(*mig_node("full"), *mig_node("split"))
    cluster.add_pending(*[partition("3g") for _ in range(20)])
    cluster.place(partition("7g", cpu="24"), on="full")
    cluster.place(partition("3g"), on="split")
    placed = [node_and_devices(cluster.place(partition("1g"), policy)) for _ in range(4)]
    assert {(node, device[:5]) for node, device in placed} == {("split", "gpu-0")}


@both_policies
def test_a_gpu_stays_whole_for_as_long_as_the_others_can_take_the_small_partitions(policy):
    cluster = PackingCluster(*mig_node("a"), *mig_node("b"))
    for profile in ["1g", "2g", "1g", "3g", "2g", "1g", "1g", "3g", "2g", "1g"]:
        cluster.place(partition(profile), policy)
    assert cluster.decide(partition("7g"), policy).outcome is Outcome.PLACED


def test_a_share_goes_where_what_it_leaves_is_of_use():
    cluster = PackingCluster(*gpu_node("a"))
    cluster.place(gpu_share(500))
    cluster.add_pending(*[gpu_share(500) for _ in range(5)])
    assert devices_of(cluster.decide(gpu_share(300), PACK)) == ["gpu-0"]
    assert devices_of(cluster.decide(gpu_share(300), LEAST_FRAGMENTATION)) == ["gpu-1"]


def test_the_same_share_goes_elsewhere_once_the_mix_wants_whole_devices():
    cluster = PackingCluster(*gpu_node("a"))
    cluster.place(gpu_share(500))
    cluster.add_pending(*[whole_gpus() for _ in range(5)])
    assert devices_of(cluster.decide(gpu_share(300), LEAST_FRAGMENTATION)) == ["gpu-0"]


@each_kind_of_device
def test_a_pod_that_needs_much_cpu_goes_where_it_strands_no_devices(node, job):
    cluster = PackingCluster(*node("lean", 2, "16"), *node("rich", 2, "64"))
    cluster.add_pending(job(1, cpu="8"))
    assert cluster.decide(job(1, cpu="15"), PACK).node == "lean"
    assert cluster.decide(job(1, cpu="15"), LEAST_FRAGMENTATION).node == "rich"
    assert cluster.decide(plain_pod("15"), LEAST_FRAGMENTATION).node == "rich"


def test_memory_strands_devices_as_cpu_does():
    cluster = PackingCluster(*gpu_node("lean", memory="64Gi"), *gpu_node("rich", memory="256Gi"))
    cluster.add_pending(whole_gpus(memory="32Gi"))
    assert cluster.decide(plain_pod(memory="60Gi"), LEAST_FRAGMENTATION).node == "rich"


@each_kind_of_device
def test_a_small_pod_spares_the_node_that_has_just_enough_for_the_usual_one(node, job):
    cluster = PackingCluster(*node("two", 2), *node("three", 3))
    cluster.add_pending(job(2))
    assert cluster.decide(job(1), PACK).node == "two"
    assert cluster.decide(job(1), LEAST_FRAGMENTATION).node == "three"


def test_group_requests_keep_their_shape_in_the_mix():
    cluster = PackingCluster(*group_node("pair", 2), *group_node("singles", 1, 1, 1, 1))
    cluster.add_pending(group_cards(2))
    assert cluster.decide(group_cards(1), LEAST_FRAGMENTATION).node == "singles"


@pytest.mark.parametrize(("wanted", "other"), ["ab", "ba"])
def test_a_pod_that_takes_any_model_leaves_the_one_that_others_insist_on(wanted, other):
    cluster = PackingCluster(*gpu_node("a", model="a"), *gpu_node("b", model="b"))
    cluster.add_pending(whole_gpus(1, having("model", wanted)), whole_gpus())
    assert cluster.decide(whole_gpus(), LEAST_FRAGMENTATION).node == other


@pytest.mark.parametrize(("wanted", "other"), ["ab", "ba"])
def test_node_selectors_say_which_model_a_plugin_pod_insists_on(wanted, other):
    cluster = PackingCluster(*plugin_node("a", 2, model="a"), *plugin_node("b", 2, model="b"))
    cluster.add_pending(extended_pod(nodeSelector={"model": wanted}), extended_pod())
    assert cluster.decide(extended_pod(), LEAST_FRAGMENTATION).node == other


@both_policies
def test_an_extended_resource_is_scored_on_nodes_with_a_plugin_and_on_those_with_a_driver(policy):
    cluster = PackingCluster(
        a_class(extendedResourceName=EXTENDED_GPU), *plugin_node("plugin", 4), *gpu_node("driver", 4, shared=False)
    )
    cluster.place(extended_pod(1), on="plugin")
    cluster.place(extended_pod(3), on="driver")
    decision = cluster.decide(extended_pod(), policy)
    assert node_and_devices(decision) == ("driver", "gpu-3")
    assert 0 < parts_of(decision)["plugin"]["pack-devices"] < parts_of(decision)["driver"]["pack-devices"]


def test_devices_of_a_shared_pool_leave_the_choice_to_what_the_pod_strands():
    fabric = a_slice(None, gpus(4), driver="net.example.com")
    cluster = PackingCluster(
        a_class("net", "net.example.com"), fabric, *gpu_node("lean", cpu="16"), *gpu_node("rich", cpu="64")
    )
    cluster.add_pending(whole_gpus(cpu="8"))
    assert cluster.decide(claiming(a_request(device_class="net"), cpu="15"), LEAST_FRAGMENTATION).node == "rich"


def test_a_pod_pinned_to_one_of_many_devices_gets_it_and_adds_no_unit_models():
    cluster = PackingCluster(*[each for number in range(MAX_VALUES // 8 + 1) for each in gpu_node(f"n{number}", 8)])
    cluster.add_pending(whole_gpus(1, having("uuid", "n2-2")))
    assert node_and_devices(cluster.decide(gpu_share(100, having("uuid", "n3-5")), LEAST_FRAGMENTATION)) == (
        "n3",
        "gpu-5",
    )
    assert cluster.state.index(PackingIndex).data().units().catalogue.ignored == {"uuid"}


@pytest.mark.parametrize(
    "odd",
    [
        pytest.param(lambda: claiming(a_request(device_class="absent")), id="missing class"),
        pytest.param(lambda: whole_gpus(1, having("absent", "x")), id="failing selector"),
        pytest.param(lambda: whole_gpus(1, "device.("), id="invalid selector"),
        pytest.param(lambda: gpu_share("9E", cpu="9P", memory="7Ei"), id="huge share"),
        pytest.param(lambda: gpu_share(0, cpu="0", memory="0"), id="empty share"),
        pytest.param(lambda: whole_gpus(None), id="mode All"),
        pytest.param(lambda: extended_pod(2**62), id="huge count"),
        pytest.param(lambda: plain_pod(claims=["absent"]), id="missing claim"),
        pytest.param(lambda: plain_pod(annotations={"KubeDevice/DeviceInfo": "{"}), id="broken annotation"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_odd_pod_in_the_mix_does_not_affect_others(odd):
    cluster = PackingCluster(*gpu_node("a"), *plugin_node("b", 2), *group_node("c", 2))
    cluster.add_pending(odd())
    decisions = [cluster.decide(job, LEAST_FRAGMENTATION) for job in (gpu_share(100), extended_pod(), group_cards(1))]
    assert [decision.node for decision in decisions] == ["a", "b", "c"]
    assert all(0 <= decision.candidates[0].score <= 101 for decision in decisions)


def test_each_preference_is_a_named_part_of_the_score():
    cluster = PackingCluster(*mig_node("a"), *mig_node("b"))
    cluster.place(partition("1g"), on="a")
    assert list(parts_of(cluster.decide(partition("1g"), LEAST_FRAGMENTATION))["a"]) == [
        "split-devices-first",
        "least-fragmentation",
        "pack-devices",
        "pack",
    ]
    assert list(parts_of(cluster.decide(plain_pod(), PACK))["a"]) == ["no-idle-devices", "pack"]


def test_the_default_policy_builds_no_packing_index():
    cluster = PackingCluster(*gpu_node("a"))
    cluster.place(gpu_share(100), Policy.SPREAD)
    assert cluster.state.index(PackingIndex)._data is None


def test_the_indexes_are_dropped_once_no_request_has_read_them_for_long():
    cluster = PackingCluster(*gpu_node("a"))
    cluster.place(gpu_share(100), LEAST_FRAGMENTATION)
    key, record = next(iter(cluster.state.records.items()))
    for _ in range(5000):
        cluster.state.put(key, record)
    assert cluster.state.index(PackingIndex)._data is None
    assert devices_of(cluster.place(gpu_share(100), LEAST_FRAGMENTATION)) == ["gpu-0"]
