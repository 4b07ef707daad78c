"""The click options and parameter types that several commands share: durations, pod names, `-f` and `-o`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from moorage._manifests import ManifestText, decode, read_manifests
from moorage.v1.common_pb2 import ObjectRef, Position

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

GIVEN_PATHS = "moorage.paths"
"""The key in click's `meta` of the paths as they were typed, by the name of their option."""

_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def combine_options(*decorators: Decorator) -> Decorator:
    """One decorator that applies several, as if they were written above the command in this order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class ParsedType(click.ParamType):  # type: ignore[type-arg]  # Older releases of click take no type argument.
    """A click parameter type made from a function, `parse`, which returns None for a value that is not valid."""

    def __init__(self, name: str, parse: Callable[[str], object], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        # Python turns argument bytes that are not UTF-8 into surrogates, which protobuf cannot encode.
        parsed = self._parse(value) if value.isprintable() else None
        if parsed is None:
            self.fail(f"{value!r} is not valid; write {self._example}", param, ctx)
        return parsed


def _parse_duration(text: str) -> float | None:
    """The seconds in a duration such as "1h30m". A bare number means seconds."""
    if text[-1:].isdigit() and not any(character.isalpha() for character in text):
        text += "s"
    # Whatever is left after removing every part, such as "1h" or "1.5s", is not a duration.
    if not text or _DURATION_PART.sub("", text):
        return None
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(text))


def _parse_position(text: str) -> Position | None:
    """A position identifies a commit in the store by its revision number and its random id (its "history")."""
    match = re.fullmatch(r"([0-9]{1,19})@(.*)", text)
    return Position(revision=int(match[1]), history=match[2]) if match else None


def _parse_listen_address(text: str) -> tuple[str, int] | None:
    """The host and the port. An IPv6 address is in brackets, and no host means every address of this machine."""
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):([0-9]{1,5})", text, re.ASCII)
    return (match[1] or match[2], int(match[3])) if match and int(match[3]) <= 65535 else None


def split_commas(values: tuple[str, ...]) -> list[str]:
    """The names given to an option that can be repeated and also takes comma-separated lists."""
    return [name.strip() for value in values for name in value.split(",")]


def parse_pod(text: str) -> ObjectRef | None:
    match = re.fullmatch(r"(?:([^/]+)/)?([^/]+)", text)
    return ObjectRef(kind="Pod", namespace=match[1], name=match[2]) if match else None


DURATION = ParsedType("duration", _parse_duration, "a duration such as 30s, 5m or 1h30m")
POSITION = ParsedType("revision@history", _parse_position, "REVISION@HISTORY, as `moorage snapshot` prints it")
LISTEN_ADDRESS = ParsedType("host:port", _parse_listen_address, "HOST:PORT, such as 127.0.0.1:9090 or :9090")
POD = ParsedType("[namespace/]name", parse_pod, "NAMESPACE/NAME, or NAME alone")
TEXT = ParsedType("text", str, "printable text")
NAME = ParsedType("name", lambda text: text or None, "a name that is not empty")
COUNT = ParsedType("n", lambda text: int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None, "a whole number")


class _PathType(click.ParamType):  # type: ignore[type-arg]
    """Adds only shell completion. `_read_files` checks and reads the paths."""

    name = "path"

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def _read_files(ctx: click.Context, option: click.Parameter, names: tuple[str, ...]) -> list[ManifestText]:
    if ctx.resilient_parsing:  # The shell is completing a word.
        return []
    ctx.meta.setdefault(GIVEN_PATHS, {})[option.name] = names
    texts = []
    for name in names:
        if not name:
            raise click.BadParameter("the path is empty")
        if name != "-":
            texts += read_manifests(Path(name))
        elif ctx.meta.get("moorage.stdin"):
            raise click.BadParameter("standard input can be read only once")
        else:
            ctx.meta["moorage.stdin"] = True
            texts.append(decode(sys.stdin.buffer.read(), "standard input"))
    # A failed `kubectl get > file` leaves an empty file. The commands refuse it if it is their only one.
    for text in texts if len(texts) > 1 else ():
        if not text or text.isspace():
            # Imported late, because `moorage serve` uses this module and starts sooner without rich.
            from moorage_cli.output.screen import WARNING, Screen

            Screen(stderr=True).line((f"Warning: {text.name} is empty.", WARNING))
    return texts


def files_option(*names: str, help: str, required: bool = False) -> Decorator:
    """A repeatable option that takes files, folders or `-`, and passes their contents to the command as texts."""
    help = f"{help}: a file, a folder, or - for standard input. Repeatable."
    return click.option(*names, type=_PathType(), multiple=True, required=required, callback=_read_files, help=help)


output_option = click.option(
    "-o",
    "--output",
    "as_json",
    type=click.Choice(["table", "json"]),
    default="table",
    callback=lambda _context, _option, value: value == "json",
    help="A table for people, or JSON for programs.",
)
