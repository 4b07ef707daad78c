"""`moorage check`, `export` and `import`, which open a store themselves and need no worker."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import click
import msgspec

from moorage_cli.exits import Exit
from moorage_cli.options import NAME, Decorator, combined, output_option
from moorage_cli.output.screen import BAD, DOUBTFUL, GOOD, STRONG, Screen, print_json
from moorage_cli.output.text import safe
from moorage_server.admin import transfer as moving
from moorage_server.admin.audit import audit
from moorage_server.admin.export_file import Records, read_export, write_export
from moorage_server.admin.findings import Report
from moorage_server.model.call_errors import NotFound, PreconditionFailed
from moorage_server.model.errors import InvalidInput
from moorage_store import BadStoreUrl, Store, StoreError, StoreOptions, Unavailable, UnknownFormat, open_store
from moorage_store.urls import MEMORY, SqliteUrl, parse_url

_FAULTS_FOUND = 1
_EXITS: tuple[tuple[type[Exception], Exit], ...] = (
    (BadStoreUrl, Exit.BAD_INPUT),
    (InvalidInput, Exit.BAD_INPUT),
    (NotFound, Exit.BAD_INPUT),
    (Unavailable, Exit.UNREACHABLE),
    (PreconditionFailed, Exit.FAILED_PRECONDITION),
    (UnknownFormat, Exit.FAILED_PRECONDITION),
    (StoreError, Exit.FAULT),
)


def _password_option(owner: str, whose: str) -> Decorator:
    variable = f"MOORAGE_{owner.upper()}_PASSWORD"

    def read(_context: click.Context, _option: click.Parameter, file: IO[str] | None) -> str | None:
        return (file.read().rstrip("\r\n") if file else os.environ.get(variable)) or None

    return click.option(
        f"--{owner}-password-file",
        f"{owner}_password",
        type=click.File(encoding="utf-8-sig", errors="replace"),
        envvar=f"{variable}_FILE",
        callback=read,
        help=f"Holds {whose} password. Without it: ${variable}.",
    )


_store_options = combined(
    click.option(
        "--store", "url", required=True, envvar="MOORAGE_STORE", show_envvar=True, metavar="URL", help="As for serve."
    ),
    click.option("--cluster", "named", type=NAME, multiple=True, help="Only this cluster. Repeatable."),
    _password_option("store", "Redis's"),
    _password_option("sentinel", "the Sentinels'"),
)


@click.command()
@_store_options
@output_option
def check(named: tuple[str, ...], as_json: bool, **access: Any) -> None:
    """Audit a store from its raw records. Exits with 1 if it finds a fault.

    It only reads, so workers may keep running.
    """
    with _opened(**access) as store:
        reports = [audit(store, name) for name in moving.chosen_clusters(store.clusters(), named, "the store")]
    if as_json:
        print_json({"clusters": msgspec.to_builtins(reports)})
    else:
        _show(reports)
    if any(report.faults for report in reports):
        sys.exit(_FAULTS_FOUND)


@click.command()
@_store_options
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
def export(named: tuple[str, ...], file: str, **access: Any) -> None:
    """Write a store's clusters to FILE, or to standard output with -.

    To move a store, stop its workers first: what they promise after the export is not in it.
    """
    notes = Screen(stderr=True)
    with _opened(**access) as store:

        def load(name: str) -> tuple[str, Records]:
            records = moving.records_of(store, name)
            notes.line(f"{name}: {len(records):,} records")
            return name, records

        names = moving.chosen_clusters(store.clusters(), named, "the store")
        with _replacing(file) as output:
            write_export(output, map(load, names))


@click.command("import")
@_store_options
@click.argument("file", type=click.File("rb"))
def import_(named: tuple[str, ...], file: IO[bytes], **access: Any) -> None:
    """Put the clusters of an export into a store, where they must be empty. FILE may be - for standard input."""
    with _refusals():
        found = read_export(file)
        clusters = {name: found[name] for name in moving.chosen_clusters(found, named, "the export") if name in found}
    with _opened(**access, create=True) as store:
        for name in moving.import_clusters(store, clusters):
            Screen().line(f"{name}: imported {len(clusters[name]):,} records")


def _show(reports: list[Report]) -> None:
    screen = Screen()
    if not reports:
        screen.line("The store has no clusters.")
    for report in reports:
        verdict = (f"faults: {len(report.faults):,}", BAD) if report.faults else ("sound", GOOD)
        screen.line((report.cluster, STRONG), f": {report.records:,} records at revision {report.revision}; ", verdict)
        rows = [
            (label, finding.kind.value, finding.subject, finding.message)
            for label, findings in ((("fault", BAD), report.faults), (("note", DOUBTFUL), report.notes))
            for finding in findings
        ]
        screen.table((), rows, indent=2)


@contextmanager
def _opened(
    url: str, store_password: str | None, sentinel_password: str | None, create: bool = False
) -> Iterator[Store]:
    with _refusals():
        parsed = parse_url(url)
        if isinstance(parsed, SqliteUrl) and parsed.path == MEMORY:
            raise BadStoreUrl("a store in memory belongs to one process; name a SQLite file or a Redis")
        # Opening would create it, and a mistyped name would pass for a sound, empty store.
        if isinstance(parsed, SqliteUrl) and not create and not os.path.isfile(parsed.path):
            raise BadStoreUrl(f"there is no file {parsed.path!r}; an absolute path takes four slashes after sqlite:")
        options = StoreOptions(password=store_password, sentinel_password=sentinel_password)
        with closing(open_store(url, options=options)) as store:
            yield store


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except tuple(kind for kind, _ in _EXITS) as error:
        click.echo(safe(f"Error: {error}"), err=True)
        sys.exit(next(code for kind, code in _EXITS if isinstance(error, kind)))


@contextmanager
def _replacing(name: str) -> Iterator[IO[bytes]]:
    """A file is replaced only by a whole export, which only its owner can read."""
    if name == "-":
        yield sys.stdout.buffer
        return
    path = Path(name)
    if path.exists() and not path.is_file():
        with path.open("wb") as pipe:
            yield pipe
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise InvalidInput("FILE", f"there is no folder {str(path.parent)!r}", "create it first")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".moorage-") as folder:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
