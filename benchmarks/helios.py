"""How long jobs wait when SenseTime's Helios trace is replayed through the server's own code, on a simulated clock.

Each of the trace's 15 tenants is a ClusterQueue with its quota of GPUs, and all of them share the nodes.
"""

import argparse
import csv
import gzip
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.packing import SHARED, read_rows
from benchmarks.queue_simulation import GPUS_PER_NODE, Job, Simulation, gpu_cluster
from benchmarks.results_page import table
from moorage_server.queues.hold_room import DEFAULT_HOLD
from moorage_server.reservations.leases import SECOND

DAY = 86_400
BORROWING = {"cohortName": "all"}
RECLAIM = {**BORROWING, "preemption": {"reclaimWithinCohort": "Any"}}


class Setup(NamedTuple):
    spec: dict
    """What each ClusterQueue has besides its quota."""
    size: float = 1
    """The part of the trace's nodes that the cluster has. The quotas stay as they are."""
    max_hold: int = 0
    has_limits: bool = False
    """The trace has no time limits, so each job's true duration is given as its limit. No user knows it so well."""
    interval: int = 1
    days: float | None = None
    """On a cluster that is too small the line keeps growing, and each pass reads all of it, so fewer days are run."""


HOLD = DEFAULT_HOLD // SECOND
CUT = Setup(BORROWING, 0.8, interval=60, days=10)
SETUPS = {
    "hard": Setup({}),
    "borrow": Setup(BORROWING),
    "reclaim": Setup(RECLAIM),
    "reclaim-hold": Setup(RECLAIM, max_hold=HOLD),
    "cut": CUT,
    "cut-hold": CUT._replace(max_hold=HOLD),
    "cut-backfill": CUT._replace(max_hold=HOLD, has_limits=True),
}
HEADER = ["Setup", "Mean wait, s", "Up to 8 GPUs", "Over 8 GPUs", "64 GPUs or more", "Longest wait over 8 GPUs"]
HEADER += ["Evictions", "Never started", "CPU, s"]


def replay(shared, setup, days=None):
    """The jobs, with their runs. With `days`, only those that were submitted so early."""
    days = days or setup.days
    tenants = read_rows(shared / "traces" / "helios-venus-tenants.csv")
    with gzip.open(shared / "traces" / "helios-venus-jobs.csv.gz", "rt") as file:
        jobs = [_job(row, setup) for row in csv.DictReader(file) if days is None or int(row["submit_s"]) < days * DAY]
    quotas = {tenant["tenant"].lower(): int(tenant["gpus"]) for tenant in tenants}
    nodes = round(setup.size * sum(quotas.values()) / GPUS_PER_NODE)
    Simulation(gpu_cluster(nodes, quotas, **setup.spec), max_hold=setup.max_hold, interval=setup.interval).run(jobs)
    return jobs


def _job(row, setup):
    gpus, submit, duration = (int(row[column]) for column in ("gpus", "submit_s", "duration_s"))
    limit = max(duration, 1) if setup.has_limits else 0
    return Job(f"job-{row['job_id']}", row["tenant"].lower(), gpus, submit, duration, limit)


def figures(jobs):
    started = [job for job in jobs if job.runs]

    def waits(least, most=float("inf")):
        return [job.wait for job in started if least <= job.gpus <= most] or [0]

    means = [statistics.mean(waits(*sizes)) for sizes in ((1,), (1, 8), (9,), (64,))]
    return [*means, max(waits(9)), sum(len(job.runs) - 1 for job in started), len(jobs) - len(started)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--days", type=float, help="replay only the jobs of the first days")
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder that has traces/ (default: ../shared)")
    arguments = parser.parse_args()
    print(table(HEADER, []), flush=True)
    for name in arguments.setups:
        start = time.process_time()
        row = [*figures(replay(arguments.shared, SETUPS[name], arguments.days)), time.process_time() - start]
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in row)} |", flush=True)


if __name__ == "__main__":
    main()
