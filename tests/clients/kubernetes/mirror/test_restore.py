"""The mirror of a cluster whose etcd is restored or whose API server is upgraded."""

import shutil
import signal

import pytest

from tests.clients.kubernetes.helpers import DEPLOY, Installation, Sandbox
from tests.clients.kubernetes.mirror.test_mirror import assert_converges
from tests.support.control_plane import ControlPlane

pytestmark = [pytest.mark.xdist_group("restored-control-plane"), pytest.mark.slow]


@pytest.fixture(scope="module")
def own_plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restored")
    with ControlPlane(folder, feature_gates="AllAlpha=false", controllers=False) as plane:
        plane.kubectl("apply", "-k", DEPLOY)
        plane.data = folder / "etcd"
        yield plane


def while_stopped(plane, change):
    plane.api_server.kill()
    plane.etcd.stop()
    change()
    plane.etcd.start()
    plane.restart()


def write_often(plane, obj, times):
    for turn in range(times):
        plane.patch(obj, {"metadata": {"labels": {"turn": str(turn)}}})


@pytest.mark.parametrize("overtaken", [False, True], ids=["versions stay lower", "versions pass the old ones"])
def test_the_mirror_follows_a_restore_of_etcd(own_plane, tmp_path, overtaken):
    plane, sandbox, backup = own_plane, Sandbox(own_plane), tmp_path / "backup"
    (node, _), (busy, _) = sandbox.node("a", cpu="4"), sandbox.node("busy")
    name = node["metadata"]["name"]
    deleted, unbound = sandbox.pod("deleted", nodeName=name), sandbox.pod("unbound")
    plane.create(node, busy, deleted, unbound)
    while_stopped(plane, lambda: shutil.copytree(plane.data, backup))
    # The mirror samples the resourceVersion only now and then, so even its first sample must be well past the backup.
    write_often(plane, busy, 60)
    with Installation(plane) as own:
        plane.patch(node, {"status": {"allocatable": {"cpu": "64"}}}, "/status")
        plane.delete(deleted)
        binding = {"metadata": {"name": "unbound"}, "target": {"name": name}}
        plane.admin.send("POST", f"/api/v1/namespaces/{sandbox.name}/pods/unbound/binding", binding)
        plane.create(sandbox.pod("lost", nodeName=name))
        write_often(plane, busy, 5)
        assert_converges(plane, own)

        def restore():
            shutil.rmtree(plane.data)
            shutil.copytree(backup, plane.data)

        own.sync.popen.send_signal(signal.SIGSTOP)
        try:
            while_stopped(plane, restore)
            write_often(plane, busy, 200 if overtaken else 0)
        finally:
            own.sync.popen.send_signal(signal.SIGCONT)
        assert_converges(plane, own)
        own.wait_until_ready()
        assert ("as after a restore of etcd" in own.sync.output()) != overtaken
        assert own.client.snapshot(nodes=name, sections="nodes").nodes[0].free["cpu"] == 3000


def test_the_mirror_sets_the_emulated_version_and_follows_an_upgrade(own_plane):
    own_plane.restart("--emulated-version=1.33")
    with Installation(own_plane) as own:
        assert own.client.describe().kubernetes_version == "1.33"
        own_plane.api_server.command.pop()
        own_plane.restart()
        own.wait_until(lambda: own.client.describe().kubernetes_version == "1.34")
