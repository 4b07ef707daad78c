"""`moorage make-room --hold`, and what --evict refuses before it looks at Kubernetes."""

import json
import shlex
from contextlib import nullcontext

import pytest

from moorage import Client, FailedPrecondition
from moorage_cli.commands import held_plan
from moorage_kube.eviction.checks import Checks
from moorage_kube.eviction.moves import Evictor
from tests.cli.helpers import owned_pod
from tests.support.objects import a_node, a_pod
from tests.support.plans import running

HALVES = [running("one", "n0", "3"), running("two", "n1", "4"), a_pod("big", "8", uid="big")]


@pytest.fixture
def fragmented(two_nodes):
    two_nodes("apply -f -", objects=HALVES)
    return two_nodes


def holds(run):
    reservations = json.loads(run("reservations -o json").stdout)["reservations"]
    return {each["id"]: sorted(hold["pod"]["name"] for hold in each["holds"]) for each in reservations}


def test_a_plan_for_a_pending_pod_is_held_and_listed(fragmented):
    shown = fragmented("make-room default/big --hold").stdout
    (reservation,) = holds(fragmented)
    assert f"Held as {reservation} until" in shown
    assert "for the replacement of default/" in fragmented("reservations").stdout
    fragmented("allocate -f -", objects=[a_pod("other", "2")], code=1)
    assert reservation in fragmented("make-room default/big --hold", code=2).output
    assert list(holds(fragmented)) == [reservation]


def test_a_workload_that_a_plan_holds_room_for_is_told_what_it_waits_for(two_nodes):
    pods = [owned_pod(name, "batch/v1", "Job", "train", cpu=cpu) for name, cpu in (("a", "7"), ("b", "1"))]
    two_nodes("apply -f -", objects=[*HALVES[:2], *pods])
    two_nodes("make-room job/ml/train --hold")
    text = " ".join(two_nodes("why job/ml/train").stdout.split())
    assert "ml/a is not bound yet: it is held on" in text
    assert "waits for 1 pod to go" in text
    assert "`moorage release` that reservation" in two_nodes("make-room job/ml/train", code=2).stderr


def test_whole_nodes_are_held_and_json_has_the_reservation(fragmented):
    plan = json.loads(fragmented("make-room --whole-nodes 1 --hold --ttl 1h -o json").stdout)
    (node,), (move,) = plan["emptyNodes"], plan["moves"]
    assert holds(fragmented) == {plan["reservationId"]: [f"{node}-kept-empty", f"{move['pod']['name']}-replacement"]}


def test_without_a_plan_nothing_is_held(fragmented):
    fragmented("make-room --whole-nodes 2 --hold", code=1)
    assert not holds(fragmented)


def test_a_plan_that_goes_stale_before_it_is_held_is_made_again(fragmented, monkeypatch):
    make_room, plans = Client.make_room, []

    def outdated(client, *arguments, **options):
        plans.append(make_room(client, *arguments, **options))
        if len(plans) == 1:
            client.delete(f"Pod/default/{plans[0].moves[0].pod.name}")
        return plans[-1]

    monkeypatch.setattr(Client, "make_room", outdated)
    assert "There is room without moves." in fragmented("make-room default/big --hold").stdout
    assert list(holds(fragmented).values()) == [["big"]]


def test_after_a_stop_the_printed_command_releases_the_plan(fragmented, monkeypatch):
    async def no_obstacles(*_):
        return []

    async def stop(evictor, *_):
        evictor.has_evicted = True
        raise FailedPrecondition("the time is up")

    monkeypatch.setattr(held_plan, "_kubernetes", lambda client: nullcontext())
    monkeypatch.setattr(Checks, "obstacles", no_obstacles)
    monkeypatch.setattr(Evictor, "run", stop)
    fragmented("apply -f - --cluster other", objects=[a_node("n0"), a_node("n1"), *HALVES])
    output = fragmented("make-room default/big --evict --yes --cluster other --context live", code=4).output
    (command,) = (line.strip() for line in output.splitlines() if "moorage release" in line)
    assert json.loads(fragmented("reservations --cluster other -o json").stdout)["reservations"]
    fragmented(shlex.join(shlex.split(command)[1:]))
    assert not json.loads(fragmented("reservations --cluster other -o json").stdout)["reservations"]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--evict", 4, "needs a cluster that is mirrored"),
        ("--evict --live", 2, "need a server"),
        ("--hold --cluster-file examples/cluster.yaml", 2, "need a server"),
        ("--hold --yes", 2, "--yes needs --evict"),
        ("--hold --context other", 2, "--context needs --evict"),
        ("--ttl 1h", 2, "--ttl needs --hold or --evict"),
        ("--hold --ttl 25h", 2, "ttl"),
        ("--hold --ttl 0s", 2, "ttl"),
    ],
)
def test_options_that_cannot_work_are_refused(fragmented, flags, code, message):
    assert message in fragmented(f"make-room default/big {flags}", code=code).output
    assert not holds(fragmented)
