import pytest

from moorage import InvalidArgument
from moorage.v1.cluster_pb2 import MirrorSettings
from moorage.v1.decision_pb2 import REASON_CODE_QUOTA
from moorage_server.model.queues import QUEUE_KINDS
from tests.support.answers import fits, funnel, outcomes
from tests.support.objects import a_claim, a_class, a_device, a_pod, a_request, a_slice, a_template, allocated, gpus
from tests.support.plans import from_template, made_for
from tests.support.queues import GPU, KUEUE, a_flavor, a_queue, a_workload, group, kueue, pod_group, pool, queued


def nodes(response):
    return [decision.node for decision in response.decisions]


def pools(response):
    return [node.partition("-")[0] for node in nodes(response)]


def refusal(client, *manifests):
    return client.allocate(list(manifests)).decisions[0].message


def test_holds_and_bound_pods_count_until_they_end(api):
    api.apply([*pool("a"), *a_queue("team", group(a=4)), queued("bound", "2", nodeName="a-0")])
    held = api.reserve(queued("held", "1500m"))
    refused = api.reserve(queued("new"))
    assert funnel(refused.decisions[0]) == [("QUOTA", 0)]
    assert refused.decisions[0].preemption_cannot_help
    assert refused.decisions[0].message == (
        "ClusterQueue team has too little quota of cpu in flavor a: wants 1, 500m is free, as its nominalQuota is 4 "
        "and 3500m is used (2 by default/bound, 1500m by default/held)"
    )
    api.confirm(held.reservation_id)
    api.apply(queued("held", "1500m", nodeName="a-0"))
    api.apply(a_queue("team", group(a=4))[0] | {"status": {"pendingWorkloads": 1}})
    assert (fits(api, queued("new", "500m")), fits(api, queued("new"))) == (True, False)
    assert not api.recheck(refused, [REASON_CODE_QUOTA]).may_fit
    api.apply(queued("bound", "2", nodeName="a-0", phase="Succeeded"))
    assert api.recheck(refused, [REASON_CODE_QUOTA]).may_fit
    assert (fits(api, queued("new", "2500m")), fits(api, queued("new", "2501m"))) == (True, False)


def test_a_refusal_names_the_cohort_that_is_used_up(cluster):
    other = a_queue("other", group(a=(4, None, 3)), cohortName="all")
    client = cluster(*pool("a"), *a_queue("team", group(a=1)), *other)
    client.apply(
        kueue(
            "ClusterQueue", "team", version="v1beta1", cohort="all", namespaceSelector={}, resourceGroups=[group(a=1)]
        )
    )
    assert outcomes(client.reserve([queued("p", "4"), queued("own", "1", "other")])) == ["PLACED", "PLACED"]
    assert refusal(client, queued("q", "1", "other")).endswith(
        "0 is free, as Cohort all has 4 to share and 4 is used (4 by ClusterQueue team)"
    )


@pytest.mark.parametrize(("when_can_borrow", "want"), [("MayStopSearch", "aaab"), ("TryNextFlavor", "abaa")])
@pytest.mark.parametrize("as_gangs", [False, True])
def test_flavors_are_tried_in_order(cluster, when_can_borrow, want, as_gangs):
    fungibility = {"whenCanBorrow": when_can_borrow}
    team = a_queue("team", group(a=1, b=1), cohortName="all", flavorFungibility=fungibility)
    client = cluster(
        *pool("a", cpu="3"), *pool("b", cpu="99"), *team, kueue("Cohort", "all", resourceGroups=[group(a=9)])
    )
    pods = [pod_group(f"g{n}", "1")[0] if as_gangs else queued(f"p{n}") for n in range(5)]
    response = client.reserve(pods)
    assert "".join(pools(response)) == want
    assert "too little quota of cpu in flavor b" in response.decisions[4].message


CLOSED = {
    "no label and no default": ([], a_pod("p", "1", "0"), "namespace default has no LocalQueue default"),
    "an unknown label": (a_queue("default", group(a=4)), queued("p", queue="tem"), "has no LocalQueue 'tem'"),
    "no ClusterQueue": ([kueue("LocalQueue", "team", clusterQueue="x")], queued("p"), "'x' does not exist"),
    "a stopped LocalQueue": ([kueue("LocalQueue", "team", stopPolicy="Hold")], queued("p"), "has stopPolicy Hold"),
    "a stopped queue": (a_queue("team", group(a=4), stopPolicy="Hold"), queued("p"), "has stopPolicy Hold"),
    "no selector": (a_queue("team", group(a=4), namespaceSelector=None), queued("p"), "selects no namespace"),
    "another namespace": (
        a_queue("team", group(a=4), namespaceSelector={"matchLabels": {"x": "y"}}),
        queued("p"),
        "does not match namespace default",
    ),
    "no flavor": (a_queue("team", group(a=4, z=4)), queued("p"), "ResourceFlavor z, which does not exist"),
    "a cycle": (
        [*a_queue("team", group(a=4), cohortName="c"), kueue("Cohort", "c", parentName="c")],
        queued("p"),
        "form a cycle",
    ),
    "not covered": ([], queued("p", resources={GPU: 1}), f"has no quota for {GPU}"),
    "a taint": ([a_flavor("a", nodeTaints=[{"key": "k", "effect": "NoSchedule"}])], queued("p"), "taint k:NoSchedule"),
    "other nodes": ([], queued("p", nodeSelector={"pool": "b"}), "a does not match its node selector"),
}


@pytest.mark.parametrize(("objects", "pod", "words"), CLOSED.values(), ids=CLOSED.keys())
def test_a_pod_that_no_queue_takes_is_refused(cluster, objects, pod, words):
    client = cluster(*pool("a"), *a_queue("team", group(a=4)))
    client.apply(objects)
    for options in ({}, {"gang": True}, {"ignore_gang_markings": True}):
        (decision,) = client.allocate(pod, **options).decisions
        assert funnel(decision) == [("QUOTA", 0)]
        assert words in decision.message
    assert fits(client, queued("elsewhere", "8", namespace="no-queues"))


def test_a_pod_without_a_label_is_in_the_default_queue(cluster):
    client = cluster(*pool("a"), *a_queue("default", group(a=1)))
    assert nodes(client.reserve([a_pod("p", "1", "0"), a_pod("q", "1", "0")])) == ["a-0", ""]


def test_a_field_that_is_not_supported_is_named(cluster):
    client = cluster(*pool("a"), *a_queue("team", group(a=4), admissionChecksStrategy={"admissionChecks": [{}]}))
    response = client.allocate(queued("p"))
    assert outcomes(response) == ["ERROR"]
    assert "spec.admissionChecksStrategy of ClusterQueue.kueue.x-k8s.io team" in response.decisions[0].message


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"cohort": "all"}, "spec.cohort: is not a field in this apiVersion; write cohortName"),
        ({"resourceGroup": []}, "did you mean resourceGroups"),
        ({"resourceGroups": [group(a=-1)]}, "nominalQuota: -1 is negative"),
        ({"resourceGroups": [group(a=1), group(b=1)]}, "has 'cpu' twice"),
        ({"resourceGroups": [group(a=1) | {"coveredResources": ["memory"]}]}, "a quota for each of coveredResources"),
        ({"preemption": {"reclaimWithinCohort": "Always"}}, "use one of Never, LowerPriority, Any"),
    ],
)
def test_a_malformed_queue_is_refused(cluster, spec, words):
    with pytest.raises(InvalidArgument, match=words):
        cluster(kueue("ClusterQueue", "team", **spec))


def test_an_unreadable_queue_of_the_cohort_stops_its_pods(cluster):
    client = cluster(*pool("a"), *a_queue("team", group(a=1), cohortName="c"), *a_queue("apart", group(a=1)))
    client.apply(a_queue("other", group(a=(4, None, "few")), cohortName="c"), fence_unreadable=True)
    assert funnel(client.allocate(queued("p")).decisions[0]) == [("UNREADABLE_OBJECT", 0)]
    assert fits(client, queued("p", queue="apart"))


def test_a_gang_is_charged_as_a_whole_and_a_pod_set_has_one_flavor(cluster):
    client = cluster(*pool("a", 20), *pool("b", 20), *a_queue("team", group(a=59, b=60)))
    refused = client.reserve(pod_group("big", *["1"] * 61))
    assert set(outcomes(refused)) == {"UNSCHEDULABLE"}
    assert "flavor b: wants 61, 60 is free" in refused.decisions[0].message
    assert set(pools(client.allocate(pod_group("g", *["1"] * 60)))) == {"b"}
    two_sets = [*pod_group("g", "2", total=60, role="leader"), *pod_group("g", *["1"] * 59, total=60, role="workers")]
    assert pools(client.allocate(two_sets)) == ["a"] + ["b"] * 59
    assert outcomes(client.reserve(pod_group("g", *["8"] * 15), ignore_gang_markings=True)).count("PLACED") == 14


def test_a_gang_is_told_of_room_in_one_flavor_and_of_quota_in_another(cluster):
    client = cluster(*pool("a", cpu="3"), *pool("b"), *a_queue("team", group(a=9, b=3)))
    response = client.allocate(pod_group("g", "2", "2"))
    assert funnel(response.decisions[0]) == [
        ("GANG", 0),
        ("INSUFFICIENT_RESOURCE", 1),
        ("NODE_SELECTOR", 1),
        ("QUOTA", 0),
    ]
    assert "too little quota of cpu in flavor b: wants 4, 3 is free" in response.gangs[0].message


def test_a_gang_with_too_many_choices_of_flavors_is_undecided(cluster):
    client = cluster(*pool("a"), *pool("b"), *a_queue("team", group(a=4, b=4)))
    pods = [queued(f"p{n}", f"{1000 + n}m") for n in range(9)]
    assert set(outcomes(client.allocate(pods[:8], gang=True))) == {"UNSCHEDULABLE"}
    assert set(outcomes(client.allocate(pods, gang=True))) == {"UNDECIDED"}


def test_an_earlier_pod_set_gives_way_if_a_later_one_has_only_its_flavor(cluster):
    client = cluster(*pool("a"), *pool("b"), *a_queue("team", group(a=2, b=2)))
    pods = [queued("any", "2"), queued("only-a", "2", nodeSelector={"pool": "a"})]
    assert pools(client.reserve(pods, gang=True)) == ["b", "a"]


def test_a_replacement_joins_the_flavor_of_its_pod_set(cluster):
    first, _ = pod_group("g", "1", "1", nodeName="b-0")
    client = cluster(*pool("a"), *pool("b"), *a_queue("team", group(a=9, b=2)), first)
    assert nodes(client.allocate(pod_group("g", "1", "1")[1])) == ["b-0"]


def test_optional_members_get_what_quota_is_left(cluster):
    client = cluster(*pool("a"), *pool("b"), *a_queue("team", group(a=2, b=3)))
    response = client.reserve([queued(f"p{n}") for n in range(5)], gang=True, min_count=2)
    assert pools(response) == ["b", "b", "b", "", ""]
    assert funnel(response.decisions[4]) == [("QUOTA", 0)]


def gpu_cluster(cluster, quota, *slices):
    objects = [*pool("a"), a_class(extendedResourceName=GPU), *a_queue("team", group(GPU, a=quota))]
    return cluster(*objects, *slices)


def claiming(name, *requests):
    return [a_claim(name, *requests), queued(name, "0", claims=[name])]


def test_devices_count_by_class_and_a_shared_claim_once(cluster):
    client = gpu_cluster(cluster, 3, a_slice("a-0", gpus(8)), a_class("other"), a_template("one"))
    sharing = [a_claim("shared", a_request(count=2)), *(queued(f"s{n}", "0", claims=["shared"]) for n in range(3))]
    assert outcomes(client.reserve(sharing[:3], gang=True)) == ["PLACED"] * 2
    assert outcomes(client.reserve([sharing[0], sharing[3]])) == ["PLACED"]
    assert (fits(client, *claiming("p")), fits(client, queued("p", "0", resources={GPU: 1}))) == (True, True)
    assert "wants 2, 1 is free" in refusal(client, queued("p", "0", resources={GPU: 2}))
    assert "wants 6, 1 is free" in refusal(client, *claiming("p", a_request(count=6)))
    other = claiming("p", a_request(device_class="other"))
    assert "no quota for deviceclass.resource.kubernetes.io/other" in refusal(client, *other)
    client.apply(queued("p", "0", nodeName="a-0", uid="uid-p", **from_template("one")))
    assert fits(client, *claiming("q"))
    client.apply(made_for("p", allocated("a-0", "gpu-7")))
    assert not fits(client, *claiming("q"))


def test_a_share_counts_as_its_part_of_the_device(cluster):
    devices = [a_device(f"gpu-{n}", {"memory": "100Gi"}, {"allowMultipleAllocations": True}) for n in range(4)]
    client = gpu_cluster(cluster, 1, a_slice("a-0", devices))

    def share(name, size):
        return claiming(name, a_request(capacity={"requests": {"memory": size}}))

    both = client.allocate([*share("p", "60Gi"), *share("q", "60Gi")], gang=True)
    assert outcomes(both) == ["UNSCHEDULABLE"] * 2
    assert "wants 1.2, 1 is free" in both.decisions[0].message
    response = client.reserve([*share("p", "60Gi"), *share("q", "60Gi"), *share("r", "40Gi")])
    assert nodes(response) == ["a-0", "", "a-0"]
    assert funnel(response.decisions[1]) == [("QUOTA", 1)]
    assert "wants 0.6, 0.4 is free" in response.decisions[1].message


def test_a_partition_counts_as_its_part_of_the_device(cluster):
    def counters(memory, *slots):
        return {"memory": {"value": memory}, **{f"slice-{n}": {"value": "1"} for n in slots}}

    parts = [
        a_device(f"part-{n}", fields={"consumesCounters": [{"counterSet": "gpu", "counters": counters("10Gi", n)}]})
        for n in range(4)
    ]
    shared = [{"name": "gpu", "counters": counters("40Gi", 0, 1, 2, 3)}]
    slices = [a_slice("a-0", parts, slices=2), a_slice("a-0", [], name="counters", slices=2, sharedCounters=shared)]
    client = gpu_cluster(cluster, "750m", *slices)
    assert nodes(client.reserve([each for n in range(4) for each in claiming(f"p{n}")])) == ["a-0"] * 3 + [""]


def test_a_pod_that_kueue_admitted_is_charged_but_not_refused(api):
    pod = a_pod("p", "3", "0")
    pod["metadata"]["ownerReferences"] = a_workload("Job")["metadata"]["ownerReferences"]
    api.apply([*pool("a"), *a_queue("team", group(a=2)), a_workload("Job", admitted="False")])
    refused = api.reserve(pod)
    assert nodes(refused) == [""]
    api.apply(a_workload("Job"))
    assert api.recheck(refused, [REASON_CODE_QUOTA]).may_fit
    assert nodes(api.reserve(pod)) == ["a-0"]
    assert "3 by default/p" in refusal(api, queued("stranger", annotations={KUEUE + "workload": "w"}))


@pytest.mark.parametrize("options", [{}, {"gang": True, "min_count": 1}])
def test_an_annotation_admits_no_more_pods_than_the_workload_has(cluster, options):
    client = cluster(*pool("a"), *a_queue("team", group(a=0)), a_workload("JobSet"))
    pods = [a_pod(f"p{n}", "1", "0", annotations={KUEUE + "workload": "w"}) for n in range(3)]
    assert nodes(client.reserve(pods, **options)) == ["a-0", "a-0", ""]


def test_an_owner_reference_admits_no_more_pods_than_the_workload_has(cluster):
    client = cluster(*pool("a"), *a_queue("team", group(a=0)), a_workload("Job"))
    pods = [a_pod(f"p{n}", "1", "0") for n in range(3)]
    for pod in pods:
        pod["metadata"]["ownerReferences"] = a_workload("Job")["metadata"]["ownerReferences"]
    assert nodes(client.reserve(pods)) == ["a-0", "a-0", ""]


@pytest.mark.parametrize(
    ("devices", "quota", "expected"),
    [
        ([["100Gi"] * 2, ["400Gi"] * 2], "500m", ["a-1", "a-1"]),
        ([["400Gi"] * 2, ["100Gi"] * 2], "500m", ["a-0", "a-0"]),
        ([["100Gi"] * 2, ["400Gi"] * 2], "299m", "UNSCHEDULABLE"),
        ([["100Gi"] * 2, ["100Gi"] * 2], "1", "UNSCHEDULABLE"),
        ([["60Gi"] * 2, ["100Gi"]], "1500m", "UNDECIDED"),
    ],
)
def test_a_gang_goes_where_its_shares_cost_less_and_is_refused_only_with_proof(cluster, devices, quota, expected):
    shared = {"allowMultipleAllocations": True}
    slices = [
        a_slice(f"a-{node}", [a_device(f"gpu-{n}", {"memory": size}, shared) for n, size in enumerate(sizes)])
        for node, sizes in enumerate(devices)
    ]
    client = cluster(*pool("a", 2), a_class(extendedResourceName=GPU), *a_queue("team", group(GPU, a=quota)), *slices)
    share = a_request(capacity={"requests": {"memory": "60Gi"}})
    gang = [each for name in "pq" for each in (a_claim(name, share), queued(name, "0", claims=[name]))]
    response = client.allocate(gang, gang=True)
    assert nodes(response) == expected or outcomes(response) == [expected] * 2


def test_a_mirror_enforces_queues_only_when_told_to(cluster):
    client = cluster(*pool("a"), *a_queue("team", group(a=1)))
    kinds = [kind.kind for kind in QUEUE_KINDS]
    client.configure(mirror=MirrorSettings(enabled=True, kinds=kinds))
    assert fits(client, queued("p", "2"))
    client.configure(mirror=MirrorSettings(enabled=True, kinds=kinds, enforce_queues=True))
    assert client.describe().mirror.enforce_queues
    assert (fits(client, queued("p", "1")), fits(client, queued("p", "2"))) == (True, False)
    client.configure(mirror=MirrorSettings(enabled=True, kinds=kinds[:-1], enforce_queues=True))
    assert "Workload.kueue.x-k8s.io is not mirrored" in refusal(client, queued("p"))
