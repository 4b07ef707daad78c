"""Copies, descriptions, open requirements and DaemonSets."""

import pytest

from moorage import InvalidArgument
from tests.server.planning.scale_up.plans import (
    a_daemon_set,
    add_nodes,
    affinity,
    carry_out,
    devices_of,
    gpu_pod,
    node_counts,
    node_template,
    objects_of,
    one_of,
    owned_by_daemon_set,
    placements,
    reasons,
    requirements_of,
    some_pods,
)
from tests.support.objects import (
    DRIVER,
    HOSTNAME,
    ZONE,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_pod,
    a_slice,
    a_template,
    allocated,
    gpus,
    manifest,
)

ONE_GPU = [{"name": "gpu", "resourceClaimTemplateName": "one"}]


def taint(key):
    return {"key": key, "effect": "NoSchedule"}


def test_a_daemon_sets_host_port_rules_out_a_template(client):
    client.apply(a_daemon_set("proxy", ports=[80], nodeSelector={"edge": "yes"}))
    edge, inner = node_template("edge", labels={"edge": "yes"}, price=1), node_template("inner", price=5)
    assert node_counts(client.scale_up(a_pod("web", ports=[80]), templates=[edge, inner])) == {"inner": 1}
    refused = client.scale_up(a_pod("web", ports=[80]), templates=edge)
    assert (node_counts(refused), reasons(refused)) == ({}, {"edge": [("HOST_PORT", "host port 80 is taken")]})


CANNOT_RUN = {
    "another label": ({"nodeSelector": {"pool": "other"}}, []),
    "an untolerated taint": ({}, [taint("dedicated")]),
    "too large": ({"memory": "1Ti"}, []),
    "no such device": ({"resourceClaims": ONE_GPU}, []),
}


@pytest.mark.parametrize(("daemon", "taints"), CANNOT_RUN.values(), ids=CANNOT_RUN.keys())
def test_a_daemon_set_that_cannot_run_on_a_template_costs_it_nothing(client, daemon, taints):
    client.apply([a_template("one"), a_daemon_set("agent", **daemon)])
    pod = a_pod("whole", "8", tolerations=[{"operator": "Exists"}])
    (node,) = client.scale_up(pod, templates=node_template("t", "8", taints=taints)).nodes
    assert objects_of(node, "Pod") == []


def test_a_daemon_set_takes_room_and_devices_on_every_new_node(client):
    client.apply([a_template("one"), a_daemon_set("monitor", "2", resourceClaims=ONE_GPU)])
    demand = [*gpu_pod("a"), *gpu_pod("b"), a_pod("c", "6")]
    plan = client.scale_up(demand, templates=node_template("t", "8", devices=2))
    assert node_counts(plan) == {"t": 3}
    for node in plan.nodes:
        (claim,), (pod,) = objects_of(node, "ResourceClaim"), objects_of(node, "Pod")
        assert claim["status"]["allocation"]["devices"]["results"][0]["device"] == "gpu-0"
        assert pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"] == claim["metadata"]["name"]
    carry_out(client, plan, demand)


def test_a_daemon_set_gets_an_extended_resource_from_a_device_class(client):
    wants = {"example.com/gpu": "1"}
    client.apply([a_class(extendedResourceName="example.com/gpu"), a_daemon_set("monitor", resources=wants)])
    demand = some_pods(2, resources=wants)
    plan = client.scale_up(demand, templates=node_template("t", devices=2))
    assert node_counts(plan) == {"t": 2}
    (mapping,) = objects_of(plan.nodes[0], "Pod")[0]["status"]["extendedResourceClaimStatus"]["requestMappings"]
    assert (mapping["containerName"], mapping["resourceName"]) == ("main", "example.com/gpu")
    carry_out(client, plan, demand)


def test_a_copied_node_keeps_its_pools_complete_under_new_names(client):
    counters = [{"name": "card", "counters": {"memory": {"value": "80"}}}]
    half = {"consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": "40"}}}]}
    parts = a_slice("old", [a_device(f"half-{i}", fields=half) for i in range(3)], name="parts", slices=2)
    sets = a_slice("old", [], name="sets", slices=2, sharedCounters=counters)
    client.apply([a_node("old", unschedulable=True), parts, sets, a_slice("old", gpus(9), name="stale", generation=0)])
    demand = [part for name in "abcd" for part in gpu_pod(name)]
    plan = client.scale_up(demand, templates={"copy": "old"})
    assert node_counts(plan) == {"old": 2}
    pools = [[each["spec"]["pool"] for each in objects_of(node, "ResourceSlice")] for node in plan.nodes]
    assert [[each["resourceSliceCount"] for each in pool] for pool in pools] == [[2, 2], [2, 2]]
    assert len({"old", *(each["name"] for pool in pools for each in pool)}) == 3
    carry_out(client, plan, demand)


def test_a_copy_drops_the_cordon_and_temporary_taints_and_keeps_the_rest(client):
    temporary = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unschedulable", "ToBeDeletedByClusterAutoscaler"]
    client.apply(a_node("old", taints=[*map(taint, temporary), taint("gpu")], unschedulable=True, labels={"a": "b"}))
    (node,) = client.scale_up(
        a_pod("p", tolerations=[{"key": "gpu", "operator": "Exists"}]), templates={"copy": "old"}
    ).nodes
    assert objects_of(node)[0]["spec"] == {"taints": [taint("gpu")]}
    assert node.labels == {"a": "b", HOSTNAME: "old-1"}


def test_a_copy_has_the_daemon_pods_once_with_their_claims_and_no_other_pods(client):
    pinned = affinity([(HOSTNAME, "In", "old")])
    agent = owned_by_daemon_set(a_pod("agent-x", "2", claims=["agent"], nodeName="old", affinity=pinned), "agent")
    claim = a_claim("agent", status=allocated("old", "gpu-0"))
    client.apply([a_node("old"), a_slice("old", gpus(2)), agent, claim, a_daemon_set("agent", "2")])
    client.apply(a_pod("tenant", "6", nodeName="old"))
    demand = gpu_pod("p", cpu="6")
    plan = client.scale_up(demand, templates={"copy": "old"})
    (pod,) = objects_of(plan.nodes[0], "Pod")
    assert pod["metadata"]["name"].startswith("agent-x-old-1")
    assert pod["spec"]["affinity"] == affinity([(HOSTNAME, "In", "old-1")])
    assert devices_of(plan.decisions[0])[0][0]["device"] == "gpu-1"
    carry_out(client, plan, demand)


def test_a_copied_daemon_pod_gets_a_shared_device_of_its_own(client):
    agent = owned_by_daemon_set(a_pod("agent-x", claims=["agent"], nodeName="old", uid="u"), "agent")
    result = {"request": "gpu", "driver": DRIVER, "pool": "fabric", "device": "gpu-0"}
    claim = a_claim("agent", status={"allocation": {"devices": {"results": [result]}}})
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "agent-x", "uid": "u", "controller": True}
    claim["metadata"]["ownerReferences"] = [owner]
    client.apply([a_node("old", unschedulable=True), a_slice(None, gpus(3)), agent, claim])
    plan = client.scale_up(some_pods(2, "7"), templates={"copy": "old"})
    claims = [objects_of(node, "ResourceClaim")[0] for node in plan.nodes]
    assert [each["status"]["allocation"]["devices"]["results"][0]["device"] for each in claims] == ["gpu-1", "gpu-2"]


def test_a_copy_keeps_the_nodes_volume_limits(client):
    drivers = [{"name": "disk.example.com", "nodeID": "old", "allocatable": {"count": 1}}]
    client.apply(
        [a_node("old", unschedulable=True), manifest("storage.k8s.io/v1", "CSINode", "old", spec={"drivers": drivers})]
    )
    pods = [with_volume(client, name) for name in "ab"]
    plan = client.scale_up(pods, templates={"copy": "old"})
    assert node_counts(plan) == {"old": 2}
    carry_out(client, plan, pods)


def with_volume(client, name, **volume):
    size = {"storage": "1Gi"}
    common = {"accessModes": ["ReadWriteOnce"]}
    spec = {**common, "capacity": size, "csi": {"driver": "disk.example.com", "volumeHandle": name}, **volume}
    claim = {**common, "resources": {"requests": size}, "volumeName": name}
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}, "status": {"phase": "Bound"}}
    client.apply(manifest("v1", "PersistentVolume", name, spec=spec))
    client.apply(manifest("v1", "PersistentVolumeClaim", name, "default", spec=claim, **bound))
    return a_pod(name, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}])


def test_a_volume_narrows_the_zone(client):
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}
    pod = with_volume(client, "db", nodeAffinity={"required": {"nodeSelectorTerms": [term]}})
    plan = client.scale_up(pod, templates=node_template("t", open=[one_of(ZONE, "a", "b", "c")]))
    assert requirements_of(plan.nodes[0]) == {(ZONE, "In", "b")}
    carry_out(client, plan, [pod])


ZONES = one_of(ZONE, "a", "b", "c", "d")
CORES = {"key": "cores", "operator": "Gt", "values": ["3"]}
ARCH = "kubernetes.io/arch"
NARROWING = {
    "nothing asked leaves all open": ([ZONES], [[]], [{(ZONE, "In", *"abcd")}]),
    "each pod narrows further": ([ZONES], [[(ZONE, "In", *"bcd")], [(ZONE, "NotIn", "b")]], [{(ZONE, "In", *"cd")}]),
    "pods that disagree part": (
        [ZONES],
        [[(ZONE, "In", "a")], [(ZONE, "In", *"cd")]],
        [{(ZONE, "In", "a")}, {(ZONE, "In", *"cd")}],
    ),
    "a minimum keeps apart pods that could share": (
        [ZONES | {"min_values": 2}],
        [[(ZONE, "In", *"ab")], [(ZONE, "In", *"bc")]],
        [{(ZONE, "In", *"ab")}, {(ZONE, "In", *"bc")}],
    ),
    "a minimum that both leave": (
        [ZONES | {"min_values": 2}],
        [[(ZONE, "In", *"abc")], [(ZONE, "In", *"bcd")]],
        [{(ZONE, "In", *"bc")}],
    ),
    "bounds": (
        [CORES],
        [[("cores", "Lt", "9")], [("cores", "Gt", "5")]],
        [{("cores", "Gt", "5"), ("cores", "Lt", "9")}],
    ),
    "two keys": (
        [ZONES, one_of(ARCH, "amd64", "arm64")],
        [[(ZONE, "In", "c")], [(ARCH, "In", "arm64")]],
        [{(ZONE, "In", "c"), (ARCH, "In", "arm64")}],
    ),
    "an old spelling": (
        [one_of(ARCH, "amd64", "arm64")],
        [[(f"beta.{ARCH}", "In", "arm64")]],
        [{(ARCH, "In", "arm64")}],
    ),
    "a well-known key that is not mentioned": ([], [[(ZONE, "In", "z")]], [{(ZONE, "In", "z")}]),
}


@pytest.mark.parametrize(("offered", "terms", "expected"), NARROWING.values(), ids=NARROWING.keys())
def test_requirements_narrow(client, offered, terms, expected):
    pods = [a_pod(f"p{i}", **({"affinity": affinity(term)} if term else {})) for i, term in enumerate(terms)]
    plan = client.scale_up(pods, templates=node_template("t", open=offered))
    assert sorted(map(requirements_of, plan.nodes), key=sorted) == expected
    assert len(placements(plan)) == len(pods)
    carry_out(client, plan, pods)


def test_more_choices_than_are_tried_still_serve_every_pod(client):
    keys = [f"key{index}" for index in range(10)]
    pods = [a_pod(key, nodeSelector={key: "y"}) for key in keys]
    plan = client.scale_up(pods, templates=node_template("t", "16", open=[one_of(key, "x", "y") for key in keys]))
    assert len(placements(plan)) == 10
    carry_out(client, plan, pods)


def test_values_that_would_bring_another_daemon_set_are_not_left_open(client):
    client.apply(a_daemon_set("zonal", "4", nodeSelector={ZONE: "a"}))
    (node,) = client.scale_up(a_pod("p", "6"), templates=node_template("t", open=[ZONES])).nodes
    assert requirements_of(node) == {(ZONE, "In", *"bcd")}


def test_a_requirement_opens_a_label_of_a_copied_node(client):
    old = "failure-domain.beta.kubernetes.io/zone"
    client.apply(a_node("old", labels={ZONE: "a", old: "a"}))
    plan = client.scale_up(a_pod("p", nodeSelector={ZONE: "b"}), templates={"copy": "old", "requirements": [ZONES]})
    assert plan.nodes[0].labels == {HOSTNAME: "old-1", ZONE: "b", old: "b"}


REFUSED = {
    "a conflict": ({ZONE: "z"}, [ZONES], f"wants {ZONE}=z, but the template has {ZONE} in (a, b, c, d)"),
    "too few values": (
        {ZONE: "a"},
        [ZONES | {"min_values": 2}],
        f"wants {ZONE}=a, which leaves fewer than the 2 values that must stay open",
    ),
    "a misspelt key": (
        {"coress": "4"},
        [CORES],
        "wants coress=4, but the template has no such label (did you mean cores?)",
    ),
}


@pytest.mark.parametrize(("selector", "offered", "expected"), REFUSED.values(), ids=REFUSED.keys())
def test_a_requirement_that_cannot_be_met_is_named(client, selector, offered, expected):
    plan = client.scale_up(a_pod("p", nodeSelector=selector), templates=node_template("t", open=offered))
    assert (node_counts(plan), reasons(plan)) == ({}, {"t": [("NODE_AFFINITY", expected)]})


def test_new_nodes_take_no_name_that_is_in_use(client):
    for expected in ("t-1", "t-2"):
        pods = some_pods(1, "8", expected)
        plan = client.scale_up(pods, templates=node_template("t"))
        assert [node.name for node in plan.nodes] == [expected]
        add_nodes(client, plan)
        client.reserve(pods)


BAD = {
    "none": ([], "templates: there are 0"),
    "neither kind": ([{"name": "t"}], "templates[0]: copy: a template is a copy or a description"),
    "an unknown node": ([{"copy": "gone"}], "template gone: copy: there is no node 'gone'"),
    "two nodes": ([{"manifests": [a_node("a"), a_node("b")]}], "they have 2 Nodes"),
    "another node's slice": ([{"manifests": [a_node("a"), a_slice("b", gpus(1))]}], "is not part of node a"),
    "a bad quantity": ([node_template("t", "many")], "templates[0]: Node t: status.capacity"),
    "a bad name": ([node_template("t") | {"name": "T/1"}], "'T/1' is not a template's name"),
    "one name twice": ([node_template("t"), node_template("t")], "templates[1].name: 't' is taken"),
    "some prices": ([node_template("a", price=1), node_template("b")], "templates[1].price: only some"),
    "a negative price": ([node_template("t", price=-1)], "price: -1.0 is out of range"),
    "a price that is no number": ([node_template("t", price="NaN")], "price: nan is out of range"),
    "an unknown field": ([{"copy": "a", "cost": 1}], "has no field 'cost'; "),
    "an operator": ([node_template("t", open=[{"key": "k", "operator": "Is"}])], "requirements[0].operator"),
    "a bound": ([node_template("t", open=[{"key": "k", "operator": "Gt", "values": ["x"]}])], "Gt cannot compare"),
    "a value": ([node_template("t", open=[one_of("k", "a b")])], "'a b' is not a label's value"),
    "a contradiction": ([node_template("t", open=[one_of("k", "a"), one_of("k", "b")])], "k (no value can match)"),
    "a minimum above the values": ([node_template("t", open=[one_of("k", "a", min_values=2)])], "leaves fewer than 2"),
    "the host name": ([node_template("t", open=[one_of(HOSTNAME, "a")])], "is always the node's name"),
}


@pytest.mark.parametrize(("templates", "expected"), BAD.values(), ids=BAD.keys())
def test_a_bad_template_is_refused_with_its_field(client, templates, expected):
    with pytest.raises(InvalidArgument) as error:
        client.scale_up(a_pod("p"), templates=templates)
    assert expected in str(error.value)
