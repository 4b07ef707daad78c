"""Lists the fields of a Kubernetes release that Moorage would ignore in silence, refuse, or not know.

There is no table of fields here. Each field of the release's API schema is put into a manifest, and Moorage's own
readers show what they do with it. See docs/internals/kubernetes-releases.md.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from msgspec import Struct
from msgspec.structs import astuple

from moorage_server.manifests import Skipped, read_demand
from moorage_server.manifests.fields import Fields
from moorage_server.model.base import Json
from tools.api_schema import ABSENT, LIST, MAP, FieldPath, Schema, read_kinds, with_value


class Verdict(StrEnum):
    IGNORED = "ignored"
    """No reader names the field, and none objects to it."""
    REFUSED = "refused"
    """A reader reports the field, or one of its values, as something that Moorage cannot evaluate."""
    UNKNOWN = "unknown"
    """Moorage does not read this apiVersion of the kind."""
    SKIPPED = "skipped"
    """Moorage reads no version of the kind."""
    IRRELEVANT = "irrelevant"
    """A reader lists the field as known, and does not use it."""
    READ = "read"
    """The field changes what a reader returns, or the reader validates it."""


class Finding(NamedTuple):
    kind: str
    api_version: str
    path: FieldPath
    """Empty for the kind as a whole. For one value of an enum, the last step is "=" and the value."""
    verdict: Verdict
    description: str


class _Outcome(NamedTuple):
    """What the readers made of a manifest. The paths have no list indexes or map keys."""

    objects: list[object]
    problems: list[tuple[str, str]]
    """The path of each invalid or unsupported field, and what the reader said about it."""

    def problems_at(self, path: FieldPath) -> list[str]:
        name = _SUBSCRIPT.sub("", _spell(path))
        return [said for where, said in self.problems if where == name]


Kinds = Mapping[tuple[str, str], Schema]

_SAME_IN_EVERY_KIND = ("PodSpec", "ObjectMeta")
"""Each of these types has one reader, so its fields are listed only under Pod."""
_CONDITIONS = {"Pod": {"nodeName": "1"}, "ResourceSlice": {"perDeviceNodeSelection": True}}
"""What a spec must have before the reader looks at some other fields, such as the status of a pod."""
_WRONG_TYPE = 0.5
"""No field that Moorage reads takes a fraction, except a quantity."""
_SUBSCRIPT = re.compile(r"\[[^]]*\]|\.cpu\b")


def compare(kinds: Kinds) -> Iterator[Finding]:
    """A finding for each kind and, if Moorage reads it, for each of its fields. Parents come before their children."""
    for (kind, api_version), schema in sorted(kinds.items()):
        if kind.endswith("List"):
            continue
        header: Json = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "1", "namespace": "1"}}
        outcome = _read(header)
        verdict = Verdict.READ
        if outcome.problems_at(("apiVersion",)):
            verdict = Verdict.UNKNOWN
        elif any(isinstance(each, Skipped) for each in outcome.objects):
            verdict = Verdict.SKIPPED
        finding = Finding(kind, api_version, (), verdict, schema.description)
        yield finding
        if verdict is Verdict.READ:
            # Some fields are read only when they stand alone, such as a volume's source, and others only beside
            # another field. So each is tried in nearly empty manifests, and in one that has every field.
            bare = [header, header | {"spec": _CONDITIONS[kind]}] if kind in _CONDITIONS else [header]
            yield from _compare_fields(schema, finding, bare, schema.sample() | header)


def _compare_fields(schema: Schema, parent: Finding, bare: list[Json], full: Json) -> Iterator[Finding]:
    """The findings for everything inside `parent`, whose schema is given."""
    if schema.definition in _SAME_IN_EVERY_KIND and (parent.kind != "Pod" or len(parent.path) > 1):
        return
    for value in schema.body.get("enum", ()):
        # An empty value stands for a field that is not set.
        refused = value and all(_problems(each, parent.path, value) for each in (*bare, full))
        yield parent._replace(path=(*parent.path, f"={value}"), verdict=Verdict.REFUSED if refused else parent.verdict)
    for step, child in schema.children().items():
        path = (*parent.path, step)
        if path not in (("apiVersion",), ("kind",)):
            inherits = step in (LIST, MAP) or parent.verdict is Verdict.REFUSED
            verdict = parent.verdict if inherits else _verdict(child, path, bare, full)
            finding = parent._replace(path=path, verdict=verdict, description=child.description)
            yield finding
            yield from _compare_fields(child, finding, bare, full)


def _verdict(schema: Schema, path: FieldPath, bare: list[Json], full: Json) -> Verdict:
    sample = schema.sample()
    if all(_refuses(manifest, path, schema) for manifest in bare):
        return Verdict.REFUSED
    values = (sample, _WRONG_TYPE, *schema.body.get("enum", [False] if sample is True else []))
    for manifest in (*bare, full):
        absent = _read(with_value(manifest, path, ABSENT))
        if any(_read(with_value(manifest, path, value)) != absent for value in values):
            return Verdict.READ
    if _is_in_refused_parent(bare[0], full, path, sample):
        return Verdict.REFUSED
    # A reader that accepts the field, but objects to a misspelling of it, must have it in a list.
    misspelt = (*path[:-1], path[-1].upper())
    return Verdict.IRRELEVANT if any(_problems(each, misspelt, sample) for each in bare) else Verdict.IGNORED


def _refuses(manifest: Json, path: FieldPath, schema: Schema) -> bool:
    """Whether a reader objects to the field itself, and so says the same whatever its value is."""
    said = _problems(manifest, path, schema.sample())
    if not said or said == _problems(manifest, path, ABSENT):
        return False
    # Many fields that take one of a few words have no enum in the schema, but their description quotes the words.
    words = re.findall(r'"(\w+)"', schema.description)
    return all(_problems(manifest, path, value) == said for value in (_WRONG_TYPE, *words))


def _is_in_refused_parent(bare: Json, full: Json, path: FieldPath, sample: Any) -> bool:
    """Whether a reader objects to a parent that has only this field, just as it does to one that has all its fields."""
    alone, with_all = _read(with_value(bare, path, sample)), _read(full)
    for parent in (path[:length] for length in range(1, len(path)) if path[length - 1] not in (LIST, MAP)):
        said = alone.problems_at(parent)
        if said and said == with_all.problems_at(parent) != _problems(bare, parent, ABSENT):
            return True
    return False


def _problems(manifest: Json, path: FieldPath, value: Any) -> list[str]:
    return _read(with_value(manifest, path, value)).problems_at(path)


def _read(manifest: Json) -> _Outcome:
    """Read a manifest, noting each problem and carrying on, as the readers do for stored objects.

    That way a sample needs only the right types, and not valid values.
    """
    outcome = _Outcome([], [])

    def note(fields: Fields, key: object, problem: str = "", fix: str = "") -> None:
        outcome.problems.append((_SUBSCRIPT.sub("", fields.path(key)), problem))

    with patch.multiple(Fields, refuse=note, report_unsupported=note, problem_count=lambda _: len(outcome.problems)):
        try:
            found = read_demand([manifest])
        except Exception as error:  # Workloads are never stored, so their readers may fail after a problem.
            outcome.objects.append(repr(error))
        else:
            outcome.objects.extend(each if isinstance(each, Skipped) else _without_bytes(each) for each in found)
    return outcome


def _without_bytes(value: object) -> object:
    """A typed object without its encoded copies of the manifest, which have every field, whether read or not."""
    if isinstance(value, Struct):
        value = astuple(value)
    if isinstance(value, tuple):
        return [_without_bytes(part) for part in value]
    return None if isinstance(value, bytes) else value


def _spell(path: FieldPath) -> str:
    return "".join(step if step[0] in "[=" else f".{step}" for step in path).lstrip(".")


def new_since(findings: list[Finding], old: Kinds) -> list[Finding]:
    """The findings about what the older schema lacks. A field is not new if any older version of its kind has it."""
    read = {each.kind for each in findings if each.path}
    known: set[tuple[str, FieldPath]] = set()
    for (kind, _), root in old.items():
        for path, schema in root.walk() if kind in read else ():
            known.add((kind, path))
            known.update((kind, (*path, f"={value}")) for value in schema.body.get("enum", ()))
    return [
        each
        for each in findings
        if ((each.kind, each.path) not in known if each.path else (each.kind, each.api_version) not in old)
    ]


def report(findings: list[Finding], shown: list[Verdict], describe: bool) -> Iterator[str]:
    """A line for each field, with all the versions that agree. A field stands for those inside it that agree too."""
    verdicts = {(each.kind, each.api_version, each.path): each.verdict for each in findings}
    versions: dict[tuple[Verdict, str, str], list[Finding]] = {}
    for each in findings:
        parent = verdicts.get((each.kind, each.api_version, each.path[:-1])) if each.path else None
        inside_listed = parent is each.verdict is not Verdict.READ
        if each.verdict in shown and not inside_listed and each.path[-1:] not in ((LIST,), (MAP,)):
            versions.setdefault((each.verdict, each.kind, _spell(each.path)), []).append(each)
    for (verdict, kind, path), group in sorted(versions.items()):
        names = ", ".join(each.api_version.rpartition("/")[2] for each in group)
        yield f"{verdict:<10} {kind} ({names}) {path}".rstrip()
        if describe and group[0].description:
            yield f"{'':<10} {' '.join(group[0].description.split())}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.compare_schema", description=__doc__.splitlines()[0])
    parser.add_argument("schema", nargs="+", type=Path, help="the release's OpenAPI v2 file, or its v3 files")
    parser.add_argument("--since", nargs="+", type=Path, help="an older release's files: list only what they lack")
    parser.add_argument("--all", action="store_true", help="also list what is read, irrelevant or skipped")
    parser.add_argument("--describe", action="store_true", help="add Kubernetes' description of each field")
    arguments = parser.parse_args()
    try:
        kinds, old = read_kinds(arguments.schema), read_kinds(arguments.since or ())
    except ValueError as error:
        parser.error(str(error))
    shown = list(Verdict) if arguments.all else [Verdict.IGNORED, Verdict.REFUSED, Verdict.UNKNOWN]
    if old:
        # Most kinds have nothing to do with placement, but a new one may.
        shown.append(Verdict.SKIPPED)
    for line in report(new_since(list(compare(kinds)), old), shown, arguments.describe):
        print(line)


if __name__ == "__main__":
    main()
