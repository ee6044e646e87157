"""Runs the services that move rows between files: compaction, log compaction and clustering."""

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from lakewright.commit.committer import Committer
from lakewright.commit.transaction import Transaction
from lakewright.config.table import TablePolicy
from lakewright.errors import CorruptTableError, WriteConflictError
from lakewright.execution.threads import Executor
from lakewright.format.commits import encode_commit
from lakewright.format.instants import CommitSummary, Instant
from lakewright.interop.checkpoints import passed_on
from lakewright.services import clustering, compaction, log_compaction, rollback
from lakewright.services.budget import Budget
from lakewright.services.clustering import ClusteringReport, Rewrite
from lakewright.services.compaction import CompactionReport
from lakewright.services.schedule import Steps, planned, unfinished
from lakewright.services.sorting import Sorting
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline
from lakewright.write.dispatch import Dispatcher
from lakewright.write.slices import SliceWriter
from lakewright.write.task import Task


@dataclass(frozen=True)
class Rewriter:
    """One run. With `due_only` it takes what has reached the policy's thresholds. `before_commit` may raise."""

    committer: Committer
    executor: Executor
    policy: TablePolicy
    budget: Budget
    due_only: bool
    before_commit: Callable[[], None] | None = None
    only: Set[FileGroup] | None = None  # of a compaction

    def preview_compaction(self, saved: bool, new: bool) -> CompactionReport:
        snapshot = self.committer.snapshot()
        plans = compaction.scheduled(snapshot.timeline) if saved else []
        waiting = [each for plan in plans for each in compaction.scheduled_slices(snapshot, plan)]
        return self._preview(waiting, self._plan_compaction(snapshot) if new else [])

    def schedule_compaction(self) -> CompactionReport:
        """Leave a plan on the timeline, for any process or engine to execute."""
        with planned(self.committer, self._plan_compaction) as (snapshot, slices):
            if not (chosen := slices[: self.budget.affords([each.size for each in slices])]):
                return CompactionReport()
            self.committer.outsiders(snapshot.timeline).refuse_if_unlocked()
            instant = Instant(self.committer.next_time(snapshot.timeline), compaction.ACTION)
            self.committer.publish(snapshot.timeline.path_of(instant), compaction.encode(snapshot, chosen))
        return CompactionReport(left=len(slices) - len(chosen)).including(chosen, instant)

    def execute_compactions(self, report: CompactionReport) -> CompactionReport:
        """Those that were scheduled, or whose process died."""
        self._recover()
        for transaction in unfinished(self.committer, self._waiting_plans):
            with transaction:
                slices = compaction.scheduled_slices(transaction.snapshot, transaction.instant)
                commit = self._commit(transaction, "compact", compaction.tasks(slices))
            self.budget.spend(sum(each.size for each in slices))
            report = report.including(slices, commit)
        return report

    def compact(self) -> CompactionReport:
        report = self.execute_compactions(CompactionReport())
        workers = self._workers(self._plan_compaction)
        steps = Steps(self.committer, compaction.ACTION, self._plan_compaction, compaction.encode, self.budget, workers)
        for transaction, slices in steps:
            with transaction:
                commit = self._commit(transaction, "compact", compaction.tasks(slices))
            report = report.including(slices, commit)
        # Taking the lock may have brought out a plan whose process died while publishing it.
        return replace(report if report.instant else self.execute_compactions(report), left=len(steps.left))

    def compact_logs(self, dry_run: bool) -> CompactionReport:
        if dry_run:
            return self._preview([], list(map(log_compaction.as_read, self._plan_logs(self.committer.snapshot()))))
        self._recover()
        report, workers = CompactionReport(), self.executor.workers
        steps = Steps(
            self.committer, log_compaction.ACTION, self._plan_logs, log_compaction.encode, self.budget, workers
        )
        for transaction, slices in steps:
            with transaction:
                commit = self._commit(transaction, "log_compact", log_compaction.tasks(slices))
            report = report.including(list(map(log_compaction.as_read, slices)), commit)
        return replace(report, left=len(steps.left))

    def cluster(self, sorting: Sorting, dry_run: bool) -> ClusteringReport:
        snapshot = self.committer.snapshot()
        sorting.check(snapshot.schema)
        if reason := clustering.why_never(snapshot):
            return ClusteringReport(dry_run=dry_run, skipped=reason)
        report = ClusteringReport(dry_run=dry_run, sorted_by=str(sorting))
        plan = partial(clustering.plan, policy=self.policy, sorting=sorting, due_only=self.due_only)
        if dry_run:
            rewrites = plan(snapshot)
            count = self.budget.affords([each.size for each in rewrites])
            return replace(report.including(rewrites[:count]), left=len(_groups(rewrites[count:])))
        self._recover()
        encode = partial(clustering.encode, sorting=sorting, max_file_size=self.policy.max_file_size)
        workers, most = self._workers(plan), clustering.MOST_BYTES_AT_ONCE
        steps = Steps(self.committer, clustering.ACTION, plan, encode, self.budget, workers, most)
        for transaction, rewrites in steps:
            try:
                with transaction:
                    tasks = self._clustering_tasks(rewrites, sorting, transaction)
                    report = report.including(rewrites, self._commit(transaction, "cluster", tasks, _groups(rewrites)))
            except WriteConflictError:
                report = replace(report, gave_way=report.gave_way + len(_groups(rewrites)))
                self._recover()
        return replace(report, left=len(_groups(steps.left)))

    def _workers(self, plan: Callable[[Snapshot], Sequence[FileSlice | Rewrite]]) -> int:
        """Asked before any plan is saved, so a cluster that is down leaves nothing on the timeline."""
        size = 0
        if self.executor.cluster:
            with suppress(CorruptTableError):  # a cleaning may have run meanwhile; true damage shows again
                size = sum(each.size for each in plan(self.committer.snapshot()))
        return self.executor.slots_for(size)

    def _plan_compaction(self, snapshot: Snapshot) -> list[FileSlice]:
        if (only := self.only) is not None:
            return compaction.plan(snapshot, lambda each: each.group in only)
        now = self.committer.clock.now()
        is_due = partial(compaction.why_due, snapshot=snapshot, policy=self.policy, now=now)
        return compaction.plan(snapshot, is_due) if self.due_only else compaction.plan(snapshot)

    def _waiting_plans(self, timeline: Timeline) -> list[Instant]:
        """A plan that another process runs is not due. Called by name, a compaction says that it is in the way."""
        plans, outsiders = compaction.scheduled(timeline), self.committer.outsiders(timeline)
        return [each for each in plans if not self.due_only or outsiders.is_abandoned(each)]

    def _plan_logs(self, snapshot: Snapshot) -> list[FileSlice]:
        least = log_compaction.DUE_AT_LOGS if self.due_only else 2
        return log_compaction.plan(snapshot, self.policy.memory_budget, least)

    def _preview(self, waiting: Sequence[FileSlice], slices: Sequence[FileSlice]) -> CompactionReport:
        self.budget.spend(sum(each.size for each in waiting))
        count = self.budget.affords([each.size for each in slices])
        return CompactionReport(dry_run=True, left=len(slices) - count).including([*waiting, *slices[:count]])

    def _recover(self) -> None:
        """Free the file groups that a dead or revoked service has claimed."""
        timeline = self.committer.snapshot().timeline
        services = timeline.pending(compaction.ACTION, log_compaction.ACTION, clustering.ACTION, "replacecommit")
        services = [each for each in services if each not in timeline.unfinished_writes]
        undoing = any(timeline.rollbacks_of(each.requested) or timeline.is_revocable(each) for each in services)
        if undoing or rollback.planned(timeline):
            rollback.run(self.committer)

    def _clustering_tasks(self, rewrites: Sequence[Rewrite], sorting: Sorting, transaction: Transaction) -> list[Task]:
        new_id = self.committer.clock.new_id
        # Each look at the timeline is a request, which a small task is not worth.
        return [
            Task(
                partial(clustering.execute, each, new_id(), sorting, self.policy),
                each.slices,
                before=transaction.check if each.size > 2**23 else lambda: None,
            )
            for each in sorted(rewrites, key=lambda each: -each.size)
        ]

    def _commit(
        self,
        transaction: Transaction,
        operation: str,
        tasks: Sequence[Task],
        replaced: Sequence[FileGroup] | None = None,
    ) -> Instant:
        snapshot = transaction.snapshot
        writer = SliceWriter.of(snapshot, transaction.instant.requested, self.policy.memory_budget, transaction.attempt)
        with Dispatcher(self.executor, snapshot.storage, self.committer.clock) as dispatcher:
            stats = dispatcher.write(tasks, writer, transaction)
        summary = CommitSummary(operation, files_written=len(stats), bytes_written=sum(stat.size for stat in stats))
        if self.before_commit:
            self.before_commit()

        def metadata(now: Timeline) -> bytes:
            if replaced:
                clustering.check_untouched(snapshot.timeline, now, replaced)
            # The schema and checkpoints are those of now, as writers went on. Version 6 has us before those writes.
            carried = now.extra_metadata if now.version >= 8 else now.extra_metadata_at(transaction.instant.requested)
            carried = replace(carried, outside=passed_on(carried.outside, now, transaction.instant.requested))
            schema, completed = snapshot.at(Moment(now)).avro_schema, self.committer.time_of_completion(now)
            return encode_commit(now.version, summary, stats, schema, carried, replaced, completed=completed)

        return replace(transaction.complete(metadata), summary=summary)


def _groups(rewrites: Sequence[Rewrite]) -> list[FileGroup]:
    return [group for each in rewrites for group in each.groups]
