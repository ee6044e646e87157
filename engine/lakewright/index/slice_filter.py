"""The slice filter rules out the slices that cannot hold a batch's keys, without touching any of their files.

It goes by the key ranges that commits record. In a table of many slices it also keeps one sorted list of the hashes of
the keys that it has seen in them, so that a few keys cost the same however many partitions there are.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.hashing import Hashes
from lakewright.index.lru import SharedLru
from lakewright.schema.keys import bounds_hold_for_text
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.timeline import FileGroup
from lakewright.storage import Storage

_LEAST_SLICES, _MOST_HASHES = 32, 2**23
# A slice's number takes the place of a hash's lowest bits.
_NUMBER = np.uint64(2**24 - 1)


class KeyRange(NamedTuple):
    """This has the lowest and the highest value of each key column that holds integers or text."""

    bounds: Mapping[str, tuple[Any, Any]] = {}

    @classmethod
    def of(cls, rows: pa.Table, key: Sequence[str]) -> "KeyRange":
        ordered = (name for name in key if pa.types.is_integer(rows[name].type) or rows[name].type == pa.string())
        return cls({name: tuple(pc.min_max(rows[name]).as_py().values()) for name in ordered if rows.num_rows})

    @classmethod
    def joined(cls, ranges: Sequence["KeyRange"]) -> "KeyRange":
        names = set.intersection(*(set(each.bounds) for each in ranges)) if ranges else ()
        ends = {name: [end for each in ranges for end in each.bounds[name]] for name in names}
        return cls({name: (min(values), max(values)) for name, values in ends.items()})

    def meets(self, recorded: Mapping[str, Sequence[str]]) -> bool:
        """Tell whether a file with these recorded ranges may hold one of the keys."""
        for name, (lowest, highest) in self.bounds.items():
            with suppress(KeyError, ValueError):
                first, last = map(type(lowest), recorded[name])
                is_outside = last < lowest or first > highest
                if is_outside and (isinstance(lowest, int) or bounds_hold_for_text(recorded[name])):
                    return False
        return True

    def may_be_in(self, file_slice: FileSlice) -> bool:
        return any(self.meets(file.notes.key_ranges) for file in file_slice.files)


@dataclass(slots=True)
class _Known:
    file_slice: FileSlice
    number: int = -1  # under which its hashes are kept, if they are
    has_changed: bool = False  # a slice that changes with each commit is not worth keeping


class SliceFilter:
    """A filter is one write's alone, from `take` until `put_back`."""

    def __init__(self) -> None:
        self._by_group: dict[FileGroup, _Known] = {}
        self._by_identity: dict[int, _Known] = {}
        self._runs: list[Hashes] = []
        self._unsorted: list[Hashes] = []
        self._numbers = self._count = 0

    @classmethod
    def take(cls, storage: Storage, slice_count: int) -> "SliceFilter | None":
        """Return None for a table of so few slices that searching each is as quick."""
        return (_filters.take(storage, None) or cls()) if slice_count >= _LEAST_SLICES else None

    def put_back(self, storage: Storage) -> None:
        if self._numbers < _NUMBER // 2:
            _filters.put(storage, None, self, 8 * self._count + 400 * len(self._by_group))

    def may_hold(self, slices: Sequence[FileSlice], hashes: Hashes) -> list[int]:
        """Return the positions of the slices that may hold a key with one of these hashes."""
        known = [self._by_identity.get(id(each)) or self._meet(each) for each in slices]
        if len(self._by_group) > 2 * len(known):  # groups have gone from the table
            self._by_group = {each.file_slice.group: each for each in known}
            self._by_identity = {id(each.file_slice): each for each in known}
        self._sort()
        hashes, found = np.sort(hashes), {-1}
        for run in self._runs:
            firsts, lasts = np.searchsorted(run, hashes & ~_NUMBER), np.searchsorted(run, hashes | _NUMBER, "right")
            counts = lasts - firsts
            places = np.arange(counts.sum()) + np.repeat(lasts - np.cumsum(counts), counts)
            found.update(np.unique(run[places] & _NUMBER).tolist())
        return [position for position, each in enumerate(known) if each.number in found]

    def learn(self, file_slice: FileSlice, hashes: Hashes) -> None:
        """Take in the hashes of all the keys that a slice's files hold."""
        known = self._by_identity[id(file_slice)]
        if known.number < 0 and not known.has_changed and self._count + len(hashes) <= _MOST_HASHES:
            known.number, self._numbers, self._count = self._numbers, self._numbers + 1, self._count + len(hashes)
            self._unsorted.append(hashes & ~_NUMBER | np.uint64(known.number))
        known.has_changed = False

    def _meet(self, file_slice: FileSlice) -> _Known:
        if earlier := self._by_group.get(file_slice.group):
            del self._by_identity[id(earlier.file_slice)]
        is_same = earlier and earlier.file_slice == file_slice
        known = _Known(file_slice, earlier.number if earlier and is_same else -1, bool(earlier) and not is_same)
        self._by_group[file_slice.group] = self._by_identity[id(file_slice)] = known
        return known

    def _sort(self) -> None:
        """Runs merge like the digits of a binary counter, and then lose the hashes of slices that have changed."""
        if not self._unsorted:
            return
        size = sum(map(len, self._unsorted))
        while self._runs and len(self._runs[-1]) <= 2 * size:
            size += len(self._runs[-1])
            self._unsorted.append(self._runs.pop())
        run, self._unsorted = np.concatenate(self._unsorted), []
        if not self._runs:
            run = run[np.isin((run & _NUMBER).view(np.int64), [each.number for each in self._by_group.values()])]
            self._count = len(run)
        run.sort()
        self._runs.append(run)


_filters: SharedLru[SliceFilter] = SharedLru(most_bytes=96 * 2**20, most_entries=2**12)
