"""The instants that have left the active timeline: Parquet files from version 8, and a log of records before."""

import json
import re
from functools import partial
from typing import Protocol

import pyarrow as pa

from lakewright.execution.lazy import lazy
from lakewright.format import layout, parquet, records
from lakewright.format.avro_block import decode_records
from lakewright.format.commits import CommitMetadata
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.format.log_file import Damage, Header, find_blocks
from lakewright.storage import Storage
from lakewright.storage.committed import blaming, open_range

_ARCHIVE_LOG = re.compile(r"\.commits_\.archive\.\d+(_[\d-]+)?")


class Archive(Protocol):
    """Nothing is read until it is asked for."""

    @property
    def instants(self) -> dict[str, Instant]:
        """By requested time. All are completed."""

    @property
    def size(self) -> int:
        """In bytes."""

    def metadata(self, commit: Instant) -> CommitMetadata: ...

    def earliest_retained(self, clean: Instant) -> str: ...


class History:
    """A manifest names the files, each of which has a row for each instant."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._places: dict[str, tuple[str, int, int, int]] = {}
        self._last_read: tuple[tuple[str, int], pa.ChunkedArray] | None = None

    @lazy
    def instants(self) -> dict[str, Instant]:
        instants = {}
        for path, size in self._files:
            with blaming(self._storage, path):
                file = parquet.open_file(open_range(self._storage, path, size))
                for group in range(file.num_row_groups):
                    found = file.read_row_group(group, ["instantTime", "completionTime", "action"], use_threads=False)
                    for row, (requested, completed, action) in enumerate(zip(*found.to_pydict().values(), strict=True)):
                        instants[requested] = Instant(requested, action, "completed", completed or requested)
                        self._places[requested] = path, size, group, row
        return instants

    @property
    def size(self) -> int:
        return sum(size for _, size in self._files)

    def metadata(self, commit: Instant) -> CommitMetadata:
        with blaming(self._storage, self._places[commit.requested][0]):
            return CommitMetadata.of(self._content(commit))

    def earliest_retained(self, clean: Instant) -> str:
        with blaming(self._storage, self._places[clean.requested][0]):
            return str(self._content(clean).get("earliestCommitToRetain") or "")

    def _content(self, instant: Instant) -> records.Record:
        path, size, group, row = self._places[instant.requested]
        # Callers go through instants in order, so the row group of the last one usually holds the next.
        last = self._last_read
        if last is None or last[0] != (path, group):
            file = parquet.open_file(open_range(self._storage, path, size))
            last = self._last_read = (path, group), file.read_row_group(group, ["metadata"], use_threads=False)[0]
        return records.decode(last[1][row].as_py() or b"")

    @lazy
    def _files(self) -> list[tuple[str, int]]:
        path = layout.join(layout.HISTORY, "_version_")
        if not any(entry.name == "_version_" for entry in self._storage.list(layout.HISTORY)):
            return []
        with blaming(self._storage, path):
            path = layout.join(layout.HISTORY, f"manifest_{int(self._storage.get(path))}")
        with blaming(self._storage, path):
            manifest = self._storage.get(path)
            with records.damage_as_value_error():
                listed = json.loads(manifest)["files"]
                return [(layout.join(layout.HISTORY, file["fileName"]), int(file["fileLen"])) for file in listed]


class ArchiveLog:
    """Version 6: log files whose Avro blocks have a record for each state of each instant."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._commits: dict[str, CommitMetadata] = {}
        self._retained: dict[str, str] = {}

    @lazy
    def instants(self) -> dict[str, Instant]:
        instants: dict[str, Instant] = {}
        for path, size in self._files:
            with blaming(self._storage, path):
                instants |= self._read(path, size)
        return instants

    @property
    def size(self) -> int:
        return sum(size for _, size in self._files)

    @lazy
    def _files(self) -> list[tuple[str, int]]:
        found = (entry for entry in self._storage.list(layout.ARCHIVE) if _ARCHIVE_LOG.fullmatch(entry.name))
        return [(layout.join(layout.ARCHIVE, entry.name), entry.size) for entry in found]

    def metadata(self, commit: Instant) -> CommitMetadata:
        return self._commits[commit.requested]

    def earliest_retained(self, clean: Instant) -> str:
        return self._retained[clean.requested]

    def _read(self, path: str, size: int) -> dict[str, Instant]:
        instants = {}
        read = partial(self._storage.read_range, path)
        for block in find_blocks(read, size):
            if isinstance(block, Damage):
                raise ValueError(block.reason)
            for entry in decode_records(read(block.start, block.size), block.header.get(Header.SCHEMA, "")):
                if entry.get("actionState") != "COMPLETED":
                    continue
                time, action = str(entry.get("commitTime")), str(entry.get("actionType"))
                instants[time] = Instant(time, action, "completed", time)
                if action in WRITE_ACTIONS:
                    record = entry.get("hoodieCommitMetadata") or entry.get("hoodieReplaceCommitMetadata")
                    self._commits[time] = CommitMetadata.of(record or {})
                elif action == "clean":
                    self._retained[time] = (entry.get("hoodieCleanMetadata") or {}).get("earliestCommitToRetain") or ""
        return instants
