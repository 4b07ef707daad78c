"""Every plan agrees with Reserve about workloads as teams write them, and about members that do not exist yet."""

import pytest

from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT
from tests.cli.test_workloads import SHAPES, a_hyper_node, racks
from tests.server.planning.scale_up.plans import add_nodes, node_counts, node_template, placements
from tests.support import markings
from tests.support.objects import manifest
from tests.support.plan_gangs import volcano
from tests.support.plans import moves, running, verdict, victims

DEFAULT_PRIORITY = manifest("scheduling.k8s.io/v1", "PriorityClass", "usual", value=100, globalDefault=True)
POOL = {"name": "new", **node_template("new", "1", labels={"rack": "new"})}
every_shape = pytest.mark.parametrize(("workload", "enough", "together", "too_small"), SHAPES.values(), ids=SHAPES)


def filled(objects):
    names = [each["metadata"]["name"] for each in objects if each["kind"] == "Node"]
    return [*objects, DEFAULT_PRIORITY, *(running(f"on-{name}", name, priority=0) for name in names)]


def all_placed(answer):
    return all(decision.node for decision in answer.decisions)


@pytest.mark.slow
@every_shape
def test_preempt_and_headroom_keep_to_a_workloads_shape(cluster, workload, enough, together, too_small):
    api = cluster(*filled(racks(*enough)))
    plan = api.preempt(workload)
    assert len(plan.victims) == len(plan.decisions)
    assert all(len({plan.decisions[index].node[0] for index in indexes}) == 1 for indexes in together)
    assert all_placed(api.reserve(workload, victims=victims(plan)))
    assert verdict(cluster(*filled(racks(*too_small))).preempt(workload)) == "BLOCKED"
    for sizes, copies in ((enough, 1), (too_small, 0)):
        (found,) = cluster(*racks(*sizes)).headroom(workload).pods
        assert (found.count, found.bound) == (copies, COUNT_BOUND_EXACT)


@pytest.mark.slow
@every_shape
def test_reserve_places_a_workload_on_the_nodes_that_scale_up_adds(cluster, workload, enough, together, too_small):
    api = cluster(*racks(*too_small), a_hyper_node("new"))
    plan = api.scale_up(workload, templates=[POOL])
    assert all_placed(plan)
    assert plan.nodes
    add_nodes(api, plan)
    assert all_placed(api.reserve(workload))


def test_pods_that_are_each_a_gang_of_one_are_packed_like_lone_pods(cluster):
    pods = [running(f"p{index}", None) for index in range(8)]
    gangs = [each for pod in pods for each in volcano(pod["metadata"]["name"], [pod])]
    pools = [
        {"name": name, **node_template(name, cpu, price=price)} for name, cpu, price in (("s", "1", 1), ("l", "8", 2))
    ]
    assert node_counts(cluster().scale_up(gangs, templates=pools)) == {"l": 1}


LEADER_READY = markings.leader_worker_set(3, startupPolicy="LeaderReady")


def test_a_leader_gets_victims_and_nodes_for_followers_that_do_not_exist_yet(cluster):
    leader = markings.replica(3)[0]
    api = cluster(*filled(racks(4)), LEADER_READY)
    plan = api.preempt(leader)
    assert (len(plan.victims), len(plan.decisions)) == (3, 1)
    assert node_counts(api.scale_up(leader, templates=[POOL])) == {"new": 3}
    assert all_placed(api.reserve(leader, victims=victims(plan)))
    (found,) = cluster(*racks(7), LEADER_READY).headroom(leader).pods
    assert (found.count, found.gang_size) == (2, 3)


def test_room_that_is_held_for_followers_is_theirs_and_moves_in_a_drain(cluster):
    leader, *followers = markings.replica(3)
    api = cluster(*racks(3), LEADER_READY)
    _, held, _ = api.reserve(leader, add_pending_members=True).decisions
    plan = api.scale_up(followers, templates=[POOL])
    assert (node_counts(plan), len(placements(plan))) == ({}, 2)
    assert [each.node for each in api.preempt(followers).decisions] == [
        each.node for each in api.allocate(followers).decisions
    ]
    assert verdict(api.drain(held.node)) == "BLOCKED"
    api.apply(racks(4))
    assert moves(api.drain(held.node)) == {held.pod.name: "a3"}
