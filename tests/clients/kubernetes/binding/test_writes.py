"""The rules for writes, against a stand-in for an API server that never answers."""

import asyncio
import json
import socket
import time
from contextlib import asynccontextmanager
from urllib.parse import parse_qs, urlsplit

import pytest

from moorage import AsyncClient, FailedPrecondition
from moorage_kube.api.client import Kubernetes, KubernetesError
from moorage_kube.api.kinds import STABLE_CLAIM_API
from moorage_kube.binding import writer as writer_module
from moorage_kube.binding.cycle import BindingCycle
from moorage_kube.binding.reservation import Reservation, lease_clock, ttl_for
from moorage_kube.binding.steps import BindingSettings
from moorage_kube.binding.units import units_of
from moorage_kube.binding.writer import LeasedWriter
from tests.support.objects import a_node, a_pod
from tests.support.servers import HOST
from tests.support.workers import running_worker

POD = a_pod("p", uid="u")


@pytest.fixture
def silent(tmp_path):
    """A listener, and a kubeconfig that names it."""
    with socket.create_server((HOST, 0)) as listener:
        listener.setblocking(False)
        cluster = {"name": "k", "cluster": {"server": f"http://{HOST}:{listener.getsockname()[1]}"}}
        settings = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "k"}}]}
        (tmp_path / "config").write_text(json.dumps({**settings, "clusters": [cluster]}))
        yield listener, tmp_path / "config"


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(writer_module, "_RETRY_SECONDS", 0.0)


@asynccontextmanager
async def reserved(kubeconfig, margin, age=0.0):
    """A reservation of POD that was made `age` seconds ago, and the units to bind."""
    with running_worker() as worker:
        async with AsyncClient(worker.address) as client, Kubernetes(kubeconfig) as kube:
            await client.apply(a_node("n", cpu="1"))
            requested_at, response = lease_clock() - age, await client.reserve(POD, ttl=ttl_for(margin))
            reservation = Reservation(client, response.reservation_id, margin, requested_at)
            yield BindingSettings(kube, STABLE_CLAIM_API, "s"), reservation, units_of(response.decisions, {"u": POD})


def requests_to(listener):
    lines = []
    while True:
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            return lines
        with connection:
            lines.append(connection.recv(2**16).decode().partition("\r\n")[0])


async def write(settings, reservation):
    await LeasedWriter(settings.kube, reservation, settings.write_slots, None).write("POST", "/binding", {})


def test_both_ends_give_up_a_margin_before_the_lease_ends(silent):
    listener, kubeconfig = silent

    async def run():
        async with reserved(kubeconfig, margin=1) as (settings, reservation, _):
            await write(settings, reservation)

    with pytest.raises(KubernetesError) as raised:
        asyncio.run(run())
    (request,) = requests_to(listener)
    (timeout,) = parse_qs(urlsplit(request.split()[1]).query)["timeout"]
    assert 0 < int(timeout.removesuffix("ms")) < 900
    assert raised.value.may_have_applied


def test_nothing_is_written_inside_the_margin_of_a_lease_that_cannot_be_renewed(silent):
    listener, kubeconfig = silent

    async def run():
        async with reserved(kubeconfig, margin=100, age=91) as (settings, reservation, _):
            await reservation.client.release(reservation.id)
            await write(settings, reservation)

    with pytest.raises(FailedPrecondition):
        asyncio.run(run())
    assert requests_to(listener) == []


def test_a_displaced_hold_is_not_bound(silent):
    listener, kubeconfig = silent
    errors = []

    async def run():
        async with reserved(kubeconfig, margin=100) as (settings, reservation, units):
            await reservation.client.apply(a_pod("competitor", nodeName="n"))
            # The undo asks whether the pod is bound, and gets no answer.
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(BindingCycle(settings, reservation, None).run(units), 1)
            errors.append(reservation.displaced)

    asyncio.run(run())
    assert list(errors[0]) == ["default/p"]
    assert [request.split()[0] for request in requests_to(listener)] == ["GET"]


def test_a_hold_outlasts_a_write_that_got_no_answer_by_a_margin(silent):
    listener, kubeconfig = silent
    listener.close()
    margin, ended = 1.0, []

    async def run():
        async with reserved(kubeconfig, margin) as (settings, reservation, units):
            last_write_ends = time.monotonic() + reservation.seconds_to_write
            cycle = asyncio.create_task(
                BindingCycle(settings, reservation, lambda *both: ended.append(both)).run(units)
            )
            while [each async for each in reservation.client.list_reservations()]:
                await asyncio.sleep(0.05)
            assert time.monotonic() > last_write_ends + margin
            await cycle

    asyncio.run(run())
    ((binding, error),) = ended
    assert (binding.bound, type(error)) == ([], KubernetesError)
