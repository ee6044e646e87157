"""A file of column chunks on a remote store: the wanted ones are fetched in few requests, ahead of their decoding."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from lakewright.storage.ahead import Span, hold
from lakewright.storage.base import Storage

PIECE_BYTES = 4 * 2**20
WINDOW_BYTES = 12 * 2**20

# Fetching this much that is not wanted costs less than another request.
_GAP_BYTES = 32 * 2**10
_PIECES_AHEAD = 16

# The start and the size of each wanted chunk of a row group. They are read side by side, each from start to end.
Chunks = Sequence[tuple[int, int]]


@dataclass(eq=False)
class _Piece:
    """What one request fetches."""

    start: int
    end: int
    unread: int
    due: float  # how much of the row group has been read when it is first needed
    held: ExitStack | None = None


def _pieces(chunks: Chunks, file_size: int) -> list[_Piece]:
    """Small neighbours are joined, and large chunks are cut."""
    pieces: list[_Piece] = []
    for start, size in sorted(chunks):
        if not 0 <= start < start + size <= file_size:
            continue  # a damaged footer, which its reader will report
        last = pieces[-1] if pieces else None
        if last and not last.due and 0 <= start - last.end <= _GAP_BYTES and start + size - last.start <= PIECE_BYTES:
            last.end, last.unread = start + size, last.unread + size
            continue
        for offset in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - offset)
            pieces.append(_Piece(start + offset, start + offset + length, length, offset / size))
    return sorted(pieces, key=lambda piece: piece.due)


class ChunkFetcher:
    """For one thread at a time. It holds a window of pieces, and beyond that only those that are being read."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self._path, self._size = storage, path, size
        self._groups: deque[list[_Piece]] = deque()
        self._unasked: deque[_Piece] = deque()
        self._held: list[_Piece] = []

    @contextmanager
    def expecting(self, groups: Iterable[Chunks]) -> Iterator[None]:
        """These row groups will be read in this order, each followed by `next_group`."""
        self._groups = deque(_pieces(chunks, self._size) for chunks in groups)
        self._unasked = deque(piece for group in self._groups for piece in group)
        try:
            self._fill_window()
            yield
        finally:
            self._groups.clear()
            self._unasked.clear()
            self._release(self._held[:])

    def next_group(self) -> None:
        self._release(self._groups.popleft())

    def read(self, start: int, size: int) -> pa.Buffer:
        end, current = start + size, self._groups[0] if self._groups else []
        pieces = [piece for piece in current if piece.unread > 0 and piece.start < end and start < piece.end]
        for piece in pieces:
            self._ask(piece)
        edges = sorted({start, end, *(piece.start for piece in pieces if piece.start > start)})
        parts = [self._storage.read_range(self._path, first, last - first) for first, last in pairwise(edges)]
        for piece in pieces:
            piece.unread -= min(end, piece.end) - max(start, piece.start)
        self._release(piece for piece in pieces if piece.unread <= 0)
        return parts[0] if len(parts) == 1 else pa.py_buffer(b"".join(parts))

    def _ask(self, piece: _Piece) -> None:
        if piece.unread > 0 and piece.held is None:
            piece.held = hold(self._storage, [Span(self._path, piece.start, piece.end - piece.start)])
            self._held.append(piece)

    def _release(self, pieces: Iterable[_Piece]) -> None:
        for piece in pieces:
            piece.unread = 0
            if piece in self._held and piece.held is not None:
                self._held.remove(piece)
                piece.held.close()
        self._fill_window()

    def _fill_window(self) -> None:
        while self._unasked and len(self._held) < _PIECES_AHEAD:
            if sum(piece.end - piece.start for piece in self._held) >= WINDOW_BYTES:
                return
            self._ask(self._unasked.popleft())
