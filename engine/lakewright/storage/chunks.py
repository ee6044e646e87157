"""Fetches the wanted column chunks of a Parquet file from a remote store, in few requests and ahead of their use."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from lakewright.storage.base import Storage
from lakewright.storage.prefetch import ByteRange, prefetch

PIECE_BYTES = 4 * 2**20
WINDOW_BYTES = 12 * 2**20

# Fetching this much that is not wanted costs less than another request.
_GAP_BYTES = 32 * 2**10
_PIECES_AHEAD = 16

# These are the starts and sizes of a row group's wanted chunks, which are read side by side, each in order.
Chunks = Sequence[tuple[int, int]]


@dataclass(eq=False)
class _Piece:
    """One request fetches a piece. `needed_at` is the share of the row group that is read before it is needed."""

    start: int
    end: int
    unread: int
    needed_at: float
    release: ExitStack | None = None


def _pieces(chunks: Chunks, file_size: int) -> list[_Piece]:
    """Plan the requests for a row group: small neighbours are joined, and large chunks are cut."""
    pieces: list[_Piece] = []
    for start, size in sorted(chunks):
        if not 0 <= start < start + size <= file_size:
            continue  # The footer is damaged, which its reader will report.
        last = pieces[-1] if pieces else None
        if (
            last
            and not last.needed_at
            and 0 <= start - last.end <= _GAP_BYTES
            and start + size - last.start <= PIECE_BYTES
        ):
            last.end, last.unread = start + size, last.unread + size
            continue
        for offset in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - offset)
            pieces.append(_Piece(start + offset, start + offset + length, length, offset / size))
    return sorted(pieces, key=lambda piece: piece.needed_at)


class ChunkFetcher:
    """Keeps a window of pieces prefetched, and beyond it only those being read. One thread at a time may use it."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self._path, self._size = storage, path, size
        self._groups: deque[list[_Piece]] = deque()
        self._pending: deque[_Piece] = deque()
        self._prefetched: list[_Piece] = []

    @contextmanager
    def expecting(self, groups: Iterable[Chunks]) -> Iterator[None]:
        """Announce the row groups that the block will read, in order. It calls `next_group` after each."""
        self._groups = deque(_pieces(chunks, self._size) for chunks in groups)
        self._pending = deque(piece for group in self._groups for piece in group)
        try:
            self._fill_window()
            yield
        finally:
            self._groups.clear()
            self._pending.clear()
            self._release(self._prefetched[:])

    def next_group(self) -> None:
        self._release(self._groups.popleft())

    def read(self, start: int, size: int) -> pa.Buffer:
        end, current = start + size, self._groups[0] if self._groups else []
        pieces = [piece for piece in current if piece.unread > 0 and piece.start < end and start < piece.end]
        for piece in pieces:
            self._prefetch(piece)
        edges = sorted({start, end, *(piece.start for piece in pieces if piece.start > start)})
        parts = [self._storage.read_range(self._path, first, last - first) for first, last in pairwise(edges)]
        for piece in pieces:
            piece.unread -= min(end, piece.end) - max(start, piece.start)
        self._release(piece for piece in pieces if piece.unread <= 0)
        return parts[0] if len(parts) == 1 else pa.py_buffer(b"".join(parts))

    def _prefetch(self, piece: _Piece) -> None:
        if piece.unread > 0 and piece.release is None:
            piece.release = prefetch(self._storage, [ByteRange(self._path, piece.start, piece.end - piece.start)])
            self._prefetched.append(piece)

    def _release(self, pieces: Iterable[_Piece]) -> None:
        for piece in pieces:
            piece.unread = 0
            if piece in self._prefetched and piece.release is not None:
                self._prefetched.remove(piece)
                piece.release.close()
        self._fill_window()

    def _fill_window(self) -> None:
        while self._pending and len(self._prefetched) < _PIECES_AHEAD:
            if sum(piece.end - piece.start for piece in self._prefetched) >= WINDOW_BYTES:
                return
            self._prefetch(self._pending.popleft())
