"""Moorage accepts every object that a real API server accepts, both as it was sent and as it came back.

The objects are random and unusual, and are sent as dry runs.
"""

import json
import random

import pytest

from moorage_kube.api.client import KubernetesError
from moorage_server.manifests import InvalidInput, read_object, unpack_object
from moorage_server.model.pods import Pod
from tests.e2e.unusual_objects import unusual_other_object, unusual_pod, unusual_status
from tests.support.control_plane import ControlPlane, path_of
from tests.support.objects import a_pod

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("api_server_accepts")]

GATES = "ContainerRestartRules=true,PodLevelResources=true"
COUNT = 1000


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane"), GATES, controllers=False) as running:
        yield running


def collection_of(document):
    return path_of(document, named=False).replace("capacitys", "capacities")


def problem_with(document):
    """Why Moorage does not accept the object, or None if it does."""
    try:
        obj = read_object(document)
    except InvalidInput as error:
        return str(error)
    if isinstance(obj, Pod) and obj.unsupported:
        return f"cannot evaluate {obj.unsupported}"
    return None if unpack_object(obj.packed) == obj else "differs after it is stored"


def check(documents, send):
    accepted, problems = 0, []
    for sent in documents:
        try:
            returned = send(sent)
        except KubernetesError as error:
            if error.code in (400, 403, 422):
                continue
            raise
        accepted += 1
        problems += [f"{found}\n{json.dumps(each)}" for each in (sent, returned) if (found := problem_with(each))]
    assert not problems, "\n\n".join(problems[:5])
    # The objects must be near the limit of what is valid, on both sides of it.
    assert 0.3 * len(documents) < accepted < len(documents)


@pytest.mark.parametrize("make", [unusual_pod, unusual_other_object])
def test_new_objects(plane, make):
    rng = random.Random(1)
    documents = [make(rng) for _ in range(COUNT)]
    check(documents, lambda document: plane.admin.send("POST", collection_of(document), document, dryRun="All"))


def test_the_status_of_a_bound_pod(plane):
    rng = random.Random(1)
    pod = plane.create(a_pod("bound", nodeName="n"))
    documents = [{**pod, "status": unusual_status(rng)} for _ in range(COUNT // 2)]
    check(documents, lambda document: plane.admin.send("PUT", path_of(pod) + "/status", document, dryRun="All"))
