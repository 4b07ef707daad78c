"""Time the real kube-scheduler on a workload."""

from __future__ import annotations

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.outside.control_plane import ControlPlane
from benchmarks.outside.workloads import Workload


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def metric(text: str, pattern: str) -> float:
    return sum(float(value) for value in re.findall(rf"^scheduler_{pattern}\S* (\S+)$", text, re.MULTILINE))


def run(work: Workload, limit_s: float = 300) -> dict[str, float]:
    """Every pod is queued before the scheduler starts; the clock runs from its first attempt to its last binding."""
    with ControlPlane(work.gates) as plane:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(plane.create, work.cluster + [obj for job in work.jobs for obj in job]))
        plane.start_scheduler()

        def sample() -> dict[str, float]:
            text = plane.scheduler_metrics()
            cpu = {name: cpu_seconds(process.pid) for name, process in plane.processes.items()}
            return {
                "time": time.monotonic(),
                "scheduler_cpu": cpu["kube-scheduler"],
                "cpu": sum(cpu.values()),
                "bound": metric(text, r'schedule_attempts_total\{[^}]*result="scheduled"'),
                "stuck": metric(text, r'pending_pods\{queue="unschedulable"'),
                "decided": metric(text, "scheduling_algorithm_duration_seconds_count"),
                "deciding": metric(text, "scheduling_algorithm_duration_seconds_sum"),
            }

        deadline = time.monotonic() + limit_s
        while not (first := sample())["decided"] and first["time"] < deadline:
            time.sleep(0.05)
        while (last := sample())["bound"] + last["stuck"] < len(work.jobs) and last["time"] < deadline:
            time.sleep(min(2, len(work.jobs) / 1000))  # reading the metrics costs the scheduler CPU
        bound = last["bound"] - first["bound"]
        return {
            "placed": last["bound"],
            "pods_per_s": bound / (last["time"] - first["time"]),
            "deciding_ms_per_pod": 1000 * last["deciding"] / last["decided"],
            "scheduler_cpu_ms_per_pod": 1000 * (last["scheduler_cpu"] - first["scheduler_cpu"]) / bound,
            "cpu_ms_per_pod": 1000 * (last["cpu"] - first["cpu"]) / bound,
        }
