"""A bad request is refused whole, names what is wrong, and writes nothing."""

import grpc
import pytest

from moorage import Client, InvalidArgument, Unavailable
from moorage.v1 import cluster_pb2, cluster_pb2_grpc
from moorage.v1.common_pb2 import ObjectRef
from tests.support.objects import a_claim, a_node, a_pod, a_request, manifest
from tests.support.servers import RedisServer
from tests.support.workers import running_worker

BAD = {
    "quantity": (lambda api: api.apply([a_node("good"), a_node("n", memory="12GB")]), "Node n", "memory", "'12GB'"),
    "selector": (
        lambda api: api.apply([a_node("good"), a_claim("c", a_request("gpu", 1, "device.driver =="))]),
        "ResourceClaim default/c",
        "spec.devices.requests[0].exactly.selectors[0].cel.expression",
        "device.driver ==",
    ),
    "version": (lambda api: api.apply(manifest("resource.k8s.io/v9", "DeviceClass", "x")), "DeviceClass x", "v9"),
    "uid": (lambda api: api.reserve(a_pod("a", uid="1\n2")), "Pod default/a", "metadata.uid", r"'1\n2'"),
    "group annotation": (
        lambda api: api.apply(a_node("n", annotations={"KubeDevice/DeviceInfo": "{"})),
        "Node n",
        "KubeDevice/DeviceInfo",
    ),
    "pod twice": (lambda api: api.reserve([a_pod("a"), a_pod("a", "2")]), "Pod default/a", "twice"),
    "same pod twice": (lambda api: api.reserve([a_pod("a"), a_pod("a")]), "Pod default/a", "twice"),
    "no pod": (lambda api: api.reserve(a_claim("c")), "there is no pod"),
    "zero ttl": (lambda api: api.reserve(a_pod("a"), ttl=0), "ttl", "0s"),
    "negative ttl": (lambda api: api.reserve(a_pod("a"), ttl=-0.5), "ttl", "-0.5s"),
    "long ttl": (lambda api: api.reserve(a_pod("a"), ttl=86401), "ttl", "86400s"),
    "policy": (lambda api: api.reserve(a_pod("a"), policy=9), "demand.policy", "9"),
    "request id": (lambda api: api.reserve(a_pod("a"), request_id="a\x00"), "request_id"),
    "misspelt kind": (lambda api: api.delete("pods/a"), "objects[0].kind", "did you mean Pod?"),
    "ambiguous kind": (lambda api: api.delete("Topology/a"), "Topology.kai.scheduler or Topology.kueue.x-k8s.io"),
    "slash in a name": (lambda api: api.delete(ObjectRef(kind="Pod", name="default/a")), "objects[0].name"),
    "gate": (lambda api: api.configure(feature_gates={"Nope": True}), "feature_gates", "'Nope'"),
    "label selector": (lambda api: api.snapshot(pod_selector="a in ("), "pod_selector"),
}


def test_a_custom_kind_that_only_one_group_has_needs_no_group(api):
    api.apply(manifest("kueue.x-k8s.io/v1beta2", "ResourceFlavor", "gpu", spec={}))
    assert len(list(api.list_objects("ResourceFlavor"))) == 1
    api.delete("ResourceFlavor/gpu")
    assert list(api.list_objects("ResourceFlavor.kueue.x-k8s.io")) == []


@pytest.mark.parametrize("case", BAD.values(), ids=BAD.keys())
def test_it_is_refused_and_nothing_is_written(api, case):
    send, *named = case
    before = api.apply(a_node("n")).revision
    with pytest.raises(InvalidArgument) as refusal:
        send(api)
    assert [part for part in named if part not in str(refusal.value)] == []
    assert api.describe().revision == before


def test_kinds_that_do_not_matter_are_skipped_and_listed(api):
    applied = api.apply([a_node("n"), manifest("v1", "ConfigMap", "settings", "default")])
    assert (applied.written, [each.object.name for each in applied.skipped]) == (1, ["settings"])
    assert api.delete("ConfigMap/default/settings").deleted == 0


def test_an_object_sent_as_a_struct_is_the_same_as_its_text(api, addresses, cluster_name):
    pod = a_pod("a", ports=[80], priority=5)
    api.apply(pod)
    with grpc.insecure_channel(addresses[0]) as channel:
        request = cluster_pb2.ApplyRequest(cluster=cluster_name, manifests=[{"object": pod}])
        assert cluster_pb2_grpc.ClusterServiceStub(channel).Apply(request).unchanged == 1


def test_a_store_that_is_down_is_unavailable_even_to_a_warm_worker():
    with RedisServer() as redis, running_worker(redis.url) as worker, Client(worker.address, retries=0) as client:
        client.apply(a_node("n"))
        redis.kill()
        for call in (client.allocate, client.reserve, client.apply):
            with pytest.raises(Unavailable):
                call(a_pod("a"))
