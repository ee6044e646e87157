"""A timeline holds a table's instants as they stood at one moment."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import NamedTuple, Self

from lakewright.errors import WriteConflictError
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format import records
from lakewright.format.archive.base import Archive
from lakewright.format.commits import CommitMetadata, ExtraMetadata
from lakewright.format.dialects import DIALECTS, Dialect
from lakewright.format.digest import Digest, Digests
from lakewright.format.instants import AFTER_EVERY_TIME, STATES, WRITE_ACTIONS, Instant, format_time, parse_time
from lakewright.snapshot.instant_files import InstantFiles
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, missing_file_error

WRITING = WRITE_ACTIONS | {"compaction", "logcompaction", "clustering"}


class FileGroup(NamedTuple):
    partition: str
    file_id: str


def _parse_replace_commit(content: bytes) -> CommitMetadata:
    # Hudi takes an empty file for a commit of nothing, but a replace must say what it replaced.
    if not content:
        raise ValueError("it is empty")
    return CommitMetadata.decode(content)


def _parse_undone_times(content: bytes) -> frozenset[str]:
    """Return the times that the plan of a rollback or a restore names."""
    plan = records.decode(content)
    with records.damage_as_value_error():
        named = plan.get("instantsToRollback") or [plan.get("instantToRollback")]
        return frozenset(each["commitTime"] for each in named if each)


def _first_active_write(instants: Sequence[Instant], savepoints: frozenset[str]) -> str:
    writes = [instant.requested for instant in instants if instant.action in WRITING]
    # Hudi's archival may go on past a savepoint, which stays behind.
    return next((time for time in writes if time not in savepoints), min(writes, default=""))


@dataclass(frozen=True)
class Timeline:
    """This holds each instant in its furthest state, in order of request. Contents are read when asked for."""

    instants: tuple[Instant, ...]
    savepoints: frozenset[str]
    # The first write that is still active. As in Hudi, any earlier time counts as committed: it was archived.
    start: str
    latest: str  # the last time of any kind that was listed
    version: int
    storage: Storage = field(compare=False)
    files: InstantFiles = field(compare=False)
    archive: Archive = field(compare=False)
    digests: Digests = field(compare=False)
    # The past is wanted from here on, so a digest, which knows only stored files, cannot stand in for commits.
    past_from: str = AFTER_EVERY_TIME
    _metadata: dict[str, CommitMetadata] = field(compare=False, default_factory=dict)

    @classmethod
    def load(cls, storage: Storage, version: int, at_rest: bool = False) -> Self:
        """`at_rest` saves a listing, for a caller that holds the lock or can bear a gap among the newest commits."""
        files = InstantFiles(storage, DIALECTS[version].timeline_folder, at_rest)
        found = files.instants
        savepoints = frozenset(instant.requested for instant in found if instant.action == "savepoint")
        furthest = {i.requested: i for state in STATES for i in found if i.state == state and i.action != "savepoint"}
        instants = tuple(map(furthest.__getitem__, sorted(furthest)))
        start, latest = _first_active_write(instants, savepoints), max([i.last_time for i in found], default="")
        archive, digests = DIALECTS[version].open_archive(storage), Digests(storage, latest)
        listed = cls(instants, savepoints, start, latest, version, storage, files, archive, digests)
        return listed._without_void_instants()

    def with_archive_since(self, time: str) -> Self:
        """Add the archived instants that completed after `time`, and the last commit before them."""
        reached = replace(self, past_from=min(self.past_from, time))
        if self.dialect.fixed_completion(time) is not None and self._has_commit_by(time):
            return reached  # instants leave in order, and these record no other time
        if self.digests.usable and self.start <= self.digests.usable.settled and self._has_commit_by(time):
            return reached  # ours was the last archival, and it takes instants in order of completion too
        archived = filter(self._was_archived, self.archive.since(time, in_order=self.digests.usable is not None))
        added = {each.requested: each for each in archived if not self.get(each.requested)}
        instants = sorted([*added.values(), *self.instants], key=lambda instant: instant.requested)
        return replace(reached, instants=tuple(instants))

    def with_pending(self, instant: Instant) -> Self:
        """Add the instant that the caller has just requested, as a new listing would."""
        return replace(
            self, instants=(*self.instants, instant), start=self.start or instant.requested, latest=instant.requested
        )

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.version]

    def path_of(self, instant: Instant) -> str:
        return self.dialect.path_of(instant)

    def get(self, requested: str) -> Instant | None:
        return self._by_requested.get(requested)

    def find(self, requested: str) -> Instant | None:
        """Look an instant up on the active timeline, and then in the archive."""
        if active := self.get(requested):
            return active
        archived = self.archive.find(requested)
        return archived if archived and self._was_archived(archived) else None

    def knows(self, instant: Instant) -> bool:
        """Return whether an instant of a later timeline was in that state already, if only as an archived commit."""
        if active := self.get(instant.requested):
            return active == instant
        had_completed = instant.state == "completed" and instant.last_time <= self.latest
        return had_completed and self.is_committed(instant.requested)

    @lazy
    def commits(self) -> dict[str, Instant]:
        """Return the completed instants that wrote data files, by requested time and in that order."""
        return {i.requested: i for i in self.instants if i.state == "completed" and i.action in WRITE_ACTIONS}

    @lazy
    def by_completion(self) -> list[Instant]:
        return sorted(self.commits.values(), key=lambda commit: commit.completion)

    @lazy
    def digest(self) -> Digest | None:
        digest = self.digests.usable
        if digest and self.start > digest.settled:  # another engine has archived since, perhaps a restore too
            return digest.without(self.with_archive_since(digest.through)._undone_since(digest))
        return digest and digest.without(self._undone_since(digest))

    def is_committed(self, time: str) -> bool:
        if self.get(time) or time > self.latest or time in self.discarded:
            return time in self.commits
        if time >= self.start:
            # Archived instants leave a gap if they go during the listing, or if a paused process puts an old one back.
            return self._is_on_record(time)
        # A failed first write may have left files, which would pass for an archived commit's.
        return self._is_on_record(time) if self.rollbacks_of(time) or self._has_first_commit else True

    def is_stray(self, time: str) -> bool:
        """Return whether a file of this time is before the timeline's start, and of a write that never committed."""
        if time >= self.start or self.get(time):
            return False
        if self._follows_a_savepoint(time):
            return not self._is_on_record(time)
        digest = self.digest
        return digest is not None and time < digest.settled and time not in digest.completions

    def rollbacks_of(self, time: str) -> list[Instant]:
        """Return the rollbacks of an instant, planned ones too."""
        return [each for each in self._rollbacks if each.requested > time and time in self.undone_by(each)]

    def undone_by(self, undoing: Instant) -> frozenset[str]:
        """Return the times that a rollback or a restore takes off the timeline."""
        planned = self.files.read(undoing.requested, "requested", _parse_undone_times, keep=True)
        if planned is not None or undoing.state != "completed":
            return planned or frozenset()
        result = self.result(undoing)
        return frozenset(result.get("commitsRollback") or result.get("instantsToRollback") or ())

    @lazy
    def discarded(self) -> frozenset[str]:
        """Return the times that restores take away. They are gone from the moment that one is planned."""
        return frozenset().union(*(self.undone_by(each) for each in self.instants if each.action == "restore"))

    def keeps_more_than(self, earlier: "Timeline") -> bool:
        """Return whether a savepoint or a restore came since. Only they make old files or instants needed again."""
        has_new_savepoint = not self.savepoints <= earlier.savepoints
        return has_new_savepoint or not self.with_archive_since(earlier.latest).discarded <= earlier.discarded

    def completion_of(self, time: str) -> str:
        """Return when a committed write completed. If nothing records that, its requested time stands in."""
        if time in self.commits:
            return self.commits[time].last_time
        if fixed := self.dialect.fixed_completion(time):
            return fixed
        if self.digest and time in self.digest.completions:
            return self.digest.completions[time]
        archived = self.archive.find(time)
        return archived.last_time if archived else time

    def shown_from(self, time: str) -> str:
        """Return when readers began to see a committed write. In version 6, only commits of ours say."""
        if self.dialect.fixed_completion(time) and time in self.commits:
            return self.metadata(self.commits[time]).completed or time
        return self.completion_of(time)

    def pending(self, *actions: str) -> list[Instant]:
        return [i for i in self.instants if i.state != "completed" and (not actions or i.action in actions)]

    @lazy
    def compactions_tied_to_logs(self) -> list[Instant]:
        return self.dialect.compactions_tied_to_logs(self.pending())

    @lazy
    def unfinished_writes(self) -> list[Instant]:
        """Return the pending writes. Version 6 files a clustering as a replace, but it changes no row."""
        pending = self.pending(*WRITE_ACTIONS)
        return [i for i in pending if i.action != "replacecommit" or not self.plan(i).get("clusteringPlan")]

    @property
    def first_unfinished_write(self) -> Instant | None:
        return next(iter(self.unfinished_writes), None)

    def is_revocable(self, pending: Instant) -> bool:
        """Return whether it is a service that is rolled back and never taken over, as one with no plan must be."""
        if pending.action not in WRITING or pending.state == "completed" or pending in self.unfinished_writes:
            return False
        plan = self.plan(pending)
        return not plan or records.REVOCABLE in (plan.get("extraMetadata") or {})

    def next_time(self, now: datetime, after: str, zone: tzinfo | None) -> str:
        """Return a time after every one that is taken, even if the clock has stepped back."""
        time, latest = format_time(now, zone), max(after, self.latest)
        return time if time > latest else format_time(parse_time(latest) + timedelta(milliseconds=1))

    def plan(self, instant: Instant) -> records.Record:
        """Read the plan of an instant on this timeline, or of one requested since. It is empty if it has gone."""
        if self.get(instant.requested):
            return self.files.read(instant.requested, "requested", records.decode) or {}
        with error_context(self.storage, self.path_of(instant)):
            return records.decode(self.storage.get(self.path_of(instant)))

    def planned_groups(self, service: Instant) -> set[FileGroup]:
        """Return the file groups that a compaction, a log compaction or a clustering reads."""
        plan = self.plan(service)
        clustered = (plan.get("clusteringPlan") or {}).get("inputGroups") or ()
        slices = [*(plan.get("operations") or ()), *(each for group in clustered for each in group["slices"])]
        return {FileGroup(each["partitionPath"], each["fileId"]) for each in slices}

    def metadata(self, commit: Instant) -> CommitMetadata:
        parse = _parse_replace_commit if commit.action == "replacecommit" else CommitMetadata.decode
        if active := self.files.read(commit.requested, "completed", parse, keep=True):
            return active
        if commit.requested not in self._metadata:
            self._metadata[commit.requested] = self._archive_of(commit).metadata(commit)
        return self._metadata[commit.requested]

    def result(self, completed: Instant) -> records.Record:
        """Read what a cleaning, a rollback or a restore recorded."""
        active = self.files.read(completed.requested, "completed", records.decode)
        return self._archive_of(completed).result(completed) if active is None else active

    def read_ahead(self, commits: Iterable[Instant]) -> None:
        """Fetch the metadata of the active ones among `commits`, several at once."""
        unread = [partial(self.metadata, commit) for commit in commits if self.files.is_unread(commit.requested)]
        Executor(self.storage.parallel_calls).run(unread)

    @lazy
    def extra_metadata(self) -> ExtraMetadata:
        """Return what our latest commit carries: the sources' checkpoints, and the tombstone files."""
        return self.extra_metadata_at(AFTER_EVERY_TIME)

    def extra_metadata_at(self, completed_by: str) -> ExtraMetadata:
        """Return what our commits carried at a time. Other engines' carry nothing, so they are skipped."""
        commits = (commit for commit in self._newest_first() if commit.last_time <= completed_by)
        for metadata in map(self.metadata, commits):
            # A service only passes on what a write left, and another engine may have rolled that write back.
            found = metadata.extra_metadata
            if found and not (metadata.is_service and self._was_undone(found.interop.covered_by)):
                return found
        return ExtraMetadata()

    @property
    def has_active_commit_of_others(self) -> bool:
        """Return whether another engine has made one of the active commits."""
        extra = self.metadata(self.by_completion[-1]).extra_metadata if self.commits else ExtraMetadata()
        return extra is None or extra.interop.last_commit in self.commits

    @lazy
    def earliest_retained(self) -> str | None:
        """Return the oldest commit that cleaning has left readable. A cleaning counts once it is planned."""
        time = self._last_cleaned_to()
        if time and time in self.discarded:  # a restore went back behind it, to a savepoint
            return max((each for each in self.commits if each < time), default=time)
        return time

    def _last_cleaned_to(self) -> str | None:
        last = next((instant for instant in reversed(self.instants) if instant.action == "clean"), None)
        if last is None:
            return (self.digest and self.digest.earliest_retained) or None
        if last.state == "completed":
            retained = self.result(last).get("earliestCommitToRetain")
        else:
            retained = (self.plan(last).get("earliestInstantToRetain") or {}).get("timestamp")
        return str(retained or next((time for time in self.commits if self.files.has(time, "completed")), "")) or None

    def _without_void_instants(self) -> Self:
        """Drop what a restore discards, and what a paused process put back after it was archived."""
        instants = [instant for instant in self.instants if instant.requested not in self.discarded]
        while len(instants) > 1 and instants[0].state != "completed":
            archived = self.archive.find(instants[0].requested)
            if not archived or archived.last_time > self.latest:
                break
            del instants[0]
        if len(instants) == len(self.instants):
            return self
        savepoints = self.savepoints - self.discarded
        start = _first_active_write(instants, savepoints)
        return replace(self, instants=tuple(instants), savepoints=savepoints, start=start)

    def _was_undone(self, write: str) -> bool:
        return bool(write) and write not in self.commits and (write >= self.start or write in self.discarded)

    def _undone_since(self, digest: Digest) -> frozenset[str]:
        """Return the times undone since the digest. Another engine can roll back even a completed commit."""
        later = (time for each in self._rollbacks if each.last_time > digest.through for time in self.undone_by(each))
        return self.discarded | {time for time in later if time in digest.completions and time not in self.commits}

    def _has_commit_by(self, time: str) -> bool:
        """Return whether two active commits had completed by then. The first alone could have been put back."""
        return len(self.by_completion) > 1 and self.by_completion[1].last_time <= time

    def _was_archived(self, archived: Instant) -> bool:
        """Return whether it had been archived by the time of the listing. The archive is read later."""
        is_earlier = archived.requested < self.start or archived.last_time <= self.latest
        return is_earlier and archived.requested not in self.discarded

    def _is_on_record(self, time: str) -> bool:
        return bool(self.digest and time in self.digest.completions) or self.find(time) is not None

    def _follows_a_savepoint(self, time: str) -> bool:
        """A savepoint of the oldest commit moves `start` past it, even if nothing after it has been archived."""
        return min(self.savepoints, default=time) < time and self._is_active_from_first_savepoint

    @lazy
    def _is_active_from_first_savepoint(self) -> bool:
        first, active = min(self.savepoints), {instant.requested for instant in self.files.instants}
        if not (archived := self.archive.since(first, in_order=False)):  # Someone may have deleted the archive.
            return self._has_first_commit
        return all(each.requested < first or each.requested in active for each in archived)

    def _archive_of(self, instant: Instant) -> Archive:
        # It may have been archived since this one was read.
        for archive in (self.archive, self.dialect.open_archive(self.storage)):
            if archive.find(instant.requested):
                return archive
        if instant.requested in self.load(self.storage, self.version).with_archive_since(self.latest).discarded:
            raise WriteConflictError(f"{self.storage.location} was restored to an earlier commit. Run this again.")
        raise missing_file_error(f"{self.storage.location}/{self.path_of(instant)}")

    def _newest_first(self) -> Iterator[Instant]:
        yield from reversed(self.by_completion)
        if self.version < 8:  # its archive is slow to read, and in order
            yield from filter(self._was_archived, self.archive.commits_from_last())
        else:
            yield from reversed(self.with_archive_since("").by_completion)

    @lazy
    def _has_first_commit(self) -> bool:
        # A digest that was made beside an older pending write says nothing of the times since that write.
        is_digested = self.digest is not None and self.start <= self.digest.settled
        return not is_digested and all(self.metadata(commit).is_first for commit in self.by_completion[:1])

    @lazy
    def _rollbacks(self) -> list[Instant]:
        return [instant for instant in self.instants if instant.action == "rollback"]

    @lazy
    def _by_requested(self) -> dict[str, Instant]:
        return {instant.requested: instant for instant in self.instants}


@dataclass(frozen=True)
class Moment:
    """This says which commits a read sees: all, those requested by a time, or those completed by a point."""

    timeline: Timeline
    requested_by: str | None = None
    completed_by: tuple[str, str] | None = None  # compared with `Instant.completion`
    without: str | None = None

    def shows(self, time: str) -> bool:
        return (
            self.timeline.is_committed(time)
            and time != self.without
            and (self.requested_by is None or time <= self.requested_by)
            and (self.completed_by is None or (self.timeline.completion_of(time), time) <= self.completed_by)
        )

    def newest_first(self) -> Iterator[CommitMetadata]:
        shown = (commit for commit in reversed(self.timeline.by_completion) if self.shows(commit.requested))
        return map(self.timeline.metadata, shown)
