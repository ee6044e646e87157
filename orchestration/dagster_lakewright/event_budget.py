"""Storing an event costs about as much as a small commit does, so a stream stores only so many a second."""

import time
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")

EVENTS_PER_SECOND, BURST = 2.0, 200


class EventBudget(Generic[_Item]):
    """Items wait under their keys, the oldest key first. All that a key has by its turn make one event."""

    def __init__(self, elapsed: Callable[[], float] = time.monotonic, least_per_second: float = 0.0) -> None:
        self._per_second = max(EVENTS_PER_SECOND, least_per_second)
        self._waiting: dict[Hashable, list[_Item]] = {}
        self._elapsed, self._counted_at, self._allowance = elapsed, elapsed(), float(BURST)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._waiting

    def add(self, key: Hashable, item: _Item) -> None:
        self._waiting.setdefault(key, []).append(item)

    def due(self) -> Iterator[list[_Item]]:
        """Yield the items of as many keys as the budget allows now."""
        earlier, self._counted_at = self._counted_at, self._elapsed()
        self._allowance = min(BURST, self._allowance + (self._counted_at - earlier) * self._per_second)
        while self._waiting and self._allowance >= 1:
            self._allowance -= 1
            yield self._waiting.pop(next(iter(self._waiting)))

    def rest(self) -> Iterator[list[_Item]]:
        """Yield all that still waits, whatever the budget."""
        while self._waiting:
            yield self._waiting.pop(next(iter(self._waiting)))
