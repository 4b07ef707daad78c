"""A nominated pod keeps its room in Allocate, Reserve, gangs and Headroom."""

import itertools
import random
from contextlib import closing
from dataclasses import replace

import pytest

from moorage_server.commit.clusters import Clusters
from moorage_server.commit.timer import Timer
from moorage_server.ingest import apply as observing
from moorage_server.manifests import read_object
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.nominated_pods.plugin import nominated_in
from moorage_server.reservations import leases
from moorage_server.reservations.reserve import ReservationOptions, reserve
from moorage_server.scheduler.cycle import CycleState, place
from moorage_server.scheduler.demand import Gang, demand_of
from moorage_server.scheduler.placement import place_all
from moorage_server.state.records import Outcome
from moorage_store import open_store
from tests.support.answers import funnel, outcomes
from tests.support.nominated import nominated, with_status
from tests.support.objects import HOSTNAME, ZONE, a_node, manifest
from tests.support.topology import TopologyCluster, constraint, having, pod, random_node, random_pod, term
from tests.support.topology_model import Model
from tests.support.volumes import a_csi_node, bound_pair

N1, N2 = a_node("n1", "4", labels={ZONE: "a"}), a_node("n2", "4", labels={ZONE: "b"})
WEB, GPU = {"app": "web"}, "example.com/gpu"
ON_N1 = {"nodeSelector": {HOSTNAME: "n1"}}
URGENT = nominated("urgent", "n1")


def small(**more):
    return nominated("urgent", "n1", "1", **more)


def mounting(claim):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}


def by_class(name):
    return with_status(pod("urgent", cpu="4", priorityClassName=name), nominatedNodeName="n1")


def nodes(response):
    return [decision.node for decision in response.decisions]


DISK = {"volumes": [{"name": "disk", "gcePersistentDisk": {"pdName": "one"}}]}
FIVE = manifest("scheduling.k8s.io/v1", "PriorityClass", "five", value=5)
CASES = {
    "lower priority": ([URGENT], {}, "INSUFFICIENT_RESOURCE"),
    "equal priority": ([URGENT], {"priority": 100}, "INSUFFICIENT_RESOURCE"),
    "higher priority": ([URGENT], {"priority": 101}, None),
    "room for both": ([nominated("urgent", "n1", "3")], {}, None),
    "two add up": ([nominated("urgent", "n1", "2"), nominated("z", "n1", "2")], {}, "INSUFFICIENT_RESOURCE"),
    "the last pod slot": ([a_node("n1", resources={"pods": "1"}), small()], {}, "INSUFFICIENT_RESOURCE"),
    "a resource that the pod does not request": ([small(resources={GPU: "9"})], {}, None),
    "another node": ([nominated("urgent", "n2")], {}, None),
    "an unknown node": ([nominated("urgent", "gone")], {}, None),
    "finished": ([with_status(URGENT, phase="Failed")], {}, None),
    "being deleted": ([nominated("urgent", "n1", deleting=True)], {}, None),
    "bound elsewhere": ([nominated("urgent", "n1", nodeName="n2")], {}, None),
    "priority by class": ([FIVE, by_class("five")], {"priority": 5}, "INSUFFICIENT_RESOURCE"),
    "above that class": ([FIVE, by_class("five")], {"priority": 6}, None),
    "an unknown class": ([by_class("unknown")], {"priority": 9999}, "INSUFFICIENT_RESOURCE"),
    "a host port": ([small(ports=[80])], {"ports": [80]}, "HOST_PORT"),
    "another host port": ([small(ports=[80])], {"ports": [81]}, None),
    "own anti-affinity": ([small(labels=WEB)], {"apart": [term(having(**WEB))]}, "POD_ANTI_AFFINITY"),
    "its anti-affinity": ([small(apart=[term(having(**WEB))])], {"labels": WEB}, "EXISTING_ANTI_AFFINITY"),
    "spread": (
        [small(labels=WEB)],
        {"labels": WEB, "spreads": [constraint(having(**WEB), nodeAffinityPolicy="Ignore")]},
        "TOPOLOGY_SPREAD",
    ),
    "an exclusive claim": (
        [*bound_pair("a", "ReadWriteOncePod"), small(**mounting("a"))],
        mounting("a"),
        "VOLUME_IN_USE",
    ),
    "an exclusive disk": ([small(**DISK)], DISK, "VOLUME_IN_USE"),
    "the last volume slot": (
        [*bound_pair("a"), *bound_pair("b"), a_csi_node("n1", 1), small(**mounting("a"))],
        mounting("b"),
        "VOLUME_LIMIT",
    ),
    "a volume that both use": ([*bound_pair("a"), a_csi_node("n1", 1), small(**mounting("a"))], mounting("a"), None),
}


@pytest.mark.parametrize(("objects", "spec", "code"), CASES.values(), ids=CASES.keys())
def test_what_a_nominated_pod_keeps_and_that_a_refusal_names_it(cluster, objects, spec, code):
    api = cluster(N1, N2)
    api.apply(objects)
    [decision] = api.reserve(pod(**ON_N1, **spec)).decisions
    assert decision.node == ("" if code else "n1")
    assert code is None or ((code, 1) in funnel(decision) and "default/urgent" in decision.message)


def test_affinity_does_not_rely_on_a_nominated_pod(cluster):
    [decision] = cluster(N1, small(labels=WEB)).allocate(pod(near=[term(having(**WEB))])).decisions
    assert funnel(decision) == [("POD_AFFINITY", 1)]


@pytest.mark.parametrize("with_its_status", [True, False])
def test_a_nominated_pod_takes_its_own_node_first_and_then_counts_once(cluster, with_its_status):
    urgent = nominated("urgent", "n1", "2")
    api = cluster(N1, a_node("n2", "64"), urgent)
    assert nodes(api.reserve(urgent if with_its_status else pod("urgent", cpu="2", priority=100))) == ["n1"]
    assert nodes(api.reserve([pod("a", cpu="2", **ON_N1), pod("b", **ON_N1)])) == ["n1", ""]


def test_another_pod_of_the_same_name_is_kept_out(cluster):
    api = cluster(N1, nominated("urgent", "n1", uid="old"))
    assert outcomes(api.allocate(pod("urgent", uid="new"))) == ["UNSCHEDULABLE"]


@pytest.mark.parametrize("end", ["cleared", "deleted", "held elsewhere"])
def test_recheck_wakes_when_the_nomination_ends(cluster, end):
    api, waiting = cluster(N1, N2, pod("victim", "n1", cpu="2"), URGENT), pod(**ON_N1)
    refused = api.reserve(waiting)
    api.reserve(pod("unrelated", cpu="0", nodeSelector={HOSTNAME: "n2"}))
    assert outcomes(refused) == ["UNSCHEDULABLE"]
    codes = [reason.code for reason in refused.decisions[0].reasons]
    assert not api.recheck(refused, codes).may_fit
    if end == "cleared":
        api.apply(with_status(URGENT, nominatedNodeName=""))
    elif end == "deleted":
        api.delete("Pod/default/urgent")
    else:
        assert nodes(api.reserve(URGENT)) == ["n2"]
    assert api.recheck(refused, codes).may_fit
    assert nodes(api.reserve(waiting)) == ["n1"]


@pytest.mark.parametrize("start", ["applied", "its hold is released"])
def test_a_nomination_that_starts_on_another_worker_conflicts_with_a_placement(start):
    def applying(*manifests):
        return lambda transaction: observing.apply(transaction, map(read_object, manifests))

    def reserving(document):
        return lambda transaction: reserve(transaction, demand_of([read_object(document)]), ReservationOptions())

    with closing(open_store("memory")) as store:
        ours, rival = Clusters(store).get(""), Clusters(store).get("")
        ours.write(applying(N1, N2, pod("victim", "n1", cpu="2")), Timer())
        # A first attempt loses to any commit at all, and only the second relies on its conflict keys.
        interruptions = [applying(URGENT), applying(pod("unrelated"))]
        if start != "applied":
            ours.write(applying(URGENT), Timer())
            held, _ = ours.write(reserving(URGENT), Timer())
            interruptions[0] = lambda transaction: leases.release(transaction, held.reservation.id)

        def interrupted(transaction):
            reserved = reserving(pod(**ON_N1))(transaction)
            if interruptions:
                rival.write(interruptions.pop(), Timer())
            return reserved

        assert ours.write(interrupted, Timer())[0].reservation is None
        assert not interruptions


def test_headroom_leaves_the_room_and_does_not_call_it_stranded(cluster):
    api = cluster(a_node("n1", resources={GPU: "4"}), small(resources={GPU: "3"}))
    for priority, count in ((0, 1), (101, 4)):
        [room] = api.headroom(pod(resources={GPU: "1"}, priority=priority)).pods
        assert (room.count, room.stranded_gpus, "nominated" in room.message) == (count, 0, count == 1)


def test_a_nominated_gang_returns_to_its_domain_and_nodes(cluster):
    members = [nominated("a", "b1"), nominated("b", "b2")]
    tight = [a_node(name, "4", labels={ZONE: "a"}) for name in ("a1", "a2")]
    api = cluster(*tight, *(a_node(name, "6", labels={ZONE: "b"}) for name in ("b1", "b2", "b3")), *members)
    assert nodes(api.reserve(members, topology_key=ZONE)) == ["b1", "b2"]


def test_a_member_that_is_left_out_keeps_its_room_from_the_others(cluster):
    api, members = cluster(N1, pod("victim", "n1", cpu="2"), URGENT), [URGENT, pod("other", priority=100)]
    assert outcomes(api.allocate(members, min_count=1)) == ["UNSCHEDULABLE"] * 2
    api.apply(a_node("n2", "1"))
    assert nodes(api.allocate(members, min_count=1)) == ["", "n2"]


def test_filtering_equals_two_passes_of_a_model_as_nominations_come_and_go():
    differences = 0
    for seed in range(40):
        rng, names = random.Random(seed), ["n0", "n1", "n2", "n3"]
        cluster, waiting = TopologyCluster(*(random_node(rng, name) for name in names)), {}
        for index in range(3):
            cluster.put(random_pod(rng, f"bound-{index}", rng.choice(names), rules=0.05))
        bound = dict(cluster.manifests["Pod"])
        for step in range(8):
            other = random_pod(rng, f"waiting-{rng.randrange(4)}", rules=0.2)
            other["spec"]["priority"] = rng.choice((-1, 0, 1))
            other = with_status(other, nominatedNodeName=rng.choice([*names, ""]))
            waiting[other["metadata"]["namespace"], other["metadata"]["name"]] = other
            cluster.put(other)
            new = random_pod(rng, f"new-{step}")
            new["spec"] |= {"tolerations": [{"key": "special", "operator": "Exists"}], "nodeSelector": {}}
            without = Model({**cluster.manifests, "Pod": bound}).feasible(new)
            want = set()
            for name in without:
                added = {
                    key: {**each, "spec": {**each["spec"], "nodeName": name}}
                    for key, each in waiting.items()
                    if each["status"]["nominatedNodeName"] == name and each["spec"]["priority"] >= 0
                }
                want |= {name} & Model({**cluster.manifests, "Pod": bound | added}).feasible(new)
            cycle = CycleState(read_object(new), Context(cluster.state, SearchBudget()))
            assert {cluster.nodes.at(row).name for row in cycle.feasible().nonzero()[0]} == want, seed
            assert {name for name in names if not cycle.explain(cluster.nodes.by_name[name])} == want, seed
            differences += want != without
    assert differences > 10


def test_a_gang_fits_exactly_if_some_order_and_choice_of_nodes_does():
    answers = set()
    for seed in range(60):
        rng, names = random.Random(seed), ["n0", "n1", "n2"]
        cluster = TopologyCluster(*(a_node(name, "5") for name in names))
        for index in range(3):
            apart = [term(having(app=rng.choice("ab")), HOSTNAME)] * (rng.random() < 0.3)
            cluster.put(nominated(f"w{index}", rng.choice(names), str(rng.randint(1, 3)), 1, apart=apart))
        members = [
            read_object(
                pod(name, None, {"app": rng.choice("ab")}, cpu=rng.choice("234"), priority=rng.choice((0, 0, 2)))
            )
            for name in "xyz"
        ]
        context = Context(cluster.state, SearchBudget())

        def fits(order, chosen, context=context):
            with context.state.fork():
                masks = (context.state.nodes.named([name]) for name in chosen)
                return all(
                    CycleState(member, context).feasible(mask).any() and place(member, context, mask).hold
                    for member, mask in zip(order, masks, strict=True)
                )

        want = any(
            itertools.starmap(
                fits, itertools.product(itertools.permutations(members), itertools.product(names, repeat=3))
            )
        )
        decided = place_all(replace(demand_of(members), gang=Gang()), context)
        assert {each.outcome for each in decided.decisions} == {Outcome.PLACED if want else Outcome.UNSCHEDULABLE}, seed
        answers.add(want)
    assert answers == {True, False}


def test_the_plugin_does_not_apply_without_a_nominated_pod():
    cluster = TopologyCluster(N1, URGENT)
    cluster.delete("Pod", "default/urgent")
    assert nominated_in(CycleState(read_object(pod()), Context(cluster.state, SearchBudget())).plugins) is None


def test_a_displaced_hold_on_another_node_does_not_cancel_the_nomination(cluster):
    client = cluster(N1, N2)
    assert client.reserve(pod("urgent", cpu="4", nodeSelector={HOSTNAME: "n2"})).decisions[0].node == "n2"
    client.apply([pod("other", "n2", cpu="4"), URGENT])
    (decision,) = client.reserve(pod("low", cpu="4")).decisions
    assert not decision.node
    assert "1 has free cpu kept for nominated pods" in decision.message
