"""Change data capture into Apache Hudi tables, and their upkeep, with no Spark and no JVM."""

from importlib import import_module
from typing import TYPE_CHECKING

from lakewright.clock import Clock
from lakewright.errors import (
    BusyError,
    CatalogError,
    CheckpointConflictError,
    ClusterError,
    CommitUnknownError,
    ConfigError,
    ContractError,
    CorruptTableError,
    DataError,
    HookError,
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
    from lakewright.adoption.adoption import Adoption, adopt
    from lakewright.commit.checkpoints import CheckpointMove
    from lakewright.format.instants import CommitSummary, Instant
    from lakewright.interop.writers import OutsideWriter
    from lakewright.merge.custom import MergeRule
    from lakewright.read.changes import Changes
    from lakewright.read.explanation import Explanation
    from lakewright.read.scan import Scan
    from lakewright.services.archival import ArchivalReport
    from lakewright.services.cleaning import CleaningReport
    from lakewright.services.clustering import ClusteringReport
    from lakewright.services.compaction import CompactionReport
    from lakewright.services.doctor import Diagnosis, Finding
    from lakewright.services.expiry import ExpiryReport
    from lakewright.services.health import Health, Need
    from lakewright.services.migration import MigrationReport
    from lakewright.services.restore import RestoreReport
    from lakewright.services.retention import Retention
    from lakewright.services.rollback import RollbackReport
    from lakewright.services.runner import ServiceResult
    from lakewright.services.savepoints import Savepoint, SavepointReport
    from lakewright.snapshot.files import DataFile, FileSlice
    from lakewright.table import Table

# Imported on first use, so that the command line and Dagster's definitions start without pyarrow.
_HOMES = {
    "Adoption": "adoption.adoption",
    "ArchivalReport": "services.archival",
    "Changes": "read.changes",
    "CheckpointMove": "commit.checkpoints",
    "CleaningReport": "services.cleaning",
    "ClusteringReport": "services.clustering",
    "CommitSummary": "format.instants",
    "CompactionReport": "services.compaction",
    "DataFile": "snapshot.files",
    "Diagnosis": "services.doctor",
    "ExpiryReport": "services.expiry",
    "Explanation": "read.explanation",
    "FileSlice": "snapshot.files",
    "Finding": "services.doctor",
    "Health": "services.health",
    "Instant": "format.instants",
    "MergeRule": "merge.custom",
    "MigrationReport": "services.migration",
    "Need": "services.health",
    "OutsideWriter": "interop.writers",
    "RestoreReport": "services.restore",
    "Retention": "services.retention",
    "RollbackReport": "services.rollback",
    "Savepoint": "services.savepoints",
    "SavepointReport": "services.savepoints",
    "Scan": "read.scan",
    "ServiceResult": "services.runner",
    "Table": "table",
    "adopt": "adoption.adoption",
}

__all__ = [
    "Adoption",
    "ArchivalReport",
    "BusyError",
    "CatalogError",
    "Changes",
    "CheckpointConflictError",
    "CheckpointMove",
    "CleaningReport",
    "Clock",
    "ClusterError",
    "ClusteringReport",
    "CommitSummary",
    "CommitUnknownError",
    "CompactionReport",
    "ConfigError",
    "ContractError",
    "CorruptTableError",
    "DataError",
    "DataFile",
    "Diagnosis",
    "ExpiryReport",
    "Explanation",
    "FileSlice",
    "Finding",
    "Health",
    "HookError",
    "InputError",
    "Instant",
    "LakewrightError",
    "MergeRule",
    "MigrationReport",
    "Need",
    "OutsideWriter",
    "RestoreReport",
    "Retention",
    "RetryableError",
    "RollbackReport",
    "Savepoint",
    "SavepointReport",
    "Scan",
    "ServiceResult",
    "StorageError",
    "Table",
    "TableExistsError",
    "TableNotFoundError",
    "TimeRangeError",
    "UnsupportedTableError",
    "WriteConflictError",
    "adopt",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lakewright' has no attribute {name!r}")
        return getattr(import_module(f"lakewright.{_HOMES[name]}"), name)
