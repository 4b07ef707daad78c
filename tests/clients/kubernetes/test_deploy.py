import pytest

from moorage_cli import main
from moorage_kube.api.client import Kubernetes, KubernetesError
from tests.clients.kubernetes.scenes import ONE_PLANE

pytestmark = ONE_PLANE


def test_the_api_server_accepts_the_manifests_under_the_restricted_pod_policy(plane):
    """A workload that breaks the namespace's policy would be accepted, with a warning."""
    assert plane.installed.stderr == ""
    assert plane.installed.stdout.count(" created\n") == 16


def test_every_container_s_arguments_parse(plane):
    deployments = plane.admin.get("/apis/apps/v1/namespaces/moorage/deployments")["items"]
    lines = [each["spec"]["template"]["spec"]["containers"][0]["args"] for each in deployments]
    parsed = [main.get_command(None, name).make_context(name, flags).info_name for name, *flags in lines]
    assert sorted(parsed) == ["schedule", "serve", "sync"]


DENIED = {
    "the mirror writes": ("sync", "PATCH", "/api/v1/namespaces/default/pods/p/status"),
    "the mirror reads secrets": ("sync", "GET", "/api/v1/secrets"),
    "the scheduler reads secrets": ("schedule", "GET", "/api/v1/secrets"),
    "the scheduler changes a pod's spec": ("schedule", "PATCH", "/api/v1/namespaces/default/pods/p"),
    "the scheduler deletes a pod": ("schedule", "DELETE", "/api/v1/namespaces/default/pods/p"),
}


@pytest.mark.parametrize(("role", "method", "path"), DENIED.values(), ids=DENIED.keys())
def test_the_roles_allow_nothing_more(plane, role, method, path):
    with pytest.raises(KubernetesError) as raised:
        Kubernetes(plane.kubeconfig_of("moorage", f"moorage-{role}")).send(method, path, {})
    assert raised.value.code == 403
