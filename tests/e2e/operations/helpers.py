"""Stock gRPC stubs, which retry nothing, and ways to look at a worker from outside."""

import itertools
import json
import queue
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from moorage.v1 import cluster_pb2, cluster_pb2_grpc, placement_pb2, placement_pb2_grpc
from moorage.v1.common_pb2 import Manifest
from tests.support.objects import DRIVER, a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice

SECONDS = 60
_numbers = itertools.count()


def manifests(*objects):
    return [Manifest(text=each if isinstance(each, str) else json.dumps(each)) for each in objects]


class Api:
    """One connection of its own."""

    def __init__(self, address, token=None, credentials=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        secure = credentials is not None
        self.channel = (
            grpc.secure_channel(address, credentials, options) if secure else grpc.insecure_channel(address, options)
        )
        self.clusters = cluster_pb2_grpc.ClusterServiceStub(self.channel)
        self.placement = placement_pb2_grpc.PlacementServiceStub(self.channel)
        self.health_service = health_pb2_grpc.HealthStub(self.channel)
        self.how = {"timeout": SECONDS, "metadata": [("authorization", f"Bearer {token}")] if token else []}

    def apply(self, *objects, cluster=""):
        return self.clusters.Apply(cluster_pb2.ApplyRequest(cluster=cluster, manifests=manifests(*objects)), **self.how)

    def allocate(self, *objects, cluster=""):
        request = placement_pb2.AllocateRequest(cluster=cluster, demand={"manifests": manifests(*objects)})
        return self.placement.Allocate(request, **self.how)

    def reserve(self, *objects, cluster="", **fields):
        return self.start_reserving(*objects, cluster=cluster, **fields).result()

    def start_reserving(self, *objects, cluster="", timeout=SECONDS, **fields):
        request = placement_pb2.ReserveRequest(cluster=cluster, demand={"manifests": manifests(*objects)}, **fields)
        return self.placement.Reserve.future(request, **self.how | {"timeout": timeout})

    def describe(self, cluster=""):
        return self.clusters.Describe(cluster_pb2.DescribeRequest(cluster=cluster), **self.how)

    def list_clusters(self):
        return list(self.clusters.ListClusters(cluster_pb2.ListClustersRequest(), **self.how).clusters)

    def watch(self, cluster=""):
        """A stream that has answered once."""
        stream = self.clusters.Watch(cluster_pb2.WatchRequest(cluster=cluster), **self.how)
        next(stream)
        return stream

    def sync(self, cluster=""):
        """A stream that has begun, and the function that sends its next step."""
        steps = queue.SimpleQueue()
        steps.put(cluster_pb2.SyncRequest(begin={"cluster": cluster, "kinds": ["Node"]}))
        stream = self.clusters.Sync(iter(steps.get, None), **self.how)
        stream.add_done_callback(lambda _: steps.put(None))
        next(stream)
        return stream, lambda **step: steps.put(cluster_pb2.SyncRequest(**step))

    def health(self, service=""):
        reply = self.health_service.Check(health_pb2.HealthCheckRequest(service=service), timeout=SECONDS)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


def refusal(call, *args, **kwargs):
    """The status's name and details."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **kwargs)
    return caught.value.code().name, caught.value.details()


def status(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


class Scraper:
    """`scraper("moorage_commits_total", process="0")` adds up the samples that have those labels."""

    def __init__(self, address):
        self._url = f"http://{address}/metrics"

    def samples(self, name):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self._url, timeout=SECONDS) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples if sample.name == name]

    def __call__(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())


def log_of(process):
    """Fails on any line that is not JSON."""
    return [json.loads(line) for line in process.output().rpartition("\n")[0].splitlines()]


def logged(process, words):
    return [entry for entry in log_of(process) if words in entry["message"]]


def slow_cluster():
    """No two of its devices are alike, so a selector that reads `serial` runs on each."""
    pools = [[a_device(f"d{index}", serial=f"s{pool}-{index}") for index in range(128)] for pool in range(40)]
    return [a_node("n"), a_class(), *(a_slice("n", devices, pool=f"p{at}") for at, devices in enumerate(pools))]


def slow_demand():
    """Takes many seconds to refuse on that cluster. Each is new, so that no cache shortens it."""
    items, serial = list(range(45)), f'device.attributes["{DRIVER}"].serial'
    selector = f"{items}.exists(a, {items}.exists(b, {serial} == string(a + b + {next(_numbers)})))"
    return [a_pod("slow", claims=["slow"]), a_claim("slow", a_request("gpu", 1, selector))]
