"""This module takes a write or a service from requested to inflight, checks it under the lock, and completes it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Self

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from lakewright.commit.cleanup import remove_uncommitted, remove_unnamed_files
from lakewright.commit.committer import Committer
from lakewright.commit.ownership import Claim, last_attempt, remove_heartbeat
from lakewright.commit.properties_file import update_properties
from lakewright.errors import (
    BusyError,
    CommitUnknownError,
    CorruptTableError,
    LakewrightError,
    LockLostError,
    StorageError,
    WriteConflictError,
)
from lakewright.format import layout
from lakewright.format.instants import WRITE_ACTIONS, Instant, State
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.instant_files import remember_published
from lakewright.snapshot.log_writers import files_written_by
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, Timeline

_THRICE = stop_after_attempt(3)
_MARKER_TYPE = "MARKERS.type"  # Hudi takes this file, alone in a folder of markers, to mark nothing.
# Work that is rolled back if its process fails. The plan of any other waits for the next run.
_NEVER_RESUMED = WRITE_ACTIONS | {"clustering", "logcompaction"}
# A write that reads more than this, or writes more files, lets others have the lock meanwhile.
_SHORT_WRITE_BYTES, _SHORT_WRITE_FILES = 32 * 2**20, 128


class Transaction:
    """This carries one instant's work, as a `with` block. Leaving the block without `complete` aborts it.

    `attempt` goes into the names of its files, so that two processes on one plan never touch each other's.
    """

    def __init__(self, committer: Committer, snapshot: Snapshot, instant: Instant, attempt: int = 0) -> None:
        self.snapshot = snapshot
        self.instant = instant
        self.attempt = attempt
        self.committer = committer
        self._storage = committer.storage
        self._proposed = self._completed = False
        self._has_markers = True
        expiry = committer.context.policy.lock_expiry
        if not (claim := Claim.take(self._storage, committer.clock, instant.requested, expiry)):
            raise _busy_error(snapshot, instant)
        self._claim = claim

    @classmethod
    def request(cls, committer: Committer, snapshot: Snapshot, action: str, plan: bytes = b"") -> Self:
        """Put a new instant on the timeline. The caller has held the lock since it loaded `snapshot`."""
        committer.other_engines.refuse_if_unlocked(snapshot.timeline)
        if snapshot.properties.is_repaired:
            update_properties(committer.storage, {})
        instant = Instant(committer.next_time(snapshot.timeline), action)
        return cls(committer, snapshot, instant)._start(snapshot.timeline.path_of(instant), plan)

    @classmethod
    def resume(cls, committer: Committer, snapshot: Snapshot, instant: Instant) -> Self:
        """Take over a pending service. The caller has held the lock since it loaded `snapshot`."""
        undoing = any(each.state != "completed" for each in snapshot.timeline.rollbacks_of(instant.requested))
        committer.other_engines.refuse_if_unlocked(snapshot.timeline)
        if undoing or not committer.other_engines.is_abandoned(snapshot.timeline, instant):
            raise _busy_error(snapshot, instant)
        attempt = last_attempt(committer.storage, instant.requested) + 1
        path = layout.join(layout.attempts(instant.requested), committer.next_time(snapshot.timeline))
        return cls(committer, snapshot, instant, attempt)._start(path)

    def __enter__(self) -> Self:
        try:
            content = self.snapshot.dialect.inflight_content(self.instant, self._read_plan)
            self._storage.put_if_absent(self._path("inflight"), content)
            if self.attempt and self.instant.action == "compaction":
                self._remove_earlier_attempts()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, _: object = None, error: BaseException | None = None, __: object = None) -> None:
        still_ours = False  # if that cannot be learnt, another attempt will tell
        try:
            # What cannot be tidied now is invisible, and the next cleaning removes it.
            with suppress(LakewrightError):
                if not self._completed:
                    still_ours = self._abort(isinstance(error, StorageError))
                elif self._has_markers:  # Otherwise cleaning deletes the heartbeat, with many others in one request.
                    self._remove_traces(finished=True)
        finally:
            self._claim.release()
        # Cleaning spares the files of live work only.
        if not still_ours and isinstance(error, CorruptTableError):
            raise self._taken_over_error() from error

    def begin_files(self, count: int, nbytes: int, needs_the_lock: bool) -> bool:
        """Call it before writing `count` files from `nbytes` of input. Return whether each needs a marker first.

        Markers are for another engine's rollback, so a short write to a table that none shares does without.
        """
        if (count > _SHORT_WRITE_FILES or nbytes > _SHORT_WRITE_BYTES) and not needs_the_lock:
            self.committer.stop_resuming()
        snapshot = self.snapshot
        is_alone = snapshot.has_no_failed_write and not snapshot.timeline.has_active_commit_of_others
        is_short = self.committer.is_resumed and not self.committer.context.executor.cluster_for(nbytes)
        self._has_markers = not (is_short and is_alone and snapshot.properties.rolls_back_by_listing)
        return self._has_markers

    @retry(retry=retry_if_exception_type(LockLostError), stop=_THRICE, reraise=True)
    def complete(self, metadata: Callable[[Timeline], bytes]) -> Instant:
        """Commit. `metadata` is called under the lock with the current timeline, and raises on a conflict."""
        committer, requested = self.committer, self.instant.requested
        with committer.locked():
            unchanged = committer.unchanged_snapshot
            timeline = unchanged.timeline.with_pending(self.instant) if unchanged else self._timeline_now()
            if not self._is_ours(timeline):
                raise self._taken_over_error()
            if self.instant.action in WRITING:  # what the others delete is gone already
                committer.other_engines.refuse_if_unlocked(timeline, requested)
            content = metadata(timeline)
            completed = timeline.dialect.fixed_completion(requested) or committer.next_time(timeline)
            self._proposed, done = True, self.instant.completed_at(completed)
            for listener in committer.listeners:
                listener.before_commit(committer, timeline, done, content)
            try:
                committer.publish(timeline.path_of(done), content)
            except LakewrightError as error:
                if not self._was_published(done, error):
                    raise
        self._completed = True
        remember_published(self._storage, timeline.path_of(done), content)
        return done

    def check(self) -> None:
        """Raise if it can no longer commit, so that long work stops early."""
        if not self._is_ours(self._timeline_now()):
            raise self._taken_over_error()

    def _remove_earlier_attempts(self) -> None:
        for earlier in range(self.attempt):  # their workers may still be running
            self._storage.delete(layout.task_fence(self.instant.requested, earlier))
        # An earlier attempt can no longer commit, but to Hudi the name alone would make its files count.
        for file in self._data_files():
            if file.parsed.attempt <= self.attempt:
                self._storage.delete(file.path)

    def _start(self, path: str, content: bytes = b"") -> Self:
        """Publish the file that starts the work, and give the claim up if that fails."""
        try:
            self.committer.publish(path, content)
        except BaseException:
            try:
                with suppress(LakewrightError), self.committer.locked():
                    # If it is on the timeline, it may be another process's that chose the same time.
                    if not self._timeline_now().get(self.instant.requested):
                        self._remove_heartbeat()
            finally:
                self._claim.release()
            raise
        return self

    def _was_published(self, done: Instant, error: LakewrightError) -> bool:
        """After a failed publish, find out under the lock whether the completed file appeared all the same."""
        sleep, on_storage_error = self.committer.clock.sleep, retry_if_exception_type(StorageError)

        @retry(sleep=sleep, retry=on_storage_error, stop=_THRICE, wait=wait_exponential(0.5), reraise=True)
        def is_on_the_timeline() -> bool:
            with self.committer.locked():
                return self._timeline_now().get(done.requested) == done

        try:
            return is_on_the_timeline()
        except LakewrightError:
            raise CommitUnknownError(
                f"Storage failed while {done.requested} was completing: {error} Once it works, run `lakewright "
                f"rollback` on {self._storage.location}. If the timeline then lacks that commit, run this again."
            ) from error

    def _is_ours(self, timeline: Timeline) -> bool:
        """Return whether this process may still complete the instant."""
        current = timeline.get(self.instant.requested)
        if current is None or current.state == "completed" or current.requested in timeline.discarded:
            return False
        if self.instant.action in _NEVER_RESUMED:
            return not timeline.rollbacks_of(self.instant.requested)
        # Hudi rolls back a service's attempt before it runs the plan again.
        began = self.snapshot.timeline
        undone = any(began.get(each.requested) != each for each in timeline.rollbacks_of(self.instant.requested))
        return not undone and last_attempt(self._storage, self.instant.requested) == self.attempt

    def _taken_over_error(self) -> WriteConflictError:
        return WriteConflictError(
            f"Another process rolled back or took over {self.instant.requested} of {self._storage.location}, as this "
            "one had been silent for too long or was in the way. Nothing of this attempt is visible; run it again."
        )

    def _abort(self, storage_failed: bool) -> bool:
        """Delete what this attempt wrote. Return whether the instant was still ours."""
        self.committer.stop_resuming()
        # Only holding the lock shows what became of a commit that was proposed.
        with self.committer.locked() if self._proposed else nullcontext():
            timeline = self._timeline_now()
        if (current := timeline.get(self.instant.requested)) and current.state == "completed":
            # By an attempt that took over, or by ours just before an interrupt.
            remove_unnamed_files(timeline, current)
            self._remove_traces(finished=True)
            return False
        is_write, still_ours = self.instant.action in _NEVER_RESUMED, self._is_ours(timeline)
        if is_write and self._proposed:
            for listener in self.committer.listeners:
                listener.before_undo(self.committer, self.instant.requested)
        ours = (file for file in self._data_files() if file.parsed.attempt == self.attempt)
        remove_uncommitted(timeline, self.instant.requested, ours)
        may_land_late = storage_failed and self._storage.uploads_whole_files
        if may_land_late and not self._has_markers:
            self._storage.touch(layout.join(layout.MARKERS, f"{self.instant.requested}/{_MARKER_TYPE}"), b"DIRECT")
        if is_write or still_ours:
            self._storage.delete(self._path("inflight"))
            if is_write:  # a service's plan stays, for the next run to execute
                self._storage.delete(self._path("requested"))
            if may_land_late:
                # An upload that timed out may yet land. Its markers lead the next cleaning to it.
                self._remove_heartbeat()
            else:
                self._remove_traces(finished=False)
        return still_ours

    def _remove_traces(self, finished: bool) -> None:
        """Delete the instant's markers and heartbeat, and its attempts if it is `finished`."""
        self._storage.delete_folder(layout.join(layout.MARKERS, self.instant.requested))
        self._remove_heartbeat()
        if finished and self.attempt:
            self._storage.delete_folder(layout.attempts(self.instant.requested))

    def _remove_heartbeat(self) -> None:
        self._claim.stop_beating()
        remove_heartbeat(self._storage, self.instant.requested)

    def _timeline_now(self) -> Timeline:
        timeline = Timeline.load(self._storage, self.snapshot.timeline.version, at_rest=True)
        # While this process stood still, it or its rollback may have been archived, along with all that is older.
        requested, oldest = self.instant.requested, timeline.instants[:2]
        is_whole = timeline.get(requested) and all(each.requested < requested for each in oldest)
        return timeline if is_whole else timeline.with_archive_since(requested)

    def _path(self, state: State) -> str:
        return self.snapshot.timeline.path_of(self.instant.pending(state))

    def _read_plan(self) -> bytes:
        with suppress(FileNotFoundError):  # another process has finished it, and it has been archived
            return self._storage.get(self._path("requested"))
        return b""

    def _data_files(self) -> list[DataFile]:
        return files_written_by(self.snapshot.timeline, {self.instant.requested}, ours=True)


def _busy_error(snapshot: Snapshot, instant: Instant) -> BusyError:
    return BusyError(
        f"Another process is running the {instant.action} {instant.requested} of {snapshot.storage.location}. "
        "Let it finish, then run this again."
    )
