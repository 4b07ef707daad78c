"""The `moorage` command. A subcommand's module is imported only when it runs, so that start-up stays quick.

- `commands/` has the subcommands, and `COMMANDS` below lists them.
- `connection` adds the server options to a command and passes it a client. `options` has the other shared options.
- `object_names` reads kinds and names from the command line, and `manifest_files` reads the objects in files.
- `output/` prints tables, explanations and JSON. `report/` builds the HTML page of `moorage report`.
- `gpus` turns a snapshot's devices into physical GPUs, for `moorage top` and `moorage report`. `gpu_use` adds
  up who uses them.
- `exits` defines the exit codes and maps errors to them. `answer_exit_codes` does so for the server's answers.
"""

import difflib
import importlib
import os
from typing import Any

import click
from click.shell_completion import CompletionItem

from moorage_cli.exits import exit_on_error

# name: ("module:attribute" under moorage_cli.commands, the line that `moorage --help` shows)
COMMANDS = {
    "why": ("why:why", "Explain why a pod is pending."),
    "allocate": ("reserve:allocate", "Say where pods would go, and change nothing."),
    "reserve": ("reserve:reserve", "Place pods and reserve what they need."),
    "confirm": ("leases:confirm", "Mark a reservation's pods as bound."),
    "release": ("leases:release", "Free what a reservation holds."),
    "renew": ("leases:renew", "Extend a reservation's lease."),
    "reservations": ("leases:reservations", "List the active reservations."),
    "scale-up": ("scale_up:scale_up", "Say which nodes to add for pods that do not fit."),
    "drain": ("drain:drain", "Say whether nodes can be drained, and where their pods would move."),
    "preempt": ("preempt:preempt", "Find the least disruptive victims for a pod or a gang."),
    "make-room": ("make_room:make_room", "Find the moves that let a pod or a gang fit, or that empty nodes."),
    "headroom": ("headroom:headroom", "Count how many more pods fit, and the free GPUs that no pod can use."),
    "apply": ("objects:apply", "Create or replace Kubernetes objects."),
    "delete": ("objects:delete", "Delete objects."),
    "get": ("objects:get", "List stored objects of a kind."),
    "snapshot": ("snapshot:snapshot", "Show nodes, pods, claims, holds and devices."),
    "queues": ("queues:queues", "Show the queues' quota and use, and the workloads that wait."),
    "top": ("top:top", "Show nodes, GPUs and holds, live."),
    "report": ("report:report", "Write an HTML page that maps every GPU."),
    "watch": ("watch:watch", "Print changes as they are committed."),
    "configure": ("settings:configure", "Show or change a cluster's settings."),
    "clusters": ("settings:clusters", "List the clusters."),
    "serve": ("serve:serve", "Run a server."),
    "sync": ("live:sync", "Mirror a live Kubernetes cluster."),
    "schedule": ("live:schedule", "Schedule a live cluster's pods."),
    "webhook": ("webhook:webhook", "Reserve what other schedulers give out, as an admission webhook."),
    "check": ("admin:check", "Audit a store from its raw records."),
    "export": ("admin:export", "Write a store's clusters to a file."),
    "import": ("admin:import_", "Put exported clusters into a store."),
    "completion": ("completion:completion", "Print a shell's completion script."),
}


class LazyGroup(click.Group):
    """A click group that lists and completes its subcommands from `COMMANDS`, without importing them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing or cmd_name.startswith("-"):
                return None
            close = difflib.get_close_matches(cmd_name, COMMANDS, n=1)
            ctx.fail(f"No such command {cmd_name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        module, attribute = COMMANDS[cmd_name][0].split(":")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.commands.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(name, help=line) for name, (_, line) in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        # By default gRPC logs every failed TLS handshake, which only repeats the command's own error.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        with exit_on_error():
            return super().invoke(ctx)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="moorage", message="moorage %(version)s")
def main() -> None:
    """Place Kubernetes pods and allocate their devices.

    Options such as --server go after the command's name. To try it with no server:

    \b
      moorage why --cluster-file dump.yaml NAMESPACE/POD
    """
