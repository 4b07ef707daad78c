"""In any cluster, the policies change no outcome, ignore the order of past changes, and match a simple model."""

import random
from collections import Counter, defaultdict

import pytest

from moorage_server.model.placement_policy import Policy
from moorage_server.plugins.packing import unit_table
from moorage_server.state import keys
from tests.server.plugins.packing import builders
from tests.server.plugins.packing.builders import LEAST_FRAGMENTATION, PACK, PackingCluster, devices_of, parts_of
from tests.support import device_model
from tests.support.objects import a_class, a_pod

pytestmark = pytest.mark.filterwarnings("error")


def random_node(rng, name):
    cpu, count = rng.choice(["8", "16", "64"]), rng.choice([1, 2, 4])
    return rng.choice(
        [
            lambda: builders.gpu_node(name, count, cpu, model=rng.choice("ab")),
            lambda: builders.gpu_node(name, count, cpu, shared=False),
            lambda: builders.mig_node(name, min(count, 2), cpu),
            lambda: builders.plugin_node(name, count, cpu),
            lambda: builders.group_node(name, count, 2, cpu=cpu),
        ]
    )()


def random_job(rng):
    cpu, count = rng.choice(["500m", "2", "5"]), rng.choice([1, 1, 2])
    profile = rng.choice(list(builders.PROFILES))
    guarded = f'"profile" in device.attributes["gpu.example.com"] && {builders.having("profile", profile)}'
    return rng.choice(
        [
            lambda: builders.plain_pod(cpu),
            lambda: builders.gpu_share(rng.randrange(50, 1000, 10), cpu=cpu),
            lambda: builders.whole_gpus(count, cpu=cpu),
            lambda: builders.whole_gpus(count, guarded, cpu=cpu),
            lambda: builders.extended_pod(count, cpu),
            lambda: builders.group_cards(count, cpu),
        ]
    )()


def random_change(cluster, rng):
    """One change of any sort."""
    state, roll = cluster.state, rng.random()
    if roll < 0.15:
        cluster.put(*random_node(rng, f"n{rng.randrange(24)}"))
    elif roll < 0.3:
        state.put(rng.choice(sorted(state.records.keys() - {"DeviceClass/gpu"})), None)
    elif roll < 0.33:
        cluster.put(a_class(selectors=[]) if rng.random() < 0.5 else a_class())
    elif roll < 0.45:
        cluster.add_pending(random_job(rng))
    elif (hold := cluster.decide(random_job(rng), rng.choice([PACK, LEAST_FRAGMENTATION])).hold) is not None:
        state.put(keys.hold_key(hold), hold)


def answer(decision):
    return decision.outcome, decision.hold, decision.candidates


@pytest.mark.parametrize("seed", range(6))
def test_a_replica_that_followed_changes_and_forks_answers_like_a_fresh_one(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(unit_table, "_CATALOGUE_BASE_LIMIT", -(10**9))  # The catalogue is always too large to keep.
    rng = random.Random(seed)
    cluster, placed = PackingCluster(*[each for number in range(14) for each in random_node(rng, f"n{number}")]), 0
    for _ in range(10):
        for _ in range(4):
            random_change(cluster, rng)
        with cluster.state.fork():
            for _ in range(3):
                random_change(cluster, rng)
        fresh = cluster.reloaded(rng)
        for policy in (PACK, LEAST_FRAGMENTATION, LEAST_FRAGMENTATION):
            job = random_job(rng)
            decision = cluster.decide(job, policy)
            assert answer(decision) == answer(fresh.decide(job, policy))
            placed += decision.hold is not None
    assert placed > 10


@pytest.mark.parametrize("seed", range(4))
def test_a_policy_changes_neither_the_outcome_nor_the_nodes_that_fit(seed):
    rng, placed = random.Random(seed), 0
    for _ in range(12):
        cluster = PackingCluster(*device_model.random_cluster(rng))
        for number in range(5):
            job = [device_model.random_claim(rng, f"c{number}"), a_pod(f"p{number}", claims=[f"c{number}"])]
            decisions = [cluster.decide(job, policy) for policy in Policy]
            assert len({(each.outcome, frozenset(parts_of(each))) for each in decisions}) == 1
            if hold := decisions[-1].hold:
                cluster.state.put(keys.hold_key(hold), hold)
                placed += 1
            else:
                cluster.add_pending(job)
    assert placed > 5


def node_value(free_shares, cpu, pods):
    """A node's value to the mean pod. Pods are (devices, share, CPU), and memory is plentiful."""
    by_shape = defaultdict(list)
    for count, share, wanted in pods:
        by_shape[count, share].append(wanted)
    usable = 0
    for (count, share), cpus in by_shape.items():
        large_enough = [free for free in free_shares if free >= share]
        if len(large_enough) >= count and cpu >= sum(cpus) / len(cpus):
            usable += len(cpus) * sum(large_enough)
    cpu_per_share = sum(pod[2] for pod in pods) / sum(count * share for count, share, _ in pods)
    load = sum(free_shares) * cpu_per_share / max(cpu, 0.001)
    return usable / len(pods) + 2 * sum(free_shares) / (1 + load**4) ** 0.25


@pytest.mark.parametrize("seed", range(4))
def test_the_score_is_the_value_lost_to_the_devices_that_are_really_taken(seed):
    rng, pods = random.Random(seed), []
    cpus = {f"n{number}": rng.choice([12, 24, 64]) for number in range(6)}
    free_shares = {name: Counter({f"gpu-{gpu}": 1000 for gpu in range(rng.choice([2, 4]))}) for name in cpus}
    cluster = PackingCluster(
        *[each for name in cpus for each in builders.gpu_node(name, len(free_shares[name]), str(cpus[name]))]
    )
    for _ in range(16):
        count, share = rng.choice([(1, 125), (1, 250), (1, 375), (1, 625), (1, 1000), (2, 1000)])
        cpu = rng.randint(1, 5)
        job = (
            builders.gpu_share(share, cpu=str(cpu), memory="0")
            if count == 1
            else builders.whole_gpus(2, cpu=str(cpu), memory="0")
        )
        if (decision := cluster.decide(job, LEAST_FRAGMENTATION)).hold is None:
            continue
        losses = {}
        for name in parts_of(decision) if pods else ():
            left = free_shares[name] - Counter(
                dict.fromkeys(devices_of(cluster.decide(job, LEAST_FRAGMENTATION, on=name)), share)
            )
            lost = node_value(free_shares[name].values(), cpus[name], pods) - node_value(
                left.values(), cpus[name] - cpu, pods
            )
            losses[name] = lost * len(pods) / sum(pod[0] * pod[1] for pod in pods)
        for name, lost in losses.items():
            expected = 99 / (1 + lost - min(losses.values()))
            assert parts_of(decision)[name]["least-fragmentation"] == pytest.approx(expected, abs=0.01)
        free_shares[decision.node] -= Counter(dict.fromkeys(devices_of(cluster.place(job, LEAST_FRAGMENTATION)), share))
        cpus[decision.node] -= cpu
        pods.append((count, share, cpu))
    assert len(pods) > 10
