"""`moorage snapshot`, which prints a cluster's nodes, pods, claims, reservations and devices as of one commit.

A commit is one atomic change to the stored cluster, shown as REVISION@HISTORY: its number and its random id. A hold is
what a reservation keeps for one pod. It is leased until it is confirmed, and displaced if it can no longer be honoured.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from moorage import Client
from moorage._arguments import enum_names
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
from moorage_cli.gpus import node_problems
from moorage_cli.options import NAME, TEXT, output_option, split_commas
from moorage_cli.output.screen import BAD, DIM, WARNING, Cell, Screen, enum_words, namespaced_name, print_json
from moorage_cli.output.text import format_quantity, short_list

Table = tuple[Sequence[str], list[list[Cell]]]

_BASIC_RESOURCES = ("cpu", "memory", "pods")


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
    """Show a cluster as of one revision. A node's resources are shown as requested/allocatable."""
    names = split_commas(nodes)
    # The state of a device depends on that of its node, so the nodes are fetched even if they are not shown.
    hidden = ("nodes",) if "devices" in sections and "nodes" not in sections and not as_json else ()
    answer = client.snapshot(sections=(*sections, *hidden) or None, nodes=names or None, **filters)
    if as_json:
        print_json(answer)
        return
    screen = Screen()
    for headings, rows in _tables(screen, answer, show_nodes=not hidden):
        if rows:
            screen.table(headings, rows)
            screen.line()
    if answer.HasField("statistics"):
        screen.table([], _statistics_rows(answer.statistics))
    screen.line((f"At {answer.revision}@{answer.history}", DIM))


def _tables(screen: Screen, answer: SnapshotResponse, *, show_nodes: bool) -> Iterator[Table]:
    yield (
        ("NODE", "CPU", "MEMORY", "PODS", "OTHER", "DEVICES", "TAINTS"),
        [_node_row(screen, node) for node in answer.nodes if show_nodes],
    )
    yield ("POD", "STATUS", "NODE", "CPU", "MEMORY", "OTHER"), [_pod_row(pod) for pod in answer.pods]
    yield ("CLAIM", "STATE", "NODE", "DEVICES", "USED BY"), [_claim_row(claim) for claim in answer.claims]
    yield (
        ("VOLUME CLAIM", "USED BY"),
        [[f"{claim.namespace}/{claim.name}", short_list(claim.pods)] for claim in answer.volume_claims],
    )
    reservations = {reservation.id: reservation for reservation in answer.reservations}
    yield HOLD_HEADINGS, [hold_row(hold, reservations.get(hold.reservation_id, Reservation())) for hold in answer.holds]
    yield ("POOL", "DRIVER", "NODE", "ALLOCATED", "USED", "PROBLEM"), [_pool_row(screen, pool) for pool in answer.pools]
    problems = {node.name: node_problems(node) for node in answer.nodes}
    yield (
        ("POOL", "DRIVER", "DEVICE", "STATE", "PART OF", "CAPACITY", "CLAIMS", "TAINTS"),
        [_device_row(pool, device, problems.get(pool.node, [])) for pool in answer.pools for device in pool.devices],
    )


def _node_row(screen: Screen, node: NodeState) -> list[Cell]:
    def usage(resource: str) -> str:
        requested, allocatable = node.requested.get(resource, 0), node.allocatable.get(resource, 0)
        return f"{format_quantity(resource, requested)}/{format_quantity(resource, allocatable)}"

    others = [name for name, offered in sorted(node.allocatable.items()) if name not in _BASIC_RESOURCES and offered]
    taints = [*node_problems(node), *node.taints]
    return [
        node.name,
        *[(usage(name), BAD if node.free.get(name, 0) < 0 else "") for name in _BASIC_RESOURCES],
        # Extended resources are always shown, and built-in ones such as hugepages only when a pod requests them.
        ", ".join(f"{name} {usage(name)}" for name in others if "/" in name or node.requested.get(name)),
        _usage_bar(screen, node.device_utilisation) if node.busiest_pool else "",
        (", ".join(taints), WARNING),
    ]


def _pod_row(pod: PodState) -> list[Cell]:
    status = enum_words(PodStatus.DESCRIPTOR, pod.status)
    if pod.terminating:
        status += ", terminating"
    return [
        f"{pod.namespace}/{pod.name}",
        (status, "" if pod.status == POD_STATUS_BOUND else WARNING),
        pod.node,
        *[format_quantity(name, pod.requests.get(name, 0)) for name in ("cpu", "memory")],
        ", ".join(
            f"{name} {format_quantity(name, requested)}"
            for name, requested in sorted(pod.requests.items())
            if name not in _BASIC_RESOURCES
        ),
    ]


def _claim_row(claim: ClaimState) -> list[Cell]:
    if claim.held:
        state = "held"
    elif claim.allocation_json:
        state = "allocated"
    else:
        state = "unallocated"
    # A device is DRIVER/POOL/NAME. The driver is left out, and so is a pool that is named after the node.
    devices = [device.partition("/")[2].removeprefix(f"{claim.node}/") for device in claim.devices]
    return [
        f"{claim.namespace}/{claim.name}",
        (f"{state}, {claim.binding_failure}", BAD) if claim.binding_failure else state,
        claim.node,
        ", ".join(devices),
        short_list([namespaced_name(consumer) for consumer in claim.consumers], 3),
    ]


def _pool_row(screen: Screen, pool: PoolState) -> list[Cell]:
    allocated = f"{pool.allocated_count}/{pool.device_count}"
    return [pool.name, pool.driver, pool.node, allocated, _usage_bar(screen, pool.utilisation), (pool.problem, BAD)]


def _device_row(pool: PoolState, device: DeviceState, problems: Sequence[str]) -> list[Cell]:
    capacity = [
        f"{name} {device.consumed[name]}/{total}" if name in device.consumed else f"{name} {total}"
        for name, total in sorted(device.capacity.items())
    ]
    return [
        pool.name,
        pool.driver,
        device.name,
        _device_state(device, problems),
        f"{device.counter_set} ({device.counter_share:.0%})" if device.counter_set else "",
        ", ".join(capacity),
        short_list(device.claims, 3),
        (", ".join(device.taints), WARNING),
    ]


def _device_state(device: DeviceState, problems: Sequence[str]) -> str:
    """A "blocked" device has no claim but cannot be allocated, for example because it overlaps a taken partition."""
    if problems and not device.claims:
        return f"node {' and '.join(problems)}"
    if device.available:
        return "shared" if device.claims and device.shareable else "free"
    return "taken" if device.claims else "blocked"


def _usage_bar(screen: Screen, fraction: float) -> str:
    return f"{screen.bar(fraction, 8)} {fraction:.0%}"


def _statistics_rows(counts: Statistics) -> list[list[Cell]]:
    def listed(numbers: Mapping[str, int]) -> str:
        return ", ".join(f"{number:,} {name}" for name, number in sorted(numbers.items()) if number) or "none"

    holds = {"leased": counts.leased_holds, "confirmed": counts.confirmed_holds, "displaced": counts.displaced_holds}
    return [
        ["Objects", listed(counts.objects)],
        ["Pods", f"{counts.pending_pods:,} pending, {counts.orphaned_pods:,} on a node that does not exist"],
        ["Holds", listed(holds)],
        ["Devices", f"{counts.allocated_devices:,} of {counts.devices:,} allocated"],
    ]
