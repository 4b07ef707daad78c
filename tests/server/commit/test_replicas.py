"""A replica that followed random changes equals one loaded fresh, in state and in answers."""

import contextlib
import random

import pytest

from moorage import Client, FailedPrecondition
from moorage_server.commit.replica import Replica
from moorage_server.manifests import read_object
from moorage_server.model.placement_policy import Policy
from moorage_server.model.reasons import Unschedulable
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.registry import empty_state
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import place_all
from moorage_server.state import codec
from moorage_store import open_store
from tests.server.commit.random_objects import CLAIMS, NODES, random_claim, random_node, random_pod, random_slice
from tests.support.commits import values
from tests.support.objects import (
    a_class,
    a_request,
    a_template,
)
from tests.support.workers import running_worker


def change_at_random(rng, api, reservations):
    match rng.choices(["apply", "bind", "reserve", "lease", "delete", "allocate"], [5, 3, 6, 3, 3, 1])[0]:
        case "apply":
            api.apply([rng.choice([random_node, random_node, random_slice, random_claim])(rng) for _ in range(2)])
        case "bind":
            api.apply(random_pod(rng, nodeName=rng.choice(NODES), phase=rng.choice(["Running"] * 4 + ["Failed"])))
        case "reserve":
            pods = [random_pod(rng, f"p{number}") for number in rng.sample(range(14), 2)]
            reservations.append(api.reserve(pods, policy=rng.choice(["spread", "pack"])).reservation_id or "none")
        case "lease":
            with contextlib.suppress(FailedPrecondition):
                rng.choice([api.confirm, api.release])(rng.choice(reservations[-4:]))
        case "delete":
            node = rng.choice(NODES)
            others = [f"Node/{node}", f"ResourceSlice/{node}-gpu.example.com", f"ResourceClaim/{rng.choice(CLAIMS)}"]
            api.delete(rng.choice([f"Pod/p{rng.randrange(14)}"] * 3 + others))
        case "allocate":
            api.allocate([random_pod(rng, f"p{number}") for number in range(3)])


def check_forms_agree(state, document):
    """The vector form of every rule leaves exactly the nodes on which the plain form finds nothing."""
    with contextlib.suppress(Unschedulable):
        fitting = CycleState(read_object(document), Context(state, SearchBudget()))
        plain = {name for name in NODES if (node := state.nodes.find(name)) and not fitting.explain(node)}
        assert {booking.node.name for booking in fitting.assignments()} == plain


@pytest.mark.parametrize("seed", range(12))
def test_a_replica_that_followed_changes_equals_a_fresh_one(seed, api, redis_url, cluster_name):
    rng, reservations = random.Random(seed), ["none"]
    backed = {"extendedResourceName": "example.com/x"} if seed % 2 else {}
    api.apply(
        [
            a_class(**backed),
            a_template("t", a_request(count=2), constraints=[{"matchAttribute": "gpu.example.com/numa"}]),
        ]
    )
    for _ in range(3):
        for _ in range(40):
            change_at_random(rng, api, reservations)
        probes = [random_pod(rng, f"probe-{number}") for number in range(8)]
        with running_worker(redis_url) as worker, Client(worker.address, cluster=cluster_name) as fresh:
            sections = ["nodes", "pods", "claims", "holds", "devices", "statistics"]
            for ask in [
                lambda client: client.snapshot(sections=sections),  # noqa: B023
                lambda client: client.allocate(probes, candidates=9),  # noqa: B023
                lambda client: client.allocate(probes, candidates=9, policy="least-fragmentation"),  # noqa: B023
            ]:
                assert ask(api) == ask(api) == ask(fresh)
            replica = Replica(worker.clusters.store, cluster_name)
            replica.catch_up()
            for probe in probes:
                check_forms_agree(replica.state, probe)


def answers(state, documents, policy):
    """Where the pods would go, one after another, with the reasons for refusals. The state is left as it was."""
    demand = Demand(tuple(map(read_object, documents)), policy=policy)
    with state.fork():
        return place_all(demand, Context(state, SearchBudget(), policy), 9).decisions


def use(state):
    return {name: node.requested for name, node in state.nodes.by_name.items()}


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_leaving_records_undecoded_changes_no_answer(seed, api, redis_url, cluster_name):
    """The reference decodes and puts every record, as a worker does with those that it decides itself."""
    rng, reservations, left_undecoded = random.Random(seed), ["none"], 0
    api.apply([a_class(), a_template("t"), *(random_node(rng) for _ in range(8)), random_slice(rng), random_slice(rng)])
    with contextlib.closing(open_store(redis_url)) as store:
        follower = Replica(store, cluster_name)
        for _ in range(20):
            for _ in range(rng.randint(1, 8)):
                change_at_random(rng, api, reservations)
            fresh, copied, reference = Replica(store, cluster_name), Replica(store, cluster_name), empty_state()
            follower.catch_up()
            fresh.catch_up()
            copied.start_from(follower.copy())
            for key, value in values(store, cluster_name).items():
                reference.put(key, codec.decode(key, value))
            left_undecoded += len(list(follower.state.undecoded))
            probes, policy = [random_pod(rng, f"probe-{number}") for number in range(2)], rng.choice(list(Policy))
            want = use(reference), answers(reference, probes, policy)
            for replica in (follower, fresh, copied):
                assert (use(replica.state), answers(replica.state, probes, policy)) == want
            assert dict(fresh.state.records) == dict(copied.state.records) == dict(reference.records)
            assert follower.state.versions == fresh.state.versions
    assert left_undecoded
