import asyncio
import json
import time

import pytest

from moorage_kube.api.client import KubernetesError
from moorage_kube.api.kinds import NAMESPACES
from moorage_kube.api.watcher import Watcher
from tests.clients.kubernetes.helpers import ONE_PLANE
from tests.support.api_proxy import BUSY, ApiProxy
from tests.support.control_plane import with_kubernetes

pytestmark = ONE_PLANE

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def who_am_i(kube):
    return (await kube.send("POST", WHO_AM_I, {}))["status"]["userInfo"]


def with_user(plane, folder, user):
    settings = json.loads(plane.kubeconfig.read_text())
    settings["users"][0]["user"] = user
    (folder / "config").write_text(json.dumps(settings))
    return folder / "config"


def token_of(kubeconfig):
    return json.loads(kubeconfig.read_text())["users"][0]["user"]["token"]


def test_a_kubeconfig_s_impersonation_is_honoured(plane, tmp_path):
    user = {"as": "ada", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"example.com/team": ["ml"]}}
    found = with_kubernetes(with_user(plane, tmp_path, {"token": token_of(plane.kubeconfig), **user}), who_am_i)
    groups = ["a", "b", "system:authenticated"]
    assert found == {"username": "ada", "uid": "7", "groups": groups, "extra": {"example.com/team": ["ml"]}}


@pytest.mark.parametrize("first", ["has expired", "is still valid"])
def test_a_rotated_token_file_is_read_again(plane, tmp_path, monkeypatch, first):
    file = tmp_path / "token"
    file.write_text("expired\n" if first == "has expired" else token_of(plane.kubeconfig))
    if first == "is still valid":
        monkeypatch.setattr("moorage_kube.api.credentials._REREAD_SECONDS", 0.0)

    async def rotate_and_ask(kube):
        file.write_text(token_of(plane.kubeconfig_of("moorage", "moorage-sync")) + "\n")
        return await who_am_i(kube)

    found = with_kubernetes(with_user(plane, tmp_path, {"tokenFile": str(file)}), rotate_and_ask)
    assert found["username"] == "system:serviceaccount:moorage:moorage-sync"


def test_a_token_that_stays_wrong_is_an_error(plane, tmp_path):
    with pytest.raises(KubernetesError) as raised:
        with_kubernetes(with_user(plane, tmp_path, {"token": "wrong"}), who_am_i)
    assert raised.value.code == 401


def test_a_request_is_repeated_only_after_the_wait_that_a_429_names(plane, tmp_path):
    arrivals = []

    def busy_at_first(method, path):
        arrivals.append(time.monotonic())
        return BUSY if len(arrivals) == 1 else None

    with ApiProxy(plane.kubeconfig, tmp_path, busy_at_first) as proxy:
        assert with_kubernetes(proxy.kubeconfig, who_am_i)["username"] == "admin"
    first, second = arrivals
    assert second - first >= 1


def test_a_429_whose_wait_is_past_the_deadline_is_raised_as_not_applied(plane, tmp_path):
    with ApiProxy(plane.kubeconfig, tmp_path, lambda *_: BUSY) as proxy, pytest.raises(KubernetesError) as raised:
        with_kubernetes(proxy.kubeconfig, lambda kube: kube.send("POST", WHO_AM_I, {}, seconds=1))
    error = raised.value
    assert (error.code, error.retry_after, error.may_have_applied, len(proxy.faults_made)) == (429, 1, False, 1)


def test_a_closed_watch_leaves_no_task(plane):
    async def open_and_close(kube):
        seen = asyncio.Queue()
        version = (await kube.get(NAMESPACES.path()))["metadata"]["resourceVersion"]
        watcher = Watcher(kube, NAMESPACES, version, 600, seen.put)
        await kube.send("POST", NAMESPACES.path(), {"metadata": {"generateName": "watched-"}})
        await asyncio.wait_for(seen.get(), 30)
        watcher.close()
        await asyncio.wait([watcher.task], timeout=30)
        return len(asyncio.all_tasks())

    assert with_kubernetes(plane.kubeconfig, open_and_close) == 1
