"""The CPU time of `moorage report` on a large cluster, from a dump and from a running worker.

Usage: python -m benchmarks.report [--nodes 5000] [--cluster plugin|dra|mixed]
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import make_room
from benchmarks.make_room import BLOCK, CPUS, GPUS, RACK
from benchmarks.outside.harness import cpu_seconds
from examples import fleet
from moorage import Client
from tests.support.objects import manifest
from tests.support.workers import WorkerProcess

GANG, NODES_PER_FLEET_RACK = 64, 20


def fragmented(nodes, dra):
    """The cluster of the make-room benchmark, with a pending gang that needs whole nodes in one block."""
    yield from make_room.cluster(nodes, dra)
    levels = [{"nodeLabel": label} for label in (BLOCK, RACK)]
    yield manifest("kueue.x-k8s.io/v1beta2", "Topology", "default", spec={"levels": levels})
    labels = {"kueue.x-k8s.io/pod-group-name": "job"}
    annotations = {"kueue.x-k8s.io/pod-group-total-count": str(GANG), "kueue.x-k8s.io/podset-required-topology": BLOCK}
    for rank in range(GANG):
        yield make_room.gpu_pod(f"job-{rank}", None, GPUS, CPUS // 2, dra, labels=labels, annotations=annotations)


CLUSTERS = {
    "plugin": ("Device plugin", lambda nodes: fragmented(nodes, dra=False)),
    "dra": ("DRA", lambda nodes: fragmented(nodes, dra=True)),
    "mixed": (
        "Both, with shares and partitions",
        lambda nodes: fleet.objects(nodes // NODES_PER_FLEET_RACK, NODES_PER_FLEET_RACK),
    ),
}


def report(page, *source):
    """The command's CPU time. A page whose figures were cut short by a time limit would make that meaningless."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "moorage", "report", "--timeout", "10m", "--output", page, *source]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    facts = facts_in(page)
    assert facts["stranded_exact"], facts["stranded_note"]
    assert facts["usable"]["exact"], facts["headline"]
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def facts_in(page):
    return json.loads(re.search(r'id="facts">(.*?)</script>', page.read_text("utf-8"))[1])


def measure(label, objects, folder):
    dump, page = folder / "dump.json", folder / "report.html"
    dump.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    from_dump = report(page, "--cluster-file", dump)
    with WorkerProcess("memory") as worker, Client(worker.address, timeout=600) as client:
        client.apply(dump)
        before = cpu_seconds(worker.popen.pid)
        from_worker = report(page, "--server", worker.address) + cpu_seconds(worker.popen.pid) - before
    models = facts_in(page)["models"]
    used = sum(model["gpus"] for model in models) / sum(model["total"] for model in models)
    sizes = f"{used:.0%} | {len(objects):,} | {page.stat().st_size / 1e6:.1f}"
    print(f"| {label} | {sizes} | {from_worker:.1f} | {from_dump:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--cluster", choices=CLUSTERS, help="how the nodes offer GPUs; default: each in turn")
    given = parser.parse_args()
    print("| GPUs from | GPU use | Objects | Page, MB | CPU with a worker, s | CPU from a dump, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for label, objects in [CLUSTERS[given.cluster]] if given.cluster else CLUSTERS.values():
        with tempfile.TemporaryDirectory() as folder:
            measure(label, list(objects(given.nodes)), Path(folder))


if __name__ == "__main__":
    main()
