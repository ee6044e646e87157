"""This module tells whether other engines may be at work on a table, and whether they take its lock.

Where evidence is lacking they count as live, and as taking no lock.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from lakewright.commit.ownership import is_abandoned
from lakewright.config.table import TablePolicy
from lakewright.errors import BusyError, CorruptTableError
from lakewright.execution.lazy import lazy
from lakewright.format import layout, records
from lakewright.format.commits import CommitMetadata
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, FileGroup, Timeline
from lakewright.storage import Entry
from lakewright.storage.base import LOCK_FILES

# Hudi holds the lock just before it requests an instant, and an object store's times are whole seconds.
_LOCK_LEAD_SECONDS = 5
_RECENT_SECONDS = 86_400
# Every Flink job that writes a table leaves this file, with its own id in the name if it has one.
_FLINKS_FOLDER, _FLINKS_FILE = f"{layout.META}/.aux", "view_storage_conf"
_APPENDS = ("insert", "bulk_insert")


@dataclass(frozen=True, slots=True)
class OutsideWriter:
    """This describes another engine that shares no lock with us. While its instant is pending, we change nothing."""

    instant: Instant
    problem: str
    remedy: str


@dataclass(frozen=True)
class OtherWriters:
    """This judges other engines' pending instants, less the caller's `own`. Storage is asked only if there is one.

    With `take_turns`, the user has promised that none of them runs now. Their pending writes may still go on later.
    """

    timeline: Timeline
    own: str = ""
    take_turns: bool = False

    @lazy
    def pending(self) -> list[Instant]:
        """Return the instants that they have begun. A plan that waits for someone to execute it is nobody's."""
        timeline = self.timeline
        others = (each for each in timeline.pending() if each.requested != self.own)
        begun = [each for each in others if each.state == "inflight" or each in timeline.unfinished_writes]
        # An instant of ours leaves the timeline before its heartbeat goes, so the timeline is listed again after that.
        unclaimed = [each for each in begun if not self._is_claimed(each) and not timeline.is_revocable(each)]
        return [each for each in unclaimed if self._is_still_pending(each) and self._looks_foreign(each)]

    @lazy
    def live(self) -> list[Instant]:
        """Return those of their pending instants that may yet complete."""
        return [each for each in self.pending if not self._is_dead(each)]

    def is_abandoned(self, pending: Instant) -> bool:
        """Return whether nobody works on an instant of any engine's."""
        return is_abandoned(self.timeline, pending) and pending not in self.live

    def refuse_if_unlocked(self) -> None:
        if found := self._unlocked_and_live:
            raise BusyError(f"{self.timeline.storage.location} was not changed. {found.problem} {found.remedy}")

    def unlocked(self) -> OutsideWriter | None:
        """Return a writer without the lock that is at work, or else one that has committed within a day."""
        if self._unlocked_and_live or self.take_turns:
            return self._unlocked_and_live
        commit = self.timeline.commits.get(last_external_commit(self.timeline))
        file = commit and self._files.get(commit)
        if not (commit and file) or self.timeline.storage.now() - file.modified > _RECENT_SECONDS:
            return None
        problem = (
            f"Another engine made the {commit.action} {commit.requested} without the table's lock. "
            "If it runs while we do, either may undo the other's work."
        )
        return None if self._held_the_lock(file) else OutsideWriter(commit, problem, self._remedy)

    def groups_in_use(self) -> Callable[[FileGroup], bool]:
        """Return a test for the groups that their live writes may change. One that names none may change any."""
        writes = [each for each in self.live if each in self.timeline.unfinished_writes]
        named = list(map(self._groups_named_by, writes))
        if not all(named) and not self._only_appends:
            return lambda _: True
        return frozenset[FileGroup]().union(*named).__contains__

    @property
    def flink_upserts(self) -> bool:
        """Flink counts as upserting until its last upsert is archived and another kind of write follows."""

        def writes(timeline: Timeline) -> Iterator[CommitMetadata]:
            commits = map(timeline.metadata, reversed(timeline.by_completion))
            return (each for each in commits if not each.is_service and (each.files or not each.extra_metadata))

        if not (last_external_commit(self.timeline) and self._flink_writes):
            return False
        recent = list(writes(self.timeline)) or islice(writes(self.timeline.with_archive_since("")), 1)
        return any(not each.extra_metadata and each.summary.operation not in _APPENDS for each in recent)

    @lazy
    def _unlocked_and_live(self) -> OutsideWriter | None:
        for each in () if self.take_turns else self.live:
            latest = self._files.get(each) or self._files[each.pending("inflight")]
            requested = self._files.get(each.pending("requested"), latest)
            # Whoever runs a plan may not be the one who made it.
            if not self._held_the_lock(requested if each in self.timeline.unfinished_writes else latest):
                problem = f"Another engine may be at work on the {each.action} {each.requested}, without the lock."
                remedy = f"Let it finish. {self._remedy} If it has died, run `lakewright rollback --outside`."
                return OutsideWriter(each, problem, remedy)
        return None

    @property
    def _remedy(self) -> str:
        ways = "stop it in a window's hook, or set `outside_writers: take_turns` if it never runs while we do."
        if self.timeline.storage.shares_hudis_lock:
            return f"Have it use Hudi's StorageBasedLockProvider, {ways}"
        return f"No lock is shared on a local disk, so {ways}"

    def _held_the_lock(self, file: Entry) -> bool:
        return self.timeline.storage.shares_hudis_lock and self._last_locked >= file.modified - _LOCK_LEAD_SECONDS

    def _is_claimed(self, pending: Instant) -> bool:
        """Hudi's heartbeats are empty files."""
        return pending.requested in self._claims or bool(self._heartbeats.get(pending.requested))

    def _is_still_pending(self, pending: Instant) -> bool:
        states = {each.state for each in self._files if each.requested == pending.requested}
        return "completed" not in states and (pending in self._files or "inflight" in states)

    def _looks_foreign(self, pending: Instant) -> bool:
        """A fault may have cost one of ours its heartbeat, so with none it takes some other sign."""
        inflight = self._files.get(pending.pending("inflight"))
        has_a_trace = pending.requested in self._heartbeats or (inflight and inflight.size)
        return bool(has_a_trace or last_external_commit(self.timeline) or self._flink_writes)

    def _is_dead(self, pending: Instant) -> bool:
        timeline, is_write = self.timeline, pending in self.timeline.unfinished_writes
        if is_write and timeline.rollbacks_of(pending.requested):
            return True
        if not is_abandoned(timeline, pending):
            return False
        if pending.action not in WRITING or (self.take_turns and not is_write):
            return True  # it only deletes files, or has been stopped and would begin again
        later = (timeline.metadata(each) for time, each in timeline.commits.items() if time > pending.requested)
        if is_write and any(not (each.extra_metadata or each.is_service) for each in later):
            return True  # its engine has gone on without it
        # A lone writer has no heartbeat, and Flink completes its last write when it starts again.
        return pending.requested in self._heartbeats and not (is_write and self._flink_writes)

    def _groups_named_by(self, write: Instant) -> set[FileGroup]:
        """Spark lists in the inflight file where an upsert's or a delete's rows will go."""
        with suppress(CorruptTableError, AttributeError, TypeError):  # on a disk it may be half written
            profile = self.timeline.files.read(write.requested, "inflight", records.decode) or {}
            by_partition = (profile.get("partitionToWriteStats") or {}).items()
            if write.action != "replacecommit":
                return {FileGroup(path, stat.get("fileId") or "") for path, stats in by_partition for stat in stats}
        return set()

    @lazy
    def _only_appends(self) -> bool:
        """Return whether their last commit made new file groups alone, as a stream of inserts does."""
        if not (commit := self.timeline.commits.get(last_external_commit(self.timeline))):
            return False
        last, replaces = self.timeline.metadata(commit), any(each.action == "replacecommit" for each in self.live)
        return last.summary.operation in _APPENDS and not replaces and not any(file.previous for file in last.files)

    @lazy
    def _claims(self) -> set[str]:
        storage = self.timeline.storage
        return {entry.name for entry in storage.list(LOCK_FILES)} if storage.process_lock(LOCK_FILES) else set()

    @lazy
    def _heartbeats(self) -> dict[str, int]:
        return {entry.name: entry.size for entry in self.timeline.storage.list(layout.HEARTBEATS)}

    @lazy
    def _files(self) -> dict[Instant, Entry]:
        listed = self.timeline.storage.list(self.timeline.dialect.timeline_folder)
        return {instant: entry for entry in listed if (instant := Instant.parse(entry.name))}

    @lazy
    def _last_locked(self) -> float:
        return self.timeline.storage.last_locked_by_outsider()

    @lazy
    def _flink_writes(self) -> bool:
        return any(entry.name.startswith(_FLINKS_FILE) for entry in self.timeline.storage.list(_FLINKS_FOLDER))


def unlocked_writer(snapshot: Snapshot, policy: TablePolicy) -> OutsideWriter | None:
    """Return another engine that writes without the lock. On a table that we only read, none is a problem."""
    other_writers = OtherWriters(snapshot.timeline, take_turns=policy.outside_writers == "take_turns")
    return other_writers.unlocked() if snapshot.properties.is_ours else None


def last_external_commit(timeline: Timeline) -> str:
    """Return the requested time of another engine's latest commit, or an empty string if none is known."""
    if not timeline.commits:
        return ""
    extra = timeline.metadata(last := timeline.by_completion[-1]).extra_metadata
    return extra.interop.last_commit if extra else last.requested


def unavailable_groups(snapshot: Snapshot, to_compaction: bool = False) -> Callable[[FileGroup], bool]:
    """Return a test for the groups that a new plan must leave out: another service's, and another engine's.

    A plan for one of the latter would make that write fail, unless it survives a compaction.
    """
    if to_compaction and snapshot.dialect.write_survives_compaction(snapshot.contract):
        return snapshot.claimed_groups.__contains__
    in_use = OtherWriters(snapshot.timeline).groups_in_use()
    return lambda group: group in snapshot.claimed_groups or in_use(group)
