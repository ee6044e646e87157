"""A restore discards every commit that completed after a chosen one, and all work under way.

Checkpoints and tombstones are those of the last commit, so they go back with the rows. Our readers see the whole
restore from the moment that its plan is on the timeline.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from rich.filesize import decimal as readable_size

from lakewright.commit.committer import Committer
from lakewright.commit.ownership import remove_heartbeat
from lakewright.commit.transaction import Transaction
from lakewright.errors import ConfigError, WriteConflictError
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.read.times import Time
from lakewright.services import savepoints
from lakewright.services.archival import reactivate
from lakewright.services.scheduling import resume_pending
from lakewright.services.service import Service, verb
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
            with Transaction.request(committer, snapshot, ACTION, _encode_plan(report)) as transaction:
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
    later = [each for each in writes if each.last_time > commit.last_time or not _survives_restore(each, timeline)]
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


def _survives_restore(earlier: Instant, timeline: Timeline) -> bool:
    """In version 6, the logs of commits that stay may be named after a compaction that is still to come."""
    return earlier.state == "completed" or earlier in timeline.compactions_tied_to_logs


def finish_pending_restores(committer: Committer) -> None:
    """Complete the restores whose process died."""
    for transaction in resume_pending(committer, lambda timeline: timeline.pending(ACTION)):
        with transaction, committer.locked():
            _execute(transaction, committer)


def _encode_plan(plan: RestoreReport) -> bytes:
    targets = [{"commitTime": each.requested, "action": each.action} for each in reversed(plan.discarded)]
    return records.encode(records.RESTORE_PLAN, {"instantsToRollback": targets, "savepointToRestoreTimestamp": plan.to})


def _execute(transaction: Transaction, committer: Committer) -> Instant:
    started, storage, timeline = committer.clock.now(), committer.storage, committer.snapshot().timeline
    targets = timeline.plan(transaction.instant).get("instantsToRollback") or []
    files: dict[str, list[DataFile]] = {target["commitTime"]: [] for target in targets}
    for file in files_written_by(timeline, files.keys()):
        files[file.instant].append(file)
    _delete_instants(timeline, files)
    milliseconds = (committer.clock.now() - started) // timedelta(milliseconds=1)
    results = {
        target["commitTime"]: [
            rollback_record(transaction.instant.requested, milliseconds, target, files[target["commitTime"]], storage)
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


def _delete_instants(timeline: Timeline, files: Mapping[str, list[DataFile]]) -> None:
    """Delete instants from the archive and the timeline, then their files, which are given by instant."""
    storage = timeline.storage
    timeline.dialect.archive_writer(storage).remove(files.keys())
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
    storage.delete_all(file.path for some in files.values() for file in some)
    delete_written_by(storage, files.keys())
    for time in sorted(files.keys() - completions.keys()):
        storage.delete_folder(layout.join(layout.MARKERS, time))
        remove_heartbeat(storage, time)


def rollback_record(
    time: str, milliseconds: int, target: records.Record, deleted: Sequence[DataFile], storage: Storage
) -> records.Record:
    """Build Hudi's metadata of one undone instant, which restores and rollbacks both store."""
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
