"""`moorage scale-up`: which nodes to add so that pods fit. A template describes a type of node that could be added."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from moorage import Client
from moorage._manifests import ManifestText
from moorage._planning_calls import node_template
from moorage.v1.decision_pb2 import OUTCOME_ERROR, OUTCOME_UNDECIDED
from moorage.v1.scale_up_pb2 import LabelRequirement, NodeTemplate, ScaleUpResponse, TemplateRefusal
from moorage_cli.answer_exit_codes import exit_code_for_decisions
from moorage_cli.commands.reserve import gang_options
from moorage_cli.connection import with_client_or_dump
from moorage_cli.manifest_files import parse_file
from moorage_cli.options import DURATION, ParsedType, files_option, output_option
from moorage_cli.output.decisions import show_decision_table, show_refusals, show_skipped
from moorage_cli.output.gangs import show_gangs, without_refused_gangs
from moorage_cli.output.refusals import show_failures
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, Screen, namespaced_name, print_json
from moorage_cli.output.text import pluralize, short_list

_MAX_EXPLAINED = 5


def _parse_copy(text: str) -> NodeTemplate | None:
    """Parses one --copy: a node's name with an optional price, such as "gpu-a1" or "gpu-a1=32.77"."""
    match = re.fullmatch(r"([^=]+)(?:=([0-9]{1,15}(?:\.[0-9]+)?))?", text)
    if not match:
        return None
    node, price = match.groups()
    return NodeTemplate(copy=node, price=float(price) if price else None)


@click.command("scale-up")
@files_option("-f", "--filename", "manifests", help="Pods or workloads; without any, the cluster's pending pods")
@files_option("-t", "--templates", "files", help="Node templates, one to a YAML document or in a list")
@click.option(
    "--copy",
    "copies",
    type=ParsedType("node[=price]", _parse_copy, "NODE or NODE=PRICE"),
    multiple=True,
    help="Use an existing node as a template. Repeatable.",
)
@gang_options
@click.option("--startup-limit", type=DURATION, help="How long a new node may count as still starting. Default: 15m.")
@output_option
@with_client_or_dump
def scale_up(
    client: Client,
    manifests: list[ManifestText],
    files: list[ManifestText],
    copies: tuple[NodeTemplate, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Say which nodes to add for pods that do not fit, and change nothing.

    \b
      moorage scale-up --copy gpu-a1
      moorage scale-up --cluster-file dump.yaml -t templates.yaml -f job.yaml
    """
    templates = list(copies)
    for file in files:
        templates += _templates_in(file)
    if not templates:
        raise click.UsageError("Give at least one template, with --templates or --copy.")
    plan = client.scale_up(manifests or None, templates=templates, **options)
    if as_json:
        print_json(plan)
    else:
        _show(Screen(), plan)
    sys.exit(exit_code_for_decisions(plan))


def _templates_in(file: ManifestText) -> Iterator[NodeTemplate]:
    documents = parse_file(file, fix="give node templates as YAML or JSON, with fields such as `copy`")
    for number, document in enumerate(documents, 1):
        yield node_template(document, f"{file.name}: template {number}")


def _show(screen: Screen, plan: ScaleUpResponse) -> None:
    _show_summary(screen, plan)
    for node in plan.upcoming_nodes:
        screen.line((f"{node.name} is on its way: it waits for {', '.join(node.waits_for)}.", DIM))
    if plan.nodes:
        screen.line()
    rows = [
        [
            node.name,
            node.template,
            _format_price(node.price) if node.HasField("price") else "",
            str(len(node.pods)),
            ", ".join(map(_format_requirement, node.requirements)),
        ]
        for node in plan.nodes
    ]
    screen.table(["NEW NODE", "TEMPLATE", "PRICE", "PODS", "REQUIREMENTS"], rows)
    if decisions := without_refused_gangs(plan.decisions, plan.gangs):
        screen.line()
        show_decision_table(screen, decisions)
    if plan.gangs:
        screen.line()
        show_gangs(screen, plan.gangs, plan.decisions)
    for refusal in plan.refusals[:_MAX_EXPLAINED]:
        _show_refusal(screen, refusal)
    if len(plan.refusals) > _MAX_EXPLAINED:
        screen.line()
        screen.line((f"And {pluralize(len(plan.refusals) - _MAX_EXPLAINED, 'more refusal')}: see -o json.", DIM))
    show_refusals(
        screen, [decision for decision in decisions if decision.outcome in (OUTCOME_ERROR, OUTCOME_UNDECIDED)]
    )
    show_skipped(plan.skipped)


def _show_summary(screen: Screen, plan: ScaleUpResponse) -> None:
    if not plan.nodes:
        screen.line("Add no nodes." if plan.decisions else "No pod is pending.")
        return
    mix = ", ".join(f"{count:,} of {name}" for name, count in Counter(node.template for node in plan.nodes).items())
    screen.line((f"Add {pluralize(len(plan.nodes), 'node')}", GOOD), f": {mix}.")
    if plan.HasField("cost"):
        screen.line(
            f"The cost is {_format_price(plan.cost)}, and the lower bound is {_format_price(plan.lower_bound)}."
        )


def _show_refusal(screen: Screen, refusal: TemplateRefusal) -> None:
    screen.line()
    screen.line(("No new node helps ", BAD), (short_list([namespaced_name(pod) for pod in refusal.pods]), BOLD), ":")
    for miss in refusal.templates:
        screen.line((miss.template, BOLD), indent=2)
        show_failures(screen, miss.failures, indent=4)


def _format_price(amount: float) -> str:
    return f"{amount:,.4f}".rstrip("0").removesuffix(".")


def _format_requirement(requirement: LabelRequirement) -> str:
    values = f" ({short_list(requirement.values)})" if requirement.values else ""
    return f"{requirement.key} {requirement.operator}{values}"
