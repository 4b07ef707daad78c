"""What is kept of reservations that have ended."""

import pytest

from moorage import Client, FailedPrecondition, InvalidArgument
from moorage.v1.placement_pb2 import ReleaseRequest
from moorage_server.state import timers
from tests.e2e.operations.helpers import Api
from tests.support.objects import a_node, a_pod
from tests.support.workers import running_worker


@pytest.fixture
def worker():
    with running_worker() as worker, Api(worker.address) as api:
        api.apply(a_node("n"))
        yield worker


def stored_reservations(worker):
    records = worker.clusters.store.load("default").records
    return {key.partition("/")[2]: value for key, (_, value) in records.items() if key.startswith("Reservation/")}


def test_only_the_newest_without_a_request_id_are_kept_and_all_with_one(worker, monkeypatch):
    monkeypatch.setattr(timers, "KEPT_WITHOUT_REQUEST_ID", 4)
    with Api(worker.address) as stock, Client(worker.address) as client:
        retried = client.reserve(a_pod("p"), request_id="r").reservation_id
        client.release(retried)
        ended = []
        for _ in range(30):
            ended.append(stock.reserve(a_pod("p")).reservation_id)
            stock.placement.Release(ReleaseRequest(reservation_id=ended[-1]))
            assert {retried, *ended[-4:]} <= stored_reservations(worker).keys() <= {retried, *ended[-9:]}

        with pytest.raises(FailedPrecondition, match="it was released"):
            client.confirm(ended[-1])
        with pytest.raises(FailedPrecondition, match="has been forgotten"):
            client.confirm(ended[0])
        with pytest.raises(FailedPrecondition, match="no longer stands: it was released"):
            client.reserve(a_pod("p"), request_id="r")
        with pytest.raises(InvalidArgument, match="used for a different demand"):
            client.reserve(a_pod("other"), request_id="r")


def test_the_record_of_an_ended_reservation_does_not_grow_with_its_pods(worker):
    with Client(worker.address) as client:
        for pods in (1, 20):
            demand = [a_pod(f"p{index}", "1m") for index in range(pods)] + [a_pod("refused", "999")] * (pods > 1)
            client.release(client.reserve(demand).reservation_id)
    (size,) = set(map(len, stored_reservations(worker).values()))
    assert size < 250
