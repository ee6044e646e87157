"""Whether a write may still complete, given what reached the timeline after it began."""

from collections.abc import Set

from lakewright.errors import WriteConflictError
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.snapshot.timeline import FileGroup, Timeline


def check_write(began: Timeline, now: Timeline, ours: Instant, groups: Set[FileGroup]) -> None:
    """`groups` are the stored file groups that our write changes."""
    for theirs in now.instants:
        before = began.get(theirs.requested)
        if theirs.requested == ours.requested or before == theirs:
            continue
        if _is_compaction(now, theirs):
            # One planned before we began is no conflict: our logs join the slice that it makes.
            clash = before is None and not groups.isdisjoint(now.compacted_groups(theirs))
        else:
            # Their keys may be ours, even in other file groups: a new key, or a tombstone.
            clash = theirs.state == "completed" and theirs.action in WRITE_ACTIONS
        if clash:
            raise WriteConflictError(
                f"The {theirs.action} {theirs.requested} changed {now.storage.location} while {ours.requested} was "
                "being written. None of this write is visible; run it again."
            )


def _is_compaction(timeline: Timeline, instant: Instant) -> bool:
    if instant.state == "completed" and instant.action == "commit":
        return timeline.metadata(instant).summary.operation == "compact"
    return instant.action == "compaction"
