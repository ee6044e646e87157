"""Two caches keep bytes from S3: the blocks last used, and the ranges that were requested ahead of their use."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

BLOCK_BYTES = 256 * 1024
_MOST_BYTES, _BYTES_PER_ENTRY = 128 * BLOCK_BYTES, 512


def _block_numbers(start: int, size: int) -> range:
    return range(start // BLOCK_BYTES, (start + size - 1) // BLOCK_BYTES + 1)


class BlockCache:
    """The many small reads of a log or a footer share one request."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Hashable, int], bytes] = OrderedDict()
        self._numbers: dict[Hashable, set[int]] = {}  # of each file's blocks
        self._size = 0
        self._lock = threading.Lock()

    def read(self, file: Hashable, start: int, size: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Return a range of a file. `fetch` takes a start and a size, and is called at most once."""
        if size > BLOCK_BYTES:
            return fetch(start, size)
        numbers = _block_numbers(start, size)
        with self._lock:
            blocks = {n: self._blocks[file, n] for n in numbers if (file, n) in self._blocks}
        if missing := [n for n in numbers if n not in blocks]:
            content = fetch(missing[0] * BLOCK_BYTES, len(missing) * BLOCK_BYTES)
            blocks |= {n: content[i * BLOCK_BYTES : (i + 1) * BLOCK_BYTES] for i, n in enumerate(missing)}
        self.keep(file, blocks)
        offset = start % BLOCK_BYTES
        return b"".join(blocks[n] for n in numbers)[offset : offset + size]

    def keep(self, file: Hashable, blocks: Mapping[int, bytes]) -> None:
        with self._lock:
            for number, block in blocks.items():
                if (file, number) in self._blocks:
                    self._drop(file, number)
                self._blocks[file, number] = block
                self._numbers.setdefault(file, set()).add(number)
                self._size += len(block) + _BYTES_PER_ENTRY
            while self._size > _MOST_BYTES:
                self._drop(*next(iter(self._blocks)))

    def has(self, file: Hashable, start: int, size: int) -> bool:
        return size <= BLOCK_BYTES and all((file, n) in self._blocks for n in _block_numbers(start, size))

    def forget(self, files: Iterable[Hashable]) -> None:
        with self._lock:
            for file in files:
                for number in list(self._numbers.get(file, ())):
                    self._drop(file, number)

    def _drop(self, file: Hashable, number: int) -> None:
        self._size -= len(self._blocks.pop((file, number))) + _BYTES_PER_ENTRY
        self._numbers[file].remove(number)
        if not self._numbers[file]:
            del self._numbers[file]


@dataclass(eq=False)
class PrefetchedRange:
    start: int
    size: int
    request: Future[Any]
    users: int = 1

    def covers(self, start: int, size: int) -> bool:
        """A failed request covers nothing, or an outage that is over would go on failing reads."""
        has_failed = self.request.done() and (self.request.cancelled() or self.request.exception())
        return self.start <= start and start + size <= self.start + self.size and not has_failed


class PrefetchedRanges:
    """Each range is kept until its last user releases it."""

    def __init__(self) -> None:
        self._files: dict[Hashable, list[PrefetchedRange]] = {}
        self._lock = threading.RLock()  # The garbage collector may close a dropped read on a thread that holds it.

    def add(self, file: Hashable, start: int, size: int, request: Callable[[], Future[Any]]) -> Callable[[], None]:
        """Request a range unless one that is kept covers it, and return the function that releases it."""
        with self._lock:
            if existing := self.covering(file, start, size):
                existing.users += 1
                return partial(self._release, file, existing)
        added = PrefetchedRange(start, size, request())
        with self._lock:
            self._files.setdefault(file, []).append(added)
        return partial(self._release, file, added)

    def covering(self, file: Hashable, start: int, size: int) -> PrefetchedRange | None:
        return next((each for each in tuple(self._files.get(file, ())) if each.covers(start, size)), None)

    def forget(self, files: Iterable[Hashable]) -> None:
        with self._lock:
            for file in files:
                self._files.pop(file, None)

    def _release(self, file: Hashable, released: PrefetchedRange) -> None:
        with self._lock:
            released.users -= 1
            if released.users or released not in self._files.get(file, ()):  # Its file may have been forgotten.
                return
            self._files[file].remove(released)
            if not self._files[file]:
                del self._files[file]
        released.request.cancel()
