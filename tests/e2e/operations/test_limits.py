"""Each limit, against one worker process whose memory and CPU time are capped."""

import json
import resource
import sys
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from google.protobuf.struct_pb2 import Struct

from moorage.v1 import cluster_pb2, decision_pb2, planning_pb2_grpc
from moorage.v1.headroom_pb2 import HeadroomRequest
from moorage.v1.placement_pb2 import AllocateRequest, ListReservationsRequest
from moorage.v1.scale_up_pb2 import ScaleUpRequest
from moorage_server.commit.timer import Timer
from moorage_server.model.errors import InvalidInput
from moorage_server.plugins import group_resources
from moorage_server.rpc.middleware.statuses import MAX_DETAILS_BYTES, status_of
from tests.e2e.operations.helpers import Api, Scraper, logged, manifests, refusal, slow_cluster, slow_demand, status
from tests.support.objects import a_claim, a_device, a_node, a_pod, a_request, a_slice, allocated, gpus, manifest
from tests.support.servers import HOST, free_port, wait_until
from tests.support.workers import WorkerProcess, running_worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap another process")

MIB = 1 << 20
REQUESTS, STREAMS = 8, 4
APPLY = "/moorage.v1.ClusterService/Apply"


@pytest.fixture(scope="module")
def worker():
    metrics = f"{HOST}:{free_port()}"
    flags = f"--max-requests={REQUESTS} --max-streams={STREAMS} --search-time=1m --metrics-listen={metrics}".split()
    # Each arena reserves address space that it never uses.
    with WorkerProcess("memory", *flags, env={"MALLOC_ARENA_MAX": "2"}) as process:
        resource.prlimit(process.popen.pid, resource.RLIMIT_AS, (1536 * MIB,) * 2)
        resource.prlimit(process.popen.pid, resource.RLIMIT_CPU, (40,) * 2)
        process.scrape = Scraper(metrics)
        with Api(process.address) as api:
            api.apply(*slow_cluster(), cluster="slow")
        yield process


@pytest.fixture
def api(worker):
    with Api(worker.address) as connected:
        yield connected
        wait_until(lambda: not worker.scrape("moorage_calls_in_progress"), "every slot to be released")
        assert connected.health() == "SERVING"
    assert not logged(worker, "unexpectedly")


def config_map(value):
    """An object of a kind that is not stored, around some text."""
    return f'{{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {{"name": "a"}}, "data": {value}}}'


def aliases(levels, first="x"):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(levels)]
    return "\n".join(["apiVersion: v1", "kind: ConfigMap", "metadata: {name: a}", f"a0: &a0 {first}", *lines])


def deployment(replicas, **pod_spec):
    template = {"metadata": {"labels": {"app": "a"}}, "spec": a_pod("p", **pod_spec)["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    return manifest("apps/v1", "Deployment", "d", spec=spec)


def selecting(expression):
    return [a_pod("p", claims=["c"]), a_claim("c", a_request("gpu", 1, expression))]


def numbered(count, value):
    return {f"a{index}": value for index in range(count)}


def named(count, **fields):
    return [{"name": f"a{index}", **fields} for index in range(count)]


def device_with(**fields):
    return [a_slice("n", [a_device("d", fields=fields)])]


def counter_sets(sets, counters):
    return [a_slice("n", [], sharedCounters=named(sets, counters=numbered(counters, {"value": "1"})))]


def group_info(**info):
    return {group_resources.ANNOTATION: json.dumps(info)}


def cards(count, within=""):
    return {f"resource/group/{within}gpu/{index}/cards": 1 for index in range(count)}


def stateful_set(replicas, volumes):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    workload = {**deployment(replicas), "kind": "StatefulSet"}
    workload["spec"]["volumeClaimTemplates"] = [{"metadata": each, "spec": claim} for each in named(volumes)]
    return workload


def scale_up(api, *pods, templates=1, **fields):
    described = named(templates, manifests=manifests(a_node("n")), **fields)
    request = ScaleUpRequest(demand={"manifests": manifests(*pods)}, templates=described)
    return planning_pb2_grpc.PlanningServiceStub(api.channel).ScaleUp(request)


def list_objects(api, **fields):
    return api.clusters.ListObjects(cluster_pb2.ListObjectsRequest(kind="Pod", **fields))


OPAQUE = {"opaque": {"driver": "a.example.com", "parameters": {}}}
CONSUMERS = {**allocated("n", "d"), "reservedFor": named(257, resource="pods")}
TOO_MUCH = {
    "commas": (lambda: [config_map(f"[{'0,' * 4_000_001}0]")], "more than 4,000,000 commas"),
    "lines": (lambda: ["#\n" * 4_000_001], "more than 4,000,000 lines"),
    "list entries": (lambda: ["- " * 4_000_001], "more than 4,000,000 list entries"),
    "text in all": (lambda: ["x" * (33 * MIB), "x" * (31 * MIB + 1)], "more than 64 MiB"),
    "values in one manifest": (
        lambda: [config_map(f"[{'[],' * 20_000_000}0]")],
        "more than 4,000,000 opening brackets",
    ),
    "values in all": (lambda: [config_map(f"[{'[],' * 1_000_000}0]")] * 20, "more than 4,000,000 opening brackets"),
    "manifests": (lambda: [""] * 250_001, "more than 250,000 manifests"),
    "objects": (lambda: ["\n".join(['{"apiVersion":"v1","kind":"X"}'] * 250_001)], "more than 250,000 objects"),
    "one object": (lambda: [a_node("n", labels={f"l{n}": "x" * 60 for n in range(50_000)})], "3,145,728"),
    "nesting of JSON": (lambda: [config_map("[" * 100_000 + "]" * 100_000)], "more than 100 levels"),
    "nesting of YAML": (lambda: ["a: " + "[" * 100_000 + "]" * 100_000], "more than 100 levels"),
    "aliases in one manifest": (lambda: [aliases(30)], "aliases expand to more than 1,000,000 values"),
    "aliased values in all": (lambda: [aliases(5)] * 5000, "the request's YAML aliases expand"),
    "aliased text in all": (lambda: [aliases(3, "x" * 50_000)] * 100, "the request's YAML aliases expand"),
    "quantity": (lambda: [a_node("n", cpu="1e999999999")], "exponent"),
    "devices in a slice": (lambda: [a_slice("n", gpus(129))], "128"),
    "annotations": (lambda: [a_node("n", annotations={"a": "x" * 300_000})], "262,144"),
    "characters in a quantity": (lambda: [a_node("n", cpu="1" * 257)], "256"),
    "constraints": (lambda: [a_claim("c", constraints=[{"matchAttribute": "a.com/a"}] * 33)], "has 33 entries"),
    "configurations": (lambda: [a_claim("c", config=[OPAQUE] * 33)], "has 33 entries"),
    "devices in a claim": (lambda: [a_claim("c", status=allocated("n", *numbered(33, 0)))], "has 33 entries"),
    "consumers": (lambda: [a_claim("c", status=CONSUMERS)], "has 257 entries"),
    "alternatives": (
        lambda: [a_claim("c", {"name": "r", "firstAvailable": named(9, deviceClassName="gpu")})],
        "has 9 entries",
    ),
    "selectors": (lambda: [a_claim("c", a_request("r", 1, *["true"] * 33))], "has 33 entries"),
    "tolerations": (lambda: [a_claim("c", a_request(tolerations=[{"operator": "Exists"}] * 17))], "has 17 entries"),
    "counter sets": (lambda: counter_sets(33, 1), "sharedCounters: has 33 entries"),
    "counters": (lambda: counter_sets(1, 33), "counters: has 33 entries"),
    "attributes": (lambda: device_with(attributes=numbered(33, {"int": 1})), "has 33 attributes and capacities"),
    "attribute values": (lambda: device_with(attributes={"a": {"ints": [1] * 65}}), "has 65 values"),
    "characters in a value": (lambda: device_with(attributes={"a": {"string": "x" * 65}}), "has 65 bytes"),
    "device taints": (lambda: device_with(taints=[{"key": "a", "effect": "NoSchedule"}] * 17), "has 17 entries"),
    "group resources": (lambda: [a_node("n", annotations=group_info(allocatable=cards(4097)))], "at most 4,096"),
    "group levels": (lambda: [a_node("n", annotations=group_info(allocatable=cards(1, "a/0/" * 8)))], "at most 8 deep"),
}
TOO_MUCH_DEMANDED = {
    "replicas": ([deployment(2**31 - 1)], "10,000"),
    "requests in a claim": ([a_pod("p"), a_claim("c", *(a_request(f"r{n}") for n in range(33)))], "32"),
    "selector length": (selecting("true && " * 2000 + "true"), "10,240"),
    "selector cost": (selecting("lists.range(9999).all(a, lists.range(9999).all(b, a != b))"), "cost is over"),
    "selector nesting": (selecting("(" * 2000 + "true" + ")" * 2000), "nested too deeply"),
    "volume claims of workloads": ([stateful_set(10_000, 6)], "50,000"),
    "expansion of workloads": ([deployment(10_000, nodeSelector=numbered(500, "x" * 60))], "134,217,728"),
    "group requests": (
        [a_pod("p", annotations=group_info(runningcontainer={"main": {"requests": cards(1025)}}))],
        "at most 1,024",
    ),
}
TOO_MUCH_ASKED = {
    "a page of objects": (lambda api: list_objects(api, page_size=5001), "at most 5000"),
    "a page of reservations": (
        lambda api: api.placement.ListReservations(ListReservationsRequest(page_size=1001)),
        "at most 1000",
    ),
    "a label selector": (lambda api: list_objects(api, label_selector="a," * 8193), "16,384"),
    "references": (
        lambda api: api.clusters.Delete(cluster_pb2.DeleteRequest(objects=[{}] * 250_001)),
        "more than 250,000",
    ),
    "templates": (lambda api: scale_up(api, a_pod("p"), templates=257), "from 1 to 256"),
    "templates by kinds of pod": (
        lambda api: scale_up(api, *(a_pod(f"p{n}", f"{n + 1}m") for n in range(1000)), templates=251),
        "250,000 pairs",
    ),
    "requirements": (lambda api: scale_up(api, a_pod("p"), requirements=[{}] * 101), "up to 100"),
    "values of a requirement": (
        lambda api: scale_up(api, a_pod("p"), requirements=[{"key": "a", "operator": "In", "values": ["a"] * 1001}]),
        "up to 1,000",
    ),
    "copies to count": (
        lambda api: planning_pb2_grpc.PlanningServiceStub(api.channel).Headroom(HeadroomRequest(limit=1_000_001)),
        "at most 1000000",
    ),
}


@pytest.mark.parametrize(("build", "words"), TOO_MUCH.values(), ids=TOO_MUCH.keys())
def test_an_apply_over_a_limit_is_refused_and_writes_nothing(api, build, words):
    code, details = refusal(api.apply, *build())
    assert code == "INVALID_ARGUMENT"
    assert words in details
    assert api.describe().revision == 0


@pytest.mark.parametrize(("objects", "words"), TOO_MUCH_DEMANDED.values(), ids=TOO_MUCH_DEMANDED.keys())
def test_a_demand_over_a_limit_is_refused(api, objects, words):
    code, details = refusal(api.allocate, *objects)
    assert code == "INVALID_ARGUMENT"
    assert words in details


@pytest.mark.parametrize(("ask", "words"), TOO_MUCH_ASKED.values(), ids=TOO_MUCH_ASKED.keys())
def test_a_question_over_a_limit_is_refused(api, ask, words):
    code, details = refusal(ask, api)
    assert code == "INVALID_ARGUMENT"
    assert words in details


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"owner": "x" * 513}, "512"),
        ({"request_id": "x" * 513}, "512"),
        ({"ttl": {"seconds": 86_401}}, "86400"),
        ({"cluster": "x" * 254}, "253"),
    ],
)
def test_a_name_or_a_lease_over_its_limit_is_refused(api, fields, words):
    code, details = refusal(api.reserve, a_pod("p"), **fields)
    assert code == "INVALID_ARGUMENT"
    assert words in details


def test_candidates_are_limited_by_how_many_could_be_listed(api):
    def ask(pods):
        demand = {"manifests": manifests(deployment(pods))}
        return api.placement.Allocate(AllocateRequest(cluster="wide", demand=demand, candidates=2**32 - 1))

    api.apply(*(a_node(f"n{number}") for number in range(300)), cluster="wide")
    assert len(ask(1).decisions[0].candidates) == 300
    assert refusal(ask, 1000)[1].endswith("could list 300,000 nodes; ask for at most 250,000 in all")


def test_structs_have_a_lower_limit_than_text(api):
    (values := Struct()).update({"a": [None] * 10_000})
    one = cluster_pb2.ApplyRequest(manifests=[{"object": values}]).SerializeToString()
    code, details = refusal(api.channel.unary_unary(APPLY), one * 450)
    assert (code, details) == (
        "INVALID_ARGUMENT",
        "manifests: the Structs take more than 16 MiB; use text, or send them in several requests",
    )


def test_a_message_over_the_limit_is_refused(api):
    code, details = refusal(api.apply, "x" * (65 * MIB))
    assert code == "RESOURCE_EXHAUSTED"
    assert str(65 * MIB) in details


@pytest.mark.parametrize(
    ("messages", "words"), [([], "sent no message"), ([b"\xff\xff"], "cannot be read as ApplyRequest")]
)
def test_a_call_without_a_proper_message_is_refused(api, messages, words):
    code, details = refusal(api.channel.stream_unary(APPLY), iter(messages))
    assert code == "INVALID_ARGUMENT"
    assert words in details


def test_streams_over_the_limit_are_refused_and_take_nothing_from_requests(api):
    streams = [api.watch() for _ in range(STREAMS - 1)] + [api.sync()[0]]
    assert refusal(api.watch) == (
        "RESOURCE_EXHAUSTED",
        "this worker is serving its limit of 4 streams; nothing was done, so try again",
    )
    assert (status(api.sync), api.health(), status(api.describe)) == ("RESOURCE_EXHAUSTED", "SERVING", "OK")
    for stream in streams:
        stream.cancel()


def test_large_messages_share_a_memory_limit():
    page = {"manifests": manifests(config_map(json.dumps("x" * (3 * MIB // 2))))}
    with running_worker(max_message_mib=2) as worker, Api(worker.address) as api, ExitStack() as held:
        sync, send = api.sync()
        for _ in range(5):
            send(page=page)
            next(sync)
        sync.cancel()
        wait_until(lambda: not worker.middleware.streams.in_progress)
        request = cluster_pb2.ApplyRequest(**page)
        held.enter_context(worker.clusters.get("").queue.exclusively(Timer()))
        calls = [api.clusters.Apply.future(request) for _ in range(3)]
        (refused,) = wait_until(lambda: [call for call in calls if call.done()])
        assert (refused.code().name, api.list_clusters()) == ("RESOURCE_EXHAUSTED", ["default"])
        assert "4 MiB of large requests" in refused.details()
        held.close()
        assert sorted(call.code().name for call in calls) == ["OK", "OK", "RESOURCE_EXHAUSTED"]
        assert status(api.clusters.Apply, request) == "OK"


def test_slow_searches_stall_nobody_cannot_take_every_slot_and_stop_when_cancelled(worker, api):
    searches = [api.start_reserving(*slow_demand(), cluster="slow") for _ in range(REQUESTS // 4 + 1)]
    (refused,) = wait_until(lambda: [search for search in searches if search.done()])
    assert refused.code().name == "RESOURCE_EXHAUSTED"
    assert "limit of slow requests" in refused.details()

    assert api.health() == "SERVING"
    assert api.reserve(a_pod("quick"), cluster="slow").decisions[0].node == "n"
    assert [search.cancel() for search in searches].count(True) == REQUESTS // 4
    wait_until(lambda: not worker.scrape("moorage_calls_in_progress"), seconds=5)
    assert worker.scrape("moorage_slow_requests_total") >= REQUESTS // 4
    assert worker.scrape("moorage_requests_total", method="Reserve", status="CANCELLED") == REQUESTS // 4


def test_a_deadline_stops_a_search_and_nothing_is_held(worker, api):
    before = api.describe("slow").revision
    search = api.start_reserving(*slow_demand(), cluster="slow", timeout=0.6)
    # On a busy machine the answer may come too late.
    if search.code().name != "DEADLINE_EXCEEDED":
        assert search.result().decisions[0].outcome == decision_pb2.OUTCOME_UNDECIDED
    wait_until(lambda: not worker.scrape("moorage_calls_in_progress"), seconds=5)
    assert api.describe("slow").revision == before


@pytest.mark.parametrize("letter", ["a", "%", "é", "\n", "\U0001f6a2", "\udc80"])
def test_details_fit_in_a_header_and_keep_their_subject_and_their_fix(letter):
    _, details = status_of(InvalidInput("field", letter * 20_000, "the fix"))
    printable = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
    assert MAX_DETAILS_BYTES - 30 < len(quote(details, safe=printable)) <= MAX_DETAILS_BYTES
    assert details.startswith("field: ")
    assert details.endswith("; the fix")
