"""`table.maintenance` offers the services as users call them."""

from collections.abc import Callable
from datetime import timedelta
from inspect import signature
from typing import Any, Concatenate, ParamSpec

import pyarrow as pa

from lakewright.commit import metadata_updater
from lakewright.config.table import ServicePolicy, TableContract
from lakewright.config.values import parse_duration
from lakewright.context import TableContext
from lakewright.errors import ConfigError
from lakewright.interop.sharing import open_committer
from lakewright.services.archival import Archival
from lakewright.services.cleaning import Cleaning
from lakewright.services.clustering import Clustering
from lakewright.services.compaction import Compaction
from lakewright.services.doctor import Diagnosis, Doctor
from lakewright.services.expiry import Expiry, date_partition_field
from lakewright.services.health import STUCK_AFTER, Health, measure_health
from lakewright.services.log_compaction import LogCompaction
from lakewright.services.restore import Restore
from lakewright.services.retention import Retention
from lakewright.services.rollback import Rollback
from lakewright.services.runner import ServiceResult, ServiceRunner
from lakewright.services.savepoints import CreateSavepoint, ReleaseSavepoint, Savepoint
from lakewright.services.service import ReportT, Service
from lakewright.services.sorting import Sorting

_Options = ParamSpec("_Options")


def check_policy(policy: ServicePolicy, schema: pa.Schema | None, contract: TableContract) -> None:
    """Refuse, with a line for each, the settings that the services could not follow. The schema may not be known."""
    problems = [] if schema is None else list(Sorting(policy.sort_by, policy.sort_order).problems(schema))
    try:
        if policy.partition_ttl:
            date_partition_field(schema, contract, policy.partition_ttl_by)
    except ConfigError as error:
        problems += error.args
    if problems:
        raise ConfigError(*problems)


def _as_method(
    service: Callable[Concatenate[TableContext, _Options], Service[ReportT]],
) -> Callable[Concatenate["Maintenance", _Options], ReportT]:
    """Make a method that runs a service. It has the docstring of the service's class, and its fields as arguments."""

    def method(self: "Maintenance", /, *options: _Options.args, **named: _Options.kwargs) -> ReportT:
        run = service(self._context, *options, **named)
        return run.plan() if run.dry_run else run.execute()

    method.__doc__, vars(method)["__signature__"] = service.__doc__, signature(service)
    return method


class Maintenance:
    """Each service is safe beside writers, first finishes what a dead run left, and succeeds with nothing to do.

    `Service` explains the arguments that they share, such as `dry_run`, `due_only` and `max_time`.
    """

    compact = _as_method(Compaction)
    compact_logs = _as_method(LogCompaction)
    cluster = _as_method(Clustering)
    clean = _as_method(Cleaning)
    archive = _as_method(Archival)
    expire = _as_method(Expiry)
    rollback = _as_method(Rollback)
    savepoint = _as_method(CreateSavepoint)
    release_savepoint = _as_method(ReleaseSavepoint)
    restore = _as_method(Restore)

    def __init__(self, context: TableContext) -> None:
        self._context = context

    def savepoints(self) -> list[Savepoint]:
        return self._runner().savepoints()

    def run(self, service: str, *, dry_run: bool = False, **options: Any) -> Any:
        """Run any registered service by its name, and return its report."""
        return self._runner().run(service, dry_run=dry_run, **options).report

    def auto(self, retention: Retention | None = None, *, dry_run: bool = False) -> list[ServiceResult]:
        """Run whatever is due. What is due is asked again after each service."""
        return self._runner(retention).auto(dry_run=dry_run)

    def health(self, retention: Retention | None = None, *, stuck_after: timedelta | str = STUCK_AFTER) -> Health:
        """Return the table's state and the services that are due, from its timeline and its listing."""
        return measure_health(self._runner(retention).state(), _stuck_limit(stuck_after))

    def doctor(self, *, stuck_after: timedelta | str = STUCK_AFTER) -> Diagnosis:
        """Read the whole table, and check its files against its commits, its checksums and its keys."""
        return Doctor(self._runner().state(), self._context.executor).examine(_stuck_limit(stuck_after))

    def rebuild_metadata_table(self) -> None:
        """Build Hudi's metadata table from storage, in place of any that is there. Every commit then keeps it."""
        metadata_updater.rebuild(open_committer(self._context))

    def drop_metadata_table(self) -> None:
        metadata_updater.drop(open_committer(self._context))

    def _runner(self, retention: Retention | None = None) -> ServiceRunner:
        if not isinstance(retention, Retention | None):
            raise ConfigError(f"{retention!r} is no retention. Give one such as lakewright.Retention(commits=10).")
        return ServiceRunner(self._context, retention or Retention())


def _stuck_limit(span: timedelta | str) -> timedelta:
    return span if isinstance(span, timedelta) else parse_duration("stuck_after", span) or STUCK_AFTER
