"""`moorage top`: a live view of nodes, GPUs and holds (what is reserved for pods), like `top` for a cluster.

A background thread polls the server for new snapshots, while the main thread reads keys and redraws. `output/top.py`
does the drawing.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console, Group
from rich.live import Live

from moorage import Client, MoorageError
from moorage_cli.connection import with_client_or_dump
from moorage_cli.gpus import gpu_kinds
from moorage_cli.options import NAME, TEXT, output_option, split_commas
from moorage_cli.output.screen import print_json
from moorage_cli.output.top import SORT_KEYS, VIEWS, TopRenderer, TopSnapshot

_POLL_SECONDS = 1.0
_POLL_TIMEOUT_SECONDS = 3.0

# A kind here is a DRA driver or an extended resource, not a Kubernetes kind.
gpu_kind_option = click.option(
    "--gpu-kind",
    "kinds",
    type=NAME,
    multiple=True,
    help='A DRA driver or extended resource to count as GPUs. Repeatable. Default: names with "gpu" or "/mig-".',
)


@click.command()
@click.option("--by", type=click.Choice(VIEWS), default="node", help="Show nodes, or GPU use added up by one of these.")
@click.option(
    "--sort", type=click.Choice(list(SORT_KEYS)), default="name", help="Sort nodes by name, or highest first."
)
@click.option("--node", "nodes", type=NAME, multiple=True, help="Only these nodes. Repeatable, or with commas.")
@click.option("-l", "--node-selector", type=TEXT, default="", help="Only nodes with these labels, as in kubectl.")
@click.option("-n", "--namespace", type=NAME, help="Only holds and use of this namespace.")
@click.option("--owner", type=NAME, help="Only holds of this owner.")
@gpu_kind_option
@click.option("--once", is_flag=True, help="Print everything once, as when the output is not a terminal.")
@output_option
@with_client_or_dump
def top(
    client: Client,
    by: str,
    sort: str,
    nodes: tuple[str, ...],
    node_selector: str,
    namespace: str | None,
    owner: str | None,
    kinds: tuple[str, ...],
    once: bool,
    as_json: bool,
) -> None:
    """Show nodes, GPUs and holds, live. Keys: q quits, s sorts, g groups, and the arrow and page keys scroll."""
    names = split_commas(nodes)
    cluster = click.get_current_context().params["cluster"]
    console = Console(markup=False, highlight=False, emoji=False)
    renderer = TopRenderer(console, sort, by)

    def fetch(*, first: bool = False) -> TopSnapshot:
        # Pods are much of a large snapshot, and the table of nodes does not need them.
        pods = ("pods",) if as_json or renderer.needs_pods else ()
        sections = ("nodes", "holds", "devices", "statistics", *pods)
        snapshot = client.snapshot(
            sections=sections, nodes=names or None, node_selector=node_selector, gpu_kinds=kinds or None
        )
        # --gpu-kind is validated only the first time. A driver that disappears later may just be restarting.
        current_kinds = gpu_kinds(snapshot, kinds) if first or not kinds else set(kinds)
        return TopSnapshot(cluster, snapshot, current_kinds, namespace, owner, has_pods=bool(pods))

    view = fetch(first=True)
    if as_json:
        print_json(view.as_json(sort))
    elif once or not sys.stdout.isatty() or console.is_dumb_terminal:
        renderer.print(view)
    else:
        with _polling(client, view, fetch) as poller:
            _run_interactively(console, renderer, poller)


class _SnapshotPoller:
    """Keeps `view` up to date from a thread, so that the keys still work while the server is slow or down."""

    def __init__(self, client: Client, view: TopSnapshot, fetch: Callable[[], TopSnapshot]) -> None:
        self.view, self.error_message = view, ""
        self.needs_pods = False
        self.stopping = threading.Event()
        self._poll_client, self._fetch = client.using(timeout=_POLL_TIMEOUT_SECONDS), fetch

    def run(self) -> None:
        pause = _POLL_SECONDS
        while not self.stopping.wait(pause):
            pause = _POLL_SECONDS
            try:
                # Describe is cheap, and its revision shows whether anything has changed.
                latest = self._poll_client.describe()
                # A position is a commit's revision number and its random id, which the API calls history.
                if (latest.revision, latest.history) != self.view.position or (
                    self.needs_pods and not self.view.has_pods
                ):
                    started = time.monotonic()
                    self.view = self._fetch()
                    # Snapshots of a large cluster are slow. This keeps them to a quarter of the server's time.
                    pause = max(pause, 3 * (time.monotonic() - started))
                self.error_message = ""
            except MoorageError as error:
                self.error_message = f"Stale, trying again: {error}"


@contextmanager
def _polling(client: Client, view: TopSnapshot, fetch: Callable[[], TopSnapshot]) -> Iterator[_SnapshotPoller]:
    poller = _SnapshotPoller(client, view, fetch)
    threading.Thread(target=poller.run, daemon=True).start()
    try:
        yield poller
    finally:
        poller.stopping.set()


def _run_interactively(console: Console, renderer: TopRenderer, poller: _SnapshotPoller) -> None:
    from moorage_cli.output.keyboard import keyboard

    with keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        shown = None
        while True:
            poller.needs_pods = renderer.needs_pods
            lines = renderer.render_window(poller.view, poller.error_message)
            if shown != (lines, console.size):
                shown = lines, console.size
                live.update(Group(*lines), refresh=True)
            for key in keys(0.25):
                if key == "q":
                    return
                renderer.handle_key(key)
