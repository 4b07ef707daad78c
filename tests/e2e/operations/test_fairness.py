"""What one caller does with its calls must not keep others out."""

import json
import queue
import threading
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest

from moorage.v1.cluster_pb2 import ApplyRequest, HeartbeatRequest
from moorage.v1.placement_pb2 import ConfirmRequest, ReleaseRequest, RenewRequest
from moorage.v1.snapshot_pb2 import SnapshotRequest
from moorage_server.commit.timer import Timer
from tests.e2e.operations.helpers import Api, manifests, refusal, status
from tests.support.objects import a_node, a_pod
from tests.support.servers import wait_until
from tests.support.workers import running_worker

APPLY = "/moorage.v1.ClusterService/Apply"
SYNC = "/moorage.v1.ClusterService/Sync"
CHECK = "/grpc.health.v1.Health/Check"


@pytest.fixture
def worker():
    with running_worker(max_requests=2, max_streams=2, max_message_mib=2) as worker:
        yield worker


@pytest.fixture
def api(worker):
    with Api(worker.address) as api:
        api.apply(a_node("n"))
        yield api


@contextmanager
def silent_calls(address, path, count):
    """Yields the calls, and a function that makes one of them send a message at last."""
    messages = queue.SimpleQueue()
    with Api(address) as other:
        calls = [other.channel.stream_unary(path).future(iter(messages.get, None)) for _ in range(count)]
        try:
            # The calls of a method are accepted in order, so this one is answered after the others are open.
            status(other.channel.unary_unary(path), b"\xff", timeout=60)
            yield calls, messages.put
        finally:
            for _ in calls:
                messages.put(None)


def blocked(worker, cluster):
    return worker.clusters.get(cluster).queue.exclusively(Timer())


@pytest.mark.parametrize("path", [APPLY, SYNC, CHECK])
def test_silent_calls_take_no_slot_and_no_thread(worker, api, path):
    with silent_calls(worker.address, path, 40) as (calls, _):
        assert (status(api.reserve, a_pod("p")), api.health()) == ("OK", "SERVING")
        assert api.watch().cancel()
        assert not any(call.done() for call in calls)
        assert len([thread for thread in worker.middleware.threads._threads if thread.is_alive()]) < 4


def test_too_many_silent_calls_cost_only_the_connection_that_has_the_most(worker, api):
    with (
        silent_calls(worker.address, APPLY, 1) as ((slow,), send),
        silent_calls(worker.address, APPLY, 300) as (flood, _),
    ):
        wait_until(flood[0].done)
        assert flood[0].code().name == "RESOURCE_EXHAUSTED"
        assert "have not sent their request" in flood[0].details()
        assert status(api.describe) == "OK"
        send(ApplyRequest(manifests=manifests(a_node("late"))).SerializeToString())
        assert slow.code().name == "OK"


def test_lease_calls_health_and_streams_go_on_while_large_requests_take_every_slot(worker, api):
    held = api.reserve(a_pod("p")).reservation_id
    large = ApplyRequest(cluster="busy", manifests=manifests(json.dumps(a_node("n")) + " " * (3 << 19)))
    with blocked(worker, "busy"):
        calls = [api.clusters.Apply.future(large) for _ in range(2)]
        wait_until(lambda: worker.middleware.requests.in_progress == 2)
        assert refusal(api.describe) == (
            "RESOURCE_EXHAUSTED",
            "this worker is serving its limit of 2 requests; nothing was done, so try again",
        )
        api.placement.Renew(RenewRequest(reservation_id=held))
        api.placement.Confirm(ConfirmRequest(reservation_id=held))
        api.placement.Release(ReleaseRequest(reservation_id=held))
        api.clusters.Heartbeat(HeartbeatRequest())
        assert api.health() == "SERVING"
        assert api.watch().cancel()
    assert [call.code().name for call in calls] == ["OK", "OK"]


def test_snapshots_that_have_not_ended_take_no_request_slot(worker, api):
    with blocked(worker, "busy"):
        snapshots = [api.clusters.Snapshot(SnapshotRequest(cluster="busy")) for _ in range(2)]
        wait_until(lambda: worker.middleware.snapshots.in_progress == 2)
        assert status(api.describe) == "OK"
        assert [each.cancel() for each in snapshots] == [True, True]


def test_a_short_call_is_served_by_the_polling_thread_and_stalls_nobody_if_it_blocks(worker, api, monkeypatch):
    threads, release = queue.SimpleQueue(), threading.Event()

    def stuck():
        threads.put(threading.current_thread().name)
        release.wait()
        return []

    monkeypatch.setattr(worker.clusters.store, "clusters", stuck)
    # Several rounds, so that each of the two threads takes over from the other.
    for _ in range(3):
        release.clear()
        call = api.channel.unary_unary("/moorage.v1.ClusterService/ListClusters").future(b"")
        assert threads.get(timeout=60) == "grpc"
        assert (api.health(), status(api.describe), call.done()) == ("SERVING", "OK", False)
        release.set()
        assert call.code().name == "OK"
        wait_until(lambda: not worker._server._working)


def test_health_watches_that_have_ended_are_forgotten(worker, api):
    watches = [api.health_service.Watch(HealthCheckRequest(service=name)) for name in ("", "", "other")]
    assert [next(watch).status for watch in watches] == [1, 1, 3]
    wait_until(lambda: len(worker.health._idle_watches) == 2)
    for watch in watches:
        watch.cancel()
    wait_until(lambda: not worker.health._idle_watches)


def test_a_compressed_request_is_read_and_limited_by_its_real_size(api):
    def apply(padding):
        request = ApplyRequest(manifests=manifests(json.dumps(a_node("zipped")) + " " * padding))
        return api.clusters.Apply(request, compression=grpc.Compression.Gzip)

    assert apply(1 << 19).written == 1
    assert status(apply, 3 << 20) == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize(
    ("path", "message", "want"),
    [("/moorage.v1.ClusterService/Other", b"", "UNIMPLEMENTED"), (CHECK, b"\xff", "INVALID_ARGUMENT")],
)
def test_a_call_that_makes_no_sense_is_answered(api, path, message, want):
    assert status(api.channel.unary_unary(path), message, timeout=60) == want
