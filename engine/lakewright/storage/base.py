"""This module defines the interface between the engine and a place that holds bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.storage.caches import Caches

LEASE_FILE = ".hoodie/.locks/table_lock.json"  # Hudi's storage-based lock uses this path too.
LOCK_FILES = ".hoodie/lakewright/locks"


class Entry(NamedTuple):
    """An entry is one name in a folder. `modified` is in seconds since the epoch, by the storage's clock."""

    name: str
    is_folder: bool
    size: int
    modified: float


class Versioned(NamedTuple):
    """This holds a file's content, and the version that a conditional write must name to replace it."""

    content: bytes
    version: str


class Lock(Protocol):
    """A lock excludes every other holder of the same path, and is freed when its process dies."""

    def acquire(self, timeout: float) -> bool: ...

    def release(self) -> None: ...


class TableLock(Lock, Protocol):
    """A table's timeline changes only under this lock. Waiters get it in the order of their arrival."""

    waited: bool  # This is true if someone else held the lock when it was last asked for.

    @property
    def latest_published(self) -> str:
        """This is the latest instant time in a name that any holder published, at least while it works on that."""

    @property
    def tenure(self) -> object:
        """This stays the same object while no other handle has held the lock. It is None if that cannot be told."""

    def resume(self, last_release: object) -> bool:
        """Go on from `Storage.last_release` as the holder, with no call to storage, or return False.

        The first `publish` takes the lock, and raises LockLostError if anyone has held it since that release.
        """

    def confirm(self) -> None:
        """Raise unless the lock has been ours ever since it was acquired."""

    def publish(self, path: str, content: bytes) -> None:
        """Make a file appear, but only if the lock has been ours ever since it was acquired.

        After an error the file may or may not appear. That is decided by the time that anyone next holds the lock.
        """


class Storage(ABC):
    """A storage holds bytes by path, from one table's root. Paths use `/`, and folders need no creating.

    Reading a missing file raises `FileNotFoundError`; any other failure is a `StorageError`, after which a write
    may or may not have happened. A write that has returned survives a crash of the machine.
    """

    location: str  # This is the table's root, as users and Hudi's plans name it.
    parallel_calls = 1  # This many small calls are worth making at once.
    uploads_whole_files = False  # An upload is never seen half written, but may land after its request has failed.
    shares_hudis_lock = False  # This is true where Hudi's own writers can take the same table lock as we do.

    @property
    def has_round_trips(self) -> bool:
        """Where each call waits on a network, it pays to make fewer, earlier or smaller ones."""
        return self.parallel_calls > 1

    @lazy
    def caches(self) -> Caches:
        """What has been read through this handle is kept for as long as the handle lives."""
        return Caches()

    @abstractmethod
    def now(self) -> float:
        """Return the time by the storage's clock, which all of a table's writers share."""

    @abstractmethod
    def list(self, folder: str) -> list[Entry]:
        """Return what a folder directly holds, in no order. A missing folder holds nothing."""

    @abstractmethod
    def get(self, path: str) -> bytes: ...

    @abstractmethod
    def get_versioned(self, path: str) -> Versioned | None:
        """Return a file with its version, or None if it is missing."""

    @abstractmethod
    def read_range(self, path: str, start: int, size: int) -> pa.Buffer:
        """Read part of a file that never changes. The result is shorter than `size` only at the file's end."""

    def prefetch(self, path: str, start: int, size: int) -> Callable[[], None]:
        """Start to fetch a range for `read_range`, and return the function that releases it, to be called once.

        If the fetch has failed by the time that the bytes are read, they are asked for again.
        """
        return lambda: None

    def read_once(self, path: str, start: int, size: int) -> pa.Buffer:
        """Read a range that the caller keeps, so that the bytes around it need not be fetched or cached."""
        release = self.prefetch(path, start, size)
        try:
            return self.read_range(path, start, size)
        finally:
            release()

    def local_path(self, path: str) -> Path | None:
        """Return where a file can be mapped into memory, or None if it would have to be copied first."""
        return None

    def check_access(self) -> None:
        """Raise StorageError if it is plain that a table cannot be kept here. Nothing is written."""
        self.list("")

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        """Stream into a file. Others may see it half written, so a commit must be what makes it count."""

    @abstractmethod
    def touch(self, path: str, content: bytes = b"") -> None:
        """Write a small file, or renew its modification time. It may be lost in a crash of the machine."""

    @abstractmethod
    def put_if_absent(self, path: str, content: bytes) -> bool:
        """Make a file appear whole. Of several racing callers, exactly one gets True."""

    @abstractmethod
    def replace_if_match(self, path: str, content: bytes, version: str | None) -> str | None:
        """Replace a file in one step if it still has that version, or with None create it if it is missing.

        Return the new version, or None if the condition failed. Only an `ObjectStore` decides between racing
        callers, so elsewhere the caller must hold the table's lock.
        """

    def durable_at_the_end(self) -> AbstractContextManager["Storage"]:
        """Give a storage whose files need be whole, and survive a crash, only once the block has ended."""
        return nullcontext(self)

    def never_durable(self) -> "Storage":
        """Return a storage for files that are of no use after a crash, which may be faster."""
        return self

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """Make an empty folder, for a reader that insists on finding one."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file, if it is there."""

    def delete_all(self, paths: Iterable[str]) -> None:
        """Remove files in no order and in few round trips. The first request that fails ends the work."""
        Executor(self.parallel_calls).run(partial(self.delete, path) for path in paths)

    @abstractmethod
    def delete_folder(self, folder: str) -> None:
        """Remove a folder and all that it holds, if it is there."""

    @abstractmethod
    def table_lock(self, clock: Clock, expiry: timedelta) -> TableLock:
        """Return the table's lock. `expiry` frees it where nothing can tell that its holder has died."""

    def last_release(self) -> object:
        """Return what lets `TableLock.resume` go on from this handle's last hold of the lock, or None."""
        return None

    def process_lock(self, path: str) -> Lock | None:
        """Return a lock that its holder's death frees, or None where nothing can tell that a process has died."""
        return None

    def last_locked_by_outsider(self) -> float:
        """Return when another engine last held the table's lock, by the storage's clock, or zero if none did."""
        return 0
