"""Archival moves the oldest instants to Hudi's history timeline, and leaves a digest of the table's files."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from lakewright.commit.cleanup import remove_finished_heartbeats
from lakewright.commit.committer import Committer
from lakewright.commit.metadata_updater import MetadataUpdater
from lakewright.errors import WriteConflictError
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.archive.base import ArchivedInstant
from lakewright.format.commits import WrittenFile
from lakewright.format.digest import Digest, Digests, digest_path
from lakewright.format.instants import Instant
from lakewright.services.retention import ArchivalPlan, plan_archival
from lakewright.services.service import Due, Service, verb
from lakewright.services.state import TableState, count_undigested_commits
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, FileGroup, Timeline
from lakewright.text import counted

# A step holds the table's lock, and its instants' contents in memory.
_INSTANTS_PER_STEP = 200
_DIGESTS_KEPT = 2
_DUE_AT_COMMITS = 10  # Hudi too archives at 30 commits, down to 20.
_BENEFIT_PER_INSTANT = 2**16


@dataclass(frozen=True, slots=True)
class ArchivalReport:
    """This counts the instants that moved, or would, and those that stay. `held_by` says what keeps more."""

    dry_run: bool = False
    archived: int = 0
    active: int = 0
    history_files_merged: int = 0
    held_by: str | None = None

    def including(self, instants: Sequence[Instant], files_merged: int = 0) -> "ArchivalReport":
        merged, count = self.history_files_merged + files_merged, len(instants)
        return replace(self, archived=self.archived + count, active=self.active - count, history_files_merged=merged)


@dataclass
class Archival(Service[ArchivalReport]):
    """Move all but the last commits to the history timeline, from which they can still be read and restored."""

    keep_commits: int | None = None

    file_counts = ("archived",)

    def __post_init__(self) -> None:
        self._keep = self.policy_with(timeline_commits=self.keep_commits).timeline_commits
        super().__post_init__()

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        if not (due := cls.due_later(state)):
            return None
        needs_digest = count_undigested_commits(state.snapshot) > state.policy.timeline_commits
        return due if needs_digest or state.archival_plan.instants else None

    @classmethod
    def due_later(cls, state: TableState) -> Due | None:
        commits, kept = len(state.snapshot.timeline.commits), state.policy.timeline_commits
        if (excess := commits - kept) < min(_DUE_AT_COMMITS, kept):
            return None
        return Due(f"{counted(commits, 'commit')} on the timeline", _BENEFIT_PER_INSTANT * excess, excess)

    def plan(self) -> ArchivalReport:
        with self.committer.locked():
            snapshot = self.committer.snapshot()
        plan = plan_archival(snapshot, self._keep)
        report = ArchivalReport(dry_run=True, active=len(snapshot.timeline.instants), held_by=plan.held_by)
        return report.including(plan.instants)

    def execute(self) -> ArchivalReport:
        committer = self.committer
        with committer.locked():
            snapshot = committer.snapshot()
        began, plan = snapshot.timeline, self._plan_after_compacting_metadata_table(snapshot)
        report = ArchivalReport(active=len(began.instants), held_by=plan.held_by)
        if plan.instants or count_undigested_commits(snapshot) > self._keep:
            _put_digest(snapshot)
            remove_finished_heartbeats(began, (entry.name for entry in committer.storage.list(layout.HEARTBEATS)))
        for start in range(0, len(plan.instants), _INSTANTS_PER_STEP):
            if start and self.budget.is_over:
                return replace(report, held_by="Its time ran out.")
            instants = plan.instants[start : start + _INSTANTS_PER_STEP]
            read = Executor(committer.storage.parallel_calls).run(partial(read_for_archive, began, i) for i in instants)
            with committer.locked():
                now = committer.snapshot().timeline
                committer.other_engines.refuse_if_unlocked(now)
                if now.keeps_more_than(began):
                    return replace(report, held_by="A savepoint or a restore came meanwhile.")
                report = report.including(instants, move_to_archive(now, instants, read))
        return report

    @classmethod
    def describe(cls, report: ArchivalReport) -> list[str]:
        moved = f"{verb(report, 'archive', 'archived')} {counted(report.archived, 'instant')}"
        clauses = [moved if report.archived else "nothing to archive", f"{report.active:,} stay on the timeline"]
        return [*clauses, f"what keeps more from going: {report.held_by}"] if report.held_by else clauses

    def _plan_after_compacting_metadata_table(self, snapshot: Snapshot) -> ArchivalPlan:
        """Hudi trusts a log of the metadata table only while its instant is active, so compact that first."""
        if not (plan := plan_archival(snapshot, self._keep)).instants:
            return plan
        last = max(instant.last_time for instant in plan.instants)
        with self.committer.locked():
            now = self.committer.snapshot().timeline
            self.committer.other_engines.refuse_if_unlocked(now)
            updater = MetadataUpdater.of(self.committer, now)
            compacted_to = updater.compacted_to(last) if updater else "~"
        return plan if compacted_to > last else plan_archival(snapshot, self._keep, compacted_to)


def reactivate(committer: Committer, timeline: Timeline, commit: Instant) -> None:
    """Put a commit on the active timeline again, with all that follows it. The caller holds the lock."""
    storage, past = committer.storage, timeline.with_archive_since(commit.requested)
    archive = timeline.dialect.open_archive(storage)
    first = min(each.requested for each in past.instants if each.last_time >= commit.last_time)
    pending_files: dict[str, bytes] = {}
    # Newest first, so that the active timeline never has a gap.
    for instant in reversed(timeline.with_archive_since(first).instants):
        if instant.requested >= first and not timeline.get(instant.requested) and archive.find(instant.requested):
            planned, completed = archive.contents(instant)
            storage.put_if_absent(timeline.path_of(instant), completed)
            operation = archive.metadata(instant).summary.operation if instant.action in WRITING else ""
            requested = instant.as_requested(operation)
            inflight = timeline.dialect.inflight_content(instant, partial(bytes, planned))
            pending_files[timeline.path_of(requested)] = planned
            pending_files[timeline.path_of(requested.pending("inflight"))] = inflight
    Executor(storage.parallel_calls).run(partial(storage.put_if_absent, *file) for file in pending_files.items())


def read_for_archive(timeline: Timeline, instant: Instant) -> ArchivedInstant | None:
    """Read an instant's files. Return None if it has left the timeline since that was listed."""
    if (content := timeline.files.read(instant.requested, "completed", bytes)) is None:
        return None
    requested = timeline.dialect.archived_request(instant, lambda: timeline.metadata(instant).summary.operation)
    plan = timeline.files.read(instant.requested, "requested", bytes) or b""
    return ArchivedInstant(requested, plan, instant, content)


def move_to_archive(now: Timeline, instants: Sequence[Instant], read: Sequence[ArchivedInstant | None]) -> int:
    """Archive the oldest instants, as they were read, under the lock. Return how many history files were merged."""
    storage, writer, last = now.storage, now.dialect.archive_writer(now.storage), instants[-1].requested
    # An earlier run may have died between writing the history and deleting, or a savepoint brought them back.
    new = [files for each, files in zip(instants, read, strict=True) if not writer.found.find(each.requested)]
    known = {instant.requested for instant in instants}
    unplanned = (i for i in now.instants if i.requested <= last and i.requested not in known)
    if not all(new) or not all(writer.found.find(i.requested) for i in unplanned):
        raise WriteConflictError(f"The timeline of {storage.location} changed during archival. Run this again.")
    writer.add(list(filter(None, new)))
    listed = [each for each in now.files.listed if each.requested <= last and each.action != "savepoint"]
    listed.sort(key=lambda each: each.requested)
    storage.delete_all(now.files.path(each) for each in listed if each.state != "completed")
    # Oldest first, so that the active timeline never has a gap.
    for instant in (each for each in listed if each.state == "completed"):
        storage.delete(now.files.path(instant))
    return writer.merge()


def _put_digest(snapshot: Snapshot) -> None:
    timeline, inventory, storage = snapshot.timeline, snapshot.inventory, snapshot.storage
    # A current file that is missing stays in it, so that reads go on saying so.
    current = {file.path for each in snapshot.latest_slices for file in each.files}
    known = (file for group in inventory.groups for file in inventory.files(group))
    files = [
        file for file in known if (not file.missing or file.path in current) and timeline.is_committed(file.instant)
    ]
    groups = sorted({file.group for file in files})
    times = sorted({time for file in files for time in (file.instant, file.parsed.instant)})
    through = max(instant.completed or "" for instant in timeline.instants)
    pending = [instant.requested for instant in timeline.pending()]
    sizes = ((file, file.committed_size) for file in files if file.committed_size is not None)
    digest = Digest(
        through,
        min([through, *pending]),
        timeline.earliest_retained or "",
        {time: timeline.completion_of(time) for time in times if timeline.is_committed(time)},
        [WrittenFile(file.partition, file.name, 0, size, None, file.notes) for file, size in sizes],
        [(*group, time) for group in groups if (time := inventory.replaced_at(group, snapshot.moment))],
        pending,
    )
    # It is damaged, or, in version 6, an earlier instant has completed without adding a time to the timeline.
    if through in timeline.digests.stored and not (timeline.digest and timeline.digest.pending == digest.pending):
        storage.delete(digest_path(through))
    storage.put_if_absent(digest_path(through), digest.encode())
    storage.delete_all(map(digest_path, sorted(Digests(storage, through).stored)[:-_DIGESTS_KEPT]))
