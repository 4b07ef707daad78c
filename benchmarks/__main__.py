"""Measure everything, and rewrite the tables and plots of docs/reference/benchmarks.md.

Run it on an idle machine. It installs Redis and Kubernetes from conda-forge by itself, and takes about 90 minutes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import contention, scale, speed
from benchmarks import results_page as publishing

RESULTS = Path(__file__).with_name("results.json")
MEASURES = {
    "race": speed.beside_kube_scheduler,
    "distinct": speed.when_pods_differ,
    "scale": scale.measure,
    "contention": contention.measure,
}
# These only print their figures, which are then copied to the page by hand.
PROGRAMS = ("gang", "helios", "idle", "make_room", "packing", "quota", "report", "scale_up")
PROGRAMS_WITH_TRACE = ("helios", "packing", "scale_up")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join([*MEASURES, *PROGRAMS])}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="shrink the clusters; figures are then only printed")
    parser.add_argument("--shared", help="the folder that holds traces/")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*MEASURES, *PROGRAMS}:
        parser.error(f"there is no benchmark called {min(unknown)}")
    for name in arguments.names or [*MEASURES, *PROGRAMS]:
        print(f"== {name}", flush=True)
        if name in PROGRAMS:
            traces = ["--shared", arguments.shared] if arguments.shared and name in PROGRAMS_WITH_TRACE else []
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *traces], check=True)
            continue
        figures = MEASURES[name](arguments.scale)
        print(publishing.TABLES[name](figures), flush=True)
        if arguments.scale == 1:
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results[name] = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            publishing.publish(results)


if __name__ == "__main__":
    main()
