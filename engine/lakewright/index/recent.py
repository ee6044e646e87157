"""What this process has lately learnt of tables' files, up to a size, and for no longer than their handles live."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary, ref

from lakewright.storage import Storage

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    def __init__(self, most_bytes: int, most_entries: int) -> None:
        self.most_bytes, self.most_entries = most_bytes, most_entries
        self._tables: WeakKeyDictionary[Storage, dict[Hashable, _Value]] = WeakKeyDictionary()
        self._sizes: OrderedDict[tuple[ref[Storage], Hashable], int] = OrderedDict()
        self._total = 0
        self._guard = threading.Lock()

    def take(self, storage: Storage, key: Hashable) -> _Value | None:
        """It is the caller's alone, until that puts it back."""
        with self._guard:
            self._total -= self._sizes.pop((ref(storage), key), 0)
            return self._tables.get(storage, {}).pop(key, None)

    def put(self, storage: Storage, key: Hashable, value: _Value, size: int) -> None:
        with self._guard:
            self._total += size - self._sizes.pop((ref(storage), key), 0)
            self._sizes[ref(storage), key] = size
            self._tables.setdefault(storage, {})[key] = value
            while self._total > self.most_bytes or len(self._sizes) > self.most_entries:
                (table, oldest), freed = self._sizes.popitem(last=False)
                self._total -= freed
                if (alive := table()) is not None:
                    self._tables.get(alive, {}).pop(oldest, None)
