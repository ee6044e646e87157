"""The database source: one table, loaded in chunks that are ranges of its key.

    checkpoint  {"version": 1, "plan": "chunks-<id>.json", "chunks": 40, "done": [[1, 17], [20, 20]]}
    plan        {"key": ["id"], "bounds": [[1000], [2000], ...]}       each bound is the last key of its chunk

The first commit fixes the plan. The first and last ranges are open, so every key is in exactly one chunk, whatever is
inserted later, and a chunk's id is only its number.
"""

import json
import math
import re
import uuid
from collections.abc import Generator, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, islice

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, CorruptTableError, UnsupportedTableError
from lakewright.ingest.decoder import Decoder
from lakewright.ingest.quarantine.rejects import Rejected, Rejects
from lakewright.schema.names import fold
from lakewright.sources.database.reader import Bound, DatabaseTable
from lakewright.sources.rows import Part, Rows
from lakewright.sources.source import Batch, InferredSchema, ReadSideFile, moved_past

_VERSION = 1
_CHUNK_ID = re.compile(r"chunk-\d{5,}")


@dataclass(frozen=True, slots=True)
class _Plan:
    name: str
    key: list[str]
    bounds: list[Bound]

    @property
    def numbers(self) -> range:
        return range(1, len(self.bounds) + 2)


class DatabaseSource:
    def __init__(self, table: TableConfig, config: SourceConfig) -> None:
        assert config.database
        self._table = table
        self._chunk_rows = config.database.chunk_rows
        self.config = config
        self.only: frozenset[str] | None = None

    @property
    def name(self) -> str:
        return self.config.name

    def chunks(self, checkpoint: str | None, read_side_file: ReadSideFile) -> list[str]:
        """Before the first commit, by the number of rows. A chunk that the plan then lacks is empty."""
        plan, _ = self._state(checkpoint, read_side_file)
        if plan:
            return list(map(_chunk_id, plan.numbers))
        is_split = self._database.chunking_key(self._table.contract.key)
        count = math.ceil(self._database.estimated_rows() / self._chunk_rows) if is_split else 1
        return list(map(_chunk_id, range(1, max(1, count) + 1)))

    def refresh(self) -> None:
        vars(self).pop("_database", None)

    def next_batch(self, checkpoint: str | None, read_side_file: ReadSideFile) -> Batch | None:
        if unknown := [chunk for chunk in self.only or () if not _CHUNK_ID.fullmatch(chunk)]:
            raise ConfigError(f"{min(unknown)!r} is not one of its chunks, which are named as {_chunk_id(1)} is.")
        stored, done = self._state(checkpoint, read_side_file)
        plan = stored or self._new_plan
        wanted = (n for n in plan.numbers if n not in done and (self.only is None or _chunk_id(n) in self.only))
        if (number := next(wanted, None)) is None:
            return None
        above, up_to = [None, *plan.bounds, None][number - 1 : number + 1]
        part = self._part(_chunk_id(number), plan.key, above, up_to)
        move = partial(self._move, checkpoint, plan, done | {number}, is_new=stored is None)
        return Batch(partial(self._rows, part), move, (part.name,), is_load=True)

    def all_rows(self, schema: pa.Schema, rejects: Rejects) -> Generator[pa.RecordBatch, None, None]:
        """The whole table, as one query sees it."""
        return self._rows(self._part("the database", [], None, None), schema, rejects)

    def survey(self) -> InferredSchema:
        """The database declares its types, so no row is read."""
        rows = Rows(self._database.fetched_schema, lambda: iter(()), is_text=False)
        with Decoder(self._table, self._typed_config) as decoder:
            survey = decoder.survey([Part("the database", lambda known, workspace: nullcontext(rows))])
        return replace(survey, has_rows=True)

    def committed(self, checkpoint: str) -> None:
        """We never write to the database."""

    def lag(self, checkpoint: str | None, read_side_file: ReadSideFile) -> int:
        return len(self.chunks(checkpoint, read_side_file)) - len(self._state(checkpoint, read_side_file)[1])

    def describe(self, checkpoint: str | None, read_side_file: ReadSideFile) -> dict[str, object]:
        plan, done = self._state(checkpoint, read_side_file)
        return {"chunks_loaded": len(done), "chunks": len(plan.numbers) if plan else None}

    def moved(self, checkpoint: str | None, read_side_file: ReadSideFile, to: str) -> CheckpointMove:
        stored, _ = self._state(checkpoint, read_side_file)
        plan = stored or self._new_plan
        passed = moved_past(list(map(_chunk_id, plan.numbers)), to)
        return self._move(checkpoint, plan, set(islice(plan.numbers, passed)), is_new=stored is None)

    def replay(self, rejected: Sequence[Rejected]) -> Batch:
        return Batch(partial(Decoder.replayed, self._table, self._typed_config, rejected), None, is_load=True)

    def close(self) -> None:
        """No connection outlives its query."""

    @cached_property
    def _database(self) -> DatabaseTable:
        return DatabaseTable(self.config)

    @cached_property
    def _new_plan(self) -> _Plan:
        key = self._database.chunking_key(self._table.contract.key)
        return _Plan(f"chunks-{uuid.uuid4().hex}.json", key, self._database.bounds(key, self._chunk_rows))

    @property
    def _typed_config(self) -> SourceConfig:
        """What is fetched as text is parsed as the database declares it, unless the project file says otherwise."""
        overruled = set(map(fold, [*self.config.columns, *self.config.time_formats]))
        types = {column.name: column.type for column in self._database.columns if fold(column.name) not in overruled}
        return self.config.model_copy(update={"columns": types | self.config.columns})

    def _part(self, name: str, key: list[str], above: Bound | None, up_to: Bound | None) -> Part:
        rows = Rows(self._database.fetched_schema, partial(self._database.batches, key, above, up_to), is_text=False)
        return Part(name, lambda known, workspace: nullcontext(rows))

    def _rows(self, part: Part, schema: pa.Schema, rejects: Rejects) -> Generator[pa.RecordBatch, None, None]:
        with Decoder(self._table, self._typed_config) as decoder:
            yield from decoder.rows([part], schema, rejects)

    def _state(self, checkpoint: str | None, read_side_file: ReadSideFile) -> tuple[_Plan | None, set[int]]:
        if checkpoint is None:
            return None, set()
        try:
            state = json.loads(checkpoint)
            if state["version"] != _VERSION:
                raise UnsupportedTableError(f"A later release wrote the checkpoint of {self.name!r}. Upgrade.")
            plan = json.loads(read_side_file(state["plan"]))
            done = {number for first, last in state["done"] for number in range(first, last + 1)}
            return _Plan(state["plan"], plan["key"], plan["bounds"]), done
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptTableError(
                f"The checkpoint of {self.name!r} is not one of a database: the table was loaded from something else. "
                "To compare it with this database, name that under `verify` instead."
            ) from error

    def _move(self, checkpoint: str | None, plan: _Plan, done: set[int], is_new: bool) -> CheckpointMove:
        end = json.dumps({"version": _VERSION, "plan": plan.name, "chunks": len(plan.numbers), "done": _runs(done)})
        content = json.dumps({"key": plan.key, "bounds": plan.bounds}).encode()
        return CheckpointMove(self.name, checkpoint, end, {plan.name: content} if is_new else {})


def _chunk_id(number: int) -> str:
    return f"chunk-{number:05}"


def _runs(numbers: Iterable[int]) -> list[list[int]]:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0]))
    return [[run[0], run[-1]] for run in runs]
