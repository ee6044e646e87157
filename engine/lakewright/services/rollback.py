"""A rollback removes a write, a clustering or a log compaction whose process died. None of it was ever visible."""

from collections.abc import Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.commit.cleanup import never_committed, remove_uncommitted, rollback_plan, sweep
from lakewright.commit.committer import Committer
from lakewright.commit.ownership import is_abandoned, remove_heartbeat
from lakewright.commit.task_fence import open_fences
from lakewright.commit.transaction import Transaction
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.interop.sharing import open_committer
from lakewright.interop.writers import OtherWriters
from lakewright.services.restore import finish_pending_restores, rollback_record
from lakewright.services.service import BENEFIT_PER_DEAD_INSTANT, Due, Report, Service, resume_pending, verb
from lakewright.services.state import TableState
from lakewright.services.strays import find_strays, remove_strays
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import files_written_by
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, FileGroup, Timeline
from lakewright.storage.committed import missing_file_error
from lakewright.text import counted

ACTION = "rollback"

_MOST_AT_ONCE = 20


@dataclass(frozen=True, slots=True)
class RollbackReport:
    """`rolled_back` has the times of the dead writes that were removed, or would be, and `live` those left alone."""

    instant: Instant | None = None
    dry_run: bool = False
    rolled_back: tuple[str, ...] = ()
    files: int = 0
    live: tuple[str, ...] = ()
    strays: tuple[str, ...] = ()  # the paths of base files that belonged to no instant, and misled Spark


@dataclass(kw_only=True)
class Rollback(Service[RollbackReport]):
    """Remove the work whose process has died and any stray base file, and leave what lives alone.

    `outside` says that other engines' jobs have ended for good, so their work goes after ten minutes of silence.
    """

    outside: bool = False

    file_counts = ("files", "rolled_back")
    runs_in_backlog = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.committer = open_committer(self.context, take_turns=self.outside)

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        timeline = state.snapshot.timeline
        # Another engine's clustering or log compaction is left for it to execute.
        ours = [*_undoable_instants(timeline), *timeline.pending(ACTION, "restore")]
        if not (dead := [each for each in state.abandoned_instants if each in ours]):
            count = len(find_strays(state))
            return Due(counted(count, "stray base file"), BENEFIT_PER_DEAD_INSTANT * count, count) if count else None
        reason = f"nothing works on the {dead[0].action} {dead[0].requested}"
        return Due(reason, BENEFIT_PER_DEAD_INSTANT * len(dead), len(dead))

    def plan(self) -> RollbackReport:
        with self.committer.locked():
            snapshot = self.committer.snapshot()
            dead, live = _dead_and_live(snapshot, self.outside)
        files = len(files_written_by(snapshot.timeline, {write.requested for write in dead})) if dead else 0
        strays = tuple(file.path for file in self._strays())
        return RollbackReport(None, True, tuple(write.requested for write in dead), files, live, strays)

    def execute(self) -> RollbackReport:
        finish_pending_restores(self.committer)
        report = roll_back_dead_work(self.committer, self.outside)
        return replace(report, strays=remove_strays(self.committer, self._strays()))

    def _strays(self) -> list[DataFile]:
        context = self.context
        return find_strays(
            TableState(Snapshot.load(context.storage), context.policy, self.retention, context.clock.now())
        )

    @classmethod
    def describe(cls, report: RollbackReport) -> list[str]:
        strays = [f"{verb(report, 'remove', 'removed')} the stray base file {path}" for path in report.strays]
        clauses = [*describe_rolled_back(report, report.rolled_back), *strays] or ["nothing to roll back"]
        if report.files:
            clauses.append(f"{verb(report, 'delete', 'deleted')} {counted(report.files, 'file')}")
        return [*clauses, *(f"left the write {time} alone, as it shows life" for time in report.live)]


def describe_rolled_back(report: Report, times: Sequence[str]) -> list[str]:
    return [f"{verb(report, 'roll back', 'rolled back')} the dead write {time}" for time in times]


def runnable_plans(timeline: Timeline) -> list[Instant]:
    """Return the pending rollbacks that may run. A revoked service that still lives first takes its own files back."""
    services = {each.requested: each for each in timeline.pending() if timeline.is_revocable(each)}

    def waits(rollback: Instant) -> bool:
        targets = (services[time] for time in timeline.undone_by(rollback) if time in services)
        return not all(is_abandoned(timeline, each) for each in targets)

    return [each for each in timeline.pending(ACTION) if not waits(each)]


def roll_back_dead_work(committer: Committer, outside: bool = False) -> RollbackReport:
    """Roll back many dead instants together, since each turn at the lock may mean waiting for every writer."""
    report = RollbackReport()
    while True:
        for transaction in resume_pending(committer, runnable_plans):
            with transaction:
                report = _execute([transaction], committer, report)
        with ExitStack() as running:
            with committer.locked():
                snapshot = committer.snapshot()
                if runnable_plans(snapshot.timeline):
                    continue
                dead, live = _dead_and_live(snapshot, outside)
                plans = (rollback_plan(snapshot.timeline, write) for write in dead[:_MOST_AT_ONCE])
                requests = (Transaction.request(committer, snapshot, ACTION, plan) for plan in plans)
                transactions = list(map(running.enter_context, requests))
            if transactions:
                report = _execute(transactions, committer, report, outside)
        if len(dead) <= _MOST_AT_ONCE:
            sweep(committer)
            return replace(report, live=live)


def _undoable_instants(timeline: Timeline) -> list[Instant]:
    return [*timeline.unfinished_writes, *filter(timeline.is_revocable, timeline.pending())]


def _dead_and_live(snapshot: Snapshot, outside: bool) -> tuple[list[Instant], tuple[str, ...]]:
    timeline = snapshot.timeline
    pending, other_writers = _undoable_instants(timeline), OtherWriters(timeline)
    if outside:
        # We execute no plan of theirs but a compaction's, so any other would hold its file groups for ever.
        theirs = (each for each in timeline.pending(*WRITING) if each not in pending)
        pending += [each for each in theirs if each.action != "compaction" or each in other_writers.pending]
    dead = [each for each in pending if (is_abandoned(timeline, each) if outside else other_writers.is_abandoned(each))]
    return dead, tuple(write.requested for write in pending if write not in dead)


def _execute(
    transactions: Sequence[Transaction], committer: Committer, report: RollbackReport, outside: bool = False
) -> RollbackReport:
    results = [_remove_target(transaction, committer.clock, outside) for transaction in transactions]
    with committer.locked():
        for transaction, result in zip(transactions, results, strict=True):
            instant = transaction.complete(lambda _: records.encode(records.ROLLBACK, result))  # noqa: B023
            rolled_back = (*report.rolled_back, *result["commitsRollback"])
            report = RollbackReport(instant, False, rolled_back, report.files + result["totalFilesDeleted"])
    return report


def _remove_target(transaction: Transaction, clock: Clock, outside: bool) -> records.Record:
    """Delete the files of the instant that a rollback's plan names, and return the rollback's metadata."""
    started, storage, began = clock.now(), transaction.snapshot.storage, transaction.snapshot.timeline
    if not (target := began.plan(transaction.instant).get("instantToRollback")):
        transaction.check()  # Its plan is gone only if another process has finished it.
        raise missing_file_error(f"{storage.location}/{began.path_of(transaction.instant.pending('requested'))}")
    requested = target["commitTime"]

    def timeline_if_still_due() -> Timeline | None:
        """Another engine's plan may name a finished commit, or a compaction, which runs again after this rollback."""
        now = Timeline.load(storage, began.version, at_rest=True)
        is_pending = now.get(transaction.instant.requested) in now.pending()
        return now if is_pending and never_committed(now, requested) else None

    if (fences := open_fences(storage, requested)) and timeline_if_still_due():
        storage.delete_all(fences)  # Its workers may still be running.
    files, deleted = files_written_by(began, {requested}), []
    if now := timeline_if_still_due():
        for listener in transaction.committer.listeners:
            listener.before_undo(transaction.committer, requested)
        remove_uncommitted(now, requested, files)
        deleted = files
        storage.delete_folder(layout.join(layout.MARKERS, requested))
        # The timeline's files go last: while they stand, a crash here leaves the write for the next rollback.
        if pending := now.get(requested):
            stays = pending not in now.unfinished_writes and not now.is_revocable(pending)  # for its next attempt
            storage.delete(now.path_of(pending.pending("inflight")))
            if not stays or (outside and pending.action != "compaction"):
                storage.delete(now.path_of(pending.pending("requested")))
        remove_heartbeat(storage, requested)
    milliseconds = (clock.now() - started) // timedelta(milliseconds=1)
    return rollback_record(transaction.instant.requested, milliseconds, target, deleted, storage)
