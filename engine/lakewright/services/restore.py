"""Restore: discards every commit that completed after a chosen one, and all work under way.

Checkpoints and tombstones are those of the last commit, so they go back with the rows. Our readers see the whole
restore from the moment that its plan is on the timeline.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from lakewright.commit.committer import Committer
from lakewright.commit.history import archive_writer
from lakewright.commit.ownership import forget_owner
from lakewright.commit.transaction import Transaction
from lakewright.errors import WriteConflictError
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.read.times import Time
from lakewright.services import savepoints
from lakewright.services.archival import bring_back
from lakewright.services.rollback import rollback_result
from lakewright.services.schedule import unfinished
from lakewright.services.side_files import stored_tombstones
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import files_written_by
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, Timeline
from lakewright.storage.deleting import delete_all

ACTION = "restore"


@dataclass(frozen=True, slots=True)
class RestoreReport:
    """What was discarded, or would be, to get back `to` a commit, and where the sources then stand."""

    to: str
    instant: Instant | None = None
    dry_run: bool = False
    discarded: tuple[Instant, ...] = ()
    files: int = 0
    bytes: int = 0
    savepoints: tuple[str, ...] = ()  # those of discarded commits, which go with them
    checkpoints: Mapping[str, str] = field(default_factory=dict)


def preview(snapshot: Snapshot, commit: Instant) -> RestoreReport:
    savepoints.slices_at(snapshot, commit)
    timeline = snapshot.timeline.reaching(commit.requested)
    writes = (each for each in timeline.instants if each.action in WRITING)
    later = [each for each in writes if each.last_time > commit.last_time or not _outlasts_a_restore(each, timeline)]
    times = {each.requested for each in later}
    timeline.read_ahead(later)
    sizes = [file.size for file in files_written_by(timeline, times)]
    return RestoreReport(
        commit.requested,
        dry_run=True,
        discarded=tuple(replace(e, summary=timeline.metadata(e).summary) if e.completed else e for e in later),
        files=len(sizes),
        bytes=sum(sizes),
        savepoints=tuple(sorted(timeline.savepoints & times)),
        checkpoints=dict(timeline.extra_metadata_at(commit.last_time).checkpoints),
    )


def _outlasts_a_restore(earlier: Instant, timeline: Timeline) -> bool:
    """In version 6, the logs of commits that stay may be named after a compaction that is still to come."""
    return earlier.state == "completed" or (timeline.version < 8 and earlier.action == "compaction")


def run(committer: Committer, to: Time, agreed: RestoreReport | None) -> RestoreReport:
    """All under the lock, so that writers wait, and then start from the restored table."""
    finish(committer)
    with committer.locked():
        snapshot = committer.snapshot()
        commit = savepoints.commit_at(snapshot, to)
        report = replace(preview(snapshot, commit), dry_run=False)
        if agreed and not {i for i in report.discarded if i.completed} <= set(agreed.discarded):
            raise WriteConflictError(
                f"{snapshot.storage.location} has new commits since the dry run. Nothing was discarded: look again."
            )
        if not report.discarded:
            return report
        bring_back(committer, snapshot.timeline, commit)
        plan = {"instantsToRollback": _described(report.discarded[::-1]), "savepointToRestoreTimestamp": report.to}
        with Transaction.request(
            committer, snapshot, ACTION, records.encode(records.RESTORE_PLAN, plan)
        ) as transaction:
            return replace(report, instant=_execute(transaction, committer))


def finish(committer: Committer) -> None:
    """Complete the restores whose process died."""
    for transaction in unfinished(committer, lambda timeline: timeline.pending(ACTION)):
        with transaction, committer.locked():
            _execute(transaction, committer)


def _described(instants: Sequence[Instant]) -> list[records.Record]:
    return [{"commitTime": each.requested, "action": each.action} for each in instants]


def _execute(transaction: Transaction, committer: Committer) -> Instant:
    started, storage, timeline = committer.clock.now(), committer.storage, committer.snapshot().timeline
    targets = timeline.plan(transaction.instant).get("instantsToRollback") or []
    files: dict[str, list[DataFile]] = {target["commitTime"]: [] for target in targets}
    for file in files_written_by(timeline, files.keys()):
        files[file.instant].append(file)
    archive_writer(storage, timeline.version).remove(files.keys())
    listed = defaultdict(list)
    for each in sorted(timeline.files.listed, key=lambda each: each.state != "completed"):
        listed[each.requested].append(timeline.files.path(each))
    # In the reverse of their completion, each commit before its files, so that Hudi too always sees a whole one.
    completions = {
        each.requested: each.completed for each in timeline.files.listed if each.action in WRITING and each.completed
    }
    for time in sorted(files, key=lambda time: completions.get(time, "~"), reverse=True):
        for path in listed[time]:
            storage.delete(path)
    delete_all(storage, (file.path for some in files.values() for file in some))
    delete_all(storage, map(layout.tombstone_file, sorted(stored_tombstones(storage).intersection(files))))
    for time in sorted(files.keys() - completions.keys()):
        storage.delete_folder(layout.join(layout.MARKERS, time))
        forget_owner(storage, time)
    milliseconds = (committer.clock.now() - started) // timedelta(milliseconds=1)
    results = {
        target["commitTime"]: [
            rollback_result(transaction.instant.requested, milliseconds, target, files[target["commitTime"]], storage)
        ]
        for target in targets
    }
    metadata = {
        "startRestoreTime": transaction.instant.requested,
        "timeTakenInMillis": milliseconds,
        "instantsToRollback": list(files),
        "hoodieRestoreMetadata": results,
        "restoreInstantInfo": targets,
    }
    return transaction.complete(lambda _: records.encode(records.RESTORE, metadata))
