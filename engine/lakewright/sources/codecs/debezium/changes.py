"""This module decodes Debezium's change events, from PostgreSQL and MySQL, into rows that upsert or delete."""

from collections.abc import Set
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError
from lakewright.execution.batches import Mask
from lakewright.schema.hints import UNCHANGED, names_by_row
from lakewright.schema.meta import HUDI_DELETE_MARKER, STREAMER_COLUMNS
from lakewright.schema.names import fold
from lakewright.sources.codecs.avro.reader import AvroReader
from lakewright.sources.codecs.debezium import connect_json
from lakewright.sources.codecs.debezium.envelopes import Envelopes, Events
from lakewright.sources.codecs.debezium.placeholders import Placeholder, is_default
from lakewright.sources.codecs.debezium.streamer import as_streamer_reads, as_streamer_stores, origin_columns
from lakewright.sources.codecs.logical_types import convert_columns, to_logical
from lakewright.sources.codecs.messages import Decoded, DecodedMessages, Messages, Problems, bisect, refuse, take_values
from lakewright.sources.rows import ColumnRoles, Known

# The op of a tombstone whose delete is gone, as after compaction.
TOMBSTONE = b"x"

_NO_POSITION = "its `source` has neither PostgreSQL's `lsn` nor MySQL's `file` and `pos`"


class DebeziumDecoder:
    def __init__(self, config: SourceConfig, roles: ColumnRoles, avro: AvroReader | None) -> None:
        self._config, self._roles, self._placeholder = config, roles, Placeholder(config.placeholder)
        self._like_streamer = not set(STREAMER_COLUMNS).isdisjoint(roles.ordering)
        self._envelopes = Envelopes(avro, with_origins=self._like_streamer)

    def __call__(self, messages: Messages) -> DecodedMessages:
        count, (indexes, problems) = len(messages.values), messages.with_values()
        ops, positions, incomplete = np.full(count, b""), np.zeros(count, np.int64), np.zeros(count, np.bool_)
        groups = []
        for events in self._envelopes.open(take_values(messages.values, indexes), indexes, problems):
            lacks_position = (events.positions == 0) & (events.ops != b"r") & (events.ops != b"m")
            refuse(events.indexes, lacks_position, _NO_POSITION, problems)
            ops[events.indexes], positions[events.indexes] = np.where(lacks_position, b"", events.ops), events.positions
            events = _filter(events, ~lacks_position & (events.ops != b"t") & (events.ops != b"m"))
            groups.append(replace(events, unchanged=self._placeholders(events), key=self._key_of(messages, events)))
            for lacking in groups[-1].unchanged.values():
                incomplete[events.indexes[lacking]] = True
        if lone := messages.lone_tombstones:
            keys = pa.array(list(lone.values()), pa.large_binary())
            for events in self._envelopes.open(keys, np.array(list(lone)), problems, are_keys=True):
                ops[events.indexes] = TOMBSTONE
                groups.append(events)

        # Rows that have a schema need not wait for the table's, unless Hudi Streamer's table says which form they take.
        ready = self._runs([events for events in groups if events.row and not self._like_streamer], {}, problems)
        waiting = [events for events in groups if not events.row or self._like_streamer]

        def rows(known: Known, found: Problems) -> list[Decoded]:
            return ready + self._runs(waiting, known, found)

        untyped: list[tuple[str, pa.Array]] = []
        for each in (events for events in groups if not events.row):
            untyped += [(name, _with_nulls(texts, each.unchanged.get(name))) for name, texts in each.columns.items()]
        return DecodedMessages(rows, problems, ops=ops, positions=positions, incomplete=incomplete, untyped=untyped)

    def _placeholders(self, events: Events) -> dict[str, Mask]:
        find = self._placeholder.in_json if events.is_json else self._placeholder.in_avro
        found = ((name, find(values) & ~events.from_mysql) for name, values in events.columns.items())
        return {name: mask for name, mask in found if mask.any()}

    def _key_of(self, messages: Messages, events: Events) -> Set[str]:
        """Return the database's key, which need not be the table's."""
        deletes = events.indexes[(events.ops == b"d") & ~events.from_mysql]
        if len(deletes) and (key := messages.key(int(deletes[0]))):
            for found in self._envelopes.open(pa.array([key], pa.large_binary()), deletes[:1], {}, are_keys=True):
                if names := found.key & set(map(fold, events.columns)):
                    return names
        return set(map(fold, self._roles.key))

    def _runs(self, groups: list[Events], known: Known, problems: Problems) -> list[Decoded]:
        return [run for each in groups for run in bisect(each.indexes, partial(self._rows, each, known), problems)]

    def _rows(self, events: Events, known: Known, run: slice) -> pa.Table:
        deleted = events.ops[run] == b"d"
        unchanged = {name: mask[run] for name, mask in events.unchanged.items()}
        names, nulls = events.row.fields if events.row else events.columns, pa.nulls(len(deleted), pa.string())
        given = {name: events.columns[name][run] if name in events.columns else nulls for name in names}
        columns = convert_columns(given, partial(self._column, events, unchanged, known))
        columns = self._without_defaults(columns, deleted & ~events.from_mysql[run], events.key)
        if self._like_streamer:
            origins = {name: texts[run] for name, texts in events.origins.items()}
            columns = {name: as_streamer_stores(values, known.get(fold(name))) for name, values in columns.items()}
            columns |= origin_columns(origins, events.ops[run], known)
        absent = names_by_row({fold(name): mask & ~deleted for name, mask in unchanged.items()}, len(deleted))
        return pa.table(columns | {HUDI_DELETE_MARKER: pa.array(deleted), UNCHANGED: absent})

    def _column(self, events: Events, unchanged: dict[str, Mask], known: Known, name: str, given: pa.Array) -> pa.Array:
        values, wanted = _with_nulls(given, unchanged.get(name)), known.get(fold(name))
        if events.row:
            kind = events.row.fields[name]
            kind = as_streamer_reads(kind, wanted) if self._like_streamer else kind
            return (connect_json.decode_typed if events.is_json else to_logical)(values, kind)
        if fold(name) in map(fold, self._config.time_formats):
            wanted = None  # it is parsed by that format later
        if name in unchanged and wanted is None and values.null_count == len(values):
            return pa.nulls(len(values), connect_json.decode_untyped(given, None).type)  # by the placeholder
        try:
            return connect_json.decode_untyped(values, wanted)
        except ConfigError as error:
            raise ConfigError(f"column {name!r}: {error}") from None

    def _without_defaults(self, columns: dict[str, pa.Array], deletes: Mask, key: Set[str]) -> dict[str, pa.Array]:
        """PostgreSQL logs only the key of a deleted row, unless its replica identity is FULL.

        Debezium then gives each other NOT NULL column a zero or its default, which must not be taken for a value.
        """
        if not deletes.any():
            return columns
        others = [name for name in columns if fold(name) not in key]
        identity = set(map(fold, self._roles.identity))
        key_only = deletes
        if not identity <= key:  # only a full row will do, so keep those that look like one
            key_only = reduce(np.logical_and, (is_default(columns[name]) for name in others), deletes)
        ordering = set(map(fold, self._roles.ordering)) - identity
        masks = {name: deletes if fold(name) in ordering else key_only for name in others}
        return {name: _with_nulls(values, masks.get(name)) for name, values in columns.items()}


def _filter(events: Events, chosen: Mask) -> Events:
    if chosen.all():
        return events
    columns = {name: values.filter(chosen) for name, values in events.columns.items()}
    arrays = {name: getattr(events, name)[chosen] for name in ("indexes", "ops", "positions", "from_mysql")}
    origins = {name: texts.filter(chosen) for name, texts in events.origins.items()}
    return replace(events, columns=columns, origins=origins, **arrays)


def _with_nulls(values: pa.Array, mask: Mask | None) -> pa.Array:
    return values if mask is None else values.take(pa.array(np.arange(len(values)), mask=mask))
