"""The archive of version 6 is log files whose Avro blocks have an entry for each state of each instant.

Hudi's entries keep only some of what a timeline file said. Ours also hold the file's bytes, in a field that Hudi skips.
"""

import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, Self, cast

import fastavro
import pyarrow as pa

from lakewright.errors import WriteConflictError
from lakewright.execution.lazy import lazy
from lakewright.format import layout, records
from lakewright.format.archive.base import INDEX, PLAN, REQUESTED, Archive, ArchivedInstant, newest_commits
from lakewright.format.avro_block import join_records, split_records
from lakewright.format.instants import SERVICE_OPERATIONS, WRITE_ACTIONS, Instant, State
from lakewright.format.log_file import BlockType, Damage, Header, find_blocks, write_block
from lakewright.format.records import Record
from lakewright.storage import Storage
from lakewright.storage.committed import error_context

_NAME = re.compile(r"\.commits_\.archive\.(\d+)(?:_\d+-\d+-(\d+))?", re.ASCII)
_BYTES = "lakewrightFile"

# Which field of an entry holds a timeline file, by the file's action and state.
_FIELDS = {
    ("commit", "completed"): ("hoodieCommitMetadata", records.COMMIT),
    ("deltacommit", "completed"): ("hoodieCommitMetadata", records.COMMIT),
    ("replacecommit", "completed"): ("hoodieReplaceCommitMetadata", records.REPLACE),
    ("replacecommit", "requested"): ("hoodieRequestedReplaceMetadata", records.CLUSTERING_PLAN),
    ("compaction", "requested"): ("hoodieCompactionPlan", records.LOG_COMPACTION_PLAN),
    ("logcompaction", "requested"): ("hoodieCompactionPlan", records.LOG_COMPACTION_PLAN),
    ("clean", "requested"): ("hoodieCleanerPlan", records.CLEAN_PLAN),
    ("clean", "completed"): ("hoodieCleanMetadata", records.CLEAN),
    ("rollback", "completed"): ("hoodieRollbackMetadata", records.ROLLBACK),
}
_EMPTY = {"string": "", "int": 0, "long": 0, "boolean": False, "array": [], "map": {}}
_FILES_PER_MERGE = 10  # Hudi's
# A merge holds the table's lock, and rewrites what earlier ones wrote, so files stop growing here.
_SMALL_BYTES = 4 * 2**20


def _named_once(avro: Any, seen: set[str]) -> Any:
    """Avro allows one definition of each record."""
    if isinstance(avro, list):
        return [_named_once(each, seen) for each in avro]
    if not isinstance(avro, dict):
        return avro
    if avro["type"] == "record":
        if avro["name"] in seen:
            return avro["name"]
        seen.add(avro["name"])
    return {key: _named_once(value, seen) for key, value in avro.items()}


def _entry_schema(fields: dict[str, Any]) -> Record:
    members = [{"name": name, "type": ["null", kind], "default": None} for name, kind in fields.items()]
    return {**records.COMMIT, "name": "HoodieArchivedMetaEntry", "fields": members}


_OWN_FIELDS = {"commitTime": "string", "actionType": "string", "actionState": "string", _BYTES: "bytes"}
# All that we read of our own entries comes first, so the rest is never decoded.
_START = _entry_schema(_OWN_FIELDS)
# Never filled, but Hudi's upgrade asks for it by name.
_INDEXING = {"hoodieIndexCommitMetadata": {**records.COMMIT, "name": "HoodieIndexCommitMetadata", "fields": []}}
# Hudi 1.2 reads with the file's schema, and casts this field.
_TIME = {"stateTransitionTime": {"type": "string", "avro.java.string": "String"}}
_ENTRY = _named_once(_entry_schema({**_OWN_FIELDS, **_TIME, **dict(_FIELDS.values()), **_INDEXING}), set())
SCHEMA = json.dumps(_ENTRY, separators=(",", ":"))


class ArchiveFile(NamedTuple):
    """A higher `number` has later instants. `edition` counts the times that a restore has rewritten it."""

    number: int
    edition: int
    name: str
    size: int

    @classmethod
    def parse(cls, name: str, size: int) -> Self | None:
        match = _NAME.fullmatch(name)
        return cls(int(match[1]), int(match[2] or 1), name, size) if match else None

    @classmethod
    def named(cls, number: int, edition: int = 1) -> Self:
        """The first edition has the name that Spark would take, so only one of us can make it."""
        return cls(number, edition, f".commits_.archive.{number}_1-0-{edition}", 0)

    @property
    def path(self) -> str:
        return layout.join(layout.ARCHIVE, self.name)


class Entry(NamedTuple):
    """This holds one timeline file. `content` is compressed."""

    instant: Instant
    content: bytes


class Block(NamedTuple):
    schema: str
    entries: Sequence[bytes]

    def decoded(self) -> Iterator[Entry]:
        with records.damage_as_value_error():
            schema = json.loads(self.schema)
            is_ours = schema["fields"][: len(_OWN_FIELDS)] == _START["fields"]
            parsed = fastavro.parse_schema(_START if is_ours else schema)
            for encoded in self.entries:
                entry: Any = fastavro.schemaless_reader(io.BytesIO(encoded), parsed)
                time = entry["commitTime"]
                state = cast(State, (entry.get("actionState") or "completed").lower())
                instant = Instant(time, entry["actionType"], state, time if state == "completed" else None)
                yield Entry(instant, entry[_BYTES] if is_ours else zlib.compress(_timeline_file(instant, entry), 1))


def new_block(files: Iterable[tuple[Instant, bytes]]) -> Block:
    """Make a block of timeline files and their contents. Hudi's upgrade needs an instant's states side by side."""
    parsed, entries = fastavro.parse_schema(_ENTRY), []
    for instant, content in files:
        entry = {
            "commitTime": instant.requested,
            "actionType": instant.action,
            "actionState": instant.state.upper(),
            "stateTransitionTime": instant.last_time,
            _BYTES: zlib.compress(content),
        }
        fastavro.schemaless_writer(sink := io.BytesIO(), parsed, entry | _hudi_fields(instant, content))
        entries.append(sink.getvalue())
    return Block(SCHEMA, entries)


def encode_file(blocks: Iterable[Block]) -> bytes:
    sink = pa.BufferOutputStream()
    for block in blocks:
        write_block(sink, BlockType.AVRO, {Header.SCHEMA: block.schema}, join_records(block.entries))
    return bytes(sink.getvalue().to_pybytes())


def decode_file(content: bytes) -> list[Block]:
    """Raise ValueError for damage. Spark's file may end early: until it is whole, its instants stay active."""
    buffer, blocks = pa.py_buffer(content), []
    frames = list(find_blocks(buffer.slice, buffer.size))
    for frame in frames:
        if not isinstance(frame, Damage):
            entries = split_records(buffer.slice(frame.start, frame.size))
            blocks.append(Block(frame.header.get(Header.SCHEMA, ""), entries))
        elif frame is not frames[-1] or not _is_cut_short(content[frame.start :]) or _BYTES.encode() in content:
            raise ValueError(frame.reason)
    return blocks


def _is_cut_short(block: bytes) -> bool:
    return b"#HUDI#".startswith(block[:6]) and len(block) < 14 + int.from_bytes(block[6:14])


def _hudi_fields(instant: Instant, content: bytes) -> Record:
    name, schema = _FIELDS.get((instant.action, instant.state), ("", None))
    is_commit = instant.state == "completed" and instant.action in WRITE_ACTIONS
    # Nothing reads an archived plan, so one that is damaged must not stop archival.
    with suppress(ValueError):
        if schema and ((record := records.decode(content)) or is_commit):
            if is_commit:  # Hudi's archive has no `compacted`, and its tools fail on a map that is null
                record |= {key: record.get(key) or {} for key in ("partitionToWriteStats", "extraMetadata")}
                if record.get("compacted") and (record.get("operationType") or "").lower() not in SERVICE_OPERATIONS:
                    record["operationType"] = "COMPACT"
            return {name: _fit_to_schema(record, schema)}
    return {}


def _timeline_file(instant: Instant, entry: Record) -> bytes:
    """Rebuild as much of a timeline file as Hudi's entry has kept."""
    name, schema = _FIELDS.get((instant.action, instant.state), ("", None))
    if not schema or not (record := entry.get(name)):
        return b""
    if instant.state == "completed" and instant.action in WRITE_ACTIONS:
        compacted = record.get("operationType") in ("COMPACT", "LOG_COMPACT")
        return json.dumps(_fit_to_schema(record | {"compacted": compacted}, schema)).encode()
    return records.encode(schema, _fit_to_schema(record, schema))


def _fit_to_schema(value: Any, avro: Any) -> Any:
    """Cut another engine's record down to our schema, with empty values where it lacks one that we need."""
    if isinstance(avro, list):
        return None if value is None else _fit_to_schema(value, avro[1])
    kind = avro if isinstance(avro, str) else avro["type"]
    if kind == "record":
        given = value or {}
        fields = {each["name"]: _fit_to_schema(given.get(each["name"]), each["type"]) for each in avro["fields"]}
        return {name: each for name, each in fields.items() if each is not None}
    if value is None:
        return _EMPTY[kind]
    if kind == "array":
        return [_fit_to_schema(each, avro["items"]) for each in value]
    return {key: _fit_to_schema(each, avro["values"]) for key, each in value.items()} if kind == "map" else value


class ArchiveLog(Archive):
    """Version 6's files have no index, so they are read whole, from the newest, and only as far as needed."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._read: dict[ArchiveFile, pa.Table] = {}
        self._entries: dict[tuple[str, str], tuple[ArchiveFile, Entry]] = {}  # by time and state

    @lazy
    def files(self) -> list[ArchiveFile]:
        """Return the archive's files, oldest first."""
        found = (ArchiveFile.parse(entry.name, entry.size) for entry in self._storage.list(layout.ARCHIVE))
        return sorted(filter(None, found))

    def files_holding(self, times: Set[str]) -> list[ArchiveFile]:
        if times:
            list(self._indexes(holding=min(times)))
        return [file for file, index in self._read.items() if not times.isdisjoint(index[REQUESTED].to_pylist())]

    def find(self, requested: str) -> Instant | None:
        known = self._entries.get((requested, "completed"))
        return known[1].instant if known else super().find(requested)

    def since(self, time: str, in_order: bool) -> list[Instant]:
        return self._since(self._indexes(holding=time), time, in_order=False)

    def _file_of(self, instant: Instant) -> str:
        found = self.find(instant.requested)
        assert found, "only instants that were found here are asked for"
        return self._entries[instant.requested, "completed"][0].path

    def _stored(self, instant: Instant, column: str) -> bytes:
        known = self._entries.get((instant.requested, "requested" if column == PLAN else "completed"))
        with records.damage_as_value_error():
            return zlib.decompress(known[1].content) if known else b""

    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        earlier_files = 0
        for index in self._newest_first():
            yield index
            if holding is None or not index.num_rows:
                continue
            if index[REQUESTED][-1].as_py() >= holding:
                earlier_files = 0
            # Commits leave in order, but for one that a savepoint held back. So one earlier file proves nothing.
            elif (earlier_files := earlier_files + bool(newest_commits(index, 1))) == 2:
                return

    def _newest_first(self) -> Iterator[pa.Table]:
        unread = list(self.files)
        while unread:
            if (file := unread.pop()) not in self._read:
                with error_context(self._storage, file.path):
                    try:
                        self._read[file] = self._read_index(file)
                    except FileNotFoundError:
                        vars(self).pop("files", None)  # so that they are listed again
                        if file in (unread := list(self.files)):
                            raise
                        continue  # a later file has taken its entries
            yield self._read[file]

    def _read_index(self, file: ArchiveFile) -> pa.Table:
        actions = {}
        for entry in (entry for block in decode_file(self._storage.get(file.path)) for entry in block.decoded()):
            instant = entry.instant
            if instant.action != "savepoint":
                self._entries.setdefault((instant.requested, instant.state), (file, entry))
                if instant.state == "completed":
                    actions[instant.requested] = instant.action
        return pa.table([list(actions), list(actions), list(actions.values())], schema=INDEX).sort_by(REQUESTED)


class ArchiveLogWriter:
    """Its caller holds the table's lock. Each change is a new file, which holds all of any it replaces."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.found = ArchiveLog(storage)
        self._merged = 0

    def add(self, instants: Sequence[ArchivedInstant]) -> None:
        """The last small files go into the same new one, since readers take the files' numbers for their order."""
        if not instants:
            return
        small, new = self._small_files(), new_block(file for each in instants for file in each.files)
        blocks = [*(block for some in small.values() for block in some), new]
        # A process that died in a merge leaves entries twice. An instant's states stay side by side.
        entries = list(dict.fromkeys(entry for block in blocks for entry in block.entries))
        file = ArchiveFile.named(max((file.number for file in self.found.files), default=0) + 1)
        made = self._storage.put_if_absent(file.path, encode_file([Block(SCHEMA, entries)]))
        # The number may have been used and merged away, while this process stood still.
        if not made or ArchiveLog(self._storage).files[-1].number != file.number:
            location = self._storage.location
            raise WriteConflictError(f"Another process changed the archive of {location}. Run this again.")
        for old in small:
            self._storage.delete(old.path)
        self._merged = len(small) and len(small) + 1

    def merge(self) -> int:
        """Return how many files `add` has joined."""
        return self._merged

    def remove(self, times: Set[str]) -> None:
        for file in self.found.files_holding(times):
            with error_context(self._storage, file.path):
                blocks = [_without(block, times) for block in decode_file(self._storage.get(file.path))]
            if blocks := [block for block in blocks if block.entries]:
                content, edition = encode_file(blocks), file
                while True:
                    edition = ArchiveFile.named(file.number, edition.edition + 1)
                    if self._storage.put_if_absent(edition.path, content) or self._storage.get(edition.path) == content:
                        break
            self._storage.delete(file.path)

    def _small_files(self) -> dict[ArchiveFile, list[Block]]:
        """Return our last small files, oldest first, if there are enough. Spark may be writing one of its own."""
        files = list(takewhile(lambda file: file.size < _SMALL_BYTES, reversed(self.found.files)))
        small: dict[ArchiveFile, list[Block]] = {}
        for file in files if len(files) >= _FILES_PER_MERGE - 1 else ():
            with error_context(self._storage, file.path):
                blocks = decode_file(self._storage.get(file.path))
            if {block.schema for block in blocks} != {SCHEMA}:
                break
            small[file] = blocks
        return dict(reversed(small.items())) if len(small) >= _FILES_PER_MERGE - 1 else {}


def _without(block: Block, times: Set[str]) -> Block:
    pairs = zip(block.entries, block.decoded(), strict=True)
    return Block(block.schema, [encoded for encoded, entry in pairs if entry.instant.requested not in times])
