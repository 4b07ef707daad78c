"""Each remedy is carried out on a copy of a random cluster, by editing manifests, and the pods are then reserved."""

from collections import Counter
from decimal import Decimal

import pytest

from moorage.v1.change_pb2 import CHANGE_KIND_LEVEL, CHANGE_KIND_QUOTA, Change, ChangeKind
from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import ChosenDevice, DeviceChoice
from moorage.v1.remedies_pb2 import RemedyKind
from moorage.v1.scale_up_pb2 import NodeTemplate
from tests.support.answers import allocation
from tests.support.objects import ZONE
from tests.support.plans import remove, verdict
from tests.support.remedy_cases import random_case


def can_start(cluster, case):
    return all(each.node for each in cluster(*case.objects).reserve(case.demand).decisions)


def changed(case, changes, but=None, value=None):
    """With `but`, that change has another value or, without one, is left out."""
    case = case.copy()
    for change in changes:
        if change is not but or value is not None:
            case.change(change, value if change is but else None)
    return case


def one_step_less(change):
    """The value of a change that is a little smaller. None if that is no change at all."""
    if change.kind == CHANGE_KIND_LEVEL:
        return None if change.value else ZONE
    if not change.value:
        return None
    number, unit = change.value.rstrip("mKMGi"), change.value.lstrip("0123456789.")
    amount = Decimal(number) * {"": 1, "m": Decimal("0.001"), "Mi": 2**20, "Gi": 2**30}[unit]
    step = {"cpu": Decimal("0.001"), "memory": 2**20}.get(change.subject.rpartition("/")[2], 1)
    return str(amount - step if change.kind == CHANGE_KIND_QUOTA else amount + step)


def make_moves(cluster, case, plan):
    """One at a time, each to the node and the devices of the plan."""
    client = cluster(*case.objects)
    assert sum(case.named("Pod", each.pod.name)["metadata"]["labels"]["app"] == "a" for each in plan.moves) <= 1
    for move in plan.moves:
        pod = case.evict(move.pod.name)
        remove(client, [move.pod.name])
        results = [each for claim in move.decision.claims for each in allocation(claim)["devices"]["results"]]
        chosen = [
            ChosenDevice(**{key: each[key] for key in ("request", "driver", "pool", "device")}) for each in results
        ]
        devices = (
            [DeviceChoice(pod=ObjectRef(name=pod["metadata"]["name"]), claim="gpu", devices=chosen)] if chosen else []
        )
        (decision,) = client.allocate(pod, nodes=move.decision.node, devices=devices).decisions
        assert decision.node, decision.message
        client.apply(case.bind(pod, decision))


def check_remedy(cluster, client, original, remedy):
    kind, case = RemedyKind.Name(remedy.kind).removeprefix("REMEDY_KIND_"), changed(original, remedy.changes)
    names, demand, what_if = sorted(pod.name for pod in remedy.pods), original.demand, remedy.changes
    if kind == "MOVES":
        plan = client.make_room(demand, what_if=what_if)
        assert sorted(move.pod.name for move in plan.moves) == names
        make_moves(cluster, case, plan)
    elif kind == "VICTIMS":
        plan = client.preempt(demand, what_if=what_if)
        assert sorted(victim.pod.name for victim in plan.victims) == names
        guarded = sum(case.evict(name)["metadata"]["labels"]["app"] == "a" for name in names)
        assert ("PodDisruptionBudget default/a" in remedy.message) == (guarded > 1)
    elif kind == "NODES":
        plan = client.scale_up(demand, templates=[NodeTemplate(copy=n) for n in sorted(remedy.copies)], what_if=what_if)
        assert len(plan.nodes) == sum(remedy.copies.values())
        for number, name in enumerate(Counter(remedy.copies).elements()):
            case.add_copy(name, f"added{number}")
    else:
        assert all(each.node for each in client.allocate(demand, what_if=what_if).decisions)
        assert remedy.proven_least
        for change in remedy.changes:
            assert not can_start(cluster, changed(original, remedy.changes, change, one_step_less(change))), change
    assert can_start(cluster, case)
    return [kind, *(ChangeKind.Name(each.kind).removeprefix("CHANGE_KIND_").lower() for each in remedy.changes)]


def check(cluster, seed):
    case = random_case(cluster, seed)
    client = cluster(*case.objects)
    before = client.allocate(case.demand)
    found = client.find_remedies(case.demand, time_limit=30)
    assert client.allocate(case.demand) == before
    assert (verdict(found) == "POSSIBLE") == all(each.node for each in before.decisions)
    seen = []
    if found.has_queue:
        quotas = ("a/cpu", "b/cpu", "gpus/deviceclass.resource.kubernetes.io/gpu")
        unlimited = [Change(kind=CHANGE_KIND_QUOTA, subject=f"default/{each}", value="1000") for each in quotas]
        assert found.lacks_room == (not can_start(cluster, changed(case, unlimited)))
        assert found.lacks_room or (found.lacks_quota and found.remedies)
        seen.append(f"lacks {'quota' * found.lacks_quota}{'room' * found.lacks_room}")
    for remedy in found.remedies:
        try:
            seen += check_remedy(cluster, client, case, remedy)
        except AssertionError as error:
            error.add_note(f"Seed {seed}: {remedy.message}")
            raise
    return seen


KINDS = {"QUOTA", "REQUEST", "MOVES", "VICTIMS", "NODES"}
CHANGES = {"pods", "request", "devices", "level", "toleration", "no_selector", "no_pod_affinity", "quota"}
LACKS = {"lacks quota", "lacks room", "lacks quotaroom"}


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [(range(6), KINDS), pytest.param(range(6, 56), KINDS | CHANGES | LACKS, marks=pytest.mark.slow)],
)
def test_every_remedy_works_and_no_change_could_be_smaller(cluster, seeds, expected):
    assert expected - {each for seed in seeds for each in check(cluster, seed)} == set()
