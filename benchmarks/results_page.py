"""Turns the results of the benchmarks into the tables and plots of docs/reference/benchmarks.md."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "reference" / "benchmarks.md"
_COLOURS = ("#888888", "#56b4e9", "#0072b2")


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def race_table(results):
    def row(name, runs):
        kube_scheduler_ms = runs["kube-scheduler"]["scheduler_cpu_ms_per_pod"]
        moorage_ms = [runs[batch]["cpu_ms"] for batch in ("64", "1")]
        cells = [cell for cpu in moorage_ms for cell in (f"{cpu:.2f}", f"**{kube_scheduler_ms / cpu:.1f}**")]
        placed = f"{runs['1']['placed']:,} ({runs['kube-scheduler']['placed']:,.0f})"
        return [
            name,
            placed,
            f"{kube_scheduler_ms:.1f}",
            *cells,
            f"{runs['1']['median_ms']:.1f}, {runs['1']['p99_ms']:.1f}",
        ]

    header = ["Workload", "Pods placed by Moorage (and by kube-scheduler)", "kube-scheduler, ms"]
    header += ["Moorage with 64 pods per call, ms", "Times less CPU", "Moorage with 1 pod per call, ms"]
    header += ["Times less CPU", "Median and p99 latency with 1 pod per call, ms"]
    return table(header, [row(*each) for each in results.items()])


def distinct_table(results):
    def cells(runs):
        repeated, distinct = runs["repeated"]["cpu_ms"], runs["distinct"]["cpu_ms"]
        return f"{repeated:.2f}", f"{distinct:.2f}", f"**{distinct / repeated:.1f}**"

    header = ["Workload", "Similar pods, 64 per call", "Distinct pods, 64 per call", "Ratio"]
    header += ["Similar pods, 1 per call", "Distinct pods, 1 per call", "Ratio"]
    return table(header, [[name, *cells(runs["64"]), *cells(runs["1"])] for name, runs in results.items()])


def scale_table(results):
    def latency(kind):
        return lambda run: f"{run[kind]['median_ms']:.1f}, {run[kind]['p99_ms']:.1f}" if kind in run else ""

    def optional(name, spec):
        return lambda run: format(run[name], spec) if name in run else ""

    rows = {
        "Nodes": lambda run: f"{run['nodes']:,}",
        "Devices": lambda run: f"{run['devices']:,}",
        "Bound pods": lambda run: f"{run['pods']:,}",
        "Worker memory, MiB": lambda run: f"{run['worker_mib']:,.0f}",
        "The same after a whole Snapshot, MiB": optional("after_snapshot_mib", ",.0f"),
        "Redis memory, MiB": lambda run: f"{run['redis_mib']:,.0f}",
        "Start to first answer, s": lambda run: f"{run['cold_start_s']:.1f}",
        "Worker CPU until then, s": optional("start_cpu_s", ".1f"),
        "Apply, objects per second": lambda run: f"{run['applied_per_s']:,.0f}",
        "Whole Snapshot, s": lambda run: f"{run['snapshot_s']:.1f}",
        "Reserve a plain pod: median and p99, ms": latency("plain"),
        "Reserve two GPUs: median and p99, ms": latency("gpu"),
        "The first Reserve of two GPUs, ms": lambda run: f"{run['gpu']['first_ms']:,.0f}" if "gpu" in run else "",
    }
    lines = [[name, *map(cell, results.values())] for name, cell in rows.items()]
    return table(["", *results], [line for line in lines if any(line[1:])])


def contention_table(results):
    def row(batch, workers, run):
        costs = (run[name] for name in ("pods_per_s", "script_us_per_commit", "redis_us_per_commit"))
        limit = int(batch) * 1e6 / run["redis_us_per_commit"]
        return [batch, workers, f"{run['conflicts_per_commit']:.2f}", *(f"{each:,.0f}" for each in (*costs, limit))]

    header = ["Pods per call", "Workers", "Conflicts per commit", "Pods per second", "Redis script time per commit, µs"]
    header += ["Total Redis CPU per commit, µs", "Pods per second that would saturate Redis"]
    return table(header, [row(batch, *each) for batch, runs in results.items() for each in runs.items()])


TABLES = {"race": race_table, "distinct": distinct_table, "scale": scale_table, "contention": contention_table}


def with_tables(text, results):
    """The page with its tables replaced. Each is between two HTML comments that have the benchmark's name."""
    for name, figures in results.items():
        filled = f"<!-- {name} -->\n{TABLES[name](figures)}\n<!-- /{name} -->"
        text = re.sub(f"<!-- {name} -->.*?<!-- /{name} -->", filled, text, flags=re.DOTALL)
    return text


def publish(results):
    """`results` has each benchmark's figures by its name, as in results.json."""
    PAGE.write_text(with_tables(PAGE.read_text(), results))
    for name, draw in {"race": plot_race, "contention": plot_contention}.items():
        if name in results:
            _save(draw, results[name], DOCS / "images" / f"{name}.svg")


def plot_race(axes, results):
    series = {
        "kube-scheduler": [runs["kube-scheduler"]["scheduler_cpu_ms_per_pod"] for runs in results.values()],
        "Moorage and Redis, 1 pod a call": [runs["1"]["cpu_ms"] for runs in results.values()],
        "Moorage and Redis, 64 pods a call": [runs["64"]["cpu_ms"] for runs in results.values()],
    }
    for index, (label, values) in enumerate(series.items()):
        positions = [row + 0.28 * (index - 1) for row in range(len(values))]
        axes.bar_label(axes.barh(positions, values, 0.26, label=label, color=_COLOURS[index]), fmt="%.3g", padding=3)
    axes.set(yticks=range(len(results)), yticklabels=list(results), xlabel="CPU a pod, ms (shorter is better)")
    axes.invert_yaxis()


def plot_contention(axes, results):
    for colour, (batch, runs) in zip(_COLOURS[1:], results.items(), strict=True):
        conflicts = [run["conflicts_per_commit"] for run in runs.values()]
        axes.plot(list(runs), conflicts, "o-", color=colour, label=f"{batch} a call")
    axes.set(xlabel="Workers writing to one cluster", ylabel="Conflicts a commit")


def _save(draw, figures, path):
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moorage"}):
        figure = Figure(figsize=(7.5, 3.6), layout="constrained")
        axes = figure.subplots()
        draw(axes, figures)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
