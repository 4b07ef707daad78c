"""Options and value types that several commands share."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from moorage._manifests import Source, decode, sources
from moorage.v1.common_pb2 import ObjectRef, Position

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def combined(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Parsed(click.ParamType):  # type: ignore[type-arg]  # Older releases of click take no type argument.
    """A value that `parse` reads, or refuses with None."""

    def __init__(self, name: str, parse: Callable[[str], object], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        # Bytes that are not UTF-8 arrive as surrogates, which no request can carry.
        parsed = self._parse(value) if value.isprintable() else None
        if parsed is None:
            self.fail(f"{value!r} is not valid; write {self._example}", param, ctx)
        return parsed


def _duration(text: str) -> float | None:
    text += "s" if text[-1:].isdigit() and not any(each.isalpha() for each in text) else ""
    if not text or _DURATION_PART.sub("", text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def _position(text: str) -> Position | None:
    match = re.fullmatch(r"([0-9]{1,19})@(.*)", text)
    return Position(revision=int(match[1]), history=match[2]) if match else None


def parse_pod(text: str) -> ObjectRef | None:
    match = re.fullmatch(r"(?:([^/]+)/)?([^/]+)", text)
    return ObjectRef(kind="Pod", namespace=match[1], name=match[2]) if match else None


DURATION = Parsed("duration", _duration, "a duration such as 30s, 5m or 1h30m")
POSITION = Parsed("revision@history", _position, "REVISION@HISTORY, as `moorage snapshot` prints it")
POD = Parsed("[namespace/]name", parse_pod, "NAMESPACE/NAME, or NAME alone")
TEXT = Parsed("text", str, "printable text")
NAME = Parsed("name", lambda text: text or None, "a name that is not empty")
COUNT = Parsed("n", lambda text: int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None, "a whole number")


class _Files(click.ParamType):  # type: ignore[type-arg]
    name = "path"

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def _read_files(ctx: click.Context, _: click.Parameter, names: tuple[str, ...]) -> list[Source]:
    if ctx.resilient_parsing:
        return []
    texts = []
    for name in names:
        if not name:
            raise click.BadParameter("the path is empty")
        if name != "-":
            texts += sources(Path(name))
        elif ctx.meta.get("moorage.stdin"):
            raise click.BadParameter("standard input can be read only once")
        else:
            ctx.meta["moorage.stdin"] = True
            texts.append(decode(sys.stdin.buffer.read(), "standard input"))
    return texts


def files_option(*names: str, help: str, required: bool = False) -> Decorator:
    """Gives the command the texts of files, folders and `-`."""
    help = f"{help}: a file, a folder, or - for standard input. Repeatable."
    return click.option(*names, type=_Files(), multiple=True, required=required, callback=_read_files, help=help)


output_option = click.option(
    "-o",
    "--output",
    "as_json",
    type=click.Choice(["table", "json"]),
    default="table",
    callback=lambda _context, _option, value: value == "json",
    help="A table for people, or JSON for programs.",
)
