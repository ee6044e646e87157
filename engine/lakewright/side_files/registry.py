"""Cleaning, savepoints, restore, rollback, migration and the doctor find every kind of side file in this list."""

from collections.abc import Set

from lakewright.format import layout
from lakewright.side_files.checkpoints import CheckpointFiles
from lakewright.side_files.disposable import DigestFiles, IndexFiles, ScratchFiles
from lakewright.side_files.kind import RetainedCommits, SideFileKind, instant_of
from lakewright.side_files.strays import StrayFiles
from lakewright.side_files.tombstones import TombstoneFiles
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage
from lakewright.storage.base import LOCK_FILES

SIDE_FILE_KINDS: list[SideFileKind] = [
    TombstoneFiles(layout.TOMBSTONES, named_after_instant=True),
    CheckpointFiles(layout.CHECKPOINTS, copied_by_migration=True),
    IndexFiles(layout.KEYS, named_after_instant=True),
    DigestFiles(layout.DIGESTS),
    ScratchFiles(layout.SCRATCH),
    StrayFiles(layout.STRAYS),
    # These hold nothing of any row: the spare properties, the claims on pending instants, and the state of locks.
    *map(SideFileKind, (layout.SIDE_FILES, layout.ATTEMPTS, LOCK_FILES)),
]


def delete_written_by(storage: Storage, instants: Set[str]) -> None:
    """Delete the side files of instants that are being undone."""
    paths = (path for kind in SIDE_FILE_KINDS if kind.named_after_instant for path in kind.paths(storage))
    storage.delete_all(path for path in paths if instant_of(path) in instants)


def find_unreferenced(timeline: Timeline, earliest: str | None) -> list[tuple[SideFileKind, str]]:
    """Find the files that neither the commits from `earliest` on nor any savepoint needs."""
    if not earliest or not timeline.commits:
        return []
    timeline = timeline.with_archive_since(earliest)
    times = [each.last_time for each in timeline.by_completion if each.requested >= earliest]
    times = times or [timeline.by_completion[-1].last_time]
    endpoints = (times[0], times[-1], *map(timeline.completion_of, timeline.savepoints))
    retained = RetainedCommits(timeline, times[0], list(map(timeline.extra_metadata_at, endpoints)))
    return [(kind, path) for kind in SIDE_FILE_KINDS for path in kind.unreferenced(retained)]
