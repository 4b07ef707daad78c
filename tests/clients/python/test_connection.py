import asyncio
import signal
import socket
from concurrent.futures import CancelledError, ThreadPoolExecutor

import grpc
import pytest

import moorage
from moorage._call_state import WatchCursor
from moorage.v1.cluster_pb2 import Event, WatchResponse
from moorage.v1.common_pb2 import ObjectRef, Position
from tests.clients.python.proxy import FaultyProxy
from tests.support.certificates import Certificates
from tests.support.objects import a_node, a_pod
from tests.support.processes import free_port, wait_until
from tests.support.workers import WorkerProcess, running_worker

Code = grpc.StatusCode


def test_a_reserve_whose_reply_is_lost_holds_one_place_not_two(connect, worker, proxy, direct):
    with FaultyProxy(worker.address) as other:
        proxy.lose_reply("Reserve")
        other.lose_reply("Reserve")
        answer = connect([proxy.address, other.address]).reserve(a_pod("a"))
        assert len(proxy.calls + other.calls) == 3
    assert [each.id for each in direct.list_reservations()] == [answer.reservation_id]


def test_a_reserve_that_never_gets_its_reply_gives_the_id_to_ask_again_with(client, proxy, direct):
    proxy.lose_reply("Reserve", times=3)
    with pytest.raises(moorage.Unavailable) as caught:
        client.reserve(a_pod("a"))
    again = client.reserve(a_pod("a"), request_id=caught.value.request_id)
    assert [each.id for each in direct.list_reservations()] == [again.reservation_id]


@pytest.mark.parametrize(
    ("code", "kind", "tries"),
    [
        (Code.UNAVAILABLE, moorage.Unavailable, 3),
        (Code.ABORTED, moorage.Aborted, 3),
        (Code.DEADLINE_EXCEEDED, moorage.DeadlineExceeded, 1),
        (Code.RESOURCE_EXHAUSTED, moorage.ResourceExhausted, 1),
        (Code.UNAUTHENTICATED, moorage.Unauthenticated, 1),
        (Code.PERMISSION_DENIED, moorage.PermissionDenied, 1),
        (Code.INTERNAL, moorage.MoorageError, 1),
    ],
)
def test_only_transient_failures_are_retried(client, proxy, code, kind, tries):
    proxy.refuse("Describe", code, times=9)
    with pytest.raises(kind) as caught:
        client.describe()
    assert (type(caught.value), caught.value.status, len(proxy.calls)) == (kind, code.name, tries)


def test_a_call_to_a_server_that_never_answers_ends_at_its_deadline(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(moorage.DeadlineExceeded):
        connect(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.1).describe()


def test_calls_rotate_and_avoid_dead_and_unhealthy_workers(connect, worker, proxy, tmp_path):
    with FaultyProxy(worker.address) as other:
        client = connect(f"{proxy.address}, localhost:{other.port},unix:{tmp_path}/dead", retries=0)
        for _ in range(6):
            client.describe()
        assert proxy.calls
        assert other.calls
        other.report_unhealthy()

        def avoided():
            before = len(other.calls)
            for _ in range(3):
                client.describe()
            return len(other.calls) == before

        wait_until(avoided, seconds=10)


def test_mutual_tls_and_a_token(connect, worker, tmp_path):
    files = Certificates(tmp_path)
    with FaultyProxy(worker.address, files) as secure:
        full = {"ca": files.ca, "cert": files.client_cert, "key": files.client_key}
        connect(secure.address, tls=moorage.Tls(**full), token="s3cret").describe()
        assert secure.metadata["authorization"] == "Bearer s3cret"
        for wrong in (None, moorage.Tls(), moorage.Tls(ca=files.ca), moorage.Tls(**full, server_name="other")):
            with pytest.raises(moorage.Unavailable):
                connect(secure.address, tls=wrong, retries=0).describe()


BAD_SETTINGS = {
    "no port": ({"address": "localhost"}, "write HOST:PORT"),
    "a URL with a password": ({"address": "http://me:s3cret@localhost:1"}, "write HOST:PORT"),
    "port out of range": ({"address": "localhost:70000"}, "write HOST:PORT"),
    "no addresses": ({"address": []}, "write HOST:PORT"),
    "token": ({"token": "s3cret\n"}, "line break"),
    "timeout": ({"timeout": 0}, "out of range"),
    "half a pair": ({"tls": moorage.Tls(cert=b"-----BEGIN")}, "give both"),
    "not PEM": ({"tls": moorage.Tls(ca=b"s3cret")}, "not PEM"),
}


@pytest.mark.parametrize(("settings", "message"), BAD_SETTINGS.values(), ids=BAD_SETTINGS.keys())
def test_a_bad_setting_is_refused_without_showing_a_secret(settings, message):
    with pytest.raises(moorage.InvalidArgument, match=message) as caught:
        moorage.Client(**settings)
    assert "s3cret" not in str(caught.value)


def test_a_closed_client_says_so_also_in_the_middle_of_its_retries(connect, proxy):
    client = connect(proxy.address, retries=50)
    proxy.refuse("Describe", times=50)
    with ThreadPoolExecutor(1) as pool:
        retrying = pool.submit(client.describe)
        wait_until(lambda: len(proxy.calls) > 1)
        client.close()
        assert isinstance(retrying.exception(), moorage.MoorageError | CancelledError)
    with pytest.raises(moorage.MoorageError, match="closed"):
        client.describe()


def test_a_watch_resumes_without_gap_or_repeat_however_often_it_is_cut(client, proxy, direct):
    proxy.lose_reply("Watch", after=1, times=5)
    commits = client.watch()
    start = next(commits)
    for index in range(6):
        direct.apply(a_node(f"new{index}"))
    seen = [next(commits) for _ in range(6)]
    assert [each.revision for each in seen] == list(range(start.revision + 1, start.revision + 7))
    assert [each.events[0].applied.name for each in seen] == [f"new{index}" for index in range(6)]
    assert proxy.calls.count("Watch") == 6
    client.close()
    assert list(commits) == []


def test_a_watch_outlives_its_worker(connect, tmp_path):
    store, address = f"sqlite:///{tmp_path}/store.db", f"127.0.0.1:{free_port()}"
    with running_worker(store, listen=address) as first:
        client = connect(first.address, retries=20)
        commits = client.watch(client.apply(a_node("n0")))
        client.apply(a_node("n1"))
        assert next(commits).events[0].applied.name == "n1"
    with running_worker(store, listen=first.address):
        client.apply(a_node("n2"))
        assert next(commits).events[0].applied.name == "n2"
        client.close()


def test_a_watch_from_a_lost_position_fails(client):
    with pytest.raises(moorage.OutOfRange):
        next(client.watch(Position(revision=1, history="0123456789abcdef")))


def test_a_watch_gives_up_after_failures_in_a_row(client, proxy):
    proxy.refuse("Watch", times=9)
    with pytest.raises(moorage.Unavailable):
        next(client.watch())
    assert proxy.calls == ["Watch"] * 3


def test_half_a_commit_is_dropped_when_the_stream_is_opened_again(direct):
    def part(name, partial):
        return WatchResponse(revision=7, events=[Event(applied=ObjectRef(name=name))], partial=partial)

    cursor = WatchCursor(None, direct._attempts)
    assert cursor.add_part(part("a", True)) is None
    cursor.open().cancel()
    assert cursor.add_part(part("a", True)) is None
    whole = cursor.add_part(part("b", False))
    assert ([each.applied.name for each in whole.events], whole.partial) == (["a", "b"], False)


@pytest.mark.slow
def test_a_call_to_a_frozen_worker_fails_long_before_its_deadline():
    with WorkerProcess("memory") as worker, moorage.Client(worker.address, timeout=30, retries=0) as client:
        client.describe()
        worker.popen.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(moorage.Unavailable):
                client.describe()
        finally:
            worker.popen.send_signal(signal.SIGCONT)


def test_an_asyncio_sync_that_is_refused_while_it_writes_gives_the_servers_reason():
    async def refusal(client):
        with pytest.raises(moorage.Unavailable, match="shutting down"):
            async with client.sync("Node"):
                pass

    async def main(address):
        async with moorage.AsyncClient(address, retries=0) as client:
            for _ in range(20):
                await refusal(client)

    with running_worker() as worker:
        worker.middleware.refuse_new_calls()
        asyncio.run(main(worker.address))
