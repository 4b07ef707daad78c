"""The CPU that all of Moorage uses on a quiet cluster on which thousands of pods are pending, beside kube-scheduler.

python -m benchmarks.idle [--pods 5000] [--seconds 120] [--alone]
"""

import argparse
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from benchmarks.outside import harness, workloads
from benchmarks.outside.kube_scheduler import start_scheduler
from tests.support.control_plane import ControlPlane
from tests.support.processes import HOST, Process, free_port, wait_until

NODES = 100


def create_pending_pods(plane, count, scheduler_name):
    """Each asks for more CPU than a node has, and no two are alike."""
    pods = [workloads.pod(f"{scheduler_name}-{index}", str(100 + index), "1Gi") for index in range(count)]
    for pod in pods:
        pod["spec"]["schedulerName"] = scheduler_name
    plane.create(*pods)


def wait_until_explained(plane, scheduler_name):
    """Until every pod has its condition, after which a scheduler has nothing left to do."""

    def all_explained():
        time.sleep(5)
        pods = plane.admin.get("/api/v1/pods", fieldSelector=f"spec.schedulerName={scheduler_name}")["items"]
        return all(pod["status"].get("conditions") for pod in pods)

    wait_until(all_explained, "every pod to be refused", seconds=900)
    time.sleep(5)


def print_use(title, cpu_seconds, seconds):
    before, _, after = cpu_seconds(), time.sleep(seconds), cpu_seconds()
    percent = {name: 100 * (after[name] - before[name]) / seconds for name in after}
    parts = ", ".join(f"{name} {value:.2f}" for name, value in percent.items())
    print(f"{title}: {sum(percent.values()):.2f}% of a core ({parts})", flush=True)


def measure_moorage(plane, options):
    with ExitStack() as stack:
        redis, metrics = stack.enter_context(harness.redis()), f"{HOST}:{free_port()}"
        worker = stack.enter_context(harness.worker(redis))
        flags = (f"--server={worker.address}", f"--kubeconfig={plane.kubeconfig}")
        commands = {"sync": (), "schedule": ("--preempt", f"--metrics-listen={metrics}")}
        processes = {
            name: stack.enter_context(Process(sys.executable, "-m", "moorage", name, *flags, *own))
            for name, own in commands.items()
        }
        wait_until_explained(plane, "moorage")

        def cpu_seconds():
            servers = {"worker": worker.usage().cpu_seconds, "Redis": redis.usage().cpu_seconds}
            return servers | {name: harness.cpu_seconds(each.popen.pid) for name, each in processes.items()}

        print_use("Moorage", cpu_seconds, options.seconds)
        # A scheduler that had stopped would be cheap too.
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = direct.open(f"http://{metrics}/metrics").read().decode()
        assert f'moorage_scheduler_pending_pods{{state="unschedulable"}} {options.pods}.0' in text
        assert "moorage_ready 1.0" in text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--alone", action="store_true", help="leave kube-scheduler out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ControlPlane(folder, "", controllers=False) as plane:
        plane.create(*(workloads.node(f"node-{index}", index) for index in range(NODES)))
        create_pending_pods(plane, options.pods, "moorage")
        measure_moorage(plane, options)
        if options.alone:
            return
        create_pending_pods(plane, options.pods, "default-scheduler")
        with start_scheduler(plane, Path(folder), "") as scheduler:
            wait_until_explained(plane, "default-scheduler")
            print_use("kube-scheduler", lambda: {"itself": harness.cpu_seconds(scheduler.popen.pid)}, options.seconds)


if __name__ == "__main__":
    main()
