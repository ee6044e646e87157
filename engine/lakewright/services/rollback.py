"""Rollback: removes a write, a clustering or a log compaction whose process died. None of it was ever visible."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.commit.committer import Committer
from lakewright.commit.leftovers import never_committed, remove_uncommitted, rollback_plan, sweep
from lakewright.commit.metadata_keeper import take_back
from lakewright.commit.ownership import forget_owner, is_abandoned
from lakewright.commit.runs import open_gates
from lakewright.commit.transaction import Transaction
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.interop.writers import Outsiders
from lakewright.services.schedule import unfinished
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import files_written_by
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, Timeline
from lakewright.storage import Storage
from lakewright.storage.committed import gone
from lakewright.storage.deleting import delete_all

ACTION = "rollback"

_MOST_AT_ONCE = 20


@dataclass(frozen=True, slots=True)
class RollbackReport:
    """The times of the dead writes that were removed, or would be, and of those left alone as they show life."""

    instant: Instant | None = None
    dry_run: bool = False
    rolled_back: tuple[str, ...] = ()
    files: int = 0
    live: tuple[str, ...] = ()


def preview(committer: Committer, outside: bool = False) -> RollbackReport:
    with committer.locked():
        snapshot = committer.snapshot()
        dead, live = _dead_and_live(snapshot, outside)
    files = len(files_written_by(snapshot.timeline, {write.requested for write in dead})) if dead else 0
    return RollbackReport(None, True, tuple(write.requested for write in dead), files, live)


def planned(timeline: Timeline) -> list[Instant]:
    """The pending rollbacks that may run. A revoked service that still lives first takes its own files back."""
    services = {each.requested: each for each in timeline.pending() if timeline.is_revocable(each)}

    def waits(rollback: Instant) -> bool:
        targets = (services[time] for time in timeline.undone_by(rollback) if time in services)
        return not all(is_abandoned(timeline.storage, each) for each in targets)

    return [each for each in timeline.pending(ACTION) if not waits(each)]


def _finish_planned(committer: Committer, report: RollbackReport) -> RollbackReport:
    for transaction in unfinished(committer, planned):
        with transaction:
            report = _execute([transaction], committer, report)
    return report


def run(committer: Committer, outside: bool = False) -> RollbackReport:
    """Dead writes go together, since each turn at the lock may mean waiting for every writer.

    With `outside`, silence is enough to show that another engine's work has died.
    """
    report = RollbackReport()
    while True:
        report = _finish_planned(committer, report)
        with ExitStack() as running:
            with committer.locked():
                snapshot = committer.snapshot()
                if planned(snapshot.timeline):
                    continue
                dead, live = _dead_and_live(snapshot, outside)
                plans = (rollback_plan(snapshot.timeline, write) for write in dead[:_MOST_AT_ONCE])
                transactions = [
                    running.enter_context(Transaction.request(committer, snapshot, ACTION, plan)) for plan in plans
                ]
            if transactions:
                report = _execute(transactions, committer, report, outside)
        if len(dead) <= _MOST_AT_ONCE:
            sweep(committer)
            return replace(report, live=live)


def _dead_and_live(snapshot: Snapshot, outside: bool) -> tuple[list[Instant], tuple[str, ...]]:
    timeline = snapshot.timeline
    pending = [*timeline.unfinished_writes, *filter(timeline.is_revocable, timeline.pending())]
    outsiders = Outsiders(timeline)
    if outside:
        # We execute no plan of theirs but a compaction's, so any other would hold its file groups for ever.
        theirs = (each for each in timeline.pending(*WRITING) if each not in pending)
        pending += [each for each in theirs if each.action != "compaction" or each in outsiders.pending]
    dead = [
        each for each in pending if (is_abandoned(snapshot.storage, each) if outside else outsiders.is_abandoned(each))
    ]
    return dead, tuple(write.requested for write in pending if write not in dead)


def _execute(
    transactions: Sequence[Transaction], committer: Committer, report: RollbackReport, outside: bool = False
) -> RollbackReport:
    results = [_remove(transaction, committer.clock, outside) for transaction in transactions]
    with committer.locked():
        for transaction, result in zip(transactions, results, strict=True):
            instant = _complete(transaction, result)
            rolled_back = (*report.rolled_back, *result["commitsRollback"])
            report = RollbackReport(instant, False, rolled_back, report.files + result["totalFilesDeleted"])
    return report


def _complete(transaction: Transaction, result: records.Record) -> Instant:
    return transaction.complete(lambda _: records.encode(records.ROLLBACK, result))


def _remove(transaction: Transaction, clock: Clock, outside: bool) -> records.Record:
    started, storage = clock.now(), transaction.snapshot.storage
    began = transaction.snapshot.timeline
    target = began.plan(transaction.instant).get("instantToRollback")
    if not target:
        transaction.check()  # its plan is gone only if another process has finished it
        raise gone(f"{storage.location}/{began.path_of(transaction.instant.pending('requested'))}")
    requested = target["commitTime"]

    def if_still_due() -> Timeline | None:
        """Another engine's plan may name a finished commit, or a compaction, which runs again after this rollback."""
        now = Timeline.load(storage, began.version, at_rest=True)
        is_pending = now.get(transaction.instant.requested) in now.pending()
        return now if is_pending and never_committed(now, requested) else None

    if (gates := open_gates(storage, requested)) and if_still_due():
        delete_all(storage, gates)  # its workers may still be running
    files, deleted = files_written_by(began, {requested}), []
    if now := if_still_due():
        take_back(storage, requested)
        remove_uncommitted(now, requested, files)
        deleted = files
        storage.delete_folder(layout.join(layout.MARKERS, requested))
        # The timeline's files go last: while they stand, a crash here leaves the write for the next rollback.
        if pending := now.get(requested):
            stays = pending not in now.unfinished_writes and not now.is_revocable(pending)  # for its next attempt
            storage.delete(now.path_of(pending.pending("inflight")))
            if not stays or (outside and pending.action != "compaction"):
                storage.delete(now.path_of(pending.pending("requested")))
        forget_owner(storage, requested)
    milliseconds = (clock.now() - started) // timedelta(milliseconds=1)
    return rollback_result(transaction.instant.requested, milliseconds, target, deleted, storage)


def rollback_result(
    time: str, milliseconds: int, target: records.Record, deleted: Sequence[DataFile], storage: Storage
) -> records.Record:
    paths = defaultdict(list)
    for file in deleted:
        paths[file.partition].append(f"{storage.location}/{file.path}")
    return {
        "startRollbackTime": time,
        "timeTakenInMillis": milliseconds,
        "totalFilesDeleted": len(deleted),
        "commitsRollback": [target["commitTime"]],
        "instantsRollback": [target],
        "partitionMetadata": {
            name: {"partitionPath": name, "successDeleteFiles": files, "failedDeleteFiles": []}
            for name, files in paths.items()
        },
    }
