"""`moorage report`, which writes an HTML page about a cluster's GPUs. The package `moorage_cli.report` builds it."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from moorage import Client
from moorage_cli.commands.top import gpu_kind_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import COUNT, NAME
from moorage_cli.output.screen import WARNING, Screen
from moorage_cli.output.text import pluralize
from moorage_cli.report.facts import gather_facts
from moorage_cli.report.page import render


def _check_output_path(_context: click.Context, _option: click.Parameter, path: Path) -> Path:
    """Refuses a bad path at once, rather than after a large cluster has been read."""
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
    callback=_check_output_path,
    help="The file to write, or - for standard output.",
)
@click.option("--rack-label", type=NAME, metavar="LABEL", help="Group nodes by this label. Default: a guess.")
@gpu_kind_option
@click.option(
    "--pending-limit",
    type=COUNT,
    default=100,
    show_default=True,
    help="Explain at most this many kinds of pending pod.",
)
@with_client_or_dump
def report(client: Client, output: Path, rack_label: str | None, kinds: tuple[str, ...], pending_limit: int) -> None:
    """Write one self-contained HTML page: every GPU by node and rack, stranded capacity, and why pods are pending."""
    facts = gather_facts(client, click.get_current_context().params["cluster"], rack_label, kinds, pending_limit)
    page, stderr = render(facts).encode(), Screen(stderr=True)
    # The verdict "unasked" marks the pending pods that were not sent to the server for an explanation.
    if unexplained := sum(len(group.pods) for group in facts.pending if group.verdict == "unasked"):
        pods = pluralize(unexplained, "pod")
        stderr.line((f"Not judged, for lack of time or past --pending-limit: {pods}.", WARNING))
    if str(output) == "-":
        sys.stdout.buffer.write(page)
    else:
        output.write_bytes(page)
        stderr.line(f"Wrote {output}")
