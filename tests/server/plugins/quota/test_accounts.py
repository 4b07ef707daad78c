"""The arithmetic of quota against Kueue's own cases, and Reserve against a brute-force model."""

import random
from math import ceil, inf

import pytest

from moorage_server.manifests import read_object
from moorage_server.model.quantity import parse_quantity
from moorage_server.model.queues import ClusterQueue, Cohort
from moorage_server.plugins.quota.accounts import open_accounts
from moorage_server.plugins.quota.shares import share_of
from tests.support.objects import a_node
from tests.support.queues import a_queue, group, kueue, pod_group, pool, queued
from tests.support.shared import shared_cases


def amounts(listed):
    return {(each["flavor"], each["resource"]): parse_quantity(each["quantity"]).nanos for each in listed}


def accounts_of(case):
    objects = list(map(read_object, case["objects"]))
    return open_accounts(*({o.meta.name: o for o in objects if type(o) is t} for t in (ClusterQueue, Cohort)))


@pytest.mark.shared
def test_kueues_cases_of_shares():
    cases = [case for case in shared_cases("upstream", "quota.jsonl.gz") if case["kind"] == "share"]
    assert len(cases) == 16
    for case in cases:
        queues = accounts_of(case)
        for name, usage in (*case["usage"].items(), ("cq", case["extra"])):
            queues[name].charge([("", key, amount) for key, amount in amounts(usage).items()], 1)
        shares = {account.title: share_of(account) for queue in queues.values() for account in queue.path()}
        found = {
            name: ("inf" if each.is_infinite else ceil(each.value), each.resource) for name, each in shares.items()
        }
        assert found == {f"{w['kind']} {w['name']}": (w["share"], w["resource"]) for w in case["want"]}, case["id"]


@pytest.mark.shared
def test_kueues_cases_of_what_is_available():
    cases = [case for case in shared_cases("upstream", "quota.jsonl.gz") if case["kind"] == "available"]
    assert len(cases) == 8
    for case in cases:
        queues = accounts_of(case)
        for step, wanted in ((1, "wantAvailable"), (-1, "wantWhenEmpty")):
            for name, usage in case["usage"].items():
                queues[name].charge([("", key, amount) for key, amount in amounts(usage).items()], step)
            for name, listed in case[wanted].items():
                assert {key: max(queues[name].free(key), 0) for key in amounts(listed)} == amounts(listed), case["id"]


PARENTS = {"root": None, "left": "root", "q0": "left", "q1": "left", "q2": "root", "q3": None}
QUEUES = [name for name in PARENTS if name.startswith("q")]


class Model:
    """A use is allowed if no queue or cohort is over its limit. Everything is summed afresh each time."""

    def __init__(self, rng):
        self.pods, self.limits = {}, {}
        for name in PARENTS:
            for flavor in "ab":
                limits = [rng.choice([None, rng.randint(0, 3)]) if PARENTS[name] else None for _ in range(2)]
                self.limits[name, flavor] = (rng.randint(0, 5), *limits)

    def manifests(self):
        for name, parent in PARENTS.items():
            quotas = group(**{flavor: self.limits[name, flavor] for flavor in "ab"})
            if name in QUEUES:
                yield from a_queue(name, quotas, cohortName=parent)
            else:
                yield kueue("Cohort", name, parentName=parent, resourceGroups=[quotas])

    def over(self, name, flavor, extra):
        """Its total, what it keeps, its use, and whether it or one below it is over its limit."""
        total, borrowing, lending = (inf if each is None else each for each in self.limits[name, flavor])
        used = sum(cpu for queue, where, cpu in [*self.pods.values(), extra] if (queue, where) == (name, flavor))
        is_over = False
        for child in (each for each in PARENTS if PARENTS[each] == name):
            its_total, kept, its_use, child_is_over = self.over(child, flavor, extra)
            total, used, is_over = total + its_total - kept, used + max(its_use - kept, 0), is_over or child_is_over
        return total, max(total - lending, 0), used, is_over or used > total + (borrowing if PARENTS[name] else 0)

    def first_flavor(self, queue, cpu):
        allowed = (f for f in "ab" if not any(self.over(root, f, (queue, f, cpu))[3] for root in ("root", "q3")))
        return next(allowed, "")


@pytest.mark.parametrize("seed", range(4))
def test_reserve_agrees_with_the_model_on_two_workers(api, seed):
    rng = random.Random(seed)
    model, reservations, answers = Model(rng), {}, set()
    api.apply([*pool("a", 2, "99"), *pool("b", 2, "99"), a_node("no-flavor", "999"), *model.manifests()])
    for step in range(50):
        name, queue, cpus = f"w{step}", rng.choice(QUEUES), [str(rng.randint(1, 2))] * rng.randint(1, 3)
        pods = pod_group(name, *cpus, queue=queue) if cpus[1:] else [queued(name, cpus[0], queue)]
        flavor, response = model.first_flavor(queue, sum(map(int, cpus))), api.reserve(pods)
        assert {decision.node[:1] for decision in response.decisions} == {flavor}, step
        answers.add(flavor)
        if flavor:
            model.pods[name], reservations[name] = (queue, flavor, sum(map(int, cpus))), response.reservation_id
        if flavor and rng.random() < 0.5:
            for pod, decision in zip(pods, response.decisions, strict=True):
                pod["spec"]["nodeName"] = decision.node
            api.apply(pods)
            reservations[name] = pods
        if model.pods and rng.random() < 0.35:
            del model.pods[gone := rng.choice(sorted(model.pods))]
            if isinstance(reservations[gone], str):
                api.release(reservations[gone])
            else:
                api.apply([pod | {"status": {"phase": "Succeeded"}} for pod in reservations[gone]])
    assert answers == {"a", "b", ""}
