"""Archival: moves the oldest instants to Hudi's history timeline, and leaves a digest of the table's files.

To Hudi, any file older than the active timeline is committed, and no group is replaced by a commit that has left it.
So archival stops at whatever still has files that must not count.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from lakewright.commit.committer import Committer
from lakewright.commit.history import archive_writer
from lakewright.commit.metadata_keeper import MetadataKeeper
from lakewright.errors import WriteConflictError
from lakewright.execution.threads import Executor
from lakewright.format.commits import WrittenFile
from lakewright.format.digest import Digest, digest_path
from lakewright.format.instants import Instant
from lakewright.interop import checkpoints as outside_checkpoints
from lakewright.services.budget import Budget
from lakewright.snapshot.archive import ArchivedInstant, archive_of
from lakewright.snapshot.digests import Digests
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, Timeline
from lakewright.storage.deleting import delete_all

# A step holds the table's lock, and its instants' contents in memory.
_INSTANTS_PER_STEP = 200
_DIGESTS_KEPT = 2


@dataclass(frozen=True, slots=True)
class ArchivalPlan:
    instants: tuple[Instant, ...]
    held_by: str | None


@dataclass(frozen=True, slots=True)
class ArchivalReport:
    """How many instants moved, or would, and how many stay. `held_by` says what keeps more from going."""

    dry_run: bool = False
    archived: int = 0
    active: int = 0
    history_files_merged: int = 0
    held_by: str | None = None


def plan(snapshot: Snapshot, keep_commits: int, compacted_to: str = "~") -> ArchivalPlan:
    """Hudi trusts a log of the metadata table only while its instant is active, so that must be `compacted_to`."""
    timeline = snapshot.timeline
    kept = timeline.by_completion[-keep_commits:]
    if len(timeline.commits) <= keep_commits:
        return ArchivalPlan((), None)
    wanted = min(commit.requested for commit in kept)
    logged = (each.requested for each in timeline.instants if each.last_time >= compacted_to)
    waiting = ((time, "The metadata table cannot be compacted yet.") for time in logged)
    limit, held_by = min([(wanted, ""), *_obstacles(snapshot), *waiting])
    # The active timeline must start with a commit: whatever is older than that counts as committed.
    limit = max((time for time in timeline.commits if time <= limit), default="")
    older = [instant for instant in timeline.instants if instant.requested < limit]
    # All that goes must have completed before any that stays, and before any pending write began, which may yet
    # have to be checked against it.
    staying = list(accumulate((instant.last_time for instant in reversed(timeline.instants)), min))[::-1]
    going = accumulate((instant.last_time for instant in older), max)
    count = max((number + 1 for number, last in enumerate(going) if last < staying[number + 1]), default=0)
    return ArchivalPlan(tuple(older[:count]), held_by or None)


def _obstacles(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    timeline = snapshot.timeline
    for each in timeline.pending():
        yield each.requested, f"The {each.action} {each.requested} has not completed."
    for time in timeline.savepoints:
        yield time, f"The commit {time} has a savepoint."
    # A stream of another engine's may keep its place under a key that we do not know, and so do not repeat.
    for commit in reversed(timeline.by_completion):
        if (metadata := timeline.metadata(commit)).extra_metadata or not metadata.is_service:
            yield commit.requested, f"The commit {commit.requested} is the last that can hold a stream's checkpoint."
            break
    for time in outside_checkpoints.holders(timeline):
        yield time, f"The commit {time} is the last that has another engine's checkpoint."
    for stored, replaced_at in snapshot.stored_groups():
        if stored and replaced_at:
            yield replaced_at, f"The files that {replaced_at} replaced wait for a cleaning."
    for file in snapshot.inventory.uncommitted:
        if file.instant >= timeline.start and not timeline.get(file.instant):
            yield file.instant, f"The file {file.path} belongs to no commit, and Hudi would take it for one's."


def undigested(timeline: Timeline) -> int:
    """How many commits a new handle must read."""
    digest = timeline.digest
    return sum(not (digest and digest.covers(commit)) for commit in timeline.commits.values())


def run(committer: Committer, keep_commits: int, budget: Budget, dry_run: bool) -> ArchivalReport:
    with committer.locked():
        snapshot = committer.snapshot()
    began, chosen = snapshot.timeline, plan(snapshot, keep_commits)
    if chosen.instants and not dry_run:
        chosen = _after_metadata_table(committer, snapshot, keep_commits, chosen)
    report = ArchivalReport(dry_run, 0, len(began.instants), 0, chosen.held_by)
    if dry_run:
        return _counting(report, chosen.instants)
    if chosen.instants or undigested(began) > keep_commits:
        _put_digest(snapshot)
    for start in range(0, len(chosen.instants), _INSTANTS_PER_STEP):
        if start and budget.is_over:
            return replace(report, held_by="Its time ran out.")
        instants = chosen.instants[start : start + _INSTANTS_PER_STEP]
        read = Executor(committer.storage.parallel_calls).run(partial(leaving, began, each) for each in instants)
        with committer.locked():
            now = committer.snapshot().timeline
            committer.outsiders(now).refuse_if_unlocked()
            if now.keeps_more_than(began):
                return replace(report, held_by="A savepoint or a restore came meanwhile.")
            merged = move(now, instants, read)
        report = replace(_counting(report, instants), history_files_merged=report.history_files_merged + merged)
    return report


def _after_metadata_table(
    committer: Committer, began: Snapshot, keep_commits: int, chosen: ArchivalPlan
) -> ArchivalPlan:
    last = max(instant.last_time for instant in chosen.instants)
    with committer.locked():
        now = committer.snapshot().timeline
        committer.outsiders(now).refuse_if_unlocked()
        keeper = MetadataKeeper.of(committer, now)
        compacted_to = keeper.compacted_to(last) if keeper else "~"
    return chosen if compacted_to > last else plan(began, keep_commits, compacted_to)


def bring_back(committer: Committer, timeline: Timeline, commit: Instant) -> None:
    """Put a commit on the active timeline again, with all that follows it. The caller holds the lock."""
    storage, past = committer.storage, timeline.reaching(commit.requested)
    archive = archive_of(storage, timeline.version)
    first = min(each.requested for each in past.instants if each.last_time >= commit.last_time)
    pending_files: dict[str, bytes] = {}
    # Newest first, so that the active timeline never has a gap.
    for instant in reversed(timeline.reaching(first).instants):
        if instant.requested >= first and not timeline.get(instant.requested) and archive.find(instant.requested):
            planned, completed = archive.contents(instant)
            storage.put_if_absent(timeline.path_of(instant), completed)
            requested = instant.as_requested(
                archive.metadata(instant).summary.operation if instant.action in WRITING else ""
            )
            pending_files |= {
                timeline.path_of(requested): planned,
                timeline.path_of(requested.pending("inflight")): planned
                if instant.repeats_its_plan(timeline.version)
                else b"",
            }
    Executor(storage.parallel_calls).run(partial(storage.put_if_absent, *file) for file in pending_files.items())


def _counting(report: ArchivalReport, instants: Sequence[Instant]) -> ArchivalReport:
    return replace(report, archived=report.archived + len(instants), active=report.active - len(instants))


def leaving(timeline: Timeline, instant: Instant) -> ArchivedInstant | None:
    """None if it has left since the timeline was listed."""
    content = timeline.files.read(instant.requested, "completed", bytes)
    if content is None:
        return None
    is_service = instant.action in ("commit", "deltacommit") and timeline.version < 8
    requested = instant.as_requested(timeline.metadata(instant).summary.operation if is_service else "")
    return ArchivedInstant(
        requested, timeline.files.read(instant.requested, "requested", bytes) or b"", instant, content
    )


def move(now: Timeline, instants: Sequence[Instant], read: Sequence[ArchivedInstant | None]) -> int:
    """Archive the oldest instants, as `leaving` read them, under the lock. Return how many files were merged."""
    storage, writer, last = now.storage, archive_writer(now.storage, now.version), instants[-1].requested
    # An earlier run may have died between writing the history and deleting, or a savepoint brought them back.
    new = [files for each, files in zip(instants, read, strict=True) if not writer.found.find(each.requested)]
    known = {instant.requested for instant in instants}
    strangers = (i for i in now.instants if i.requested <= last and i.requested not in known)
    if not all(new) or not all(writer.found.find(i.requested) for i in strangers):
        raise WriteConflictError(f"The timeline of {storage.location} changed during archival. Run this again.")
    writer.add(list(filter(None, new)))
    listed = sorted(
        (each for each in now.files.listed if each.requested <= last and each.action != "savepoint"),
        key=lambda each: each.requested,
    )
    delete_all(storage, (now.files.path(each) for each in listed if each.state != "completed"))
    # Oldest first, so that the active timeline never has a gap.
    for instant in (each for each in listed if each.state == "completed"):
        storage.delete(now.files.path(instant))
    return writer.merge()


def _put_digest(snapshot: Snapshot) -> None:
    timeline, inventory, storage = snapshot.timeline, snapshot.inventory, snapshot.storage
    # A current file that is missing stays in it, so that reads go on saying so.
    current = {file.path for each in snapshot.latest_slices for file in each.files}
    files = [
        file
        for group in inventory.groups
        for file in inventory.files(group)
        if (not file.missing or file.path in current) and timeline.is_committed(file.instant)
    ]
    groups = sorted({file.group for file in files})
    times = sorted({time for file in files for time in (file.instant, file.parsed.instant)})
    through = max(instant.completed or "" for instant in timeline.instants)
    digest = Digest(
        through,
        min([through, *(instant.requested for instant in timeline.pending())]),
        timeline.earliest_retained or "",
        {time: timeline.completion_of(time) for time in times if timeline.is_committed(time)},
        [
            WrittenFile(file.partition, file.name, 0, file.committed_size, None, file.notes)
            for file in files
            if file.committed_size is not None
        ],
        [(*group, time) for group in groups if (time := inventory.replaced_at(group, snapshot.moment))],
        [instant.requested for instant in timeline.pending()],
    )
    # It is damaged, or, in version 6, an earlier instant has completed without adding a time to the timeline.
    if through in timeline.digests.stored and not (timeline.digest and timeline.digest.pending == digest.pending):
        storage.delete(digest_path(through))
    storage.put_if_absent(digest_path(through), digest.encode())
    delete_all(storage, map(digest_path, sorted(Digests(storage, through).stored)[:-_DIGESTS_KEPT]))
