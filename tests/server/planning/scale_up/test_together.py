"""Pods that must share a host or a zone."""

import random

import pytest

from tests.server.planning.scale_up.plans import (
    carry_out,
    node_counts,
    node_template,
    one_of,
    placements,
    pod_affinity,
    some_pods,
)
from tests.support.objects import HOSTNAME, ZONE, a_claim, a_node, a_pod
from tests.support.volumes import CSI_DRIVER, a_storage_class, a_volume_claim, bound_pair, node_affinity

SIZES = [node_template("small", "4", price=1, devices=1), node_template("big", "8", price=3, devices=1)]
DATA = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


def together(key, app="web"):
    return {"labels": {"app": app}, "affinity": pod_affinity("podAffinity", app, key)}


@pytest.mark.parametrize("gang", [{}, {"gang": True}], ids=["singles", "gang"])
def test_a_group_passes_over_a_node_that_holds_only_some_of_it(client, gang):
    client.apply(a_node("tight", "4"))
    pods = some_pods(3, "2", **together(HOSTNAME))
    plan = client.scale_up(pods, templates=SIZES, **gang)
    assert list(placements(plan).values()) == ["big-1"] * 3
    carry_out(client, plan, pods, **gang)


def test_a_group_takes_an_existing_node_that_holds_all_of_it(client):
    client.apply([a_node("tight", "4"), a_node("roomy", "16")])
    plan = client.scale_up(some_pods(3, "2", **together(HOSTNAME)), templates=SIZES)
    assert list(placements(plan).values()) == ["roomy"] * 3


def test_each_follower_has_room_beside_a_pod_that_it_follows(client):
    caches = some_pods(
        2, "3", "cache", labels={"app": "cache"}, affinity=pod_affinity("podAntiAffinity", "cache", HOSTNAME)
    )
    pods = [*caches, *some_pods(2, "4", "web", affinity=pod_affinity("podAffinity", "cache", HOSTNAME))]
    plan = client.scale_up(pods, templates=SIZES)
    assert (node_counts(plan), len(placements(plan))) == ({"big": 2}, 4)
    carry_out(client, plan, pods)


@pytest.mark.parametrize("shared", [{"volumes": DATA}, {"claims": ["gpu"]}], ids=["volume", "device"])
def test_pods_that_share_a_claim_get_one_node(client, shared):
    client.apply([a_storage_class("new", CSI_DRIVER), a_volume_claim("data", of="new"), a_claim("gpu")])
    plan = client.scale_up(some_pods(3, "2", **shared), templates=SIZES)
    assert list(placements(plan).values()) == ["big-1"] * 3


def test_a_group_goes_to_the_zone_of_its_volume(client):
    client.apply([a_node("free", labels={ZONE: "a"}), *bound_pair("data", nodeAffinity=node_affinity(ZONE, "c"))])
    pods = [a_pod("api", "7", **together(ZONE)), a_pod("db", "3", volumes=DATA, **together(ZONE))]
    plan = client.scale_up(pods, templates=node_template("t", open=[one_of(ZONE, *"abc")]))
    assert [node.labels[ZONE] for node in plan.nodes] == ["c", "c"]
    carry_out(client, plan, pods)


@pytest.mark.parametrize("seed", range(8))
def test_every_group_that_one_new_node_could_hold_is_placed(client, seed):
    rng, pods, expected = random.Random(seed), [], set()
    client.apply([a_node(f"n{index}", str(rng.randint(1, 4)), labels={ZONE: rng.choice("ab")}) for index in range(2)])
    templates = [node_template(f"t{cpu}", str(cpu), price=cpu**1.2, open=[one_of(ZONE, *"ab")]) for cpu in (3, 5, 8)]
    for app in "xyz":
        sizes, key = [rng.randint(1, 3) for _ in range(rng.randint(2, 4))], rng.choice([HOSTNAME, ZONE])
        group = [a_pod(f"{app}{index}", str(cpu), **together(key, app)) for index, cpu in enumerate(sizes)]
        rng.choice(group)["spec"]["nodeSelector"] = {ZONE: rng.choice("ab")}
        pods += group
        if key == ZONE or sum(sizes) <= 8:
            expected |= {pod["metadata"]["name"] for pod in group}
    plan = client.scale_up(pods, templates=templates)
    assert expected <= placements(plan).keys()
    carry_out(client, plan, pods)
