"""What is observed wins: taking over from holds, displacing them, and late or missed events."""

import pytest

from moorage import FailedPrecondition
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.snapshot_pb2 import POD_STATUS_ORPHANED
from tests.support.answers import devices, fits, free, outcomes, phases
from tests.support.objects import (
    HOSTNAME,
    a_claim,
    a_class,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
    gpus,
    manifest,
)

ALONE = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": HOSTNAME, "labelSelector": {}}]
    }
}
FROM_TEMPLATE = [{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}]


@pytest.fixture(autouse=True)
def _one_node(api):
    api.apply([a_node("n", cpu="4"), a_class(), a_slice("n", gpus(2)), a_template("one-gpu")])


def taken(api):
    return sorted(device.rpartition("/")[2] for claim in api.snapshot().claims for device in claim.devices)


def with_meta(obj, **fields):
    return {**obj, "metadata": {**obj["metadata"], **fields}}


def generated(name, pod, status=None):
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": f"{pod}-uid", "controller": True}
    annotations = {"resource.kubernetes.io/pod-claim-name": "gpu"}
    return with_meta(a_claim(name, status=status), ownerReferences=[owner], annotations=annotations)


@pytest.mark.parametrize("forget", ["delete", "release"])
def test_a_held_pod_that_goes_leaves_nothing_behind(api, forget):
    before = api.snapshot()
    reserved = api.reserve([a_claim("c"), a_pod("a", "4", claims=["c"], ports=[80], affinity=ALONE)])
    api.delete("Pod/a") if forget == "delete" else api.release(reserved.reservation_id)
    after = api.snapshot()
    after.revision, after.history = before.revision, before.history
    assert after == before
    assert fits(api, a_claim("d", a_request(count=2)), a_pod("b", "4", claims=["d"], ports=[80]))


def test_a_pod_that_finished_before_its_node_appeared_is_not_counted(api):
    api.apply([a_pod("running", "1", nodeName="late"), a_pod("done", "2", nodeName="late")])
    assert {pod.status for pod in api.snapshot().pods} == {POD_STATUS_ORPHANED}
    api.apply(a_pod("done", "2", nodeName="late", phase="Succeeded"))
    api.apply(a_node("late", cpu="4"))
    assert free(api, "late") == 3000


def test_a_node_created_again_has_its_new_size_and_counts_its_pods_once(api):
    api.apply([a_node("m", cpu="16", uid="old", resources={"example.com/x": "1"}), a_pod("a", "1", nodeName="m")])
    api.delete("Node/m")
    api.apply(a_node("m", cpu="2", uid="new"))
    assert free(api, "m") == 1000
    assert not fits(api, a_pod("b", resources={"example.com/x": "1"}))


def test_a_late_event_for_an_old_uid_does_not_touch_the_new_pod(api):
    api.apply(a_pod("web", "1", nodeName="n", uid="old"))
    api.apply(a_pod("web", "3", nodeName="n", uid="new"))
    late = api.apply(a_pod("web", "1", nodeName="n", uid="old", phase="Succeeded"))
    assert "deleted in the last ten minutes" in late.skipped[0].reason
    assert api.delete(late.skipped[0].object).deleted == 0
    assert free(api, "n") == 1000


def test_a_new_pod_is_held_while_an_old_one_of_its_name_still_counts(api):
    api.apply(a_pod("web", "1", nodeName="n", uid="old"))
    assert outcomes(api.reserve(a_pod("web", "2", uid="new"))) == ["PLACED"]
    assert free(api, "n") == 1000
    api.apply(a_pod("web", "2", uid="new"))
    assert (free(api, "n"), phases(api)) == (2000, {"web": "LEASED"})


def test_older_news_is_ignored(api):
    api.apply(with_meta(a_pod("a", "2", nodeName="n", uid="u"), resourceVersion="10"))
    for stale in (with_meta(a_pod("a", "1", nodeName="n", uid="u"), resourceVersion="9"), a_pod("a", "2", uid="u")):
        assert len(api.apply(stale).skipped) == 1
    assert free(api, "n") == 2000


def test_a_terminating_pod_keeps_everything_until_it_is_gone(api):
    pod = a_pod("a", "4", nodeName="n", ports=[80], claims=["c"])
    api.apply([with_meta(pod, deletionTimestamp="2026-01-01T00:00:00Z"), a_claim("c", status=allocated("n", "gpu-0"))])
    assert not fits(api, a_pod("cpu", "1"))
    assert not fits(api, a_pod("port", "0", ports=[80]))
    api.delete("Pod/a")
    assert fits(api, a_pod("both", "4", ports=[80]))
    assert taken(api) == ["gpu-0"]


def test_a_heartbeat_counts_as_unchanged(api):
    def beating(time, version):
        node = with_meta(a_node("m"), resourceVersion=version)
        node["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastHeartbeatTime": time}]
        return node

    api.apply(beating("2026-01-01T00:00:00Z", "1"))
    second = api.apply(beating("2026-01-01T00:00:10Z", "2"))
    assert (second.written, second.unchanged) == (0, 1)


def test_a_lagging_mirror_does_not_touch_a_hold(api):
    api.reserve([a_claim("c"), a_pod("a", "4", claims=["c"])])
    api.apply([a_claim("c"), a_pod("a", "4", claims=["c"])])
    assert (phases(api), free(api, "n"), taken(api)) == ({"a": "LEASED"}, 0, ["gpu-0"])


def test_a_bound_pod_takes_over_wherever_it_was_bound(api):
    api.apply(a_node("m", cpu="4"))
    reserved = api.reserve(a_pod("a", "3"), nodes="n", request_id="r")
    api.apply(a_pod("a", "3", nodeName="m"))
    api.confirm(reserved.reservation_id)
    api.release(reserved.reservation_id)
    assert (free(api, "n"), free(api, "m"), phases(api)) == (4000, 1000, {"a": "BOUND"})
    with pytest.raises(FailedPrecondition, match="was bound to m instead"):
        api.reserve(a_pod("a", "3"), nodes="n", request_id="r")


@pytest.mark.parametrize("pod_first", [True, False])
def test_held_devices_stay_until_the_observed_claim_arrives_and_then_only_observation_frees_them(api, pod_first):
    api.reserve(a_pod("a", uid="a-uid", resourceClaims=FROM_TEMPLATE))
    events = [
        a_pod("a", uid="a-uid", nodeName="n", resourceClaims=FROM_TEMPLATE),
        generated("a-gpu-x7k2p", "a", allocated("n", "gpu-0")),
    ]
    for event in events if pod_first else reversed(events):
        api.apply(event)
        assert taken(api) == ["gpu-0"]
    assert ([claim.name for claim in api.snapshot().claims], phases(api)) == (["a-gpu-x7k2p"], {"a": "BOUND"})
    api.apply(generated("a-gpu-x7k2p", "a"))
    assert taken(api) == []


def test_a_claim_made_from_a_template_has_a_fixed_name_unless_kubernetes_made_one(api):
    pod = a_pod("a", uid="a-uid", resourceClaims=FROM_TEMPLATE)
    names = {api.allocate(pod).decisions[0].claims[0].name for _ in range(2)}
    assert [name.startswith("a-gpu-") for name in names] == [True]
    api.apply(generated("a-gpu-x7k2p", "a"))
    assert api.allocate(pod).decisions[0].claims[0].name == "a-gpu-x7k2p"


def test_a_shared_claim_is_allocated_once_and_freed_with_its_last_consumer(api):
    api.apply([a_node("m"), a_slice(None, gpus(1), driver="net.example.com"), a_class("net", "net.example.com")])
    claim = a_claim("link", a_request(device_class="net"))
    first = api.reserve([claim, a_pod("a", claims=["link"])], nodes="n")
    second = api.reserve(a_pod("b", claims=["link"]), nodes="m")
    assert devices(first.decisions[0]) == devices(second.decisions[0]) == ["gpu-0"]
    api.release(first.reservation_id)
    assert taken(api) == ["gpu-0"]
    api.release(second.reservation_id)
    assert list(api.snapshot().claims) == []


TAKINGS = {
    "room": (lambda api: api.apply(a_pod("x", "2", nodeName="n")), "no longer has room for it (cpu: 5 requested of 4)"),
    "a smaller node": (lambda api: api.apply(a_node("n", cpu="2")), "no longer has room for it"),
    "port": (lambda api: api.apply(a_pod("x", "0", nodeName="n", ports=[80])), "pod default/x took host port 80"),
    "node": (lambda api: api.delete("Node/n"), "node n was deleted"),
    "device": (
        lambda api: api.apply(a_claim("x", status=allocated("n", "gpu-0"))),
        "gpu-0 is also allocated to claim default/x",
    ),
    "published device": (lambda api: api.apply(a_slice("n", gpus(2)[1:], generation=2)), "gpu-0 is gone"),
    "allocation": (
        lambda api: api.apply(a_claim("c", status=allocated("n", "gpu-1"))),
        "claim default/c was allocated other devices",
    ),
    "claim": (lambda api: api.delete("ResourceClaim/c"), "claim default/c was deleted"),
}


@pytest.mark.parametrize(("take", "cause"), TAKINGS.values(), ids=TAKINGS.keys())
def test_a_hold_is_displaced_when_observation_takes_its(api, take, cause):
    api.apply(a_claim("c"))
    reserved = api.reserve(a_pod("a", "3", claims=["c"], ports=[80]))
    take(api)
    assert cause in phases(api)["a"]
    with pytest.raises(FailedPrecondition) as refusal:
        api.confirm(reserved.reservation_id)
    assert cause in str(refusal.value)


def test_a_hold_on_an_observed_allocation_is_displaced_when_that_goes(api):
    api.apply(a_claim("c", status=allocated("n", "gpu-1")))
    assert api.reserve(a_pod("a", claims=["c"])).decisions[0].claims[0].already_allocated
    api.apply(a_claim("c"))
    assert (phases(api), taken(api)) == ({"a": "claim default/c was deallocated"}, [])


def test_only_as_many_holds_are_displaced_as_must_be_and_confirmed_ones_last(api):
    api.reserve(a_pod("oldest"))
    api.reserve(a_pod("newer"))
    api.confirm(api.reserve(a_pod("confirmed")).reservation_id)
    api.apply(a_pod("x", "2", nodeName="n"))
    assert [name for name, phase in phases(api).items() if "room" in phase] == ["newer"]
    api.apply(a_pod("x", "2", nodeName="n", labels={"a": "b"}))
    assert [name for name, phase in phases(api).items() if "room" in phase] == ["newer"]


def test_a_foreign_pod_is_accepted_where_it_overfills_the_node(api):
    api.apply(a_pod("x", "9", nodeName="n"))
    node = api.snapshot().nodes[0]
    assert (node.free["cpu"], node.occupied["cpu"]) == (-5000, 9000)
    assert fits(api, a_pod("frugal", "0"))


def test_a_hold_is_displaced_when_a_volume_claim_that_came_with_it_is_observed_and_then_deleted(api):
    waiting = {"provisioner": "disk.example.com", "volumeBindingMode": "WaitForFirstConsumer"}
    api.apply(manifest("storage.k8s.io/v1", "StorageClass", "disk", **waiting))
    spec = {"storageClassName": "disk", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = manifest("v1", "PersistentVolumeClaim", "data", "default", spec=spec)
    pod = a_pod("a", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}])
    (binding,) = api.reserve([claim, pod]).decisions[0].volumes
    assert (binding.claim, binding.selected_node) == ("data", "n")
    api.apply(claim)
    assert phases(api) == {"a": "LEASED"}
    api.delete("PersistentVolumeClaim/data")
    assert phases(api) == {"a": "PersistentVolumeClaim default/data is gone"}


@pytest.mark.parametrize("together", [True, False])
def test_each_of_a_pods_generated_claims_is_matched_by_its_own_name(api, together):
    entries = [{"name": name, "resourceClaimTemplateName": "one-gpu"} for name in ("gpu", "spare")]
    api.reserve(a_pod("a", uid="a-uid", resourceClaims=entries))
    first = generated("a-gpu-x7k2p", "a", allocated("n", "gpu-0"))
    second = generated("a-spare-b4n9q", "a", allocated("n", "gpu-1"))
    second["metadata"]["annotations"] = {"resource.kubernetes.io/pod-claim-name": "spare"}
    for event in [[first, second]] if together else [first, second]:
        api.apply(event)
        assert (phases(api), taken(api)) == ({"a": "LEASED"}, ["gpu-0", "gpu-1"])


@pytest.mark.parametrize("bound", [False, True])
def test_a_held_claim_is_not_shared_once_another_claim_has_its_device(api, bound):
    api.reserve([a_claim("c"), a_pod("a", claims=["c"])])
    if bound:
        api.apply(a_pod("a", claims=["c"], nodeName="n"))
    api.apply(a_claim("x", status=allocated("n", "gpu-0")))
    (decision,) = (refused := api.reserve(a_pod("b", claims=["c"]))).decisions
    assert outcomes(refused) == ["UNSCHEDULABLE"]
    assert "gpu-0 is also allocated to claim default/x" in decision.message


@pytest.mark.parametrize("where", [{}, {"nodeName": "n"}], ids=["pending", "bound"])
def test_deleting_another_uid_spares_a_hold_that_has_none(api, where):
    api.reserve([a_claim("c"), a_pod("a", claims=["c"])])
    api.apply(a_pod("a", claims=["c"], uid="u", **where))
    assert api.delete(ObjectRef(kind="Pod", name="a", uid="other")).deleted == 0
    assert taken(api) == ["gpu-0"]


def test_a_hold_without_a_uid_is_not_mistaken_for_that_of_the_next_pod_of_its_name(api):
    api.reserve(a_pod("a", resourceClaims=FROM_TEMPLATE))
    api.apply(a_pod("a", uid="old", nodeName="n", resourceClaims=FROM_TEMPLATE))
    successor = a_pod("a", uid="a-uid", resourceClaims=FROM_TEMPLATE)
    assert [outcomes(api.reserve(successor)) for _ in range(2)] == [["PLACED"], ["ALREADY_PLACED"]]
    api.apply(generated("a-gpu-x7k2p", "a"))
    assert taken(api) == ["gpu-0", "gpu-1"]
    api.delete(ObjectRef(kind="Pod", name="a", uid="a-uid"))
    assert taken(api) == ["gpu-0"]


def test_a_hold_ends_with_the_pod_that_took_over_even_if_that_had_no_uid(api):
    api.reserve([a_claim("c"), a_pod("a", uid="old", claims=["c"])])
    api.apply(a_pod("a", nodeName="n", claims=["c"]))
    api.apply(a_pod("a", uid="new", nodeName="n"))
    assert (phases(api), taken(api)) == ({}, [])


def test_a_hold_that_is_displaced_already_does_not_displace_another(api):
    api.reserve([a_claim("c"), a_pod("older", "2", claims=["c"])])
    api.reserve(a_pod("newer", "2"))
    api.apply(a_pod("x", "2", nodeName="n"))
    api.apply(a_slice("n", gpus(3), generation=2))
    assert [name for name, phase in phases(api).items() if "room" in phase] == ["newer"]


def test_a_small_hold_stands_if_a_larger_one_has_to_go_anyway(api):
    api.reserve(a_pod("large", "3"))
    api.reserve(a_pod("small", "1"))
    api.apply(a_pod("x", "2", nodeName="n"))
    assert [name for name, phase in phases(api).items() if "room" in phase] == ["large"]


def test_a_hold_that_falls_back_on_its_own_allocation_is_displaced_if_that_was_taken_meanwhile(api):
    api.reserve([a_claim("c"), a_pod("a", claims=["c"])])
    api.apply(a_claim("c", status=allocated("n", "gpu-0")))
    api.apply(a_claim("x", status=allocated("n", "gpu-0")))
    api.apply(a_claim("c"))
    assert "gpu-0 is also allocated to claim default/x" in phases(api)["a"]


def test_a_released_reservation_cannot_be_confirmed_though_one_of_its_pods_is_bound(api):
    reservation = api.reserve([a_pod("a"), a_pod("b")]).reservation_id
    api.apply(a_pod("a", nodeName="n"))
    api.release(reservation)
    for call in (api.confirm, api.renew):
        with pytest.raises(FailedPrecondition, match="released"):
            call(reservation)
    api.confirm(reservation, pods=[ObjectRef(name="a")])


def test_a_late_update_does_not_bring_back_a_held_pod_that_was_deleted_by_name(api):
    api.reserve(a_pod("a", uid="u"))
    api.delete("Pod/a")
    assert len(api.apply(a_pod("a", uid="u", nodeName="n")).skipped) == 1
    assert free(api, "n") == 4000


@pytest.mark.parametrize("order", [1, -1])
def test_the_newest_version_in_one_apply_wins_even_if_it_changes_nothing(api, order):
    def version(number, status):
        return with_meta(a_claim("c", status=status), resourceVersion=number)

    api.apply(version("10", allocated("n", "gpu-0")))
    api.apply([version("11", None), version("12", allocated("n", "gpu-0"))][::order])
    assert taken(api) == ["gpu-0"]


def test_a_generated_claim_is_matched_to_an_owner_that_is_not_marked_as_its_controller(api):
    api.reserve(a_pod("a", uid="a-uid", resourceClaims=FROM_TEMPLATE))
    claim = generated("a-gpu-x7k2p", "a", allocated("n", "gpu-0"))
    del claim["metadata"]["ownerReferences"][0]["controller"]
    api.apply(claim)
    assert (phases(api), taken(api)) == ({"a": "LEASED"}, ["gpu-0"])


def test_a_second_claim_generated_for_one_entry_does_not_count_the_devices_again(api):
    api.reserve(a_pod("a", uid="a-uid", resourceClaims=FROM_TEMPLATE))
    api.apply(generated("a-gpu-first", "a", allocated("n", "gpu-0")))
    api.apply(generated("a-gpu-again", "a"))
    assert (phases(api), taken(api)) == ({"a": "LEASED"}, ["gpu-0"])


def test_two_holds_of_one_name_keep_their_own_devices_when_one_claim_could_be_eithers(api):
    for uid in ("one", "two"):
        api.reserve(a_pod("a", uid=uid, resourceClaims=FROM_TEMPLATE))
    status = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "a-gpu-x7k2p"}]}
    api.apply({**a_pod("a", resourceClaims=FROM_TEMPLATE), "status": status})
    assert taken(api) == ["gpu-0", "gpu-1"]
