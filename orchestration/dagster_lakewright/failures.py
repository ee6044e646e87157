"""An error reaches Dagster and the pager with its cause, and with no secret."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import dagster as dg

from lakewright.errors import LakewrightError

if TYPE_CHECKING:
    from lakewright.project import Project

Context = dg.OpExecutionContext | dg.AssetExecutionContext | dg.AssetCheckExecutionContext

ALERTED = "alerted"  # in the metadata of a failure that needs no other alert


def safe_message(error: Exception) -> str:
    """Only our own messages are known to hold no secret. Of any other error, say what it is and where it arose."""
    if isinstance(error, LakewrightError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    places = traceback.extract_tb(error.__traceback__)[::-1][:5]
    return f"Unexpected {type(error).__name__}" + "".join(f", from {each.filename}:{each.lineno}" for each in places)


@contextmanager
def errors_as_failures() -> Iterator[None]:
    """Raise any error as a Dagster failure that has only its safe message, and no chain."""
    try:
        yield
    except (dg.Failure, dg.RetryRequested):
        raise
    except Exception as error:
        raise dg.Failure(safe_message(error), metadata={"error": type(error).__name__}) from None


def job_label(run: dg.DagsterRun) -> str:
    """Return the name that alerts give the run's job."""
    return "materialize" if run.job_name.startswith("__") else run.job_name


def open_alert(context: Context, project: "Project", table: str, error: Exception) -> bool:
    """Open the table's alert. Return False if the control database is down: the sensor then reports the run."""
    try:
        project.monitor.run_failed(job_label(context.run), safe_message(error), run_id=context.run.run_id, table=table)
    except LakewrightError:
        return False
    return True


def clear_alerts(context: Context, project: "Project", *tables: str) -> None:
    with suppress(LakewrightError):
        project.monitor.run_succeeded(job_label(context.run), tables)


def alerted_failure(context: Context, project: "Project", table: str, error: Exception) -> dg.Failure:
    """Open the alert of this job's work on the table, and give the failure to raise."""
    return step_failure(safe_message(error), open_alert(context, project, table, error))


def step_failure(description: str, is_alerted: bool) -> dg.Failure:
    return dg.Failure(description, metadata={ALERTED: True} if is_alerted else {})


@contextmanager
def alerting(context: Context, project: "Project", table: str) -> Iterator[None]:
    """Open the table's alert if the block fails, and clear it if not."""
    try:
        yield
    except Exception as error:
        raise alerted_failure(context, project, table, error) from None
    clear_alerts(context, project, table)
