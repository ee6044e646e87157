"""Implements `Storage` on a local disk."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import filelock
import pyarrow as pa

from lakewright.clock import Clock
from lakewright.errors import StorageError, WriteConflictError
from lakewright.execution.lazy import lazy
from lakewright.storage.base import LOCK_FILES, Entry, Lock, Storage, TableLock, Versioned
from lakewright.storage.caches import Caches

_SYNCS_AT_ONCE = 8
_FEW_SYNCS = 4  # So few cost less than starting threads for them.
_LARGE_FILE_BYTES = 2**20


@contextmanager
def _explaining_errors(verb: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if verb == "read" and isinstance(error, FileNotFoundError):
            raise
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise StorageError(f"Cannot {verb} {path}: {reason}. Check the path, its permissions and the disk.") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_all(paths: list[Path]) -> None:
    for path in paths:
        with _explaining_errors("write", path):
            _sync(path)


def _make_durable_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_durable_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


@contextmanager
def _draft(target: Path, content: bytes) -> Iterator[Path]:
    """Write a durable file beside the target, to be linked or moved there, so that nobody sees half of it."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as drafts:
        draft = Path(drafts, "content")
        draft.write_bytes(content)
        _sync(draft)
        yield draft


def _delete_hadoops_checksum(target: Path) -> None:
    """Hadoop keeps a checksum beside each local file, and would hold it against a new file of that name."""
    with suppress(OSError):
        target.with_name(f".{target.name}.crc").unlink()


class _FileLock:
    """This is the kernel's own lock: a crash frees it at once, and a paused holder never loses it."""

    def __init__(self, path: Path) -> None:
        self._lock = filelock.FileLock(path)

    def acquire(self, timeout: float) -> bool:
        with _explaining_errors("lock", self._lock.lock_file), suppress(filelock.Timeout):
            self._lock.acquire(timeout=timeout, poll_interval=0.002)
            return True
        return False

    def release(self) -> None:
        self._lock.release()


class _TableFileLock:
    """Nobody can take a disk's table lock from a live holder, so publishing needs no fence."""

    tenure = None

    def __init__(self, storage: Storage, folder: Path) -> None:
        self.waited, self._storage = False, storage
        self._turn, self._table = _FileLock(folder / "turn"), _FileLock(folder / "table")

    @property
    def latest_published(self) -> str:
        # An instant's own lock outlasts its timeline files.
        return max((entry.name for entry in self._storage.list(LOCK_FILES) if entry.name.isdigit()), default="")

    def acquire(self, timeout: float) -> bool:
        # Whoever is next holds the turn, so that a writer which has just let go cannot come straight back.
        self.waited = not self._acquire_in_turn(0)
        return not self.waited or self._acquire_in_turn(timeout)

    def resume(self, last_release: object) -> bool:
        return False

    def release(self) -> None:
        self._table.release()

    def confirm(self) -> None:
        pass

    def publish(self, path: str, content: bytes) -> None:
        if not self._storage.put_if_absent(path, content):
            raise WriteConflictError(f"A writer that ignores our lock made {self._storage.location}/{path}. Retry.")

    def _acquire_in_turn(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if not self._turn.acquire(timeout):
            return False
        try:
            return self._table.acquire(max(0, deadline - time.monotonic()))
        finally:
            self._turn.release()


@dataclass(frozen=True)
class LocalStorage(Storage):
    root: Path
    _sync_file: Callable[[Path], None] = field(default=_sync, compare=False, repr=False)
    _sync_folder: Callable[[Path], None] = field(default=_sync, compare=False, repr=False)
    caches: Caches = field(default_factory=Caches, compare=False, repr=False)

    @lazy
    def location(self) -> str:
        return str(self.root)

    def now(self) -> float:
        return time.time()

    def get(self, path: str) -> bytes:
        with _explaining_errors("read", self.root / path):
            return (self.root / path).read_bytes()

    def get_versioned(self, path: str) -> Versioned | None:
        with suppress(FileNotFoundError):
            return Versioned(content := self.get(path), hashlib.sha256(content).hexdigest())
        return None

    def read_range(self, path: str, start: int, size: int) -> pa.Buffer:
        file = f"{self.root}/{path}"  # Path is slow, and a slice with many logs makes many calls.
        with _explaining_errors("read", file), open(file, "rb", buffering=0) as source:  # noqa: PTH123
            content = pa.allocate_buffer(max(0, min(size, os.fstat(source.fileno()).st_size - start)))
            done, view = 0, memoryview(content)
            while done < content.size and (count := os.preadv(source.fileno(), [view[done:]], start + done)):
                done += count
            return content.slice(0, done)

    def local_path(self, path: str) -> Path:
        return self.root / path

    def check_access(self) -> None:
        nearest = next(path for path in (self.root, *self.root.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
            raise StorageError(
                f"{nearest} is not a folder that we may write in. Change its permissions, or the table's `path`."
            )

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        with _explaining_errors("write", target := self.root / path):
            self._make_folder_for(target)
            with pa.OSFile(str(target), "wb") as sink:
                yield sink
            self._sync_new(path)

    def touch(self, path: str, content: bytes = b"") -> None:
        with _explaining_errors("write", target := self.root / path):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)

    def put_if_absent(self, path: str, content: bytes) -> bool:
        with _explaining_errors("write", target := self.root / path):
            self._make_folder_for(target)
            try:
                if content and self._is_durable_at_once:
                    with _draft(target, content) as draft:
                        os.link(draft, target)
                else:
                    with target.open("xb") as file:
                        file.write(content)
            except FileExistsError:
                return False
            if self._is_durable_at_once:
                self._sync_folder(target.parent)
            else:
                self._sync_new(path)
        return True

    @property
    def _is_durable_at_once(self) -> bool:
        return self._sync_folder is _sync

    def _make_folder_for(self, target: Path) -> None:
        if self._is_durable_at_once:
            _make_durable_folder(target.parent)
        elif not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)

    def _sync_new(self, path: str) -> None:
        """Where syncs wait, a folder above the file may be as new, and have been made by another write."""
        self._sync_file(target := self.root / path)
        for folder in target.parents[: 1 if self._is_durable_at_once else path.count("/") + 1]:
            self._sync_folder(folder)

    def replace_if_match(self, path: str, content: bytes, version: str | None) -> str | None:
        target, found = self.root / path, self.get_versioned(path)
        if version != (found.version if found else None):
            return None
        with _explaining_errors("write", target):
            _make_durable_folder(target.parent)
            with _draft(target, content) as draft:
                _delete_hadoops_checksum(target)
                draft.replace(target)
            self._sync_folder(target.parent)
        return hashlib.sha256(content).hexdigest()

    @contextmanager
    def durable_at_the_end(self) -> Iterator[Storage]:
        """Large files are synced in the background. The rest wait for the end, and share the disk's flushes."""
        pool, syncs, waiting = ThreadPoolExecutor(_SYNCS_AT_ONCE, thread_name_prefix="lakewright"), [], set[Path]()

        def begin_sync(path: Path) -> None:
            if path.stat().st_size < _LARGE_FILE_BYTES:
                waiting.add(path)
            else:
                syncs.append(pool.submit(_sync_all, [path]))

        try:
            yield replace(self, _sync_file=begin_sync, _sync_folder=waiting.add)
            paths = list(waiting)
            if len(paths) <= _FEW_SYNCS:
                _sync_all(paths)
            else:
                syncs += (pool.submit(_sync_all, paths[n::_SYNCS_AT_ONCE]) for n in range(_SYNCS_AT_ONCE))
            for sync in syncs:
                sync.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def never_durable(self) -> Storage:
        return replace(self, _sync_file=lambda _: None, _sync_folder=lambda _: None)

    def make_folder(self, folder: str) -> None:
        with _explaining_errors("create", self.root / folder):
            _make_durable_folder(self.root / folder)

    def remove_folder(self, folder: str) -> None:
        with suppress(OSError):
            (self.root / folder).rmdir()

    def list(self, folder: str) -> list[Entry]:
        entries, if_present = [], suppress(FileNotFoundError, NotADirectoryError)
        with _explaining_errors("list", self.root / folder), if_present, os.scandir(self.root / folder) as found:
            for entry in found:
                with suppress(FileNotFoundError):  # It was deleted after the folder was read.
                    status = entry.stat()
                    entries.append(Entry(entry.name, entry.is_dir(), status.st_size, status.st_mtime))
        return entries

    def delete(self, path: str) -> None:
        with _explaining_errors("delete", target := self.root / path):
            target.unlink(missing_ok=True)
            _delete_hadoops_checksum(target)

    def delete_folder(self, folder: str) -> None:
        with _explaining_errors("delete", self.root / folder), suppress(FileNotFoundError):
            shutil.rmtree(self.root / folder)

    def table_lock(self, clock: Clock, expiry: timedelta) -> TableLock:
        return _TableFileLock(self, self.root / LOCK_FILES)

    def process_lock(self, path: str) -> Lock:
        return _FileLock(self.root / path)
