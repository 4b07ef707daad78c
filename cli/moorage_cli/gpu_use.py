"""Adds up who uses the GPUs of a snapshot, by namespace, queue, workload and GPU model, for `top` and `report`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct

from moorage.v1.snapshot_pb2 import POD_STATUS_HELD, POD_STATUS_PENDING, PodState
from moorage_cli.gpus import GpuGroup, all_free, gpus_of, natural_sort_key, workload_name

NO_QUEUE, NO_POD = "(no queue)", "(no pod)"
POD_GROUPINGS: dict[str, Callable[[PodState], str]] = {
    "namespace": lambda pod: pod.namespace,
    "queue": lambda pod: pod.queue or NO_QUEUE,
    "workload": workload_name,
}
GROUPINGS = (*POD_GROUPINGS, "model")


class PodUse(Struct):
    """What one namespace, queue or workload has."""

    name: str
    gpus: float = 0
    reserved: float = 0
    """The part of `gpus` that is held for pods that are not bound yet."""
    pods: int = 0
    """Those that have GPUs."""
    nodes: int = 0
    pending: int = 0
    """Its pending pods, whatever they ask for."""


class ModelUse(Struct, rename="camel"):
    """The GPUs of one model. `gpus` is how much of them is used."""

    name: str
    gpus: float = 0
    total: int = 0
    free: int = 0
    free_nodes: int = 0
    """The nodes with this model on which every GPU is free."""


def use_by_pods(grouping: str, pods: Iterable[PodState], used: float = 0) -> list[PodUse]:
    """Largest first. Whatever the pods leave of `used` GPUs gets a row too: claims can outlive their pods."""
    name_of, rows, nodes = POD_GROUPINGS[grouping], dict[str, PodUse](), defaultdict[str, set[str]](set)
    for pod in pods:
        gpus, status = pod.gpus, pod.status
        if not gpus and status != POD_STATUS_PENDING:
            continue
        name = name_of(pod)
        row = rows.get(name) or rows.setdefault(name, PodUse(name))
        if status == POD_STATUS_PENDING:
            row.pending += 1
            continue
        row.gpus, row.pods = row.gpus + gpus, row.pods + 1
        row.reserved += gpus if status == POD_STATUS_HELD else 0
        nodes[name].add(pod.node)
    # `used` adds up rounded fractions, so a tiny remainder is no claim's.
    if (rest := used - sum(row.gpus for row in rows.values())) > 1e-4 * max(used, 100):
        rows[NO_POD] = PodUse(NO_POD, rest)
    for row in rows.values():
        row.gpus, row.reserved, row.nodes = round(row.gpus, 3), round(row.reserved, 3), len(nodes[row.name])
    return sorted(rows.values(), key=lambda row: (-row.gpus, -row.pending, row.name))


def use_by_model(groups_by_node: Mapping[str, Sequence[GpuGroup]], kinds: set[str]) -> list[ModelUse]:
    """The commonest first. GPUs of an unknown model go under the name of their driver or extended resource."""
    rows: dict[str, ModelUse] = {}
    for node, groups in groups_by_node.items():
        models = set()
        for group in (group for group in groups if group.kind in kinds):
            for gpu in group.gpus:
                models.add(name := gpu.model or group.model or group.kind)
                row = rows.get(name) or rows.setdefault(name, ModelUse(name))
                row.gpus, row.total, row.free = row.gpus + gpu.used, row.total + 1, row.free + (gpu.state == "free")
        for name in models if node and all_free(gpus_of(groups, kinds)) else ():
            rows[name].free_nodes += 1
    for row in rows.values():
        row.gpus = round(row.gpus, 3)
    return sorted(rows.values(), key=lambda row: (-row.total, natural_sort_key(row.name)))
