"""Writes commands for the user to run next, about the same cluster as the command that is running."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator

import click
from click.core import ParameterSource

from moorage_cli.options import GIVEN_PATHS

SERVER_OPTIONS = frozenset(
    {"server", "cluster", "timeout", "token_file"}
    | {"tls", "tls_ca", "tls_client_cert", "tls_client_key", "tls_server_name"}
)
_SOURCE_OPTIONS = SERVER_OPTIONS | {"cluster_file", "live", "enforce_queues", "kubeconfig", "context"}


def command_line(*words: str, repeating: Collection[str] = _SOURCE_OPTIONS) -> str:
    """`moorage`, these words and the options that say where the cluster is, quoted for a POSIX shell.

    Settings in the environment are left there.
    """
    return " ".join(map(_quoted, ("moorage", *words, *typed_options(repeating))))


def typed_options(names: Collection[str]) -> Iterator[str]:
    """The words that repeat those of the running command's options that were typed, by their parameters' names."""
    context = click.get_current_context()
    for option in context.command.params:
        name, flag = option.name or "", option.opts[0]
        if name not in names or context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            continue
        value = context.meta.get(GIVEN_PATHS, {}).get(name, context.params[name])
        if value is True:
            yield flag
        elif isinstance(value, float):
            yield from (flag, f"{value:f}".rstrip("0").rstrip(".") + "s")
        else:
            yield from (
                word for each in (value if isinstance(value, tuple) else (value,)) for word in (flag, str(each))
            )


def reads_standard_input() -> bool:
    """Whether a repeated option does, so that the command line alone is not enough."""
    return any("-" in paths for paths in click.get_current_context().meta.get(GIVEN_PATHS, {}).values())


def _quoted(word: str) -> str:
    """A word that a terminal cannot show is written as its bytes, in the $'...' form."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
