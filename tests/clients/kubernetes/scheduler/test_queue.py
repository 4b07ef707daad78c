"""The queue alone, driven as the scheduler drives it, against a model cluster in which a pod takes a whole node."""

import random

import pytest

from moorage_kube.scheduler import queue as queue_module
from moorage_kube.scheduler.queue import SchedulingQueue

FULL = frozenset({11})


def a_pod(number, priority=0, fits=None, **spec):
    metadata = {"uid": str(number), "creationTimestamp": f"{number:06}"}
    return {"metadata": metadata, "spec": {"priority": priority, "fits": fits, **spec}}


def try_batch(queue, free):
    """Returns the pods that were placed, each with its node."""
    batch, placed = queue.next_batch(), []
    for queued in batch.pods if batch else ():
        if usable := sorted(free & queued.pod["spec"]["fits"] - batch.kept_nodes):
            free.remove(usable[0])
            queue.remove(queued.pod["metadata"]["uid"])
            placed.append((queued, usable[0]))
        elif batch.kept_nodes:
            queue.wake([queued], batch.kept_nodes)
        else:
            queue.park(queued, FULL)
    return placed


@pytest.mark.parametrize("seed", range(30))
def test_freed_room_never_goes_past_a_refused_pod_that_fits_it_and_nothing_is_left_unused(seed, monkeypatch):
    monkeypatch.setattr(queue_module, "BATCH_SIZE", 3)
    rng, queue, nodes, free, tried = random.Random(seed), SchedulingQueue(), "abcdef", set(), set()
    for step in range(300):
        if rng.random() < 0.4:
            queue.put(a_pod(step, rng.randrange(4), set(rng.sample(nodes, rng.randrange(3)))))
        if rng.random() < 0.2 and (node := rng.choice(nodes)) not in free:
            free.add(node)
            queue.wake(queue.unschedulable.get(FULL, ()), [node])
        for winner, node in try_batch(queue, free) if rng.random() < 0.6 else ():
            waiting = [each for each in queue.by_uid.values() if each in tried and node in each.pod["spec"]["fits"]]
            assert all(winner.order < each.order for each in waiting)
        tried.update(queue.unschedulable.get(FULL, ()))
    for _ in range(1000):
        try_batch(queue, free)
    assert queue.counts()["unschedulable"] == len(queue.by_uid)
    assert not any(free & each.pod["spec"]["fits"] for each in queue.by_uid.values())


def test_a_new_pod_and_the_last_refused_one_get_their_turns_while_a_backlog_is_woken_without_end():
    queue, free = SchedulingQueue(), set()
    for number in range(1000):
        queue.put(a_pod(number, 100, set()))
    queue.put(a_pod(1000, 0, {"old"}))
    while queue.has_batch:
        try_batch(queue, free)
    queue.put(a_pod(1001, 0, {"new"}))
    free |= {"old", "new"}
    turns = {}
    for turn in range(20):
        queue.wake(queue.unschedulable.get(FULL, ()), ["elsewhere"])
        turns |= {node: turn for _, node in try_batch(queue, free)}
    assert turns == {"new": 1, "old": 8}


def test_only_a_change_that_can_affect_placement_wakes_a_pod():
    queue = SchedulingQueue()
    queue.put(pod := a_pod(1, fits=set()))
    try_batch(queue, set())
    queue.put({**pod, "status": {"conditions": [{"type": "PodScheduled"}]}})
    assert queue.next_batch() is None
    queue.put(a_pod(1, fits=set(), tolerations=[{"operator": "Exists"}]))
    (queued,) = queue.next_batch().pods
    # The refusal is for the pod as it was before this change.
    queue.put(pod)
    queue.park(queued, FULL)
    assert queue.next_batch().pods == [queued]


def test_a_pod_whose_binding_has_failed_is_tried_alone():
    queue = SchedulingQueue()
    for number in range(5):
        queue.put(a_pod(number))
    queue.by_uid["2"].has_failed = True
    assert [len(queue.next_batch().pods) for _ in range(3)] == [2, 1, 2]


def test_a_pod_that_failed_once_shares_a_batch_again_after_a_refusal():
    queue = SchedulingQueue()
    for number in range(3):
        queue.put(a_pod(number, fits=set()))
        queue.by_uid[str(number)].has_failed = True
    while queue.has_batch:
        try_batch(queue, set())
    queue.wake(queue.unschedulable[FULL], [])
    assert len(queue.next_batch().pods) == 3


def test_freed_room_goes_to_a_new_pod_of_higher_priority_before_a_refused_one():
    queue = SchedulingQueue()
    queue.put(a_pod(0, 0, {"a"}))
    try_batch(queue, set())
    queue.put(a_pod(1, 9, {"a"}))
    queue.wake(queue.unschedulable[FULL], ["a"])
    ((winner, _),) = try_batch(queue, {"a"})
    assert winner.pod["spec"]["priority"] == 9


def test_a_pod_that_was_refused_for_quota_alone_counts_as_queued():
    queue = SchedulingQueue()
    for number, codes in enumerate((FULL, queue_module.ONLY_QUOTA, FULL | queue_module.ONLY_QUOTA)):
        queue.put(a_pod(number, 0, set()))
        queue.park(queue.next_batch().pods[0], codes)
    assert queue.counts() == {"active": 0, "backoff": 0, "unschedulable": 2, "queued": 1, "binding": 0}
