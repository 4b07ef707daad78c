"""`moorage scale-up`."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from moorage._client import Client
from moorage._manifests import Source
from moorage._scale_up import node_template
from moorage.v1.decision_pb2 import OUTCOME_ERROR, OUTCOME_UNDECIDED
from moorage.v1.scale_up_pb2 import LabelRequirement, NodeTemplate, ScaleUpResponse, TemplateRefusal
from moorage_cli.connection import with_client_or_dump
from moorage_cli.object_names import documents_in
from moorage_cli.options import COUNT, DURATION, TEXT, Parsed, files_option, output_option
from moorage_cli.output.decisions import device_names, exit_code, outcome_cell, show_gang, show_refusals, show_skipped
from moorage_cli.output.refusals import show_failures
from moorage_cli.output.screen import BAD, FAINT, GOOD, STRONG, Screen, key_of, print_json
from moorage_cli.output.text import counted, some_of

_MOST_EXPLAINED = 5


def _parse_copy(text: str) -> NodeTemplate | None:
    match = re.fullmatch(r"([^=]+)(?:=([0-9]{1,15}(?:\.[0-9]+)?))?", text)
    return NodeTemplate(copy=match[1], price=float(match[2]) if match[2] else None) if match else None


@click.command("scale-up")
@files_option("-f", "--filename", "manifests", help="Pods or workloads; without any, the cluster's pending pods")
@files_option("-t", "--templates", "files", help="Node templates, one to a YAML document or in a list")
@click.option(
    "--copy",
    "copies",
    type=Parsed("node[=price]", _parse_copy, "NODE or NODE=PRICE"),
    multiple=True,
    help="Use an existing node as a template. Repeatable.",
)
@click.option("--gang", is_flag=True, help="All the pods or none. The next two options imply it.")
@click.option("--topology-key", type=TEXT, default="", metavar="LABEL", help="Keep the gang in one value of this.")
@click.option("--min-count", type=COUNT, default=0, metavar="N", help="Place all that can be, if at least N can.")
@click.option("--startup-limit", type=DURATION, help="An older node no longer counts as starting. Default: 15m.")
@output_option
@with_client_or_dump
def scale_up(
    client: Client,
    manifests: list[Source],
    files: list[Source],
    copies: tuple[NodeTemplate, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Say which nodes to add for pods that do not fit, and change nothing.

    \b
      moorage scale-up --copy gpu-a1
      moorage scale-up --cluster-file dump.yaml -t templates.yaml -f job.yaml
    """
    if not (templates := [*copies, *(each for source in files for each in _templates_in(source))]):
        raise click.UsageError("Give at least one template, with --templates or --copy.")
    plan = client.scale_up(manifests or None, templates=templates, **options)
    if as_json:
        print_json(plan)
    else:
        _show(Screen(), plan)
    sys.exit(exit_code(plan))


def _templates_in(source: Source) -> Iterator[NodeTemplate]:
    documents = (each for each in documents_in(source) if each is not None)
    listed = [each for document in documents for each in (document if isinstance(document, list) else [document])]
    for number, each in enumerate(listed, 1):
        yield node_template(each, f"{source.name}: template {number}")


def _show(screen: Screen, plan: ScaleUpResponse) -> None:
    _show_summary(screen, plan)
    for each in plan.upcoming_nodes:
        screen.line((f"{each.name} is on its way: it waits for {', '.join(each.waits_for)}.", FAINT))
    if plan.nodes:
        screen.line()
    rows = [
        [
            node.name,
            node.template,
            _money(node.price) if node.HasField("price") else "",
            str(len(node.pods)),
            ", ".join(map(_phrase, node.requirements)),
        ]
        for node in plan.nodes
    ]
    screen.table(["NEW NODE", "TEMPLATE", "PRICE", "PODS", "REQUIREMENTS"], rows)
    if plan.decisions:
        screen.line()
    pods = [
        [key_of(each.pod), outcome_cell(each), each.node, device_names(each.claims, each.node)]
        for each in plan.decisions
    ]
    screen.table(["POD", "OUTCOME", "NODE", "DEVICES"], pods)
    for gang in plan.gangs:
        screen.line()
        show_gang(screen, gang)
    for refusal in plan.refusals[:_MOST_EXPLAINED]:
        _show_refusal(screen, refusal)
    if len(plan.refusals) > _MOST_EXPLAINED:
        screen.line()
        screen.line((f"And {counted(len(plan.refusals) - _MOST_EXPLAINED, 'more refusal')}: see -o json.", FAINT))
    show_refusals(screen, [each for each in plan.decisions if each.outcome in (OUTCOME_ERROR, OUTCOME_UNDECIDED)])
    show_skipped(plan.skipped)


def _show_summary(screen: Screen, plan: ScaleUpResponse) -> None:
    if not plan.nodes:
        screen.line("Add no nodes." if plan.decisions else "No pod is pending.")
        return
    mix = ", ".join(f"{count:,} of {name}" for name, count in Counter(node.template for node in plan.nodes).items())
    screen.line((f"Add {counted(len(plan.nodes), 'node')}", GOOD), f": {mix}.")
    if plan.HasField("cost"):
        screen.line(f"The cost is {_money(plan.cost)}, and the lower bound is {_money(plan.lower_bound)}.")


def _show_refusal(screen: Screen, refusal: TemplateRefusal) -> None:
    screen.line()
    screen.line(("No new node helps ", BAD), (some_of([key_of(pod) for pod in refusal.pods]), STRONG), ":")
    for miss in refusal.templates:
        screen.line((miss.template, STRONG), indent=2)
        show_failures(screen, miss.failures, indent=4)


def _money(amount: float) -> str:
    return f"{amount:,.4f}".rstrip("0").removesuffix(".")


def _phrase(requirement: LabelRequirement) -> str:
    values = f" ({some_of(requirement.values)})" if requirement.values else ""
    return f"{requirement.key} {requirement.operator}{values}"
