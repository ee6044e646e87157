"""A stray is a base file that belongs to no instant, and that misleads Spark while it lies in its partition.

Spark attaches a group's logs to it, and so reads none of them. Or it is older than the active timeline, and Spark
takes it for committed. A write that has undone itself leaves one if its upload lands late.
"""

from contextlib import suppress

from lakewright.commit.committer import Committer
from lakewright.commit.metadata_updater import MetadataUpdater
from lakewright.format import layout
from lakewright.services.listing import classify_orphans
from lakewright.services.state import TableState
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.timeline import Timeline


def find_strays(state: TableState) -> list[DataFile]:
    """Look for none during a cleaning backlog, when the table's files might not fit in memory."""
    snapshot, timeline = state.snapshot, state.snapshot.timeline
    if state.cleaning_backlog:
        return []
    suspects = [file for file in snapshot.inventory.uncommitted if not file.is_log and not timeline.get(file.instant)]
    if not suspects:
        return []
    with_logs = {each.group: each.instant for each in snapshot.latest_slices if each.logs}
    suspects = [f for f in suspects if timeline.is_stray(f.instant) or f.instant > with_logs.get(f.group, "~")]
    # The listing may have seen a write that began after the timeline was loaded.
    failed, unexplained = classify_orphans(suspects, Timeline.load(snapshot.storage, timeline.version))
    return failed + unexplained


def remove_strays(committer: Committer, strays: list[DataFile]) -> tuple[str, ...]:
    """Return the paths that were removed. A file that may be a lost commit's is moved to the side files instead."""
    if not strays:
        return ()
    storage = committer.storage
    with committer.locked():
        timeline = committer.snapshot().timeline
        failed, unexplained = classify_orphans(strays, timeline)
        paths = tuple(file.path for file in (*failed, *unexplained))
        if paths and (updater := MetadataUpdater.of(committer, timeline)):
            updater.forget(paths)
    for file in unexplained:
        with suppress(FileNotFoundError):  # Another process was quicker.
            storage.put_if_absent(layout.stray_file(file.name), storage.get(file.path))
    storage.delete_all(paths)
    return paths
