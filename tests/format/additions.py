"""The stored fixture of the record types and fields that format 1 gained after its first release.

The stores' layouts are the same, so it is only an export. `python -m tests.format.additions` makes it again. Never do
that after a release: pin later additions in a file of their own.
"""

import tempfile
from pathlib import Path
from unittest import mock

import moorage
from moorage.v1.cluster_pb2 import FairSharing, MirrorSettings
from moorage_cli import main
from tests.format.fixture import YEAR_2100
from tests.format.scenario import DAY
from tests.server.manifests.samples import SAMPLES
from tests.support.held_plans import a_plan, move
from tests.support.markings import LWS, RACK, bound, leader_worker_set, marked, own, pods, racks, replica
from tests.support.objects import ZONE, a_claim, a_class, a_node, a_pod, a_slice, gpus
from tests.support.plans import running
from tests.support.queues import KUEUE, a_flavor, a_queue, group, pool, queued
from tests.support.workers import running_worker

EXPORT = Path(__file__).parent / "format-1-additions" / "export.jsonl"
LEADER, *FOLLOWERS = replica(3, {LWS + "exclusive-topology": RACK})
REFUSED_GANG = own(pods(4, name="big"), level=RACK)
RETRIED = {
    "leader": [LEADER],
    "refusals": [a_pod("small", "0"), a_pod("huge", "100"), a_pod("first", "0"), *REFUSED_GANG],
}
"""The demand of each request, by its owner and request id."""


def at(version, obj):
    return obj | {"metadata": obj["metadata"] | {"resourceVersion": str(version)}}


def unreadable(obj):
    return obj | {"metadata": obj["metadata"] | {"ownerReferences": "nobody"}}


def _play_gangs(client):
    client.apply([*racks(a=2, b=3), leader_worker_set(3, {LWS + "exclusive-topology": RACK}), LEADER])
    client.reserve(a_pod("first", "0"), owner="first", ttl=DAY)
    for owner, demand in RETRIED.items():
        client.reserve(demand, owner=owner, request_id=owner, ttl=DAY)
    members = [a_pod(f"member-{n}", "0") for n in range(2)]
    partly_bound = client.reserve(members, owner="given up", gang=True, ttl=DAY)
    client.confirm(partly_bound.reservation_id)
    client.apply(bound(members[0], partly_bound.decisions[0].node))
    client.release(partly_bound.reservation_id)


def _play_devices(client):
    node = a_node("n")
    node["status"]["declaredFeatures"] = ["DRAExtraNodeAllocatableResources"]
    device = {"name": "gpu-0", "nodeAllocatableResources": {"cpu": {"overhead": {"perPod": "2"}}}}
    client.configure(kubernetes_version="1.38")
    client.apply([node, a_class(), a_slice("n", [device])])
    client.reserve([a_claim("gpu"), a_pod("claiming", claims=["gpu"])], ttl=DAY)


def _play_plan(client):
    client.apply([a_node("from"), a_node("to"), running("moved", "from")])
    client.reserve([], plan=a_plan(move("moved", "from", "to"), empty_nodes=["from"]), ttl=DAY)


def _play_queues(client):
    """One room that is held for a leader and its followers, and one that borrows."""
    exclusive = {LWS + "exclusive-topology": RACK}
    leader = marked(replica(2, exclusive)[:1], {KUEUE + "queue-name": "default"})
    flavors = [a_flavor(name, nodeLabels={}) for name in ("any", "mem")]
    queue = a_queue("default", group(any=9), group("memory", mem="1Ti"), cohortName="all")
    borrower = a_queue("team", group(any=0), cohortName="all")
    busy = [a_pod(f"on-{node}", nodeName=node, activeDeadlineSeconds=600) for node in ("a0", "b0")]
    busy.append(a_pod("staying", "0", nodeName="a0"))
    client.apply([*racks(a=2, b=1), *flavors, *queue, *borrower, leader_worker_set(2, exclusive), *leader, *busy])
    client.apply(queued("borrowing", uid="u"))
    client.hold_room()


def _play_reclaim(client):
    client.apply([*pool("a"), *a_queue("team", group(a=1)), queued("victim", nodeName="a-0")])
    client.reserve(queued("preemptor"), victims="victim", ttl=DAY)


def _play_mirror(client):
    client.apply([at(10, a_node("same", uid="u")), at(20, a_node("pruned", uid="u"))])
    with client.sync("Node") as session:
        session.add([at(12, a_node("same", uid="u")), a_node("fenced", labels={ZONE: "a"})])
    term = {"topologyKey": ZONE, "labelSelector": "everything"}
    avoiding = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    pod = a_pod("odd", nodeName="fenced", affinity=avoiding)
    others = [a_slice("fenced", gpus(1)), a_class(extendedResourceName="example.com/gpu")]
    client.apply([pod, *map(unreadable, others)], fence_unreadable=True)


def _play_kinds(client):
    mirror = MirrorSettings(enabled=True, kinds=["Node"], silence_limit={"seconds": 77}, enforce_queues=True)
    client.configure(mirror=mirror, fair_sharing=FairSharing(enabled=True))
    client.apply(list(SAMPLES.values()))


def _make():
    """On SQLite, in a year by which no lease has run out when a test reads it."""
    plays = {"gangs": _play_gangs, "devices": _play_devices, "mirror": _play_mirror, "kinds": _play_kinds}
    plays |= {"plan": _play_plan, "queues": _play_queues, "reclaim": _play_reclaim}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("moorage_store.sqlite._clock", return_value=YEAR_2100 * 10**6),
    ):
        with running_worker(url := f"sqlite:///{folder}/store.db") as worker:
            for cluster, play in plays.items():
                with moorage.Client(worker.address, cluster=cluster) as client:
                    client.apply([])
                    play(client)
        EXPORT.parent.mkdir(exist_ok=True)
        EXPORT.unlink(missing_ok=True)
        main(["export", "--store", url, str(EXPORT)], standalone_mode=False)
    EXPORT.chmod(0o644)


if __name__ == "__main__":
    _make()
