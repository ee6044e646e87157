"""Decoded messages as one commit's rows, and the way back from a bad row to its message."""

import json
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import of_partitions
from lakewright.cdc.unchanged import named_in
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import LOAD_POSITION, POSITION, SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.execution.batches import Mask, Positions, flat, replacing
from lakewright.format.instants import Instant
from lakewright.ingest.decoder import Decoder
from lakewright.ingest.quarantine.rejects import Rejected, Rejects
from lakewright.ingest.transform.lineage import columns_worked_on
from lakewright.schema.cast import null_mask, offsets_of
from lakewright.schema.hints import NAMES, ORIGIN, UNCHANGED
from lakewright.schema.meta import STREAMER_COLUMNS
from lakewright.schema.names import by_folded_name, fold
from lakewright.sources.codecs.avro.reader import AvroReader
from lakewright.sources.codecs.avro.registry import Registry
from lakewright.sources.codecs.debezium.ambiguity import doubt
from lakewright.sources.codecs.debezium.changes import DebeziumFormat
from lakewright.sources.codecs.debezium.envelopes import Envelopes
from lakewright.sources.codecs.debezium.placeholders import Placeholder
from lakewright.sources.codecs.messages import Chunk, Messages
from lakewright.sources.codecs.plain_messages import AvroFormat, JsonFormat
from lakewright.sources.rows import NOTE_PREFIX, Known, Part
from lakewright.sources.source import Batch, InferredSchema
from lakewright.table import Table

# A message's place in its batch, and its position as the write is to see it.
_NUMBER, _LOG_POSITION = f"{NOTE_PREFIX}number", f"{NOTE_PREFIX}log_position"


class Format(Protocol):
    def decode(self, messages: Messages) -> Chunk:
        """A message that cannot be decoded is one of the chunk's problems, and no error."""


def format_of(table: TableConfig, config: SourceConfig) -> Format:
    assert config.kafka
    settings, avro = config.kafka, None
    if settings.schema_registry:
        avro = AvroReader(Registry(settings.schema_registry, config.folder, settings.timeout.total_seconds()))
    if config.format == "debezium":
        envelopes = Envelopes(avro, with_origins=not set(STREAMER_COLUMNS).isdisjoint(table.contract.ordering))
        return DebeziumFormat(table.contract, config, envelopes, Placeholder(settings.unavailable_value))
    if config.format != "avro":
        return JsonFormat(config)
    if avro is None:
        raise ConfigError("Avro messages only name their schemas. Give `kafka` a `schema_registry`.")
    return AvroFormat(avro)


@dataclass(frozen=True, slots=True)
class Taken:
    """A chunk, which of its messages are in the batch, and for Debezium their rows' positions."""

    messages: Messages
    chunk: Chunk
    chosen: Mask
    positions: Positions | None = None


@dataclass(frozen=True)
class MessageBatch:
    table: TableConfig
    config: SourceConfig
    topic: str
    chunks: Sequence[Taken]
    truncate_below: int = 0
    held: object = None  # what must live as long as the batch does

    @classmethod
    def replaying(
        cls, table: TableConfig, config: SourceConfig, topic: str, format: Format, rejected: Sequence[Rejected]
    ) -> "MessageBatch":
        notes = sorted(((json.loads(each.context), each.raw) for each in rejected), key=lambda pair: pair[0]["offset"])
        messages = Messages(
            pa.array([None if note.get("tombstone") else raw for note, raw in notes], pa.large_binary()),
            np.array([note["partition"] for note, _ in notes], np.int64),
            np.array([note["offset"] for note, _ in notes], np.int64),
            lambda _: None,
            {index: raw for index, (note, raw) in enumerate(notes) if note.get("tombstone")},
        )
        chunk, positions = format.decode(messages), None
        if chunk.ops is not None and chunk.positions is not None:
            # What a snapshot's row replaced is no longer known, and the lowest position overwrites nothing newer.
            positions = np.where(chunk.ops == b"r", LOAD_POSITION, chunk.positions)
        return cls(table, config, topic, [Taken(messages, chunk, np.ones(len(notes), np.bool_), positions)])

    def batch(self, move: CheckpointMove | None) -> Batch:
        return Batch(self._rows, None if move is None else lambda: move, write=self._write, extra=self._extra)

    def survey(self) -> InferredSchema:
        bad: list[Rejected] = []
        known = self._known(pa.schema([]))
        with Decoder(self.table, self.config) as decoder:
            survey = decoder.survey(self._parts(known, bad.append))
        if doubts := self._doubts(known):
            sure = pa.schema(field for field in survey.schema if fold(field.name) not in doubts)
            errors = () if self.table.initial_load else (_undeclared(doubts),)  # the load may have their types
            survey = replace(survey, schema=sure, errors=(*survey.errors, *errors))
        if bad and not survey.has_rows:
            error = DataError(f"no message holds a row. {bad[0].position}: {bad[0].reason}. Check the `format`.")
            return replace(survey, errors=(*survey.errors, error))
        return survey

    @property
    def _extra(self) -> tuple[pa.Field, ...]:
        fields = [pa.field(_NUMBER, pa.int64())]
        if self.config.format == "debezium":
            fields += [pa.field(_LOG_POSITION, pa.int64()), pa.field(UNCHANGED, NAMES)]
        return (*fields, pa.field(ORIGIN, pa.int64())) if self._checks_partitions else tuple(fields)

    @property
    def _checks_partitions(self) -> bool:
        return not (self.table.contract.compared or (self.config.kafka and self.config.kafka.keys_may_move))

    def _known(self, schema: pa.Schema) -> Known:
        stored = by_folded_name(self.table.columns) | {fold(field.name): field.type for field in schema}
        # What a transform makes of a column says nothing of how the database spelt it.
        if self.config.transform and self.config.format == "debezium":
            worked_on = columns_worked_on(self.config.transform)
            stored = {name: kind for name, kind in stored.items() if name not in worked_on}
        return stored | by_folded_name(self.config.columns)

    def _doubts(self, known: Known) -> dict[str, str]:
        typed = {*known, *map(fold, self.config.time_formats)}
        columns = (each for taken in self.chunks for each in taken.chunk.untyped if fold(each[0]) not in typed)
        return {fold(name): reason for name, texts in columns if (reason := doubt(name, texts))}

    def _rows(self, schema: pa.Schema, rejects: Rejects) -> Generator[pa.RecordBatch, None, None]:
        if doubts := self._doubts(known := self._known(schema)):
            raise _undeclared(doubts)
        parts = self._parts(known, rejects.add)
        with Decoder(self.table, self.config) as decoder:
            yield from decoder.rows(parts, schema, rejects, self._extra)

    def _parts(self, known: Known, reject: Callable[[Rejected], None]) -> list[Part]:
        """Rows of one schema are joined, since each part has a fixed cost. The write restores their order."""
        groups: dict[tuple[bytes, bool], list[pa.Table]] = {}
        firsts = np.cumsum([0, *(len(each.chosen) for each in self.chunks)])
        for taken, first in zip(self.chunks, firsts, strict=False):
            problems = dict(taken.chunk.problems)
            for indexes, rows in taken.chunk.rows(known, problems):
                rows = self._with_notes(rows, taken, indexes, first)
                chosen = taken.chosen[indexes]
                if (rows := rows if chosen.all() else rows.filter(chosen)).num_rows:
                    groups.setdefault((rows.schema.serialize().to_pybytes(), taken.chunk.is_text), []).append(rows)
            for index in sorted(problems):
                if taken.chosen[index]:
                    reject(replace(self._origin(taken, index), reason=problems[index]))

        def origin(numbers: pa.ChunkedArray, row: int) -> Rejected:
            number = numbers[row].as_py()
            place = int(np.searchsorted(firsts, number, side="right")) - 1
            return self._origin(self.chunks[place], number - int(firsts[place]))

        tables = ((pa.concat_tables(tables), is_text) for (_, is_text), tables in groups.items())
        return [
            Part.of(f"topic {self.topic}", rows, is_text=is_text, origin=partial(origin, rows[_NUMBER]))
            for rows, is_text in tables
        ]

    def _with_notes(self, rows: pa.Table, taken: Taken, indexes: Positions, first: int) -> pa.Table:
        notes = {_NUMBER: indexes + first}
        if taken.positions is not None:
            self._check_transform(rows)
            notes |= {POSITION: np.maximum(taken.positions[indexes], 0), _LOG_POSITION: taken.positions[indexes]}
        if self._checks_partitions:
            notes[ORIGIN] = of_partitions(self.topic, taken.messages.partitions[indexes])
        # A message has no say in our own columns, even if it was copied from another table of ours.
        ours = [name for name in rows.column_names if fold(name).startswith(NOTE_PREFIX)]
        rows = rows.drop_columns([name for name in ours if name != UNCHANGED or taken.positions is None])
        for name, values in notes.items():
            rows = rows.append_column(name, pa.array(values, pa.int64()))
        return rows

    def _check_transform(self, rows: pa.Table) -> None:
        query = self.config.transform
        if query and (names := columns_worked_on(query).intersection(named_in(rows[UNCHANGED]))):
            raise ConfigError(
                f"an update left out the large, unchanged value of {min(names)!r}, which its `transform` works on. "
                "Have the transform only select or exclude that column. To have it in later updates, set the "
                "table's REPLICA IDENTITY to FULL."
            )

    def _origin(self, taken: Taken, index: int) -> Rejected:
        messages = taken.messages
        partition, offset = int(messages.partitions[index]), int(messages.offsets[index])
        context: dict[str, object] = {"partition": partition, "offset": offset}
        if (raw := messages.values[index].as_py()) is None:
            raw, context["tombstone"] = messages.lone_tombstones[index], True
        return Rejected(f"{self.topic}, partition {partition}, offset {offset}", raw, "", json.dumps(context).encode())

    def _write(
        self, table: Table, reader: pa.RecordBatchReader, moves: list[CheckpointMove], arrived_after: str | None = None
    ) -> Instant:
        rows = reader.read_all()
        if (np.diff(flat(rows[_NUMBER]).to_numpy()) < 0).any():
            rows = rows.sort_by(_NUMBER)
        rows = rows.drop_columns(_NUMBER)
        if _LOG_POSITION in rows.column_names:
            rows = rows.drop_columns([POSITION] if POSITION in rows.column_names else [])
            rows = rows.rename_columns({_LOG_POSITION: POSITION})
            rows = replacing(rows, {UNCHANGED: _as_stored(flat(rows[UNCHANGED]), rows.column_names)})
        return table.upsert(rows, checkpoint=moves, arrived_after=arrived_after, truncate_below=self.truncate_below)


def _undeclared(doubts: Mapping[str, str]) -> ConfigError:
    return ConfigError(*doubts.values())


def _as_stored(lists: pa.Array, columns: list[str]) -> pa.Array:
    """Lists of folded names, with each as the table spells it."""
    folded = lists.flatten()
    names = pa.array(columns).take(pc.index_in(folded, pa.array(map(fold, columns), pa.string())))
    return pa.ListArray.from_arrays(offsets_of(lists), pc.coalesce(names, folded), NAMES, mask=null_mask(lists))
