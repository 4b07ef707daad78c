import random
from datetime import UTC, datetime
from fractions import Fraction

import grpc
import pytest

from moorage.v1 import queue_pb2_grpc
from moorage.v1.cluster_pb2 import FairSharing, MirrorSettings
from moorage.v1.queue_pb2 import ListQueuesRequest, WaitReason
from tests.support.objects import a_pod, manifest
from tests.support.queues import KUEUE, a_queue, a_workload, group, kueue, pod_group, pool, queued


def aged(*pods):
    """The first is the oldest."""
    for second, pod in enumerate(pods):
        pod["metadata"]["creationTimestamp"] = datetime.fromtimestamp(1_700_000_000 + second, UTC).isoformat()
    return pods


def line(client, **options):
    workloads = client.list_queues(**options).workloads
    return [(each.pods[0].name, WaitReason.Name(each.reason).removeprefix("WAIT_REASON_")) for each in workloads]


def names(client, **options):
    return [name for name, _ in line(client, **options)]


def test_the_line_goes_by_priority_and_then_age_and_says_why_each_waits(api):
    pods = aged(
        queued("old", "2"),
        *pod_group("gang", "1", "1"),
        queued("late", "2"),
        queued("huge", "7"),
        queued("urgent", priority=9, activeDeadlineSeconds=60),
        *pod_group("half", "1", total=2),
        queued("gated", schedulingGates=[{"name": "example.com/gate"}]),
        queued("lost", queue="missing"),
        queued("paused", queue="stopped"),
    )
    others = [queued("running", "0", nodeName="a-0"), a_pod("no-queue", namespace="other"), queued("held", "0")]
    api.apply([*pool("a"), *a_queue("team", group(a=6)), *a_queue("stopped", group(a=1), stopPolicy="Hold")])
    api.apply([*pods, *others])
    api.reserve(others[-1])
    assert line(api) == [
        ("urgent", "HAS_QUOTA"),
        ("old", "HAS_QUOTA"),
        ("gang-0", "HAS_QUOTA"),
        ("late", "QUOTA_GOES_TO_OTHERS"),
        ("huge", "LACKS_QUOTA"),
        ("half-0", "GANG_INCOMPLETE"),
        ("gated", "INADMISSIBLE"),
        ("lost", "INADMISSIBLE"),
        ("paused", "QUEUE_STOPPED"),
    ]
    urgent, _, gang, _, huge, *_ = api.list_queues().workloads
    assert (urgent.name, urgent.priority, urgent.time_limit.seconds) == ("Pod default/urgent", 9, 60)
    assert ([pod.name for pod in gang.pods], gang.create_time.seconds) == (["gang-0", "gang-1"], 1_700_000_001)
    assert huge.message == api.allocate(queued("huge", "7")).decisions[0].message
    assert line(api, cluster_queue="stopped") == [("paused", "QUEUE_STOPPED")]
    assert (names(api, limit=2), names(api, namespace="other"), names(api, scheduler_name="other")) == (
        ["urgent", "old"],
        [],
        [],
    )


@pytest.mark.parametrize(
    ("strategy", "second"), [("StrictFIFO", "BEHIND_HEAD"), ("BestEffortFIFO", "CAN_START")], ids=["strict", "best"]
)
@pytest.mark.parametrize(("quota", "first"), [(8, "LACKS_QUOTA"), (99, "LACKS_ROOM")])
def test_a_head_that_cannot_start_blocks_only_a_strict_queue(cluster, strategy, second, quota, first):
    queue = a_queue("team", group(a=quota), queueingStrategy=strategy)
    client = cluster(*pool("a", 2), *queue, *aged(queued("head", "9"), queued("next")))
    assert line(client, try_placement=True) == [("head", first), ("next", second)]


def test_each_placement_counts_those_ahead_and_leaves_nothing_behind(cluster):
    client = cluster(*pool("a"), *a_queue("team", group(a=99)), *aged(*(queued(f"p{n}", "5") for n in range(3))))
    assert line(client, try_placement=True) == [("p0", "CAN_START"), ("p1", "LACKS_ROOM"), ("p2", "LACKS_ROOM")]
    assert client.list_queues().queues[0].resources[0].used == 0


def test_the_rest_of_a_partly_bound_gang_is_never_behind_the_head(cluster):
    head, bound, rest = aged(queued("head", "9", priority=5), *pod_group("gang", "1", "1"))
    bound["spec"]["nodeName"] = "a-0"
    client = cluster(*pool("a"), *a_queue("team", group(a=8), queueingStrategy="StrictFIFO"), head, bound, rest)
    assert line(client) == [("gang-1", "HAS_QUOTA"), ("head", "LACKS_QUOTA")]


def test_a_gang_has_the_quota_if_any_choice_of_flavors_or_members_has(cluster):
    sets = [*pod_group("sets", "2", total=2, role="x"), *pod_group("sets", "3", total=2, role="y")]
    elastic = [queued(f"e{n}", cpu, "other", schedulingGroup={"podGroupName": "e"}) for n, cpu in enumerate("911")]
    policy = {"schedulingPolicy": {"gang": {"minCount": 2}}}
    queues = [*a_queue("team", group(a=3, b=2)), *a_queue("other", group(a=2))]
    client = cluster(*pool("a"), *pool("b"), *queues, *sets, *elastic)
    client.apply(manifest("scheduling.k8s.io/v1alpha2", "PodGroup", "e", "default", spec=policy))
    assert sorted(line(client)) == [("e0", "HAS_QUOTA"), ("sets-x0", "HAS_QUOTA")]


def test_a_skipped_head_does_not_cost_its_queue_its_place_before_borrowers(cluster):
    queues = [*a_queue("team", group(a=2), cohortName="all"), *a_queue("other", group(a=0), cohortName="all")]
    client = cluster(*pool("a"), *queues, *aged(queued("borrower", "2", "other"), queued("huge", "9"), queued("own")))
    assert line(client) == [("huge", "LACKS_QUOTA"), ("own", "HAS_QUOTA"), ("borrower", "QUOTA_GOES_TO_OTHERS")]


def test_pods_that_kueue_admitted_and_mirrors_that_leave_quota_to_it_have_no_line(cluster):
    pod = queued("admitted")
    pod["metadata"]["ownerReferences"] = a_workload("Job")["metadata"]["ownerReferences"]
    client = cluster(*pool("a"), *a_queue("team", group(a=1)), a_workload("Job"), pod, queued("other"))
    assert names(client) == ["other"]
    client.configure(mirror=MirrorSettings(enabled=True))
    listing = client.list_queues()
    assert (listing.enforced, len(listing.queues), len(listing.workloads)) == (False, 0, 0)


def test_the_tree_shows_quota_use_borrowing_and_share(cluster):
    team = a_queue("team", group(a=(2, 5)), cohortName="lab", fairSharing={"weight": "2"})
    others = [*a_queue("other", group(a=(6, None, 4)), cohortName="all"), kueue("Cohort", "lab", parentName="all")]
    client = cluster(*pool("a"), *team, *others, queued("running", "3500m", nodeName="a-0"), queued("waiting"))
    rows = [
        (queue.name, queue.parent, queue.share, queue.pending_workloads, use.quota, use.used, use.borrowed, use.free)
        for queue in client.list_queues(limit=0).queues
        for use in queue.resources
    ]
    assert rows == [
        ("all", "", 0, 1, 6, 3.5, 0, 2.5),
        ("lab", "all", 250, 1, 2, 3.5, 1.5, 2.5),
        ("team", "lab", 125, 1, 2, 3.5, 1.5, 2.5),
        ("other", "all", 0, 0, 6, 0, 0, 4.5),
    ]
    assert [queue.name for queue in client.list_queues(cluster_queue="other").queues] == ["all", "other"]


@pytest.mark.slow
def test_a_long_line_comes_in_parts_that_any_client_accepts(api, addresses, cluster_name):
    pods = [queued(f"{'x' * 240}-{n:04}", uid="u" * 400 + str(n)) for n in range(5000)]
    api.apply([*pool("a"), *a_queue("team", group(a=10)), *pods])
    with grpc.insecure_channel(addresses[0]) as channel:
        parts = list(queue_pb2_grpc.QueueServiceStub(channel).ListQueues(ListQueuesRequest(cluster=cluster_name)))
    assert sum(part.ByteSize() for part in parts) > 4 << 20
    assert [each.pods[0].name for part in parts for each in part.workloads] == [pod["metadata"]["name"] for pod in pods]


class OrderModel:
    """Kueue's rules for one resource without limits, worked out afresh for each admission."""

    def __init__(self, rng):
        self.parent = {"root": None, "left": "root", "right": "root", "deep": "left"}
        self.parent |= {f"q{n}": rng.choice(list(self.parent)[:4]) for n in range(5)}
        self.quota = {name: rng.randint(0, 6) if name[0] == "q" else rng.choice([0, 0, 3]) for name in self.parent}
        self.weight = {name: rng.choice([1, 1, 2, 5]) for name in self.parent}
        self.used = dict.fromkeys(self.parent, 0)

    def children(self, name):
        return [child for child, parent in self.parent.items() if parent == name]

    def total(self, name):
        return self.quota[name] + sum(map(self.total, self.children(name)))

    def path(self, name):
        return [name, *self.path(self.parent[name])] if name else []

    def height(self, name):
        return max((self.height(child) + 1 for child in self.children(name)), default=0)

    def over(self, name, cpu):
        return max(self.used[name] + cpu - self.total(name), 0)

    def next_of(self, name, waiting, fair):
        """A workload is its negated priority, age, queue and CPUs."""
        if name[0] == "q":
            return min((each for each in waiting if each[2] == name), default=None)
        offers = []
        for child in self.children(name):
            if offer := self.next_of(child, waiting, fair):
                _, _, queue, cpu = offer
                lender = next((each for each in self.path(queue) if not self.over(each, cpu)), "root")
                offers.append(
                    (Fraction(self.over(child, cpu), self.weight[child]) if fair else self.height(lender), offer)
                )
        return min(offers)[1] if offers else None


@pytest.mark.parametrize("fair", [False, True])
def test_the_order_is_that_of_a_simple_model(cluster, fair):
    for seed in range(15):
        model = OrderModel(rng := random.Random(seed))
        model.quota["root"] += 100
        waiting = [(-rng.randint(0, 1), age, f"q{rng.randrange(5)}", rng.randint(1, 4)) for age in range(20)]
        objects = [*pool("a"), *aged(*(queued(f"p{n}", str(cpu), q, priority=-p) for p, n, q, cpu in waiting))]
        for name, parent in model.parent.items():
            quota, sharing = group(a=model.quota[name]), {"fairSharing": {"weight": model.weight[name]}}
            if name[0] == "q":
                objects += a_queue(name, quota, cohortName=parent, **sharing)
            else:
                objects.append(kueue("Cohort", name, resourceGroups=[quota], parentName=parent or "", **sharing))
        (client := cluster(*objects)).configure(fair_sharing=FairSharing(enabled=fair))
        want = []
        while admitted := model.next_of("root", waiting, fair):
            waiting.remove(admitted)
            want.append(f"p{admitted[1]}")
            for name in model.path(admitted[2]):
                model.used[name] += admitted[3]
        assert names(client) == want, seed


def test_the_priority_label_of_kueue_goes_before_the_pods_own(cluster):
    important = manifest(KUEUE + "v1beta2", "WorkloadPriorityClass", "important", value=50)
    pods = aged(queued("own", priority=10), queued("labelled", labels={KUEUE + "priority-class": "important"}))
    assert names(cluster(*pool("a"), *a_queue("team", group(a=9)), important, *pods)) == ["labelled", "own"]


def test_a_missing_priority_class_is_noticed_behind_a_pod_of_the_same_shape(cluster):
    pods = [queued("a"), queued("b", labels={KUEUE + "priority-class": "missing"})]
    assert line(cluster(*pool("a"), *a_queue("team", group(a=9)), *pods)) == [("a", "HAS_QUOTA"), ("b", "INADMISSIBLE")]
