"""Change data capture into Apache Hudi tables, and their upkeep, with no Spark and no JVM."""

from importlib import import_module
from typing import TYPE_CHECKING

from lakewright.clock import Clock
from lakewright.errors import (
    BusyError,
    CheckpointConflictError,
    CommitUnknownError,
    ConfigError,
    ContractError,
    CorruptTableError,
    DataError,
    InputError,
    LakewrightError,
    RetryableError,
    StorageError,
    TableExistsError,
    TableNotFoundError,
    TimeRangeError,
    UnsupportedTableError,
    WriteConflictError,
)

if TYPE_CHECKING:
    from lakewright.commit.checkpoints import CheckpointMove
    from lakewright.format.instants import CommitSummary, Instant
    from lakewright.merge.custom import MergeRule
    from lakewright.read.changes import Changes
    from lakewright.read.explanation import Explanation
    from lakewright.read.scan import Scan
    from lakewright.services.cleaning import CleaningReport
    from lakewright.services.compaction import CompactionReport
    from lakewright.services.migration import MigrationReport
    from lakewright.services.rollback import RollbackReport
    from lakewright.snapshot.files import DataFile, FileSlice
    from lakewright.table import Table

# Imported on first use, so that the command line and Dagster's definitions start without pyarrow.
_HOMES = {
    "Changes": "read.changes",
    "CheckpointMove": "commit.checkpoints",
    "CleaningReport": "services.cleaning",
    "CommitSummary": "format.instants",
    "CompactionReport": "services.compaction",
    "DataFile": "snapshot.files",
    "Explanation": "read.explanation",
    "FileSlice": "snapshot.files",
    "Instant": "format.instants",
    "MergeRule": "merge.custom",
    "MigrationReport": "services.migration",
    "RollbackReport": "services.rollback",
    "Scan": "read.scan",
    "Table": "table",
}

__all__ = [
    "BusyError",
    "Changes",
    "CheckpointConflictError",
    "CheckpointMove",
    "CleaningReport",
    "Clock",
    "CommitSummary",
    "CommitUnknownError",
    "CompactionReport",
    "ConfigError",
    "ContractError",
    "CorruptTableError",
    "DataError",
    "DataFile",
    "Explanation",
    "FileSlice",
    "InputError",
    "Instant",
    "LakewrightError",
    "MergeRule",
    "MigrationReport",
    "RetryableError",
    "RollbackReport",
    "Scan",
    "StorageError",
    "Table",
    "TableExistsError",
    "TableNotFoundError",
    "TimeRangeError",
    "UnsupportedTableError",
    "WriteConflictError",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lakewright' has no attribute {name!r}")
        return getattr(import_module(f"lakewright.{_HOMES[name]}"), name)
