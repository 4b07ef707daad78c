"""What holds for any cluster: the policies change no verdict, depend on no past, and score as a plain model does."""

import random
from collections import Counter, defaultdict

import pytest

from moorage_server.model.policy import Policy
from moorage_server.plugins.packing import unit_table
from moorage_server.state import keys
from tests.server.plugins.packing import yard as build
from tests.server.plugins.packing.yard import LEAST, PACK, Yard, devices_of, parts_of
from tests.support import device_model
from tests.support.objects import a_class, a_pod

pytestmark = pytest.mark.filterwarnings("error")


def random_node(rng, name):
    cpu, count = rng.choice(["8", "16", "64"]), rng.choice([1, 2, 4])
    return rng.choice(
        [
            lambda: build.gpu_node(name, count, cpu, model=rng.choice("ab")),
            lambda: build.gpu_node(name, count, cpu, shared=False),
            lambda: build.mig_node(name, min(count, 2), cpu),
            lambda: build.plugin_node(name, count, cpu),
            lambda: build.group_node(name, count, 2, cpu=cpu),
        ]
    )()


def random_job(rng):
    cpu, count = rng.choice(["500m", "2", "5"]), rng.choice([1, 1, 2])
    profile = rng.choice(list(build.PROFILES))
    guarded = f'"profile" in device.attributes["gpu.example.com"] && {build.having("profile", profile)}'
    return rng.choice(
        [
            lambda: build.plain(cpu),
            lambda: build.share(rng.randrange(50, 1000, 10), cpu=cpu),
            lambda: build.whole(count, cpu=cpu),
            lambda: build.whole(count, guarded, cpu=cpu),
            lambda: build.plugin(count, cpu),
            lambda: build.cards(count, cpu),
        ]
    )()


def stir(yard, rng):
    """One change of any sort."""
    state, roll = yard.state, rng.random()
    if roll < 0.15:
        yard.put(*random_node(rng, f"n{rng.randrange(24)}"))
    elif roll < 0.3:
        state.put(rng.choice(sorted(state.records.keys() - {"DeviceClass/gpu"})), None)
    elif roll < 0.33:
        yard.put(a_class(selectors=[]) if rng.random() < 0.5 else a_class())
    elif roll < 0.45:
        yard.expect(random_job(rng))
    elif (hold := yard.decide(random_job(rng), rng.choice([PACK, LEAST])).hold) is not None:
        state.put(keys.hold_key(hold), hold)


def answer(decision):
    return decision.outcome, decision.hold, decision.candidates


@pytest.mark.parametrize("seed", range(6))
def test_a_replica_that_followed_changes_and_forks_answers_like_a_fresh_one(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(unit_table, "_SPARE_WEIGHT", -(10**9))  # The catalogue is always too heavy to keep.
    rng = random.Random(seed)
    yard, placed = Yard(*[each for number in range(14) for each in random_node(rng, f"n{number}")]), 0
    for _ in range(10):
        for _ in range(4):
            stir(yard, rng)
        with yard.state.fork():
            for _ in range(3):
                stir(yard, rng)
        fresh = yard.reloaded(rng)
        for policy in (PACK, LEAST, LEAST):
            job = random_job(rng)
            decision = yard.decide(job, policy)
            assert answer(decision) == answer(fresh.decide(job, policy))
            placed += decision.hold is not None
    assert placed > 10


@pytest.mark.parametrize("seed", range(4))
def test_a_policy_changes_neither_the_outcome_nor_the_nodes_that_fit(seed):
    rng, placed = random.Random(seed), 0
    for _ in range(12):
        yard = Yard(*device_model.random_cluster(rng))
        for number in range(5):
            job = [device_model.random_claim(rng, f"c{number}"), a_pod(f"p{number}", claims=[f"c{number}"])]
            decisions = [yard.decide(job, policy) for policy in Policy]
            assert len({(each.outcome, frozenset(parts_of(each))) for each in decisions}) == 1
            if hold := decisions[-1].hold:
                yard.state.put(keys.hold_key(hold), hold)
                placed += 1
            else:
                yard.expect(job)
    assert placed > 5


def worth(rooms, cpu, pods):
    """Of a node, to the mean pod. Pods are (devices, share, CPU), and memory is plentiful."""
    by_shape = defaultdict(list)
    for count, share, wanted in pods:
        by_shape[count, share].append(wanted)
    usable = 0
    for (count, share), cpus in by_shape.items():
        roomy = [room for room in rooms if room >= share]
        if len(roomy) >= count and cpu >= sum(cpus) / len(cpus):
            usable += len(cpus) * sum(roomy)
    cpu_per_share = sum(pod[2] for pod in pods) / sum(count * share for count, share, _ in pods)
    load = sum(rooms) * cpu_per_share / max(cpu, 0.001)
    return usable / len(pods) + 2 * sum(rooms) / (1 + load**4) ** 0.25


@pytest.mark.parametrize("seed", range(4))
def test_the_score_is_the_worth_that_the_devices_really_taken_cost(seed):
    rng, pods = random.Random(seed), []
    cpus = {f"n{number}": rng.choice([12, 24, 64]) for number in range(6)}
    rooms = {name: Counter({f"gpu-{gpu}": 1000 for gpu in range(rng.choice([2, 4]))}) for name in cpus}
    yard = Yard(*[each for name in cpus for each in build.gpu_node(name, len(rooms[name]), str(cpus[name]))])
    for _ in range(16):
        count, share = rng.choice([(1, 125), (1, 250), (1, 375), (1, 625), (1, 1000), (2, 1000)])
        cpu = rng.randint(1, 5)
        job = build.share(share, cpu=str(cpu), memory="0") if count == 1 else build.whole(2, cpu=str(cpu), memory="0")
        if (decision := yard.decide(job, LEAST)).hold is None:
            continue
        losses = {}
        for name in parts_of(decision) if pods else ():
            left = rooms[name] - Counter(dict.fromkeys(devices_of(yard.decide(job, LEAST, on=name)), share))
            lost = worth(rooms[name].values(), cpus[name], pods) - worth(left.values(), cpus[name] - cpu, pods)
            losses[name] = lost * len(pods) / sum(pod[0] * pod[1] for pod in pods)
        for name, lost in losses.items():
            expected = 99 / (1 + lost - min(losses.values()))
            assert parts_of(decision)[name]["least-fragmentation"] == pytest.approx(expected, abs=0.01)
        rooms[decision.node] -= Counter(dict.fromkeys(devices_of(yard.place(job, LEAST)), share))
        cpus[decision.node] -= cpu
        pods.append((count, share, cpu))
    assert len(pods) > 10
