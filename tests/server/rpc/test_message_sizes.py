"""Every page, and every part of a stream, reaches a client that has gRPC's default limit of 4 MiB."""

import pytest

from moorage import Client
from moorage.v1.cluster_pb2 import ListObjectsRequest
from moorage.v1.placement_pb2 import ListReservationsRequest
from moorage.v1.snapshot_pb2 import SnapshotRequest
from tests.e2e.operations.helpers import Api
from tests.support.objects import DRIVER, a_claim, a_class, a_device, a_node, a_pod, a_slice
from tests.support.workers import running_worker


@pytest.fixture(scope="module")
def address():
    with running_worker() as worker:
        yield worker.address


@pytest.fixture
def stock(address):
    with Api(address) as api:
        yield api


def pages(call, request):
    while True:
        yield (page := call(request))
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


@pytest.mark.slow
def test_large_objects_do_not_share_a_page_or_a_part(stock):
    for name, count in (("a", 3000), ("b", 6000), ("c", 9500)):
        labels = {f"{'.'.join(['d' * 60] * 4)}/l{index}": "v" * 63 for index in range(count)}
        stock.apply(a_node(name, labels=labels), cluster="objects")
    listed = pages(stock.clusters.ListObjects, ListObjectsRequest(cluster="objects", kind="Node"))
    assert [len(page.manifests) for page in listed] == [1, 1, 1]
    parts = stock.clusters.Snapshot(SnapshotRequest(cluster="objects"))
    assert [node.name for part in parts for node in part.nodes] == ["a", "b", "c"]


def test_reservations_are_paged_by_size_and_one_that_is_too_large_is_continued(address, stock):
    config = [{"opaque": {"driver": DRIVER, "parameters": {"text": "x" * 10_000}}}] * 30
    devices = [a_device(f"d{index}") for index in range(64)]
    with Client(address, cluster="holds") as client:
        client.apply([a_node("n", cpu="99"), a_class(), a_slice("n", devices)])
        made = {}
        for group, count in enumerate((7, 7, 16, 1)):
            names = [f"p{group}-{index}" for index in range(count)]
            demand = [obj for name in names for obj in (a_claim(name, config=config), a_pod(name, claims=[name]))]
            made[client.reserve(demand).reservation_id] = names

        listed = list(pages(stock.placement.ListReservations, ListReservationsRequest(cluster="holds")))
        parts = [each for page in listed for each in page.reservations]
        assert [hold.pod.name for each in parts for hold in each.holds] == [
            name for key in sorted(made) for name in made[key]
        ]
        assert len(parts) == len(made) + 1

        assert {each.id: [hold.pod.name for hold in each.holds] for each in client.list_reservations()} == made


@pytest.mark.slow
def test_what_an_apply_skipped_is_cut_to_size(stock):
    name = "é" * 250
    skipped = [{"apiVersion": "v1", "kind": name, "metadata": {"name": name, "namespace": name}}] * 5000
    assert 1000 < len(stock.apply(*skipped, cluster="skipped").skipped) < 5000
