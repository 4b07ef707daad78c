import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import MappingProxyType

import pytest

from moorage import Client, FailedPrecondition, InvalidArgument
from tests.server.scheduler.gang.builders import BLOCK, LEVELS, RACK, a_group, in_group, members, rack, racks
from tests.support.answers import devices, funnel, outcomes, phases
from tests.support.objects import a_class, a_node, a_pod, a_slice, gpus, manifest
from tests.support.shared import shared_path
from tests.support.workers import running_worker


@pytest.fixture(scope="module")
def workers(redis_url):
    with running_worker(redis_url) as first, running_worker(redis_url) as second:
        yield first, second


@pytest.fixture
def clients(workers):
    cluster = f"gangs-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        yield [stack.enter_context(Client(worker.address, cluster=cluster)) for worker in workers]


@pytest.fixture
def api(clients):
    clients[0].apply([*rack("a", 2, 2), *rack("b", 4, 4)])
    return clients[1]


@pytest.fixture
def with_competitor(workers, clients, monkeypatch):
    """Runs a request on the first worker, with a competitor's on the second between its decision and its commit."""

    def run(request, competitor):
        store, answers = workers[0].clusters.store, []
        commit = store.commit

        def delayed(*arguments):
            if not answers:
                answers.append(competitor(clients[1]))
            return commit(*arguments)

        # A worker that has just seen another write commits on its conflict keys alone, which these tests need.
        clients[0].snapshot()
        clients[1].apply([a_node("elsewhere", "0")])
        clients[0].snapshot()
        monkeypatch.setattr(store, "commit", delayed)
        return request(clients[0]), answers[0]

    return run


def nodes(response):
    return [decision.node for decision in response.decisions]


def test_a_gang_is_held_under_one_reservation_that_knows_its_domain(api):
    response = api.reserve(members(4), topology_key=RACK, request_id="once")
    (gang,) = response.gangs
    assert (gang.placed, gang.needed, gang.fitted, gang.domain) == (True, 4, 4, "a")
    assert sorted(nodes(response)) == ["a0", "a0", "a1", "a1"]
    assert api.reserve(members(4), topology_key=RACK, request_id="once").gangs == response.gangs


def test_a_refused_gang_holds_nothing(api):
    response = api.reserve(members(9), topology_key=RACK)
    assert (outcomes(response), response.reservation_id, phases(api)) == (["UNSCHEDULABLE"] * 9, "", {})
    assert funnel(response.decisions[0]) == [("GANG", 0), ("NOT_CONSIDERED", 2), ("INSUFFICIENT_RESOURCE", 2)]


def test_allocate_evaluates_a_gang_and_holds_nothing(api):
    assert (outcomes(api.allocate(members(8), topology_key=RACK)), phases(api)) == (["PLACED"] * 8, {})


def test_the_demands_nodes_limit_a_gang(api):
    assert nodes(api.reserve(members(2), topology_key=RACK, nodes=["a0", "b0"])) == ["a0", "a0"]


def test_members_that_are_placed_already_count_and_pin_the_domain(api):
    api.reserve(members(1), nodes="b0")
    response = api.reserve(members(2), topology_key=RACK)
    assert outcomes(response) == ["ALREADY_PLACED", "PLACED"]
    assert (response.gangs[0].domain, response.gangs[0].fitted) == ("b", 2)


def test_a_replacement_joins_its_gangs_domain(api):
    first = api.reserve(members(5), topology_key=RACK)
    api.release(first.reservation_id, pods="p0")
    assert nodes(api.reserve([a_pod("spare")], join=first.reservation_id))[0].startswith("b")
    assert outcomes(api.reserve(members(4, prefix="more"), join=first.reservation_id)) == ["UNSCHEDULABLE"] * 4


def test_a_swap_may_stay_in_the_domain_of_the_gang_that_it_replaces(api):
    first = api.reserve(members(5), topology_key=RACK).reservation_id
    assert api.reserve(members(2, prefix="new"), join=first, replace=first).gangs[0].domain == "b"
    assert sorted(phases(api)) == ["new0", "new1"]
    with pytest.raises(FailedPrecondition, match="replaced it"):
        api.reserve(a_pod("late"), join=first)


def test_only_an_active_gang_can_be_joined_and_only_under_its_own_key(api):
    gang, lone = api.reserve(members(1), topology_key=RACK).reservation_id, api.reserve(a_pod("lone")).reservation_id
    with pytest.raises(InvalidArgument, match="holds no gang"):
        api.reserve(a_pod("new"), join=lone)
    with pytest.raises(InvalidArgument, match="does not keep to"):
        api.reserve(a_pod("new"), join=gang, topology_key="zone")
    api.release(gang)
    for gone, words in ((gang, "it was released"), ("unknown", "there is no reservation")):
        with pytest.raises(FailedPrecondition, match=words):
            api.reserve(a_pod("new"), join=gone)


def test_two_gangs_admitted_at_once_never_count_on_the_same_node(api, with_competitor):
    late, early = with_competitor(
        lambda client: client.reserve(members(2, 2, "x"), topology_key=RACK),
        lambda client: client.reserve(members(2, 2, "y"), topology_key=RACK),
    )
    assert (sorted(nodes(early)), sorted(nodes(late))) == (["a0", "a1"], ["b0", "b1"])


def test_gangs_that_race_for_one_rack_never_split_it(clients):
    clients[0].apply(rack("a", 1, 1, 1, 1, 1, 1))
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda n: clients[n % 2].reserve(members(4, prefix=f"g{n}-"), topology_key=RACK), range(6))
    assert sorted(map(outcomes, answers)) == [["PLACED"] * 4] + [["UNSCHEDULABLE"] * 4] * 5


def test_two_requests_for_one_pod_group_agree_on_its_domain(api, with_competitor):
    api.apply([a_group(key=RACK)])
    late, early = with_competitor(
        lambda client: client.reserve(a_pod("x", **in_group())),
        lambda client: client.reserve(a_pod("y", **in_group()), nodes="b0"),
    )
    assert (early.gangs[0].domain, late.gangs[0].domain) == ("b", "b")


def test_a_member_that_is_released_meanwhile_no_longer_counts(api, with_competitor):
    api.apply([a_group(min_count=2)])
    first = api.reserve(members(2, **in_group()), nodes="a0").reservation_id
    late, _ = with_competitor(
        lambda client: client.reserve(a_pod("x", **in_group()), nodes="b0"), lambda client: client.release(first)
    )
    assert outcomes(late) == ["UNSCHEDULABLE"]


def test_a_gang_that_is_released_meanwhile_cannot_be_joined(api, with_competitor):
    first = api.reserve(members(1), topology_key=RACK, nodes="a0").reservation_id
    with pytest.raises(FailedPrecondition):
        with_competitor(lambda client: client.reserve(a_pod("x"), join=first), lambda client: client.release(first))


def test_a_node_that_changes_racks_meanwhile_does_not_split_a_gang(api, with_competitor):
    api.reserve(members(1), nodes="a0")
    late, _ = with_competitor(
        lambda client: client.reserve(members(2), topology_key=RACK, nodes=["a1", "b0"]),
        lambda client: client.apply([a_node("a0", "2", labels={RACK: "b"})]),
    )
    assert nodes(late) == ["a0", "b0"]


@pytest.mark.shared
def test_the_example_drivers_pod_groups_each_share_one_gpu(clients):
    clients[0].apply([a_class("gpu.example.com"), a_node("n1"), a_slice("n1", gpus(2))])
    path = shared_path("real-files", "dra-example-driver", "podgroup-resourceclaimtemplate.yaml")
    response = clients[1].reserve(path.read_text())
    assert list(map(devices, response.decisions)) == [["gpu-0"], ["gpu-0"], ["gpu-1"], ["gpu-1"]]
    assert [(gang.placed, gang.fitted) for gang in response.gangs] == [(True, 2), (True, 2)]


class TestRacesBetweenGangsInSlices:
    OPTIONS = MappingProxyType({"required_level": BLOCK, "slice_size": 2, "slice_level": RACK})

    @pytest.fixture
    def api(self, clients):
        levels = [{"nodeLabel": label} for label in LEVELS]
        topology = manifest("kueue.x-k8s.io/v1beta2", "Topology", "default", spec={"levels": levels})
        clients[0].apply([topology, *racks(xa=3, xb=3, xc=2, ya=2, yb=5, za=4, zb=1)])
        return clients[1]

    def reserve(self, client, name):
        return client.reserve(members(4, prefix=name), **self.OPTIONS)

    def check(self, api, answers):
        """Returns how many gangs were placed."""
        placed = [nodes(answer) for answer in answers if outcomes(answer) != ["UNSCHEDULABLE"] * 4]
        for gang in placed:
            assert all(gang)
            assert len({node[0] for node in gang}) == 1
            assert (gang[0][:2], gang[2][:2]) == (gang[1][:2], gang[3][:2])
        assert len({node for gang in placed for node in gang}) == len(phases(api)) == 4 * len(placed)
        return len(placed)

    def test_each_is_whole_or_refused(self, api, clients):
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda n: self.reserve(clients[n % 2], f"g{n}-"), range(6)))
        assert self.check(api, answers) == 3

    def test_a_gang_that_loses_one_node_is_placed_again_whole(self, api, with_competitor):
        first = nodes(api.allocate(members(4, prefix="g"), **self.OPTIONS))
        late, _ = with_competitor(
            lambda client: self.reserve(client, "g"),
            lambda client: client.apply([a_pod("intruder", nodeName=first[0])]),
        )
        assert self.check(api, [late]) == 1
        assert first[0] not in nodes(late)

    def test_a_node_that_changes_racks_meanwhile_does_not_split_a_slice(self, api, with_competitor):
        moved, *_ = nodes(api.allocate(members(4, prefix="g"), **self.OPTIONS))
        late, _ = with_competitor(
            lambda client: self.reserve(client, "g"),
            lambda client: client.apply([a_node(moved, "1", labels={BLOCK: moved[0], RACK: "alone"})]),
        )
        assert self.check(api, [late]) == 1
        assert moved not in nodes(late)
