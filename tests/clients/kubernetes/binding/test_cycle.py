"""What one unit's trouble does to the others of its reservation, and to its own gang."""

import asyncio
from contextlib import suppress

from moorage import AsyncClient, FailedPrecondition, Unavailable
from moorage_kube.api.client import KubernetesError
from moorage_kube.api.kinds import STABLE_CLAIM_API
from moorage_kube.binding.cycle import BindingCycle
from moorage_kube.binding.reservation import Reservation, lease_clock, ttl_for
from moorage_kube.binding.steps import BindingSettings
from moorage_kube.binding.units import units_of
from tests.support.fake_cluster import MARGIN, fake_cluster, pending, until
from tests.support.objects import HOSTNAME, a_node, a_pod


async def reserve(kube, *pods, victims=()):
    await kube.put(*pods)
    response = await kube.client.reserve(pods, ttl=ttl_for(MARGIN), victims=victims)
    units = units_of(response.decisions, kube.pods)
    for unit in units:
        unit.victims = [(await kube.client.allocate(kube.pods[name])).decisions[0].pod for name in victims]
    return Reservation(kube.client, response.reservation_id, MARGIN, lease_clock()), units


async def bind(kube, reservation, units, **settings):
    """Returns the errors."""
    errors, settings = [], BindingSettings(kube, STABLE_CLAIM_API, "moorage", may_evict=True, **settings)
    await BindingCycle(settings, reservation, lambda _, error: error and errors.append(str(error))).run(units)
    return errors


def test_a_displaced_pod_fails_alone():
    async def run():
        async with fake_cluster(a_node("a", cpu="1"), a_node("b", cpu="2")) as kube:
            members = [pending(name, gang_size=2, nodeSelector={HOSTNAME: "b"}) for name in ("m0", "m1")]
            reserved = await reserve(kube, *members, pending("single"))
            await kube.client.apply(a_pod("intruder", nodeName="a"))
            (error,) = await bind(kube, *reserved)
            assert error.startswith("the hold of default/single is displaced")
            assert list(map(kube.node_of, kube.pods)) == ["b", "b", ""]

    asyncio.run(run())


def test_a_binding_is_not_sent_again_once_its_hold_is_known_to_be_displaced():
    async def run():
        async with fake_cluster(a_node("a", cpu="1")) as kube:
            reservation, units = await reserve(kube, pending("p"))

            async def before(_):
                await kube.client.apply(a_pod("intruder", nodeName="a"))
                with suppress(FailedPrecondition):
                    await reservation.renew()
                raise KubernetesError(429, "busy")

            kube.before = before
            (error,) = await bind(kube, reservation, units)
            assert "displaced" in error
            assert kube.requests == ["POST p binding"]

    asyncio.run(run())


def test_nothing_is_evicted_for_a_preemptor_that_has_lost_its_room():
    async def run():
        async with fake_cluster(a_node("a", cpu="1")) as kube:
            await kube.put(pending("low", nodeName="a"))
            reserved = await reserve(kube, pending("urgent", priority=9), victims=["low"])
            await kube.client.apply(a_pod("intruder", nodeName="a"))
            (error,) = await bind(kube, *reserved)
            assert "displaced" in error
            assert kube.requests == ["PATCH urgent status"]

    asyncio.run(run())


def test_a_gang_is_not_bound_if_a_member_is_deleted_meanwhile():
    async def run():
        async with fake_cluster(a_node("a", cpu="3")) as kube:
            reserved = await reserve(kube, *(pending(f"m{index}", gang_size=3) for index in range(3)))
            await kube.delete("m2")
            assert await bind(kube, *reserved) == ["m2, of the same gang, has lost its place"]
            assert kube.requests == []

    asyncio.run(run())


def test_a_short_outage_of_moorage_fails_no_binding(monkeypatch):
    renew, failures = AsyncClient.renew, [Unavailable("restarting")]

    def fail_once(*arguments, **options):
        if failures:
            raise failures.pop()
        return renew(*arguments, **options)

    async def run():
        async with fake_cluster(a_node("a")) as kube:
            assert await bind(kube, *await reserve(kube, pending("p"))) == []
            assert (kube.node_of("p"), failures) == ("a", [])

    monkeypatch.setattr(AsyncClient, "renew", fail_once)
    asyncio.run(run())


def test_a_pod_that_an_admission_webhook_fails_does_not_keep_the_others_waiting():
    async def run():
        async with fake_cluster(a_node("a")) as kube:

            async def before(request):
                if request == "POST broken binding":
                    raise KubernetesError(500, "failed calling webhook")

            kube.before = before
            reserved = await reserve(kube, pending("broken"), pending("fine"))
            binding = asyncio.create_task(bind(kube, *reserved, write_slots=asyncio.Semaphore(1)))
            await until(lambda: kube.node_of("fine"))
            binding.cancel()
            assert kube.requests[:2] == ["POST broken binding", "POST fine binding"]

    asyncio.run(run())


def test_callers_share_a_list_of_holds_but_never_one_from_before_they_asked():
    async def run():
        async with fake_cluster(a_node("a")) as kube:
            reservation, _ = await reserve(kube, pending("p"))
            answers = await asyncio.gather(*(reservation.holds() for _ in range(30)))
            assert len(set(map(id, answers))) == 2
            await kube.delete("p")
            assert (list(answers[-1]), await reservation.holds()) == (["default/p"], {})

    asyncio.run(run())
