"""Collects the data that the report page shows: GPUs by node and rack, stranded GPUs, and pending pods.

A free GPU is stranded if none of the cluster's pods could use it, for example because its node has no CPU left. The
server's Headroom call measures that. The structs here go into the page as JSON, and its scripts read their fields by
name.

A kind here is a DRA driver or an extended resource, not a Kubernetes kind. A shape is a set of pods with the same
requests and constraints.
"""

# ruff: noqa: RUF012  # msgspec copies an empty default.
from __future__ import annotations

import difflib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain

from moorage import Client, DeadlineExceeded, InvalidArgument, ResourceExhausted
from moorage.v1.headroom_pb2 import GpuRoom, HeadroomResponse, StrandedCause
from moorage.v1.snapshot_pb2 import NodeState, SnapshotResponse
from moorage_cli.gpus import GpuGroup, PageStruct, gpu_groups_by_node, gpu_kinds, natural_sort_key, node_problems
from moorage_cli.report.pending import PendingGroup, explain_pending_pods

# Well-known topology labels, smallest domains first. They are used if no label has the word "rack" in its name.
_RACK_LABELS = (
    "nvidia.com/gpu.clique",
    "network.topology.nvidia.com/leaf",
    "cloud.google.com/gce-topology-subblock",
    "topology.k8s.aws/network-node-layer-3",
    "topology.kubernetes.io/zone",
)
_MODEL_ATTRIBUTES = ("productName", "model", "product")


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


class Rack(PageStruct):
    """The nodes that share a value of the rack label. The name is empty for nodes that lack the label."""

    name: str
    hosts: list[Host]
    nodes_without_gpus: int


class Facts(PageStruct, omit_defaults=False):
    """All the data of the page."""

    cluster: str
    time: str
    revision: int
    nodes: int
    kinds: list[str]
    """The DRA drivers and extended resources that count as GPUs."""
    rack_label: str
    racks: list[Rack]
    pools: list[Host]
    """The device pools that belong to no single node."""
    holds: dict[str, int]
    """The number of pods that have a reservation, by its state."""
    stranded: dict[str, float]
    stranded_note: str
    stranded_exact: bool
    pending: list[PendingGroup]


def gather_facts(
    client: Client, cluster: str, rack_label: str | None, requested_kinds: Sequence[str], pending_limit: int
) -> Facts:
    """Asks the server for all that the page shows. `pending_limit` is the most groups of pending pods to explain."""
    snapshot = client.snapshot(sections=("nodes", "pods", "claims", "holds", "devices", "statistics"))
    kinds, label = gpu_kinds(snapshot, requested_kinds), _choose_rack_label(snapshot.nodes, rack_label)
    groups = gpu_groups_by_node(snapshot, kinds)
    _add_model_names(client, chain.from_iterable(groups.values()))
    headroom, note = _headroom(client)
    stranded = {entry.node: _stranded_by_cause(entry.gpus, kinds) for entry in headroom.nodes}
    hosts = {node.name: _host(node, groups.pop(node.name, []), kinds, stranded) for node in snapshot.nodes}
    counts = snapshot.statistics
    return Facts(
        cluster=cluster,
        time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        revision=snapshot.revision,
        nodes=len(snapshot.nodes),
        kinds=sorted(kinds),
        rack_label=label,
        racks=_group_into_racks(snapshot, hosts, label),
        # Each node's groups were popped above, so those that remain belong to no node.
        pools=[Host(group.pool, [group]) for remaining_groups in groups.values() for group in remaining_groups],
        holds={"leased": counts.leased_holds, "confirmed": counts.confirmed_holds, "displaced": counts.displaced_holds},
        stranded=_stranded_by_cause(headroom.gpus, kinds),
        stranded_note=note,
        stranded_exact=bool(headroom.pods) and headroom.complete,
        pending=explain_pending_pods(client, snapshot, pending_limit),
    )


def _choose_rack_label(nodes: Sequence[NodeState], given: str | None) -> str:
    """The label by which to group nodes: the one from --rack-label, or else the likeliest one that nodes have."""
    labels = Counter(key for node in nodes for key in node.labels)
    if given and given not in labels:
        close = difflib.get_close_matches(given, labels, n=1, cutoff=0.4)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InvalidArgument(f"--rack-label: no node has the label {given!r}{hint}")
    # The label that the most nodes have comes first.
    named = sorted((key for key in labels if _has_word_rack(key)), key=lambda key: (-labels[key], key))
    return given or next((key for key in (*named, *_RACK_LABELS) if key in labels), "")


def _has_word_rack(label: str) -> bool:
    return "rack" in label.rpartition("/")[2].lower().replace(".", "-").replace("_", "-").split("-")


def _group_into_racks(snapshot: SnapshotResponse, hosts: dict[str, Host], label: str) -> list[Rack]:
    """Leaves out the nodes without GPUs, and racks of only such nodes, unless the cluster has no GPUs at all."""
    members: dict[str, list[Host]] = defaultdict(list)
    for node in sorted(snapshot.nodes, key=lambda node: natural_sort_key(node.name)):
        members[node.labels.get(label, "")].append(hosts[node.name])
    any_gpus = any(host.groups for host in hosts.values())
    racks = []
    # The nodes without the label, whose rack has an empty name, go last.
    for name in sorted(members, key=lambda name: (not name, natural_sort_key(name))):
        if shown := [host for host in members[name] if host.groups or not any_gpus]:
            racks.append(Rack(name, shown, len(members[name]) - len(shown)))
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
    )


def _add_model_names(client: Client, groups: Iterable[GpuGroup]) -> None:
    """Sets each pool's GPU model. A snapshot has no device attributes, so this reads the ResourceSlices."""
    # By driver and pool, then by the pool's generation. Only the newest generation counts.
    models: dict[tuple[str, str], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for stored in client.list_objects("ResourceSlice"):
        spec = json.loads(stored.text)["spec"]
        generation = int(spec["pool"].get("generation") or 0)
        pool_models = models[spec["driver"], spec["pool"]["name"]][generation]
        for device in spec.get("devices") or ():
            attributes = (device.get("basic") or device).get("attributes") or {}
            texts = {name.rpartition("/")[2]: value.get("string") for name, value in attributes.items()}
            if model := next((texts[name] for name in _MODEL_ATTRIBUTES if texts.get(name)), None):
                pool_models.add(model)
    for group in groups:
        if generations := models.get((group.kind, group.pool)):
            group.model = " or ".join(sorted(generations[max(generations)])[:3])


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
