"""The stored part of the index is a key file for each large base file, with the fingerprints of its record keys.

A base file never changes, so its key file is right whatever any engine commits, restores or rolls back. No commit
names one. A write that finds none, or a damaged one, reads the base file instead, and stores a new one as it does.
"""

import errno
import hashlib
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Positions
from lakewright.execution.hashing import Hashes
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.avro_binary import Bytes
from lakewright.format.key_file import BLOCK_BYTES, MAGIC, KeyFile, LookupKeys, block_sums
from lakewright.index.key_writer import KeyFileWriter
from lakewright.index.lru import SharedLru
from lakewright.read.projection import Projection
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Entry, Storage
from lakewright.storage.mapped import MappedFile
from lakewright.text import get_logger

_log = get_logger(__name__)

# Blocks with fewer than this between them are fetched by one request.
_LEAST_GAP = 8
# A request costs about as much as fetching the first, and waiting for a look-up's requests as much as the second.
_REQUEST_BYTES, _WAIT_BYTES = 48 * 2**10, 2**20
# So few keys are found so fast that threads would only wait for each other.
FEW_KEYS = 2048
_FILES_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Candidates:
    """These rows of a base file, in order, have the fingerprints of the sought keys at these positions."""

    rows: Positions
    keys: Positions
    ceiling: pa.Table  # no row of the file has a higher ordering value; null if that is not known


class _OpenKeyFile:
    """An open key file knows which of its blocks have been fetched and checked."""

    def __init__(self, storage: Storage, entry: Entry, subject: str) -> None:
        path = layout.join(layout.KEYS, entry.name)
        self.subject, self.size = subject, entry.size
        self._file = KeyFile(partial(storage.read_once, path), entry.size, subject)
        self._mapped = MappedFile(storage, path, entry.size)
        self._unchecked = np.ones(len(self._file.sums), np.bool_)
        self._spent = 0

    def find(self, storage: Storage, sought: LookupKeys) -> Candidates:
        rows, keys = self._file.find(partial(self._load, storage, self._mapped.view()), sought)
        return Candidates(rows, keys, self._file.ceiling)

    def _load(self, storage: Storage, content: Bytes, starts: Positions, ends: Positions) -> Bytes:
        spans = self._spans_to_fetch(starts, ends) if self._unchecked.any() else []
        if spans:
            self._mapped.fetch(storage, [(first * BLOCK_BYTES, last * BLOCK_BYTES) for first, last in spans])
        for first, last in spans:
            if (block_sums(content[first * BLOCK_BYTES : last * BLOCK_BYTES]) != self._file.sums[first:last]).any():
                raise ValueError("a block differs from its sum")
            self._unchecked[first:last] = False
        return content

    def _spans_to_fetch(self, starts: Positions, ends: Positions) -> list[tuple[int, int]]:
        """Once single pages have cost as much as the whole file would, all of it is fetched."""
        count = len(self._unchecked)
        opening = np.bincount(starts // BLOCK_BYTES, minlength=count + 1)
        closing = np.bincount(-(-ends // BLOCK_BYTES), minlength=count + 1)
        if not len(wanted := np.flatnonzero((np.cumsum(opening - closing)[:count] > 0) & self._unchecked)):
            return []
        gaps = np.flatnonzero(np.diff(wanted) > _LEAST_GAP)
        self._spent += _WAIT_BYTES + _REQUEST_BYTES * (len(gaps) + 1) + BLOCK_BYTES * len(wanted)
        if self._spent >= self.size:
            return [(0, count)]
        return list(
            zip(wanted[np.append(0, gaps + 1)].tolist(), (wanted[np.append(gaps, -1)] + 1).tolist(), strict=True)
        )


_in_place: SharedLru[_OpenKeyFile] = SharedLru(most_bytes=sys.maxsize, most_entries=2**14)
# Each of these has a scratch copy, which holds a file descriptor.
_copied: SharedLru[_OpenKeyFile] = SharedLru(most_bytes=8 * 2**30, most_entries=256)


@dataclass(frozen=True)
class KeyFiles:
    """`ordering` has the columns whose ceilings they hold. When it changes, the stored ones no longer count."""

    storage: Storage
    ordering: pa.Schema
    _listing: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def of(cls, storage: Storage, projection: Projection) -> Self | None:
        """Return None for a table whose rows we cannot write."""
        properties = projection.properties
        names = [*properties.contract.compared, *projection.merger.rule.ordering]
        if (properties.adopted and properties.adopted.write_refusal) or not set(names) <= set(projection.stored.names):
            return None
        ordering = pa.schema((name, projection.stored.field(name).type) for name in dict.fromkeys(names))
        return None if any(map(pa.types.is_nested, ordering.types)) else cls(storage, ordering)

    def find(self, bases: Mapping[int, DataFile], hashes: Hashes, workers: int) -> dict[int, Candidates | None]:
        """Give None where the key file is missing or damaged. One that scratch space cannot take is left out."""
        location, cache = self.storage.location, _in_place if self.storage.local_path(layout.KEYS) else _copied
        # All are taken first. Else, with more files than are kept, each would push out the next that is needed.
        known = {number: cache.take(self.storage, base.group) for number, base in bases.items()}
        sought, found = LookupKeys(hashes), dict[int, Candidates | None]()

        def search(number: int) -> None:
            base = bases[number]
            try:
                opened = self._opened(base, known.pop(number))
                found[number] = opened.find(self.storage, sought) if opened else None
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE):
                    _log.warning("Writes to %s read its keys, as TMPDIR cannot hold its index: %s", location, error)
                else:
                    _log.info("The key file of %s/%s is made again: %s", location, base.path, error)
                    found[number] = None
            else:
                if opened:
                    cache.put(self.storage, base.group, opened, opened.size)

        workers = max(workers if len(hashes) > FEW_KEYS else 1, min(self.storage.parallel_calls, _FILES_AT_ONCE))
        Executor(workers).run(partial(search, number) for number in bases)
        return found

    def _opened(self, base: DataFile, known: _OpenKeyFile | None) -> _OpenKeyFile | None:
        subject = self._subject(base.path, base.size)
        if known and known.subject == subject:
            return known
        with self._listing:
            entry = self._newest.get(self._tag(base.path))
        return _OpenKeyFile(self.storage, entry, subject) if entry else None

    def path(self, base_path: str, instant: str) -> str:
        """`instant` is the work that writes the key file, so no two processes ever write one name."""
        return layout.join(layout.KEYS, f"{instant}_{self._tag(base_path)}")

    def writer(self, base_path: str, instant: str) -> KeyFileWriter:
        # Its sums show if a crash has torn it.
        storage, subject = self.storage.never_durable(), partial(self._subject, base_path)
        return KeyFileWriter(storage, self.path(base_path, instant), self.ordering, subject)

    def rebuilding(self, base: DataFile, versions: Iterable[pa.Table], instant: str) -> Iterator[pa.Table]:
        """Pass on all of a base file's rows, and then store its key file."""
        writer = self.writer(base.path, instant)
        for rows in versions:
            writer.add(rows)
            yield rows
        writer.finish(base.size, is_wanted=True)

    def unneeded(self, snapshot: Snapshot) -> list[str]:
        """List the key files, but for the newest of each current base file and those of work that is under way."""
        if not self._listed:
            return []
        bases = (each.base for each in snapshot.latest_slices if each.base)
        kept = {entry.name for base in bases if (entry := self._newest.get(self._tag(base.path)))}
        pending, latest = {each.requested for each in snapshot.timeline.pending()}, snapshot.timeline.latest
        times = {entry.name: entry.name.partition("_")[0] for entry in self._listed if entry.name not in kept}
        names = (name for name, time in times.items() if time <= latest and time not in pending)
        return [layout.join(layout.KEYS, name) for name in names]

    @lazy
    def _listed(self) -> list[Entry]:
        return sorted(self.storage.list(layout.KEYS), key=lambda entry: entry.name)

    @lazy
    def _newest(self) -> dict[str, Entry]:
        return {entry.name.partition("_")[2]: entry for entry in self._listed}

    def _tag(self, base_path: str) -> str:
        return hashlib.sha256(MAGIC + self._subject(base_path).encode()).hexdigest()[:32]

    def _subject(self, base_path: str, *size: int) -> str:
        return " ".join([base_path, *(f"{each.name}:{each.type}" for each in self.ordering), *map(str, size)])
