"""The engine's reports as Dagster metadata. Counts stay integers, which the UI plots."""

from lakewright import CleaningReport, CompactionReport
from lakewright.ingest.batches import BatchResult

Metadata = dict[str, str | int]


def commit_metadata(batch: BatchResult) -> Metadata:
    summary = batch.instant.summary
    assert summary, "a write returns its instant with a summary"
    return {
        "instant": batch.instant.requested,
        "source": batch.source,
        "operation": summary.operation,
        "files_read": len(batch.files),
        "rows_inserted": summary.rows_inserted,
        "rows_updated": summary.rows_updated,
        "rows_deleted": summary.rows_deleted,
        "rows_ignored": summary.rows_ignored,
        "losers_kept": summary.losers_kept,
        "losers_dropped": summary.losers_dropped,
        "files_written": summary.files_written,
        "bytes_written": summary.bytes_written,
    }


def compaction_metadata(report: CompactionReport) -> Metadata:
    return {
        **({"compaction_instant": report.instant.requested} if report.instant else {}),
        "slices_compacted": report.slices,
        "log_files_compacted": report.log_files,
        "compaction_bytes_written": report.bytes_written,
    }


def cleaning_metadata(report: CleaningReport) -> Metadata:
    return {
        **({"cleaning_instant": report.instant.requested} if report.instant else {}),
        "files_cleaned": report.files,
        "bytes_cleaned": report.bytes,
        "writes_rolled_back": len(report.rolled_back),
    }
