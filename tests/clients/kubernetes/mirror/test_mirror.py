import json
import random
import signal
import time

import pytest
from redis import Redis

from moorage import FailedPrecondition
from moorage_kube.api.kinds import KINDS, discover, key_of
from moorage_server.manifests import KINDS as STORED_KINDS
from moorage_server.manifests import kind_of, read_object
from tests.clients.kubernetes.helpers import ONE_PLANE, SILENCE, Installation, as_listed, command
from tests.support.answers import funnel
from tests.support.control_plane import with_kubernetes
from tests.support.objects import DRIVER, a_node, a_pod, allocated, manifest
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import running_worker

pytestmark = ONE_PLANE

BAD_GROUPS = {"KubeDevice/DeviceInfo": "{not json"}


def differences(plane, client):
    """The objects that differ, once the cluster's are put in the form that a worker would store."""

    def comparable(document):
        document["metadata"].pop("resourceVersion", None)
        return (kind_of(document), key_of(document)), document

    async def discover_all(kube):
        return {kind: await discover(kube, kind) for kind in STORED_KINDS}

    cluster, mirror = {}, {}
    for kind, resource in with_kubernetes(plane.kubeconfig, discover_all).items():
        if resource:
            header = {"apiVersion": resource.api_version, "kind": resource.kind}
            items = plane.admin.get(resource.path())["items"]
            cluster.update(comparable(read_object({**header, **each}).document()) for each in items)
        mirror.update(comparable(json.loads(each.text)) for each in client.list_objects(kind))
    return sorted(key for key in cluster.keys() | mirror.keys() if cluster.get(key) != mirror.get(key))


def assert_converges(plane, installation):
    deadline = time.monotonic() + 60
    installation.wait_until_ready()
    while (different := differences(plane, installation.client)) and time.monotonic() < deadline:
        time.sleep(0.3)
    assert different == [], installation.sync.output()


def churn(plane, sandbox, chance, steps):
    """Few names, so that objects are often deleted and made again."""
    for _ in range(steps):
        name = f"o{chance.randrange(6)}"
        node, piece = sandbox.node(name, chance.randrange(1, 4), cpu=str(chance.randrange(1, 9)))
        pod = sandbox.pod(name, schedulerName="nobody", **chance.choice([{}, {"nodeName": node["metadata"]["name"]}]))
        budget = manifest("policy/v1", "PodDisruptionBudget", name, sandbox.name, spec={"minAvailable": 1})
        obj = chance.choice([node, piece, pod, pod, sandbox.claim(name), sandbox.template(name), budget])
        if not (found := plane.get(obj)):
            plane.create(obj)
        elif chance.random() < 0.4:
            plane.delete(obj)
        elif obj is pod and chance.random() < 0.5:
            plane.patch(obj, {"status": {"phase": "Failed"}}, "/status")
        elif obj["kind"] == "ResourceClaim" and not found["status"]:
            plane.patch(obj, {"status": allocated(node["metadata"]["name"], "gpu-0")}, "/status")
        else:
            plane.patch(obj, {"metadata": {"labels": {"turn": str(chance.randrange(100))}}})


def test_every_kind_that_a_worker_stores_is_mirrored():
    assert KINDS.keys() == STORED_KINDS.keys()


@pytest.mark.slow
def test_the_mirror_equals_the_cluster_after_random_changes_and_a_restart_that_adds_an_api(
    plane, sandbox, installation
):
    chance, client = random.Random(8), installation.client
    churn(plane, sandbox, chance, 150)
    assert_converges(plane, installation)
    assert client.describe().lag.ToMilliseconds() <= SILENCE * 1000
    assert "does not serve DeviceTaintRule" in installation.sync.output()

    # Changes made before a restart cannot be watched for after it, so those that a paused mirror misses need a list.
    installation.sync.popen.send_signal(signal.SIGSTOP)
    try:
        time.sleep(1.1)
        churn(plane, sandbox, chance, 60)
        plane.api_server.kill()
    finally:
        installation.sync.popen.send_signal(signal.SIGCONT)
    try:
        installation.wait_until(lambda: "heartbeats stop: cannot watch" in installation.sync.output())
        installation.wait_until(lambda: client.describe().not_ready)
        with pytest.raises(FailedPrecondition, match="silent"):
            client.reserve(a_pod("p"))
    finally:
        plane.restart("--runtime-config=resource.k8s.io/v1alpha3=true")
    spec = {"deviceSelector": {"driver": DRIVER, "pool": sandbox.name}, "taint": {"key": "k", "effect": "NoSchedule"}}
    rule = plane.create(manifest("resource.k8s.io/v1alpha3", "DeviceTaintRule", sandbox.name, spec=spec))
    churn(plane, sandbox, chance, 100)
    assert_converges(plane, installation)
    assert installation.stored(rule)
    assert "Traceback" not in installation.sync.output()


@pytest.mark.slow
def test_the_mirror_survives_a_worker_that_restarts_and_a_store_that_rolls_back_or_is_lost(plane, sandbox):
    chance = random.Random(9)
    with RedisServer() as redis, Installation(plane, redis.url) as own:
        own.worker.kill()
        churn(plane, sandbox, chance, 30)
        own.worker.start()
        assert_converges(plane, own)
        assert "lost history" not in own.sync.output()

        with Redis.from_url(redis.url) as store:
            saved = {key: store.dump(key) for key in store.keys()}  # noqa: SIM118
            own.wait_for(plane.create(*sandbox.node("late")))
            with store.pipeline() as rollback:
                rollback.flushall()
                for key, value in saved.items():
                    rollback.restore(key, 0, value)
                rollback.execute()
            own.wait_until(lambda: "lost history" in own.sync.output())
            assert_converges(plane, own)

            store.flushall()
            own.wait_until(lambda: own.sync.output().count("lost history") >= 2)
            assert_converges(plane, own)
        assert own.sync.stop() == 0


@pytest.mark.slow
def test_a_forbidden_kind_is_reported_and_not_taken_for_empty(plane, sandbox):
    role = plane.admin.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/moorage-sync")
    rules = [{**rule, "resources": [each for each in rule["resources"] if each != "pods"]} for rule in role["rules"]]
    rbac, subject = "rbac.authorization.k8s.io", {"kind": "ServiceAccount", "name": "s", "namespace": sandbox.name}
    narrow = manifest(f"{rbac}/v1", "ClusterRole", sandbox.name, rules=rules)
    reference = {"apiGroup": rbac, "kind": "ClusterRole", "name": sandbox.name}
    binding = manifest(f"{rbac}/v1", "ClusterRoleBinding", sandbox.name, roleRef=reference, subjects=[subject])
    plane.create(narrow, binding, manifest("v1", "ServiceAccount", "s", sandbox.name))
    with Installation(plane, kubeconfig=plane.kubeconfig_of(sandbox.name, "s"), ready=False) as own:
        own.wait_until(lambda: "cannot list Pod: Kubernetes says: pods is forbidden" in own.sync.output())
        own.wait_for(plane.create(*sandbox.node("a")))
        assert own.client.describe().not_ready == "its mirror has not synced Pod yet"
        plane.patch(narrow, {"rules": role["rules"]})
        assert_converges(plane, own)


def test_an_unreadable_object_is_named_and_holds_up_no_other(plane, sandbox, installation):
    node, _ = sandbox.node("spoilt")
    installation.wait_for(plane.create(node))
    pods = [sandbox.pod(name, schedulerName="nobody") for name in "abcde"]
    refused = sandbox.pod("refused", schedulerName="nobody", annotations=BAD_GROUPS)
    plane.create(*pods[:2], refused, *pods[2:])
    plane.patch(node, {"metadata": {"annotations": BAD_GROUPS}})
    installation.wait_for(*pods)
    installation.wait_until(lambda: "of which 2 cannot be read" in installation.sync.output())
    assert f"cannot read Pod {sandbox.name}/refused" in installation.sync.output()
    installation.wait_until_ready()
    (refusal,) = installation.client.reserve(sandbox.pod("p")).decisions
    assert dict(funnel(refusal))["UNREADABLE_OBJECT"] == 1
    assert installation.client.describe().kubernetes_version == "1.34"
    plane.patch(node, {"metadata": {"annotations": None}})
    plane.delete(refused)
    assert_converges(plane, installation)
    installation.wait_until(lambda: not installation.client.describe().unreadable)


def test_a_bound_pod_that_cannot_be_stored_stops_the_heartbeat_until_it_is_gone(plane, sandbox, installation):
    """Moorage refuses updates for a UID that somebody has deleted from it."""
    installation.wait_for(pod := plane.create(sandbox.pod("p", nodeName="somewhere")))
    installation.client.delete(f"Pod/{sandbox.name}/p")
    plane.patch(pod, {"metadata": {"labels": {"still": "here"}}})
    installation.wait_until(lambda: installation.client.describe().not_ready)
    assert f"heartbeats stop: cannot store Pod {sandbox.name}/p" in installation.sync.output()
    plane.delete(pod)
    installation.wait_until_ready()


@pytest.mark.slow
def test_a_store_that_mirrored_another_cluster_is_overwritten(plane, sandbox):
    node = plane.create(*sandbox.node("a"))
    earlier = [a_node(name, uid="earlier") for name in (node["metadata"]["name"], "gone")]
    earlier[0]["metadata"]["resourceVersion"] = str(10**9)
    with Installation(plane, ready=False) as own:
        own.sync.kill()
        own.client.apply(earlier)
        own.sync.start()
        wait_until(lambda: not own.stored(earlier[1]))
        assert_converges(plane, own)


def test_environments_and_commands_do_not_leave_the_mirror(plane, sandbox):
    pod = sandbox.pod(
        "p", schedulerName="nobody", annotations={"kubectl.kubernetes.io/last-applied-configuration": "hush"}
    )
    pod["spec"]["containers"][0] |= {"env": [{"name": "KEY", "value": "hush"}], "command": ["hush"], "args": ["hush"]}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    plane.create(pod, daemons := manifest("apps/v1", "DaemonSet", "d", sandbox.name, spec=spec))
    status = {"name": "main", "image": "app", "state": {"waiting": {"message": "cannot run hush"}}}
    plane.patch(pod, {"status": {"containerStatuses": [status]}}, "/status")
    for obj in (pod, daemons):
        assert "hush" in json.dumps(plane.get(obj))
        sent = json.dumps(as_listed(plane, obj["kind"]))
        assert sandbox.name in sent
        assert "hush" not in sent
    plane.delete(daemons)


def test_a_scheduler_binds_nothing_until_the_cluster_is_mirrored(plane):
    with running_worker() as worker, command(plane, "schedule", worker.address) as scheduler:
        scheduler.wait_until(lambda: "not mirrored; run `moorage sync`" in scheduler.output())
