"""This module removes what a process leaves behind if it dies, or wakes after others took its work away."""

from collections import defaultdict
from collections.abc import Iterable

from lakewright.commit.committer import Committer
from lakewright.commit.ownership import remove_heartbeat
from lakewright.commit.task_fence import open_fences
from lakewright.format import layout, records
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.side_files.registry import delete_written_by
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import files_written_by
from lakewright.snapshot.timeline import Timeline


def remove_unnamed_files(timeline: Timeline, completed: Instant) -> None:
    """Delete the files that a commit does not name: a compaction's other attempts, and a task's other runs."""
    if completed.action not in WRITE_ACTIONS or not (commit := timeline.metadata(completed)).extra_metadata:
        return
    named = {file.name for file in commit.files}
    is_compaction = completed.action == "commit" and commit.is_service
    if is_compaction or any(name and name.is_task_output for name in map(DataFileName.parse, named)):
        for file in files_written_by(timeline, {completed.requested}, ours=True):
            if file.name not in named and (is_compaction or file.parsed.is_task_output):
                timeline.storage.delete(file.path)


def planned_logs(timeline: Timeline) -> set[str]:
    """Return the names of the logs in pending compactions, where those may include unfinished writes'."""
    plans = map(timeline.plan, timeline.compactions_tied_to_logs)
    return {name for plan in plans for each in plan.get("operations") or () for name in each["deltaFilePaths"]}


def remove_uncommitted(timeline: Timeline, requested: str, files: Iterable[DataFile]) -> None:
    """Delete the files of a write that can no longer commit.

    A log that a plan names is only emptied, or Spark could never run that plan.
    """
    storage, planned, paths = timeline.storage, planned_logs(timeline), []
    for file in files:
        if file.name in planned:
            storage.touch(file.path)
        else:
            paths.append(file.path)
    storage.delete_all(paths)
    delete_written_by(storage, {requested})


def rollback_plan(timeline: Timeline, instant: Instant, gave_way: bool = False) -> bytes:
    """Encode the plan to roll an instant back. With `gave_way`, it was alive and only stood in a write's way."""
    paths = defaultdict(list)
    for file in files_written_by(timeline, {instant.requested}, ours=instant.action != "deltacommit"):
        paths[file.partition].append(f"{timeline.storage.location}/{file.path}")
    plan = {
        "instantToRollback": {"commitTime": instant.requested, "action": instant.action},
        "RollbackRequests": [{"partitionPath": name, "filesToBeDeleted": files} for name, files in paths.items()],
        "extraMetadata": {records.GAVE_WAY: "true"} if gave_way else None,
    }
    return records.encode(records.ROLLBACK_PLAN, plan)


def never_committed(timeline: Timeline, time: str) -> bool:
    """Return whether a time is no commit's. Unlike Hudi, we check a time before the active timeline too."""
    if found := timeline.find(time):
        return found.state != "completed"
    return not timeline.is_committed(time) or timeline.is_stray(time)


def remove_finished_heartbeats(timeline: Timeline, times: Iterable[str]) -> set[str]:
    """On an object store each short write leaves its heartbeat. Delete those among `times`, and return their times."""
    if not timeline.storage.uploads_whole_files:
        return set()
    finished = {time for time in times if (found := timeline.find(time)) and found.completed}
    timeline.storage.delete_all(layout.join(layout.HEARTBEATS, time) for time in sorted(finished))
    return finished


def sweep(committer: Committer) -> None:
    """Remove the traces of instants that are no longer pending."""
    storage = committer.storage
    folders = layout.MARKERS, layout.HEARTBEATS, layout.ATTEMPTS
    marked, beaten, attempted = ({e.name for e in storage.list(folder) if e.name.isdigit()} for folder in folders)
    times = marked | beaten | attempted
    # Taking the lock also finishes a commit whose process died at the commit point.
    with committer.locked():
        timeline = committer.snapshot().timeline
    times -= remove_finished_heartbeats(timeline, beaten - marked - attempted)
    for time in sorted(times - {instant.requested for instant in timeline.pending()}):
        if not (completed := timeline.find(time)) and time > timeline.latest:
            continue  # never requested, so the time may yet be taken
        if time in attempted:
            storage.delete_all(open_fences(storage, time))
        if completed:
            remove_unnamed_files(timeline, completed)
        elif never_committed(timeline, time):
            remove_uncommitted(timeline, time, files_written_by(timeline, {time}))
        storage.delete_folder(layout.join(layout.MARKERS, time))
        storage.delete_folder(layout.attempts(time))
        remove_heartbeat(storage, time)
