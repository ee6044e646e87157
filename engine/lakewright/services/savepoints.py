"""Savepoints: commits whose files no cleaning takes, so that the table can be restored to them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from lakewright.commit.committer import Committer
from lakewright.errors import BusyError, ConfigError, TimeRangeError
from lakewright.format import records
from lakewright.format.instants import Instant
from lakewright.read.times import Time, instant_time
from lakewright.services.archival import bring_back
from lakewright.services.side_files import stored_tombstones
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage.committed import error_context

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
    """The commit that was saved or released, or would be, and the files that it needs."""

    commit: str
    dry_run: bool = False
    files: int = 0
    bytes: int = 0
    existed: bool = False


def commit_at(snapshot: Snapshot, at: Time | None) -> Instant:
    """The commit with that requested time, the last to complete by that datetime, or the latest."""
    timeline, location = snapshot.timeline, snapshot.storage.location
    if at is None:
        if not timeline.commits:
            raise ConfigError(f"{location} has no commit yet. Write to it first.")
        return timeline.by_completion[-1]
    time = instant_time(at, snapshot.properties.zone)
    commits = timeline.reaching(time).by_completion
    is_instant = isinstance(at, str) and at.isdigit()
    found = [each for each in commits if (time in each.completion if is_instant else each.last_time <= time)]
    if not found:
        raise TimeRangeError(
            f"{location} has no completed commit {'of' if is_instant else 'by'} the time {time}. "
            "Take one from `lakewright timeline`."
        )
    return found[-1]


def slices_at(snapshot: Snapshot, commit: Instant) -> list[FileSlice]:
    """The table as it was once that commit had completed. Raise if any of it is cleaned away."""
    timeline = snapshot.timeline.reaching(commit.requested)
    past = snapshot.at(Moment(timeline, completed_by=commit.completion))
    is_kept = commit.requested in timeline.savepoints or commit == timeline.by_completion[-1]
    has_tombstones = stored_tombstones(snapshot.storage).issuperset(
        timeline.extra_metadata_at(commit.last_time).tombstone_files
    )
    if not has_tombstones or (commit.requested < (timeline.earliest_retained or "") and not is_kept):
        raise past.cleaned_error(f"as of {commit.requested}")
    if not is_kept and (cleanings := timeline.pending("clean")):
        raise BusyError(
            f"The cleaning {cleanings[0].requested} of {snapshot.storage.location} may take files of that time. "
            "Let it finish, or run `lakewright clean`, then run this again."
        )
    return past.file_slices


def save(committer: Committer, at: Time | None, comment: str, dry_run: bool) -> SavepointReport:
    if not isinstance(comment, str) or len(comment) > _MOST_COMMENT:
        raise ConfigError(f"A savepoint's comment is text of up to {_MOST_COMMENT} characters. Shorten it.")
    with committer.locked():
        snapshot = committer.snapshot()
        timeline, commit = snapshot.timeline, commit_at(snapshot, at)
        files = [file for each in slices_at(snapshot, commit) for file in each.files]
        existed = commit.requested in timeline.savepoints
        report = SavepointReport(commit.requested, dry_run, len(files), sum(file.size for file in files), existed)
        if dry_run or existed:
            return report
        names = defaultdict(list)
        for file in files:
            names[file.partition].append(file.name)
        metadata = {
            "savepointedBy": "lakewright",
            "savepointedAt": round(committer.clock.now().timestamp() * 1000),
            "comments": comment.encode(errors="backslashreplace").decode(),
            "partitionMetadata": {path: {"partitionPath": path, "savepointDataFile": names[path]} for path in names},
        }
        # Hudi's restore undoes only what is active.
        bring_back(committer, timeline, commit)
        savepoint = Instant(commit.requested, ACTION, "completed", committer.next_time(timeline))
        committer.publish(timeline.path_of(savepoint), records.encode(records.SAVEPOINT, metadata))
        committer.storage.put_if_absent(timeline.path_of(savepoint.pending("inflight")), b"")
    return report


def release(committer: Committer, at: Time, dry_run: bool) -> SavepointReport:
    with committer.locked():
        snapshot = committer.snapshot()
        time, saved = instant_time(at, snapshot.properties.zone), {e.commit: e for e in listed(snapshot.timeline)}
        if time not in saved:
            choices = f"It has: {', '.join(saved)}." if saved else "It has none."
            raise ConfigError(f"{snapshot.storage.location} has no savepoint of {time}. {choices}")
        report = SavepointReport(time, files=saved[time].files, existed=True)
        if not dry_run:
            remove(snapshot.timeline, time)
    return replace(report, dry_run=dry_run)


def remove(timeline: Timeline, commit: str) -> None:
    files = (each for each in timeline.files.listed if (each.requested, each.action) == (commit, ACTION))
    for each in sorted(files, key=lambda each: each.state == "completed"):
        timeline.storage.delete(timeline.files.path(each))


def listed(timeline: Timeline) -> list[Savepoint]:
    savepoints = {time: Savepoint(time, None, "", 0) for time in sorted(timeline.savepoints)}
    for each in timeline.files.listed:
        if each.action == ACTION and each.state == "completed" and each.requested in savepoints:
            with error_context(timeline.storage, path := timeline.files.path(each)):
                saved = records.decode(timeline.storage.get(path))
            made = datetime.fromtimestamp(saved["savepointedAt"] / 1000, UTC) if saved else None
            files = sum(len(names["savepointDataFile"]) for names in saved.get("partitionMetadata", {}).values())
            savepoints[each.requested] = Savepoint(each.requested, made, saved.get("comments", ""), files)
    return list(savepoints.values())
