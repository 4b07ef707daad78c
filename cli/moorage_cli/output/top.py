"""Draws the screen of `moorage top`: a heading, a table of nodes with one glyph for each GPU, and a table of holds.

The table of nodes can give way to one of use by namespace, queue, workload or GPU model.

A hold is what a reservation keeps for one pod. `TopSnapshot` prepares the data, and `TopRenderer` lays it out.
`commands/top.py` fetches the snapshots and reads the keys.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from moorage.v1.hold_pb2 import HOLD_PHASE_LEASED, Hold, HoldPhase, Reservation
from moorage.v1.snapshot_pb2 import NodeState, SnapshotResponse
from moorage_cli.gpu_use import GROUPINGS, POD_GROUPINGS, ModelUse, PodUse, use_by_model, use_by_pods
from moorage_cli.gpus import (
    Gpu,
    GpuGroup,
    GpuState,
    all_free,
    gpu_groups_by_node,
    gpus_of,
    natural_sort_key,
    node_problems,
)
from moorage_cli.output.screen import BAD, BOLD, DIM, WARNING, Screen, as_dict, enum_words, namespaced_name
from moorage_cli.output.short_names import short_names
from moorage_cli.output.text import escape_unprintable, format_devices, format_duration, pluralize

Line = list[tuple[str, str]]
"""A list of (text, style) pairs: a whole line, or one cell of a table."""

# For each state of a GPU: its glyph, the glyph for ASCII terminals, and its colour.
_GLYPHS: dict[GpuState, tuple[str, str, str]] = {
    "taken": ("■", "#", "blue"),
    "shared": ("◐", "s", "yellow"),
    "split": ("▥", "p", "cyan"),
    "free": ("□", ".", ""),
    "unusable": ("✕", "x", DIM),
}
_MAX_GLYPHS = 32
_EXPIRY_WARNING_SECONDS = 30
_KEY_HELP = "q quit  s sort  g group  j/k scroll"
VIEWS = ("node", *GROUPINGS)
"""The choices of --by: what a row of the main table stands for."""


@dataclass(frozen=True)
class _NodeRow:
    """A row of the node table: a node, or a device pool that belongs to no node. Use is a fraction, or None."""

    name: str
    gpus: list[Gpu]
    note: str
    cpu: float | None = None
    memory: float | None = None

    @property
    def gpu_use(self) -> float | None:
        return sum(gpu.used for gpu in self.gpus) / len(self.gpus) if self.gpus else None


# The choices of --sort. Rows start in name order and sorting is stable, so ties stay in name order.
# The keys are negated to put the highest first. Under "gpu", the 1 puts rows without GPUs last.
SORT_KEYS: dict[str, Callable[[_NodeRow], float]] = {
    "name": lambda row: 0,
    "cpu": lambda row: -(row.cpu or 0),
    "memory": lambda row: -(row.memory or 0),
    "gpu": lambda row: 1 if row.gpu_use is None else -row.gpu_use,
    "free": lambda row: -sum(gpu.state == "free" for gpu in row.gpus),
}


class TopSnapshot:
    """The rows and totals of one snapshot of a cluster, computed once so that scrolling and redrawing are cheap."""

    def __init__(
        self,
        cluster: str,
        snapshot: SnapshotResponse,
        kinds: set[str],
        namespace: str | None,
        owner: str | None,
        has_pods: bool = True,
    ) -> None:
        """`kinds` count as GPUs. `owner` filters the holds, and `namespace` both those and the use by pods."""
        self.cluster = cluster
        # The commit that the snapshot shows: its number and its random id. The poller compares it to notice changes.
        self.position = snapshot.revision, snapshot.history
        self.holds = _select_holds(snapshot, namespace, owner)
        self._snapshot, self._namespace, self.has_pods = snapshot, namespace, has_pods
        groups_by_node = gpu_groups_by_node(snapshot, kinds)
        self.models = use_by_model(groups_by_node, kinds)
        self._rows = _node_rows(snapshot, groups_by_node, kinds)
        self._use: dict[str, list[PodUse]] = {}
        self._short_names: dict[int, dict[str, str]] = {}
        self._sorted: dict[str, list[_NodeRow]] = {}
        gpus = [gpu for row in self._rows for gpu in row.gpus]
        self.states = Counter(gpu.state for gpu in gpus)
        self.used = sum(gpu.used for gpu in gpus)
        gpu_summary = pluralize(len(gpus), "GPU")
        if gpus:
            gpu_summary += f" ({self.used / len(gpus):.0%} used)"
        self.summary = [
            pluralize(len(snapshot.nodes), "node"),
            gpu_summary,
            pluralize(len(self.holds), "hold"),
            f"{snapshot.statistics.pending_pods:,} pending",
            f"revision {snapshot.revision}",
        ]

    def rows(self, order: str) -> list[_NodeRow]:
        if order not in self._sorted:
            self._sorted[order] = sorted(self._rows, key=SORT_KEYS[order])
        return self._sorted[order]

    def use(self, grouping: str) -> list[PodUse]:
        """Empty until there is a snapshot with pods."""
        if grouping not in self._use and self.has_pods:
            pods = (pod for pod in self._snapshot.pods if self._namespace in (None, pod.namespace))
            self._use[grouping] = use_by_pods(grouping, pods, 0 if self._namespace else self.used)
        return self._use.get(grouping, [])

    def short_names(self, width: int) -> dict[str, str]:
        if width not in self._short_names:
            self._short_names[width] = short_names([row.name for row in self._rows], width)
        return self._short_names[width]

    def as_json(self, order: str) -> dict[str, Any]:
        """Everything, for -o json. Keys are in camel case, as in the other commands' JSON."""

        def totals(gpus: list[Gpu]) -> dict[str, float]:
            states = Counter(gpu.state for gpu in gpus)
            used = round(sum(gpu.used for gpu in gpus), 3)
            return {"total": len(gpus), "used": used} | {state: states[state] for state in _GLYPHS}

        nodes = [
            {"name": row.name, "cpu": row.cpu, "memory": row.memory, "gpus": totals(row.gpus), "notes": row.note}
            | {"wholeFree": all_free(row.gpus)}
            for row in self.rows(order)
        ]
        return {
            "cluster": self.cluster,
            "revision": str(self._snapshot.revision),
            "gpus": totals([gpu for row in self._rows for gpu in row.gpus]),
            "pendingPods": self._snapshot.statistics.pending_pods,
            "nodes": nodes,
            "use": msgspec.to_builtins({**{each: self.use(each) for each in POD_GROUPINGS}, "model": self.models}),
            "holds": [as_dict(hold) for hold, _ in self.holds],
        }


class TopRenderer:
    """Lays out a TopSnapshot, and remembers the sort order and scroll position that the user's keys chose."""

    def __init__(self, console: Console, order: str, by: str = "node") -> None:
        self._console, self._order, self._by, self._screen = console, order, by, Screen()
        self._ascii = not console.encoding.startswith("utf")
        self._first_row, self._page_size, self._max_first_row = 0, 1, 0

    @property
    def needs_pods(self) -> bool:
        return self._by in POD_GROUPINGS

    def handle_key(self, key: str) -> None:
        steps = {"up": -1, "k": -1, "down": 1, "j": 1, "page up": -self._page_size, "page down": self._page_size}
        steps |= {" ": self._page_size, "home": -self._max_first_row, "end": self._max_first_row}
        self._first_row = min(max(self._first_row + steps.get(key, 0), 0), self._max_first_row)
        if key == "s":
            orders = list(SORT_KEYS)
            self._order, self._first_row = orders[(orders.index(self._order) + 1) % len(orders)], 0
        elif key == "g":
            self._by, self._first_row = VIEWS[(VIEWS.index(self._by) + 1) % len(VIEWS)], 0

    def print(self, view: TopSnapshot) -> None:
        """Prints every row in full, for --once and for output that is not a terminal."""
        lines = [*self._heading(view), [], *self._main_table(view, slice(None), 10)]
        self._screen.lines([*lines, [], *_hold_table(view.holds)] if view.holds else lines)

    def render_window(self, view: TopSnapshot, error: str) -> list[Text]:
        """Exactly as many lines as the terminal has. Holds get a third of them, or more if the nodes need fewer."""
        width, height = self._console.size
        rows = self._rows(view)
        # Two lines of heading, the error, the node table's heading and the footer are always there.
        available = height - 5
        # The hold table also needs a blank line and its heading.
        hold_count = max(min(len(view.holds), max(available // 3, available - len(rows)) - 2), 0)
        hold_lines = hold_count + 2 if hold_count else 0
        self._page_size = max(available - hold_lines, 1)
        self._max_first_row = max(len(rows) - self._page_size, 0)
        self._first_row = min(self._first_row, self._max_first_row)
        page = slice(self._first_row, self._first_row + self._page_size)
        visible = rows[page]

        name_width = max(width // 4, 8)
        # About 52 columns are set aside for text. Each of the three bars gets a quarter of the rest, within limits.
        bar_width = min(max((width - 52) // 4, 3), 16)
        lines = [*self._heading(view), [(escape_unprintable(error), f"bold {BAD}")]]
        lines += self._main_table(view, page, bar_width, name_width)
        if hold_count:
            lines += [[], *_hold_table(view.holds[:hold_count], name_width)]
        lines += [[] for _ in range(height - len(lines))]

        first_number = self._first_row + 1 if visible else 0
        order = self._order if self._by == "node" else self._by
        footer = f"{_KEY_HELP}  rows {first_number}-{self._first_row + len(visible)} of {len(rows):,} by {order}"
        if hold_count < len(view.holds):
            footer += f"  holds {hold_count} of {len(view.holds):,}"
        return [self._to_rich_text(line) for line in (*lines[: height - 1], [(footer.ljust(width), "reverse")])]

    def _to_rich_text(self, line: Line) -> Text:
        encoding = self._console.encoding
        pieces = [(text.encode(encoding, "backslashreplace").decode(encoding), style) for text, style in line]
        return Text.assemble(*pieces, no_wrap=True, overflow="crop")

    def _heading(self, view: TopSnapshot) -> list[Line]:
        legend: Line = []
        for state in _GLYPHS:
            legend += [self._glyph(state, 1), (f" {view.states[state]:,} {state}   ", "")]
        return [[(escape_unprintable(view.cluster), BOLD), (f": {', '.join(view.summary)}", "")], _strip_end(legend)]

    def _rows(self, view: TopSnapshot) -> Sequence[object]:
        if self._by == "node":
            return view.rows(self._order)
        return view.models if self._by == "model" else view.use(self._by)

    def _main_table(self, view: TopSnapshot, page: slice, bar_width: int, max_width: int | None = None) -> list[Line]:
        if self._by == "node":
            names = view.short_names(max_width) if max_width else {}
            return self._node_table(view.rows(self._order)[page], bar_width, names)
        # These tables have no long cells but the first, so that may be wider.
        max_width = max_width and 2 * max_width
        if not self._rows(view):
            return [[("No GPU is in use." if view.has_pods or self._by == "model" else "Loading...", DIM)]]
        if self._by == "model":
            return self._model_table(view.models[page], bar_width, max_width)
        return self._use_table(view.use(self._by)[page], view.states.total(), bar_width, max_width)

    def _use_table(self, rows: Sequence[PodUse], total: int, bar_width: int, max_width: int | None) -> list[Line]:
        cells = [
            [
                _cell(row.name, max_width),
                _cell(format_devices(row.gpus), None),
                self._bar(row.gpus / total if total else None, bar_width),
                *(_cell(format_devices(each) if each else "", None) for each in (row.reserved, row.pods, row.nodes)),
                _cell(f"{row.pending:,}" if row.pending else "", None, WARNING),
            ]
            for row in rows
        ]
        return _table([self._by.upper(), "GPUS", "OF ALL", "RESERVED", "PODS", "NODES", "PENDING PODS"], cells)

    def _model_table(self, rows: Sequence[ModelUse], bar_width: int, max_width: int | None) -> list[Line]:
        cells = [
            [
                _cell(row.name, max_width),
                _cell(f"{row.total:,}", None),
                self._bar(row.gpus / row.total, bar_width),
                *(_cell(format_devices(each), None) for each in (row.gpus, row.free, row.free_nodes)),
            ]
            for row in rows
        ]
        return _table(["MODEL", "GPUS", "GPU USE", "USED", "FREE", "WHOLE FREE NODES"], cells)

    def _node_table(self, rows: Sequence[_NodeRow], bar_width: int, names: dict[str, str]) -> list[Line]:
        cells = [
            [
                _cell(names.get(row.name, row.name).replace("…", ".." if self._ascii else "…"), None),
                *(self._bar(fraction, bar_width) for fraction in (row.cpu, row.memory, row.gpu_use)),
                self._gpu_glyphs(row.gpus),
                _cell(row.note, None, WARNING),
            ]
            for row in rows
        ]
        return _table(["NODE", "CPU", "MEMORY", "GPU USE", "GPUS", "NOTES"], cells)

    def _bar(self, fraction: float | None, width: int) -> Line:
        if fraction is None:
            return []
        style = BAD if fraction > 1 else ""
        return [(self._screen.bar(fraction, width), style), (f" {fraction:4.0%}", style)]

    def _gpu_glyphs(self, gpus: list[Gpu]) -> Line:
        """One glyph for each GPU or, if there are too many, one for each state with a count."""
        if len(gpus) <= _MAX_GLYPHS:
            return [self._glyph(state, len(list(run))) for state, run in groupby(gpu.state for gpu in gpus)]
        counts = Counter(gpu.state for gpu in gpus)
        present = (state for state in _GLYPHS if counts[state])
        return [piece for state in present for piece in (self._glyph(state, 1), (f" {counts[state]:,} ", ""))]

    def _glyph(self, state: GpuState, count: int) -> tuple[str, str]:
        glyph, plain, style = _GLYPHS[state]
        return (plain if self._ascii else glyph) * count, style


def _requested_fraction(node: NodeState, resource: str) -> float | None:
    total = node.allocatable.get(resource, 0)
    return node.requested.get(resource, 0) / total if total else None


def _node_rows(
    snapshot: SnapshotResponse, groups_by_node: dict[str, list[GpuGroup]], kinds: set[str]
) -> list[_NodeRow]:
    """The nodes by name, and then the GPU pools that belong to none of them."""
    groups_by_node, rows = dict(groups_by_node), []
    for node in sorted(snapshot.nodes, key=lambda node: natural_sort_key(node.name)):
        groups = groups_by_node.pop(node.name, [])
        notes = [*node_problems(node), *node.taints]
        notes += [group.problem for group in groups if group.problem]
        cpu, memory = _requested_fraction(node, "cpu"), _requested_fraction(node, "memory")
        rows.append(_NodeRow(node.name, gpus_of(groups, kinds), ", ".join(notes), cpu, memory))
    for groups in groups_by_node.values():
        rows += [_NodeRow(f"pool {group.pool}", group.gpus, group.problem) for group in groups if group.kind in kinds]
    return rows


def _select_holds(
    snapshot: SnapshotResponse, namespace: str | None, owner: str | None
) -> list[tuple[Hold, Reservation]]:
    """The matching holds. Displaced ones (which can no longer be honoured) come first.

    After that they are sorted by phase (leased, confirmed, bound), and then by when they expire.
    """

    def urgency(pair: tuple[Hold, Reservation]) -> tuple[bool, int, int]:
        hold, reservation = pair
        return not hold.displaced, hold.phase, reservation.expire_time.seconds

    reservations = {reservation.id: reservation for reservation in snapshot.reservations}
    selected = []
    for hold in snapshot.holds:
        reservation = reservations.get(hold.reservation_id, Reservation())
        if namespace in (None, hold.pod.namespace) and owner in (None, reservation.owner):
            selected.append((hold, reservation))
    return sorted(selected, key=urgency)


def _hold_table(holds: Sequence[tuple[Hold, Reservation]], max_width: int | None = None) -> list[Line]:
    rows = []
    for hold, reservation in holds:
        seconds_left = reservation.expire_time.ToMilliseconds() / 1000 - time.time()
        lease = ""
        if hold.phase == HOLD_PHASE_LEASED:
            lease = format_duration(seconds_left) if seconds_left > 0 else "due"
        phase = "displaced" if hold.displaced else enum_words(HoldPhase.DESCRIPTOR, hold.phase)
        waiting = f"waits for {pluralize(len(hold.victims), 'pod')} to go" if hold.victims else ""
        rows.append(
            [
                _cell(namespaced_name(hold.pod), max_width),
                _cell(phase, None, BAD if hold.displaced else ""),
                _cell(lease, None, WARNING if seconds_left < _EXPIRY_WARNING_SECONDS else ""),
                *(_cell(text, max_width) for text in (reservation.owner, hold.node)),
                _cell(hold.displaced or waiting, None, WARNING),
            ]
        )
    return _table(["HELD POD", "PHASE", "LEFT", "OWNER", "NODE", "NOTES"], rows)


def _cell(text: str, max_width: int | None, style: str = "") -> Line:
    """A table cell. Names tend to differ at their ends, so one that is too wide is cut at its start."""
    text = escape_unprintable(text)
    if max_width and cell_len(text) > max_width:
        text = ".." + set_cell_size(text[::-1], max_width - 2)[::-1]
    return [(text, style)] if text else []


def _table(headings: Sequence[str], rows: list[list[Line]]) -> list[Line]:
    """Aligns the cells in columns. Leaves out columns that are empty."""
    columns = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    rows = [[[(heading, BOLD)] for heading in headings], *rows]
    sizes = [[sum(cell_len(text) for text, _ in cell) for cell in row] for row in rows]
    widths = [max(column) + 2 for column in zip(*sizes, strict=True)]
    return [
        _strip_end([piece for index in columns for piece in (*row[index], (" " * (widths[index] - size[index]), ""))])
        for row, size in zip(rows, sizes, strict=True)
    ]


def _strip_end(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line.pop()
    if not line:
        return []
    text, style = line[-1]
    return [*line[:-1], (text.rstrip(), style)]
