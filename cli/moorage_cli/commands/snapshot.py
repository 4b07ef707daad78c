"""`moorage snapshot`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from moorage._arguments import enum_names
from moorage._client import Client
from moorage.v1.hold_pb2 import Reservation
from moorage.v1.snapshot_pb2 import (
    POD_STATUS_BOUND,
    ClaimState,
    DeviceState,
    NodeState,
    PodState,
    PodStatus,
    PoolState,
    Section,
    SnapshotResponse,
    Statistics,
)
from moorage_cli.commands.leases import HOLD_HEADINGS, hold_row
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import NAME, TEXT, output_option
from moorage_cli.output.screen import BAD, DOUBTFUL, FAINT, Cell, Screen, key_of, print_json, word_for
from moorage_cli.output.text import amount, some_of

Table = tuple[Sequence[str], list[list[Cell]]]

_BASIC = ("cpu", "memory", "pods")


@click.command()
@click.option(
    "--section",
    "sections",
    type=click.Choice(list(enum_names(Section.DESCRIPTOR))),
    multiple=True,
    help="Only this section. Repeatable. Default: all but devices.",
)
@click.option("--node", "nodes", type=NAME, multiple=True, help="Only these nodes. Repeatable, or with commas.")
@click.option("-l", "--node-selector", type=TEXT, default="", help="Only nodes with these labels, as in kubectl.")
@click.option("-n", "--namespace", type=TEXT, default="", help="Only pods, holds and claims of this namespace.")
@click.option("--pod-selector", type=TEXT, default="", help="Only pods and holds with these labels.")
@click.option("--scheduler-name", type=TEXT, default="", help="In -o json, other schedulers' pods count as occupied.")
@output_option
@with_client_or_dump
def snapshot(client: Client, sections: tuple[str, ...], nodes: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Show a cluster as of one revision. A node's amounts read as requested/allocatable."""
    names = [name.strip() for each in nodes for name in each.split(",")]
    state = client.snapshot(sections=sections or None, nodes=names or None, **filters)
    if as_json:
        print_json(state)
        return
    screen = Screen()
    for headings, rows in _tables(screen, state):
        if rows:
            screen.table(headings, rows)
            screen.line()
    if state.HasField("statistics"):
        screen.table([], _statistics(state.statistics))
    screen.line((f"At {state.revision}@{state.history}", FAINT))


def _tables(screen: Screen, state: SnapshotResponse) -> Iterator[Table]:
    yield ("NODE", "CPU", "MEMORY", "PODS", "OTHER", "DEVICES", "TAINTS"), [_node(screen, each) for each in state.nodes]
    yield ("POD", "STATUS", "NODE", "CPU", "MEMORY", "OTHER"), [_pod(each) for each in state.pods]
    yield ("CLAIM", "STATE", "NODE", "DEVICES", "USED BY"), [_claim(each) for each in state.claims]
    yield (
        ("VOLUME CLAIM", "USED BY"),
        [[f"{each.namespace}/{each.name}", some_of(each.pods)] for each in state.volume_claims],
    )
    reservations = {each.id: each for each in state.reservations}
    yield HOLD_HEADINGS, [hold_row(each, reservations.get(each.reservation_id, Reservation())) for each in state.holds]
    yield ("POOL", "DRIVER", "NODE", "ALLOCATED", "USED", "PROBLEM"), [_pool(screen, each) for each in state.pools]
    yield (
        ("POOL", "DRIVER", "DEVICE", "STATE", "PART OF", "CAPACITY", "CLAIMS", "TAINTS"),
        [_device(pool, each) for pool in state.pools for each in pool.devices],
    )


def _node(screen: Screen, node: NodeState) -> list[Cell]:
    def use(resource: str) -> str:
        return (
            f"{amount(resource, node.requested.get(resource, 0))}/{amount(resource, node.allocatable.get(resource, 0))}"
        )

    others = [name for name, offered in sorted(node.allocatable.items()) if name not in _BASIC and offered]
    return [
        node.name,
        *[(use(name), BAD if node.free.get(name, 0) < 0 else "") for name in _BASIC],
        ", ".join(f"{name} {use(name)}" for name in others if "/" in name or node.requested.get(name)),
        _share(screen, node.device_utilisation) if node.busiest_pool else "",
        (", ".join([*["cordoned"] * node.unschedulable, *node.taints]), DOUBTFUL),
    ]


def _pod(pod: PodState) -> list[Cell]:
    status = word_for(PodStatus.DESCRIPTOR, pod.status) + ", terminating" * pod.terminating
    return [
        f"{pod.namespace}/{pod.name}",
        (status, "" if pod.status == POD_STATUS_BOUND else DOUBTFUL),
        pod.node,
        *[amount(name, pod.requests.get(name, 0)) for name in ("cpu", "memory")],
        ", ".join(
            f"{name} {amount(name, asked)}" for name, asked in sorted(pod.requests.items()) if name not in _BASIC
        ),
    ]


def _claim(claim: ClaimState) -> list[Cell]:
    state = "held" if claim.held else "allocated" if claim.allocation_json else "unallocated"
    return [
        f"{claim.namespace}/{claim.name}",
        (f"{state}, {claim.binding_failure}", BAD) if claim.binding_failure else state,
        claim.node,
        ", ".join(device.partition("/")[2].removeprefix(f"{claim.node}/") for device in claim.devices),
        some_of([key_of(each) for each in claim.consumers], 3),
    ]


def _pool(screen: Screen, pool: PoolState) -> list[Cell]:
    allocated = f"{pool.allocated_count}/{pool.device_count}"
    return [pool.name, pool.driver, pool.node, allocated, _share(screen, pool.utilisation), (pool.problem, BAD)]


def _device(pool: PoolState, device: DeviceState) -> list[Cell]:
    states = ("free", "shared") if device.available else ("blocked", "taken")
    capacity = [
        f"{name} {device.consumed[name]}/{total}" if name in device.consumed else f"{name} {total}"
        for name, total in sorted(device.capacity.items())
    ]
    return [
        pool.name,
        pool.driver,
        device.name,
        states[bool(device.claims) and (device.shareable or not device.available)],
        f"{device.counter_set} ({device.counter_share:.0%})" if device.counter_set else "",
        ", ".join(capacity),
        some_of(device.claims, 3),
        (", ".join(device.taints), DOUBTFUL),
    ]


def _share(screen: Screen, share: float) -> str:
    return f"{screen.bar(share, 8)} {share:.0%}"


def _statistics(counts: Statistics) -> list[list[Cell]]:
    def listed(numbers: Mapping[str, int]) -> str:
        return ", ".join(f"{number:,} {name}" for name, number in sorted(numbers.items()) if number) or "none"

    holds = {"leased": counts.leased_holds, "confirmed": counts.confirmed_holds, "displaced": counts.displaced_holds}
    return [
        ["Objects", listed(counts.objects)],
        ["Pods", f"{counts.pending_pods:,} pending, {counts.orphaned_pods:,} on a node that does not exist"],
        ["Holds", listed(holds)],
        ["Devices", f"{counts.allocated_devices:,} of {counts.devices:,} allocated"],
    ]
