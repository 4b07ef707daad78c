"""`moorage report`, which writes an HTML page about a cluster's GPUs. The package `moorage_cli.report` builds it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from moorage import Client
from moorage_cli.commands.top import gpu_kind_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.gpu_use import POD_GROUPINGS
from moorage_cli.options import COUNT, NAME, split_commas
from moorage_cli.output.screen import WARNING, Screen
from moorage_cli.output.text import pluralize
from moorage_cli.report.facts import ReportOptions, gather_facts
from moorage_cli.report.page import render

_MAX_FILES_NAMED = 4


def _check_output_path(_context: click.Context, _option: click.Parameter, path: Path) -> Path:
    """Refuses a bad path at once, rather than after a large cluster has been read."""
    if path.is_dir() or not path.parent.is_dir():
        raise click.BadParameter(f"{str(path)!r} is not a file in a folder that exists")
    return path


def _source_options() -> list[str]:
    """The options that make another command read the same cluster. Credentials stay out of a page that is sent on."""
    context, words = click.get_current_context(), list[str]()
    given = context.params
    files = [text.name for text in given["cluster_file"]]
    for name in files if len(files) <= _MAX_FILES_NAMED and all(map(os.path.isfile, files)) else ["DUMP"]:
        words += ["--cluster-file", name]
    if given["live"] or given["kubeconfig"]:
        words.append("--live")
    for name in ("kubeconfig", "context", "server", "cluster"):
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            words += [f"--{name}", str(given[name])]
    return words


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
@click.option(
    "--level",
    "--rack-label",
    "levels",
    type=NAME,
    multiple=True,
    metavar="LABEL",
    help="Group nodes by this label. Repeatable, or with commas, widest first. Default: the cluster's topology.",
)
@click.option("--topology", type=NAME, help="Group nodes by this Kueue or KAI Topology, or by HyperNodes.")
@click.option(
    "--colour-by",
    "--color-by",
    type=click.Choice(["state", *POD_GROUPINGS]),
    default="state",
    show_default=True,
    help="How the page colours GPUs at first.",
)
@gpu_kind_option
@click.option(
    "--pending-limit",
    type=COUNT,
    default=100,
    show_default=True,
    help="Explain at most this many kinds of pending pod.",
)
@with_client_or_dump
def report(client: Client, output: Path, levels: tuple[str, ...], **options: Any) -> None:
    """Write one self-contained HTML page: every GPU by node and rack, who uses it, and what pending pods can use."""
    if levels and options["topology"]:
        raise click.UsageError("Give --level or --topology, not both.")
    cluster = click.get_current_context().params["cluster"]
    facts = gather_facts(client, ReportOptions(cluster, split_commas(levels), source=_source_options(), **options))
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
