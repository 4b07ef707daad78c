"""The command's exit codes, and the handler that turns an exception into an error message and an exit code."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from moorage import MoorageError
from moorage_cli.output.text import escape_unprintable


class Exit(IntEnum):
    """Scripts rely on these numbers. UNDECIDED means that the server could say neither "fits" nor "does not fit"."""

    DONE = 0
    DOES_NOT_FIT = 1
    BAD_INPUT = 2
    UNDECIDED = 3
    FAILED_PRECONDITION = 4
    UNREACHABLE = 5
    DENIED = 6
    FAULT = 7
    INTERRUPTED = 130
    BROKEN_PIPE = 141


_EXIT_BY_GRPC_STATUS = {
    "INVALID_ARGUMENT": Exit.BAD_INPUT,
    "NOT_FOUND": Exit.BAD_INPUT,
    "ABORTED": Exit.UNDECIDED,
    "FAILED_PRECONDITION": Exit.FAILED_PRECONDITION,
    "OUT_OF_RANGE": Exit.FAILED_PRECONDITION,
    "UNAVAILABLE": Exit.UNREACHABLE,
    "DEADLINE_EXCEEDED": Exit.UNREACHABLE,
    "UNAUTHENTICATED": Exit.DENIED,
    "PERMISSION_DENIED": Exit.DENIED,
}


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Wraps every subcommand. Without it, most failures would exit with 1, which here means "does not fit"."""
    try:
        yield
        sys.stdout.flush()
    except MoorageError as error:
        for line in (f"Error: {error}", *getattr(error, "__notes__", ())):
            click.echo(escape_unprintable(line), err=True)
        sys.exit(_EXIT_BY_GRPC_STATUS.get(error.status, Exit.FAULT))
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except BrokenPipeError:
        # Python flushes standard output once more at exit, which would fail again and print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(Exit.BROKEN_PIPE)
    except OSError as error:
        click.echo(escape_unprintable(f"Error: {error}"), err=True)
        sys.exit(Exit.FAULT)
    except (click.ClickException, click.exceptions.Exit, click.Abort):
        raise
    except Exception:
        click.echo("\n".join(map(escape_unprintable, traceback.format_exc().splitlines())), err=True)
        sys.exit(Exit.FAULT)
