"""`table.maintenance`: the services, as users call them."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.commit.committer import Committer
from lakewright.config.table import TablePolicy
from lakewright.execution.threads import Executor
from lakewright.format.instants import Instant, parse_time
from lakewright.services import cleaning, compaction, rollback
from lakewright.services.cleaning import CleaningReport, Retention
from lakewright.services.compaction import CompactionReport
from lakewright.services.rollback import RollbackReport
from lakewright.services.schedule import runs
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment
from lakewright.storage import Storage


class Maintenance:
    """Each service is safe beside writers, first finishes what a dead run left, and succeeds with nothing to do."""

    def __init__(self, storage: Storage, clock: Clock, executor: Executor, policy: TablePolicy) -> None:
        self._policy = policy
        self._storage = storage
        self._clock = clock
        self._executor = executor

    def compact(self, *, dry_run: bool = False, before_commit: Callable[[], None] | None = None) -> CompactionReport:
        """Fold the logs of every slice into a new base file. `before_commit` may raise, to stop the commit."""
        committer = self._committer()
        report = CompactionReport(dry_run=dry_run)
        if dry_run:
            return report.including([each for each in committer.snapshot().file_slices if each.logs])
        timeline = committer.snapshot().timeline
        if any(timeline.rollbacks_of(each.requested) for each in timeline.pending(compaction.ACTION)):
            rollback.finish_planned(committer, RollbackReport())
        for transaction in runs(committer, compaction.ACTION, lambda now: compaction.encode(compaction.plan(now))):
            with transaction:
                slices = compaction.scheduled_slices(transaction.snapshot, transaction.instant)
                commit = compaction.execute(
                    slices, transaction, self._executor, self._policy.memory_budget, before_commit
                )
            report = report.including(slices, commit)
        return report

    def clean(
        self, retain_commits: int | None = None, *, retain: timedelta | None = None, dry_run: bool = False
    ) -> CleaningReport:
        """Delete the files that only times before the retention could read: by default, the last 10 commits.

        Writes whose process has died are rolled back first.
        """
        retention = Retention(retain_commits, retain)
        committer = self._committer()
        if dry_run:
            return self._preview_cleaning(committer, retention)

        def planner(snapshot: Snapshot) -> bytes | None:
            return cleaning.encode(cleaning.plan(snapshot, retention, self._clock.now()), snapshot)

        report = CleaningReport(rolled_back=rollback.run(committer).rolled_back)
        for transaction in runs(committer, cleaning.ACTION, planner):
            with transaction:
                plan = cleaning.scheduled_plan(transaction.snapshot, transaction.instant)
                report = report.including(plan, cleaning.execute(plan, transaction, self._clock))
        for path in cleaning.merged_tombstone_files(committer.snapshot(), retention, self._clock.now()):
            self._storage.delete(path)
        return report

    def rollback(self, *, dry_run: bool = False) -> RollbackReport:
        """Remove the writes whose process has died. A live one is left alone."""
        return (rollback.preview if dry_run else rollback.run)(self._committer())

    def stuck_instants(self, after: timedelta) -> list[Instant]:
        """Instants that were requested more than `after` ago, and have not completed."""
        snapshot, now = Snapshot.load(self._storage), self._clock.now()
        pending = snapshot.timeline.pending()
        return [each for each in pending if now - parse_time(each.requested, snapshot.properties.zone) > after]

    def _preview_cleaning(self, committer: Committer, retention: Retention) -> CleaningReport:
        dead, snapshot = rollback.preview(committer).rolled_back, committer.snapshot()
        report = CleaningReport(dry_run=True, rolled_back=dead)
        living = replace(
            snapshot.timeline, instants=tuple(i for i in snapshot.timeline.instants if i.requested not in dead)
        )
        plan = cleaning.plan(snapshot.at(Moment(living)), retention, self._clock.now())
        return report.including(plan) if plan else report

    def _committer(self) -> Committer:
        return Committer(self._storage, self._clock, self._policy.lock_expiry)
