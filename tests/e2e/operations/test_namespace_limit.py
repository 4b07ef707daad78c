"""A token that is limited to the namespace `mine`, on clusters where the namespace `secret` has pods too."""

import itertools
import json

import pytest
from google.protobuf.descriptor import FieldDescriptor

from moorage import Client, FailedPrecondition, PermissionDenied
from moorage_server.rpc.middleware.access import AccessFile, Caller
from moorage_server.rpc.middleware.redaction import PROSE_FIELDS, redact_text
from moorage_server.worker.options import CannotStart
from tests.e2e.operations.test_access import METHODS, SERVED, first_reply, token, write_callers
from tests.support.held_plans import a_plan, move
from tests.support.objects import a_claim, a_class, a_node, a_pod, a_request, a_slice, gpus, manifest
from tests.support.plans import running
from tests.support.queues import KUEUE, a_flavor, group, kueue
from tests.support.workers import running_worker

OPEN = {"Allocate", "Reserve", "Preempt", "Confirm", "Release", "Renew", "TakeOver", "Recheck", "ListClusters"}
OPEN |= {"FindRemedies"}
OPEN_WITHIN_NAMESPACES = {"Snapshot", "ListObjects", "ListReservations", "ListQueues"}
HOSTNAME = "kubernetes.io/hostname"
_clusters = itertools.count()


def mine(name="pod", cpu="1", **fields):
    return a_pod(name, cpu, namespace="mine", **fields)


def theirs(name="classified", cpu="1", **fields):
    return a_pod(name, cpu, namespace="secret", **fields)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    team = {"name": "team", "token": token("team"), "roles": {"*": "reserve"}, "namespaces": ["mine", "spare"]}
    path = write_callers(tmp_path_factory.mktemp("access") / "access.json", team, root={"*": "admin"})
    with running_worker(access_file=path) as started:
        yield started


@pytest.fixture
def clients(worker):
    """An administrator and the team, on a new cluster with one node of 8 CPUs and one GPU."""
    cluster = f"c{next(_clusters)}"
    with (
        Client(worker.address, token=token("root"), cluster=cluster) as root,
        Client(worker.address, token=token("team"), cluster=cluster) as team,
    ):
        root.apply([a_node("n", labels={HOSTNAME: "n", "pool": "a"}), a_class(), a_slice("n", gpus(1))])
        yield root, team


def denial(call, *args, **kwargs):
    with pytest.raises(PermissionDenied) as caught:
        call(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("name", sorted(METHODS))
def test_a_request_that_names_no_namespace_is_denied_unless_it_reads_nothing(worker, name):
    # An empty ListObjects is refused for its kind before anything else.
    denied = first_reply(worker.address, token("team"), METHODS[name], "default") == "PERMISSION_DENIED"
    assert denied == (name not in {*OPEN, "ListObjects"})


def test_the_team_places_and_ends_its_own_pods(clients):
    _, team = clients
    reserved = team.reserve([mine(claims=["gpu"]), a_claim("gpu", a_request(), namespace="mine")])
    assert [hold.pod.name for hold in team.snapshot(namespace="mine", sections=["pods", "holds"]).holds] == ["pod"]
    assert [each.id for each in team.list_reservations(pod="mine/pod")] == [reserved.reservation_id]
    team.renew(reserved.reservation_id)
    taken = team.take_over(reserved.reservation_id).reservation_id
    team.confirm(taken)
    team.release(taken)
    assert next(iter(team.list_reservations(reservation_id=taken))).ended == "it was released"


FOREIGN_OBJECTS = [
    theirs(),
    a_pod("unqualified"),
    a_claim("c", a_request(), namespace="secret"),
    a_class("free-of-charge"),
    manifest("v1", "Namespace", "mine", labels={"team": "other"}),
    manifest("scheduling.k8s.io/v1", "PriorityClass", "highest", value=1000),
    manifest("apps/v1", "Deployment", "d", "secret", spec={"template": {"spec": mine()["spec"]}}),
]


@pytest.mark.parametrize("foreign", FOREIGN_OBJECTS, ids=lambda obj: obj["kind"])
def test_every_object_of_a_demand_must_be_in_the_namespaces(clients, foreign):
    root, team = clients
    for call in (team.allocate, team.reserve, team.preempt, team.find_remedies):
        assert "caller 'team' is limited to the namespaces mine, spare" in denial(call, [mine(), foreign])
    assert not root.snapshot().holds


def test_reservations_with_a_pod_of_another_namespace_are_closed(clients):
    root, team = clients
    mixed = root.reserve([mine("held"), theirs()], gang=True).reservation_id
    for call in (team.confirm, team.release, team.renew, team.take_over):
        assert "has pods of another namespace" in denial(call, mixed)
    denial(team.release, mixed, ["mine/held"])
    denial(team.reserve, mine(), replace=mixed)
    for call in (team.allocate, team.reserve, team.preempt, team.find_remedies):
        denial(call, mine(), join=mixed)
    denial(lambda: list(team.list_reservations(reservation_id=mixed)))
    denial(lambda: list(team.list_reservations(pod="secret/classified")))
    (shown,) = team.list_reservations(pod="mine/held")
    assert [hold.pod.name for hold in shown.holds] == ["held"]
    assert len(root.snapshot().holds) == 2


def test_reads_stay_in_the_namespaces(clients):
    root, team = clients
    root.apply([mine(nodeName="n"), theirs(nodeName="n")])
    assert [json.loads(each.text)["metadata"]["name"] for each in team.list_objects("Pod", namespace="mine")] == ["pod"]
    assert [pod.name for pod in team.snapshot(namespace="mine", sections="pods").pods] == ["pod"]
    for kind, namespace in (("Pod", ""), ("Pod", "secret"), ("Node", "mine")):
        denial(lambda kind=kind, namespace=namespace: list(team.list_objects(kind, namespace=namespace)))
    denial(team.snapshot, namespace="secret", sections="pods")
    denial(team.snapshot, namespace="mine")


def test_the_team_neither_holds_a_plan_nor_ends_one_and_takes_the_room_that_is_held_for_it(clients):
    root, team = clients
    root.apply([a_node("spare"), theirs(cpu="4", nodeName="n", uid="uid-classified")])
    foreign, wanted = move("classified", "n", "spare"), mine(cpu="8")
    foreign.pod.namespace = foreign.decision.pod.namespace = "secret"
    assert "is in namespace 'secret'" in denial(team.reserve, wanted, plan=a_plan(foreign))
    assert "a held plan is cluster-wide" in denial(team.reserve, [], plan=a_plan(empty_nodes=["spare"]))
    assert not root.snapshot().holds
    held = root.reserve(wanted, plan=a_plan(foreign)).reservation_id
    denial(team.release, held)
    assert "classified" not in str(team.reserve(wanted))
    root.delete("Pod/secret/classified")
    assert team.reserve(wanted).decisions[0].node == "n"


def test_victims_must_be_in_the_namespaces(clients):
    root, team = clients
    root.apply([mine("own", "4", nodeName="n", priority=0), theirs(cpu="4", nodeName="n", priority=1)])
    assert [victim.pod.name for victim in team.preempt(mine(cpu="4", priority=5)).victims] == ["own"]
    assert "classified" not in denial(team.preempt, mine(cpu="8", priority=5))
    denial(team.reserve, mine(cpu="4"), victims=["secret/classified"])
    assert team.reserve(mine(cpu="4"), victims=["mine/own"]).reservation_id


def anti_affinity(labels):
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}, "namespaceSelector": {}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def shared_queue():
    local = [kueue("LocalQueue", "default", namespace, clusterQueue="all") for namespace in ("mine", "secret")]
    return [a_flavor("a"), kueue("ClusterQueue", "all", namespaceSelector={}, resourceGroups=[group(a=2)]), *local]


def gpu_user(pod, name):
    namespace = pod["metadata"]["namespace"]
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    return [pod, a_claim(name, a_request(), namespace=namespace)]


DISK = [{"name": "v", "gcePersistentDisk": {"pdName": "disk"}}]
REFUSALS = {
    "resource": ([], [theirs(cpu="8")], [mine()]),
    "port": ([], [theirs(ports=[80])], [mine(ports=[80])]),
    "device": ([], gpu_user(theirs(), "classified-gpu"), gpu_user(mine(), "gpu")),
    "disk": ([], [theirs(volumes=DISK)], [mine(volumes=DISK)]),
    "their anti-affinity": ([], [theirs(affinity=anti_affinity({"a": "b"}))], [mine(labels={"a": "b"})]),
    "own anti-affinity": ([], [theirs(labels={"a": "b"})], [mine(affinity=anti_affinity({"a": "b"}))]),
    "quota": (
        shared_queue(),
        [a_pod("classified", "2", "0", namespace="secret")],
        [a_pod("p", "1", "0", namespace="mine")],
    ),
}


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize(("cluster", "placed", "demand"), REFUSALS.values(), ids=REFUSALS.keys())
def test_a_refusal_names_nothing_of_another_namespace(clients, cluster, placed, demand, gang):
    root, team = clients
    root.apply([a_class(), *cluster])
    assert root.reserve(placed).reservation_id
    in_full = root.allocate(demand, gang=gang)
    assert "secret/classified" in str(in_full)
    for call in (team.allocate, team.reserve, team.preempt):
        answer = call(demand, gang=gang)
        assert "secret" not in str(answer)
        assert "classified" not in str(answer)
    assert team.allocate(demand, gang=gang).decisions[0].outcome == in_full.decisions[0].outcome


def test_holds_and_errors_name_nothing_of_another_namespace(clients):
    root, team = clients
    root.apply(theirs(cpu="8", nodeName="n", uid="classified-uid"))
    nominated = root.reserve(mine(), victims=["secret/classified"]).reservation_id
    with pytest.raises(FailedPrecondition, match=r"mine/pod is nominated.*\(hidden\)") as caught:
        team.confirm(nominated)
    shown = [caught.value, *team.list_reservations(pod="mine/pod"), team.snapshot(namespace="mine", sections="holds")]
    assert "classified" not in "".join(map(str, shown))


def pod_of_a_job():
    """Its gang is called "secret/Job/classified"."""
    pod = theirs(cpu="8", priority=1, annotations={KUEUE + "podset-required-topology": HOSTNAME})
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "classified", "uid": "u", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


@pytest.mark.parametrize(
    ("head", "noun"), [(theirs(cpu="8", priority=1), "Pod"), (pod_of_a_job(), "Kueue pod group")], ids=["pod", "job"]
)
def test_the_line_and_held_room_name_no_workload_of_another_namespace(clients, head, noun):
    root, team = clients
    groups = [group(a=99), group("memory", any="1Ti")]
    queue = kueue("ClusterQueue", "all", namespaceSelector={}, resourceGroups=groups, queueingStrategy="StrictFIFO")
    local = [kueue("LocalQueue", "default", namespace, clusterQueue="all") for namespace in ("mine", "secret")]
    pods = [theirs("classified-running", nodeName="n"), head, mine()]
    root.apply([a_flavor("a"), a_flavor("any", nodeLabels={}), queue, *local, *pods])
    assert len(root.hold_room().held) == 1
    listing, refused = team.list_queues(namespace="mine", try_placement=True), team.allocate(mine())
    assert [each.message.partition(" is ahead")[0] for each in listing.workloads] == [f"{noun} (hidden)"]
    assert f"kept for {noun} (hidden)" in refused.decisions[0].message
    assert "classified" not in f"{listing}{refused}"
    denial(team.list_queues, namespace="secret")


@pytest.mark.parametrize("name", ["secret/b.c-1", "secret/Job/b", "secret/Run_1", "secret/UDP"])
def test_only_names_are_hidden(name):
    text = f"0/3 nodes in b1/r2 have nvidia.com/gpu, gpu.example.com/n/d or 53/UDP (held by mine/Job/a, {name})."
    shown = redact_text(Caller("team", {}, frozenset({"mine"})), text, domains={"b1/r2"})
    assert shown == text.replace(name, "(hidden)")


# These hold a node's, the caller's or the cluster's own data, or are filtered in another way.
NOT_PROSE = """
copied_nodes hyper_nodes levels model queue
allocation_json annotation binding_failure broken_budgets busiest_pool claim claims clusters counter_set devices domain
cluster_queue flavor local_queue parent resource stop_policy workload
driver extra_node_allocatable_resources_json freed_claims gang generated_claim_json history holders host_ports id key
kind level name namespace next_page_token node nodes owner pod_claim_name pod_group pods problem reason request
request_id reservation_id scheduler_name selected_node shortfall step taints text topology_key uid value volume
"""


def test_every_text_field_of_an_open_method_is_known_to_be_redacted_or_harmless():
    methods = [method for service in SERVED for method in service.methods]
    pending = [method.output_type for method in methods if method.name in OPEN | OPEN_WITHIN_NAMESPACES]
    seen, names = set(), set()
    while pending:
        seen.add(message := pending.pop())
        names |= {field.name for field in message.fields if field.type == FieldDescriptor.TYPE_STRING}
        inner = {field.message_type for field in message.fields if field.message_type}
        pending += [each for each in inner - seen if each.file.package == "moorage.v1"]
    assert not (unknown := names - PROSE_FIELDS - set(NOT_PROSE.split())), (
        f"list these as prose or not: {sorted(unknown)}"
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"namespaces": []}, "one or more names"),
        ({"namespaces": None}, "one or more names"),
        ({"namespaces": "mine"}, "must be a list"),
        ({"namespaces": ["*"]}, "leave it out for no limit"),
        ({"namespaces": ["mine"], "roles": {"prod": "admin"}}, "admin role cannot be limited"),
    ],
)
def test_a_bad_limit_is_refused(tmp_path, fields, words):
    caller = {"name": "team", "token": token("team"), "roles": {"*": "read"}, **fields}
    with pytest.raises(CannotStart, match=words):
        AccessFile(write_callers(tmp_path / "access.json", caller))


@pytest.mark.parametrize(("cluster", "placed", "demand"), REFUSALS.values(), ids=REFUSALS.keys())
def test_remedies_name_nothing_of_another_namespace(clients, cluster, placed, demand):
    root, team = clients
    root.apply(cluster)
    assert root.reserve(placed).reservation_id
    found = team.find_remedies(demand)
    assert "secret" not in str(found)
    assert "classified" not in str(found)
    assert list(found.remedies) == [each for each in root.find_remedies(demand).remedies if not each.copies]


def test_remedies_disturb_only_pods_of_the_namespaces(clients):
    root, team = clients
    movable = running("classified", "n", "4", namespace="secret", priority=1)
    root.apply([a_node("small", "4"), mine("own", "4", nodeName="n", priority=0), movable])

    def disturbed(client, cpu):
        found = client.find_remedies(mine(cpu=cpu, priority=5), nodes="n")
        return [[pod.name for pod in each.pods] for each in found.remedies if each.pods or each.gpus]

    assert disturbed(root, "4") == [["classified"], ["own"]]
    assert disturbed(team, "4") == [["own"]]
    assert disturbed(root, "8") == [["own", "classified"]]
    assert disturbed(team, "8") == []
