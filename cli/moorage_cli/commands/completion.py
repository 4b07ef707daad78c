"""`moorage completion`, which prints click's tab-completion script for bash, zsh or fish."""

import click
from click.shell_completion import BashComplete, FishComplete, ShellComplete, ZshComplete

_SHELLS: dict[str, type[ShellComplete]] = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
      source <(moorage completion bash)
      source <(moorage completion zsh)
      moorage completion fish | source
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "moorage", "_MOORAGE_COMPLETE").source())
