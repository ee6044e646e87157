"""The timeline records which dead instants were rolled back, by any process of any engine."""

from datetime import timedelta
from typing import NamedTuple

from lakewright.format import records
from lakewright.format.instants import Instant, format_time, parse_time
from lakewright.snapshot.timeline import Timeline
from lakewright.storage.committed import error_context


class Rollback(NamedTuple):
    instant: Instant
    target: str
    action: str
    files: int


def rollbacks_after(timeline: Timeline, time: str) -> list[Rollback]:
    """Return the rollbacks that completed after `time`, those in the archive too."""
    timeline, found = timeline.with_archive_since(time), []
    for instant in timeline.instants:
        is_new = instant.action == "rollback" and instant.state == "completed" and instant.last_time > time
        if is_new and not _gave_way(timeline, instant):
            result = timeline.result(instant)
            actions = {each["commitTime"]: each["action"] for each in result.get("instantsRollback") or ()}
            for target in result.get("commitsRollback") or ():
                files = result.get("totalFilesDeleted") or 0
                found.append(Rollback(instant, target, actions.get(target, "instant"), files))
    return found


def settled_until(timeline: Timeline) -> str:
    """Return the latest instant time at or before which no rollback can still complete."""
    pending = timeline.pending("rollback")
    if pending and (completion := timeline.dialect.fixed_completion(pending[0].requested)):
        return format_time(parse_time(completion) - timedelta(milliseconds=1))
    return timeline.latest


def _gave_way(timeline: Timeline, rollback: Instant) -> bool:
    """Tell whether the rollback removed a live service that yielded to a writer, which is no cause for an alert."""
    plan = timeline.files.read(rollback.requested, "requested", records.decode)
    if plan is None:
        # It may have been archived since the timeline's own view of the archive was read.
        archives = timeline.archive, timeline.dialect.open_archive(timeline.storage)
        if archive := next((each for each in archives if each.find(rollback.requested)), None):
            with error_context(timeline.storage, timeline.path_of(rollback)):
                plan = records.decode(archive.contents(rollback)[0])
    return records.GAVE_WAY in ((plan or {}).get("extraMetadata") or {})
