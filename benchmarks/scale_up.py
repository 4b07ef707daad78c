"""Benchmarks of scale-up, which chooses the nodes to add for pending pods.

`cost` measures the price of its plans on Alibaba's 2023 GPU trace, and `speed` how long a worker takes to make one.
`fork` measures how long it takes to make and undo tentative changes to a cluster's state, which scale-up does often.

Usage: python -m benchmarks.scale_up [cost] [speed] [fork] [--shared PATH]
"""

from __future__ import annotations

import argparse
import csv
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.outside.harness import cpu_seconds
from moorage import Client
from moorage.v1.decision_pb2 import OUTCOME_PLACED
from moorage_server.manifests import read_object
from moorage_server.plugins.registry import empty_state
from moorage_server.state import keys
from tests.support.objects import DRIVER, a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice, cel, gpus
from tests.support.workers import WorkerProcess

POD_LISTS = ("default", "gpushare100", "gpuspec33", "multigpu50", "cpu250")
# The trace has no prices. These hourly prices are made up, in the proportions of public clouds.
CORE_PRICE, GIB_PRICE = 0.03, 0.004
GPU_PRICES = {"P100": 1.4, "T4": 0.35, "V100M16": 2.4, "V100M32": 2.9, "A10": 1.0, "G2": 1.6, "G3": 3.2}
MILLI_PER_GPU = 1000
MAX_PODS_PER_NODE = 110


@dataclass(frozen=True)
class Machine:
    """A kind of node in the trace. CPU is in millicores, and memory in MiB."""

    cpu: int
    memory: int
    gpus: int
    model: str

    @property
    def price(self) -> float:
        return round(
            self.cpu / 1000 * CORE_PRICE + self.memory / 1024 * GIB_PRICE + self.gpus * GPU_PRICES[self.model], 3
        )

    def manifests(self, name: str) -> list[dict]:
        shareable = {"allowMultipleAllocations": True}
        devices = [
            a_device(f"gpu-{i}", {"share": str(MILLI_PER_GPU)}, shareable, model=self.model) for i in range(self.gpus)
        ]
        return [a_node(name, f"{self.cpu}m", f"{self.memory}Mi"), a_slice(name, devices)]


@dataclass(frozen=True)
class Task:
    """A pod in the trace. It needs `share` thousandths of each of `gpus` GPUs, of one of `models` if any are listed."""

    cpu: int
    memory: int
    gpus: int
    share: int
    models: tuple[str, ...]

    def manifests(self, name: str) -> list[dict]:
        pod = a_pod(name, f"{self.cpu}m", f"{self.memory}Mi", claims=[name] if self.gpus else [])
        request = a_request(count=self.gpus, capacity={"requests": {"share": str(self.share)}})
        if self.models:
            request["exactly"]["selectors"] = cel(f'device.attributes["{DRIVER}"].model in {list(self.models)}')
        return [a_claim(name, request), pod] if self.gpus else [pod]


@dataclass
class BaselineNode:
    """A node that `first_fit_decreasing` is filling. Its `cpu`, `memory` and `gpu_free` are what is still free."""

    machine: Machine
    tasks: list[Task] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cpu, self.memory, self.gpu_free = (
            self.machine.cpu,
            self.machine.memory,
            [MILLI_PER_GPU] * self.machine.gpus,
        )

    def take(self, task: Task) -> bool:
        """Add the task if it fits, on the fullest GPUs that have room for it."""
        if task.cpu > self.cpu or task.memory > self.memory or len(self.tasks) == MAX_PODS_PER_NODE:
            return False
        devices = sorted((room, index) for index, room in enumerate(self.gpu_free) if room >= task.share)[: task.gpus]
        if len(devices) < task.gpus or (task.models and self.machine.model not in task.models):
            return False
        for _, index in devices:
            self.gpu_free[index] -= task.share
        self.cpu, self.memory = self.cpu - task.cpu, self.memory - task.memory
        self.tasks.append(task)
        return True


def first_fit_decreasing(tasks: list[Task], machines: list[Machine]) -> float:
    """The cost of the baseline that scale-up is compared with.

    It runs twice and keeps the better result: a new node is the cheapest one, or the one on which the pod's own part
    costs the least. At the end, each node is swapped for the cheapest that holds its pods.
    """

    def fraction_used(task: Task, machine: Machine) -> float:
        return max(
            task.cpu / machine.cpu, task.memory / machine.memory, task.gpus * task.share / MILLI_PER_GPU / machine.gpus
        )

    costs = []
    for new_node_cost in (
        lambda task, machine: machine.price,
        lambda task, machine: machine.price * fraction_used(task, machine),
    ):
        nodes: list[BaselineNode] = []
        for task in sorted(tasks, key=lambda task: (task.gpus * task.share, task.cpu, task.memory), reverse=True):
            if not any(each.take(task) for each in nodes):
                nodes.append(
                    BaselineNode(
                        min((m for m in machines if BaselineNode(m).take(task)), key=lambda m: new_node_cost(task, m))
                    )
                )
                nodes[-1].take(task)
        costs.append(
            sum(min(m.price for m in machines if all(map(BaselineNode(m).take, each.tasks))) for each in nodes)
        )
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
    """Compare the cost of a plan with that of first-fit decreasing (FFD), and with the plan's own lower bound."""
    machines = list(Counter(read_machines(shared)))
    print(f"{pods:,} pods of each list, on an empty cluster, with the trace's {len(machines)} kinds of machine")
    print(f"{'list':12} {'nodes':>6} {'plan':>8} {'FFD':>8} {'bound':>8} {'saved':>6} {'gap':>6}")
    with WorkerProcess("memory") as worker, Client(worker.address) as client:
        client.apply(a_class())
        for name in POD_LISTS:
            possible = [task for task in read_tasks(shared, name) if any(BaselineNode(m).take(task) for m in machines)]
            tasks = random.Random(1).sample(possible, min(pods, len(possible)))
            plan = client.scale_up(demand_of(tasks), templates=templates_of(machines))
            assert all(each.outcome == OUTCOME_PLACED for each in plan.decisions)
            baseline = first_fit_decreasing(tasks, machines)
            figures = f"{plan.cost:8.1f} {baseline:8.1f} {plan.lower_bound:8.1f}"
            ratios = f"{1 - plan.cost / baseline:6.1%} {plan.cost / plan.lower_bound - 1:6.1%}"
            print(f"{name:12} {len(plan.nodes):6} {figures} {ratios}", flush=True)


def full_cluster(machines: list[Machine], nodes: int) -> list[dict]:
    """Each node has one pod, which holds all its GPUs and half its cores."""
    objects = [a_class()]
    for index in range(nodes):
        machine, name = machines[index % len(machines)], f"node-{index}"
        share = {"consumedCapacity": {"share": str(MILLI_PER_GPU)}, "shareID": f"00000000-0000-4000-8000-{index:012}"}
        results = [
            {"request": "gpu", "driver": DRIVER, "pool": name, "device": f"gpu-{i}", **share}
            for i in range(machine.gpus)
        ]
        claim, pod = Task(machine.cpu // 2, 1024, machine.gpus, MILLI_PER_GPU, ()).manifests(f"old-{index}")
        claim["status"], pod["spec"]["nodeName"] = {"allocation": {"devices": {"results": results}}}, name
        objects += [*machine.manifests(name), claim, pod]
    return objects


def speed_case(shared: Path, pods: int, nodes: int) -> tuple[list[dict], list[dict]]:
    """A full cluster with pending GPU pods, and 20 templates: the trace's machines, and some of half their size."""
    machines = read_machines(shared)
    kinds = list(Counter(machines))
    kinds += [Machine(each.cpu // 2, each.memory // 2, each.gpus, each.model) for each in kinds]
    tasks = random.Random(1).sample([task for task in read_tasks(shared, "default") if task.gpus], pods)
    return full_cluster(machines, nodes) + demand_of(tasks), templates_of(kinds[:20])


def speed(shared: Path, pods: int, nodes: int) -> None:
    cluster, templates = speed_case(shared, pods, nodes)
    print(f"{pods:,} pending GPU pods, {len(templates)} templates, {nodes:,} full nodes")
    with WorkerProcess("memory") as worker, Client(worker.address, timeout=300) as client:
        client.apply(cluster)
        for call in ("first call", "second call", "third call"):
            cpu, started = cpu_seconds(worker.popen.pid), time.perf_counter()
            plan = client.scale_up(templates=templates)
            wall, cpu = time.perf_counter() - started, cpu_seconds(worker.popen.pid) - cpu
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
            started = time.process_time()
            with state.fork():
                for each in added:
                    state.put(keys.key_of(each), each)
                state.resources.free("cpu")
            times.append(time.process_time() - started)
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
