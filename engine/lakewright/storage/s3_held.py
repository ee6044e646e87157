"""Ranges of objects that were asked for ahead of their use, and are kept until whoever asked lets go."""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from lakewright.storage.s3_client import Reply


@dataclass(eq=False)
class Held:
    start: int
    size: int
    request: Future[Reply]
    holders: int = 0

    def covers(self, start: int, size: int) -> bool:
        """One that has failed covers nothing, or an outage that is over would go on failing reads."""
        has_failed = self.request.done() and (self.request.cancelled() or self.request.exception())
        return self.start <= start and start + size <= self.start + self.size and not has_failed


class HeldRanges:
    def __init__(self) -> None:
        self._files: dict[Hashable, list[Held]] = {}
        self._lock = threading.RLock()  # a dropped read lets go whenever garbage is collected

    def hold(self, file: Hashable, start: int, size: int, ask: Callable[[], Future[Reply]]) -> Callable[[], None]:
        """Return what lets go of it. `ask` is not called if a range that is held covers this one."""
        with self._lock:
            if held := self.covering(file, start, size):
                held.holders += 1
                return partial(self._release, file, held)
        held = Held(start, size, ask(), holders=1)
        with self._lock:
            self._files.setdefault(file, []).append(held)
        return partial(self._release, file, held)

    def covering(self, file: Hashable, start: int, size: int) -> Held | None:
        return next((each for each in tuple(self._files.get(file, ())) if each.covers(start, size)), None)

    def forget(self, files: Iterable[Hashable]) -> None:
        with self._lock:
            for file in files:
                self._files.pop(file, None)

    def _release(self, file: Hashable, held: Held) -> None:
        with self._lock:
            held.holders -= 1
            if held.holders or held not in self._files.get(file, ()):  # forgotten, or from before a fork
                return
            self._files[file].remove(held)
            if not self._files[file]:
                del self._files[file]
        held.request.cancel()
