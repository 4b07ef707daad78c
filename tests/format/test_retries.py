"""A request that an earlier release stored must still be recognised when it is retried."""

import json
from contextlib import closing

import msgpack
import pytest

import moorage
from moorage.v1.decision_pb2 import ChosenDevice, DeviceChoice
from moorage_store import open_store
from tests.support.answers import outcomes
from tests.support.commits import values
from tests.support.objects import DRIVER, ZONE, a_pod
from tests.support.workers import running_worker


def test_the_stored_gang_is_retried(url):
    members = [a_pod("member-0"), a_pod("member-1")]
    request = {"owner": "gang", "request_id": "gang", "nodes": ["n3"], "gang": True, "topology_key": ZONE}
    with running_worker(url) as worker, moorage.Client(worker.address) as client:
        (stored,) = client.list_reservations(owner="gang")
        retry = client.reserve(members, **request)
        assert (retry.reservation_id, outcomes(retry)) == (stored.id, ["PLACED", "PLACED"])
        assert [gang.domain for gang in retry.gangs] == ["b"]
        with pytest.raises(moorage.InvalidArgument, match="was used for a different demand"):
            client.reserve(members, **request, min_count=1)


def pod(name, **spec):
    containers = [{"name": "main", "image": "app"}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": containers, **spec}}


CLAIM = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "ResourceClaim",
    "metadata": {"name": "mine"},
    "spec": {"devices": {"requests": [{"name": "part", "exactly": {"deviceClassName": "gpu"}}]}},
}
CHOICE = DeviceChoice(
    pod={"name": "p"}, claim="it", devices=[ChosenDevice(request="part", driver=DRIVER, pool="n1", device="nic")]
)
CLAIMING = [CLAIM, pod("p", resourceClaims=[{"name": "it", "resourceClaimName": "mine"}])]
QUEUED_JOB = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "queued", "labels": {"kueue.x-k8s.io/queue-name": "team"}},
    "spec": {"parallelism": 2, "template": {"spec": pod("any")["spec"]}},
}
# The digests are those that the first release of format 1 stores for these requests.
DIGESTS = {
    "plain": ([pod("p")], {}, "ef9820f9469a2e11569d7b86c3005a99"),
    "nodes and policy": (
        [pod("p")],
        {"nodes": ["n2", "n1"], "policy": "least-fragmentation"},
        "32b42cd8ce6ef473543a09546b014986",
    ),
    "gang": (
        [pod("p"), pod("q")],
        {"gang": True, "topology_key": ZONE, "min_count": 1, "policy": "pack"},
        "e6fe47f912b954aca84d8a57d880832d",
    ),
    "chosen devices": (CLAIMING, {"devices": [CHOICE]}, "bc4131bb7533f19d6056f5546f17fc7a"),
    "a Job whose pods get gang markings": ([QUEUED_JOB], {}, "de01e206befb89c70cb2d1e39b8ef6ba"),
    "victims": ([pod("p")], {"victims": "victim"}, "f2c4376ba9dff01b9200404d7f34b894"),
}


@pytest.mark.parametrize(("manifests", "options", "digest"), DIGESTS.values(), ids=DIGESTS)
def test_a_request_keeps_its_digest(url, manifests, options, digest):
    with running_worker(url) as worker, moorage.Client(worker.address) as client:
        client.release(next(iter(client.list_reservations(owner="share"))).id)
        answer = client.reserve(manifests, request_id="new", **options)
    assert stored_reservation(url, answer)["digest"].hex() == digest


def test_a_refusal_keeps_its_stored_form(url):
    demand = [pod("p"), a_pod("huge", cpu="100")]
    with running_worker(url) as worker, moorage.Client(worker.address) as client:
        first, retry = (client.reserve(demand, request_id="new", nodes="n1") for _ in range(2))
    assert retry.decisions == first.decisions
    ((position, funnel, (near_miss,), search),) = json.loads(stored_reservation(url, first)["details"])
    assert (position, search, near_miss["node"]) == (1, None, "n1")
    assert [(list(cause), cause["code"], nodes) for cause, nodes in funnel] == [
        (["code", "subject", "phrase"], "NOT_CONSIDERED", 3),
        (["code", "subject", "phrase"], "INSUFFICIENT_RESOURCE", 1),
    ]
    assert list(near_miss["reasons"][0]) == ["cause", "detail", "wanted", "available", "holders", "funnels"]


def stored_reservation(url, answer):
    with closing(open_store(url)) as store:
        _, record = msgpack.unpackb(values(store, "default")[f"Reservation/{answer.reservation_id}"])
    return record
