"""`moorage preempt`: a simulation of preemption. It prints the victims, and where the new pods would then go."""

from __future__ import annotations

import sys
from typing import Any

import click

from moorage import Client
from moorage._manifests import ManifestText
from moorage.v1.placement_pb2 import AllocateResponse
from moorage.v1.preempt_pb2 import PreemptResponse
from moorage.v1.verdict_pb2 import VERDICT_POSSIBLE
from moorage_cli.answer_exit_codes import exit_code_for_verdict
from moorage_cli.commands.named_demand import with_named_demand
from moorage_cli.options import output_option
from moorage_cli.output import disturbed_pods
from moorage_cli.output.decisions import show_answer, verdict_cell
from moorage_cli.output.gangs import show_broken_gangs
from moorage_cli.output.screen import BAD, DIM, GOOD, Cell, Screen, namespaced_name, print_json
from moorage_cli.output.text import short_list


@click.command()
@click.option("--keep-budgets", is_flag=True, help="Never break a PodDisruptionBudget, even if nothing else helps.")
@output_option
@with_named_demand()
def preempt(client: Client, manifests: list[ManifestText], as_json: bool, **options: Any) -> None:
    """Find the least disruptive victims whose eviction lets a pod or a gang fit. Nothing is evicted.

    \b
      moorage preempt ml/trainer-0
      moorage preempt jobset/pretrain -n ml
      moorage preempt -f job.yaml
    """
    plan = client.preempt(manifests, **options)
    if as_json:
        print_json(plan)
    else:
        _show(Screen(), plan)
    sys.exit(exit_code_for_verdict(plan.verdict))


def _show(screen: Screen, plan: PreemptResponse) -> None:
    if plan.verdict != VERDICT_POSSIBLE:
        screen.line("Preemption is ", verdict_cell(plan.verdict, blocked="blocked"), f": {plan.message}.")
    elif not plan.victims:
        screen.line("It ", ("fits", GOOD), " without victims.")
    else:
        proof = "No other victims do less harm." if plan.least_harm else "None can be spared."
        screen.line("It ", ("fits", GOOD), f" with {disturbed_pods.total(plan.victims, 'victim')}. {proof}")
        screen.line()
        rows: list[list[Cell]] = [
            [
                namespaced_name(victim.pod),
                *disturbed_pods.cells(victim),
                victim.node,
                str(victim.priority),
                victim.cluster_queue,
                victim.reason,
                victim.gang,
                short_list(victim.freed_claims),
                (short_list(victim.broken_budgets), BAD),
                victim.reservation_id,
            ]
            for victim in plan.victims
        ]
        headings = ["NODE", "PRIORITY", "QUEUE", "REASON", "GANG", "FREES CLAIMS", "BREAKS BUDGETS", "HELD BY"]
        screen.table(["VICTIM", *disturbed_pods.HEADINGS, *headings], rows)
        show_broken_gangs(screen, plan.broken_gangs)
    if plan.verdict == VERDICT_POSSIBLE and plan.message:
        screen.line()
        screen.line(f"Note: {plan.message}.")
    screen.line()
    show_answer(screen, AllocateResponse(decisions=plan.decisions, gangs=plan.gangs, skipped=plan.skipped))
    if plan.victims:
        screen.line()
        screen.line(("To hold the room meanwhile, run `moorage reserve` with --victim for each victim.", DIM))
