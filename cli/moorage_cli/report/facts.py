"""Gathers all that the page shows."""

# ruff: noqa: RUF012  # msgspec copies an empty default.
from __future__ import annotations

import difflib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from moorage._client import Client
from moorage._errors import DeadlineExceeded, InvalidArgument, ResourceExhausted
from moorage.v1.headroom_pb2 import GpuRoom, HeadroomResponse, StrandedCause
from moorage.v1.snapshot_pb2 import NodeState, SnapshotResponse
from moorage_cli.report.gpus import Bank, Record, banks_by_node, gpu_kinds, natural
from moorage_cli.report.pending import Waiting, survey

# Tried after any label whose name has the word "rack". The finest comes first.
_RACK_LABELS = (
    "nvidia.com/gpu.clique",
    "network.topology.nvidia.com/leaf",
    "cloud.google.com/gce-topology-subblock",
    "topology.k8s.aws/network-node-layer-3",
    "topology.kubernetes.io/zone",
)
_MODEL_ATTRIBUTES = ("productName", "model", "product")


class Host(Record):
    """A node, or a pool that belongs to no one node."""

    name: str
    banks: list[Bank]
    resources: dict[str, tuple[int, int]] = {}
    """Requested and allocatable."""
    labels: list[str] = []
    taints: list[str] = []
    cordoned: bool = False
    others: list[str] = []
    """Its devices that are not GPUs."""
    stranded: dict[str, float] = {}


class Rack(Record):
    name: str
    hosts: list[Host]
    plain: int
    """How many more nodes it has, without GPUs."""


class Facts(Record, omit_defaults=False):
    cluster: str
    time: str
    revision: int
    nodes: int
    kinds: list[str]
    rack_label: str
    racks: list[Rack]
    pools: list[Host]
    holds: dict[str, int]
    stranded: dict[str, float]
    stranded_note: str
    stranded_exact: bool
    pending: list[Waiting]


def gather(client: Client, cluster: str, rack_label: str | None, wanted: Sequence[str], most_asked: int) -> Facts:
    state = client.snapshot(sections=("nodes", "pods", "claims", "holds", "devices", "statistics"))
    kinds, label = gpu_kinds(state, wanted), _rack_label(state.nodes, rack_label)
    banks = banks_by_node(state, kinds)
    _name_models(client, (bank for each in banks.values() for bank in each))
    room, note = _headroom(client)
    stranded = {each.node: _causes(each.gpus, kinds) for each in room.nodes}
    hosts = {node.name: _host(node, banks.pop(node.name, []), kinds, stranded) for node in state.nodes}
    counts = state.statistics
    return Facts(
        cluster=cluster,
        time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        revision=state.revision,
        nodes=len(state.nodes),
        kinds=sorted(kinds),
        rack_label=label,
        racks=_racks(state, hosts, label),
        pools=[Host(bank.pool, [bank]) for left in banks.values() for bank in left],
        holds={"leased": counts.leased_holds, "confirmed": counts.confirmed_holds, "displaced": counts.displaced_holds},
        stranded=_causes(room.gpus, kinds),
        stranded_note=note,
        stranded_exact=bool(room.pods) and room.complete,
        pending=survey(client, state, most_asked),
    )


def _rack_label(nodes: Sequence[NodeState], given: str | None) -> str:
    labels = Counter(key for node in nodes for key in node.labels)
    if given and given not in labels:
        close = difflib.get_close_matches(given, labels, n=1, cutoff=0.4)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InvalidArgument(f"--rack-label: no node has the label {given!r}{hint}")
    named = sorted((key for key in labels if _says_rack(key)), key=lambda key: (-labels[key], key))
    return given or next((key for key in (*named, *_RACK_LABELS) if key in labels), "")


def _says_rack(label: str) -> bool:
    return "rack" in label.rpartition("/")[2].lower().replace(".", "-").replace("_", "-").split("-")


def _racks(state: SnapshotResponse, hosts: dict[str, Host], label: str) -> list[Rack]:
    members: dict[str, list[Host]] = defaultdict(list)
    for node in sorted(state.nodes, key=lambda node: natural(node.name)):
        members[node.labels.get(label, "")].append(hosts[node.name])
    any_gpus = any(host.banks for host in hosts.values())
    racks = []
    for name in sorted(members, key=lambda name: (not name, natural(name))):
        if shown := [host for host in members[name] if host.banks or not any_gpus]:
            racks.append(Rack(name, shown, len(members[name]) - len(shown)))
    return racks


def _host(node: NodeState, banks: list[Bank], kinds: set[str], stranded: dict[str, dict[str, float]]) -> Host:
    offered = sorted(name for name, total in node.allocatable.items() if total)
    return Host(
        node.name,
        [bank for bank in banks if bank.kind in kinds and bank.gpus],
        resources={name: (node.requested.get(name, 0), node.allocatable[name]) for name in offered},
        labels=sorted(f"{key}={value}" for key, value in node.labels.items()),
        taints=list(node.taints),
        cordoned=node.unschedulable,
        others=[
            f"{bank.kind}: {sum(gpu.state == 'free' for gpu in bank.gpus)} of {len(bank.gpus)} free"
            for bank in banks
            if bank.kind not in kinds
        ],
        stranded=stranded.get(node.name, {}),
    )


def _name_models(client: Client, banks: Iterable[Bank]) -> None:
    """A snapshot has no attributes, so the slices are read for the product's name."""
    models: dict[tuple[str, str], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for stored in client.list_objects("ResourceSlice"):
        spec = json.loads(stored.text)["spec"]
        found = models[spec["driver"], spec["pool"]["name"]][int(spec["pool"].get("generation") or 0)]
        for device in spec.get("devices") or ():
            attributes = (device.get("basic") or device).get("attributes") or {}
            texts = {name.rpartition("/")[2]: value.get("string") for name, value in attributes.items()}
            found.update([texts[name] for name in _MODEL_ATTRIBUTES if texts.get(name)][:1])
    for bank in banks:
        if generations := models.get((bank.kind, bank.pool)):
            bank.model = " or ".join(sorted(generations[max(generations)])[:3])


def _headroom(client: Client) -> tuple[HeadroomResponse, str]:
    try:
        room = client.headroom()
    except (DeadlineExceeded, ResourceExhausted) as error:
        return HeadroomResponse(), f"Not measured: {error}"
    notes = []
    if not room.pods:
        notes.append("No pod is pending or uses a GPU, so there is nothing to measure by.")
    elif not room.complete:
        notes.append("Counting stopped early, so these figures are not exact.")
    if room.omitted_pods:
        notes.append(f"Pods of rarer shapes were left out: {room.omitted_pods:,}.")
    return room, " ".join(notes)


def _causes(rooms: Iterable[GpuRoom], kinds: set[str]) -> dict[str, float]:
    """Largest first, by the cause's name in the API."""
    amounts: dict[str, float] = defaultdict(float)
    for each in (cause for room in rooms if room.kind in kinds for cause in room.causes):
        known = each.cause if each.cause in StrandedCause.values() else StrandedCause.STRANDED_CAUSE_UNSPECIFIED
        amounts[StrandedCause.Name(known).removeprefix("STRANDED_CAUSE_")] += each.amount
    return {name: round(amount, 3) for name, amount in sorted(amounts.items(), key=lambda pair: -pair[1])}
