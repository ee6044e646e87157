"""Presents one folder of a `Storage` as a storage of its own."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.storage.base import Entry, Lock, Storage, TableLock, Versioned


class Subfolder(Storage):
    """Passes each call on to the outer storage, whose table lock it shares. With no `folder` it views all of it."""

    def __init__(self, outer: Storage, folder: str = "") -> None:
        self.outer, self.folder = outer, folder
        self.location = f"{outer.location}/{folder}".removesuffix("/")
        self.parallel_calls, self.uploads_whole_files = outer.parallel_calls, outer.uploads_whole_files

    def path(self, inner: str) -> str:
        return "/".join(filter(None, (self.folder, inner)))

    def now(self) -> float:
        return self.outer.now()

    def list(self, folder: str) -> list[Entry]:
        return self.outer.list(self.path(folder))

    def get(self, path: str) -> bytes:
        return self.outer.get(self.path(path))

    def get_versioned(self, path: str) -> Versioned | None:
        return self.outer.get_versioned(self.path(path))

    def read_range(self, path: str, start: int, size: int) -> pa.Buffer:
        return self.outer.read_range(self.path(path), start, size)

    def prefetch(self, path: str, start: int, size: int) -> Callable[[], None]:
        return self.outer.prefetch(self.path(path), start, size)

    def create(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        return self.outer.create(self.path(path))

    def touch(self, path: str, content: bytes = b"") -> None:
        self.outer.touch(self.path(path), content)

    def put_if_absent(self, path: str, content: bytes) -> bool:
        return self.outer.put_if_absent(self.path(path), content)

    def replace_if_match(self, path: str, content: bytes, version: str | None) -> str | None:
        return self.outer.replace_if_match(self.path(path), content, version)

    def make_folder(self, folder: str) -> None:
        self.outer.make_folder(self.path(folder))

    def remove_folder(self, folder: str) -> None:
        self.outer.remove_folder(self.path(folder))

    def delete(self, path: str) -> None:
        self.outer.delete(self.path(path))

    def delete_all(self, paths: Iterable[str]) -> None:
        self.outer.delete_all(map(self.path, paths))

    def delete_folder(self, folder: str) -> None:
        self.outer.delete_folder(self.path(folder))

    def table_lock(self, clock: Clock, expiry: timedelta) -> TableLock:
        return self.outer.table_lock(clock, expiry)

    def process_lock(self, path: str) -> Lock | None:
        return self.outer.process_lock(self.path(path))
