"""Another engine may roll back a write of ours that later ones have followed. They still carry its checkpoints."""

from lakewright.format.instants import Instant
from lakewright.snapshot.timeline import Timeline


def was_built_on(timeline: Timeline, write: str, rollback: Instant) -> bool:
    """Tell whether a write of ours that still stands came after `write` had completed, and before its rollback."""
    timeline = timeline.with_archive_since(write)
    between = (each for time, each in timeline.commits.items() if write < time < rollback.last_time)
    recorded = (timeline.metadata(commit) for commit in between)
    return any(
        each.extra_metadata and not each.is_service and each.extra_metadata.interop.previous_write == write
        for each in recorded
    )
