"""Reviews with a real worker and no control plane, for features that the tests' API server does not have."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from moorage import FailedPrecondition
from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.kinds import STABLE_CLAIM_API
from moorage_kube.webhook.admission import Admission, Denied, device_names
from moorage_kube.webhook.lookups import Lookups
from moorage_kube.webhook.writes import AllocationWrite, BindingWrite
from tests.support import queues
from tests.support.fake_cluster import MARGIN, fake_cluster, pending
from tests.support.objects import a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice, allocated

POD = ObjectRef(namespace="default", name="job", uid="job")
BINDING = BindingWrite(POD, "a", frozenset())
CHOSEN = allocated("a", "gpu-0")["allocation"]
ALLOCATION = AllocationWrite(ObjectRef(namespace="default", name="gpu", uid="gpu"), CHOSEN, POD, frozenset())


class ApiServer(dict):
    """Objects by name."""

    async def find(self, path):
        return self.get(path.rpartition("/")[2])


@asynccontextmanager
async def reviewing(devices, *objects):
    node = a_node("a")
    node["status"] |= {
        "declaredFeatures": ["DRAExtraNodeAllocatableResources"],
        "nodeInfo": {"kubeletVersion": "v1.38.0"},
    }
    for each in objects:
        each["metadata"]["resourceVersion"] = "1"
    async with fake_cluster(node, a_class(), a_slice("a", devices), *objects, enforce_queues=True) as cluster:
        api = ApiServer({each["metadata"]["name"]: each for each in objects})
        yield Admission(cluster.client, Lookups(api, STABLE_CLAIM_API, cluster.client), MARGIN, False, False, "")


def test_a_denial_names_the_reserved_pod_that_has_the_room():
    async def run():
        async with reviewing([], pending("job")) as admission:
            await admission.client.apply(a_node("a", cpu="1"))
            await admission.client.reserve(a_pod("parked", "1"))
            with pytest.raises(Denied, match=r"0 of 1 is free \(held by default/parked\)$"):
                await admission.judge(BINDING)

    asyncio.run(run())


def taking(name, cpu):
    return a_device(name, fields={"nodeAllocatableResources": {"cpu": {"overhead": {"perPod": cpu}}}})


@pytest.mark.parametrize(
    ("swapped_in", "true_total"),
    [(taking("gpu-1", "2"), {"cpu": "2000m"}), (a_device("gpu-1"), {})],
    ids=["takes more", "takes nothing"],
)
def test_after_a_swap_a_pod_is_bound_only_with_a_status_that_suits_its_devices(swapped_in, true_total):
    async def run():
        claim, pod = a_claim("gpu", uid="gpu"), pending("job", claims=["gpu"])
        async with reviewing([taking("gpu-0", "1"), swapped_in], claim, pod) as admission:
            await admission.client.reserve([a_claim("parked"), a_pod("parked", claims=["parked"])], policy="spread")
            swapped = (await admission.judge(ALLOCATION)).allocation
            assert device_names(swapped) == "a/gpu-1"
            claim["status"] = {"allocation": swapped}
            pod["status"] = {"extraNodeAllocatableResources": [{"requests": {"cpu": "1"}}]}
            with pytest.raises(Denied, match=r'extraNodeAllocatableResources has \{"cpu": "1"\}'):
                await admission.judge(BINDING)
            pod["status"] = {"extraNodeAllocatableResources": [{"requests": true_total}]}
            pod["metadata"]["resourceVersion"] = "2"
            assert (await admission.judge(BINDING)).pod_version == "2"

    asyncio.run(run())


def test_a_write_that_takes_a_whole_device_gets_the_share_that_is_reserved():
    async def run():
        claim = a_claim("gpu", a_request(capacity={"requests": {"memory": "1Gi"}}), uid="gpu")
        device = a_device("gpu-0", {"memory": "8Gi"}, {"allowMultipleAllocations": True})
        async with reviewing([device], claim, pending("job", claims=["gpu"])) as admission:
            share = (await admission.judge(ALLOCATION)).allocation
            assert share["devices"]["results"][0]["consumedCapacity"] == {"memory": "1Gi"}
            assert (await admission.judge(replace(ALLOCATION, allocation=share))).allocation is None

    asyncio.run(run())


@pytest.mark.parametrize(("ttl", "renewed"), [(20, True), (MARGIN + 20, False)])
def test_a_writer_that_says_it_renews_is_believed_only_while_a_margin_is_left(ttl, renewed):
    async def run():
        async with reviewing([], pod := pending("job")) as admission:
            await admission.client.reserve(pod, owner="me", ttl=ttl)
            await replace(admission, writer_renews=True).judge(BINDING)
            assert ((await admission.find.hold(POD)).expires_at > time.time() + MARGIN + 25) == renewed

    asyncio.run(run())


def test_while_the_mirror_has_a_problem_only_what_is_reserved_is_bound():
    async def run():
        async with reviewing([], pod := pending("job")) as admission:
            admission = replace(admission, writer_renews=True, mirror_problem="the cluster is not mirrored")
            with pytest.raises(FailedPrecondition, match="not mirrored"):
                await admission.judge(BINDING)
            assert await admission.find.hold(POD) is None
            await admission.client.reserve(pod, owner="me")
            await admission.judge(BINDING)

    asyncio.run(run())


def one_gpu_of_quota():
    flavor, gpu = queues.a_flavor("any", nodeLabels={}), queues.group(queues.GPU, any=1)
    return [flavor, *queues.a_queue("team", gpu), a_class(extendedResourceName=queues.GPU)]


def queued(name, **fields):
    return pending(name, "0", memory="0", labels={queues.KUEUE + "queue-name": "team"}, **fields)


def test_a_pod_within_its_quota_gets_its_claim_and_its_node_and_the_next_is_denied():
    async def run():
        pods = [queued(name, claims=[claim]) for name, claim in (("job", "gpu"), ("next", "more"))]
        claims = [a_claim(name, uid=name) for name in ("gpu", "more")]
        async with reviewing([a_device("gpu-0"), a_device("gpu-1")], *claims, *pods) as admission:
            await admission.client.apply(one_gpu_of_quota())
            await admission.judge(ALLOCATION)
            await admission.judge(BINDING)
            more, pod = (ObjectRef(namespace="default", name=name, uid=name) for name in ("more", "next"))
            with pytest.raises(Denied, match="ClusterQueue team has too little quota"):
                await admission.judge(AllocationWrite(more, allocated("a", "gpu-1")["allocation"], pod, frozenset()))

    asyncio.run(run())


def test_the_claim_for_extended_resources_is_charged_once_to_its_pods_queue():
    async def run():
        claim, pod = a_claim("gpu", uid="gpu"), queued("job", resources={queues.GPU: "1"})
        claim["metadata"]["annotations"] = {"resource.kubernetes.io/extended-resource-claim": "true"}
        claim["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": "job", "uid": "job"}]
        async with reviewing([a_device("gpu-0"), a_device("gpu-1")], claim, pod) as admission:
            await admission.client.apply(one_gpu_of_quota())
            await admission.judge(ALLOCATION)
            claim["status"], claim["metadata"]["resourceVersion"] = {"allocation": CHOSEN}, "2"
            mappings = [{"containerName": "main", "resourceName": queues.GPU, "requestName": "gpu"}]
            pod["status"] = {"extendedResourceClaimStatus": {"resourceClaimName": "gpu", "requestMappings": mappings}}
            await admission.client.apply(claim)
            await admission.judge(BINDING)
            assert (await admission.find.hold(POD)).hold.node == "a"

    asyncio.run(run())
