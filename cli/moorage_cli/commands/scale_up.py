"""`moorage scale-up`: which nodes to add so that pods fit. A template describes a type of node that could be added."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from moorage import Client, InvalidArgument
from moorage._manifests import ManifestText
from moorage._node_templates import is_karpenter_manifest, node_template
from moorage._planning_calls import Template
from moorage.v1.decision_pb2 import (
    OUTCOME_ERROR,
    OUTCOME_UNDECIDED,
    OUTCOME_UNSCHEDULABLE,
    REASON_CODE_GANG,
    REASON_CODE_NOT_CONSIDERED,
)
from moorage.v1.scale_up_pb2 import LabelRequirement, NewDomain, NodeTemplate, ScaleUpResponse, TemplateRefusal
from moorage_cli.answer_exit_codes import exit_code_for_decisions
from moorage_cli.commands.named_demand import with_named_demand
from moorage_cli.manifest_files import parse_file
from moorage_cli.options import DURATION, ParsedType, files_option, output_option
from moorage_cli.output.decisions import show_decision_table, show_refusals, show_skipped
from moorage_cli.output.gangs import show_gangs, without_refused_gangs
from moorage_cli.output.refusals import show_failures
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, Screen, namespaced_name, print_json
from moorage_cli.output.text import pluralize, short_list

_MAX_EXPLAINED = 5
_MAX_TEMPLATES_EXPLAINED = 12


def _parse_copy(text: str) -> NodeTemplate | None:
    """Parses one --copy: a node's name with an optional price, such as "gpu-a1" or "gpu-a1=32.77"."""
    match = re.fullmatch(r"([^=]+)(?:=([0-9]{1,15}(?:\.[0-9]+)?))?", text)
    if not match:
        return None
    node, price = match.groups()
    return NodeTemplate(copy=node, price=float(price) if price else None)


def _parse_new_domain(text: str) -> NewDomain | None:
    match = re.fullmatch(r"([!-<>-~]+)=([1-9][0-9]{0,8})", text)
    return NewDomain(key=match[1], max_nodes=int(match[2])) if match else None


@click.command("scale-up")
@files_option("-t", "--templates", "files", help="Node templates, or Karpenter NodePools and their node sizes")
@click.option(
    "--copy",
    "copies",
    type=ParsedType("node[=price]", _parse_copy, "NODE or NODE=PRICE"),
    multiple=True,
    help="Use an existing node as a template. Repeatable.",
)
@click.option(
    "--new-domain",
    "new_domains",
    type=ParsedType("label=nodes", _parse_new_domain, "LABEL=NODES, such as example.com/rack=18"),
    multiple=True,
    help="Add the nodes in new racks or blocks of up to this many nodes. Repeatable.",
)
@click.option("--startup-limit", type=DURATION, help="How long a new node may count as still starting. Default: 15m.")
@output_option
@with_named_demand(required=False)
def scale_up(
    client: Client,
    manifests: list[ManifestText],
    files: list[ManifestText],
    copies: tuple[NodeTemplate, ...],
    new_domains: tuple[NewDomain, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Say which nodes to add for pods that do not fit, and change nothing.

    It plans for a pending pod or workload that is named, for the pods in -f, or else for all the pending pods.

    \b
      moorage scale-up --copy gpu-a1
      moorage scale-up --cluster-file dump.yaml -t templates.yaml -f job.yaml
      moorage scale-up -t node-pools.yaml -t sizes.yaml
      moorage scale-up job/train -n ml --copy gpu-a1 --new-domain example.com/rack=18
    """
    templates: list[Template] = list(copies)
    for file in files:
        templates += _templates_in(file)
    if not templates:
        raise click.UsageError("Give at least one template, with --templates or --copy.")
    for template in templates:
        if isinstance(template, NodeTemplate) and not template.new_domains:
            template.new_domains.extend(new_domains)
    plan = client.scale_up(manifests or None, templates=templates, **options)
    if as_json:
        print_json(plan)
    else:
        _show(Screen(), plan)
    sys.exit(exit_code_for_decisions(plan))


def _templates_in(file: ManifestText) -> Iterator[Template]:
    documents = parse_file(file, fix="give node templates as YAML or JSON, with fields such as `copy`")
    # A failed `kubectl get nodepools > FILE` leaves an empty file, and the sizes would then be used without any pool.
    if not documents:
        raise InvalidArgument(
            f"{file.name}: there is no template, NodePool or node size in it; fill it or leave it out"
        )
    for number, document in enumerate(documents, 1):
        yield (
            document if is_karpenter_manifest(document) else node_template(document, f"{file.name}: template {number}")
        )


def _show(screen: Screen, plan: ScaleUpResponse) -> None:
    _show_summary(screen, plan)
    if left := sum(decision.outcome == OUTCOME_UNSCHEDULABLE for decision in plan.decisions):
        screen.line((f"That leaves {pluralize(left, 'pod')} without a place.", BAD))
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
    domains = dict.fromkeys(item for node in plan.nodes for item in sorted(node.new_domains.items()))
    for key in dict.fromkeys(key for key, _ in domains):
        values = [value for other, value in domains if other == key]
        screen.line(f"This makes {pluralize(len(values), 'new domain')} of {key}: {short_list(values)}.")
    if plan.HasField("cost"):
        screen.line(
            f"The cost is {_format_price(plan.cost)}, and the lower bound is {_format_price(plan.lower_bound)}."
        )


def _show_refusal(screen: Screen, refusal: TemplateRefusal) -> None:
    screen.line()
    screen.line(("No new node helps ", BAD), (short_list([namespaced_name(pod) for pod in refusal.pods]), BOLD), ":")
    misses = list(refusal.templates)
    if len(misses) > _MAX_TEMPLATES_EXPLAINED:
        # A template that only a limit or the gang rules out is the closest to helping.
        almost = (REASON_CODE_NOT_CONSIDERED, REASON_CODE_GANG)
        misses.sort(key=lambda miss: len([each for each in miss.failures if each.code not in almost]))
    for miss in misses[:_MAX_TEMPLATES_EXPLAINED]:
        screen.line((miss.template, BOLD), indent=2)
        show_failures(screen, miss.failures, indent=4)
    if more := len(misses[_MAX_TEMPLATES_EXPLAINED:]):
        screen.line((f"And {pluralize(more, 'more template')}: see -o json.", DIM), indent=2)


def _format_price(amount: float) -> str:
    return f"{amount:,.4f}".rstrip("0").removesuffix(".")


def _format_requirement(requirement: LabelRequirement) -> str:
    values = f" ({short_list(requirement.values)})" if requirement.values else ""
    return f"{requirement.key} {requirement.operator}{values}"
