"""Lets a planning command take its pods from files, or by the name of a pending pod or workload as `why` does."""

from __future__ import annotations

import functools
from typing import Any

import click

from moorage import Client, InvalidArgument
from moorage._manifests import ManifestText, read_manifests
from moorage_cli.commands.reserve import placement_options, what_if_option
from moorage_cli.connection import with_client_or_dump
from moorage_cli.options import NAME, Command, Decorator, combine_options, files_option
from moorage_cli.output.screen import namespaced_name
from moorage_cli.why import questions
from moorage_cli.why.subjects import SUBJECT, Subject
from moorage_cli.why.workload_manifests import WorkloadManifests

_options = combine_options(
    click.argument("subject", type=SUBJECT, required=False, metavar="[POD | KIND/NAME]"),
    click.option("-n", "--namespace", type=NAME, help="The namespace of the pod or workload that is named."),
    files_option("-f", "--filename", "manifests", help="Pods or workloads, with their claims, instead of a name"),
    click.option(
        "--add-pending-members", is_flag=True, help="With -f: also place the other pending members of the pods' gangs."
    ),
    placement_options,
    what_if_option,
    with_client_or_dump,
)


def with_named_demand(*, required: bool = True) -> Decorator:
    """Stands for both `demand_options` and `with_client_or_dump`. Put it directly above the function.

    The command gets `client`, `manifests` and the keyword arguments of a demand. `manifests` is empty only if the
    demand is not `required`.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(
            client: Client, subject: Subject | None, namespace: str | None, manifests: list[ManifestText], **rest: Any
        ) -> None:
            if manifests and (subject or namespace):
                raise click.UsageError("Name a pending pod or workload, or give -f, not both.")
            if subject:
                manifests, rest["add_pending_members"] = _pending(client, questions.resolve(client, subject, namespace))
            elif namespace or (required and not manifests):
                raise click.UsageError("Name a pending pod or workload, such as ml/trainer-0 or job/train, or give -f.")
            command(client=client, manifests=manifests, **rest)

        return _options(run)

    return decorate


def _pending(client: Client, subject: Subject) -> tuple[list[ManifestText], bool]:
    """The manifests of what waits for a place, and whether the other pending members of its gang belong with them."""
    found = questions.find_subject(client, subject, WorkloadManifests(client, click.get_current_context().params))
    if not found.pending:
        first = found.placed[0]
        is_held = first.message.startswith(questions.HELD)
        fix = (
            "to plan again, `moorage release` that reservation"
            if is_held
            else "`moorage why` alone lists the pending ones"
        )
        raise InvalidArgument(
            f"no pod of {subject.namespace}/{subject.name} is waiting for a place"
            f" ({namespaced_name(first.pod)}: {first.message}); {fix}"
        )
    return read_manifests(found.pending), found.are_pods
