"""The calls that fill the stored fixture: every type of record, and every feature of a hold."""

import json

from moorage.v1.cluster_pb2 import MirrorSettings
from moorage.v1.common_pb2 import ObjectRef
from moorage_server.plugins.group_resources import ANNOTATION
from tests.server.manifests.samples import SAMPLES
from tests.support import volumes
from tests.support.objects import (
    DRIVER,
    ZONE,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
)

DAY = 24 * 3600
MIRRORED = "every kind {of} object"
CARD = "resource/group/gpu/0/cards"
RETRIED = [a_pod("leased", ports=[8080], nodeSelector={ZONE: "a"}), a_pod("huge", cpu="100")]


def of_kind(kind, **exactly):
    return a_request("gpu", 1, f'device.attributes["{DRIVER}"].kind == "{kind}"', **exactly)


def claiming(name, template, **fields):
    return a_pod(name, resourceClaims=[{"name": "it", "resourceClaimTemplateName": template}], **fields)


def mounting(name, claim):
    return a_pod(name, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": claim}}])


def with_card(name):
    wants = {"runningcontainer": {"main": {"requests": {CARD: 1}}}}
    return a_pod(name, annotations={ANNOTATION: json.dumps(wants)})


def cluster():
    draws = {"consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": "40Gi"}}}]}
    devices = [
        *(a_device(f"gpu-{index}", kind="gpu") for index in range(4)),
        a_device("nic", {"lanes": "8"}, {"allowMultipleAllocations": True}, kind="nic"),
        *(a_device(f"part-{index}", None, draws, kind="part") for index in range(2)),
    ]
    counters = [{"name": "card", "counters": {"memory": {"value": "40Gi"}}}]
    return [
        a_node("n1", "32", labels={ZONE: "a"}, annotations={ANNOTATION: json.dumps({"allocatable": {CARD: 1}})}),
        *(a_node(name, "2", labels={ZONE: "b"}) for name in ("n2", "n3", "n4")),
        a_class(extendedResourceName="example.com/gpu"),
        a_slice("n1", devices, slices=2),
        a_slice("n1", [], name="counters", slices=2, sharedCounters=counters),
        a_template("gpu", of_kind("gpu")),
        a_template("part", of_kind("part")),
        a_template("share", of_kind("nic", capacity={"requests": {"lanes": "5"}})),
        a_claim("observed", of_kind("gpu"), status=allocated("n1", "gpu-0")),
        volumes.a_storage_class(),
        volumes.a_storage_class("dynamic", volumes.CSI_DRIVER),
        volumes.a_volume("disk", on="n1"),
        volumes.a_volume_claim("data"),
        a_pod("victim", cpu="2", nodeName="n2", uid="victim-uid"),
    ]


def play(client, mirrored, wait):
    """`wait(seconds)` moves the store's clock. Each reservation's owner says what it shows."""

    def reserve(owner, *manifests, nodes="n1", ttl=DAY, **options):
        answer = client.reserve(list(manifests), owner=owner, request_id=owner, nodes=nodes, ttl=ttl, **options)
        assert answer.reservation_id, answer
        return answer.reservation_id

    client.apply(cluster())
    client.confirm(reserve("part expired", a_pod("kept"), a_pod("lapsed"), ttl=60), "kept")
    wait(61)
    reserve("retried", *RETRIED)
    client.confirm(reserve("confirmed", claiming("confirmed", "gpu", uid="confirmed-uid")))
    client.renew(reserve("share", claiming("share", "share"), ttl=60), ttl=DAY)
    reserve("counters", claiming("part", "part"))
    reserve("observed claim", a_pod("joiner", claims=["observed"]))
    reserve("extended", a_pod("extended", resources={"example.com/gpu": "1"}))
    reserve("volume", mounting("local", "data"))
    reserve("ephemeral", a_pod("scratch", volumes=[{"name": "tmp", **volumes.ephemeral(of="dynamic")}]))
    reserve("groups", with_card("carded"))
    reserve("gang", a_pod("member-0"), a_pod("member-1"), nodes=["n3"], gang=True, topology_key=ZONE)
    reserve("nominated", a_pod("nominee", cpu="2"), nodes="n2", victims="victim")
    client.release(reserve("released", a_pod("released")))

    reserve("displaced", a_pod("displaced"), nodes="n4")
    client.apply(a_pod("intruder", cpu="3", nodeName="n4"))

    reserve("bound", claiming("bound", "gpu", uid="bound-uid"))
    status = {"resourceClaimStatuses": [{"name": "it", "resourceClaimName": "bound-it-x7k2p"}]}
    client.apply(claiming("bound", "gpu", uid="bound-uid", nodeName="n1") | {"status": status})
    client.delete(ObjectRef(kind="Pod", name="buried", uid="buried-uid"))

    mirrored.configure(feature_gates={"DRAAdminAccess": False}, mirror=MirrorSettings(enabled=True, kinds=["Node"]))
    with mirrored.sync("Node") as session:
        session.add(SAMPLES["Node"])
    mirrored.apply(list(SAMPLES.values()))
    mirrored.heartbeat(lag=2)
