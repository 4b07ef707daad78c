"""Mirroring the kinds of other schedulers, which a cluster may lack and a mirror may not be allowed to list."""

import json

import pytest

from moorage import AsyncClient, Client
from moorage_kube.mirror.load import copy_cluster
from tests.clients.kubernetes.helpers import ONE_PLANE, Installation, as_listed, install_crd
from tests.support.control_plane import with_kubernetes
from tests.support.objects import a_pod, manifest
from tests.support.workers import running_worker

pytestmark = [ONE_PLANE, pytest.mark.slow]

VOLCANO = "PodGroup.scheduling.volcano.sh"
RBAC = "rbac.authorization.k8s.io"


def test_a_kind_is_mirrored_from_when_its_crd_is_installed_until_it_is_removed(plane, sandbox, installation):
    topology = manifest("kai.scheduler/v1alpha1", "Topology", sandbox.name, spec={"levels": [{"nodeLabel": "row"}]})
    template = {"spec": a_pod("p")["spec"]}
    template["spec"]["containers"][0]["env"] = [{"name": "TOKEN", "value": "hunter2"}]
    spec = {"leaderWorkerTemplate": {"size": 2, "leaderTemplate": template, "workerTemplate": template}}
    leaders = manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "serve", sandbox.name, spec=spec)
    crd = install_crd(plane, topology)
    install_crd(plane, leaders)
    plane.create(topology, leaders)
    installation.wait_for(topology, leaders)
    sent = json.dumps(as_listed(plane, "LeaderWorkerSet.leaderworkerset.x-k8s.io"))
    assert "workerTemplate" in sent
    assert "hunter2" not in sent

    plane.delete(crd)
    installation.wait_until(lambda: not plane.get(crd) and not installation.stored(topology))
    installation.wait_until_ready()


def test_a_forbidden_kind_refuses_only_the_pods_that_need_it(plane, sandbox):
    group = manifest("scheduling.volcano.sh/v1beta1", "PodGroup", "job", sandbox.name, spec={"minMember": 1})
    member = sandbox.pod("member", annotations={"scheduling.k8s.io/group-name": "job"})
    install_crd(plane, group)
    rules = plane.admin.get(f"/apis/{RBAC}/v1/clusterroles/moorage-sync")["rules"]
    older = [rule for rule in rules if "scheduling.volcano.sh" not in rule["apiGroups"]]
    role = manifest(f"{RBAC}/v1", "ClusterRole", sandbox.name, rules=older)
    subjects = [{"kind": "ServiceAccount", "name": "s", "namespace": sandbox.name}]
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": sandbox.name}
    binding = manifest(f"{RBAC}/v1", "ClusterRoleBinding", sandbox.name, roleRef=reference, subjects=subjects)
    plane.create(role, binding, manifest("v1", "ServiceAccount", "s", sandbox.name), group, *sandbox.node("a"))
    kubeconfig = plane.kubeconfig_of(sandbox.name, "s")

    def assert_only_the_member_is_refused(client):
        assert client.reserve(sandbox.pod("plain")).decisions[0].node
        assert f"{VOLCANO} is not mirrored" in client.reserve(member).decisions[0].message

    with running_worker() as worker, Client(worker.address) as client:

        async def copy(kube):
            async with AsyncClient(worker.address) as target:
                await copy_cluster(kube, target)

        with_kubernetes(kubeconfig, copy)
        assert_only_the_member_is_refused(client)

    with Installation(plane, kubeconfig=kubeconfig) as own:
        assert_only_the_member_is_refused(own.client)
        plane.patch(role, {"rules": rules})
        own.wait_until(lambda: own.client.allocate(member).decisions[0].node)
        (warning,) = [line for line in own.sync.output().splitlines() if "WARNING" in line]
        assert f"{VOLCANO} is not mirrored" in warning
        assert "deploy/kubernetes/sync.yaml" in warning

        # Without a watch, the copy of the PodGroup would go stale.
        list_only = {"apiGroups": ["scheduling.volcano.sh"], "resources": ["podgroups"], "verbs": ["list"]}
        plane.patch(role, {"rules": [*older, list_only]})
        own.wait_until(lambda: VOLCANO not in own.client.describe().mirror.kinds)
        own.wait_until_ready()
        assert f"{VOLCANO} is not mirrored" in own.client.reserve(member).decisions[0].message
