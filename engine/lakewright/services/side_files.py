"""Finds the tombstone files and checkpoint files that no retained commit needs. Hudi's plans know nothing of them."""

from collections.abc import Iterator

from lakewright.format import layout
from lakewright.format.commits import ExtraMetadata
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage

# A checkpoint's file is put just before its commit, so a young one may be about to be named.
_YOUNG_SECONDS = 3600


def stored_tombstones(storage: Storage) -> set[str]:
    """The instants that have a tombstone file."""
    return {entry.name.partition(".")[0] for entry in storage.list(layout.TOMBSTONES)}


def unneeded(timeline: Timeline, earliest: str | None) -> list[str]:
    """By the commits from `earliest` on, and by savepoints."""
    if not earliest or not timeline.commits:
        return []
    timeline = timeline.reaching(earliest)
    retained = [each.last_time for each in timeline.by_completion if each.requested >= earliest]
    retained = retained or [timeline.by_completion[-1].last_time]
    saved = [timeline.completion_of(time) for time in timeline.savepoints]
    ends = [timeline.extra_metadata_at(time) for time in (retained[0], retained[-1], *saved)]
    return [*_tombstones(timeline, retained[0], ends), *_checkpoints(timeline, retained[0], ends)]


def _tombstones(timeline: Timeline, horizon: str, ends: list[ExtraMetadata]) -> Iterator[str]:
    """A file that has been merged into a later one is never named again."""
    kept = {time for carried in ends for time in carried.tombstone_files}
    for time in sorted(stored_tombstones(timeline.storage) - kept):
        if time < horizon and timeline.is_committed(time) and timeline.completion_of(time) <= horizon:
            yield layout.tombstone_file(time)


def _checkpoints(timeline: Timeline, horizon: str, ends: list[ExtraMetadata]) -> Iterator[str]:
    def unnamed(names: list[str], by: list[ExtraMetadata]) -> list[str]:
        texts = "\n".join({text for carried in by for text in carried.checkpoints.values()})
        return [name for name in names if name not in texts]

    storage, old = timeline.storage, timeline.storage.now() - _YOUNG_SECONDS
    stored = [entry.name for entry in storage.list(layout.CHECKPOINTS) if not entry.is_folder and entry.modified < old]
    if names := unnamed(stored, ends):
        later = [commit for commit in timeline.by_completion if commit.last_time > horizon]
        timeline.read_ahead(later)
        names = unnamed(names, [carried for commit in later if (carried := timeline.metadata(commit).extra_metadata)])
    return (layout.join(layout.CHECKPOINTS, name) for name in names)
