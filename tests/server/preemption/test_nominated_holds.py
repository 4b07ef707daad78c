import pytest

from moorage import FailedPrecondition
from tests.support.answers import devices, fits, outcomes, phases
from tests.support.objects import a_claim, a_node, a_pod, a_slice, allocated, gpus
from tests.support.plans import DEVICE_SETUP, from_template, made_for, running, used_by

GPU_NODE = [a_node("n1"), a_slice("n1", gpus(1)), *DEVICE_SETUP]
ON_GPU = allocated("n1", "gpu-0")


def test_it_keeps_others_out_and_waits_for_its_victim(cluster):
    api = cluster(a_node("n1"), running("old", "n1", "6", ports=[80]))
    held = api.reserve(a_pod("new", "7", ports=[80]), victims="old")
    assert not fits(api, a_pod("other", "2"))
    with pytest.raises(FailedPrecondition, match="victims remain: default/old"):
        api.confirm(held.reservation_id)
    api.delete("Pod/default/old")
    assert not fits(api, a_pod("other", "2"))
    assert not fits(api, a_pod("other", "1", ports=[80]))
    api.confirm(held.reservation_id)
    assert phases(api) == {"new": "CONFIRMED"}


def test_it_waits_for_the_victims_allocation_and_is_not_displaced_by_it(cluster):
    old, claim = running("old", "n1", "8", **from_template("one")), made_for("old", ON_GPU)
    api = cluster(*GPU_NODE, old, claim)
    held = api.reserve(a_pod("new", **from_template("one")), victims="old")
    old["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    api.apply([old, a_slice("n1", gpus(1), generation=2)])
    api.delete("Pod/default/old")
    api.apply(a_node("n1", labels={"touched": "yes"}))
    assert phases(api) == {"new": "LEASED"}
    with pytest.raises(FailedPrecondition, match="also allocated to claim default/old-gpu"):
        api.confirm(held.reservation_id)
    api.delete("ResourceClaim/default/old-gpu")
    assert not fits(api, a_pod("other", **from_template("one")))
    api.confirm(held.reservation_id)


@pytest.mark.parametrize("wants", [{"cpu": "5"}, from_template("one"), {"ports": [80]}], ids=["cpu", "device", "port"])
def test_two_preemptors_never_get_the_same_room(cluster, wants):
    api = cluster(*GPU_NODE, running("old", "n1", "8", ports=[80], **from_template("one")), made_for("old", ON_GPU))
    answers = [api.reserve(a_pod(name, **wants), victims="old") for name in ("first", "second")]
    assert [outcomes(each) for each in answers] == [["PLACED"], ["UNSCHEDULABLE"]]


def test_it_does_not_wait_for_the_victims_of_another(cluster):
    api = cluster(a_node("n1"), running("a", "n1", "4"), running("b", "n1", "4"))
    first = api.reserve(a_pod("first", "4"), victims="a")
    second = api.reserve(a_pod("second", "4"), victims=["a", "b"])
    api.delete("Pod/default/a")
    api.confirm(first.reservation_id)
    with pytest.raises(FailedPrecondition, match="default/b"):
        api.confirm(second.reservation_id)


def test_it_does_not_displace_a_bystander_whose_pool_changes(cluster):
    api = cluster(*GPU_NODE, running("old", "n1", "6"))
    api.reserve(a_pod("bystander", **from_template("one")))
    api.reserve(a_pod("new", "6"), victims="old")
    api.apply(a_slice("n1", gpus(1), generation=2))
    assert phases(api) == {"bystander": "LEASED", "new": "LEASED"}


def test_a_bystander_cannot_count_on_the_room_of_anothers_victim(cluster):
    api = cluster(a_node("n1"), running("old", "n1", "6"))
    api.reserve(a_pod("bystander", "2"))
    api.reserve(a_pod("new", "3"), victims="old")
    api.apply(running("intruder", "n1", "2"))
    assert phases(api)["new"] == "LEASED"
    assert "no longer has room" in phases(api)["bystander"]


def test_another_pod_that_is_bound_in_its_room_displaces_it(cluster):
    api = cluster(a_node("n1"), running("old", "n1", "4"))
    api.reserve(a_pod("new", "6"), victims="old")
    api.apply(running("intruder", "n1", "4"))
    assert "no longer has room" in phases(api)["new"]


def test_nobody_joins_a_claim_whose_devices_are_promised(cluster):
    claim = a_claim("shared", status=used_by(ON_GPU, "old"))
    api = cluster(*GPU_NODE, running("old", "n1", claims=["shared"]), claim)
    held = api.reserve(a_pod("new", **from_template("one")), victims="old")
    assert "promised to default/new" in api.reserve(a_pod("joiner", claims=["shared"])).decisions[0].message
    api.release(held.reservation_id)
    assert fits(api, a_pod("joiner", claims=["shared"]))


@pytest.mark.parametrize("bound", [True, False], ids=["bound victim", "held victim"])
def test_a_preemptor_keeps_the_devices_of_a_claim_that_it_shares_with_its_victim(cluster, bound):
    api = cluster(a_node("n1"), a_slice("n1", gpus(2)), *DEVICE_SETUP, a_claim("shared"))
    first = api.reserve(a_pod("first", **from_template("one")))
    if bound:
        claim = a_claim("shared", status=used_by(allocated("n1", "gpu-1"), "old"))
        api.apply([running("old", "n1", "7", claims=["shared"]), claim])
    else:
        api.reserve(a_pod("old", "7", claims=["shared"]))
    api.release(first.reservation_id)
    assert devices(api.reserve(a_pod("new", "7", claims=["shared"]), victims="old").decisions[0]) == ["gpu-1"]


@pytest.mark.parametrize("order", [["bound", "held"], ["held", "bound"]])
def test_the_order_of_victims_does_not_matter(cluster, order):
    claim = a_claim("shared", status=used_by(ON_GPU, "bound"))
    api = cluster(*GPU_NODE, running("bound", "n1", claims=["shared"]), claim)
    api.reserve(a_pod("held", claims=["shared"]))
    assert outcomes(api.reserve(a_pod("new", **from_template("one")), victims=order)) == ["PLACED"]


def test_a_listing_says_what_it_waits_for_until_it_can_be_confirmed(cluster):
    api = cluster(*GPU_NODE, running("old", "n1", "8", **from_template("one")), made_for("old", ON_GPU))
    held = api.reserve(a_pod("new", **from_template("one")), victims="old")

    def waiting_for():
        api.renew(held.reservation_id)
        return next(iter(api.list_reservations())).holds[0].waiting_for

    assert waiting_for() == "its victims remain: default/old"
    api.delete("Pod/default/old")
    assert "also allocated to claim default/old-gpu" in waiting_for()
    api.delete("ResourceClaim/default/old-gpu")
    assert waiting_for() == ""
    api.confirm(held.reservation_id)
