"""`moorage top`."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console, Group
from rich.live import Live

from moorage._client import Client
from moorage._errors import MoorageError
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import NAME, TEXT
from moorage_cli.output.top_frame import ORDERS, Frame, Scene
from moorage_cli.report.gpus import gpu_kinds

_POLL_SECONDS = 1.0
_PROBE_SECONDS = 3.0

gpu_kind_option = click.option(
    "--gpu-kind",
    "kinds",
    type=NAME,
    multiple=True,
    help='A DRA driver or extended resource to count as GPUs. Repeatable. Without it: those with "gpu" in the name.',
)


@click.command()
@click.option("--sort", type=click.Choice(list(ORDERS)), default="name", help="Nodes by name, or the most first.")
@click.option("--node", "nodes", type=NAME, multiple=True, help="Only these nodes. Repeatable, or with commas.")
@click.option("-l", "--node-selector", type=TEXT, default="", help="Only nodes with these labels, as in kubectl.")
@click.option("-n", "--namespace", type=NAME, help="Only holds of this namespace.")
@click.option("--owner", type=NAME, help="Only holds of this owner.")
@gpu_kind_option
@click.option("--once", is_flag=True, help="Print one whole frame, as when the output is not a terminal.")
@with_client_or_dump
def top(
    client: Client,
    sort: str,
    nodes: tuple[str, ...],
    node_selector: str,
    namespace: str | None,
    owner: str | None,
    kinds: tuple[str, ...],
    once: bool,
) -> None:
    """Show nodes, GPUs and holds, live. Keys: q leaves, s sorts, and the arrows and page keys scroll."""
    names = [name.strip() for each in nodes for name in each.split(",")]
    cluster = click.get_current_context().params["cluster"]

    def look(*, first: bool = False) -> Scene:
        sections = ("nodes", "holds", "devices", "statistics")
        state = client.snapshot(sections=sections, nodes=names or None, node_selector=node_selector)
        # A misspelt kind is refused at the start. One that vanishes later may come back.
        counted_kinds = gpu_kinds(state, kinds) if first or not kinds else set(kinds)
        return Scene(cluster, state, counted_kinds, namespace, owner)

    scene, console = look(first=True), Console(markup=False, highlight=False, emoji=False)
    frame = Frame(console, sort)
    if once or not sys.stdout.isatty() or console.is_dumb_terminal:
        frame.print(scene)
        return
    with _following(client, scene, look) as follower:
        _show(console, frame, follower)


class _Follower:
    """Keeps `scene` fresh from a thread, so that the keys work while a server is slow or gone."""

    def __init__(self, client: Client, scene: Scene, look: Callable[[], Scene]) -> None:
        self.scene, self.trouble = scene, ""
        self.stopping = threading.Event()
        self._probe, self._look = client.using(timeout=_PROBE_SECONDS), look

    def run(self) -> None:
        pause = _POLL_SECONDS
        while not self.stopping.wait(pause):
            pause = _POLL_SECONDS
            try:
                now = self._probe.describe()
                if (now.revision, now.history) != self.scene.position:
                    started = time.monotonic()
                    self.scene = self._look()
                    # A large, busy cluster must not keep its worker making snapshots.
                    pause = max(pause, 3 * (time.monotonic() - started))
                self.trouble = ""
            except MoorageError as error:
                self.trouble = f"Stale, trying again: {error}"


@contextmanager
def _following(client: Client, scene: Scene, look: Callable[[], Scene]) -> Iterator[_Follower]:
    follower = _Follower(client, scene, look)
    threading.Thread(target=follower.run, daemon=True).start()
    try:
        yield follower
    finally:
        follower.stopping.set()


def _show(console: Console, frame: Frame, follower: _Follower) -> None:
    from moorage_cli.output.keyboard import keyboard

    with keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        shown = None
        while True:
            lines = frame.fitted(follower.scene, follower.trouble)
            if shown != (lines, console.size):
                shown = lines, console.size
                live.update(Group(*lines), refresh=True)
            for key in keys(0.25):
                if key == "q":
                    return
                frame.press(key)
