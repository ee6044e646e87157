"""The engine's reports and errors become Dagster's events and failures.

Counts stay numbers, which the UI plots. An error reaches Dagster and the pager with its cause, and with no secret.
"""

import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import dagster as dg

from lakewright.config.column_types import type_name
from lakewright.config.services import find_service
from lakewright.errors import LakewrightError

if TYPE_CHECKING:
    from lakewright.ingest.loop import BatchResult
    from lakewright.project import Project
    from lakewright.services.runner import ServiceResult
    from lakewright.table import Table
    from lakewright.write.last_write import TableFigures

ALERTED = "alerted"  # in the metadata of a failure that needs no other alert


def reuse_connections(context: dg.OpExecutionContext) -> None:
    """Otherwise Dagster connects to PostgreSQL anew for each event, and each connection starts a process there."""
    context.instance.event_log_storage.optimize_for_webserver(statement_timeout=0, pool_recycle=600, max_overflow=10)


def materialization(
    key: dg.AssetKey, batch: "BatchResult", project: "Project", earlier: Sequence["BatchResult"] = ()
) -> dg.AssetMaterialization:
    """Describe a commit. The counts include those of the table's `earlier` commits, which get no event of their own."""
    from lakewright.project.managed import batch_counts

    batches, counts = [*earlier, batch], Counter[str]()
    for each in batches:
        counts.update(batch_counts(each))
    assert batch.instant.summary, "a write returns its instant with a summary"
    metadata: dict[str, Any] = {
        "instant": batch.instant.requested,
        "source": batch.source,
        "operation": batch.instant.summary.operation,
        "commits": len(batches),
        "rows": sum(each.rows for each in batches),
        **({} if batch.lag is None else {"lag": batch.lag}),
        "seconds": round(sum(each.seconds for each in batches), 3),
        **counts,
    }
    with suppress(LakewrightError):  # the commit stands, and must be reported
        figures = batch.figures or _read_figures(project.table(batch.table))
        columns = [dg.TableColumn(field.name, type_name(field.type)) for field in figures.schema]
        metadata |= {"log_files": figures.log_files, "log_bytes": figures.log_bytes}
        metadata["dagster/column_schema"] = dg.TableSchema(columns)
    return dg.AssetMaterialization(key, metadata=metadata)


def _read_figures(table: "Table") -> "TableFigures":
    from lakewright.write.last_write import TableFigures

    sizes = [log.size for each in table.file_slices() for log in each.logs_to_merge]
    return TableFigures(table.schema, len(sizes), sum(sizes))


def service_event(key: dg.AssetKey, result: "ServiceResult") -> dg.AssetObservation | dg.AssetMaterialization:
    """Most services change no row, and a materialization would make downstream assets stale."""
    counts, instant = result.counts, result.instant_time
    metadata: dict[str, Any] = {
        "service": result.service,
        "reason": result.reason,
        "result": str(result),
        **({f"{result.service}_instant": instant} if instant else {}),
        **{f"{result.service}_{name}": count for name, count in counts.items() if count},  # each is a plot
    }
    changes_rows = instant and find_service(result.service).changes_rows
    return (dg.AssetMaterialization if changes_rows else dg.AssetObservation)(key, metadata=metadata)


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


def open_alert(context: dg.OpExecutionContext, project: "Project", table: str, error: Exception) -> bool:
    """Open the table's alert. Return False if the control database is down: the sensor then reports the run."""
    try:
        project.monitor.run_failed(job_label(context.run), safe_message(error), run_id=context.run.run_id, table=table)
    except LakewrightError:
        return False
    return True


def clear_alerts(context: dg.OpExecutionContext, project: "Project", *tables: str) -> None:
    with suppress(LakewrightError):
        project.monitor.run_succeeded(job_label(context.run), tables)


def step_failure(description: str, is_alerted: bool) -> dg.Failure:
    return dg.Failure(description, metadata={ALERTED: True} if is_alerted else {})


@contextmanager
def alerting(context: dg.OpExecutionContext, project: "Project", table: str) -> Iterator[None]:
    """Open the table's alert if the block fails, and clear it if not."""
    try:
        yield
    except Exception as error:
        raise step_failure(safe_message(error), open_alert(context, project, table, error)) from None
    clear_alerts(context, project, table)
