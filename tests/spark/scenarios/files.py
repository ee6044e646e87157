"""What a table's files hold, found without the engine so that a fault there cannot hide itself."""

import io
import json
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import fastavro
import javaproperties
import pyarrow.parquet as pq

BLOCK_TYPES = ["command", "delete", "corrupt", "avro", "hfile", "parquet", "cdc"]
HEADER_KEYS = [
    "instant",
    "target_instant",
    "schema",
    "command",
    "compacted_times",
    "positions",
    "block_id",
    "is_partial",
    "base_instant",
]
WRITES = ("commit", "deltacommit", "replacecommit")
_INSTANT = re.compile(r"(\d+)(?:_(\d+))?(?:\.(?!inflight)([a-z]+))?(?:\.(requested|inflight))?")
_STATES = ["requested", "inflight", "completed"]


@dataclass(frozen=True)
class Instant:
    requested: str
    completed: str | None  # Version 6 records none: there it is the requested time.
    action: str
    state: str
    file: Path


@dataclass(frozen=True)
class Block:
    file: Path
    type: str
    header: dict
    content: bytes


class TableFiles:
    def __init__(self, path):
        self.path = Path(path)

    @property
    def properties(self):
        return javaproperties.loads((self.path / ".hoodie/hoodie.properties").read_text())

    @property
    def version(self):
        return int(self.properties["hoodie.table.version"])

    def timeline(self):
        """The active instants, each in its furthest state, by requested time. Savepoints are left out."""
        instants = []
        for file in (self.path / (".hoodie" if self.version == 6 else ".hoodie/timeline")).iterdir():
            if "savepoint" not in file.name and (match := _INSTANT.fullmatch(file.name)):
                requested, completed, action, state = match.groups()
                completed = None if state else completed or requested
                instants.append(Instant(requested, completed, action or "commit", state or "completed", file))
        instants.sort(key=lambda instant: (instant.requested, _STATES.index(instant.state)))
        return list({instant.requested: instant for instant in instants}.values())

    def actions(self):
        """Such as "commit" or "compaction.requested", in order."""
        return [f"{instant.action}.{instant.state}".removesuffix(".completed") for instant in self.timeline()]

    def commits(self):
        return [instant for instant in self.timeline() if instant.completed and instant.action in WRITES]

    def operations(self):
        return [self.metadata(commit)["operationType"] for commit in self.commits()]

    def metadata(self, instant):
        content = instant.file.read_bytes()
        return next(fastavro.reader(io.BytesIO(content))) if content.startswith(b"Obj") else json.loads(content)

    def archive_files(self):
        return [*self.path.glob(".hoodie/archived/.commits_*"), *self.path.glob(".hoodie/timeline/history/*.parquet")]

    def archived_completions(self):
        """Requested to completion time for the archived writes of versions 8 and 9."""
        history = (row for file in self.archive_files() if file.suffix == ".parquet" for row in _rows(file))
        return {row["instantTime"]: row["completionTime"] for row in history if row["action"] in WRITES}

    def data_files(self, pattern):
        files = (file for file in self.path.rglob(pattern) if file.suffix != ".crc")
        return sorted(file for file in files if ".hoodie" not in file.relative_to(self.path).parts)

    def base_files(self):
        return self.data_files("*.parquet")

    def log_files(self):
        return self.data_files(".*.log.*")

    def partitions(self):
        return {str(file.parent.relative_to(self.path)) for file in self.data_files(".hoodie_partition_metadata*")}

    def stored(self, column):
        """The values of a column in all base files."""
        return {row[column] for file in self.base_files() for row in _rows(file)}

    def stored_columns(self):
        return {name for file in self.base_files() for name in pq.read_schema(file).names}

    def blocks(self, type=None):
        return [block for file in self.log_files() for block in _blocks(file) if type in (None, block.type)]

    def block_types(self):
        return {block.type for block in self.blocks()}


def _rows(file):
    return pq.ParquetFile(file).read().to_pylist()


def _blocks(file):
    source = io.BytesIO(file.read_bytes())

    def take(layout):
        return struct.unpack(layout, source.read(struct.calcsize(layout)))

    while source.read(len(b"#HUDI#")):
        (size,) = take(">q")
        end = source.tell() + size
        if end > file.stat().st_size:
            yield Block(file, "corrupt", {}, b"")
            return
        _, type, entries = take(">iii")
        header = {}
        for _ in range(entries):
            key, length = take(">ii")
            header[HEADER_KEYS[key]] = source.read(length).decode()
        yield Block(file, BLOCK_TYPES[type], header, source.read(*take(">q")))
        source.seek(end)
