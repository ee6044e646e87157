"""A command that fails ends with a message and an exit status, and shows a traceback only on request."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import typer

from lakewright.cli.terminal import note
from lakewright.errors import DataError, LakewrightError
from lakewright.text import printable


def describe(error: Exception) -> str:
    """Return the message for an error. Its only line breaks are those between our own lines."""
    if isinstance(error, LakewrightError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return printable(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    return printable(f"Unexpected {type(error).__name__}: {error}. `lakewright --debug COMMAND` shows where it arose.")


def report(context: typer.Context, error: Exception, table: str | None = None) -> None:
    if context.find_root().params["debug"]:
        note(*"".join(traceback.format_exception(error)).splitlines())
    first, *rest = describe(error).split("\n")
    note(f"Error in {table}: {first}" if table else f"Error: {first}", *rest)
    # Standard error that is not a terminal is as a rule a log.
    if sys.stderr.isatty() and (values := _values(error)):
        note(f"Values: {values}")


def _values(error: BaseException | None) -> str | None:
    if isinstance(error, DataError) and error.values:
        return error.values
    return _values(error.__cause__) if error else None


@contextmanager
def handled(context: typer.Context) -> Iterator[None]:
    """Turn any error of a command into a message and an exit status."""
    try:
        yield
        sys.stdout.flush()
    except (typer.TyperException, typer.Exit, typer.Abort):
        raise
    except BrokenPipeError:
        # The reader has had enough, as `head` does.
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except Exception as error:
        report(context, error)
        raise typer.Exit(1) from None
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written, or Python would fail on it again at exit, with its own status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def unwind_on_termination() -> None:
    """Let a termination run the `finally` blocks that release leases, as Ctrl-C does. A second one kills at once."""

    def unwind(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        raise SystemExit(128 + number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        # One that is ignored, as under nohup, stays ignored.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, unwind)
