"""Ranges of objects that were asked for ahead of their use, and are kept until whoever asked lets go."""

import threading
from collections.abc import Callable, Hashable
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
        ranges = tuple(self._files.get(file, ()))
        return next((each for each in ranges if each.start <= start and start + size <= each.start + each.size), None)

    def _release(self, file: Hashable, held: Held) -> None:
        with self._lock:
            held.holders -= 1
            if held.holders or held not in self._files.get(file, ()):  # it may be from before a fork
                return
            self._files[file].remove(held)
            if not self._files[file]:
                del self._files[file]
        held.request.cancel()
