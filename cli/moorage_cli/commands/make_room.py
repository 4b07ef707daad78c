"""`moorage make-room`: prints the moves that let a pod or a gang fit, or that empty nodes."""

from __future__ import annotations

import sys
from typing import Any

import click

from moorage import Client
from moorage._manifests import ManifestText
from moorage.v1.make_room_pb2 import MakeRoomResponse
from moorage.v1.placement_pb2 import AllocateResponse
from moorage.v1.verdict_pb2 import VERDICT_POSSIBLE
from moorage_cli.answer_exit_codes import exit_code_for_verdict
from moorage_cli.commands.drain import waive_option
from moorage_cli.commands.held_plan import HoldOptions, hold_options
from moorage_cli.commands.named_demand import with_named_demand
from moorage_cli.options import COUNT, TEXT, output_option
from moorage_cli.output import disturbed_pods
from moorage_cli.output.decisions import show_answer, verdict_cell
from moorage_cli.output.drain import no_budgets_note, show_blocked_pods
from moorage_cli.output.gangs import show_broken_gangs
from moorage_cli.output.screen import GOOD, Screen, print_json
from moorage_cli.output.text import pluralize
from moorage_cli.why.questions import check_nodes_exist


@click.command("make-room")
@click.option("--whole-nodes", type=COUNT, metavar="N", help="Empty N nodes, instead of making room for pods.")
@click.option("-l", "--selector", "node_selector", type=TEXT, default="", help="Empty only nodes with these labels.")
@waive_option
@hold_options
@output_option
@with_named_demand(required=False)
def make_room(client: Client, manifests: list[ManifestText], as_json: bool, **options: Any) -> None:
    """Find the moves that let a pod or a gang fit, or that empty nodes, and disturb the fewest GPUs.

    \b
      moorage make-room jobset/pretrain -n ml
      moorage make-room jobset/pretrain -n ml --evict
      moorage make-room -f job.yaml --topology-key example.com/rack
      moorage make-room --whole-nodes 4 -l pool=gpu --topology-key example.com/rack
    """
    if bool(manifests) == (options["whole_nodes"] is not None):
        raise click.UsageError("Give one of these: the name of a pending pod or workload, -f, or --whole-nodes.")
    if manifests and options["node_selector"]:
        raise click.UsageError("--selector is for --whole-nodes. For pods, use their nodeSelector, or --node.")
    if options["what_if"] and not manifests:
        raise click.UsageError("--what-if is for pods, so it does not go with --whole-nodes.")
    check_nodes_exist(client, options["nodes"] or ())
    if holding := HoldOptions.take(options):
        plan = holding.run(client, manifests, options, None if as_json else _show)
    else:
        plan = client.make_room(manifests or None, **options)
        if as_json:
            print_json(plan)
        else:
            _show(Screen(), plan)
    sys.exit(exit_code_for_verdict(plan.verdict))


def _show(screen: Screen, plan: MakeRoomResponse) -> None:
    if plan.verdict != VERDICT_POSSIBLE:
        screen.line("Making room is ", verdict_cell(plan.verdict, blocked="blocked"), f": {plan.message}.")
        if plan.blockers:
            screen.line()
            show_blocked_pods(screen, plan.blockers)
    elif plan.moves:
        _show_moves(screen, plan)
    else:
        screen.line("There is ", ("room", GOOD), " without moves.")
    if plan.empty_nodes:
        screen.line()
        screen.line(f"Empty nodes: {', '.join(plan.empty_nodes)}")
    if plan.decisions:
        screen.line()
        show_answer(screen, AllocateResponse(decisions=plan.decisions, gangs=plan.gangs, skipped=plan.skipped))
    if plan.moves and plan.no_budgets:
        screen.line()
        screen.line(no_budgets_note())


def _show_moves(screen: Screen, plan: MakeRoomResponse) -> None:
    if plan.proven_least:
        proof = "No plan disturbs less."
    elif plan.gpus_lower_bound < plan.disturbed_gpus:
        proof = f"Any plan disturbs at least {disturbed_pods.gpus(plan.gpus_lower_bound)}."
    else:
        proof = "No plan disturbs fewer GPUs."
    screen.line("There is ", ("room", GOOD), f" after moving {disturbed_pods.total(plan.moves)}. {proof}")
    screen.line()
    disturbed_pods.show_moves(screen, plan.moves)
    show_broken_gangs(screen, plan.broken_gangs)
    if plan.disturbed_pods > len(plan.moves):
        in_all = f"{pluralize(plan.disturbed_pods, 'pod')} ({disturbed_pods.gpus(plan.disturbed_gpus)})"
        screen.line(f"With the other pods of those gangs, the plan disturbs {in_all}.")
