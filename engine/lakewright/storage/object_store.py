"""Implements what all object stores have in common."""

from datetime import timedelta

from lakewright.clock import Clock
from lakewright.storage import lease
from lakewright.storage.base import Storage, TableLock


class ObjectStore(Storage):
    """An object store has no locks. Its conditional writes decide between racing callers, and make the lock."""

    uploads_whole_files = True
    shares_hudis_lock = True

    def put_if_absent(self, path: str, content: bytes) -> bool:
        return self.replace_if_match(path, content, None) is not None

    def make_folder(self, folder: str) -> None:
        self.touch(f"{folder}/")  # Hadoop's file systems mark an empty folder with such an object.

    def remove_folder(self, folder: str) -> None:
        self.delete(f"{folder}/")

    def table_lock(self, clock: Clock, expiry: timedelta) -> TableLock:
        return lease.LeaseLock(self, clock, expiry)

    def last_locked_by_outsider(self) -> float:
        return lease.last_locked_by_outsider(self)
