"""Caches the blocks of objects last read, so that the many small reads of a log or a footer share one request."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping

BLOCK_BYTES = 256 * 1024
_BLOCKS_KEPT = 128


def _block_numbers(start: int, size: int) -> range:
    return range(start // BLOCK_BYTES, (start + size - 1) // BLOCK_BYTES + 1)


class BlockCache:
    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Hashable, int], bytes] = OrderedDict()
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
                self._blocks[file, number] = block
                self._blocks.move_to_end((file, number))
            while len(self._blocks) > _BLOCKS_KEPT:
                self._blocks.popitem(last=False)

    def has(self, file: Hashable, start: int, size: int) -> bool:
        return size <= BLOCK_BYTES and all((file, n) in self._blocks for n in _block_numbers(start, size))

    def forget(self, files: Container[Hashable]) -> None:
        with self._lock:
            for key in [key for key in self._blocks if key[0] in files]:
                del self._blocks[key]
