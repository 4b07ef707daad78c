import os

import pytest

from tests.clients.kubernetes.helpers import DEPLOY, Installation, Sandbox
from tests.support.control_plane import ControlPlane
from tests.support.objects import a_class


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """No test can fall back on the developer's kubeconfig or server, or on a pod's service account."""
    for name in [name for name in os.environ if name.startswith(("MOORAGE_", "KUBERNETES_"))]:
        if name != "MOORAGE_TOOLS":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    """With the shipped manifests applied. Nothing runs their pods, but their roles are in force."""
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        running.kubectl("apply", "--validate=strict", "-k", DEPLOY)
        running.create(a_class())
        yield running


@pytest.fixture(scope="package")
def installation(plane):
    with Installation(plane) as running:
        yield running


@pytest.fixture
def sandbox(plane):
    return Sandbox(plane)
