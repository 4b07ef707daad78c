import pytest

from moorage import Client
from tests.support.answers import devices
from tests.support.objects import DRIVER, ZONE, a_claim, a_node, a_pod, a_request, a_slice, allocated, gpus, manifest
from tests.support.plans import DEVICE_SETUP, a_budget, from_template, made_for, running, used_by, verdict, victims
from tests.support.topology import having, pod, term
from tests.support.volumes import bound_pair
from tests.support.workers import running_worker

TWO = [a_node("n1", labels={ZONE: "a"}), a_node("n2", labels={ZONE: "a"})]
GPU_NODE = [a_node("n1"), a_slice("n1", gpus(1)), *DEVICE_SETUP]
WEB = {"app": "web"}
NO_DISRUPTION = a_budget("web", maxUnavailable=0)
BIG, GPU = a_pod("new", "8", priority=100), a_pod("new", priority=100, **from_template("one"))
ON_FABRIC = {"allocation": {"devices": allocated("fabric", "gpu-0")["allocation"]["devices"]}}
DISK = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


def a_priority_class(name, value, **fields):
    return manifest("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def sharers(status):
    pods = [running("a", "n1", claims=["shared"]), running("b", "n1", claims=["shared"])]
    return [*GPU_NODE, *pods, a_claim("shared", status=status)]


CASES = {
    "no victims if it fits": ([*TWO, running("a", "n1")], BIG, []),
    "a lower top priority beats fewer victims": (
        [*TWO, running("a", "n1", priority=1), running("b", "n1", priority=1), running("c", "n2", priority=2)],
        BIG,
        ["a", "b"],
    ),
    "one large victim beats two small, which reprieving in order would miss": (
        [TWO[0], running("a", "n1", "2"), running("b", "n1", "2"), running("c", "n1", "4")],
        a_pod("new", "4", priority=100),
        ["c"],
    ),
    "negative priorities do not make more victims better": (
        [*TWO, running("a", "n1", priority=-9), running("b", "n1", priority=-9), running("c", "n2", priority=-9)],
        BIG,
        ["c"],
    ),
    "a budget outweighs priority": (
        [*TWO, NO_DISRUPTION, running("a", "n1", labels=WEB), running("b", "n2", priority=50)],
        BIG,
        ["b"],
    ),
    "equal priority is safe": ([TWO[0], running("a", "n1", priority=100)], BIG, None),
    "priorities come from classes": (
        [
            *TWO,
            *(a_priority_class("high", 9), a_priority_class("usual", 5, globalDefault=True)),
            *(running("a", "n1", priorityClassName="high"), running("b", "n2")),
        ],
        a_pod("new", "8", priorityClassName="high"),
        ["b"],
    ),
    "a pod that never preempts": (
        [TWO[0], running("a", "n1")],
        a_pod("new", "8", priority=9, preemptionPolicy="Never"),
        None,
    ),
    "a class that never preempts": (
        [TWO[0], running("a", "n1"), a_priority_class("meek", 9, preemptionPolicy="Never")],
        a_pod("new", "8", priorityClassName="meek"),
        None,
    ),
    "a shared claim goes with its last user": (sharers(used_by(allocated("n1", "gpu-0"), "a", "b")), GPU, ["a", "b"]),
    "even if its status lists only some": (sharers(used_by(allocated("n1", "gpu-0"), "a")), GPU, ["a", "b"]),
    "a claim with another consumer stays": (sharers(used_by(allocated("n1", "gpu-0"), "a", "b", "c")), GPU, None),
    "a device that several nodes reach is freed from another node": (
        [
            *(*TWO, *DEVICE_SETUP, a_slice(None, gpus(1))),
            *(running("a", "n2", **from_template("one")), made_for("a", ON_FABRIC)),
        ],
        a_pod("new", priority=100, nodeSelector={"kubernetes.io/hostname": "n1"}, **from_template("one")),
        ["a"],
    ),
    "anti-affinity reaches other nodes": (
        [*TWO, running("a", "n1", labels=WEB), running("b", "n2", apart=[term(having(app="db"))]), running("c", "n2")],
        pod("new", labels={"app": "db"}, priority=100, apart=[term(having(app="web"))]),
        ["a", "b"],
    ),
    "the pod that its affinity needs is spared": (
        [TWO[0], running("a", "n1", "4", labels=WEB), running("b", "n1", "4", priority=50)],
        pod("new", cpu="4", priority=100, near=[term(having(app="web"))]),
        ["b"],
    ),
    "the user of an exclusive volume": (
        [*TWO, *bound_pair("data", "ReadWriteOncePod"), running("a", "n2", **DISK), running("b", "n2")],
        a_pod("new", priority=100, nodeSelector={"kubernetes.io/hostname": "n1"}, **DISK),
        ["a"],
    ),
}


@pytest.mark.parametrize(("objects", "demand", "want"), CASES.values(), ids=CASES.keys())
def test_victims(cluster, objects, demand, want):
    plan = cluster(*objects).preempt(demand)
    assert (verdict(plan), victims(plan)) == (("BLOCKED", []) if want is None else ("POSSIBLE", want))
    assert plan.least_harm == (want is not None)


def test_a_budget_is_broken_only_as_a_last_resort_and_never_if_it_is_to_be_kept(cluster):
    api = cluster(TWO[0], NO_DISRUPTION, running("a", "n1", labels=WEB))
    assert api.preempt(BIG).victims[0].broken_budgets == ["default/web"]
    assert verdict(api.preempt(BIG, keep_budgets=True)) == "BLOCKED"


def test_a_victim_names_its_claims_or_its_reservation(cluster):
    api = cluster(*GPU_NODE, running("a", "n1", **from_template("one")), made_for("a", allocated("n1", "gpu-0")))
    held = api.reserve(a_pod("b", "7"))
    plan = api.preempt(a_pod("new", "8", priority=1, **from_template("one")))
    assert [(each.freed_claims, each.reservation_id) for each in plan.victims] == [
        (["default/a-gpu"], ""),
        ([], held.reservation_id),
    ]
    assert devices(plan.decisions[0]) == ["gpu-0"]


def claim_consumers(size, **more):
    """Users of one claim. The first is the least important."""
    names = [f"u{index}" for index in range(size)]
    users = (running(name, "n1", "1m", claims=["shared"], priority=at, **more) for at, name in enumerate(names))
    return [ROOMY, *GPU_NODE[1:], *users, a_claim("shared", status=used_by(allocated("n1", "gpu-0"), *names))]


def new_consumers(count, cpu="1", priority=100):
    return [a_pod(f"new{index}", cpu, claims=["shared"], priority=priority) for index in range(count)]


ROOMY = a_node("n1", memory="1Ti", resources={"pods": "300"})
FULL_CLAIMS = {
    "one consumer makes way": (claim_consumers(256), new_consumers(1), ["u0"]),
    "and whoever else takes the room": (
        [*claim_consumers(256), running("a", "n1", "6")],
        new_consumers(1, "4"),
        ["a", "u0"],
    ),
    "one for each member of a gang": (claim_consumers(256), new_consumers(2), ["u0", "u1"]),
    "only for those beyond the limit": (claim_consumers(255), new_consumers(2), ["u0"]),
    "none has a lower priority": (claim_consumers(256), new_consumers(1, priority=0), None),
    "it would not fit even then": (claim_consumers(256), new_consumers(1, "9"), None),
}


@pytest.mark.parametrize(("objects", "pods", "want"), FULL_CLAIMS.values(), ids=FULL_CLAIMS.keys())
def test_victims_make_room_among_the_consumers_of_a_full_claim(cluster, objects, pods, want):
    api, gang = cluster(*objects), len(pods) > 1
    plan = api.preempt(pods, gang=gang)
    assert (verdict(plan), victims(plan)) == (("BLOCKED", []) if want is None else ("POSSIBLE", want))
    held = api.reserve(pods, gang=gang, victims=[each.pod for each in plan.victims])
    assert bool(held.reservation_id) == (want is not None)


def test_a_consumer_of_a_full_claim_is_safe_behind_a_budget_that_is_kept(cluster):
    api = cluster(*claim_consumers(256, labels=WEB), NO_DISRUPTION)
    assert verdict(api.preempt(new_consumers(1), keep_budgets=True)) == "BLOCKED"


def test_a_held_consumer_of_a_full_claim_makes_way_too(cluster):
    api = cluster(ROOMY, *GPU_NODE[1:], a_claim("shared"))
    api.reserve([a_pod(f"u{index}", "1m", claims=["shared"], priority=index) for index in range(256)])
    plan = api.preempt(new_consumers(1))
    assert (victims(plan), plan.least_harm, devices(plan.decisions[0])) == (["u0"], True, ["gpu-0"])


def test_a_selector_that_fails_on_the_full_node_is_reported(cluster):
    claim = a_claim("c", a_request("gpu", 1, f'device.attributes["{DRIVER}"].model == "a"'))
    plan = cluster(*GPU_NODE, running("a", "n1", "8")).preempt([a_pod("new", priority=1, claims=["c"]), claim])
    assert (verdict(plan), "model" in plan.message) == ("UNDECIDED", True)


def racks():
    """Three full racks of three nodes. The last has the least important pods."""
    for index in range(9):
        yield a_node(f"n{index}", labels={"rack": f"r{index // 3}"})
        yield from (running(f"p{index}-{each}", f"n{index}", "2", priority=9 - index) for each in range(4))


@pytest.mark.parametrize(
    ("size", "options", "want"),
    [
        (2, {"topology_key": "rack"}, 8),
        (4, {"topology_key": "rack", "min_count": 3}, 12),
        (4, {"topology_key": "rack"}, 0),
    ],
)
def test_a_gang_takes_the_rack_with_the_lowest_disruption_cost(cluster, size, options, want):
    plan = cluster(*racks()).preempt([a_pod(f"new{each}", "8", priority=100) for each in range(size)], **options)
    assert (verdict(plan), len(plan.victims)) == ("POSSIBLE" if want else "BLOCKED", want)
    assert {each.node for each in plan.victims} == set(["n8", "n7", "n6"][: want // 4])


def test_plans_that_run_out_of_time_are_undecided():
    with running_worker(search_seconds=1e-9) as worker, Client([worker.address]) as api:
        api.apply([*TWO, running("a", "n1"), running("b", "n2")])
        assert [verdict(plan) for plan in (api.preempt(BIG), api.drain("n1"), api.drain())] == ["UNDECIDED"] * 3
        assert not api.headroom(a_pod("new")).complete


def test_a_gang_with_a_member_that_cannot_be_evaluated_is_not_called_blocked(cluster):
    claim = a_claim("c", a_request("gpu", 1, f'device.attributes["{DRIVER}"].model == "a"'))
    gang = [a_pod("new", priority=1, claims=["c"]), a_pod("other", priority=1), claim]
    plan = cluster(*GPU_NODE, running("a", "n1")).preempt(gang, gang=True)
    assert (verdict(plan), "model" in plan.decisions[0].message) == ("UNDECIDED", True)
