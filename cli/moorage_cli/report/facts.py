"""Collects the data that the report page shows: GPUs by node and domain, who uses them, and the pending pods.

A free GPU is stranded if none of the cluster's pods could use it, for example because its node has no CPU left. The
server's Headroom call measures that. The structs here go into the page as JSON, and its scripts read their fields by
name.

A kind here is a DRA driver or an extended resource, not a Kubernetes kind. A shape is a set of pods with the same
requests and constraints.
"""

# ruff: noqa: RUF012  # msgspec copies an empty default.
from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from moorage import Client, DeadlineExceeded, ResourceExhausted
from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT, GpuRoom, HeadroomResponse, StrandedCause
from moorage.v1.snapshot_pb2 import NodeState, SnapshotResponse
from moorage_cli.gpu_use import POD_GROUPINGS, ModelUse, PodUse, use_by_model, use_by_pods
from moorage_cli.gpus import (
    GpuGroup,
    PageStruct,
    all_free,
    gpu_groups_by_node,
    gpu_kinds,
    gpus_of,
    natural_sort_key,
    node_problems,
)
from moorage_cli.output.short_names import short_names
from moorage_cli.report.headline import Usable, headline
from moorage_cli.report.pending import PendingGroup, explain_pending_pods
from moorage_cli.report.topology import Levels, choose_levels

_NAME_WIDTH = 20


@dataclass(frozen=True)
class ReportOptions:
    cluster: str
    levels: Sequence[str] = ()
    """The node labels to group by, widest first."""
    topology: str | None = None
    kinds: Sequence[str] = ()
    pending_limit: int = 100
    """The most groups of pending pods to explain."""
    colour_by: str = "state"
    source: Sequence[str] = ()
    """The options with which another command would read the same cluster."""


class Host(PageStruct):
    """One row of the page's map: a node, or a device pool that belongs to no single node."""

    name: str
    groups: list[GpuGroup]
    resources: dict[str, tuple[int, int]] = {}
    """For each resource, the amount that is requested and the amount that is allocatable."""
    labels: list[str] = []
    taints: list[str] = []
    problems: list[str] = []
    """Why nothing on the node is free, such as "cordoned"."""
    other_devices: list[str] = []
    """A line of text for each of its pools that are not GPUs."""
    stranded: dict[str, float] = {}
    """The number of stranded GPUs, by cause."""
    short_name: str = ""
    """Set if the name is long."""
    whole_free: bool = False


class Rack(PageStruct):
    """The nodes of one domain of the narrowest level. The name is empty for nodes that are in none."""

    name: str
    hosts: list[Host]
    nodes_without_gpus: int
    parents: list[str] = []
    """Its domains of the wider levels, widest first."""


class Facts(PageStruct, omit_defaults=False):
    """All the data of the page."""

    cluster: str
    time: str
    revision: int
    nodes: int
    kinds: list[str]
    """The DRA drivers and extended resources that count as GPUs."""
    rack_label: str
    """The last of `levels`, if there is any."""
    levels: list[str]
    topology: str
    """The object that the levels come from, if any."""
    topology_note: str
    racks: list[Rack]
    pools: list[Host]
    """The device pools that belong to no single node."""
    holds: dict[str, int]
    """The number of pods that have a reservation, by its state."""
    stranded: dict[str, float]
    stranded_note: str
    stranded_exact: bool
    pending: list[PendingGroup]
    usable: Usable | None
    headline: str
    use: dict[str, list[PodUse]]
    """By namespace, queue and workload."""
    models: list[ModelUse]
    colour_by: str


def gather_facts(client: Client, options: ReportOptions) -> Facts:
    """Asks the server for all that the page shows."""
    sections = ("nodes", "pods", "claims", "holds", "devices", "statistics")
    snapshot = client.snapshot(sections=sections, gpu_kinds=options.kinds or None)
    kinds = gpu_kinds(snapshot, options.kinds)
    groups = gpu_groups_by_node(snapshot, kinds)
    gpus_by_node = {node: gpus for node, each in groups.items() if (gpus := gpus_of(each, kinds))}
    gpus = [gpu for each in gpus_by_node.values() for gpu in each]
    levels = choose_levels(snapshot, gpus_by_node.keys() - {""}, options.levels, options.topology)
    headroom, note = _headroom(client)
    stranded = {entry.node: _stranded_by_cause(entry.gpus, kinds) for entry in headroom.nodes}
    hosts = {node.name: _host(node, groups.get(node.name, []), kinds, stranded) for node in snapshot.nodes}
    pending, usable = explain_pending_pods(client, snapshot, options.pending_limit, options.source), None
    if headroom.HasField("pending"):
        taken = sum(amount for kind, amount in headroom.pending.taken.items() if kind in kinds)
        usable = Usable(round(taken, 3), headroom.pending.pods, headroom.pending.bound == COUNT_BOUND_EXACT)
    counts, pods, used = snapshot.statistics, list(snapshot.pods), sum(gpu.used for gpu in gpus)
    return Facts(
        cluster=options.cluster,
        time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        revision=snapshot.revision,
        nodes=len(snapshot.nodes),
        kinds=sorted(kinds),
        rack_label=levels.names[-1] if levels.names else "",
        levels=list(levels.names),
        topology=levels.source,
        topology_note="; ".join(each.problem for each in snapshot.topologies if each.problem),
        racks=_group_into_racks(snapshot, hosts, levels),
        pools=[Host(group.pool, [group]) for node, each in groups.items() if node not in hosts for group in each],
        holds={"leased": counts.leased_holds, "confirmed": counts.confirmed_holds, "displaced": counts.displaced_holds},
        stranded=_stranded_by_cause(headroom.gpus, kinds),
        stranded_note=note,
        stranded_exact=bool(headroom.pods) and headroom.complete,
        pending=pending,
        usable=usable,
        headline=headline(gpus, pending, usable),
        use={grouping: use_by_pods(grouping, pods, used) for grouping in POD_GROUPINGS},
        models=use_by_model(groups, kinds),
        colour_by=options.colour_by,
    )


def _group_into_racks(snapshot: SnapshotResponse, hosts: dict[str, Host], levels: Levels) -> list[Rack]:
    """Leaves out the nodes without GPUs, and racks of only such nodes, unless the cluster has no GPUs at all."""
    members: dict[tuple[str, ...], list[Host]] = defaultdict(list)
    for node in sorted(snapshot.nodes, key=lambda node: natural_sort_key(node.name)):
        members[levels.path_of(node) or ("",)].append(hosts[node.name])
    any_gpus = any(host.groups for host in hosts.values())
    racks = []
    # At each level, the nodes that are in no domain go last.
    for path in sorted(members, key=lambda path: [(not name, natural_sort_key(name), name) for name in path]):
        if shown := [host for host in members[path] if host.groups or not any_gpus]:
            racks.append(Rack(path[-1], shown, len(members[path]) - len(shown), list(path[:-1])))
    for name, short in short_names([host.name for rack in racks for host in rack.hosts], _NAME_WIDTH).items():
        hosts[name].short_name = "" if short == name else short
    return racks


def _host(node: NodeState, groups: list[GpuGroup], kinds: set[str], stranded: dict[str, dict[str, float]]) -> Host:
    offered = sorted(name for name, total in node.allocatable.items() if total)
    return Host(
        node.name,
        [group for group in groups if group.kind in kinds and group.gpus],
        resources={name: (node.requested.get(name, 0), node.allocatable[name]) for name in offered},
        labels=sorted(f"{key}={value}" for key, value in node.labels.items()),
        taints=list(node.taints),
        problems=node_problems(node),
        other_devices=[
            f"{group.kind}: {sum(gpu.state == 'free' for gpu in group.gpus)} of {len(group.gpus)} free"
            for group in groups
            if group.kind not in kinds
        ],
        stranded=stranded.get(node.name, {}),
        whole_free=all_free(gpus_of(groups, kinds)),
    )


def _headroom(client: Client) -> tuple[HeadroomResponse, str]:
    """The server's measure of stranded GPUs, and a note for the reader if it is missing or not exact."""
    try:
        headroom = client.headroom()
    except (DeadlineExceeded, ResourceExhausted) as error:
        return HeadroomResponse(), f"Not measured: {error}"
    notes = []
    if not headroom.pods:
        notes.append("No pod is pending or uses a GPU, so there is nothing to measure by.")
    elif not headroom.complete:
        notes.append("Counting stopped early, so these figures are not exact.")
    if headroom.omitted_pods:
        notes.append(f"Pods of rarer shapes were left out: {headroom.omitted_pods:,}.")
    return headroom, " ".join(notes)


def _stranded_by_cause(gpu_totals: Iterable[GpuRoom], kinds: set[str]) -> dict[str, float]:
    """How many GPUs each cause strands, largest first. A key is a StrandedCause's name without its prefix."""
    amounts: dict[str, float] = defaultdict(float)
    for totals in gpu_totals:
        if totals.kind not in kinds:
            continue
        for stranded in totals.causes:
            # A newer server may send a cause that is unknown here.
            known = stranded.cause in StrandedCause.values()
            name = StrandedCause.Name(stranded.cause).removeprefix("STRANDED_CAUSE_") if known else "UNSPECIFIED"
            amounts[name] += stranded.amount
    return {name: round(amount, 3) for name, amount in sorted(amounts.items(), key=lambda pair: -pair[1])}
