"""Keeps each range that was requested ahead of its use, until its last user releases it."""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any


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
