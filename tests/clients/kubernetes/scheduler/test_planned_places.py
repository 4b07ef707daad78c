"""The scheduler binds pods at the places that a held plan keeps. There is no control plane."""

import asyncio

from tests.support.fake_cluster import pending, scheduling, until
from tests.support.held_plans import a_plan, at, move, terminating
from tests.support.objects import a_node

OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": True}


def replica(name, **fields):
    pod = pending(name, "2", **fields)
    pod["metadata"] |= {"uid": f"uid-{name}", "ownerReferences": [OWNER]}
    return pod


def test_pods_of_higher_priority_that_wait_get_neither_the_destination_nor_the_freed_room():
    async def run():
        async with scheduling(a_node("a", "4"), a_node("b", "2")) as kube:
            await kube.put(web := replica("web", nodeName="a"), big := pending("big", "4"))
            held = await kube.client.reserve(big, plan=a_plan(move("web", "a", "b"), at("big", "a")))
            await kube.put(pending("urgent", "2", priority=9))
            await until(lambda: "PATCH urgent status" in kube.requests)
            await kube.put(terminating(web), replica("new"))
            await kube.delete("web")
            await until(lambda: kube.node_of("new") and kube.node_of("big"))
            assert [kube.node_of(name) for name in ("new", "big", "urgent")] == ["b", "a", ""]
            (reservation,) = [each async for each in kube.client.list_reservations(reservation_id=held.reservation_id)]
            assert reservation.ended

    asyncio.run(run())


def test_a_pod_that_the_mirror_has_not_reported_waits_until_it_is_known_to_be_a_further_replica():
    async def run():
        async with scheduling(a_node("a", "4"), a_node("b", "2"), a_node("c", "2")) as kube:
            await kube.put(replica("web", nodeName="a"))
            await kube.client.reserve(pending("big", "4"), plan=a_plan(move("web", "a", "b"), at("big", "a")))
            kube.pods["further"] = further = replica("further")
            kube._events.put_nowait([{"type": "ADDED", "object": further}])
            # The pod is mirrored when the scheduler writes its refusal.
            await until(lambda: kube.node_of("further"))
            assert (kube.requests[0], kube.node_of("further")) == ("PATCH further status", "c")

    asyncio.run(run())
