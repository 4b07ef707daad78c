"""Reserve holds a plan to make room, and hands its places to the pods that they are for."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from moorage import FailedPrecondition, InvalidArgument
from moorage_server.admin.audit import audit
from moorage_store import open_store
from tests.support.answers import devices, outcomes, phases
from tests.support.held_plans import a_plan, at, move, replacement, terminating
from tests.support.markings import RACK, bound, own
from tests.support.objects import a_claim, a_node, a_pod, a_slice, allocated, gpus, manifest
from tests.support.plans import DEVICE_SETUP, a_budget, bind, from_template, made_for, remove, running, used_by, verdict
from tests.support.queues import a_flavor, a_queue, group
from tests.support.volumes import a_volume, a_volume_claim

NODES = [a_node(name, "4", labels={RACK: name[0], "pool": "any"}) for name in ("a1", "a2", "b1")]
WEB, BIG = running("web", "a1", "2"), a_pod("big", "4", uid="uid-big")
CLUSTER = [*NODES, WEB, running("db", "a2", "2", owner="Job"), running("full", "b1", "4", owner="Job"), BIG]
PLAN = a_plan(move("web", "a1", "a2"), at("big", "a1"))


@pytest.fixture(autouse=True)
def consistent_store(redis_url, cluster_name, api):
    yield
    store = open_store(redis_url)
    try:
        assert audit(store, cluster_name).faults == []
    finally:
        store.close()


def node_of(api, pod, **options):
    return api.reserve(pod, **options).decisions[0].node


@pytest.mark.parametrize("old_pod", ["terminating", "gone"])
def test_only_the_replacement_gets_the_destination_and_only_the_demand_gets_the_freed_room(api, old_pod):
    api.apply(CLUSTER)
    held = api.reserve(BIG, plan=PLAN)
    assert [(each.node, each.placeholder) for each in held.decisions] == [("a1", True)]
    (waiting,) = api.reserve(BIG).decisions
    assert waiting.message.endswith("holds its place on a1 for a plan, but it waits for default/web to go")
    assert (waiting.reservation_id, waiting.preemption_cannot_help) == (held.reservation_id, True)
    assert not node_of(api, replacement(WEB, "a-further-replica"))

    api.apply(terminating(WEB)) if old_pod == "terminating" else remove(api, ["web"])
    assert outcomes(api.reserve(a_pod("other", "1"))) == ["UNSCHEDULABLE"]
    (decision,) = api.reserve(replacement(WEB, "web-2")).decisions
    assert (decision.node, decision.planned, decision.placeholder) == ("a2", True, False)
    assert not node_of(api, replacement(WEB, "web-3"))

    remove(api, ["web"])
    assert not node_of(api, a_pod("other", "1"))
    assert api.allocate(BIG).decisions[0].node == "a1"
    taken = api.reserve(BIG, owner="another scheduler")
    api.confirm(taken.reservation_id)
    assert phases(api) == {"web-2": "LEASED", "big": "CONFIRMED"}
    assert next(api.list_reservations(reservation_id=held.reservation_id)).ended


def test_a_pod_of_higher_priority_cannot_preempt_a_plan(api):
    unbeatable = [running(name, node, cpu, priority=9) for name, node, cpu in (("db", "a2", "2"), ("full", "b1", "4"))]
    api.apply([*CLUSTER[:4], *unbeatable])
    api.reserve(BIG, plan=PLAN)
    remove(api, ["web"])
    urgent = a_pod("urgent", "2", priority=5)
    assert verdict(api.preempt(urgent)) == "BLOCKED"
    with pytest.raises(FailedPrecondition, match="default/big cannot be a victim"):
        api.reserve(urgent, victims=["big"])


def test_a_later_nomination_does_not_keep_a_pod_from_its_place(api):
    api.apply(CLUSTER)
    api.reserve(BIG, plan=PLAN)
    remove(api, ["web"])
    api.apply(a_pod("urgent", "4", priority=5) | {"status": {"nominatedNodeName": "a1"}})
    assert node_of(api, BIG) == "a1"


OTHER_PODS = {
    "another controller": replacement(running("x", None, "2", owner="Job"), "x"),
    "no controller": replacement(running("x", None, "2", owner=None), "x"),
    "other requests": replacement(running("x", None, "1"), "x"),
    "another template hash": replacement(running("x", None, "2", labels={"pod-template-hash": "new"}), "x"),
}


@pytest.mark.parametrize("pod", OTHER_PODS.values(), ids=OTHER_PODS.keys())
def test_a_pod_that_is_no_replacement_does_not_get_the_destination(api, pod):
    api.apply([*CLUSTER[:3], *CLUSTER[4:], running("web", "a1", "2", labels={"pod-template-hash": "old"})])
    api.reserve(BIG, plan=PLAN)
    remove(api, ["web"])
    assert not node_of(api, pod)


def test_a_stateful_sets_pod_is_replaced_by_name_and_waits_for_its_volume(api):
    claim = a_volume_claim("data", volumeName="disk", accessModes=["ReadWriteOncePod"])
    claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    web = running("web", "a1", "2", owner="StatefulSet", volumes=volumes)
    api.apply([*CLUSTER[:3], *CLUSTER[4:], web, claim, a_volume("disk")])
    held = api.reserve(BIG, plan=PLAN)
    api.apply(terminating(web))
    api.renew(held.reservation_id)
    assert "it waits for default/web to go" in api.reserve(replacement(web)).decisions[0].message
    remove(api, ["web"])
    assert not node_of(api, replacement(running("web-1", None, "2", owner="StatefulSet"), "web-1"))
    assert node_of(api, replacement(web)) == "a2"


def test_a_move_into_room_that_an_earlier_move_frees_waits_for_it(api):
    first, second = running("first", "a2", "2", owner="Job"), running("second", "a1", "3")
    api.apply([*NODES, first, second, running("stays", "b1", "2", owner=None)])
    api.reserve(BIG, plan=a_plan(move("first", "a2", "b1"), move("second", "a1", "a2"), at("big", "a1")))
    api.apply([terminating(first), terminating(second)])
    assert node_of(api, replacement(first, "first-2")) == "b1"
    assert "waits for default/first" in api.reserve(replacement(second, "second-2")).decisions[0].message
    remove(api, ["first"])
    assert node_of(api, replacement(second, "second-2")) == "a2"


def test_a_destination_can_be_taken_on_a_node_where_a_later_step_still_waits(api):
    first, second = running("first", "b1", "1", owner="Job"), running("second", "a1", "3")
    wanted = [a_pod("three", "3"), BIG]
    api.apply([*NODES, first, second, running("stays", "a2", "1", owner=None)])
    api.reserve(wanted, plan=a_plan(move("first", "b1", "a1"), move("second", "a1", "a2"), at("three", "a1")))
    remove(api, ["first"])
    assert node_of(api, replacement(first, "first-2")) == "a1"
    assert [each.node for each in api.reserve([a_pod("other"), *wanted]).decisions] == ["", "", "b1"]


def test_a_gang_takes_its_room_whole(api):
    gang = own([a_pod(name, "4", uid=name, labels={}, annotations={}) for name in ("g0", "g1")], level=RACK)
    one, two = running("one", "a1", "2"), running("two", "a2", "2")
    api.apply([*NODES, one, two, *gang])
    plan = a_plan(move("one", "a1", "b1"), move("two", "a2", "b1"), at("g0", "a2"), at("g1", "a1"))
    api.reserve(gang, plan=plan)
    remove(api, ["one"])
    assert outcomes(api.reserve(gang[1], add_pending_members=True)) == ["UNSCHEDULABLE"] * 2
    assert outcomes(api.reserve(gang[1])) == ["UNSCHEDULABLE"]
    remove(api, ["two"])
    taken = api.reserve(gang[1], add_pending_members=True)
    assert [(each.pod.name, each.node) for each in taken.decisions] == [("g1", "a1"), ("g0", "a2")]
    assert [(each.placed, each.domain) for each in taken.gangs] == [(True, "a")]


def test_a_moving_gang_must_keep_to_its_level(api):
    members = own([running(f"m{n}", f"a{n}", "2", labels={}, annotations={}) for n in (1, 2)], level=RACK)
    api.apply([*NODES, *members])
    with pytest.raises(FailedPrecondition, match=r"moves\[0\], of default/m1 from a1 to b1, fails"):
        api.reserve(BIG, plan=a_plan(move("m1", "a1", "b1")))
    api.reserve(BIG, plan=a_plan(*(move(f"m{n}", f"a{n}", "b1", gang="job") for n in (1, 2)), at("big", "a1")))
    remove(api, ["m1", "m2"])
    assert [node_of(api, replacement(pod, f"new{n}")) for n, pod in enumerate(members)] == ["b1", "b1"]


def test_the_pods_of_a_workload_that_is_created_later_get_its_room(api):
    template = {"spec": a_pod("any", "4")["spec"] | {"restartPolicy": "Never"}}
    api.apply(CLUSTER)
    api.reserve(manifest("batch/v1", "Job", "train", spec={"template": template}), plan=a_plan(PLAN.moves[0]))
    remove(api, ["web"])
    labels = {"job-name": "train", "batch.kubernetes.io/job-name": "train", "controller-uid": "1"}
    assert [node_of(api, pod) for pod in (BIG, a_pod("train-x7k2p", "4", labels=labels, uid="1"))] == ["", "a1"]


def test_devices_are_held_and_handed_over_once_the_old_claim_is_free(api):
    web, wants_two = running("web", "a1", **from_template("one")), running("two", None, **from_template("two"))
    slices = [a_slice("a1", gpus(2)), a_slice("a2", gpus(3))]
    api.apply([*NODES, *DEVICE_SETUP, *slices, web, made_for("web", allocated("a1", "gpu-1"))])
    held = api.reserve(wants_two, plan=a_plan(move("web", "a1", "a2", "gpu-1"), at("two", "a1", "gpu-0", "gpu-1")))
    others = api.reserve([a_pod(f"other-{n}", **from_template("one")) for n in range(3)])
    assert sorted((each.node, *devices(each)) for each in others.decisions) == [("",), ("a2", "gpu-0"), ("a2", "gpu-2")]
    api.release(others.reservation_id)

    api.delete("Pod/default/web")
    (decision,) = api.reserve(replacement(web, "web-2")).decisions
    assert (decision.node, devices(decision)) == ("a2", ["gpu-1"])
    assert "it is not free yet" in api.reserve(wants_two).decisions[0].message
    api.renew(held.reservation_id)
    remove(api, ["web"])
    assert bind(api, wants_two) == "a1"


def test_a_named_claim_moves_with_its_pod(api):
    web, claim = running("web", "a1", claims=["gpu"]), a_claim("gpu", status=used_by(allocated("a1", "gpu-0"), "web"))
    wanted = running("new", None, **from_template("one"))
    api.apply([*NODES, *DEVICE_SETUP, a_slice("a1", gpus(1)), a_slice("a2", gpus(1)), web, claim])
    held = api.reserve(wanted, plan=a_plan(move("web", "a1", "a2", "gpu-0"), at("new", "a1", "gpu-0")))
    # The new devices must not be held under a name that one of the user's claims may have.
    api.apply([a_slice("b1", gpus(1)), a_claim("gpu-replacement", status=allocated("b1", "gpu-0"))])
    assert not node_of(api, a_pod("other", **from_template("one")))
    api.delete("Pod/default/web")
    api.apply(a_claim("gpu", status=allocated("a1", "gpu-0")))
    api.renew(held.reservation_id)
    assert not node_of(api, replacement(web, "web-2"))
    api.apply(a_claim("gpu"))
    assert [node_of(api, pod) for pod in (replacement(web, "web-2"), wanted)] == ["a2", "a1"]


def test_a_plan_may_move_one_of_the_pods_that_it_was_asked_about(api):
    api.apply(CLUSTER)
    plan = api.make_room([WEB, BIG], nodes="a1")
    assert plan.decisions[0].message == "the plan moves the pod to a2"
    held = api.reserve([WEB, BIG], plan=plan)
    assert [(each.pod.name, each.node) for each in held.decisions] == [("web", "a1"), ("big", "a1")]
    assert (outcomes(held), phases(api).keys()) == (["ALREADY_PLACED", "PLACED"], {"big", "web-replacement"})


def test_a_move_is_charged_once_and_keeps_its_quota(api):
    queue = {"labels": {"kueue.x-k8s.io/queue-name": "team"}}
    web, big = running("web", "a1", "2", **queue), a_pod("big", "4", uid="big", **queue)
    memory = group("memory", other="1Ti")
    flavors = [a_flavor("any"), a_flavor("other", nodeLabels={})]
    api.apply([*NODES, *flavors, *a_queue("team", group(any="7"), memory), web])
    api.reserve(big, plan=PLAN)

    def one_cpu_is_left():
        return [outcomes(api.allocate(a_pod("probe", cpu, **queue)))[0] for cpu in "12"] == ["PLACED", "UNSCHEDULABLE"]

    assert one_cpu_is_left()
    assert not node_of(api, replacement(web, "a-further-replica"))
    api.apply(terminating(web))
    new = replacement(web, "web-2")
    assert node_of(api, new) == "a2"
    assert one_cpu_is_left()
    api.apply(bound(new, "a2"))
    assert one_cpu_is_left()
    remove(api, ["web"])
    assert one_cpu_is_left()
    assert node_of(api, big) == "a1"


def test_a_replacement_whose_destination_is_lost_goes_elsewhere_but_not_back(api):
    api.apply(CLUSTER)
    api.reserve(BIG, plan=PLAN)
    api.apply(a_node("a2", "4", unschedulable=True))
    remove(api, ["web"])
    assert not node_of(api, replacement(WEB, "web-2"))
    remove(api, ["full"])
    assert node_of(api, replacement(WEB, "web-2")) == "b1"
    assert phases(api).keys() == {"web-2", "big"}


def test_a_request_that_leaves_out_the_place_is_refused_and_loses_nothing(api):
    api.apply(CLUSTER)
    held = api.reserve(BIG, plan=PLAN)
    remove(api, ["web", "full"])
    (refusal,) = api.reserve(new := replacement(WEB, "web-2"), nodes="b1").decisions
    assert refusal.reservation_id == held.reservation_id
    assert refusal.message.endswith("holds its place on a2 for a plan, but the request leaves out node a2")
    assert node_of(api, new) == "a2"


def test_whole_nodes_stay_empty_until_their_holder_uses_them(api):
    api.apply(CLUSTER)
    held = api.reserve([], plan=a_plan(PLAN.moves[0], empty_nodes=["a1"]))
    remove(api, ["web"])
    assert not node_of(api, a_pod("asks-for-nothing", "0", "0"), nodes="a1")
    assert node_of(api, replacement(WEB, "web-2")) == "a2"
    assert node_of(api, BIG, replace=held.reservation_id) == "a1"


def test_a_displaced_hold_does_not_keep_a_node_from_being_held_empty(api):
    api.apply([*NODES, *CLUSTER[4:]])
    displaced = api.reserve(a_pod("displaced", "4"), nodes="a1")
    api.apply(WEB)
    held = api.reserve([], plan=api.make_room(whole_nodes=1))
    api.release(displaced.reservation_id)
    remove(api, ["web"])
    api.renew(held.reservation_id)
    assert not node_of(api, a_pod("asks-for-nothing", "0", "0"), nodes="a1")


STALE = {
    "gone": (lambda api: remove(api, ["web"]), r"moves\[0\], of default/web from a1 to a2, fails: the pod is gone"),
    "created again": (lambda api: api.apply(bound(replacement(WEB), "a1")), "the pod is gone"),
    "terminating": (lambda api: api.apply(terminating(WEB)), "the pod is being deleted"),
    "destination taken": (lambda api: api.reserve(a_pod("x"), nodes="a2"), "fails: cpu: wants 2, 1 of 4 is free"),
    "destination deleted": (lambda api: api.delete("Node/a2"), "there is no node a2"),
    "room taken": (lambda api: api.reserve(a_pod("x"), nodes="a1"), "default/big does not fit on a1: cpu: wants 4"),
    "held already": (lambda api: api.reserve(BIG, plan=PLAN), "holds a plan for default/big already"),
    "moved already": (lambda api: api.reserve([], plan=a_plan(PLAN.moves[0], empty_nodes=["a1"])), "moves it already"),
}


@pytest.mark.parametrize(("change", "message"), STALE.values(), ids=STALE.keys())
def test_a_stale_plan_is_refused_whole(api, change, message):
    api.apply(CLUSTER)
    change(api)
    before = api.describe().revision
    with pytest.raises(FailedPrecondition, match=message):
        api.reserve(BIG, plan=PLAN)
    assert api.describe().revision == before


def test_make_room_plans_around_a_held_plan_and_not_again_for_its_pods(api):
    pods = [running("web", "a1", "2"), running("stays", "a2", "2", owner=None), running("db", "b1", "1", owner="Job")]
    api.apply([*NODES, *pods])
    api.reserve(first := a_pod("first", "2"), plan=a_plan(move("web", "a1", "a2"), at("first", "a1")))
    with pytest.raises(FailedPrecondition, match="holds a plan for default/first already"):
        api.make_room(first)
    assert verdict(api.make_room(a_pod("second", "2"), nodes="a1")) == "BLOCKED"


@pytest.mark.parametrize(("allowed", "expected"), [(1, "BLOCKED"), (2, "POSSIBLE")])
def test_a_second_plan_gets_only_the_disruptions_that_a_held_plan_leaves(api, allowed, expected):
    pods = [running(name, name, "1", labels={"app": "web"}) for name in "ab"]
    api.apply([*(a_node(name, "4") for name in "ab"), a_node("spare", "2"), *pods])
    api.apply(a_budget("web", status={"disruptionsAllowed": allowed}))
    api.reserve(a_pod("first", "4"), plan=a_plan(move("a", "a", "spare"), at("first", "a")))
    assert verdict(api.make_room(a_pod("second", "4"))) == expected


def test_of_racing_plans_for_the_same_room_one_is_held(api):
    api.apply(CLUSTER)

    def hold(name):
        with suppress(FailedPrecondition):
            return api.reserve(a_pod(name, "4"), plan=a_plan(PLAN.moves[0], at(name, "a1"))).reservation_id

    with ThreadPoolExecutor(6) as pool:
        assert len(list(filter(None, pool.map(hold, "uvwxyz")))) == 1
        remove(api, ["web"])
        nodes = pool.map(lambda name: node_of(api, replacement(WEB, name)), "abcdef")
        assert list(filter(None, nodes)) == ["a2"]


def test_a_malformed_plan_is_refused_by_field(api):
    without_uid, without_devices = move("web", "a1", "a2"), move("web", "a1", "a2", "gpu-0")
    without_uid.pod.uid, without_devices.decision.claims[0].allocation_json = "", "[]"
    for plan, field in (
        (a_plan(without_uid), r"plan.moves\[0\].pod.uid"),
        (a_plan(without_devices), r"plan.moves\[0\].decision.claims\[0\]"),
        (a_plan(move("web", "a1", "")), r"plan.moves\[0\].decision.node"),
        (a_plan(*PLAN.moves, *PLAN.moves), r"plan.moves\[1\].pod: default/web moves twice"),
        (a_plan(empty_nodes=["a1"]), "plan.empty_nodes"),
    ):
        with pytest.raises(InvalidArgument, match=field):
            api.reserve(BIG, plan=plan)


def test_a_retry_gets_the_first_answer_and_another_plan_does_not(api):
    api.apply(CLUSTER)
    first = api.reserve(BIG, plan=PLAN, request_id="plan")
    assert api.reserve(BIG, plan=PLAN, request_id="plan") == first
    with pytest.raises(InvalidArgument, match="was used for a different demand"):
        api.reserve(BIG, plan=a_plan(move("web", "a1", "b1")), request_id="plan")
    remove(api, ["web"])
    taken = api.reserve(new := replacement(WEB, "web-2"), request_id="pod")
    assert api.reserve(new, request_id="pod") == taken


@pytest.mark.parametrize("ending", ["release", "expiry"])
def test_the_end_of_the_lease_undoes_everything(api, ending):
    api.apply(CLUSTER)
    held = api.reserve(BIG, plan=PLAN, ttl=60 if ending == "release" else 0.05)
    api.release(held.reservation_id) if ending == "release" else time.sleep(0.1)
    assert not phases(api)
    assert sorted(node_of(api, a_pod(name, "2")) for name in "xy") == ["a1", "a2"]
