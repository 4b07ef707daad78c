"""`moorage queues`: the tree of Kueue's cohorts and ClusterQueues, and the line of workloads that wait in them.

A workload is a gang or a lone pod. Room is held for the first that has the quota and lacks room in each queue.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import click

from moorage import Client
from moorage.v1 import queue_pb2 as pb
from moorage_cli.commands.reserve import policy_option
from moorage_cli.connection import is_without_server, with_client_or_dump
from moorage_cli.options import COUNT, NAME, output_option
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, WARNING, Cell, Screen, enum_words, print_json
from moorage_cli.output.text import format_age, format_duration, format_quantity, pluralize, short_list

_MAX_ROWS = 50
_INFINITE_SHARE = 2**63 - 1
_STYLES = {pb.WAIT_REASON_CAN_START: GOOD, pb.WAIT_REASON_CAN_PREEMPT: WARNING, pb.WAIT_REASON_INADMISSIBLE: BAD}


# Whoever asks a live cluster about its queues wants them evaluated.
@click.command(context_settings={"default_map": {"enforce_live_queues": True}})
@click.argument("cluster_queue", type=NAME, required=False, metavar="[CLUSTERQUEUE]")
@click.option("-n", "--namespace", type=NAME, help="Show only this namespace's workloads and queues.")
@click.option("--scheduler-name", type=NAME, help="Count only the pods that wait for this scheduler.")
@click.option(
    "--limit", type=COUNT, metavar="N", help=f"Show at most N workloads. Default: {_MAX_ROWS}, or all in JSON."
)
@policy_option
@output_option
@with_client_or_dump
def queues(
    client: Client,
    cluster_queue: str | None,
    namespace: str | None,
    scheduler_name: str | None,
    limit: int | None,
    policy: str | None,
    as_json: bool,
) -> None:
    """Show each queue's quota, use and borrowing, and the workloads that wait, in the order of their admission."""
    if is_without_server():
        # A dump has no held room. This gives the private copy what a scheduler would hold, and so the expected starts.
        client.hold_room(scheduler_name=scheduler_name or "")
    if limit is None and not as_json:
        limit = _MAX_ROWS
    answer = client.list_queues(
        scheduler_name=scheduler_name or "",
        cluster_queue=cluster_queue or "",
        namespace=namespace or "",
        limit=limit,
        try_placement=True,
        policy=policy,
    )
    if answer.enforced and not answer.queues and not answer.workloads and (cluster_queue or namespace):
        raise click.UsageError(_why_none_matches(cluster_queue, namespace) + "; `moorage queues` lists the queues")
    screen = Screen(stderr=as_json)
    if not answer.enforced:
        screen.line(_why_not_enforced(client))
    if as_json:
        print_json(answer)
    elif answer.enforced:
        _show_tree(screen, answer)
        _show_line(screen, answer, limit)


def _why_none_matches(cluster_queue: str | None, namespace: str | None) -> str:
    if not namespace:
        return f"there is no ClusterQueue {cluster_queue!r}"
    target = f"ClusterQueue {cluster_queue!r}" if cluster_queue else "a ClusterQueue that exists"
    return f"namespace {namespace!r} has no LocalQueue for {target}"


def _why_not_enforced(client: Client) -> str:
    mirror = client.describe().mirror
    if mirror.enabled and not mirror.enforce_queues:
        return "The mirror leaves the queues to Kueue. Run `moorage sync --enforce-queues`, or ask with --live."
    return "The cluster has no LocalQueue, so no pod has a queue."


def _show_tree(screen: Screen, answer: pb.ListQueuesResponse) -> None:
    amounts = ["FLAVOR", "RESOURCE", "QUOTA", "USED", "BORROWED", "FREE", "MAY BORROW", "MAY LEND"]
    screen.table(["QUEUE", *amounts, "SHARE", "WAITING", "NOTE"], _tree_rows(answer, len(amounts)))
    if answer.queues:
        screen.line()
    if problems := [queue.inactive_because for queue in answer.queues if queue.inactive_because]:
        for problem in dict.fromkeys(problems):
            screen.line((problem, BAD))
        screen.line()


def _tree_rows(answer: pb.ListQueuesResponse, amounts: int) -> Iterator[list[Cell]]:
    depths: dict[str, int] = {}
    for queue in answer.queues:
        depth = depths.get(queue.parent, -1) + 1
        if queue.is_cohort:
            depths[queue.name] = depth
        name = ("  " * depth + queue.name, BOLD if queue.is_cohort else "")
        share = "infinite" if queue.share == _INFINITE_SHARE else f"{queue.share:,}"
        note = "cohort" if queue.is_cohort else "StrictFIFO" if queue.strict_fifo else ""
        stopped = f"stopPolicy {queue.stop_policy}" if queue.stop_policy else ""
        inactive = "inactive" if queue.inactive_because else ""
        first, *others = list(map(_amount_cells, queue.resources)) or [[""] * amounts]
        yield [
            name,
            *first,
            share if answer.fair_sharing and queue.parent else "",
            f"{queue.pending_workloads:,}",
            (", ".join(filter(None, (note, stopped, inactive))), BAD if inactive else WARNING if stopped else DIM),
        ]
        yield from (["", *cells, "", "", ""] for cells in others)


def _amount_cells(row: pb.QueueResource) -> list[Cell]:
    def amount(units: float) -> str:
        if row.resource == "cpu":
            return format_quantity(row.resource, round(1000 * units))
        if units.is_integer():
            return format_quantity(row.resource, int(units))
        # A partition or a share of a device counts as a part of it.
        return f"{units:.3f}".rstrip("0").removesuffix(".")

    return [
        row.flavor,
        row.resource,
        amount(row.quota),
        amount(row.used),
        (amount(row.borrowed), WARNING if row.borrowed else ""),
        amount(row.free),
        amount(row.borrowing_limit) if row.HasField("borrowing_limit") else "",
        amount(row.lending_limit) if row.HasField("lending_limit") else "",
    ]


def _show_line(screen: Screen, answer: pb.ListQueuesResponse, limit: int | None) -> None:
    now = answer.time.ToSeconds()
    rows: list[list[Cell]] = [
        [
            each.name,
            each.cluster_queue or "-",
            f"{len(each.pods):,}",
            str(each.priority),
            format_age(now - each.create_time.ToSeconds()) if each.HasField("create_time") else "",
            (enum_words(pb.WaitReason.DESCRIPTOR, each.reason), _STYLES.get(each.reason, "")),
            _expected_start(each.held_room, now),
            each.message,
        ]
        for each in answer.workloads
    ]
    screen.table(["WORKLOAD", "QUEUE", "PODS", "PRIORITY", "AGE", "STATE", "STARTS", "WHY"], rows)
    if len(rows) == limit:
        screen.line((f"Showing at most {pluralize(limit, 'workload')}. For more, give --limit.", DIM))
    elif not rows:
        screen.line("No workload is waiting.")
    held = [each.held_room for each in answer.workloads if each.HasField("held_room")]
    if held:
        screen.line()
    for room in held:
        if is_without_server():
            screen.line(f"`moorage schedule` would hold room for {room.workload} on {short_list(room.nodes)}.")
        else:
            left = format_duration(max(room.expire_time.ToSeconds() - now, 0))
            screen.line(f"Room is held for {room.workload} on {short_list(room.nodes)}, for up to {left} more.")


def _expected_start(room: pb.HeldRoom, now: int) -> str:
    if not room.HasField("expected_start"):
        return ""
    seconds = room.expected_start.ToSeconds() - now
    # It is an upper bound, so it is rounded up.
    return f"in {format_age(60 * math.ceil(seconds / 60))}" if seconds > 0 else "due"
