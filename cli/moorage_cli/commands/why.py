"""`moorage why`, which explains why a pod or a workload is pending. It prints what `questions` finds out."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from moorage import Client, InvalidArgument
from moorage._manifests import ManifestText
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, Decision
from moorage.v1.placement_pb2 import AllocateResponse
from moorage_cli.answer_exit_codes import exit_code_for_decisions
from moorage_cli.command_lines import command_line
from moorage_cli.commands.reserve import markings_option, policy_option, what_if_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.manifest_files import parse_file
from moorage_cli.options import DURATION, NAME, files_option, output_option
from moorage_cli.output.decisions import outcome_cell, show_decision_table, show_placement, show_refusals, show_skipped
from moorage_cli.output.gangs import show_gangs, without_refused_gangs
from moorage_cli.output.refusals import show_failures, show_refusal
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, Cell, Screen, as_dict, namespaced_name, print_json
from moorage_cli.why import questions
from moorage_cli.why.advice import advise, as_json_fields
from moorage_cli.why.advice_text import list_advice, show_advice
from moorage_cli.why.subjects import SUBJECT, Subject, is_workload
from moorage_cli.why.workload_manifests import WorkloadManifests


@click.command()
@click.argument("subject", type=SUBJECT, required=False, metavar="[POD | KIND/NAME]")
@click.option("-n", "--namespace", type=NAME, help="The pod's or workload's namespace. Without one, look only here.")
@files_option("-f", "--filename", "manifests", help="Explain these pods or workloads instead of a stored one")
@click.option("--node", type=NAME, help="List every check that fails on this node.")
@policy_option
@markings_option
@what_if_option
@click.option(
    "--remedy-time", type=DURATION, default="5s", show_default=True, help="How long to look for remedies. 0 skips them."
)
@output_option
@with_client_or_dump
def why(
    client: Client,
    subject: Subject | None,
    namespace: str | None,
    manifests: list[ManifestText],
    node: str | None,
    remedy_time: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Explain why a pod or workload is pending, and what would help. Without one, go through all pending pods.

    \b
      moorage why ml/trainer-0
      moorage why ml/trainer-0 --node gpu-7
      moorage why jobset/pretrain -n ml
      moorage why --cluster-file dump.yaml
    """
    if manifests and (subject or namespace):
        raise click.UsageError("Give a stored pod or -f, not both.")
    if options["what_if"] and not (manifests or subject):
        raise click.UsageError("With --what-if, name a pod or a workload, or give -f.")
    subject = subject and questions.resolve(client, subject, namespace)
    questions.check_nodes_exist(client, [node] if node else [])
    options["nodes"] = node
    if manifests or subject:
        if subject:
            workloads = WorkloadManifests(client, click.get_current_context().params)
            question = questions.evaluate_subject(client, subject, workloads, options)
        else:
            question = questions.ask(client, "", manifests, options, with_members=not _has_workload(manifests))
        answer, asked = question.answer, [question]
    else:
        answer, asked = questions.evaluate_pending_pods(client, namespace or "", options)

    # The explanation is printed first, since the search for remedies may take a few seconds.
    screen = Screen()
    if as_json:
        print_json(as_dict(answer) | as_json_fields(advise(client, asked, remedy_time)))
    elif not answer.decisions:
        screen.line(f"No pod is pending in {namespace}." if namespace else "No pod is pending.")
    elif len(asked) == 1:
        if options["what_if"]:
            screen.line((f"This assumes {' and '.join(options['what_if'])}. Nothing was changed.", DIM))
            screen.line()
        _explain(screen, answer, node)
        for advice in advise(client, asked, remedy_time):
            show_advice(screen, advice)
    else:
        _list_pending(screen, answer)
        list_advice(screen, advise(client, asked, remedy_time))
        screen.line()
        judged = "Each pod or gang" if answer.gangs else "Each pod"
        screen.line((f"{judged} was judged alone. For the details: {command_line('why', 'NAMESPACE/POD')}", DIM))
    sys.exit(exit_code_for_decisions(answer))


def _has_workload(files: Sequence[ManifestText]) -> bool:
    """A workload stands for all its pods, so those that it has already created must not be added to them."""
    with suppress(InvalidArgument):  # The server reports what is wrong with a file.
        return any(is_workload(document) for file in files for document in parse_file(file))
    return False


def _list_pending(screen: Screen, answer: AllocateResponse) -> None:
    """A row for each pod. The members of a gang that have the same outcome share one."""
    alike: dict[tuple[str, int], list[Decision]] = {}
    for decision in answer.decisions:
        alike.setdefault((decision.gang or namespaced_name(decision.pod), decision.outcome), []).append(decision)
    refusals = {gang.name: gang.message for gang in answer.gangs if gang.name}
    rows: list[list[Cell]] = [
        [
            namespaced_name(first.pod) + (f" and {len(others):,} more" if others else ""),
            outcome_cell(first),
            first.node + (", ..." if any(each.node != first.node for each in others) else ""),
            refusals.get(first.gang) or first.message,
        ]
        for first, *others in alike.values()
    ]
    screen.table(["PENDING POD", "NOW", "NODE", "WHY"], rows)


def _explain(screen: Screen, answer: AllocateResponse, node: str | None) -> None:
    """Explains one pod in full. Several get a table, and then one explanation for each gang and distinct refusal."""
    decisions = without_refused_gangs(answer.decisions, answer.gangs)
    one_by_one = len(answer.decisions) == 1 or node
    if one_by_one:
        for index, decision in enumerate(decisions):
            if index:
                screen.line()
            _explain_one(screen, decision, node, has_gang=len(answer.decisions) == 1 and bool(answer.gangs))
    else:
        show_decision_table(screen, decisions, "NOW")
        # To Kubernetes a held pod is still pending, so "already placed" does not answer the question.
        if held := next((each for each in decisions if each.message.startswith(questions.HELD)), None):
            screen.line()
            screen.line((namespaced_name(held.pod), BOLD), f" is not bound yet: {held.message}.")
    if decisions and answer.gangs:
        screen.line()
    elif len(answer.decisions) == 1 and not decisions:
        screen.line((namespaced_name(answer.decisions[0].pod), BOLD), " waits for its gang.")
    show_gangs(screen, answer.gangs, answer.decisions)
    if not one_by_one:
        show_refusals(screen, [each for each in decisions if not each.node and each.outcome != OUTCOME_ALREADY_PLACED])
    show_skipped(answer.skipped)


def _explain_one(screen: Screen, decision: Decision, node: str | None, has_gang: bool) -> None:
    pod = (namespaced_name(decision.pod), BOLD)
    failures = [failure for miss in decision.near_misses if miss.node == node for failure in miss.failures]
    if decision.outcome == OUTCOME_ALREADY_PLACED:
        screen.line(pod, " ", ("is not waiting for a place", GOOD), f": {decision.message}.")
    elif decision.outcome == OUTCOME_PLACED and node and has_gang and not decision.gang:
        screen.line(pod, " ", ("fits", GOOD), f" on {node} by itself. Its gang may be placed elsewhere.")
    elif decision.outcome == OUTCOME_PLACED:
        screen.line(pod, " ", ("fits now", GOOD), ", on ", (decision.node, BOLD), ".")
        if decision.claims or decision.candidates or decision.volumes:
            screen.line()
        show_placement(screen, decision)
    elif failures:
        rules = "1 rule fails" if len(failures) == 1 else f"{len(failures)} rules fail"
        screen.line(pod, " ", ("does not fit", BAD), f" on {node}: {rules}.")
        screen.line()
        show_failures(screen, failures, indent=2)
    else:
        show_refusal(screen, decision)
