"""Where each request takes a round trip, bytes are asked for before they are read. On a disk, this does nothing."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa

from lakewright.storage.base import Storage

_Item = TypeVar("_Item")
RangesOf = Callable[[_Item], Sequence["ByteRange"]]
_BYTES_AHEAD, _RANGES_AHEAD = 16 * 2**20, 32
PIECE_BYTES, WINDOW_BYTES, _PIECES_AHEAD = 4 * 2**20, 12 * 2**20, 16
# Fetching this much that is not wanted costs less than another request.
_GAP_BYTES = 32 * 2**10

# These are the starts and sizes of a row group's wanted chunks, which are read side by side, each in order.
Chunks = Sequence[tuple[int, int]]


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


def with_prefetch(storage: Storage, items: Sequence[_Item], ranges_of: RangesOf[_Item]) -> Generator[_Item, None, None]:
    """Yield each item while its ranges are prefetched, and those of the next few items are on their way."""
    with closing(Lookahead(storage, items, ranges_of)) as lookahead:
        for number, item in enumerate(items):
            with lookahead.reading(number):
                yield item


class Lookahead(Generic[_Item]):
    """Prefetches the ranges of the next few items. Any threads may read the items, in roughly their order."""

    def __init__(self, storage: Storage, items: Sequence[_Item], ranges_of: RangesOf[_Item]) -> None:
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


@dataclass(eq=False)
class _Piece:
    """One request fetches a piece. `needed_at` is the share of the row group that is read before it is needed."""

    start: int
    end: int
    unread: int
    needed_at: float


def _pieces(chunks: Chunks, file_size: int) -> list[_Piece]:
    """Plan the requests for a row group: small neighbours are joined, and large chunks are cut."""
    pieces: list[_Piece] = []
    for start, size in sorted(chunks):
        if not 0 <= start < start + size <= file_size:
            continue  # The footer is damaged, which its reader will report.
        last, end = pieces[-1] if pieces else None, start + size
        if last and not last.needed_at and 0 <= start - last.end <= _GAP_BYTES and end - last.start <= PIECE_BYTES:
            last.end, last.unread = end, last.unread + size
            continue
        for offset in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - offset)
            pieces.append(_Piece(start + offset, start + offset + length, length, offset / size))
    return sorted(pieces, key=lambda piece: piece.needed_at)


class ChunkFetcher:
    """This fetches the wanted column chunks of a Parquet file in few requests. One thread at a time may use it.

    It keeps a window of pieces prefetched, and beyond that only those being read.
    """

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self._path, self._size = storage, path, size
        self._group: list[_Piece] = []
        self._pending: deque[_Piece] = deque()
        self._prefetched: dict[_Piece, Callable[[], None]] = {}  # Each has the function that releases it.

    def fetch_groups(self, groups: Iterable[Chunks]) -> Generator[None, None, None]:
        """Yield once for each of the row groups, in order. The caller reads that group before it resumes this."""
        planned = [_pieces(chunks, self._size) for chunks in groups]
        self._pending = deque(piece for group in planned for piece in group)
        try:
            self._fill_window()
            for group in planned:
                self._group = group
                yield
                self._release(group)
        finally:
            self._pending.clear()
            self._release([*self._group, *self._prefetched])

    def read(self, start: int, size: int) -> pa.Buffer:
        end = start + size
        pieces = [piece for piece in self._group if piece.unread > 0 and piece.start < end and start < piece.end]
        for piece in pieces:
            self._prefetch(piece)
        edges = sorted({start, end, *(piece.start for piece in pieces if piece.start > start)})
        parts = [self._storage.read_range(self._path, first, last - first) for first, last in pairwise(edges)]
        for piece in pieces:
            piece.unread -= min(end, piece.end) - max(start, piece.start)
        self._release(piece for piece in pieces if piece.unread <= 0)
        return parts[0] if len(parts) == 1 else pa.py_buffer(b"".join(parts))

    def _prefetch(self, piece: _Piece) -> None:
        if piece.unread > 0 and piece not in self._prefetched:
            self._prefetched[piece] = self._storage.prefetch(self._path, piece.start, piece.end - piece.start)

    def _release(self, pieces: Iterable[_Piece]) -> None:
        for piece in pieces:
            piece.unread = 0
            if release := self._prefetched.pop(piece, None):
                release()
        self._fill_window()

    def _fill_window(self) -> None:
        while self._pending and len(self._prefetched) < _PIECES_AHEAD:
            if sum(piece.end - piece.start for piece in self._prefetched) >= WINDOW_BYTES:
                return
            self._prefetch(self._pending.popleft())
