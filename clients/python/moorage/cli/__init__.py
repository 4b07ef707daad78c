"""The `moorage` command. A command's module is imported only when it runs, so that start-up stays quick."""

import importlib

import click

# name: ("module:attribute" under moorage.cli, the line that `moorage --help` shows)
COMMANDS = {
    "serve": ("serve:serve", "Run a worker."),
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute = COMMANDS[cmd_name][0].split(":")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="moorage", message="moorage %(version)s")
def main() -> None:
    """Place Kubernetes pods and allocate their devices."""
