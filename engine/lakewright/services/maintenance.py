"""`table.maintenance` offers the services as users call them."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias

import pyarrow as pa

from lakewright.commit import metadata_keeper
from lakewright.config.table import PartitionAge, ServicePolicy, SortOrder, TableContract
from lakewright.config.values import parse_duration
from lakewright.context import TableContext
from lakewright.errors import ConfigError
from lakewright.interop.sharing import open_committer
from lakewright.read.times import Time
from lakewright.services.archival import Archival, ArchivalReport
from lakewright.services.cleaning import Cleaning, CleaningReport
from lakewright.services.clustering import Clustering, ClusteringReport
from lakewright.services.compaction import Compaction, CompactionReport
from lakewright.services.doctor import Diagnosis, Doctor
from lakewright.services.expiry import Expiry, ExpiryReport, date_partition_field
from lakewright.services.health import STUCK_AFTER, Health, measure_health
from lakewright.services.log_compaction import LogCompaction
from lakewright.services.restore import Restore, RestoreReport
from lakewright.services.retention import Retention
from lakewright.services.rollback import Rollback, RollbackReport
from lakewright.services.runner import ServiceResult, ServiceRunner
from lakewright.services.savepoints import CreateSavepoint, ReleaseSavepoint, Savepoint, SavepointReport
from lakewright.services.sorting import Sorting

Span: TypeAlias = timedelta | str
Hook: TypeAlias = Callable[[], None]


def check_policy(policy: ServicePolicy, schema: pa.Schema | None, contract: TableContract) -> None:
    """Refuse settings that the services could not follow on such a table. Its schema may not be known yet."""
    if schema is not None:
        Sorting(policy.sort_by, policy.sort_order).check(schema)
    if policy.partition_ttl:
        date_partition_field(schema, contract, policy.partition_ttl_by)


class Maintenance:
    """Each service is safe beside writers, first finishes what a dead run left, and succeeds with nothing to do.

    `Service` explains the arguments that they share: `due_only`, `max_bytes`, `max_time` and `before_commit`.
    """

    def __init__(self, context: TableContext) -> None:
        self._context = context

    def compact(
        self,
        *,
        step: Literal["schedule", "execute"] | None = None,
        due_only: bool = False,
        max_bytes: int | str | None = None,
        max_time: Span | None = None,
        dry_run: bool = False,
        before_commit: Hook | None = None,
    ) -> CompactionReport:
        """Fold the logs of every slice into a new base file. A `step` only saves a plan, or only runs saved ones."""
        return Compaction(
            self._context,
            step=step,
            due_only=due_only,
            max_bytes=max_bytes,
            max_time=max_time,
            before_commit=before_commit,
        ).run(dry_run)

    def compact_logs(
        self,
        *,
        due_only: bool = False,
        max_bytes: int | str | None = None,
        max_time: Span | None = None,
        dry_run: bool = False,
        before_commit: Hook | None = None,
    ) -> CompactionReport:
        """Join each slice's small logs into one. No base file is rewritten."""
        return LogCompaction(
            self._context, due_only=due_only, max_bytes=max_bytes, max_time=max_time, before_commit=before_commit
        ).run(dry_run)

    def cluster(
        self,
        sort_by: str | Sequence[str] | None = None,
        *,
        order: SortOrder | None = None,
        due_only: bool = False,
        max_bytes: int | str | None = None,
        max_time: Span | None = None,
        dry_run: bool = False,
        before_commit: Hook | None = None,
    ) -> ClusteringReport:
        """Join small files, split large ones, and sort those that are not sorted: by default as the policy says."""
        return Clustering(
            self._context,
            sort_by=sort_by,
            order=order,
            due_only=due_only,
            max_bytes=max_bytes,
            max_time=max_time,
            before_commit=before_commit,
        ).run(dry_run)

    def clean(
        self,
        retain_commits: int | None = None,
        *,
        retain: Span | None = None,
        retain_versions: int | None = None,
        all_orphans: bool = False,
        max_time: Span | None = None,
        dry_run: bool = False,
    ) -> CleaningReport:
        """Delete the files that only times before the retention could read: by default, the last 10 commits.

        Writes whose process has died are rolled back first. `all_orphans` also deletes those that nothing explains.
        """
        return Cleaning(
            self._context,
            retain_commits=retain_commits,
            retain=retain,
            retain_versions=retain_versions,
            all_orphans=all_orphans,
            max_time=max_time,
        ).run(dry_run)

    def archive(
        self, keep_commits: int | None = None, *, max_time: Span | None = None, dry_run: bool = False
    ) -> ArchivalReport:
        """Move all but the last commits to the history timeline, from which they can still be read and restored."""
        return Archival(self._context, keep_commits=keep_commits, max_time=max_time).run(dry_run)

    def expire(self, ttl: Span | None = None, *, by: PartitionAge | None = None, dry_run: bool = False) -> ExpiryReport:
        """Drop the partitions whose `last_write`, or whose `date`, lies more than `ttl` back. With no `ttl`, none."""
        return Expiry(self._context, ttl=ttl, by=by).run(dry_run)

    def rollback(self, *, outside: bool = False, dry_run: bool = False) -> RollbackReport:
        """Remove the work whose process has died. What lives is left alone.

        Args:
            outside: Other engines' jobs have ended for good. Remove what of theirs has been silent for ten minutes.
        """
        return Rollback(self._context, outside=outside).run(dry_run)

    def savepoint(self, at: Time | None = None, *, comment: str = "", dry_run: bool = False) -> SavepointReport:
        """Keep a commit's files, by default the latest's. Archival stops at it until it is released."""
        return CreateSavepoint(self._context, at=at, comment=comment).run(dry_run)

    def release_savepoint(self, at: Time, *, dry_run: bool = False) -> SavepointReport:
        return ReleaseSavepoint(self._context, at=at).run(dry_run)

    def savepoints(self) -> list[Savepoint]:
        return self._runner().savepoints()

    def restore(self, to: Time, *, dry_run: bool = False, agreed: RestoreReport | None = None) -> RestoreReport:
        """Discard for good all that came after a commit which has a savepoint, or is not yet cleaned.

        Args:
            to: The commit's requested time, or a datetime with a zone.
            agreed: A dry run's report. The restore is refused if it would discard a commit that is not in it.
        """
        return Restore(self._context, to=to, agreed=agreed).run(dry_run)

    def run(self, service: str, *, dry_run: bool = False, **options: Any) -> Any:
        """Run any registered service by its name, and return its report."""
        return self._runner().run(service, dry_run=dry_run, **options).report

    def auto(self, retention: Retention | None = None, *, dry_run: bool = False) -> list[ServiceResult]:
        """Run whatever is due. What is due is asked again after each service."""
        return self._runner(retention).auto(dry_run=dry_run)

    def health(self, retention: Retention | None = None, *, stuck_after: Span = STUCK_AFTER) -> Health:
        """Return the table's state and the services that are due, from its timeline and its listing."""
        return measure_health(self._runner(retention).state(), _stuck_limit(stuck_after))

    def doctor(self, *, stuck_after: Span = STUCK_AFTER) -> Diagnosis:
        """Read the whole table, and check its files against its commits, its checksums and its keys."""
        return Doctor(self._runner().state(), self._context.executor).examine(_stuck_limit(stuck_after))

    def rebuild_metadata_table(self) -> None:
        """Build Hudi's metadata table from storage, in place of any that is there. Every commit then keeps it."""
        metadata_keeper.rebuild(open_committer(self._context))

    def drop_metadata_table(self) -> None:
        metadata_keeper.drop(open_committer(self._context))

    def _runner(self, retention: Retention | None = None) -> ServiceRunner:
        if not isinstance(retention, Retention | None):
            raise ConfigError(f"{retention!r} is no retention. Give one such as lakewright.Retention(commits=10).")
        return ServiceRunner(self._context, retention or Retention())


def _stuck_limit(span: Span) -> timedelta:
    return span if isinstance(span, timedelta) else parse_duration("stuck_after", span) or STUCK_AFTER
