"""Each limit, against one worker process whose memory and CPU time are capped."""

import json
import queue
import resource
import sys
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from google.protobuf.struct_pb2 import Struct

from moorage.v1 import cluster_pb2, decision_pb2
from moorage.v1.placement_pb2 import AllocateRequest
from moorage_server.model.errors import InvalidInput
from moorage_server.placement.timing import Timer
from moorage_server.rpc.statuses import LONGEST_DETAILS, status_of
from tests.operations.helpers import Api, Scraper, logged, manifests, refusal, slow_cluster, slow_demand, status
from tests.support.objects import a_claim, a_node, a_pod, a_request, a_slice, gpus, manifest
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
        wait_until(lambda: not worker.scrape("moorage_calls_in_progress"), "every place to be given back")
        assert connected.health() == "SERVING"
    assert not logged(worker, "unexpectedly")


def junk(value):
    """An object of a kind that is not stored, around some text."""
    return f'{{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {{"name": "a"}}, "data": {value}}}'


def aliases(levels, first="x"):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(levels)]
    return "\n".join(["apiVersion: v1", "kind: ConfigMap", "metadata: {name: a}", f"a0: &a0 {first}", *lines])


def deployment(replicas):
    template = {"metadata": {"labels": {"app": "a"}}, "spec": a_pod("p")["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    return manifest("apps/v1", "Deployment", "d", spec=spec)


def selecting(expression):
    return [a_pod("p", claims=["c"]), a_claim("c", a_request("gpu", 1, expression))]


TOO_MUCH = {
    "text in all": (lambda: ["x" * (33 * MIB), "x" * (31 * MIB + 1)], "more than 64 MiB"),
    "values in one manifest": (lambda: [junk(f"[{'[],' * 20_000_000}0]")], "more than 4,000,000 opening brackets"),
    "values in all": (lambda: [junk(f"[{'[],' * 1_000_000}0]")] * 20, "more than 4,000,000 opening brackets"),
    "manifests": (lambda: [""] * 250_001, "more than 250,000 manifests"),
    "objects": (lambda: ["\n".join(['{"apiVersion":"v1","kind":"X"}'] * 250_001)], "more than 250,000 objects"),
    "one object": (lambda: [a_node("n", labels={f"l{n}": "x" * 60 for n in range(50_000)})], "3,145,728"),
    "nesting of JSON": (lambda: [junk("[" * 100_000 + "]" * 100_000)], "more than 100 levels"),
    "nesting of YAML": (lambda: ["a: " + "[" * 100_000 + "]" * 100_000], "more than 100 levels"),
    "aliases in one manifest": (lambda: [aliases(30)], "aliases expand to more than 1,000,000 values"),
    "aliased values in all": (lambda: [aliases(5)] * 5000, "the request's YAML aliases expand"),
    "aliased text in all": (lambda: [aliases(3, "x" * 50_000)] * 100, "the request's YAML aliases expand"),
    "quantity": (lambda: [a_node("n", cpu="1e999999999")], "exponent"),
    "devices in a slice": (lambda: [a_slice("n", gpus(129))], "128"),
    "annotations": (lambda: [a_node("n", annotations={"a": "x" * 300_000})], "262,144"),
}
TOO_MUCH_DEMANDED = {
    "replicas": ([deployment(2**31 - 1)], "10,000"),
    "requests in a claim": ([a_pod("p"), a_claim("c", *(a_request(f"r{n}") for n in range(33)))], "32"),
    "selector length": (selecting("true && " * 2000 + "true"), "10,240"),
    "selector cost": (selecting("lists.range(9999).all(a, lists.range(9999).all(b, a != b))"), "cost is over"),
    "selector nesting": (selecting("(" * 2000 + "true" + ")" * 2000), "nested too deeply"),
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


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"owner": "x" * 513}, "512"), ({"ttl": {"seconds": 86_401}}, "86400"), ({"cluster": "x" * 254}, "253")],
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


def test_requests_over_the_limit_are_refused_while_health_and_streams_go_on(worker, api):
    silence = queue.SimpleQueue()
    calls = [api.channel.stream_unary(APPLY).future(iter(silence.get, None)) for _ in range(REQUESTS)]
    wait_until(lambda: worker.scrape("moorage_calls_in_progress", kind="requests") == REQUESTS)
    flood = [api.start_reserving(a_pod("p")) for _ in range(200)]
    assert {call.code().name for call in flood} == {"RESOURCE_EXHAUSTED"}
    assert api.health() == "SERVING"
    assert api.watch().cancel()
    for call in calls:
        call.cancel()
        silence.put(None)


def test_large_messages_share_a_limited_room():
    page = {"manifests": manifests(junk(json.dumps("x" * (3 * MIB // 2))))}
    with running_worker(max_message_mib=2) as worker, Api(worker.address) as api, ExitStack() as held:
        sync, send = api.sync()
        for _ in range(5):
            send(page=page)
            next(sync)
        sync.cancel()
        wait_until(lambda: not worker.edge.streams.taken)
        request = cluster_pb2.ApplyRequest(**page)
        held.enter_context(worker.clusters.get("").quick.exclusively(Timer()))
        calls = [api.clusters.Apply.future(request) for _ in range(3)]
        (refused,) = wait_until(lambda: [call for call in calls if call.done()])
        assert (refused.code().name, api.list_clusters()) == ("RESOURCE_EXHAUSTED", ["default"])
        assert "4 MiB of large requests" in refused.details()
        held.close()
        assert sorted(call.code().name for call in calls) == ["OK", "OK", "RESOURCE_EXHAUSTED"]
        assert status(api.clusters.Apply, request) == "OK"


def test_slow_searches_stall_nobody_cannot_take_every_place_and_stop_when_cancelled(worker, api):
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
    assert LONGEST_DETAILS - 30 < len(quote(details, safe=printable)) <= LONGEST_DETAILS
    assert details.startswith("field: ")
    assert details.endswith("; the fix")
