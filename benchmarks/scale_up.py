"""Scale-up: its cost on the Alibaba trace, its speed through a real worker, and what a fork costs.

Usage: python -m benchmarks.scale_up [cost] [speed] [fork] [--shared PATH]
"""

from __future__ import annotations

import argparse
import csv
import os
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from moorage import Client
from moorage.v1.decision_pb2 import OUTCOME_PLACED
from moorage_server.manifests import read_object
from moorage_server.plugins.registry import empty_state
from moorage_server.state import keys
from tests.support.objects import DRIVER, a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice, cel, gpus
from tests.support.workers import WorkerProcess

POD_LISTS = ("default", "gpushare100", "gpuspec33", "multigpu50", "cpu250")
# The trace has no prices. These are made up, in the proportions of public clouds: an hour of each.
CORE, GIB = 0.03, 0.004
GPU = {"P100": 1.4, "T4": 0.35, "V100M16": 2.4, "V100M32": 2.9, "A10": 1.0, "G2": 1.6, "G3": 3.2}
WHOLE = 1000


@dataclass(frozen=True)
class Machine:
    cpu: int
    memory: int
    gpus: int
    model: str

    @property
    def price(self) -> float:
        return round(self.cpu / 1000 * CORE + self.memory / 1024 * GIB + self.gpus * GPU[self.model], 3)

    def manifests(self, name: str) -> list[dict]:
        shareable = {"allowMultipleAllocations": True}
        devices = [a_device(f"gpu-{i}", {"share": str(WHOLE)}, shareable, model=self.model) for i in range(self.gpus)]
        return [a_node(name, f"{self.cpu}m", f"{self.memory}Mi"), a_slice(name, devices)]


@dataclass(frozen=True)
class Task:
    cpu: int
    memory: int
    gpus: int
    share: int
    models: tuple[str, ...]

    def manifests(self, name: str) -> list[dict]:
        pod = a_pod(name, f"{self.cpu}m", f"{self.memory}Mi", claims=[name] * bool(self.gpus))
        request = a_request(count=self.gpus, capacity={"requests": {"share": str(self.share)}})
        if self.models:
            request["exactly"]["selectors"] = cel(f'device.attributes["{DRIVER}"].model in {list(self.models)}')
        return [a_claim(name, request), pod] if self.gpus else [pod]


@dataclass
class Bin:
    machine: Machine
    tasks: list[Task] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cpu, self.memory, self.rooms = self.machine.cpu, self.machine.memory, [WHOLE] * self.machine.gpus

    def take(self, task: Task) -> bool:
        if task.cpu > self.cpu or task.memory > self.memory or len(self.tasks) == 110:
            return False
        devices = sorted((room, index) for index, room in enumerate(self.rooms) if room >= task.share)[: task.gpus]
        if len(devices) < task.gpus or (task.models and self.machine.model not in task.models):
            return False
        for _, index in devices:
            self.rooms[index] -= task.share
        self.cpu, self.memory = self.cpu - task.cpu, self.memory - task.memory
        self.tasks.append(task)
        return True


def first_fit_decreasing(tasks: list[Task], machines: list[Machine]) -> float:
    """The better of two ways to open a node. Each node is then swapped for the cheapest that holds its pods."""

    def part(task: Task, machine: Machine) -> float:
        return max(task.cpu / machine.cpu, task.memory / machine.memory, task.gpus * task.share / WHOLE / machine.gpus)

    costs = []
    for rule in (lambda task, machine: machine.price, lambda task, machine: machine.price * part(task, machine)):
        bins: list[Bin] = []
        for task in sorted(tasks, key=lambda task: (task.gpus * task.share, task.cpu, task.memory), reverse=True):
            if not any(each.take(task) for each in bins):
                bins.append(Bin(min((m for m in machines if Bin(m).take(task)), key=lambda m: rule(task, m))))
                bins[-1].take(task)
        costs.append(sum(min(m.price for m in machines if all(map(Bin(m).take, each.tasks))) for each in bins))
    return min(costs)


def read_machines(shared: Path) -> list[Machine]:
    with open(shared / "traces" / "openb_node_list_gpu_node.csv") as file:
        rows = csv.DictReader(file)
        return [Machine(int(r["cpu_milli"]), int(r["memory_mib"]), int(r["gpu"]), r["model"]) for r in rows]


def read_tasks(shared: Path, name: str) -> list[Task]:
    with open(shared / "traces" / f"openb_pod_list_{name}.csv") as file:
        return [
            Task(
                *(int(row[column]) for column in ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")),
                tuple(sorted(set(filter(None, (row.get("gpu_spec") or "").split("|"))))),
            )
            for row in csv.DictReader(file)
        ]


def templates_of(machines: list[Machine]) -> list[dict]:
    return [{"manifests": each.manifests(f"t{index}"), "price": each.price} for index, each in enumerate(machines)]


def demand_of(tasks: list[Task]) -> list[dict]:
    return [part for index, task in enumerate(tasks) for part in task.manifests(f"pod-{index}")]


def cost(shared: Path, pods: int) -> None:
    machines = list(Counter(read_machines(shared)))
    print(f"{pods:,} pods of each list, on an empty cluster, with the trace's {len(machines)} kinds of machine")
    print(f"{'list':12} {'nodes':>6} {'plan':>8} {'FFD':>8} {'bound':>8} {'saved':>6} {'gap':>6}")
    with WorkerProcess("memory") as worker, Client(worker.address) as client:
        client.apply(a_class())
        for name in POD_LISTS:
            possible = [task for task in read_tasks(shared, name) if any(Bin(m).take(task) for m in machines)]
            tasks = random.Random(1).sample(possible, min(pods, len(possible)))
            plan = client.scale_up(demand_of(tasks), templates=templates_of(machines))
            assert all(each.outcome == OUTCOME_PLACED for each in plan.decisions)
            simple = first_fit_decreasing(tasks, machines)
            figures = f"{plan.cost:8.1f} {simple:8.1f} {plan.lower_bound:8.1f}"
            ratios = f"{1 - plan.cost / simple:6.1%} {plan.cost / plan.lower_bound - 1:6.1%}"
            print(f"{name:12} {len(plan.nodes):6} {figures} {ratios}", flush=True)


def full_cluster(machines: list[Machine], nodes: int) -> list[dict]:
    """Each node has one pod, which holds all its GPUs and half its cores."""
    objects = [a_class()]
    for index in range(nodes):
        machine, name = machines[index % len(machines)], f"node-{index}"
        share = {"consumedCapacity": {"share": str(WHOLE)}, "shareID": f"00000000-0000-4000-8000-{index:012}"}
        results = [
            {"request": "gpu", "driver": DRIVER, "pool": name, "device": f"gpu-{i}", **share}
            for i in range(machine.gpus)
        ]
        claim, pod = Task(machine.cpu // 2, 1024, machine.gpus, WHOLE, ()).manifests(f"old-{index}")
        claim["status"], pod["spec"]["nodeName"] = {"allocation": {"devices": {"results": results}}}, name
        objects += [*machine.manifests(name), claim, pod]
    return objects


def speed_case(shared: Path, pods: int, nodes: int) -> tuple[list[dict], list[dict]]:
    """A full cluster with pending GPU pods, and 20 templates: the trace's machines, and some of half the cores."""
    machines = read_machines(shared)
    kinds = list(Counter(machines))
    kinds += [Machine(each.cpu // 2, each.memory // 2, each.gpus, each.model) for each in kinds]
    tasks = random.Random(1).sample([task for task in read_tasks(shared, "default") if task.gpus], pods)
    return full_cluster(machines, nodes) + demand_of(tasks), templates_of(kinds[:20])


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def speed(shared: Path, pods: int, nodes: int) -> None:
    cluster, templates = speed_case(shared, pods, nodes)
    print(f"{pods:,} pending GPU pods, {len(templates)} templates, {nodes:,} full nodes")
    with WorkerProcess("memory") as worker, Client(worker.address, timeout=300) as client:
        client.apply(cluster)
        for call in ("first call", "second call", "third call"):
            cpu, began = cpu_seconds(worker.popen.pid), time.perf_counter()
            plan = client.scale_up(templates=templates)
            wall, cpu = time.perf_counter() - began, cpu_seconds(worker.popen.pid) - cpu
            assert [each.outcome for each in plan.decisions] == [OUTCOME_PLACED] * pods
            print(f"{call}: {wall:.2f} s, {cpu:.2f} s of the worker's CPU, {len(plan.nodes)} new nodes", flush=True)


def fork() -> None:
    added = [read_object(each) for i in range(10) for each in (a_node(f"new-{i}"), a_slice(f"new-{i}", gpus(8)))]
    added += [read_object(a_pod(f"new-{i}", nodeName=f"new-{i % 10}")) for i in range(100)]
    print("A fork that adds 10 nodes, their slices and 100 pods, reads the free CPU of every node, and is undone")
    for size in (100, 1_000, 10_000):
        state, times = empty_state(), []
        for name in (f"node-{index}" for index in range(size)):
            for each in map(read_object, (a_node(name), a_slice(name, gpus(8)), a_pod(name, nodeName=name))):
                state.put(keys.key_of(each), each)
        for _ in range(50):
            began = time.process_time()
            with state.fork():
                for each in added:
                    state.put(keys.key_of(each), each)
                state.resources.free("cpu")
            times.append(time.process_time() - began)
        print(f"{size:6,} nodes: {1000 * statistics.median(times):.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="cost, speed or fork; default: all")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the folder that holds traces/")
    parser.add_argument("--pods", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=5000)
    given = parser.parse_args()
    parts = {
        "cost": lambda: cost(given.shared, given.pods),
        "speed": lambda: speed(given.shared, given.pods, given.nodes),
        "fork": fork,
    }
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"{min(unknown)} is not a part; use {', '.join(parts)}")
    for name in given.parts or parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
