"""A savepoint is a commit whose files no cleaning takes, so that the table can be restored to it."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime

from rich.filesize import decimal as readable_size

from lakewright.errors import BusyError, ConfigError, TimeRangeError
from lakewright.format import records
from lakewright.format.instants import Instant
from lakewright.read.times import Time, instant_time
from lakewright.services.archival import reactivate
from lakewright.services.service import Service, verb
from lakewright.side_files.registry import SIDE_FILE_KINDS
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage.committed import error_context
from lakewright.text import counted

ACTION = "savepoint"

_MOST_COMMENT = 1000


@dataclass(frozen=True, slots=True)
class Savepoint:
    commit: str  # its requested time
    made: datetime | None
    comment: str
    files: int


@dataclass(frozen=True, slots=True)
class SavepointReport:
    """This names the commit that was saved or released, or would be, and counts the files that it needs."""

    commit: str
    dry_run: bool = False
    files: int = 0
    bytes: int = 0
    existed: bool = False


class _SavepointService(Service[SavepointReport]):
    def plan(self) -> SavepointReport:
        with self.committer.locked():
            return self._apply(self.committer.snapshot(), dry_run=True)

    def execute(self) -> SavepointReport:
        with self.committer.locked():
            return self._apply(self.committer.snapshot(), dry_run=False)

    @abstractmethod
    def _apply(self, snapshot: Snapshot, dry_run: bool) -> SavepointReport: ...

    @classmethod
    def instant_time(cls, report: SavepointReport) -> str:
        return report.commit


@dataclass
class CreateSavepoint(_SavepointService):
    """This service saves the commit `at`, by default the latest."""

    at: Time | None = None
    _: KW_ONLY
    comment: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.comment, str) or len(self.comment) > _MOST_COMMENT:
            raise ConfigError(f"A savepoint's comment is text of up to {_MOST_COMMENT} characters. Shorten it.")
        super().__post_init__()

    def _apply(self, snapshot: Snapshot, dry_run: bool) -> SavepointReport:
        committer, timeline, commit = self.committer, snapshot.timeline, commit_at(snapshot, self.at)
        files = [file for each in restorable_slices(snapshot, commit) for file in each.files]
        existed = commit.requested in timeline.savepoints
        if not (dry_run or existed):
            reactivate(committer, timeline, commit)  # Hudi's restore undoes only what is active.
            savepoint = Instant(commit.requested, ACTION, "completed", committer.next_time(timeline))
            committer.publish(timeline.path_of(savepoint), self._encode(files))
            committer.storage.put_if_absent(timeline.path_of(savepoint.pending("inflight")), b"")
        return SavepointReport(commit.requested, dry_run, len(files), sum(file.size for file in files), existed)

    @classmethod
    def describe(cls, report: SavepointReport) -> list[str]:
        if report.existed:
            return [f"the commit {report.commit} has a savepoint already"]
        files = f"{counted(report.files, 'file')} ({readable_size(report.bytes)})"
        return [f"{verb(report, 'save', 'saved')} the commit {report.commit}, with {files}"]

    def _encode(self, files: list[DataFile]) -> bytes:
        names = defaultdict(list)
        for file in files:
            names[file.partition].append(file.name)
        metadata = {
            "savepointedBy": "lakewright",
            "savepointedAt": round(self.context.clock.now().timestamp() * 1000),
            "comments": self.comment.encode(errors="backslashreplace").decode(),
            "partitionMetadata": {path: {"partitionPath": path, "savepointDataFile": names[path]} for path in names},
        }
        return records.encode(records.SAVEPOINT, metadata)


@dataclass
class ReleaseSavepoint(_SavepointService):
    """Release the savepoint of a commit, so that cleaning and archival can go on."""

    at: Time

    @classmethod
    def describe(cls, report: SavepointReport) -> list[str]:
        return [f"{verb(report, 'release', 'released')} the savepoint of {report.commit}"]

    def _apply(self, snapshot: Snapshot, dry_run: bool) -> SavepointReport:
        time = instant_time(self.at, snapshot.properties.zone)
        savepoints = {each.commit: each for each in list_savepoints(snapshot.timeline)}
        if time not in savepoints:
            choices = f"It has: {', '.join(savepoints)}." if savepoints else "It has none."
            raise ConfigError(f"{snapshot.storage.location} has no savepoint of {time}. {choices}")
        if not dry_run:
            states = (
                each for each in snapshot.timeline.files.listed if (each.requested, each.action) == (time, ACTION)
            )
            for each in sorted(states, key=lambda each: each.state == "completed"):
                snapshot.storage.delete(snapshot.timeline.files.path(each))
        return SavepointReport(time, dry_run, files=savepoints[time].files, existed=True)


def commit_at(snapshot: Snapshot, at: Time | None) -> Instant:
    """Find the commit with that requested time, the last to complete by that datetime, or the latest."""
    timeline, location = snapshot.timeline, snapshot.storage.location
    if at is None:
        if not timeline.commits:
            raise ConfigError(f"{location} has no commit yet. Write to it first.")
        return timeline.by_completion[-1]
    time = instant_time(at, snapshot.properties.zone)
    commits = timeline.with_archive_since(time).by_completion
    is_instant = isinstance(at, str) and at.isdigit()
    found = [each for each in commits if (time in each.completion if is_instant else each.last_time <= time)]
    if not found:
        raise TimeRangeError(
            f"{location} has no completed commit {'of' if is_instant else 'by'} the time {time}. "
            "Take one from `lakewright timeline`."
        )
    return found[-1]


def restorable_slices(snapshot: Snapshot, commit: Instant) -> list[FileSlice]:
    """Return the table's slices as of a commit's completion. Raise if any of their files is cleaned away."""
    timeline = snapshot.timeline.with_archive_since(commit.requested)
    past = snapshot.at(Moment(timeline, completed_by=commit.completion))
    is_kept = commit.requested in timeline.savepoints or commit == timeline.by_completion[-1]
    extra = timeline.extra_metadata_at(commit.last_time)
    has_side_files = all(kind.is_complete(snapshot.storage, extra) for kind in SIDE_FILE_KINDS)
    if not has_side_files or (commit.requested < (timeline.earliest_retained or "") and not is_kept):
        raise past.cleaned_error(f"as of {commit.requested}")
    if not is_kept and (cleanings := timeline.pending("clean")):
        raise BusyError(
            f"The cleaning {cleanings[0].requested} of {snapshot.storage.location} may take files of that time. "
            "Let it finish, or run `lakewright clean`, then run this again."
        )
    return past.file_slices


def list_savepoints(timeline: Timeline) -> list[Savepoint]:
    savepoints = {time: Savepoint(time, None, "", 0) for time in sorted(timeline.savepoints)}
    for each in timeline.files.listed:
        if each.action == ACTION and each.state == "completed" and each.requested in savepoints:
            with error_context(timeline.storage, path := timeline.files.path(each)):
                saved = records.decode(timeline.storage.get(path))
            made = datetime.fromtimestamp(saved["savepointedAt"] / 1000, UTC) if saved else None
            files = sum(len(names["savepointDataFile"]) for names in saved.get("partitionMetadata", {}).values())
            savepoints[each.requested] = Savepoint(each.requested, made, saved.get("comments", ""), files)
    return list(savepoints.values())
