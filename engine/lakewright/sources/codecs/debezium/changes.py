"""Decodes Debezium's change events, from PostgreSQL and MySQL, into rows that upsert or delete."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.execution.batches import Mask
from lakewright.schema.hints import UNCHANGED, names_by_row
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.sources.codecs.debezium import connect_json
from lakewright.sources.codecs.debezium.envelopes import Envelopes, Events
from lakewright.sources.codecs.debezium.placeholders import Placeholder, is_default
from lakewright.sources.codecs.debezium.streamer import as_streamer_reads, as_streamer_stores, origin_columns
from lakewright.sources.codecs.logical_types import column_context, to_logical
from lakewright.sources.codecs.messages import Chunk, Decoded, Messages, Problems, bisect, refuse, take_values
from lakewright.sources.rows import ColumnRoles, Known

# The op of a tombstone whose delete is gone, as after compaction.
TOMBSTONE = b"x"

_NO_POSITION = "its `source` has neither PostgreSQL's `lsn` nor MySQL's `file` and `pos`"


@dataclass(frozen=True, slots=True)
class _Changes:
    """Holds events that have a row. `unchanged` marks the placeholders of the columns that have any."""

    events: Events
    unchanged: dict[str, Mask]
    key: Set[str]  # the folded names of the columns that a delete is sure to have


@dataclass(frozen=True)
class DebeziumDecoder:
    roles: ColumnRoles
    config: SourceConfig
    envelopes: Envelopes
    placeholder: Placeholder

    def decode(self, messages: Messages) -> Chunk:
        problems: Problems = {}
        count, indexes = len(messages.values), messages.with_values(problems)
        ops, positions, incomplete = np.full(count, b""), np.zeros(count, np.int64), np.zeros(count, np.bool_)
        groups = []
        for events in self.envelopes.open(take_values(messages.values, indexes), indexes, problems):
            lacks_position = (events.positions == 0) & (events.ops != b"r") & (events.ops != b"m")
            refuse(events.indexes, lacks_position, _NO_POSITION, problems)
            ops[events.indexes], positions[events.indexes] = np.where(lacks_position, b"", events.ops), events.positions
            events = _filter(events, ~lacks_position & (events.ops != b"t") & (events.ops != b"m"))
            groups.append(_Changes(events, self._placeholders(events), self._key_of(messages, events)))
            for lacking in groups[-1].unchanged.values():
                incomplete[events.indexes[lacking]] = True
        if lone := messages.lone_tombstones:
            keys = pa.array(list(lone.values()), pa.large_binary())
            for events in self.envelopes.open(keys, np.array(list(lone)), problems, are_keys=True):
                ops[events.indexes] = TOMBSTONE
                groups.append(_Changes(events, {}, set(map(fold, events.columns))))

        # Rows that have a schema need not wait for the table's.
        needs_table = self.envelopes.with_origins  # but Hudi Streamer's table says which form they are to have
        typed = [
            run for group in groups if group.events.row and not needs_table for run in self._runs(group, {}, problems)
        ]
        untyped = [group for group in groups if not group.events.row]

        def rows(known: Known, found: Problems) -> list[Decoded]:
            return typed + [
                run for group in (groups if needs_table else untyped) for run in self._runs(group, known, found)
            ]

        columns = [
            (name, _with_nulls(texts, group.unchanged[name]) if name in group.unchanged else texts)
            for group in untyped
            for name, texts in group.events.columns.items()
        ]
        return Chunk(rows, problems, ops=ops, positions=positions, incomplete=incomplete, untyped=columns)

    def _placeholders(self, events: Events) -> dict[str, Mask]:
        find = self.placeholder.in_json if events.is_json else self.placeholder.in_avro
        found = ((name, find(values) & ~events.from_mysql) for name, values in events.columns.items())
        return {name: mask for name, mask in found if mask.any()}

    def _key_of(self, messages: Messages, events: Events) -> Set[str]:
        """Return the database's key, which need not be the table's."""
        deletes = events.indexes[(events.ops == b"d") & ~events.from_mysql]
        if len(deletes) and (key := messages.key(int(deletes[0]))):
            for found in self.envelopes.open(pa.array([key], pa.large_binary()), deletes[:1], {}, are_keys=True):
                if names := set(map(fold, found.columns)) & set(map(fold, events.columns)):
                    return names
        return set(map(fold, self.roles.key))

    def _runs(self, changes: _Changes, known: Known, problems: Problems) -> Iterator[Decoded]:
        return bisect(changes.events.indexes, partial(self._rows, changes, known), problems)

    def _rows(self, changes: _Changes, known: Known, run: slice) -> pa.Table:
        events, columns = changes.events, {}
        deleted = events.ops[run] == b"d"
        unchanged = {name: mask[run] for name, mask in changes.unchanged.items()}
        for name in events.row.fields if events.row else events.columns:
            given = events.columns[name][run] if name in events.columns else pa.nulls(len(deleted), pa.string())
            with column_context(name):
                columns[name] = self._column(events, name, given, unchanged.get(name), known)
        columns = self._without_defaults(columns, deleted & ~events.from_mysql[run], changes.key)
        if self.envelopes.with_origins:
            origins = {name: texts[run] for name, texts in events.origins.items()}
            columns = {name: as_streamer_stores(values, known.get(fold(name))) for name, values in columns.items()}
            columns |= origin_columns(origins, events.ops[run], known)
        absent = names_by_row({fold(name): mask & ~deleted for name, mask in unchanged.items()}, len(deleted))
        return pa.table(columns | {HUDI_DELETE_MARKER: pa.array(deleted), UNCHANGED: absent})

    def _column(self, events: Events, name: str, given: pa.Array, unchanged: Mask | None, known: Known) -> pa.Array:
        values = given if unchanged is None else _with_nulls(given, unchanged)
        if events.row:
            kind = events.row.fields[name]
            kind = as_streamer_reads(kind, known.get(fold(name))) if self.envelopes.with_origins else kind
            return (connect_json.decode_typed if events.is_json else to_logical)(values, kind)
        wanted = known.get(fold(name))
        if fold(name) in map(fold, self.config.time_formats):
            wanted = None  # it is parsed by that format later
        if unchanged is not None and wanted is None and values.null_count == len(values):
            return pa.nulls(len(values), connect_json.decode_untyped(given, None).type)  # by the placeholder
        try:
            return connect_json.decode_untyped(values, wanted)
        except connect_json.UnitError as error:
            raise connect_json.UnitError(f"column {name!r}: {error}") from None

    def _without_defaults(self, columns: dict[str, pa.Array], deletes: Mask, key: Set[str]) -> dict[str, pa.Array]:
        """PostgreSQL logs only the key of a deleted row, unless its replica identity is FULL.

        Debezium then gives each other NOT NULL column a zero or its default, which must not be taken for a value.
        """
        if not deletes.any():
            return columns
        others = [name for name in columns if fold(name) not in key]
        identity = set(map(fold, self.roles.identity))
        key_only = deletes
        if not identity <= key:  # only a full row will do, so keep those that look like one
            key_only = reduce(np.logical_and, (is_default(columns[name]) for name in others), deletes)
        ordering = set(map(fold, self.roles.ordering)) - identity
        return columns | {
            name: _with_nulls(columns[name], deletes if fold(name) in ordering else key_only) for name in others
        }


def _filter(events: Events, chosen: Mask) -> Events:
    if chosen.all():
        return events
    columns = {name: values.filter(chosen) for name, values in events.columns.items()}
    arrays = {name: getattr(events, name)[chosen] for name in ("indexes", "ops", "positions", "from_mysql")}
    origins = {name: texts.filter(chosen) for name, texts in events.origins.items()}
    return replace(events, columns=columns, origins=origins, **arrays)


def _with_nulls(values: pa.Array, mask: Mask) -> pa.Array:
    return values.take(pa.array(np.arange(len(values)), mask=mask))
