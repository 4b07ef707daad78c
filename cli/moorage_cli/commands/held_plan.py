"""The options of `moorage make-room` that act on its plan: --hold reserves it, and --evict also carries it out."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from moorage import Client, FailedPrecondition, MoorageError
from moorage._manifests import ManifestText
from moorage.v1.decision_pb2 import OUTCOME_PLACED
from moorage.v1.make_room_pb2 import MakeRoomResponse
from moorage.v1.placement_pb2 import ReserveResponse
from moorage.v1.verdict_pb2 import VERDICT_POSSIBLE
from moorage_cli.command_lines import SERVER_OPTIONS, command_line
from moorage_cli.commands.live import SCHEDULER_NAME
from moorage_cli.connection import require_kubernetes_extra
from moorage_cli.options import DURATION, combine_options
from moorage_cli.output import disturbed_pods
from moorage_cli.output.screen import BOLD, GOOD, Screen, as_dict, format_expiry, print_json
from moorage_cli.output.text import pluralize

if TYPE_CHECKING:
    from moorage_kube.api.client import Kubernetes

_OWNER = "make-room"
_ATTEMPTS = 3
_MAX_OBSTACLES_SHOWN = 10
_ONLY_FOR_PLANNING = ("whole_nodes", "node_selector", "waive")
_HELD_FIELDS = ("reservationId", "expireTime")

hold_options = combine_options(
    click.option("--hold", is_flag=True, help="Reserve the freed room and the destinations. Evict nothing."),
    click.option("--evict", is_flag=True, help="Hold the plan, ask, and then evict its pods from the live cluster."),
    click.option("-y", "--yes", is_flag=True, help="With --evict: do not ask."),
    click.option(
        "--ttl",
        type=DURATION,
        default="10m",
        show_default=True,
        help="How long the plan is held. With --evict it starts again at each move.",
    ),
    click.option(
        "--scheduler-name",
        type=SCHEDULER_NAME,
        default="moorage",
        show_default=True,
        help="With --evict: the name under which `moorage schedule` runs.",
    ),
)


@dataclass(frozen=True)
class HoldOptions:
    """The values of `hold_options`."""

    evict: bool
    yes: bool
    ttl: float
    scheduler_name: str

    @classmethod
    def take(cls, options: dict[str, Any]) -> HoldOptions | None:
        """Removes these options from a command's arguments. None if the plan is only to be shown."""
        hold, holding = options.pop("hold"), cls(**{name: options.pop(name) for name in cls.__annotations__})
        context = click.get_current_context()
        if holding.evict:
            return holding
        needs = dict.fromkeys(("yes", "scheduler_name"), "--evict")
        if hold:
            # Without --evict, these choose a private copy of the cluster, in which nothing can be held.
            needs |= dict.fromkeys(("kubeconfig", "context"), "--evict, or no --hold")
        else:
            needs["ttl"] = "--hold or --evict"
        for name, needed in needs.items():
            if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
                raise click.UsageError(f"--{name.replace('_', '-')} needs {needed}.")
        return holding if hold else None

    def run(
        self,
        client: Client,
        manifests: list[ManifestText],
        options: dict[str, Any],
        show: Callable[[Screen, MakeRoomResponse], None] | None,
    ) -> MakeRoomResponse:
        """Plans, holds, prints the plan with `show` or else as JSON, and evicts. `options` are those of `make_room`."""
        kube = _kubernetes(client) if self.evict else None
        plan, held = self._plan_and_hold(client, manifests, options)
        # With JSON, standard output has nothing else.
        screen = Screen(stderr=show is None)
        if show:
            show(screen, plan)
        else:
            print_json(as_dict(plan) | {key: value for key, value in as_dict(held).items() if key in _HELD_FIELDS})
        if held.reservation_id:
            if kube:
                self._carry_out(kube, client, plan, held.reservation_id, screen)
            if show:
                _show_what_is_held(screen, client, held.reservation_id)
        return plan

    def _plan_and_hold(
        self, client: Client, manifests: list[ManifestText], options: dict[str, Any]
    ) -> tuple[MakeRoomResponse, ReserveResponse]:
        """The plan is held before it is shown, or on a busy cluster it would go stale while someone reads it."""
        demand = {name: value for name, value in options.items() if manifests and name not in _ONLY_FOR_PLANNING}
        attempts_left = _ATTEMPTS
        while (plan := client.make_room(manifests or None, **options)).verdict == VERDICT_POSSIBLE:
            try:
                return plan, client.reserve(manifests, plan=plan, ttl=self.ttl, owner=_OWNER, **demand)
            except FailedPrecondition:
                if not (attempts_left := attempts_left - 1):
                    raise
        return plan, ReserveResponse()

    def _carry_out(
        self, kube: Kubernetes, client: Client, plan: MakeRoomResponse, reservation_id: str, screen: Screen
    ) -> None:
        from moorage_kube.eviction.checks import Checks
        from moorage_kube.eviction.moves import Evictor

        evictor = Evictor(kube, client, reservation_id, self.ttl, screen.line)
        pending = [each.pod for each in plan.decisions if each.outcome == OUTCOME_PLACED and each.pod.uid]

        async def check() -> list[str]:
            async with kube:
                return await Checks(kube, reservation_id, self.scheduler_name).obstacles(plan.moves)

        async def evict() -> None:
            async with kube:
                await evictor.run(plan.moves, pending)

        try:
            _refuse_if_any(asyncio.run(check()))
            screen.line()
            if plan.moves and not self.yes:
                _ask(f"Evict {disturbed_pods.total(plan.moves)}?")
            asyncio.run(evict())
        except BaseException:
            _stop(client, reservation_id, evictor.has_evicted)
            raise
        screen.line("The plan is ", ("carried out", GOOD), ".")


def _kubernetes(client: Client) -> Kubernetes:
    require_kubernetes_extra()
    from moorage_kube.api.client import Kubernetes

    if not client.describe().mirror.enabled:
        raise FailedPrecondition("--evict needs a cluster that is mirrored; run `moorage sync`")
    given = click.get_current_context().params
    return Kubernetes(given["kubeconfig"], given["context"])


def _refuse_if_any(obstacles: Sequence[str]) -> None:
    if obstacles:
        error = FailedPrecondition(f"{pluralize(len(obstacles), 'pod')} of the plan cannot be moved:")
        for obstacle in obstacles[:_MAX_OBSTACLES_SHOWN]:
            error.add_note(f"  {obstacle}")
        raise error


def _ask(question: str) -> None:
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        click.echo(err=True)
    if answer.strip().lower() not in ("y", "yes"):
        raise FailedPrecondition("the answer was not yes" if answer else "no answer came; to go on without, give --yes")


def _stop(client: Client, reservation_id: str, has_evicted: bool) -> None:
    """A replacement may still be on its way, and without the plan it could go back to where its pod was."""
    screen = Screen(stderr=True)
    if has_evicted:
        screen.line("The rest of the plan is held until it expires. To free it now:")
        screen.table([], [[command_line("release", reservation_id, repeating=SERVER_OPTIONS)]], indent=2)
        return
    # A reservation that is not released expires.
    with suppress(MoorageError):
        client.release(reservation_id)
    screen.line("Nothing was evicted.")


def _show_what_is_held(screen: Screen, client: Client, reservation_id: str) -> None:
    for reservation in client.list_reservations(reservation_id=reservation_id):
        if reservation.holds and (until := format_expiry(reservation.expire_time)):
            screen.line()
            screen.line("Held as ", (reservation_id, BOLD), f" until {until}.")
