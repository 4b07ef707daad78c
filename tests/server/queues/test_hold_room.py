import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from benchmarks.queue_simulation import EPOCH, GPUS_PER_NODE, Job, Simulation, gpu_cluster
from moorage import InvalidArgument
from moorage.v1.decision_pb2 import REASON_CODE_INSUFFICIENT_RESOURCE
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.scheduler.time_limits import LIMIT_LABEL
from tests.support.answers import fits, funnel, outcomes
from tests.support.markings import LWS, RACK, leader_worker_set, marked, racks, replica
from tests.support.objects import a_claim, a_class, a_pod, a_request, a_slice, allocated, gpus
from tests.support.plans import running, used_by
from tests.support.queues import GPU, KUEUE, a_flavor, a_queue, group, kueue, pod_group, pool, queued

NOW = int(time.time())
GANG = pod_group("big", "8", "8")


def started(name, node, cpu="1", limit=None, ago=0, **fields):
    pod = queued(name, cpu, nodeName=node, **fields, **({"activeDeadlineSeconds": limit} if limit else {}))
    return pod | {"status": {"startTime": datetime.fromtimestamp(NOW - ago, UTC).isoformat()}}


def busy(*limits, quota=99, **spec):
    """One node for each limit, with a small pod that has it."""
    pods = [started(f"on-{n}", f"a-{n}", limit=limit) for n, limit in enumerate(limits)]
    return [*pool("a", len(limits)), *a_queue("team", group(a=quota), **spec), *pods]


def held(client, **options):
    return [(room.workload.partition("/")[2], *room.nodes) for room in client.hold_room(**options).held]


def usable(client, pod, nodes=3):
    return [n for n in range(nodes) if outcomes(client.allocate(pod, nodes=[f"a-{n}"])) == ["PLACED"]]


def test_room_is_held_where_it_frees_soonest_and_binds_every_worker(api):
    api.apply([*busy(2000, 9000, 3000), *GANG])
    (room,) = api.hold_room().held
    assert (list(room.nodes), room.expected_start.seconds) == (["a-0", "a-2"], NOW + 3000)
    assert room.expire_time.seconds - time.time() == pytest.approx(4 * 3600, abs=60)
    assert api.list_queues().workloads[0].held_room == room
    assert api.hold_room().revision == api.list_queues().revision
    assert [usable(api, pod) for pod in (queued("p"), queued("p"), a_pod("p", namespace="no-queue"))] == [[1]] * 3
    refused = api.reserve(queued("p"), nodes=["a-0"])
    assert "8 is kept for Kueue pod group default/big, which is first in line in ClusterQueue team" in (
        refused.decisions[0].message
    )
    assert outcomes(api.reserve(GANG)) == ["UNSCHEDULABLE"] * 2
    api.delete(["Pod/default/on-0", "Pod/default/on-1"])
    assert sorted(each.node for each in api.reserve(GANG).decisions) == ["a-0", "a-1"]
    assert (usable(api, queued("p")), held(api)) == ([2], [])


PASSING = {
    "a limit that ends in time": (queued("p", activeDeadlineSeconds=1000), True),
    "a limit that ends too late": (queued("p", activeDeadlineSeconds=3001), False),
    "the label": (queued("p", labels={LIMIT_LABEL: "1000"}), True),
    "the shorter of the two": (queued("p", labels={LIMIT_LABEL: "9000"}, activeDeadlineSeconds=10), True),
    "a label that is no number": (queued("p", labels={LIMIT_LABEL: "1h"}), False),
    "a label of zero": (queued("p", labels={LIMIT_LABEL: "0"}), False),
    "a field that is no number": (queued("p", activeDeadlineSeconds=True), False),
    "a higher priority": (queued("p", priority=1), True),
    "a daemon": (running("p", None, owner="DaemonSet", namespace="system"), True),
    "a pod without a queue": (running("p", None, namespace="system"), False),
    "a gang in time": (pod_group("g", "1", "1", activeDeadlineSeconds=9), True),
    "a gang with one member too late": (
        [*pod_group("g", "1", total=2, role="x", activeDeadlineSeconds=9), *pod_group("g", "1", total=2, role="y")],
        False,
    ),
}


@pytest.mark.parametrize(("pods", "passes"), PASSING.values(), ids=PASSING)
def test_what_may_use_held_room(cluster, pods, passes):
    client = cluster(*busy(2000, 3000), *GANG)
    assert held(client) == [("big", "a-0", "a-1")]
    assert fits(client, *(pods if isinstance(pods, list) else [pods])) == passes


def test_less_may_backfill_once_a_pod_ends_early_and_nothing_without_an_expected_start(cluster):
    client, backfill = cluster(*busy(2000, 9000), *GANG), queued("p", activeDeadlineSeconds=5000)
    client.hold_room()
    assert fits(client, backfill)
    client.delete("Pod/default/on-1")
    assert client.hold_room().held[0].expected_start.seconds == NOW + 2000
    assert not fits(client, backfill)
    client.apply(started("on-0", "a-0", limit=1, ago=1000))
    assert not client.hold_room().held[0].HasField("expected_start")
    assert not fits(client, queued("p", activeDeadlineSeconds=1))


def test_the_room_moves_to_a_node_that_becomes_free_first(cluster):
    client = cluster(*busy(None, None, None), *GANG)
    assert held(client) == [("big", "a-0", "a-1")]
    client.delete("Pod/default/on-2")
    assert held(client) == [("big", "a-0", "a-2")]


def test_the_room_moves_when_a_pod_that_may_use_it_would_delay_the_start(cluster):
    client = cluster(*busy(1000, 2000, 3000), *GANG)
    assert held(client) == [("big", "a-0", "a-1")]
    client.apply(started("urgent", "a-0", priority=1))
    assert held(client) == [("big", "a-1", "a-2")]


def test_without_limits_it_waits_for_the_fewest_jobs_and_never_for_a_daemon(cluster):
    others = [running("service", "a-0"), started("second", "a-1"), running("daemon", "a-2", owner="DaemonSet")]
    client = cluster(*busy(*[None] * 5), *others, *GANG)
    assert held(client) == [("big", "a-3", "a-4")]


def test_nothing_is_held_for_what_lacks_quota_can_start_or_can_never_fit(cluster):
    pods = [
        queued("quota", "8", priority=3, queue="small"),
        queued("never", "9", priority=2),
        queued("now", priority=1),
    ]
    client = cluster(*busy(None), *a_queue("small", group(a=7)), *pods)
    assert held(client) == []
    client.apply(queued("next", "7"))
    assert held(client) == [("next", "a-0")]
    assert fits(client, pods[-1])


def test_held_room_never_keeps_out_those_ahead_that_can_start(cluster):
    pods = [queued(f"p{n}", "4") for n in range(3)]
    client = cluster(*pool("a", 3), *a_queue("team", group(a=9)), *pods)
    assert held(client) == []
    assert outcomes(client.allocate(pods)) == ["PLACED", "PLACED", "UNSCHEDULABLE"]
    client = cluster(*pool("a"), *a_queue("team", group(a=99)), *pods)
    assert held(client) == []
    client.reserve(pods[:2])
    assert held(client) == [("p2", "a-0")]


def test_quota_that_others_borrow_is_held_as_it_comes_back(cluster):
    owner, borrower = a_queue("owner", group(a=9), cohortName="all"), a_queue("team", group(a=0), cohortName="all")
    borrowing = [started(f"b{n}", f"a-{n}", "3", limit=1000 * (n + 1)) for n in range(3)]
    client = cluster(*pool("a", 4), *owner, *borrower, *borrowing, queued("big", "6", "owner"))
    assert client.hold_room().held[0].expected_start.seconds == NOW + 2000
    client.delete("Pod/default/b0")
    assert not fits(client, queued("p"))


def test_two_rooms_on_one_node_are_filled_in_the_order_in_which_they_were_held(cluster):
    first, second = queued("first", "4"), queued("second", "4", "other")
    queues = [*a_queue("team", group(a=99)), *a_queue("other", group(a=99))]
    client = cluster(*pool("a"), *queues, started("x", "a-0", "4", 1000), started("y", "a-0", "4", 2000), first, second)
    assert [room.expected_start.seconds - NOW for room in client.hold_room().held] == [2000, 1000]
    client.delete("Pod/default/x")
    assert (fits(client, first), fits(client, second)) == (True, False)


def test_a_strict_queue_holds_room_only_for_its_head(cluster):
    assert (
        held(cluster(*busy(None, None, queueingStrategy="StrictFIFO"), queued("never", "9", priority=1), *GANG)) == []
    )


def test_the_quota_is_kept_too(cluster):
    client = cluster(*busy(1000, 1000, None, quota=20), *GANG)
    client.hold_room()
    assert outcomes(client.allocate([queued("p"), queued("q")])) == ["PLACED", "UNSCHEDULABLE"]
    (refused,) = client.allocate(queued("p", "2")).decisions
    assert funnel(refused) == [("QUOTA", 0)]
    assert "That counts the quota kept for Kueue pod group default/big" in refused.message
    assert fits(client, queued("p", "7", activeDeadlineSeconds=10))
    assert client.list_queues().queues[0].resources[0].used == 3


def test_preemption_frees_quota_beyond_what_is_kept(cluster):
    nodes = busy(1000, 1000, quota=20, preemption={"withinClusterQueue": "LowerPriority"})
    client = cluster(*nodes, *pool("a", 3), started("low", "a-2", priority=-1), *GANG)
    assert held(client) == [("big", "a-0", "a-1")]
    assert [victim.pod.name for victim in client.preempt(queued("p", "2")).victims] == ["low"]
    plan = client.preempt(queued("p", "3"))
    assert plan.verdict == VERDICT_BLOCKED
    assert "wants 3, 1 is free" in plan.message
    assert "with the quota kept for Kueue pod group default/big" in plan.message


def test_a_borrowers_room_gives_way_to_a_queue_within_its_own_quota(cluster):
    lender = [*a_queue("owner", group(a=2), cohortName="all"), *a_queue("idle", group(a=50), cohortName="all")]
    client = cluster(*busy(None, None, quota=2, cohortName="all"), *lender, *GANG)
    assert held(client) == [("big", "a-0", "a-1")]
    demand = [queued("p", "2", "owner"), queued("borrowing", "1", "owner")]
    assert outcomes(client.allocate(demand)) == ["PLACED", "UNSCHEDULABLE"]


def test_an_earlier_workload_takes_the_room_of_later_ones_only_if_it_must(cluster):
    client = cluster(*busy(1000, 2000, 3000), *a_queue("other", group(a=99)), queued("z", "8", "other"))
    assert held(client) == [("z", "a-0")]
    earlier = pod_group("big", "8", "8")
    for pod in earlier:
        pod["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    client.apply(earlier)
    assert held(client) == [("z", "a-0"), ("big", "a-1", "a-2")]
    client.delete("Node/a-2")
    assert held(client) == [("big", "a-0", "a-1")]
    client.apply(queued("urgent", "8", priority=1))
    assert held(client) == [("z", "a-1"), ("urgent", "a-0")]


def test_recheck_sees_that_the_room_is_free_when_its_workload_is_deleted(api):
    api.apply([*busy(None, None), *GANG])
    api.hold_room()
    refused = api.reserve(queued("p"))
    api.hold_room()
    assert not api.recheck(refused, [REASON_CODE_INSUFFICIENT_RESOURCE]).may_fit
    api.delete("Pod/default/big-1")
    assert list(api.recheck(refused, [REASON_CODE_INSUFFICIENT_RESOURCE]).nodes) == ["a-0", "a-1"]
    assert fits(api, queued("p"))


@pytest.mark.parametrize("other_queues", [[], [kueue("LocalQueue", "team", "elsewhere", clusterQueue="team")]])
def test_room_ends_when_its_workload_has_no_queue_any_more(cluster, other_queues):
    client = cluster(*busy(None, None), *other_queues, *GANG)
    client.hold_room()
    client.delete("LocalQueue.kueue.x-k8s.io/default/team")
    assert held(client, scheduler_name="another") == [("big", "a-0", "a-1")]
    assert held(client) == []
    assert fits(client, a_pod("p"))


def test_room_ends_by_itself_when_its_time_is_up(api):
    api.apply([*busy(None, None), *GANG])
    (room,) = api.hold_room(max_hold=0.5).held
    refused = api.reserve(queued("p"))
    time.sleep(max(room.expire_time.ToMicroseconds() / 1e6 - time.time(), 0) + 0.01)
    assert refused.reservation_id or api.recheck(refused, [REASON_CODE_INSUFFICIENT_RESOURCE]).may_fit
    assert fits(api, queued("q"))
    with pytest.raises(InvalidArgument, match=r"max_hold: .* at most 604800s"):
        api.hold_room(max_hold=604801)


def test_workers_that_hold_room_at_once_agree(api):
    api.apply([*busy(None, None, None), *GANG, *pod_group("later", "8", "8")])
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: held(api), range(4))) == [[("big", "a-0", "a-1")]] * 4


def test_the_devices_of_a_held_node_are_kept(cluster):
    in_use = used_by(allocated("a-0", "gpu-0"), "user")
    devices = [a_class(), a_slice("a-0", gpus(4)), a_claim("used", status=in_use)]
    queue = a_queue("team", group(a=9), group("deviceclass.resource.kubernetes.io/gpu", any=9))
    pods = [started("user", "a-0", claims=["used"], uid="uid-user"), queued("big", claims=["all"])]
    claims = [a_claim("all", a_request(count=4)), a_claim("one")]
    client = cluster(*pool("a"), a_flavor("any", nodeLabels={}), *queue, *devices, *claims, *pods)
    assert held(client) == [("big", "a-0")]
    assert (
        "its devices are kept for Pod default/big" in client.allocate(queued("p", claims=["one"])).decisions[0].message
    )
    assert fits(client, queued("p"))
    client.delete(["Pod/default/user", "ResourceClaim/default/used"])
    assert outcomes(client.reserve(pods[1])) == ["PLACED"]


def test_room_is_held_for_members_that_do_not_exist_yet(api):
    exclusive = {LWS + "exclusive-topology": RACK}
    leader = marked(replica(2, exclusive)[:1], {KUEUE + "queue-name": "default"})
    queue = a_queue("default", group(any=99), group("memory", mem="1Ti"))
    flavors = [a_flavor(name, nodeLabels={}) for name in ("any", "mem")]
    api.apply([*racks(a=2), *flavors, *queue, leader_worker_set(2, exclusive), *leader, a_pod("busy", nodeName="a0")])
    assert [len(room.nodes) for room in api.hold_room().held] == [2]
    assert not fits(api, a_pod("p"))


def stream(nodes, seconds, duration=100, limit=0):
    """Small jobs, one at a time for each node."""
    step = duration // nodes
    return [Job(f"s{at}", "team", 1, at, duration, limit) for at in range(0, seconds, step)]


class Spreading(Simulation):
    policy = Policy.SPREAD


@pytest.mark.parametrize(("max_hold", "starts_by"), [(0, None), (600, 200)], ids=["not held", "held"])
def test_a_four_node_gang_starts_on_a_cluster_that_small_pods_keep_an_eighth_full(max_hold, starts_by):
    gang, small = Job("gang", "team", 32, 100, 10), stream(nodes=5, seconds=1000)
    Spreading(gpu_cluster(5, {"team": 40}), max_hold=max_hold).run([*small, gang])
    assert gang.runs[0][0] <= starts_by if starts_by else gang.runs[0][0] >= 1000
    assert all(job.runs for job in small)


def test_a_workload_whose_time_ran_out_holds_nothing_for_as_long_again():
    jobs = [Job("long", "team", 1, 0, 250), Job("big", "team", 8, 10, 10)]
    probes = [Job(f"p{at}", "team", 1, at, 1) for at in (20, 150, 220)]
    Simulation(gpu_cluster(1, {"team": 99}), max_hold=100).run([*jobs, *probes])
    assert [job.runs[0][0] for job in (*probes, jobs[1])] == [110, 150, 260, 250]


def seeded_history(seed, overrun):
    """Returns how many expected starts were checked."""
    rng, jobs, promised = random.Random(seed), [], {}
    quotas = {"a": rng.choice([24, 40]), "b": rng.choice([24, 40])}
    for number in range(25):
        duration, gpus = rng.randint(5, 200), rng.choice([1, 1, 2, 4, 8, 16, 24])
        limit = max(duration + rng.randint(-overrun, 50), 1)
        jobs.append(Job(f"j{number:02}", rng.choice("ab"), gpus, number * 15, duration, limit))
    simulation = Simulation(gpu_cluster(4, quotas), max_hold=10_000)

    def check():
        used = Counter()
        for pod in filter(lambda pod: pod.node, simulation.state.objects(Pod).values()):
            used.update(dict.fromkeys((pod.node, pod.meta.labels[KUEUE + "queue-name"]), dict(pod.requests)[GPU]))
        assert all(amount <= quotas.get(name, GPUS_PER_NODE) for name, amount in used.items())
        # Room gives way to no other once it has been held longest, and its job is the oldest that waits.
        oldest = next((job for job in jobs if job.pods and not job.runs), None)
        room = min(simulation.held, key=lambda room: room.rank, default=None)
        if oldest and room and room.name == oldest.pods[0].meta.key:
            promised.setdefault(oldest, room.expected_start // 10**6 - EPOCH)

    simulation.run(jobs, check)
    assert all(len(job.runs) == 1 for job in jobs)
    assert overrun or not [job for job, start in promised.items() if job.runs[0][0] > start], seed
    return len(promised)


@pytest.mark.slow
@pytest.mark.parametrize("overrun", [0, 50])
def test_seeded_histories_never_overfill_and_keep_the_first_expected_start(overrun):
    assert sum(seeded_history(seed, overrun) for seed in (15, 16, 17, 19, 57)) > 15
