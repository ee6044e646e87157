"""Asks for bytes before they are read, where each request takes a round trip. On a disk, none of this does anything."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

from lakewright.storage.base import Storage

_Item = TypeVar("_Item")

_BYTES_AHEAD, _SPANS_AHEAD = 16 * 2**20, 32


class Span(NamedTuple):
    path: str
    start: int
    size: int


def whole(path: str, size: int) -> list[Span]:
    """Nothing for a file so large that it must be streamed."""
    return [Span(path, 0, size)] if size <= _BYTES_AHEAD else []


class Remote(Protocol):
    def hold(self, path: str, start: int, size: int) -> Callable[[], None]:
        """Start to fetch a range, from which `read_range` is served. Return what lets go of it, to be called once.

        If that has failed by the time that the bytes are read, they are asked for again.
        """


def is_remote(storage: Storage) -> bool:
    return storage.parallel_calls > 1 and hasattr(storage, "hold")


def hold(storage: Storage, spans: Iterable[Span]) -> ExitStack:
    """Fetch them all at once, and serve `read_range` from them until the result is closed, as by `with`."""
    with ExitStack() as held:
        for span in spans if is_remote(storage) else ():
            if span.size > 0:
                held.callback(cast(Remote, storage).hold(*span))
        return held.pop_all()


def in_turn(
    storage: Storage, items: Sequence[_Item], needs: Callable[[_Item], Sequence[Span]]
) -> Generator[_Item, None, None]:
    """Each item while what it needs is held, and that of the next few is on its way."""
    if not is_remote(storage):
        yield from items
        return
    with closing(Lookahead(storage, items, needs)) as ahead:
        for number, item in enumerate(items):
            with ahead.turn(number):
                yield item


class Lookahead(Generic[_Item]):
    """For items that are read in about their order, by any threads: holds what the next few will need first."""

    def __init__(self, storage: Storage, items: Sequence[_Item], needs: Callable[[_Item], Sequence[Span]]) -> None:
        self._storage, self._items, self._needs = storage, items, needs
        self._next = 0
        self._waiting: dict[int, tuple[Sequence[Span], ExitStack]] = {}
        self._lock = threading.RLock()  # a dropped read is closed whenever garbage is collected

    @contextmanager
    def turn(self, number: int) -> Iterator[None]:
        """Read that item inside this block."""
        with ExitStack() as held:
            with self._lock:
                while self._next <= number < len(self._items):
                    self._hold_next()
                if number in self._waiting:
                    held.push(self._waiting.pop(number)[1])
                while self._next < len(self._items) and self._has_room(self._needs(self._items[self._next])):
                    self._hold_next()
            yield

    def close(self) -> None:
        with self._lock:
            self._next = len(self._items)
            while self._waiting:
                self._waiting.popitem()[1][1].close()

    def _has_room(self, more: Sequence[Span]) -> bool:
        sizes = [span.size for spans, _ in self._waiting.values() for span in spans]
        return not sizes or (len(sizes) < _SPANS_AHEAD and sum(sizes) + sum(span.size for span in more) <= _BYTES_AHEAD)

    def _hold_next(self) -> None:
        if spans := self._needs(self._items[self._next]):
            self._waiting[self._next] = spans, hold(self._storage, spans)
        self._next += 1
