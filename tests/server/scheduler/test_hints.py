"""Recheck says no to the changes of a busy cluster that help nobody, and never to one that lets a pod fit."""

import contextlib
import copy
import json
import random

import pytest

from moorage.v1 import decision_pb2
from moorage_server.commit.batch import CommitCounters, QueuedRequest
from moorage_server.commit.clusters import Clusters
from moorage_server.commit.loop import CommitLoop
from moorage_server.commit.timer import Timer
from moorage_server.manifests import read_object
from moorage_server.model.call_errors import PreconditionFailed
from moorage_server.model.reasons import CauseCode
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.reservations import leases
from moorage_server.scheduler.cycle import decide
from moorage_server.scheduler.hints import reading
from moorage_server.scheduler.hints.hint import Event, Hint
from moorage_server.state.records import Outcome
from moorage_store import open_store
from tests.server.commit.helpers import applying, deleting, read, reserving, write
from tests.server.commit.random_objects import CLAIMS, NODES, random_claim, random_node, random_pod, random_slice
from tests.support.answers import outcomes
from tests.support.objects import (
    HOSTNAME,
    a_claim,
    a_class,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
    gpus,
    manifest,
)
from tests.support.plans import DEVICE_SETUP, from_template, made_for

NO_ROOM = [decision_pb2.REASON_CODE_INSUFFICIENT_RESOURCE, decision_pb2.REASON_CODE_DEVICES]
ROOM_CODES = {CauseCode.INSUFFICIENT_RESOURCE, CauseCode.HOST_PORT, CauseCode.GROUP_RESOURCES, CauseCode.DEVICES}


def changed(obj, **parts):
    obj = copy.deepcopy(obj)
    for part, fields in parts.items():
        obj.setdefault(part, {}).update(fields)
    return obj


def test_nothing_in_a_pods_life_wakes_others_until_it_frees_room(api):
    node, pod = a_node("n"), a_pod("p", uid="uid-p", **from_template("one"))
    position = api.apply([node, a_node("other", "0"), a_slice("n", gpus(1)), *DEVICE_SETUP])

    def woken_by(response):
        nonlocal position
        position = api.recheck(position, NO_ROOM)
        assert position.revision == response.revision
        return list(position.nodes) if position.may_fit else None

    assert woken_by(api.apply(pod)) is None
    reserved = api.reserve(pod, allocation_as_json=True)
    assert woken_by(reserved) is None
    claim = made_for("p", allocated("n", "gpu-0")) | {"status": {}}
    assert woken_by(api.apply(claim)) is None
    pod = changed(pod, status={"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "p-gpu"}]})
    assert woken_by(api.apply(pod)) is None
    claim["metadata"]["annotations"]["touched"] = "yes"
    claim["metadata"]["finalizers"] = ["a/b"]
    assert woken_by(api.apply(claim)) is None
    status = made_for("p", {"allocation": json.loads(reserved.decisions[0].claims[0].allocation_json)})["status"]
    assert woken_by(api.apply(changed(claim, status=status))) is None
    taken = api.take_over(reserved.reservation_id)
    assert woken_by(taken) is None
    assert woken_by(api.confirm(taken.reservation_id)) is None
    pod = changed(pod, spec={"nodeName": "n"}, metadata={"labels": {"topology.kubernetes.io/zone": "a"}})
    assert woken_by(api.apply(pod)) is None
    assert woken_by(api.apply(changed(pod, status={"phase": "Running"}))) is None
    heartbeat = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2026-01-01T00:00:00Z"}
    assert woken_by(api.apply(changed(node, status={"conditions": [heartbeat]}))) is None
    assert woken_by(api.apply(changed(pod, status={"phase": "Succeeded"}))) == ["n"]
    assert woken_by(api.apply(claim)) == ["n"]
    assert woken_by(api.apply(a_node("new"))) == ["new"]


def test_the_codes_decide_which_changes_matter(api):
    before = api.apply([a_node("n"), a_pod("old", nodeName="n")])
    api.apply(a_pod("pending"))
    assert api.recheck(before, [decision_pb2.REASON_CODE_GANG]).may_fit
    api.delete("Pod/default/old")
    assert not api.recheck(before, [decision_pb2.REASON_CODE_NODE_SELECTOR]).may_fit


PEERS = [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": "x"}}}]
NEAR, APART = (
    {side: {"requiredDuringSchedulingIgnoredDuringExecution": PEERS}} for side in ("podAffinity", "podAntiAffinity")
)
PEER = a_pod("peer", labels={"app": "x"}, nodeName="n")
VOLUME = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]}
SIZED = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "storageClassName": "late"}
LATE = manifest(
    "storage.k8s.io/v1", "StorageClass", "late", provisioner="a.b", volumeBindingMode="WaitForFirstConsumer"
)
WAKE_UPS = {
    "a peer arrives": ([], {"affinity": NEAR}, PEER),
    "a peer is relabelled": ([PEER], {"affinity": APART}, changed(PEER, metadata={"labels": {"app": "y"}})),
    "a pod shrinks": ([a_pod("big", "8", nodeName="n")], {}, a_pod("big", "2", nodeName="n")),
    "its claim is created": ([], {"claims": ["c"]}, a_claim("c")),
    "its template is created": ([], from_template("new"), a_template("new")),
    "another scheduler allocates its claim": (
        [a_claim("c", a_request("gpu", 1, "false"))],
        {"claims": ["c"]},
        a_claim("c", a_request("gpu", 1, "false"), status=allocated("n", "gpu-0")),
    ),
    "its volume claim is created": (
        [LATE],
        VOLUME,
        manifest("v1", "PersistentVolumeClaim", "v", "default", spec=SIZED),
    ),
    "a taint is removed": ([a_node("n", taints=[{"key": "t", "effect": "NoSchedule"}])], {}, a_node("n")),
}


@pytest.mark.parametrize(("objects", "spec", "change"), WAKE_UPS.values(), ids=WAKE_UPS.keys())
def test_each_kind_of_change_wakes_the_pod_that_it_helps(cluster, objects, spec, change):
    api, pod = cluster(a_node("n"), a_class(), a_slice("n", gpus(1))), a_pod("p", **spec)
    api.apply(objects)
    refused = api.allocate(pod)
    assert outcomes(refused) == ["UNSCHEDULABLE"]
    api.apply(change)
    assert outcomes(api.allocate(pod)) == ["PLACED"]
    assert api.recheck(refused, [reason.code for reason in refused.decisions[0].reasons]).may_fit


def test_a_device_that_several_nodes_reach_gives_them_all_room(api):
    api.apply([a_node("a"), a_node("b"), a_slice(None, gpus(1)), *DEVICE_SETUP])
    held = api.reserve(a_pod("p", **from_template("one")))
    api.release(held.reservation_id)
    assert api.recheck(held, NO_ROOM).nodes == ["a", "b"]


def test_a_cause_that_comes_and_goes_within_one_commit_wakes_the_pod():
    with contextlib.closing(open_store("memory")) as store:
        cluster = Clusters(store).get("")
        write(cluster, applying(a_node("n")))
        before = cluster.queue.replica.position
        operations = [reserving(a_pod("a", "8")), reserving(a_pod("b", "8")), applying(a_pod("a", phase="Failed"))]
        requests = [QueuedRequest(operation, Timer()) for operation in operations]
        CommitLoop(cluster.queue.replica, CommitCounters(), lambda _: None, lambda _: None).run(requests)
        assert requests[1].result.reservation is None
        (entry,) = store.changes(cluster.name, before).entries
        assert reading.may_help(Hint().including([entry.note]), [CauseCode.INSUFFICIENT_RESOURCE])


def with_volume(rng, pod):
    if rng.random() < 0.2:
        pod["spec"]["volumes"] = [{"name": "v", "persistentVolumeClaim": {"claimName": f"v{rng.randrange(2)}"}}]
    return pod


def random_storage(rng):
    size, modes = {"storage": "1Gi"}, {"accessModes": [rng.choice(["ReadWriteOnce", "ReadWriteOncePod"])]}
    name, shared = f"v{rng.randrange(2)}", {"storageClassName": "local", **modes}
    if rng.random() < 0.5:
        return manifest(
            "v1", "PersistentVolumeClaim", name, "default", spec={**shared, "resources": {"requests": size}}
        )
    spec = {**shared, "capacity": size, "hostPath": {"path": "/x"}}
    return manifest("v1", "PersistentVolume", name, spec=spec, status={"phase": "Available"})


def random_operation(rng, cluster):
    holds = read(cluster, lambda state: sorted(state.holds.by_id.values(), key=lambda hold: hold.id))
    hold, node = rng.choice(holds) if holds else None, rng.choice(NODES)
    pod = with_volume(rng, random_pod(rng))
    operations = [
        applying(rng.choice([random_node, random_slice, random_claim, random_claim, random_storage])(rng)),
        applying(changed(pod, spec={"nodeName": node}, status={"phase": rng.choice(["Running", "Running", "Failed"])})),
        applying(changed(pod, status={"nominatedNodeName": rng.choice([node, ""])})),
        reserving(pod),
        reserving(pod, victims=[(f"default/p{rng.randrange(14)}", "")]),
        deleting(rng.choice([f"Pod/default/p{rng.randrange(14)}", f"ResourceClaim/default/{rng.choice(CLAIMS)}"])),
    ]
    if hold is not None:
        same_pod = changed(hold.pod.document(), spec={"nodeName": rng.choice([hold.node, hold.node, node])})
        operations += [
            applying(same_pod),
            applying(changed(same_pod, metadata={"labels": {"app": rng.choice("xy")}})),
            lambda transaction: rng.choice([leases.confirm, leases.release])(transaction, hold.reservation, ()),
        ]
    return rng.choice(operations)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_pod_that_fits_after_a_change_was_woken_by_it(seed):
    rng, woken = random.Random(seed), 0
    local = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    setup = [a_class(), a_template("t"), manifest("storage.k8s.io/v1", "StorageClass", "local", **local)]
    probes = [read_object(with_volume(rng, random_pod(rng, f"probe-{number}"))) for number in range(12)]

    def on_each_node(state):
        context, nodes = Context(state, SearchBudget()), [name for name in NODES if state.nodes.find(name)]
        return {
            (probe.meta.key, name): decide(probe, context, state.nodes.named([name]))
            for probe in probes
            for name in nodes
        }

    with contextlib.closing(open_store("memory")) as store:
        cluster = Clusters(store).get("")
        write(cluster, applying(*setup, random_node(rng), random_slice(rng)))
        after = read(cluster, on_each_node)
        for _ in range(100):
            before, position = after, cluster.queue.replica.position
            with contextlib.suppress(PreconditionFailed):
                write(cluster, random_operation(rng, cluster))
            after = read(cluster, on_each_node)
            hint = Hint().including(entry.note for entry in store.changes(cluster.name, position).entries)
            listed = read(cluster, lambda state: reading.nodes_with_more_room(hint, state))  # noqa: B023
            for (probe, node), refusal in before.items():
                now = after.get((probe, node))
                if refusal.outcome is Outcome.PLACED or now is None:
                    continue
                codes = {cause.code for cause, _ in refusal.funnel} - {CauseCode.NOT_CONSIDERED}
                if now.outcome is Outcome.PLACED:
                    woken += 1
                    assert reading.may_help(hint, codes), (probe, refusal.message)
                    gained_room = codes & ROOM_CODES and Event.CLAIM_ALLOCATED not in hint.events
                    assert node in listed or not gained_room, (probe, refusal.message)
                elif not reading.may_help(hint, codes):
                    # A pod that is not woken keeps its old reasons.
                    after[probe, node] = refusal
    assert woken > 10
