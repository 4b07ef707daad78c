"""`moorage report`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from moorage._client import Client
from moorage_cli.commands.top import gpu_kind_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import COUNT, NAME
from moorage_cli.output.screen import DOUBTFUL, Screen
from moorage_cli.output.text import counted
from moorage_cli.report.facts import gather
from moorage_cli.report.page import render


def _writable(_context: click.Context, _option: click.Parameter, path: Path) -> Path:
    """Checked before a large cluster is read for nothing."""
    if path.is_dir() or not path.parent.is_dir():
        raise click.BadParameter(f"{str(path)!r} is not a file in a folder that exists")
    return path


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    default="moorage-report.html",
    show_default=True,
    callback=_writable,
    help="The file to write, or - for standard output.",
)
@click.option("--rack-label", type=NAME, metavar="LABEL", help="Group nodes by this label. Without it: a likely one.")
@gpu_kind_option
@click.option(
    "--pending-limit", type=COUNT, default=100, show_default=True, help="Ask about this many different pending pods."
)
@with_client_or_dump
def report(client: Client, output: Path, rack_label: str | None, kinds: tuple[str, ...], pending_limit: int) -> None:
    """Write one self-contained HTML page: every GPU by node and rack, stranded capacity, and why pods are pending."""
    facts = gather(client, click.get_current_context().params["cluster"], rack_label, kinds, pending_limit)
    page, notes = render(facts).encode(), Screen(stderr=True)
    if unasked := sum(len(each.pods) for each in facts.pending if each.verdict == "unasked"):
        notes.line((f"Not judged, for lack of time or past --pending-limit: {counted(unasked, 'pod')}.", DOUBTFUL))
    if str(output) == "-":
        sys.stdout.buffer.write(page)
    else:
        output.write_bytes(page)
        notes.line(f"Wrote {output}")
