"""A restore discards every commit that completed after a chosen one, and all work under way.

Checkpoints and tombstones are those of the last commit, so they go back with the rows. Our readers see the whole
restore from the moment that its plan is on the timeline.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from functools import partial

from rich.filesize import decimal as readable_size

from lakewright.cdc.truncate import source_checkpoints
from lakewright.commit.committer import Committer
from lakewright.commit.ownership import remove_heartbeat
from lakewright.commit.transaction import Transaction
from lakewright.errors import ConfigError, WriteConflictError
from lakewright.execution.grouping import group_by
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.read.times import Time
from lakewright.services import savepoints
from lakewright.services.archival import reactivate
from lakewright.services.service import Service, resume_pending, verb
from lakewright.side_files.registry import delete_written_by
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import files_written_by
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, Timeline
from lakewright.storage import Storage
from lakewright.text import counted

ACTION = "restore"


@dataclass(frozen=True, slots=True)
class RestoreReport:
    """This says what was discarded, or would be, to get back `to` a commit, and where the sources then stand."""

    to: str
    instant: Instant | None = None
    dry_run: bool = False
    discarded: tuple[Instant, ...] = ()
    files: int = 0
    bytes: int = 0
    savepoints: tuple[str, ...] = ()  # those of discarded commits, which go with them
    checkpoints: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Restore(Service[RestoreReport]):
    """Discard for good all that came after the commit `to`, which has a savepoint or is not yet cleaned.

    With `agreed`, a dry run's report, the restore is refused if it would discard a commit that is not in it.
    """

    to: Time
    _: KW_ONLY
    agreed: RestoreReport | None = None

    def __post_init__(self) -> None:
        if self.to is None:
            raise ConfigError("Say which commit to restore the table to: its requested time, or a datetime.")
        if not isinstance(self.agreed, RestoreReport | None):
            raise ConfigError("`agreed` takes the report of restore(..., dry_run=True). Give that, or leave it out.")
        super().__post_init__()

    def plan(self) -> RestoreReport:
        snapshot = self.committer.snapshot()
        return _plan(snapshot, savepoints.commit_at(snapshot, self.to))

    def execute(self) -> RestoreReport:
        """Hold the lock throughout, so that writers wait, and then start from the restored table."""
        finish_pending_restores(committer := self.committer)
        with committer.locked():
            snapshot = committer.snapshot()
            commit = savepoints.commit_at(snapshot, self.to)
            report = replace(_plan(snapshot, commit), dry_run=False)
            if self.agreed and not {i for i in report.discarded if i.completed} <= set(self.agreed.discarded):
                raise WriteConflictError(
                    f"{snapshot.storage.location} has new commits since the dry run. Nothing was discarded: look again."
                )
            if not report.discarded:
                return report
            reactivate(committer, snapshot.timeline, commit)
            targets = [{"commitTime": each.requested, "action": each.action} for each in reversed(report.discarded)]
            plan = {"instantsToRollback": targets, "savepointToRestoreTimestamp": report.to}
            encoded = records.encode(records.RESTORE_PLAN, plan)
            with Transaction.request(committer, snapshot, ACTION, encoded) as transaction:
                return replace(report, instant=_execute(transaction, committer))

    @classmethod
    def describe(cls, report: RestoreReport) -> list[str]:
        if not report.discarded:
            return [f"nothing came after {report.to}"]
        lost = f"{counted(len(report.discarded), 'instant')} and {counted(report.files, 'file')}"
        return [f"{verb(report, 'restore', 'restored')} to {report.to}, without {lost} ({readable_size(report.bytes)})"]


def _plan(snapshot: Snapshot, commit: Instant) -> RestoreReport:
    savepoints.restorable_slices(snapshot, commit)
    timeline = snapshot.timeline.with_archive_since(commit.requested)
    writes = (each for each in timeline.instants if each.action in WRITING)
    # In version 6, the logs of commits that stay may be named after a compaction that is still to come.
    staying = timeline.compactions_tied_to_logs
    later = [i for i in writes if i.last_time > commit.last_time or (i.state != "completed" and i not in staying)]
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
        checkpoints=source_checkpoints(timeline.extra_metadata_at(commit.last_time).checkpoints),
    )


def finish_pending_restores(committer: Committer) -> None:
    """Complete the restores whose process died."""
    for transaction in resume_pending(committer, lambda timeline: timeline.pending(ACTION)):
        with transaction, committer.locked():
            _execute(transaction, committer)


def _execute(transaction: Transaction, committer: Committer) -> Instant:
    started, storage, timeline = committer.clock.now(), committer.storage, committer.snapshot().timeline
    targets = timeline.plan(transaction.instant).get("instantsToRollback") or []
    files: dict[str, list[DataFile]] = {target["commitTime"]: [] for target in targets}
    for file in files_written_by(timeline, files.keys()):
        files[file.instant].append(file)
    _delete_instants(timeline, files)
    milliseconds = (committer.clock.now() - started) // timedelta(milliseconds=1)
    record = partial(rollback_record, transaction.instant.requested, milliseconds, storage=storage)
    results = {target["commitTime"]: [record(target, files[target["commitTime"]])] for target in targets}
    metadata = {
        "startRestoreTime": transaction.instant.requested,
        "timeTakenInMillis": milliseconds,
        "instantsToRollback": list(files),
        "hoodieRestoreMetadata": results,
        "restoreInstantInfo": targets,
    }
    return transaction.complete(lambda _: records.encode(records.RESTORE, metadata))


def _delete_instants(timeline: Timeline, files: Mapping[str, list[DataFile]]) -> None:
    """Delete instants from the archive and the timeline, then their files, which are given by instant."""
    storage = timeline.storage
    timeline.dialect.archive_writer(storage).remove(files.keys())
    completed_first = sorted(timeline.files.listed, key=lambda each: each.state != "completed")
    listed = group_by(completed_first, lambda each: each.requested)
    # In the reverse of their completion, each commit before its files, so that Hudi too always sees a whole one.
    completions = {i.requested: i.completed for i in timeline.files.listed if i.action in WRITING and i.completed}
    for time in sorted(files, key=lambda time: completions.get(time, "~"), reverse=True):
        for each in listed[time]:
            storage.delete(timeline.files.path(each))
    storage.delete_all(file.path for some in files.values() for file in some)
    delete_written_by(storage, files.keys())
    for time in sorted(files.keys() - completions.keys()):
        storage.delete_folder(layout.join(layout.MARKERS, time))
        remove_heartbeat(storage, time)


def rollback_record(
    time: str, milliseconds: int, target: records.Record, deleted: Sequence[DataFile], storage: Storage
) -> records.Record:
    """Build Hudi's metadata of one undone instant, which restores and rollbacks both store."""
    partitions = {}
    for name, files in group_by(deleted, lambda file: file.partition).items():
        paths = [f"{storage.location}/{file.path}" for file in files]
        partitions[name] = {"partitionPath": name, "successDeleteFiles": paths, "failedDeleteFiles": []}
    return {
        "startRollbackTime": time,
        "timeTakenInMillis": milliseconds,
        "totalFilesDeleted": len(deleted),
        "commitsRollback": [target["commitTime"]],
        "instantsRollback": [target],
        "partitionMetadata": partitions,
    }
