import pytest

from moorage import InvalidArgument
from moorage.v1.remedies_pb2 import RemedyKind
from tests.support.markings import kueue as kueue_gang
from tests.support.objects import HOSTNAME, a_device, a_node, a_pod, a_slice
from tests.support.plans import DEVICE_SETUP, SHARED, a_budget, from_template, running, verdict
from tests.support.queues import KUEUE, a_queue, group, kueue, pod_group, pool, queued
from tests.support.topology import constraint, having, pod, term


def messages(found, *kinds):
    numbers = [RemedyKind.Value(f"REMEDY_KIND_{kind}") for kind in kinds]
    return [each.message for each in found.remedies if not kinds or each.kind in numbers]


def tainted(key):
    return a_node("n", taints=[{"key": key, "effect": "NoSchedule"}])


def with_containers(*cpus, init):
    def container(name, cpu):
        return {"name": name, "image": "app", "resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}}

    containers = [container(f"c{index}", cpu) for index, cpu in enumerate(cpus)]
    return a_pod("p", containers=containers, initContainers=[container("init", init)])


WEB = {"app": "web"}
LEVELS = [
    kueue("Topology", "t", levels=[{"nodeLabel": name} for name in ("zone", "block", "rack")]),
    *(a_node(f"n{n}", labels={"zone": "z", "block": "b", "rack": f"r{n}"}) for n in range(2)),
]
REQUESTS = {
    "memory": ([a_node("n")], [a_pod("p", memory="40Gi")], ["Request 32Gi of memory instead of 40Gi"]),
    "a sidecar keeps its request": (
        [a_node("n")],
        [with_containers("9", "500m", init="10")],
        ["Request 7500m of cpu instead of 10"],
    ),
    "only one level wider": (
        LEVELS,
        kueue_gang([a_pod(f"p{n}", "8", labels={}, annotations={}) for n in range(2)], required_topology="rack"),
        [
            "Require one block instead of one rack",
            "Ask for 1 pod fewer (1 of these 2)",
            "Request 4 of cpu instead of 8",
        ],
    ),
    "a gang that lacks members": (
        [a_node("n")],
        pod_group("g", "1", "1", total=3),
        ["Lower the gang's size to the members that it has"],
    ),
    "two changes if one is not enough": (
        [tainted("team")],
        [a_pod("p", "9")],
        ["Request 8 of cpu instead of 9, and tolerate the taint team:NoSchedule"],
    ),
    "anti-affinity": (
        [a_node("n"), running("web", "n", labels=WEB)],
        [pod("p", apart=[term(having(**WEB), HOSTNAME)])],
        [f"Remove the required pod anti-affinity for {HOSTNAME}"],
    ),
    "spread": (
        [a_node("n"), a_node("full", "0"), running("web", "n", labels=WEB)],
        [pod("p", labels=WEB, spreads=[constraint(having(**WEB), HOSTNAME)])],
        [f"Remove the topology spread constraint for {HOSTNAME}"],
    ),
    "huge pages come whole": (
        [a_node("n", resources={"hugepages-2Mi": "7Mi"})],
        [a_pod("p", resources={"hugepages-2Mi": "8Mi"})],
        ["Request 6Mi of hugepages-2Mi instead of 8Mi"],
    ),
    "a share of a GPU": (
        [a_node("n"), *DEVICE_SETUP, a_slice("n", [a_device("gpu", {"memory": "50Gi"}, SHARED)])],
        [a_pod(name, **from_template("share")) for name in "pq"],
        [
            "Ask for 1 pod fewer (1 of these 2)",
            "Ask for 25Gi of a device's memory instead of 30Gi in request gpu of claim gpu",
        ],
    ),
    "a gate": ([a_node("n")], [a_pod("p", schedulingGates=[{"name": "x"}])], ["Remove the scheduling gate x"]),
    "Kueue's gate stays": ([a_node("n")], [a_pod("p", schedulingGates=[{"name": KUEUE + "admission"}])], []),
    "a node that is down is not tolerated": ([tainted("node.kubernetes.io/not-ready")], [a_pod("p")], []),
}


@pytest.mark.parametrize(("objects", "demand", "expected"), REQUESTS.values(), ids=REQUESTS.keys())
def test_changes_to_the_request(cluster, objects, demand, expected):
    assert messages(cluster(*objects).find_remedies(demand), "REQUEST") == expected


def raise_to(old, new, name="team", flavor="a"):
    return f"Raise ClusterQueue {name}'s nominalQuota of cpu in flavor {flavor} from {old} to {new}"


BUSY = queued("busy", "6", nodeName="a-0")
QUOTAS = {
    "quota": ([*a_queue("team", group(a=2))], (True, False), [raise_to(2, 4)]),
    "room": ([*a_queue("team", group(a=10)), BUSY], (False, True), ["Add 1 node like a-0"]),
    "both": ([*a_queue("team", group(a=7)), BUSY], (True, True), [f"{raise_to(7, 10)}, and add 1 node like a-0"]),
    "what it can borrow is not raised": (
        [*a_queue("team", group(a=1), cohortName="c"), *a_queue("other", group(a=2), cohortName="c")],
        (True, False),
        [raise_to(1, 2)],
    ),
    "each flavor that has the room": (
        [*pool("b"), *pool("c", cpu="2"), *a_queue("team", group(a=1, b=2, c=3))],
        (True, False),
        [raise_to(1, 4), raise_to(2, 4, flavor="b")],
    ),
    "a stopped queue": (a_queue("team", group(a=8), stopPolicy="Hold"), (True, False), []),
}


@pytest.mark.parametrize(("objects", "lacks", "expected"), QUOTAS.values(), ids=QUOTAS.keys())
def test_quota_is_told_from_room(cluster, objects, lacks, expected):
    found = cluster(*pool("a"), *objects).find_remedies(queued("p", "4"))
    assert (found.lacks_quota, found.lacks_room) == lacks
    assert messages(found, "QUOTA", "NODES") == expected


def test_a_queue_that_may_reclaim_gets_victims_without_more_quota(cluster):
    team = a_queue("team", group(a=4), cohortName="c", preemption={"reclaimWithinCohort": "Any"})
    borrower = running("borrower", "a-0", "4", memory="0", labels={KUEUE + "queue-name": "other"})
    client = cluster(*pool("a"), *team, *a_queue("other", group(a=0), cohortName="c"), borrower)
    found = client.find_remedies(queued("p", "4"))
    assert messages(found, "QUOTA", "VICTIMS") == [raise_to(4, 8), "Evict 1 pod (default/borrower)"]


def test_victims_say_what_they_break(cluster):
    web = running("web", "n", "8", labels=WEB)
    client = cluster(a_node("n"), web, a_budget("web", status={"disruptionsAllowed": 0}))
    assert messages(client.find_remedies(a_pod("p", priority=1)), "VICTIMS") == [
        "Evict 1 pod (default/web), which breaks PodDisruptionBudget default/web"
    ]


def test_a_pod_that_fits_needs_no_remedy(cluster):
    found = cluster(a_node("n")).find_remedies(a_pod("p"))
    assert (verdict(found), messages(found), list(found.searches)) == ("POSSIBLE", [], [])


def test_a_search_without_time_is_undecided(cluster):
    found = cluster(a_node("n")).find_remedies(a_pod("p", "9"), time_limit=1e-6)
    assert (verdict(found), messages(found)) == ("UNDECIDED", [])


def test_the_time_limit_must_be_above_zero(cluster):
    with pytest.raises(InvalidArgument, match="time_limit"):
        cluster(a_node("n")).find_remedies(a_pod("p"), time_limit=0)
