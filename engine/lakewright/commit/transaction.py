"""Requested, inflight, checked under the lock, completed. Writers and services both commit this way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from lakewright.clock import Clock
from lakewright.commit.ownership import Claim, is_abandoned
from lakewright.errors import BusyError, CommitUnknownError, LakewrightError, StorageError, WriteConflictError
from lakewright.format import layout
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.snapshot.files import DataFile, list_data_files
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline, path_of
from lakewright.storage import Storage

_LOCK_WAIT_MINUTES = 15


class Committer:
    """Starts transactions on one table. Whatever changes the timeline does so under its lock."""

    def __init__(self, storage: Storage, clock: Clock) -> None:
        self.storage = storage
        self.clock = clock
        self._lock = storage.lock(layout.TABLE_LOCK)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=_LOCK_WAIT_MINUTES * 60):
            raise BusyError(
                f"Another process has held the lock of {self.storage.location} for {_LOCK_WAIT_MINUTES} minutes. "
                "Let it finish, or end it if it hangs, then run this again."
            )
        try:
            yield
        finally:
            self._lock.release()

    def snapshot(self) -> Snapshot:
        """The table as it is now, if we may change it."""
        snapshot = Snapshot.load(self.storage)
        snapshot.properties.require_writable()
        return snapshot

    def request(self, snapshot: Snapshot, action: str, plan: bytes = b"") -> "Transaction":
        """Put a new instant on the timeline. The caller has held the lock since it loaded `snapshot`."""
        instant = Instant(snapshot.timeline.next_time(self.clock.now()), action)
        claim = self._claim(instant)
        try:
            if not self.storage.put_if_absent(path_of(instant), plan):
                raise WriteConflictError(f"A writer that ignores our lock took the time {instant.requested}. Retry.")
        except BaseException:
            claim.release()
            raise
        return Transaction(self, snapshot, instant, claim)

    def resume(self, snapshot: Snapshot, instant: Instant) -> "Transaction":
        """Take over a pending service. The caller has held the lock since it loaded `snapshot`."""
        if not is_abandoned(self.storage, self.clock, instant):
            raise self._busy(instant)
        return Transaction(self, snapshot, instant, self._claim(instant))

    def _claim(self, instant: Instant) -> Claim:
        if claim := Claim.take(self.storage, instant.requested):
            return claim
        raise self._busy(instant)

    def _busy(self, instant: Instant) -> BusyError:
        return BusyError(
            f"Another process is running the {instant.action} {instant.requested} of {self.storage.location}. "
            "Let it finish, then run this again."
        )


class Transaction:
    """One instant's work, as a `with` block. Leaving the block without `complete` takes back what was written."""

    def __init__(self, committer: Committer, snapshot: Snapshot, instant: Instant, claim: Claim) -> None:
        self.snapshot = snapshot
        self.instant = instant
        self._committer = committer
        self._storage = committer.storage
        self._claim = claim
        self._side_files: list[str] = []
        self._completed = False

    def __enter__(self) -> Self:
        try:
            if self.instant.state == "inflight":
                self._delete_data_files()  # a dead process's: its name alone would make a file count
            else:
                self._storage.put_if_absent(path_of(self.instant.pending("inflight")), b"")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # What cannot be tidied now is invisible, and the next cleaning rolls it back.
            with suppress(LakewrightError):
                if not self._completed:
                    self._take_back()
                self._storage.delete_folder(layout.join(layout.MARKERS, self.instant.requested))
        finally:
            self._claim.release()

    def put_side_file(self, path: str, content: bytes) -> None:
        if not self._storage.put_if_absent(path, content):
            raise WriteConflictError(f"{self._storage.location}/{path} exists. Give each side file a new name.")
        self._side_files.append(path)

    def complete(self, metadata: Callable[[Timeline], bytes]) -> Instant:
        """Commit. `metadata` is called under the lock with the current timeline, and raises on a conflict."""
        with self._committer.locked():
            timeline = self._committer.snapshot().timeline
            if timeline.get(self.instant.requested) != self.instant.pending("inflight"):
                raise WriteConflictError(
                    f"Another process rolled back or took over {self.instant.requested} of "
                    f"{self._storage.location}. Nothing of this attempt is visible; run it again."
                )
            content = metadata(timeline)
            done = self.instant.completed_at(timeline.next_time(self._committer.clock.now()))
            try:
                self._storage.put_if_absent(path_of(done), content)
            except StorageError as error:
                if not self._landed(done, error):
                    raise
            self._completed = True
        return done

    def _landed(self, done: Instant, error: StorageError) -> bool:
        try:
            return self._timeline_now().get(done.requested) == done
        except StorageError:
            raise CommitUnknownError(
                f"Storage failed while {done.requested} was completing: {error} "
                f"If the timeline of {self._storage.location} does not show it as completed, run this again."
            ) from error

    def _take_back(self) -> None:
        with self._committer.locked():
            # An interrupt can arrive between the commit point and our noting it.
            current = self._timeline_now().get(self.instant.requested)
            if current and current.state == "completed":
                return
        self._delete_data_files()
        for path in (*self._side_files, layout.tombstone_file(self.instant.requested)):
            self._storage.delete(path)
        self._storage.delete(path_of(self.instant.pending("inflight")))
        if self.instant.action in WRITE_ACTIONS:  # a service's plan stays, for the next run to execute
            self._storage.delete(path_of(self.instant.pending("requested")))

    def _timeline_now(self) -> Timeline:
        return Timeline.load(self._storage, self.snapshot.timeline.version)

    def _delete_data_files(self) -> None:
        for file in files_written_by(self._storage, self.instant):
            self._storage.delete(file.path)


def files_written_by(storage: Storage, instant: Instant) -> list[DataFile]:
    """Found by name, since markers are in a form of their own when Spark wrote them."""
    return [file for file in list_data_files(storage) if file.instant == instant.requested]
