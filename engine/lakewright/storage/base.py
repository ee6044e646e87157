"""What the engine needs from a place that holds bytes."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa


@dataclass(frozen=True, slots=True)
class Entry:
    """One name in a folder. `modified` is in seconds since the epoch."""

    name: str
    is_folder: bool
    size: int
    modified: float


class Lock(Protocol):
    """Excludes every other holder of the same path, and is freed when its process dies.

    The thread that holds it may acquire it again, and must release it as often.
    """

    def acquire(self, timeout: float) -> bool: ...

    def release(self) -> None: ...


class Storage(Protocol):
    """Bytes by path, from one table's root. Paths use `/`, and folders need no creating.

    Reading a missing file raises `FileNotFoundError`; any other failure is a `StorageError`.
    What a write has returned from survives a crash of the machine.
    """

    @property
    def location(self) -> str:
        """The table's root, as users and Hudi's plans name it."""

    def get(self, path: str) -> bytes: ...

    def read_range(self, path: str, start: int, size: int) -> pa.Buffer:
        """Fewer bytes only at the file's end. No file stays open, so an unfinished read holds nothing."""

    def create(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        """Stream into a file. Others may see it half written, so a commit must be what makes it count."""

    def touch(self, path: str) -> None:
        """Make an empty file, or renew its modification time. It may be lost in a crash of the machine."""

    def put_if_absent(self, path: str, content: bytes) -> bool:
        """Make a file appear whole. Of several racing callers, exactly one gets True."""

    def make_folder(self, folder: str) -> None:
        """Make an empty folder, for a reader that insists on finding one."""

    def list(self, folder: str) -> list[Entry]:
        """What a folder directly holds, in no order; nothing if it is missing."""

    def delete(self, path: str) -> None:
        """Remove a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Remove a folder and all that it holds, if it is there."""

    def lock(self, path: str) -> Lock: ...
