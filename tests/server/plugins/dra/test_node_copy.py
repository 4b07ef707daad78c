import pytest

from moorage_server.manifests import read_object, unpack_object
from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_selection import selects
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.node_copy import copy_node
from moorage_server.plugins.dra.utilisation import node_utilisation
from tests.support.objects import DRIVER, HOSTNAME, ZONE, a_claim, a_node, a_pod, a_slice, allocated, gpus

NODE = a_node("n1", labels={ZONE: "a"}, uid="node-uid", providerID="cloud://1")
SLICE = a_slice("n1", gpus(4))


def copy(slices=(SLICE,), pods=(), claims=(), name="new", node=NODE):
    objects = copy_node(read_object(node), *([read_object(d) for d in part] for part in (slices, pods, claims)), name)
    assert all(unpack_object(each.packed) == each for each in objects)
    return [
        [each for each in objects if each.kind == kind] for kind in ("Node", "ResourceSlice", "ResourceClaim", "Pod")
    ]


def owner_and_claim(status, name="agent"):
    pod = a_pod(name, uid="u1", nodeName="n1", resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "t"}])
    pod["status"] = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "agent-gpu"}]}
    claim = a_claim("agent-gpu", status=status)
    claim["metadata"]["ownerReferences"] = [
        {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": "u1", "controller": True}
    ]
    return {"pods": [pod], "claims": [claim]}


def test_the_node_gets_a_new_identity_and_keeps_the_rest():
    (node,), *_ = copy()
    assert (node.meta.name, dict(node.meta.labels)) == ("new", {HOSTNAME: "new", ZONE: "a"})
    assert node.meta.uid not in ("", "node-uid")
    assert node.allocatable == read_object(NODE).allocatable
    assert "providerID" not in node.document()["spec"]


def test_a_node_copied_as_a_template_keeps_its_pools_complete_under_new_names():
    cards = [{"name": "card", "counters": {"memory": {"value": "1"}}}]
    slices = [
        a_slice("n1", gpus(2), name="here", pool="rack", generation=2, slices=3),
        a_slice("n2", gpus(3), name="there", pool="rack", generation=2, slices=3),
        a_slice(None, [], name="counters", pool="rack", generation=2, slices=3, sharedCounters=cards),
        a_slice("n1", gpus(5), name="stale", pool="rack"),
        a_slice(None, gpus(6)),
    ]
    _, copies, _, _ = copy(slices)
    assert [(len(each.devices), len(each.counter_sets), each.available_on.node) for each in copies] == [
        (2, 0, "new"),
        (0, 1, "new"),
    ]
    (pool,) = node_utilisation(copies, [])
    assert pool.complete
    assert pool.pool.startswith("rack-new-")


def test_an_owned_claim_moves_to_the_new_pod_and_the_new_pool():
    status = {**allocated("n1", "gpu-1"), "devices": [{"driver": DRIVER, "pool": "n1", "device": "gpu-1"}]}
    (node,), slices, (claim,), (pod,) = copy(**owner_and_claim(status))
    assert (pod.node, pod.claims[0].generated) == ("new", claim.meta.name)
    assert consumers.owned_by(claim, pod)
    assert consumers.reserved_for(claim, pod)
    assert consumers.available_on(claim, node)
    assert not consumers.available_on(claim, read_object(NODE))
    assert node_utilisation(slices, claim.allocation.results)[0].utilisation == 1 / 4
    assert claim.device_status[0].pool == slices[0].pool


def test_an_unallocated_claim_stays_unallocated():
    _, _, (claim,), (pod,) = copy(**owner_and_claim(None))
    assert (claim.allocation, claim.reserved_for, pod.claims[0].generated) == (None, (), claim.meta.name)


@pytest.mark.parametrize("status", [allocated("fabric", "gpu-0"), allocated("n1", "gpu-0", driver="nic.example.com")])
def test_a_device_that_is_not_the_nodes_own_is_never_held_twice(status):
    with pytest.raises(InvalidInput, match=r"default/agent-gpu.*'gpu-0'.*not local to node n1"):
        copy(**owner_and_claim(status))


def test_admin_access_keeps_its_pool_and_need_not_be_local():
    status = allocated("n1", "gpu-0")
    status["allocation"]["devices"]["results"][0].update(pool="fabric", adminAccess=True)
    (node,), _, (claim,), _ = copy(**owner_and_claim(status))
    assert claim.allocation.results[0].pool == "fabric"
    assert consumers.available_on(claim, node)


def test_a_shared_claim_is_copied_once_if_it_is_local_and_otherwise_stays_shared():
    pods = [a_pod(name, uid=name, claims=["local", "remote"], nodeName="n1") for name in "ab"]
    reserved = {"reservedFor": [{"resource": "pods", "name": name, "uid": name} for name in "abc"]}
    claims = [
        a_claim("local", status={**allocated("n1", "gpu-0"), **reserved}),
        a_claim("remote", status=allocated("fabric", "gpu-0")),
        a_claim("unrelated", status=allocated("n1", "gpu-1")),
    ]
    _, _, (claim,), copies = copy(pods=pods, claims=claims)
    assert [[entry.claim for entry in pod.claims] for pod in copies] == [[claim.meta.name, "remote"]] * 2
    assert [each.uid for each in claim.reserved_for] == [pod.meta.uid for pod in copies]


def test_a_daemon_pod_asks_for_the_new_node():
    required = allocated("n1")["allocation"]["nodeSelector"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    (node,), _, _, (pod,) = copy(pods=[a_pod("agent", affinity=affinity, nodeSelector={HOSTNAME: "n1"})])
    assert selects(pod.node_constraints.required, node)
    assert pod.node_constraints.selector == ((HOSTNAME, "new"),)


def test_copies_are_repeatable_and_stay_apart_even_with_the_longest_names():
    long = "a." * 125
    slices = [a_slice("n1", gpus(1), name=f"{long}{end}", pool=f"{long}{end}") for end in "xy"]
    first, second, again = (copy(slices, name=f"{long}{end}", **owner_and_claim(None, f"{long}p")) for end in "121")
    assert first == again
    objects = [each for kinds in (first, second) for kind in kinds for each in kind]
    assert len({each.meta.uid for each in objects}) == len({(each.kind, each.meta.key) for each in objects}) == 10
    assert len({each.pool for each in first[1] + second[1]}) == 4
    assert first[0][0].meta.labels[HOSTNAME] != second[0][0].meta.labels[HOSTNAME]


def test_a_bad_name_is_refused():
    with pytest.raises(InvalidInput, match="Not_A_Name"):
        copy(name="Not_A_Name")
