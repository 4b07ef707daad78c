"""The webhook changes another scheduler's choice to the place that a held plan keeps. There is no control plane."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.kinds import STABLE_CLAIM_API
from moorage_kube.webhook.admission import Admission, Denied, Outdated, device_names
from moorage_kube.webhook.lookups import Lookups
from moorage_kube.webhook.writes import PROBE_STATUS, AllocationWrite, BindingWrite
from tests.clients.kubernetes.webhook.test_judging import ApiServer
from tests.support.fake_cluster import MARGIN, fake_cluster
from tests.support.held_plans import a_plan, at, move, replacement, terminating
from tests.support.objects import a_claim, a_node, a_slice, allocated, gpus
from tests.support.plans import DEVICE_SETUP, from_template, made_for, running

NODES = [a_node(name, "4") for name in "abc"]
WEB, BIG = running("web", "a", "2"), running("big", None, "4", owner=None)


def ref(name):
    return ObjectRef(namespace="default", name=name, uid=f"uid-{name}")


def binding(name, node, probed_plan=""):
    return BindingWrite(ref(name), node, frozenset(), probed_plan)


@asynccontextmanager
async def holding(plan, *objects, wanted=BIG):
    """Yields the review, the plan's reservation, and a function that creates objects and has them mirrored."""
    async with fake_cluster(*NODES) as cluster:
        api = ApiServer()

        async def create(*new):
            for each in new:
                api[each["metadata"]["name"]] = each | {"metadata": each["metadata"] | {"resourceVersion": "1"}}
            await cluster.client.apply(list(new))

        await create(*objects, wanted)
        held = await cluster.client.reserve(wanted, plan=plan)
        lookups = Lookups(api, STABLE_CLAIM_API, cluster.client)
        yield Admission(cluster.client, lookups, MARGIN, False, False, ""), held.reservation_id, create


def test_bindings_are_changed_to_the_plans_places_and_other_pods_are_kept_out():
    async def run():
        async with holding(a_plan(move("web", "a", "b"), at("big", "a")), WEB) as (admission, _, create):
            await create(replacement(WEB, "further"), running("other", None, "3", owner="Job"))
            assert not (await admission.judge(binding("further", "c"))).node
            with pytest.raises(Denied, match="holds its place on a for a plan, but it waits for default/web to go"):
                await admission.judge(binding("big", "b"))

            await create(terminating(WEB), replacement(WEB, "new"))
            # A scheduler that repeats a write gets the same answer.
            assert not (await admission.judge(binding("further", "c"))).node
            assert [(await admission.judge(binding("new", node))).node for node in "acb"] == ["b", "b", ""]

            await admission.client.delete("Pod/default/web")
            for node in "ab":
                with pytest.raises(Denied, match=f"does not fit on {node}"):
                    await admission.judge(binding("other", node))
            assert [await admission.find.has_planned_place(node) for node in "abc"] == [True, False, False]
            assert (await admission.judge(binding("big", "c"))).node == "a"

    asyncio.run(run())


@pytest.mark.parametrize("node", "abc")
def test_an_allocation_gets_the_destinations_devices_and_the_binding_follows(node):
    web, wanted = running("web", "a", **from_template("one")), running("big", None, owner=None, **from_template("one"))
    slices = [a_slice("a", gpus(1)), a_slice("b", gpus(2)), a_slice("c", gpus(1))]
    taken = a_claim("taken", status=allocated("b", "gpu-0"))
    plan = a_plan(move("web", "a", "b", "gpu-1"), at("big", "a", "gpu-0"))

    async def run():
        objects = [*DEVICE_SETUP, *slices, taken, web, made_for("web", allocated("a", "gpu-0"))]
        async with holding(plan, *objects, wanted=wanted) as (admission, _, create):
            await admission.client.delete(["Pod/default/web", "ResourceClaim/default/web-gpu"])
            new, claim = replacement(web, "new"), made_for("new", {}) | {"status": {}}
            new["status"] = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "new-gpu"}]}
            await create(new, claim)
            write = AllocationWrite(ref("new-gpu"), allocated(node, "gpu-0")["allocation"], ref("new"), frozenset())
            swapped = (await admission.judge(write)).allocation
            assert device_names(swapped) == "b/gpu-1"
            await create(made_for("new", {"allocation": swapped}))
            assert ((await admission.judge(binding("new", node))).node or node) == "b"

    asyncio.run(run())


def test_a_probe_is_answered_only_for_a_plan_that_this_webhook_can_see():
    async def run():
        async with holding(a_plan(move("web", "a", "b")), WEB) as (admission, reservation, _):
            for probed, code in ((reservation, PROBE_STATUS), ("of-another-cluster", 409)):
                with pytest.raises(Outdated) as caught:
                    await admission.judge(binding("web", "a", probed))
                assert caught.value.code == code

    asyncio.run(run())
