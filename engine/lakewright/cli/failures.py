"""A command that fails ends with a message and an exit status, and shows a traceback only on request."""

import atexit
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import typer

from lakewright.cli.terminal import note
from lakewright.clock import interrupted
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
        try:
            sys.stdout.flush()
        except OSError:
            # Output that cannot be written is discarded, or Python would fail on it again at exit, with its own status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_as_process(command: Callable[[], object]) -> None:
    """Run a command so that signals unwind it, and so that no thread outlives it."""
    status = 1

    # Exit handlers run last to first, so the others are done by then, and Python has joined the threads that it can.
    @atexit.register
    def end_process() -> None:
        # Python would now tear itself down. A thread of Arrow's or DuckDB's, or one that hangs on a store, aborts
        # the process if it calls into Python during that.
        logging.shutdown()  # Its own exit handler is older than this one, so it would never run.
        try:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
        except OSError:
            os._exit(status or 1)  # A command whose output is lost has not succeeded.
        os._exit(status)

    for number in stop_signals():
        signal.signal(number, _unwind)
    try:
        command()
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    status = 0


def stop_signals() -> list[signal.Signals]:
    """List the signals that stop a command. One that is ignored, as under nohup, stays ignored."""
    return [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]


def _unwind(number: int, frame: FrameType | None) -> None:
    """Run the `finally` blocks that release leases. A second termination kills at once."""
    interrupted.set()
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    signal.signal(number, signal.SIG_DFL)
    raise SystemExit(128 + number)
