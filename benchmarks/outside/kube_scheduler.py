"""Times the real kube-scheduler on a workload, with its own etcd and API server. `speed` compares Moorage with it."""

from __future__ import annotations

import json
import re
import tempfile
import time
from pathlib import Path

from benchmarks.outside.harness import cpu_seconds
from benchmarks.outside.workloads import Workload
from tests.support.control_plane import ControlPlane
from tests.support.processes import HOST, Process, free_port
from tests.support.programs import program


def run(workload: Workload, limit_s: float = 300) -> dict[str, float]:
    """Every pod is created before the scheduler starts. The clock runs from its first attempt to its last binding."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ControlPlane(folder, feature_gates=workload.feature_gates, controllers=False) as plane,
    ):
        plane.create(*workload.cluster, *(obj for job in workload.jobs for obj in job))
        with start_scheduler(plane, Path(folder), workload.feature_gates) as scheduler:
            pods, deadline = len(workload.jobs), time.monotonic() + limit_s
            while not (first := _sample(plane, scheduler))["decided"] and first["time"] < deadline:
                time.sleep(0.05)
            while True:
                last = _sample(plane, scheduler)
                if last["bound"] + last["unschedulable"] >= pods or last["time"] >= deadline:
                    break
                time.sleep(min(2, pods / 1000))  # Reading the metrics costs the scheduler CPU, so do it rarely.
    bound = last["bound"] - first["bound"]
    return {
        "placed": last["bound"],
        "pods_per_s": bound / (last["time"] - first["time"]),
        "deciding_ms_per_pod": 1000 * last["deciding_s"] / last["decided"],
        "scheduler_cpu_ms_per_pod": 1000 * (last["scheduler_cpu"] - first["scheduler_cpu"]) / bound,
        "cpu_ms_per_pod": 1000 * (last["cpu"] - first["cpu"]) / bound,
    }


def start_scheduler(plane: ControlPlane, folder: Path, feature_gates: str) -> Process:
    """With the default profile, but without the client-side rate limit, which would otherwise set its pace."""
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 10000, "burst": 10000},
        "leaderElection": {"leaderElect": False},
    }
    path, port = folder / "scheduler.json", free_port()
    path.write_text(json.dumps(configuration))
    return Process(
        program("kube-scheduler"),
        f"--config={path}",
        f"--feature-gates={feature_gates}",
        f"--bind-address={HOST}",
        f"--secure-port={port}",
        f"--tls-cert-file={plane.certificates.server_cert}",
        f"--tls-private-key-file={plane.certificates.server_key}",
        "--authorization-always-allow-paths=/metrics",
        port=port,
        env=plane.environment,
    )


def _sample(plane: ControlPlane, scheduler: Process) -> dict[str, float]:
    """The scheduler's progress so far, and the CPU seconds that it and the whole control plane have used."""
    status, metrics = plane.https_get(scheduler.port, "/metrics")
    assert status == 200, metrics

    def total(pattern: str) -> float:
        return sum(float(value) for value in re.findall(rf"^scheduler_{pattern}\S* (\S+)$", metrics, re.MULTILINE))

    scheduler_cpu = cpu_seconds(scheduler.popen.pid)
    return {
        "time": time.monotonic(),
        "scheduler_cpu": scheduler_cpu,
        "cpu": scheduler_cpu + cpu_seconds(plane.etcd.popen.pid) + cpu_seconds(plane.api_server.popen.pid),
        "bound": total(r'schedule_attempts_total\{[^}]*result="scheduled"'),
        "unschedulable": total(r'pending_pods\{queue="unschedulable"'),
        "decided": total("scheduling_algorithm_duration_seconds_count"),
        "deciding_s": total("scheduling_algorithm_duration_seconds_sum"),
    }
