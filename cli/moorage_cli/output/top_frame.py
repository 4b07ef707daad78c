"""What `moorage top` draws."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from moorage.v1.hold_pb2 import HOLD_PHASE_LEASED, Hold, HoldPhase, Reservation
from moorage.v1.snapshot_pb2 import NodeState, SnapshotResponse
from moorage_cli.output.screen import BAD, DOUBTFUL, FAINT, STRONG, Screen, key_of, word_for
from moorage_cli.output.text import counted, safe, span
from moorage_cli.report.gpus import Gpu, State, banks_by_node, gpus_of, natural

Line = list[tuple[str, str]]
"""Pieces of text, each with its style. A cell of a table is one too."""

# The glyph, its stand-in in ASCII, and its colour.
_GLYPHS: dict[State, tuple[str, str, str]] = {
    "taken": ("■", "#", "blue"),
    "shared": ("◐", "s", "yellow"),
    "split": ("▥", "p", "cyan"),
    "free": ("□", ".", ""),
    "unusable": ("✕", "x", FAINT),
}
_MOST_GLYPHS = 32
_KEYS = "q quit  s sort  j/k scroll"


@dataclass(frozen=True)
class _Row:
    """A node, or a pool that belongs to none."""

    name: str
    gpus: list[Gpu]
    note: str
    cpu: float | None = None
    memory: float | None = None

    @property
    def use(self) -> float | None:
        return sum(gpu.used for gpu in self.gpus) / len(self.gpus) if self.gpus else None


# Rows start in the order of their names, and sorting is stable.
ORDERS: dict[str, Callable[[_Row], float]] = {
    "name": lambda row: 0,
    "cpu": lambda row: -(row.cpu or 0),
    "memory": lambda row: -(row.memory or 0),
    "gpu": lambda row: 1 if row.use is None else -row.use,
    "free": lambda row: -sum(gpu.state == "free" for gpu in row.gpus),
}


class Scene:
    """One revision, ready to draw."""

    def __init__(
        self, cluster: str, state: SnapshotResponse, kinds: set[str], namespace: str | None, owner: str | None
    ) -> None:
        self.position = state.revision, state.history
        banks = banks_by_node(state, kinds)
        self._rows = []
        for node in sorted(state.nodes, key=lambda node: natural(node.name)):
            own = banks.pop(node.name, [])
            notes = ["cordoned" * node.unschedulable, *node.taints, *(bank.problem for bank in own)]
            note = ", ".join(filter(None, notes))
            self._rows.append(_Row(node.name, gpus_of(own, kinds), note, _share(node, "cpu"), _share(node, "memory")))
        pools = [bank for left in banks.values() for bank in left if bank.kind in kinds]
        self._rows += [_Row(f"pool {bank.pool}", bank.gpus, bank.problem) for bank in pools]
        self._sorted: dict[str, list[_Row]] = {}
        self.states = Counter(gpu.state for row in self._rows for gpu in row.gpus)
        self.holds = _holds(state, namespace, owner)
        gpus, used = self.states.total(), sum(gpu.used for row in self._rows for gpu in row.gpus)
        self.cluster = cluster
        self.summary = [
            counted(len(state.nodes), "node"),
            counted(gpus, "GPU") + (f" ({used / gpus:.0%} used)" if gpus else ""),
            counted(len(self.holds), "hold"),
            f"{state.statistics.pending_pods:,} pending",
            f"revision {state.revision}",
        ]

    def rows(self, order: str) -> list[_Row]:
        if order not in self._sorted:
            self._sorted[order] = sorted(self._rows, key=ORDERS[order])
        return self._sorted[order]


class Frame:
    """Draws scenes, and remembers the order and the place that the keys chose."""

    def __init__(self, console: Console, order: str) -> None:
        self._console, self._order, self._screen = console, order, Screen()
        self._ascii = not console.encoding.startswith("utf")
        self._first, self._page, self._last = 0, 1, 0

    def press(self, key: str) -> None:
        steps = {"up": -1, "k": -1, "down": 1, "j": 1, "page up": -self._page, "page down": self._page}
        steps |= {" ": self._page, "home": -self._last, "end": self._last}
        self._first = min(max(self._first + steps.get(key, 0), 0), self._last)
        if key == "s":
            orders = list(ORDERS)
            self._order, self._first = orders[(orders.index(self._order) + 1) % len(orders)], 0

    def print(self, scene: Scene) -> None:
        """Every row, and no line cut short."""
        lines = [*self._heading(scene), [], *self._nodes(scene.rows(self._order), 10)]
        self._screen.lines([*lines, [], *_hold_table(scene.holds)] if scene.holds else lines)

    def fitted(self, scene: Scene, trouble: str) -> list[Text]:
        """As many lines as the window has. Holds get a third of them, or all that the nodes leave."""
        (width, height), rows = self._console.size, scene.rows(self._order)
        room = height - 5
        holds = max(min(len(scene.holds), max(room // 3, room - len(rows)) - 2), 0)
        self._page = max(room - (holds + 2 if holds else 0), 1)
        self._last = max(len(rows) - self._page, 0)
        self._first = min(self._first, self._last)
        shown, widest = rows[self._first : self._first + self._page], max(width // 4, 8)
        lines = [*self._heading(scene), [(safe(trouble), f"bold {BAD}")]]
        lines += self._nodes(shown, min(max((width - 52) // 4, 3), 16), widest)
        lines += [[], *_hold_table(scene.holds[:holds], widest)] if holds else []
        place = f"rows {self._first + bool(shown)}-{self._first + len(shown)} of {len(rows):,} by {self._order}"
        more = f"  holds {holds} of {len(scene.holds):,}" if holds < len(scene.holds) else ""
        footer = [(f"{_KEYS}  {place}{more}".ljust(width), "reverse")]
        lines += [[]] * height
        return [self._text(line) for line in (*lines[: height - 1], footer)]

    def _text(self, line: Line) -> Text:
        encoding = self._console.encoding
        pieces = [(text.encode(encoding, "backslashreplace").decode(encoding), style) for text, style in line]
        return Text.assemble(*pieces, no_wrap=True, overflow="crop")

    def _heading(self, scene: Scene) -> list[Line]:
        legend: Line = []
        for state in _GLYPHS:
            legend += [self._glyph(state, 1), (f" {scene.states[state]:,} {state}   ", "")]
        return [[(safe(scene.cluster), STRONG), (f": {', '.join(scene.summary)}", "")], _stripped(legend)]

    def _nodes(self, rows: Sequence[_Row], bar: int, widest: int | None = None) -> list[Line]:
        cells = [
            [
                _cell(row.name, widest),
                *(self._bar(share, bar) for share in (row.cpu, row.memory, row.use)),
                self._gpus(row.gpus),
                _cell(row.note, None, DOUBTFUL),
            ]
            for row in rows
        ]
        return _table(["NODE", "CPU", "MEMORY", "GPU USE", "GPUS", "NOTES"], cells)

    def _bar(self, share: float | None, width: int) -> Line:
        if share is None:
            return []
        style = BAD if share > 1 else ""
        return [(self._screen.bar(share, width), style), (f" {share:4.0%}", style)]

    def _gpus(self, gpus: list[Gpu]) -> Line:
        if len(gpus) <= _MOST_GLYPHS:
            return [self._glyph(state, len(list(run))) for state, run in groupby(gpu.state for gpu in gpus)]
        counts = Counter(gpu.state for gpu in gpus)
        present = (state for state in _GLYPHS if counts[state])
        return [piece for state in present for piece in (self._glyph(state, 1), (f" {counts[state]:,} ", ""))]

    def _glyph(self, state: State, count: int) -> tuple[str, str]:
        glyph, plain, style = _GLYPHS[state]
        return (plain if self._ascii else glyph) * count, style


def _share(node: NodeState, resource: str) -> float | None:
    total = node.allocatable.get(resource, 0)
    return node.requested.get(resource, 0) / total if total else None


def _holds(state: SnapshotResponse, namespace: str | None, owner: str | None) -> list[tuple[Hold, Reservation]]:
    """Displaced ones first, then the leases that end soonest."""
    reservations = {each.id: each for each in state.reservations}
    pairs = [(hold, reservations.get(hold.reservation_id, Reservation())) for hold in state.holds]
    pairs = [pair for pair in pairs if namespace in (None, pair[0].pod.namespace) and owner in (None, pair[1].owner)]
    return sorted(pairs, key=lambda pair: (not pair[0].displaced, pair[0].phase, pair[1].expire_time.seconds))


def _hold_table(holds: Sequence[tuple[Hold, Reservation]], widest: int | None = None) -> list[Line]:
    rows = []
    for hold, reservation in holds:
        left = reservation.expire_time.ToMilliseconds() / 1000 - time.time()
        lease = "" if hold.phase != HOLD_PHASE_LEASED else span(left) if left > 0 else "due"
        phase = "displaced" if hold.displaced else word_for(HoldPhase.DESCRIPTOR, hold.phase)
        waiting = f"waits for {counted(len(hold.victims), 'pod')} to go" if hold.victims else ""
        rows.append(
            [
                _cell(key_of(hold.pod), widest),
                _cell(phase, None, BAD if hold.displaced else ""),
                _cell(lease, None, DOUBTFUL if left < 30 else ""),
                *(_cell(text, widest) for text in (reservation.owner, hold.node)),
                _cell(hold.displaced or waiting, None, DOUBTFUL),
            ]
        )
    return _table(["HELD POD", "PHASE", "LEFT", "OWNER", "NODE", "NOTES"], rows)


def _cell(text: str, widest: int | None, style: str = "") -> Line:
    """Names tend to differ at their ends, so a long one loses its start."""
    text = safe(text)
    if widest and cell_len(text) > widest:
        text = ".." + set_cell_size(text[::-1], widest - 2)[::-1]
    return [(text, style)] if text else []


def _table(headings: Sequence[str], rows: list[list[Line]]) -> list[Line]:
    """A column with nothing in it is left out."""
    used = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    rows = [[[(heading, STRONG)] for heading in headings], *rows]
    sizes = [[sum(cell_len(text) for text, _ in cell) for cell in row] for row in rows]
    widths = [max(column) + 2 for column in zip(*sizes, strict=True)]
    return [
        _stripped([piece for index in used for piece in (*row[index], (" " * (widths[index] - size[index]), ""))])
        for row, size in zip(rows, sizes, strict=True)
    ]


def _stripped(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line.pop()
    return [*line[:-1], (line[-1][0].rstrip(), line[-1][1])] if line else []
