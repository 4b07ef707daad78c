"""The answers that differ between Kubernetes releases, and skipNodeOperations."""

import pytest

from moorage_server.model.reasons import CannotEvaluate
from tests.support.answers import allocation, devices, fits, funnel, outcomes
from tests.support.device_cluster import DeviceCluster, allocation_json
from tests.support.objects import DRA, DRIVER, a_claim, a_class, a_node, a_pod, a_request, a_slice, gpus, manifest

MEMORY = f"{DRIVER}/memory"
SKIPS = "DRAOptionalNodeOperations"


def cluster_of(minor, *device_list, more=(), **spec):
    return DeviceCluster(a_node("n1"), a_class(), a_slice("n1", list(device_list), **spec), *more, minor=minor)


def shareable(name="gpu-0", key="memory", value="40Gi", **policy):
    capacity = {"value": value, **({"requestPolicy": policy} if policy else {})}
    return {"name": name, "allowMultipleAllocations": True, "capacity": {key: capacity}}


def wanting(amounts, name="c", count=1, **exactly):
    return a_claim(name, a_request(count=count, capacity={"requests": amounts}, **exactly))


def holding(amounts, **fields):
    result = {"request": "gpu", "driver": DRIVER, "pool": "n1", "device": "gpu-0", "consumedCapacity": amounts}
    return a_claim("held", status={"allocation": {"devices": {"results": [{**result, "shareID": "s", **fields}]}}})


def results(cluster, claim):
    found = cluster.allocate(claim)
    return found and allocation_json(found[0])["devices"]["results"]


def consumed(cluster, claim):
    found = results(cluster, claim)
    return found and found[0]["consumedCapacity"]


@pytest.mark.parametrize(
    ("minor", "asked", "taken"), [(38, "250m", "300m"), (38, "300m", "300m"), (38, "1m", "100m"), (37, "250m", "1")]
)
def test_a_fractional_step(minor, asked, taken):
    cluster = cluster_of(minor, shareable(value="1", default="100m", validRange={"min": "100m", "step": "100m"}))
    assert consumed(cluster, wanting({"memory": asked})) == {"memory": taken}


@pytest.mark.parametrize("asked", ["1500u", "10E"])
def test_an_amount_that_cannot_be_rounded_is_an_error(asked):
    cluster = cluster_of(38, shareable(value="20E", default="1m", validRange={"min": "1m", "step": "1m"}))
    with pytest.raises(CannotEvaluate, match="cannot round"):
        cluster.allocate(wanting({"memory": asked}))


@pytest.mark.parametrize(("published", "written"), [("memory", MEMORY), (MEMORY, "memory")])
def test_a_capacity_name_may_leave_out_the_drivers_domain(published, written):
    cluster, claim = cluster_of(38, shareable(key=published)), wanting({written: "20Gi"})
    assert (cluster.filtered_nodes(claim), consumed(cluster, claim)) == (["n1"], {published: "20Gi"})
    assert cluster.allocate(wanting({"other.example.com/memory": "1"})) is None
    assert cluster_of(37, shareable(key=published)).allocate(claim) is None
    cluster.apply(holding({written: "30Gi"}))
    assert cluster.allocate(claim) is None


def test_both_spellings_are_an_error_in_a_request_and_the_longer_wins_in_a_device():
    with pytest.raises(CannotEvaluate, match="both with and without the domain"):
        cluster_of(38, shareable()).allocate(wanting({"memory": "1", MEMORY: "1"}))
    both = shareable() | {"capacity": {"memory": {"value": "1"}, MEMORY: {"value": "8"}}}
    assert consumed(cluster_of(38, both), wanting({"memory": "4"})) == {MEMORY: "4"}


def test_only_the_total_limits_admin_access():
    device, held = shareable(default="1Gi", validValues=["1Gi"]), [holding({"memory": "40Gi"})]
    claim = wanting({"memory": "3Gi"}, adminAccess=True)
    (result,) = results(cluster_of(38, device, more=held), claim)
    assert result.keys() == {"request", "driver", "pool", "device", "adminAccess"}
    assert cluster_of(38, device).allocate(wanting({"memory": "41Gi"}, adminAccess=True)) is None
    assert cluster_of(37, device, more=held).allocate(claim) is None


@pytest.mark.parametrize(("minor", "same"), [(37, False), (38, True)])
def test_build_metadata_in_constraints(minor, same):
    pair = [{"name": f"gpu-{n}", "attributes": {"firmware": {"version": f"2.1.0-rc.1+{n}"}}} for n in range(2)]
    for key, expected in (("matchAttribute", same), ("distinctAttribute", not same)):
        claim = a_claim("c", a_request(count=2), constraints=[{key: f"{DRIVER}/firmware"}])
        assert (cluster_of(minor, *pair).allocate(claim) is not None) == expected


@pytest.mark.parametrize(("minor", "listed"), [(36, [["a", "b"], ["a", "b"], ["a"]]), (37, [None, ["a"]])])
def test_the_requests_of_a_configuration(minor, listed):
    config = [{"requests": names, "opaque": {"driver": DRIVER, "parameters": {}}} for names in (["a", "b"], ["a"])]
    (found,) = cluster_of(minor, *gpus(2)).allocate(a_claim("c", a_request("a"), a_request("b"), config=config))
    assert [entry.get("requests") for entry in allocation_json(found)["devices"]["config"]] == listed


def test_an_incomplete_pool_keeps_a_request_for_all_only_from_its_own_node(api):
    api.apply([a_node("n1"), a_node("n2"), a_class(), a_slice("n1", gpus(1), slices=2), a_slice("n2", gpus(1))])
    demand = [a_claim("c", a_request(count=None)), a_pod("p", claims=["c"])]
    assert api.allocate(demand).decisions[0].node == "n2"
    api.configure(kubernetes_version="1.36")
    assert outcomes(api.allocate(demand)) == ["ERROR"]


def test_a_rule_for_all_devices():
    spec = {"deviceSelector": {"all": True}, "taint": {"key": "frozen", "effect": "NoSchedule"}}
    cluster = cluster_of(38, *gpus(1), more=[manifest(DRA, "DeviceTaintRule", "freeze", spec=spec)])
    assert cluster.allocate(a_claim("c")) is None
    assert cluster.take(a_claim("c", a_request(tolerations=[{"operator": "Exists"}]))) == ["gpu-0"]


def test_a_class_gives_the_capacity_that_its_extended_resource_stands_for(api):
    request = {"capacity": {"requests": {"memory": "15Gi"}}}
    device_class = a_class(extendedResourceName="example.com/gpu", extendedResourceRequest=request)
    api.apply([a_node("n1"), device_class, a_slice("n1", [shareable()])])
    pods = [a_pod(name, resources={"example.com/gpu": "1"}) for name in "abc"]
    assert outcomes(api.allocate(pods)) == ["PLACED", "PLACED", "UNSCHEDULABLE"]


def declaring(name, *features):
    node = a_node(name)
    node["status"]["declaredFeatures"] = list(features)
    return node


@pytest.mark.parametrize("slice_node", ["n1", None])
def test_skip_node_operations_follows_the_nodes_declared_features(api, slice_node):
    api.apply([declaring("n1"), a_class(), a_slice(slice_node, gpus(1), skipNodeOperations=["*"])])
    demand = [a_claim("c"), a_pod("p", claims=["c"])]
    assert SKIPS in api.allocate(demand).decisions[0].message
    api.apply(declaring("n1", SKIPS))
    (claim,) = api.allocate(demand).decisions[0].claims
    assert allocation(claim)["devices"]["results"][0]["skipNodeOperations"] == ["*"]
    api.apply([declaring("n1"), a_slice("n1", [{"name": "plain"}], pool="other")])
    assert devices(api.allocate(demand).decisions[0]) == ["plain"]
    assert not fits(api, a_claim("c", a_request(count=None)), a_pod("p", claims=["c"]))


def test_joining_a_claim_that_skips_node_operations_needs_the_feature(api):
    api.apply([declaring("n1"), holding(None, skipNodeOperations=["*"])])
    assert funnel(api.allocate(a_pod("p", claims=["held"])).decisions[0]) == [("NODE_FEATURES", 1)]
    api.apply(declaring("n2", SKIPS))
    assert api.allocate(a_pod("p", claims=["held"])).decisions[0].node == "n2"
