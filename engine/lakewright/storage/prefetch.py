"""Asks for bytes before they are read, where each request takes a round trip. On a disk, none of this does anything."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Generic, NamedTuple, TypeVar

from lakewright.storage.base import Storage

_Item = TypeVar("_Item")

_BYTES_AHEAD, _RANGES_AHEAD = 16 * 2**20, 32


class ByteRange(NamedTuple):
    path: str
    start: int
    size: int


def whole_file(path: str, size: int) -> list[ByteRange]:
    """Return a file as one range, or no range if it is so large that it must be streamed."""
    return [ByteRange(path, 0, size)] if size <= _BYTES_AHEAD else []


def prefetch(storage: Storage, ranges: Iterable[ByteRange]) -> ExitStack:
    """Fetch the ranges at once, and serve `read_range` from them until the result is closed, as by `with`."""
    with ExitStack() as releases:
        for byte_range in ranges:
            if byte_range.size > 0:
                releases.callback(storage.prefetch(*byte_range))
        return releases.pop_all()


def with_prefetch(
    storage: Storage, items: Sequence[_Item], ranges_of: Callable[[_Item], Sequence[ByteRange]]
) -> Generator[_Item, None, None]:
    """Yield each item while its ranges are prefetched, and those of the next few items are on their way."""
    with closing(Lookahead(storage, items, ranges_of)) as lookahead:
        for number, item in enumerate(items):
            with lookahead.reading(number):
                yield item


class Lookahead(Generic[_Item]):
    """Prefetches the ranges of the next few items. Any threads may read the items, in roughly their order."""

    def __init__(
        self, storage: Storage, items: Sequence[_Item], ranges_of: Callable[[_Item], Sequence[ByteRange]]
    ) -> None:
        self._storage, self._ranges_of = storage, ranges_of
        self._items = items if storage.has_round_trips else ()
        self._next = 0
        self._unread: dict[int, tuple[Sequence[ByteRange], ExitStack]] = {}
        self._lock = threading.RLock()  # The garbage collector may close a dropped read on a thread that holds it.

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        """Keep an item's ranges for the length of the block, in which it is read."""
        with ExitStack() as releases:
            with self._lock:
                while self._next <= number < len(self._items):
                    self._prefetch_next()
                if number in self._unread:
                    releases.push(self._unread.pop(number)[1])
                while self._next < len(self._items) and self._has_room(self._ranges_of(self._items[self._next])):
                    self._prefetch_next()
            yield

    def close(self) -> None:
        with self._lock:
            self._next = len(self._items)
            while self._unread:
                _, (_, releases) = self._unread.popitem()
                releases.close()

    def _has_room(self, more: Sequence[ByteRange]) -> bool:
        sizes = [each.size for ranges, _ in self._unread.values() for each in ranges]
        total = sum(sizes) + sum(each.size for each in more)
        return not sizes or (len(sizes) < _RANGES_AHEAD and total <= _BYTES_AHEAD)

    def _prefetch_next(self) -> None:
        if ranges := self._ranges_of(self._items[self._next]):
            self._unread[self._next] = ranges, prefetch(self._storage, ranges)
        self._next += 1
