"""The engine's reports as Dagster events. Counts stay numbers, which the UI plots."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import dagster as dg

from lakewright.config.column_types import type_name
from lakewright.config.services import find_service
from lakewright.errors import LakewrightError

if TYPE_CHECKING:
    from lakewright.ingest.loop import BatchResult
    from lakewright.project import Project
    from lakewright.services.runner import ServiceResult


def materialization(key: dg.AssetKey, batch: "BatchResult", project: "Project") -> dg.AssetMaterialization:
    summary = batch.instant.summary
    assert summary, "a write returns its instant with a summary"
    metadata: dict[str, Any] = {
        "instant": batch.instant.requested,
        "source": batch.source,
        "operation": summary.operation,
        "rows": batch.rows,
        **({} if batch.lag is None else {"lag": batch.lag}),
        "seconds": round(batch.seconds, 3),
        "files_read": len(batch.files),
        "rows_inserted": summary.rows_inserted,
        "rows_updated": summary.rows_updated,
        "rows_deleted": summary.rows_deleted,
        "rows_ignored": summary.rows_ignored,
        "rows_quarantined": batch.quarantined,
        "losers_kept": summary.losers_kept,
        "losers_dropped": summary.losers_dropped,
        "files_written": summary.files_written,
        "bytes_written": summary.bytes_written,
    }
    with suppress(LakewrightError):  # the commit stands, and must be reported
        table = project.table(batch.table)
        logs = [log for each in table.file_slices() for log in each.logs_to_merge]
        columns = [dg.TableColumn(field.name, type_name(field.type)) for field in table.schema]
        metadata |= {"log_files": len(logs), "log_bytes": sum(log.size for log in logs)}
        metadata["dagster/column_schema"] = dg.TableSchema(columns)
    return dg.AssetMaterialization(key, metadata=metadata)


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
