import kubernetes
import pytest

from moorage import AsyncClient, InvalidArgument
from moorage_kube.binding import BindingFailed, reserve_and_bind
from tests.clients.kubernetes.helpers import ONE_PLANE, devices_of
from tests.support.api_proxy import FORBID, ApiProxy
from tests.support.control_plane import with_kubernetes

pytestmark = ONE_PLANE


def run(installation, kubeconfig, pods, **options):
    async def bind(kube):
        async with AsyncClient(installation.worker.address) as client:
            return await reserve_and_bind(kube, client, pods, scheduler_name="mine", **options)

    return with_kubernetes(kubeconfig, bind)


@pytest.fixture
def pending(plane, sandbox, installation):
    """Two pods with a claim each, and two nodes with a device each."""
    sandbox.scheduler = "mine"
    given = [*sandbox.node("a", 1), *sandbox.node("b", 1), sandbox.claim("p"), sandbox.claim("q")]
    plane.create(*given)
    installation.wait_for(*given)
    return [plane.create(sandbox.pod(name, claims=[name])) for name in "pq"]


def test_the_official_client_s_pods_are_bound_to_the_caller_s_nodes(plane, sandbox, installation, pending):
    with kubernetes.config.new_client_from_config(str(plane.kubeconfig)) as official:
        pods = kubernetes.client.CoreV1Api(official).list_namespaced_pod(sandbox.name).items
    decisions = run(installation, plane.kubeconfig, pods, nodes=[f"{sandbox.name}-b"])
    assert [each.node for each in decisions] == [f"{sandbox.name}-b", ""]
    assert list(map(sandbox.node_of, pending)) == ["b", ""]
    assert list(map(devices_of, sandbox.claims())) == [[(f"{sandbox.name}-b", "gpu-0")], []]


def test_a_pod_that_cannot_be_bound_is_undone_and_named(plane, sandbox, installation, pending, tmp_path):
    proxy = ApiProxy(plane.kubeconfig, tmp_path, lambda _, path: FORBID if path.endswith("/q/binding") else None)
    with proxy, pytest.raises(BindingFailed) as raised:
        run(installation, proxy.kubeconfig, pending)
    assert list(raised.value.errors) == [f"{sandbox.name}/q"]
    assert [bool(sandbox.node_of(pod)) for pod in pending] == [True, False]
    assert [len(devices_of(claim)) for claim in sandbox.claims()] == [1, 0]
    assert not list(installation.client.list_reservations(pod=f"{sandbox.name}/q"))


def test_no_pods_are_no_error_and_a_pod_that_was_never_created_is(plane, sandbox, installation):
    assert run(installation, plane.kubeconfig, []) == []
    with pytest.raises(InvalidArgument, match=r"no metadata\.uid"):
        run(installation, plane.kubeconfig, [sandbox.pod("draft")])
