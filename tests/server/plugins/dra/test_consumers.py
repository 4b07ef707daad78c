import pytest

from moorage_server.manifests import read_object
from moorage_server.model.errors import InvalidInput
from moorage_server.plugins.dra import consumers
from tests.support.objects import DRIVER, a_claim, a_node, a_pod, allocated


def pod(name="web", uid="u1", **more):
    return read_object(a_pod(name, uid=uid, **more))


def claim(*reserved, owners=(), **status):
    document = a_claim("gpu", status={**allocated("n1", "gpu-0"), "reservedFor": list(reserved), **status})
    document["metadata"]["ownerReferences"] = list(owners)
    return read_object(document)


def entry(name="web", uid="u1", **more):
    return {"resource": "pods", "name": name, "uid": uid, **more}


def reference(**changes):
    return {"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": "u1", "controller": True, **changes}


OWNERS = {
    "the controlling pod": ([reference(kind="Job", controller=False), reference()], pod(), True),
    "an owner that is not the controller": ([reference(controller=False)], pod(), False),
    "another group's Pod": ([reference(apiVersion="example.com/v1")], pod(), False),
    "an earlier pod of the same name": ([reference(uid="u0")], pod(), False),
    "a pod in another namespace": ([reference()], pod(namespace="other"), False),
    "a pod without a uid, by name": ([reference()], pod(uid=None), True),
    "another pod without a uid": ([reference()], pod("db", uid=None), False),
}


@pytest.mark.parametrize(("owners", "candidate", "want"), OWNERS.values(), ids=OWNERS.keys())
def test_ownership(owners, candidate, want):
    assert consumers.owned_by(claim(owners=owners), candidate) is want


@pytest.mark.parametrize(
    ("reserved", "want"),
    [
        (entry(), True),
        (entry(name="renamed"), True),
        (entry(uid="u0"), False),
        (entry(resource="podgroups", apiGroup="scheduling.k8s.io"), False),
    ],
)
def test_a_reservation_is_a_pods_by_uid(reserved, want):
    assert consumers.reserved_for(claim(reserved), pod()) is want


def test_reserving_twice_adds_one_entry_and_clearing_keeps_the_allocation():
    free = claim()
    held = consumers.add_reservation(consumers.add_reservation(free, pod()), pod())
    assert held.document()["status"]["reservedFor"] == [entry()]
    assert consumers.in_use(held)
    cleared = consumers.clear_reservation(held, pod())
    assert not consumers.in_use(cleared)
    assert cleared.allocation == free.allocation


def test_pods_without_uids_are_separate_consumers():
    held = consumers.add_reservation(consumers.add_reservation(claim(), pod("a", None)), pod("b", None))
    assert [each.name for each in consumers.clear_reservation(held, pod("a", None)).reserved_for] == ["b"]


def test_a_claim_takes_256_consumers_and_no_more():
    almost = claim(*(entry(f"p{index}", f"id{index}") for index in range(255)))
    assert not consumers.fully_reserved(almost)
    full = consumers.add_reservation(almost, pod())
    assert consumers.fully_reserved(full)
    assert consumers.add_reservation(full, pod()) is full
    with pytest.raises(InvalidInput, match=r"default/gpu.*default/late.*256 consumers"):
        consumers.add_reservation(full, pod("late", "u2"))


def test_an_unallocated_claim_or_one_of_another_namespace_cannot_be_reserved():
    with pytest.raises(InvalidInput, match="not allocated"):
        consumers.add_reservation(read_object(a_claim("gpu")), pod())
    with pytest.raises(InvalidInput, match="another namespace"):
        consumers.add_reservation(claim(), pod(namespace="other"))


def test_a_shared_claim_is_freed_with_its_last_consumer():
    shared = claim(entry(), entry("db", "u2"), devices=[{"driver": DRIVER, "pool": "n1", "device": "gpu-0"}])
    one_left = consumers.release(shared, pod())
    assert one_left.allocation == shared.allocation
    freed = consumers.release(one_left, pod("db", "u2"))
    assert (freed.allocation, freed.reserved_for, freed.device_status) == (None, (), ())
    assert freed.spec == shared.spec


def test_a_pod_without_a_reservation_does_not_deallocate_the_claim():
    idle = claim()
    assert consumers.release(idle, pod()) is idle


def test_a_claim_is_available_where_its_allocation_reaches():
    here, there = read_object(a_node("n1")), read_object(a_node("n2"))
    everywhere = claim(allocation={"devices": allocated("n1", "gpu-0")["allocation"]["devices"]})
    assert consumers.available_on(claim(), here)
    assert not consumers.available_on(claim(), there)
    assert consumers.available_on(everywhere, there)
    assert not consumers.available_on(consumers.deallocate(everywhere), here)
