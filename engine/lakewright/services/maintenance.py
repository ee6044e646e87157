"""`table.maintenance`: the services, as users call them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, TypeAlias, get_args

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from lakewright.commit import metadata_keeper
from lakewright.commit.committer import Committer
from lakewright.config.table import PartitionAge, ServicePolicy, SortOrder, TableContract, validated
from lakewright.config.values import Duration
from lakewright.context import TableContext
from lakewright.errors import ConfigError
from lakewright.format.instants import Instant
from lakewright.read.times import Time
from lakewright.services import archival, cleaning, expiry, restore, rollback, savepoints
from lakewright.services.archival import ArchivalReport
from lakewright.services.budget import Budget
from lakewright.services.cleaning import CleaningReport
from lakewright.services.clustering import ClusteringReport
from lakewright.services.compaction import CompactionReport
from lakewright.services.doctor import Diagnosis, Doctor
from lakewright.services.expiry import ExpiryReport
from lakewright.services.health import Examination, Health, Need, Service, stuck_instants
from lakewright.services.restore import RestoreReport
from lakewright.services.retention import Retention
from lakewright.services.rewriting import Rewriter
from lakewright.services.rollback import RollbackReport
from lakewright.services.savepoints import Savepoint, SavepointReport
from lakewright.services.sorting import Sorting
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.retry import Contention
from lakewright.write.writer import Writer

Report: TypeAlias = (
    RollbackReport | ExpiryReport | ClusteringReport | CompactionReport | CleaningReport | ArchivalReport
)
Span: TypeAlias = timedelta | str
Hook: TypeAlias = Callable[[], None]

_STUCK_AFTER = timedelta(minutes=30)


@dataclass(frozen=True, slots=True)
class Served:
    """A service that `auto` ran: why, and with what result."""

    need: Need
    report: Report


def check_policy(policy: ServicePolicy, schema: pa.Schema, contract: TableContract) -> None:
    """Refuse settings that the services could not follow on such a table."""
    Sorting(policy.sort_by, policy.sort_order).check(schema)
    if policy.partition_ttl:
        expiry.dated_field(schema, contract, policy.partition_ttl_by)


class Maintenance:
    """Each service is safe beside writers, first finishes what a dead run left, and succeeds with nothing to do.

    Those that rewrite files take the worst first, and share these arguments:
        due_only: Take only what has reached the table's thresholds.
        max_bytes, max_time: Start nothing that would read more or end later. The first step always runs.
        before_commit: Called before each commit, which it stops by raising.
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
        if step not in (None, "schedule", "execute"):
            raise ConfigError(f"step is {step!r}. Give 'schedule' or 'execute', or leave it out for both.")
        rewriter = self._rewriter(due_only, max_bytes, max_time, before_commit)
        if dry_run:
            return rewriter.preview_compaction(saved=step != "schedule", new=step != "execute")
        if step == "schedule":
            return rewriter.schedule_compaction()
        return rewriter.execute_compactions(CompactionReport()) if step else rewriter.compact()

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
        return self._rewriter(due_only, max_bytes, max_time, before_commit).compact_logs(dry_run)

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
        policy = self._given(sort_by=sort_by, sort_order=order)
        sorting = Sorting(policy.sort_by, policy.sort_order)
        return self._rewriter(due_only, max_bytes, max_time, before_commit).cluster(sorting, dry_run)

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
        retention = Retention(
            retain_commits, _duration("retain", retain) if isinstance(retain, str) else retain, retain_versions
        )
        budget = Budget(self._context.clock, None, max_time)
        if dry_run:
            return cleaning.preview(self._committer(), retention, all_orphans)
        restore.finish(committer := self._committer())
        writer = Writer(committer, self._context.executor, self._context.policy, None, Contention())
        return cleaning.run(committer, self._context.executor, retention, budget, all_orphans, writer.follow)

    def archive(
        self, keep_commits: int | None = None, *, max_time: Span | None = None, dry_run: bool = False
    ) -> ArchivalReport:
        """Move all but the last commits to the history timeline, from which they can still be read and restored."""
        keep = self._given(timeline_commits=keep_commits).timeline_commits
        return archival.run(self._committer(), keep, Budget(self._context.clock, None, max_time), dry_run)

    def expire(self, ttl: Span | None = None, *, by: PartitionAge | None = None, dry_run: bool = False) -> ExpiryReport:
        """Drop the partitions whose `last_write`, or whose `date`, lies more than `ttl` back. With no `ttl`, none."""
        policy, committer = self._given(partition_ttl=ttl, partition_ttl_by=by), self._committer()
        if policy.partition_ttl is None:
            return ExpiryReport(dry_run=dry_run)
        if dry_run:
            snapshot, now = committer.snapshot(), self._context.clock.now()
            return ExpiryReport.of(expiry.plan(snapshot, policy.partition_ttl, policy.partition_ttl_by, now))
        writer = Writer(committer, self._context.executor, self._context.policy, None, Contention())
        return expiry.run(writer, policy.partition_ttl, policy.partition_ttl_by)

    def rollback(self, *, outside: bool = False, dry_run: bool = False) -> RollbackReport:
        """Remove the work whose process has died. What lives is left alone.

        Args:
            outside: Other engines' jobs have ended for good. Remove what of theirs has been silent for ten minutes.
        """
        committer = self._committer()
        committer.take_turns |= outside
        if dry_run:
            return rollback.preview(committer, outside)
        restore.finish(committer)
        return rollback.run(committer, outside)

    def savepoint(self, at: Time | None = None, *, comment: str = "", dry_run: bool = False) -> SavepointReport:
        """Keep a commit's files, by default the latest's. Archival stops at it until it is released."""
        return savepoints.save(self._committer(), at, comment, dry_run)

    def release_savepoint(self, at: Time, *, dry_run: bool = False) -> SavepointReport:
        return savepoints.release(self._committer(), at, dry_run)

    def savepoints(self) -> list[Savepoint]:
        return savepoints.listed(Snapshot.load(self._context.storage).timeline)

    def restore(self, to: Time, *, dry_run: bool = False, agreed: RestoreReport | None = None) -> RestoreReport:
        """Discard for good all that came after a commit which has a savepoint, or is not yet cleaned.

        Args:
            to: The commit's requested time, or a datetime with a zone.
            agreed: A dry run's report. The restore is refused if it would discard a commit that is not in it.
        """
        if to is None:
            raise ConfigError("Say which commit to restore the table to: its requested time, or a datetime.")
        if not isinstance(agreed, RestoreReport | None):
            raise ConfigError("`agreed` takes the report of restore(..., dry_run=True). Give that, or leave it out.")
        if dry_run:
            snapshot = self._committer().snapshot()
            return restore.preview(snapshot, savepoints.commit_at(snapshot, to))
        return restore.run(self._committer(), to, agreed)

    def rebuild_metadata_table(self) -> None:
        """Build Hudi's metadata table from storage, in place of any that is there. Every commit then keeps it."""
        metadata_keeper.rebuild(self._committer())

    def drop_metadata_table(self) -> None:
        metadata_keeper.drop(self._committer())

    def serve(
        self,
        service: Service,
        retention: Retention | None = None,
        *,
        due_only: bool = False,
        max_time: Span | None = None,
        dry_run: bool = False,
        before_commit: Hook | None = None,
    ) -> Report:
        """Run a service by its name, as the table's policy says."""
        if service in ("compact", "compact_logs", "cluster"):
            run: Callable[..., Report] = getattr(self, service)
            return run(due_only=due_only, max_time=max_time, dry_run=dry_run, before_commit=before_commit)
        if service == "clean":
            kept = _checked(retention)
            return self.clean(
                kept.commits, retain=kept.period, retain_versions=kept.versions, max_time=max_time, dry_run=dry_run
            )
        if service == "archive":
            return self.archive(max_time=max_time, dry_run=dry_run)
        if service not in ("expire", "rollback"):
            raise ConfigError(f"There is no service {service!r}. Choose from: {', '.join(get_args(Service))}.")
        return self.expire(dry_run=dry_run) if service == "expire" else self.rollback(dry_run=dry_run)

    def auto(self, retention: Retention | None = None, *, dry_run: bool = False) -> list[Served]:
        """Run whatever is due. What is due is asked again after each service."""
        served: dict[Service, Served] = {}
        due = list(self._examination(retention).needs())
        while need := next((need for need in due if need.service not in served), None):
            served[need.service] = Served(need, self.serve(need.service, retention, due_only=True, dry_run=dry_run))
            if not dry_run and need.service != "archive":
                due = list(self._examination(retention).needs())
        return list(served.values())

    def health(self, retention: Retention | None = None, *, stuck_after: Span = _STUCK_AFTER) -> Health:
        """The table's state and the services that are due, from its timeline and its listing."""
        return self._examination(retention).health(_duration("stuck_after", stuck_after))

    def doctor(self, *, stuck_after: Span = _STUCK_AFTER) -> Diagnosis:
        """Read the whole table, and check its files against its commits, its checksums and its keys."""
        doctor = Doctor(Snapshot.load(self._context.storage), self._context.executor, self._context.policy)
        return doctor.examine(_duration("stuck_after", stuck_after), self._context.clock.now())

    def stuck_instants(self, after: timedelta) -> list[Instant]:
        """Instants that were requested more than `after` ago, and have not completed."""
        return stuck_instants(Snapshot.load(self._context.storage), after, self._context.clock.now())

    def _given(self, **arguments: object) -> ServicePolicy:
        """The table's policy, under a call's arguments."""
        given = {name: value for name, value in arguments.items() if value is not None}
        return validated(
            ServicePolicy, **self._context.policy.model_dump(include=set(ServicePolicy.model_fields)) | given
        )

    def _examination(self, retention: Retention | None) -> Examination:
        return Examination(
            Snapshot.load(self._context.storage), self._context.policy, _checked(retention), self._context.clock.now()
        )

    def _rewriter(
        self, due_only: bool, max_bytes: int | str | None, max_time: Span | None, before_commit: Hook | None
    ) -> Rewriter:
        budget = Budget(self._context.clock, max_bytes, max_time)
        return Rewriter(
            self._committer(), self._context.executor, self._context.policy, budget, due_only, before_commit
        )

    def _committer(self) -> Committer:
        return Committer.under(self._context.policy, self._context.storage, self._context.clock)


def _checked(retention: Retention | None) -> Retention:
    if not isinstance(retention, Retention | None):
        raise ConfigError(f"{retention!r} is no retention. Give one such as lakewright.Retention(commits=10).")
    return retention or Retention()


def _duration(name: str, span: Span) -> timedelta:
    try:
        return span if isinstance(span, timedelta) else TypeAdapter[timedelta](Duration).validate_python(span)
    except ValidationError as error:
        raise ConfigError(f"{name}: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
