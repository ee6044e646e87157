"""The stored part of the index: a key file for each large base file, with its record keys and ordering values.

A base file never changes, so its key file is right whatever any engine commits, restores or rolls back. No commit
names one. A write that finds none, or a damaged one, reads the base file instead, and stores a new one as it does.
"""

import hashlib
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Positions
from lakewright.execution.hashing import KeyFinder
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.avro_binary import Bytes
from lakewright.format.key_file import BLOCK_BYTES, KeyFile, Sought, block_sums
from lakewright.index.key_writer import KeyFileWriter
from lakewright.index.recent import Recent
from lakewright.read.shape import Shape
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Entry, Storage
from lakewright.storage.mapped import MappedFile

_log = logging.getLogger(__name__)

# Blocks with fewer than this between them are fetched by one request.
_LEAST_GAP = 4
_FEW_KEYS = 2048


@dataclass(frozen=True, slots=True)
class Found:
    """Rows of a base file, in order: their numbers, and the columns that its key file has."""

    rows: Positions
    values: pa.Table


class _Opened:
    """A key file, and which of its blocks have been fetched and checked."""

    def __init__(self, storage: Storage, entry: Entry, subject: str) -> None:
        path = layout.join(layout.KEYS, entry.name)
        self.subject, self.size = subject, entry.size
        self._file = KeyFile.open(partial(storage.read_range, path), entry.size, subject)
        self._mapped = MappedFile(storage, path, entry.size)
        self._unchecked = np.ones(len(self._file.sums), np.bool_)

    def find(self, storage: Storage, sought: Sought, schema: pa.Schema) -> Found:
        load = partial(self._load, storage, self._mapped.view())
        rows, positions = self._file.find(load, sought)
        if not len(rows):
            return Found(rows, schema.empty_table())
        others = (self._file.take(load, number, kind, rows) for number, kind in enumerate(schema.types) if number)
        return Found(rows, pa.table([sought.keys.take(positions), *others], schema=schema))

    def _load(self, storage: Storage, content: Bytes, starts: Positions, ends: Positions) -> Bytes:
        if not self._unchecked[starts.min() // BLOCK_BYTES : ends.max() // BLOCK_BYTES + 1].any():
            return content
        count = len(self._unchecked)
        opening = np.bincount(starts // BLOCK_BYTES, minlength=count + 1)
        closing = np.bincount(-(-ends // BLOCK_BYTES), minlength=count + 1)
        wanted = np.flatnonzero((np.cumsum(opening - closing)[:count] > 0) & self._unchecked)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > _LEAST_GAP) + 1) if len(wanted) else []
        spans = [(int(run[0]), int(run[-1]) + 1) for run in runs]
        self._mapped.fetch(storage, [(first * BLOCK_BYTES, last * BLOCK_BYTES) for first, last in spans])
        for first, last in spans:
            if (block_sums(content[first * BLOCK_BYTES : last * BLOCK_BYTES]) != self._file.sums[first:last]).any():
                raise ValueError("a block differs from its sum")
            self._unchecked[first:last] = False
        return content


# The sizes bound the scratch copies of remote files, each of which holds a file descriptor.
_opened: Recent[_Opened] = Recent(most_bytes=8 * 2**30, most_entries=128)


@dataclass(frozen=True)
class KeyFiles:
    """`schema` has the columns that they hold. When it changes, the stored ones no longer count."""

    storage: Storage
    schema: pa.Schema
    _listing: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def of(cls, storage: Storage, shape: Shape) -> Self | None:
        """None for a table whose rows we cannot write."""
        properties = shape.properties
        names = [RECORD_KEY, *properties.contract.compared, *shape.merger.rule.ordering]
        if (properties.adopted and properties.adopted.write_refusal) or not set(names) <= set(shape.stored.names):
            return None
        schema = pa.schema((name, shape.stored.field(name).type) for name in dict.fromkeys(names))
        return None if any(map(pa.types.is_nested, schema.types)) else cls(storage, schema)

    def find(self, bases: Sequence[DataFile], keys: KeyFinder, workers: int) -> list[Found | None]:
        """None for a base file that has no key file that can be used."""
        # A few keys are found so fast that threads would only wait for each other.
        workers = workers if len(keys.keys) > _FEW_KEYS else 1
        executor = Executor(min(max(workers, self.storage.parallel_calls // 2), len(bases)))
        return list(executor.stream(partial(self._find, Sought(keys.keys, keys.hashes)), bases))

    def _find(self, sought: Sought, base: DataFile) -> Found | None:
        subject, opened = self._subject(base.path, base.size), _opened.take(self.storage, base.group)
        try:
            if not opened or opened.subject != subject:
                with self._listing:
                    entry = self._newest.get(self._tag(base.path))
                if not entry:
                    return None
                opened = _Opened(self.storage, entry, subject)
            found = opened.find(self.storage, sought, self.schema)
        except (OSError, ValueError) as error:
            _log.info("The key file of %s/%s is made again: %s", self.storage.location, base.path, error)
            return None
        _opened.put(self.storage, base.group, opened, opened.size)
        return found

    def writer(self, base_path: str, instant: str) -> KeyFileWriter:
        """`instant` is the work that writes it, so no two processes ever write one name."""
        create = partial(self.storage.create, layout.join(layout.KEYS, f"{instant}_{self._tag(base_path)}"))
        return KeyFileWriter(create, self.schema, partial(self._subject, base_path))

    def rebuilding(self, base: DataFile, versions: Iterable[pa.Table], instant: str) -> Iterator[pa.Table]:
        """Pass on all of a base file's rows."""
        with self.writer(base.path, instant) as writer:
            for rows in versions:
                writer.add(rows)
                yield rows
            writer.finish(base.size)

    def unneeded(self, snapshot: Snapshot) -> list[str]:
        """All but the newest of each current base file, and those of work that is under way."""
        if not self._listed:
            return []
        bases = (each.base for each in snapshot.latest_slices if each.base)
        kept = {entry.name for base in bases if (entry := self._newest.get(self._tag(base.path)))}
        pending, latest = {each.requested for each in snapshot.timeline.pending()}, snapshot.timeline.latest
        times = {entry.name: entry.name.partition("_")[0] for entry in self._listed if entry.name not in kept}
        return [
            layout.join(layout.KEYS, name) for name, time in times.items() if time <= latest and time not in pending
        ]

    @lazy
    def _listed(self) -> list[Entry]:
        return sorted(self.storage.list(layout.KEYS), key=lambda entry: entry.name)

    @lazy
    def _newest(self) -> dict[str, Entry]:
        return {entry.name.partition("_")[2]: entry for entry in self._listed}

    def _tag(self, base_path: str) -> str:
        return hashlib.sha256(self._subject(base_path).encode()).hexdigest()[:32]

    def _subject(self, base_path: str, *size: int) -> str:
        return " ".join([base_path, *(f"{each.name}:{each.type}" for each in self.schema), *map(str, size)])
