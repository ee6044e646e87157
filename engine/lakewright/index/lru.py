"""All open tables share one order of eviction, so memory does not grow with their number."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar, cast
from weakref import ref

from lakewright.storage import Storage

_Value = TypeVar("_Value")


class _TableEntries:
    """A table's own caches hold its entries, which therefore go when the table is closed."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}


class SharedLru(Generic[_Value]):
    """This is the process's budget for one kind of entry. It holds no entry itself."""

    def __init__(self, most_bytes: int, most_entries: int) -> None:
        self.most_bytes, self.most_entries = most_bytes, most_entries
        self._sizes: OrderedDict[tuple[ref[_TableEntries], Hashable], int] = OrderedDict()
        self._total = 0
        self._lock = threading.Lock()

    def take(self, storage: Storage, key: Hashable) -> _Value | None:
        """Remove an entry and return it. It is the caller's alone, until that puts it back."""
        table = storage.caches.of(_TableEntries)
        with self._lock:
            self._total -= self._sizes.pop((ref(table), key), 0)
            return cast(_Value | None, table.values.pop((self, key), None))

    def put(self, storage: Storage, key: Hashable, value: _Value, size: int) -> None:
        table = storage.caches.of(_TableEntries)
        with self._lock:
            self._total += size - self._sizes.pop((ref(table), key), 0)
            self._sizes[ref(table), key] = size
            table.values[self, key] = value
            while self._total > self.most_bytes or len(self._sizes) > self.most_entries:
                (owner, oldest), freed = self._sizes.popitem(last=False)
                self._total -= freed
                if alive := owner():
                    alive.values.pop((self, oldest), None)
