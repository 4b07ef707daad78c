"""`moorage check`, `export` and `import`. They open the store (Redis or SQLite) directly, and need no server.

A store holds the state of each cluster as records: keys with encoded values. Workers are the Moorage server processes
that normally read and write it.
"""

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
from moorage_cli.options import NAME, Decorator, combine_options, output_option
from moorage_cli.output.screen import BAD, BOLD, GOOD, WARNING, Screen, print_json
from moorage_cli.output.text import escape_unprintable
from moorage_server.admin import (
    InvalidInput,
    NotFoundError,
    PreconditionFailed,
    Records,
    Report,
    audit,
    chosen_clusters,
    import_clusters,
    read_export,
    records_of,
    write_export,
)
from moorage_store import BadStoreUrl, Store, StoreError, StoreOptions, StoreUnavailable, UnknownFormat, open_store
from moorage_store.urls import MEMORY, SqliteUrl, parse_url

_EXIT_FAULTS_FOUND = 1
# The first match counts, so the base class StoreError comes last.
_EXIT_BY_ERROR: tuple[tuple[type[Exception], Exit], ...] = (
    (BadStoreUrl, Exit.BAD_INPUT),
    (InvalidInput, Exit.BAD_INPUT),
    (NotFoundError, Exit.BAD_INPUT),
    (StoreUnavailable, Exit.UNREACHABLE),
    (PreconditionFailed, Exit.FAILED_PRECONDITION),
    (UnknownFormat, Exit.FAILED_PRECONDITION),
    (StoreError, Exit.FAULT),
)


def _password_option(service: str, whose: str) -> Decorator:
    """The option --SERVICE-password-file. The command gets the password itself, from the file or the environment."""
    variable = f"MOORAGE_{service.upper()}_PASSWORD"

    def read(_context: click.Context, _option: click.Parameter, file: IO[str] | None) -> str | None:
        return (file.read().rstrip("\r\n") if file else os.environ.get(variable)) or None

    return click.option(
        f"--{service}-password-file",
        f"{service}_password",
        type=click.File(encoding="utf-8-sig", errors="replace"),
        envvar=f"{variable}_FILE",
        callback=read,
        help=f"A file with {whose} password. Without it: ${variable}.",
    )


_store_options = combine_options(
    click.option(
        "--store",
        "url",
        required=True,
        envvar="MOORAGE_STORE",
        show_envvar=True,
        metavar="URL",
        help="The same URL as for `moorage serve`.",
    ),
    click.option("--cluster", "cluster_names", type=NAME, multiple=True, help="Only this cluster. Repeatable."),
    _password_option("store", "Redis's"),
    _password_option("sentinel", "the Sentinels'"),
)


@click.command()
@_store_options
@output_option
def check(cluster_names: tuple[str, ...], as_json: bool, **store_access: Any) -> None:
    """Audit a store from its raw records. Exits with 1 if it finds a fault.

    It only reads, so workers may keep running.
    """
    with _open_store(**store_access) as store:
        reports = [audit(store, name) for name in chosen_clusters(store.clusters(), cluster_names, "the store")]
    if as_json:
        print_json({"clusters": msgspec.to_builtins(reports)})
    else:
        _show_reports(reports)
    if any(report.faults for report in reports):
        sys.exit(_EXIT_FAULTS_FOUND)


@click.command()
@_store_options
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
def export(cluster_names: tuple[str, ...], file: str, **store_access: Any) -> None:
    """Write a store's clusters to FILE, or to standard output with -.

    To move a store, stop its workers first. Reservations that they make after the export are not in it.
    """
    stderr = Screen(stderr=True)
    with _open_store(**store_access) as store:

        def load(name: str) -> tuple[str, Records]:
            records = records_of(store, name)
            stderr.line(f"{name}: {len(records):,} records")
            return name, records

        names = chosen_clusters(store.clusters(), cluster_names, "the store")
        with _atomic_output(file) as output:
            write_export(output, map(load, names))


@click.command("import")
@_store_options
@click.argument("file", type=click.File("rb"))
def import_(cluster_names: tuple[str, ...], file: IO[bytes], **store_access: Any) -> None:
    """Put the clusters of an export into a store, where they must be empty. FILE may be - for standard input."""
    with _exit_on_store_error():
        exported = read_export(file)
        clusters = {
            name: exported[name] for name in chosen_clusters(exported, cluster_names, "the export") if name in exported
        }
    with _open_store(**store_access, create=True) as store:
        for name in import_clusters(store, clusters):
            Screen().line(f"{name}: imported {len(clusters[name]):,} records")


def _show_reports(reports: list[Report]) -> None:
    screen = Screen()
    if not reports:
        screen.line("The store has no clusters.")
    for report in reports:
        verdict = (f"faults: {len(report.faults):,}", BAD) if report.faults else ("sound", GOOD)
        screen.line((report.cluster, BOLD), f": {report.records:,} records at revision {report.revision}; ", verdict)
        rows = [
            (label, finding.kind.value, finding.subject, finding.message)
            for label, findings in ((("fault", BAD), report.faults), (("note", WARNING), report.notes))
            for finding in findings
        ]
        screen.table((), rows, indent=2)


@contextmanager
def _open_store(
    url: str, store_password: str | None, sentinel_password: str | None, create: bool = False
) -> Iterator[Store]:
    with _exit_on_store_error():
        parsed = parse_url(url)
        if isinstance(parsed, SqliteUrl) and parsed.path == MEMORY:
            raise BadStoreUrl("a store in memory belongs to one process; name a SQLite file or a Redis")
        # Opening a missing file would create it, so a mistyped name would look like a healthy, empty store.
        if isinstance(parsed, SqliteUrl) and not create and not os.path.isfile(parsed.path):
            raise BadStoreUrl(f"there is no file {parsed.path!r}; an absolute path takes four slashes after sqlite:")
        options = StoreOptions(password=store_password, sentinel_password=sentinel_password)
        with closing(open_store(url, options=options)) as store:
            yield store


@contextmanager
def _exit_on_store_error() -> Iterator[None]:
    try:
        yield
    except tuple(error_class for error_class, _ in _EXIT_BY_ERROR) as error:
        click.echo(escape_unprintable(f"Error: {error}"), err=True)
        sys.exit(next(code for error_class, code in _EXIT_BY_ERROR if isinstance(error, error_class)))


@contextmanager
def _atomic_output(name: str) -> Iterator[IO[bytes]]:
    """Opens the export's destination. A file is replaced only by a complete export, readable only by its owner."""
    if name == "-":
        yield sys.stdout.buffer
        return
    path = Path(name)
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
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
