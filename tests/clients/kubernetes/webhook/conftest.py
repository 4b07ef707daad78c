import pytest

from tests.clients.kubernetes.components import rendered
from tests.clients.kubernetes.webhook.helpers import OtherScheduler, WebhookProcess, configured


@pytest.fixture(scope="package")
def manifests(plane, tmp_path_factory):
    """With the webhook's component, whose role is put in force."""
    found = rendered(plane, tmp_path_factory.mktemp("deploy"), "webhook")
    role = [found[kind, "moorage-webhook"] for kind in ("ServiceAccount", "ClusterRole", "ClusterRoleBinding")]
    for obj in role:
        if not plane.get(obj):
            plane.create(obj)
    return found


@pytest.fixture(scope="package")
def webhook(plane, installation, manifests):
    """The copy that the API server calls."""
    with WebhookProcess(plane, installation.worker.address) as copy, configured(plane, manifests, "guarded", copy.port):
        probe = OtherScheduler(plane, "guarded", installation)
        probe.create(pod := probe.pod("probe"))
        probe.wait_until_denied(pod, "absent")
        yield copy


@pytest.fixture
def other(plane, installation, webhook):
    yield OtherScheduler(plane, "guarded", installation)
    assert "Traceback" not in webhook.output()
