import importlib.util
import inspect
import json
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import grpc
import pytest

import moorage
from moorage.v1 import cluster_pb2, placement_pb2
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE, ChosenDevice, DeviceChoice
from moorage.v1.hold_pb2 import HOLD_PHASE_CONFIRMED
from tests.support.objects import DRIVER, a_claim, a_class, a_node, a_pod, a_slice, gpus


def names(client, kind):
    return [json.loads(each.text)["metadata"]["name"] for each in client.list_objects(kind, page_size=2)]


def test_the_public_surface_is_exactly_this():
    errors = "Aborted DeadlineExceeded FailedPrecondition InvalidArgument MoorageError NotFound OutOfRange"
    errors += " PermissionDenied ResourceExhausted Unauthenticated Unavailable"
    others = "AsyncClient AsyncLease AsyncSyncSession Client Lease Manifests SyncSession Tls"
    assert sorted(moorage.__all__) == sorted(f"{errors} {others}".split())
    assert all(getattr(moorage, name) for name in moorage.__all__)


def test_both_clients_have_the_same_documented_method_for_every_rpc():
    services = [each for module in (cluster_pb2, placement_pb2) for each in module.DESCRIPTOR.services_by_name.values()]
    for rpc in (method.name for service in services for method in service.methods):
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", rpc).lower()
        blocking, asynchronous = getattr(moorage.Client, name), getattr(moorage.AsyncClient, name)
        assert blocking.__doc__
        assert blocking.__doc__ == asynchronous.__doc__
        assert inspect.signature(blocking).parameters == inspect.signature(asynchronous).parameters


def run_with_only_the_clients_libraries(folder, *arguments):
    """Runs Python with nothing but what moorage-client installs: the package, its libraries and their dependency."""
    for name in ("moorage", "grpc", "google.protobuf", "msgspec", "typing_extensions"):
        path = Path(importlib.util.find_spec(name).origin)
        path = path.parent if path.name == "__init__.py" else path
        path = path.parent if "." in name else path
        (folder / path.name).symlink_to(path)
    return subprocess.run(
        [sys.executable, "-S", "-E", *arguments], cwd=folder, capture_output=True, text=True, check=False
    )


def test_the_client_works_with_only_its_three_libraries(worker, tmp_path):
    script = f"from moorage import *; print(Client({worker.address!r}).apply({a_node('n')!r}).written)"
    result = run_with_only_the_clients_libraries(tmp_path, "-c", script)
    assert (result.stdout, result.stderr) == ("1\n", "")


def test_the_clients_source_imports_only_its_three_libraries():
    imported = set()
    for file in Path(moorage.__file__).parent.rglob("*.py"):
        if file.name != "__main__.py":
            imported.update(re.findall(r"^ *(?:from (?=\S+ import )|import )(\w+)", file.read_text(), re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"moorage", "grpc", "google", "msgspec"}


def test_without_the_cli_python_m_moorage_says_what_to_install(tmp_path):
    result = run_with_only_the_clients_libraries(tmp_path, "-m", "moorage", "--help")
    assert result.returncode == 2
    assert "uninstall moorage-client and install moorage" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_reservation_is_made_renewed_confirmed_listed_and_released(client):
    made = client.reserve([a_pod("a"), a_pod("b")], ttl=timedelta(minutes=1), owner="me")
    assert client.renew(made.reservation_id, ttl=600).expire_time.seconds > made.expire_time.seconds + 500
    client.confirm(made.reservation_id, "a")
    client.release(made.reservation_id, ["default/b"])
    (listed,) = client.list_reservations(owner="me", pod="a")
    assert [(hold.pod.name, hold.phase) for hold in listed.holds] == [("a", HOLD_PHASE_CONFIRMED)]
    client.release(made.reservation_id)
    assert list(client.list_reservations()) == []


def test_a_refusal_is_an_answer_and_can_be_rechecked(client):
    refused = client.reserve(a_pod("big", cpu="20"))
    assert refused.decisions[0].outcome == OUTCOME_UNSCHEDULABLE
    assert not client.recheck(refused).may_fit
    client.apply(a_node("large", cpu="32"))
    assert client.recheck(refused).may_fit


@pytest.mark.parametrize(("nodes", "want"), [("n2", "n2"), (["n1"], "n1"), ([], "")])
def test_a_node_filter_is_never_widened(client, nodes, want):
    assert client.allocate(a_pod("a"), nodes=nodes).decisions[0].node == want


def test_an_empty_list_never_stands_for_all(client):
    made = client.reserve(a_pod("a"))
    for call in (client.confirm, client.release):
        with pytest.raises(moorage.InvalidArgument, match="pods: is empty"):
            call(made.reservation_id, [])
    with pytest.raises(moorage.InvalidArgument, match="nodes: is empty"):
        client.snapshot(nodes=[])


def test_policy_and_candidates_reach_the_worker(client):
    client.apply(a_pod("there", nodeName="n1"))
    spread, packed = (
        client.allocate(a_pod("a"), policy=each, candidates=2).decisions[0] for each in ("spread", "pack")
    )
    assert [each.node for each in spread.candidates] == ["n2", "n1"]
    assert packed.node == "n1"


def test_a_topology_key_makes_a_gang(client):
    answer = client.reserve([a_pod("a"), a_pod("b")], topology_key="rack")
    assert answer.gangs[0].placed
    assert len({each.node for each in answer.decisions}) == 1
    joined = client.reserve(a_pod("c"), join=answer.reservation_id)
    assert joined.decisions[0].node == answer.decisions[0].node


def test_chosen_devices_are_used(client):
    client.apply([a_class(), a_slice("n1", gpus(3))])
    device = ChosenDevice(request="gpu", driver=DRIVER, pool="n1", device="gpu-2")
    choice = DeviceChoice(pod=ObjectRef(name="a"), claim="c", devices=[device])
    answer = client.allocate([a_pod("a", claims=["c"]), a_claim("c")], devices=[choice], allocation_as_json=True)
    assert json.loads(answer.decisions[0].claims[0].allocation_json)["devices"]["results"][0]["device"] == "gpu-2"


def test_replace_victims_and_position_reach_the_worker(client):
    before = client.apply(a_pod("victim", cpu="8", nodeName="n1"))
    first = client.reserve(a_pod("a", cpu="8"), if_position=before)
    with pytest.raises(moorage.FailedPrecondition):
        client.reserve(a_pod("b"), if_position=before)
    assert client.reserve(a_pod("b", cpu="8"), replace=first.reservation_id).decisions[0].node == "n2"
    assert client.reserve(a_pod("c", cpu="8"), victims="victim").decisions[0].outcome == OUTCOME_PLACED


def test_listings_follow_their_pages(client, proxy):
    client.apply(a_pod(f"p{index}") for index in range(5))
    assert names(client, "Pod") == [f"p{index}" for index in range(5)]
    assert proxy.calls.count("ListObjects") == 3
    made = {client.reserve(a_pod(f"r{index}")).reservation_id for index in range(3)}
    assert {each.id for each in client.list_reservations(page_size=1)} == made


def test_delete_takes_names_and_references(client):
    client.apply(a_pod("a", namespace="ml"))
    assert client.delete(["Pod/ml/a", ObjectRef(kind="Node", name="n1"), "Node/absent"]).deleted == 2


def test_a_snapshot_that_is_cut_off_starts_again_and_comes_as_one_message(client, proxy):
    client.apply(a_pod(f"p{index:04}", labels={f"k{key}": "v" * 60 for key in range(30)}) for index in range(1200))
    proxy.lose_reply("Snapshot", after=1)
    snapshot = client.snapshot(sections=["nodes", "pods"])
    assert proxy.calls.count("Snapshot") == 2
    assert [each.name for each in snapshot.pods] == [f"p{index:04}" for index in range(1200)]
    assert len(snapshot.nodes) == 2


def test_settings_heartbeats_and_clusters(client, cluster):
    client.configure(feature_gates={"DRAAdminAccess": False}, mirror=cluster_pb2.MirrorSettings(enabled=True))
    client.heartbeat(lag=1.5)
    described = client.describe()
    assert (described.feature_gates["DRAAdminAccess"], described.lag.ToMilliseconds()) == (False, 1500)
    assert cluster in client.list_clusters().clusters


def test_a_sync_deletes_what_was_not_added(client, proxy):
    proxy.refuse("Sync")
    with client.sync("Node") as sync:
        sync.add(a_node("n3"))
        sync.add([a_node("n1")])
    assert (sync.total.written, sync.total.deleted) == (2, 1)
    assert names(client, "Node") == ["n1", "n3"]


def test_a_sync_that_is_left_by_an_error_deletes_nothing(client):
    with pytest.raises(ZeroDivisionError), client.sync("Node"):
        raise ZeroDivisionError
    assert names(client, "Node") == ["n1", "n2"]


@pytest.mark.parametrize("page", [a_node("n1", cpu="lots"), b"\xff"], ids=["by the worker", "by the client"])
def test_a_sync_with_a_refused_page_cannot_finish(client, page):
    with (
        pytest.raises(moorage.MoorageError),
        client.sync("Node") as sync,
        pytest.raises(moorage.InvalidArgument),
    ):
        sync.add(page)
    assert names(client, "Node") == ["n1", "n2"]


def test_an_error_has_its_own_class_and_its_cause(client):
    with pytest.raises(moorage.NotFound) as caught:
        client.using(cluster="absent").describe()
    assert caught.value.__cause__.code() is grpc.StatusCode.NOT_FOUND


BAD_ARGUMENTS = {
    "policy": ({"policy": "tight"}, "use one of spread, pack, least-fragmentation"),
    "ttl": ({"ttl": float("nan")}, "ttl: nan is out of range"),
    "zero ttl": ({"ttl": 0}, "ttl: 0s is out of range"),
    "count": ({"min_count": -1}, "min_count: -1 is out of range"),
    "victim": ({"victims": ["a/b/c"]}, "does not name an object"),
}


@pytest.mark.parametrize(("options", "message"), BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS.keys())
def test_a_bad_argument_is_named(direct, options, message):
    with pytest.raises(moorage.InvalidArgument, match=message):
        direct.reserve(a_pod("a"), **options)


def test_a_misspelt_option_is_not_ignored(direct):
    with pytest.raises(TypeError, match="topology"):
        direct.reserve(a_pod("a"), topology="rack")


def test_a_pods_hold_can_be_listed_without_the_rest_of_its_reservation(client):
    client.reserve([a_pod("a"), a_pod("b")])
    for only, names in ((False, ["a", "b"]), (True, ["b"])):
        (listed,) = client.list_reservations(pod="b", only_hold_of_pod=only)
        assert [hold.pod.name for hold in listed.holds] == names
