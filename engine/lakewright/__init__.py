"""Change data capture into Apache Hudi tables, and their upkeep, with no Spark and no JVM."""

from importlib import import_module
from typing import TYPE_CHECKING

from lakewright.clock import Clock as Clock
from lakewright.errors import BusyError as BusyError
from lakewright.errors import CatalogError as CatalogError
from lakewright.errors import CheckpointConflictError as CheckpointConflictError
from lakewright.errors import ClusterError as ClusterError
from lakewright.errors import CommitUnknownError as CommitUnknownError
from lakewright.errors import ConfigError as ConfigError
from lakewright.errors import ContractError as ContractError
from lakewright.errors import CorruptTableError as CorruptTableError
from lakewright.errors import DataError as DataError
from lakewright.errors import HookError as HookError
from lakewright.errors import InputError as InputError
from lakewright.errors import LakewrightError as LakewrightError
from lakewright.errors import RetryableError as RetryableError
from lakewright.errors import StorageError as StorageError
from lakewright.errors import TableExistsError as TableExistsError
from lakewright.errors import TableNotFoundError as TableNotFoundError
from lakewright.errors import TimeRangeError as TimeRangeError
from lakewright.errors import UnsupportedTableError as UnsupportedTableError
from lakewright.errors import WriteConflictError as WriteConflictError

if TYPE_CHECKING:
    from lakewright.adoption.adoption import Adoption as Adoption
    from lakewright.adoption.adoption import adopt as adopt
    from lakewright.commit.checkpoints import CheckpointMove as CheckpointMove
    from lakewright.format.instants import CommitSummary as CommitSummary
    from lakewright.format.instants import Instant as Instant
    from lakewright.interop.writers import OutsideWriter as OutsideWriter
    from lakewright.merge.custom import MergeRule as MergeRule
    from lakewright.read.changes import Changes as Changes
    from lakewright.read.explain import Explanation as Explanation
    from lakewright.read.scan import Scan as Scan
    from lakewright.services.archival import ArchivalReport as ArchivalReport
    from lakewright.services.cleaning import CleaningReport as CleaningReport
    from lakewright.services.clustering import ClusteringReport as ClusteringReport
    from lakewright.services.compaction import CompactionReport as CompactionReport
    from lakewright.services.doctor import Diagnosis as Diagnosis
    from lakewright.services.doctor import Finding as Finding
    from lakewright.services.expiry import ExpiryReport as ExpiryReport
    from lakewright.services.health import Health as Health
    from lakewright.services.health import Need as Need
    from lakewright.services.migration import MigrationReport as MigrationReport
    from lakewright.services.restore import RestoreReport as RestoreReport
    from lakewright.services.retention import Retention as Retention
    from lakewright.services.rollback import RollbackReport as RollbackReport
    from lakewright.services.runner import ServiceResult as ServiceResult
    from lakewright.services.savepoints import Savepoint as Savepoint
    from lakewright.services.savepoints import SavepointReport as SavepointReport
    from lakewright.snapshot.files import DataFile as DataFile
    from lakewright.snapshot.files import FileSlice as FileSlice
    from lakewright.table import Table as Table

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
    "Explanation": "read.explain",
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

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "Clock", *(name for name in dir() if name.endswith("Error"))])

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lakewright' has no attribute {name!r}")
        return getattr(import_module(f"lakewright.{_HOMES[name]}"), name)
