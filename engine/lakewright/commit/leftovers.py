"""What a process leaves behind if it dies while tidying, or wakes after others took its work away."""

from collections.abc import Iterable

from lakewright.commit.committer import Committer
from lakewright.commit.ownership import forget_owner
from lakewright.format import layout
from lakewright.format.instants import Instant
from lakewright.snapshot.files import DataFile, list_data_files
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


def files_written_by(storage: Storage, requested: str) -> list[DataFile]:
    """Found by name, since markers are in a form of their own when Spark wrote them."""
    return [file for file in list_data_files(storage) if file.instant == requested]


def remove_unnamed_files(timeline: Timeline, completed: Instant) -> None:
    """Those of a compaction's other attempts."""
    if completed.action == "commit" and (commit := timeline.metadata(completed)).is_service and commit.carried:
        named = {file.name for file in commit.files}
        for file in files_written_by(timeline.storage, completed.requested):
            if file.name not in named:
                timeline.storage.delete(file.path)


def remove_uncommitted(storage: Storage, requested: str, files: Iterable[DataFile]) -> None:
    """Of a write that can no longer commit."""
    for path in (*(file.path for file in files), layout.tombstone_file(requested)):
        storage.delete(path)


def sweep(committer: Committer) -> None:
    """Remove the traces of instants that are no longer pending."""
    storage = committer.storage
    traces = (entry.name for f in (layout.MARKERS, layout.HEARTBEATS, layout.ATTEMPTS) for entry in storage.list(f))
    # Taking the lock also finishes a commit whose process died at the commit point.
    times = {name for name in traces if name.isdigit()}
    with committer.locked():
        timeline = committer.snapshot().timeline
    for time in sorted(times - {instant.requested for instant in timeline.pending()}):
        if completed := timeline.get(time):
            remove_unnamed_files(timeline, completed)
        elif time > max((instant.requested for instant in timeline.instants), default=""):
            continue  # never requested, so the time may yet be taken
        elif not timeline.is_committed(time) and time not in timeline.archive.instants:
            remove_uncommitted(storage, time, files_written_by(storage, time))
        storage.delete_folder(layout.join(layout.MARKERS, time))
        storage.delete_folder(layout.attempts(time))
        forget_owner(storage, time)
