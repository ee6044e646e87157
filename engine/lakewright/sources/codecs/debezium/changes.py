"""This module decodes Debezium's change events into rows that upsert or delete."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError
from lakewright.execution.batches import Mask, as_mask
from lakewright.schema.hints import UNCHANGED, names_by_row
from lakewright.schema.meta import HUDI_DELETE_MARKER, STREAMER_COLUMNS
from lakewright.schema.names import fold
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.avro.reader import AvroReader
from lakewright.sources.codecs.debezium import connect_json
from lakewright.sources.codecs.debezium.envelopes import NOT_AN_EVENT, Envelopes, Events
from lakewright.sources.codecs.debezium.keys import key_columns, refuse_partial_key, with_moves
from lakewright.sources.codecs.debezium.placeholders import Placeholder, is_default
from lakewright.sources.codecs.debezium.provenance import EVENT, POSSIBLE_TOMBSTONE, TOMBSTONE
from lakewright.sources.codecs.debezium.spellings import to_bytes
from lakewright.sources.codecs.debezium.streamer import as_streamer_reads, as_streamer_stores, origin_columns
from lakewright.sources.codecs.logical_types import convert_columns, to_logical
from lakewright.sources.codecs.messages import (
    Decoded,
    DecodedMessages,
    Messages,
    Problems,
    bisect,
    grouped,
    refuse,
    take_values,
)
from lakewright.sources.rows import ColumnRoles, Known

_NO_POSITION = "its `source` has a position that is neither PostgreSQL's `lsn` nor MySQL's `file` and `pos`"
_NO_KEY = (
    f"{NOT_AN_EVENT}, nor a flattened one, which has a Kafka key, a schema or `__deleted`. "
    "An archive of flattened messages needs their keys, without which it lacks its deletes"
)
_NO_KEY_TO_DELETE = "it is the tombstone of a flattened row, and has no key to say which"


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedChanges(DecodedMessages):
    """This holds the decoded messages of a change log."""

    log: np.ndarray  # an `EVENT` for each message
    groups: Sequence[Events]  # of the messages that have a row
    tombstone_keys: dict[int, bytes]
    hides_moves: Mask  # an update that would not show it if it changed the table's key

    def untyped(self) -> Iterator[tuple[str, pa.Array]]:
        """Yield each column of the messages that have no schema, with its values in JSON."""
        for each in (events for events in self.groups if not events.row):
            yield from ((name, _with_nulls(texts, each.unchanged.get(name))) for name, texts in each.columns.items())

    def incomplete_inserts(self) -> Mask:
        """Tell which inserts have a placeholder for some value."""
        found = np.zeros(len(self.log), np.bool_)
        for events in self.groups:
            for lacking in events.unchanged.values():
                found[events.indexes[lacking]] = True
        return np.asarray(found & (self.log["op"] == b"c"))


class DebeziumDecoder:
    def __init__(self, config: SourceConfig, roles: ColumnRoles, avro: AvroReader | None) -> None:
        self._config, self._roles, self._placeholder = config, roles, Placeholder(config.placeholder)
        self._like_streamer = not set(STREAMER_COLUMNS).isdisjoint(roles.ordering)
        self._envelopes = Envelopes(avro, with_origins=self._like_streamer)

    def __call__(self, messages: Messages) -> DecodedChanges:
        count, (indexes, problems) = len(messages.values), messages.with_values()
        log, hides_moves, groups = np.zeros(count, EVENT), np.zeros(count, np.bool_), []
        for events in self._envelopes.open(take_values(messages.values, indexes), indexes, problems):
            refuse(events.indexes, is_bad := events.log["is_malformed"], _NO_POSITION, problems)
            log.put(events.indexes[~is_bad], events.log.compress(~is_bad))
            if not (has_row := ~is_bad & (events.ops != b"t") & (events.ops != b"m")).any():
                continue
            events = events if has_row.all() else events.take(np.flatnonzero(has_row))
            key = self._database_key(messages, events)
            if events.is_bare and not key:
                refuse(events.indexes, np.arange(len(events.indexes)), _NO_KEY, problems)
                log["op"][events.indexes] = b""
                continue
            watched = key_columns(events, self._roles.identity, self._config.transform)
            names = set(map(fold, watched))
            # Debezium itself sends a change of the database's key as a delete and an insert.
            if key and names - key and set(map(fold, self._roles.identity)) <= names:
                hides_moves[events.indexes] = (events.ops == b"u") & _lacks_before(events)
            if watched:
                events = with_moves(events, watched)
                log["changes_key"][events.indexes[events.log["changes_key"]]] = True
            key = key or set(map(fold, self._roles.key)).intersection(map(fold, events.columns))
            groups.append(replace(events, unchanged=self._placeholders(events), key=key))
        keys = self._tombstone_keys(messages, log, problems, is_flat=any(each.before is None for each in groups))
        deletes, raw = [], pa.array(list(keys.values()), pa.large_binary())
        if keys:
            deletes = list(self._envelopes.deletes(raw, np.array(list(keys)), problems))

        # Rows that have a schema need not wait for the table's, unless that says which form they take.
        ready = self._runs([each for each in groups + deletes if not self._waits(each)], {}, problems)
        waiting = [each for each in groups + deletes if self._waits(each)]

        def rows(known: Known, found: Problems) -> list[Decoded]:
            return ready + self._runs(waiting, known, found)

        # Only what says which columns they have is kept of the groups that are decoded already.
        kept = [each if self._waits(each) else _without_values(each) for each in groups]
        return DecodedChanges(rows, problems, log=log, groups=kept, tombstone_keys=keys, hides_moves=hides_moves)

    def _waits(self, events: Events) -> bool:
        return not events.row or self._like_streamer or self._config.binary_encoding is not None

    def _placeholders(self, events: Events) -> dict[str, Mask]:
        find = self._placeholder.in_json if events.is_json else self._placeholder.in_avro
        return {name: mask for name, values in events.columns.items() if (mask := find(values)).any()}

    def _database_key(self, messages: Messages, events: Events) -> Set[str]:
        """Return the folded names in the messages' keys, if known. A changed key shows in a partition's last one."""
        names: list[str] = []
        for _, places in grouped(messages.partitions[events.indexes]):
            index = int(events.indexes[places[-1]])
            names = self._envelopes.key_names(messages.key(index)) or names
            if not self._config.trust_key:
                place = f"partition {messages.partitions[index]}, offset {messages.offsets[index]}"
                refuse_partial_key(self._roles.identity, names, place)
        return set(map(fold, names)) & set(map(fold, events.columns))

    def _tombstone_keys(
        self, messages: Messages, log: np.ndarray, problems: Problems, is_flat: bool
    ) -> dict[int, bytes]:
        """Give an op to each tombstone that may stand for a delete, and return their keys."""
        ops, keys = log["op"], dict(messages.lone_tombstones)
        is_tombstone = ops == b""
        is_tombstone[list(problems)] = False
        ops[list(keys)] = TOMBSTONE
        for _, places in grouped(messages.partitions) if is_tombstone.any() else ():
            follows_delete = np.append(False, ops[places[:-1]] == b"d")
            for index in places[is_tombstone[places] & ~follows_delete & (ops[places] == b"")].tolist():
                if key := messages.key(index):
                    keys[index], ops[index] = key, POSSIBLE_TOMBSTONE if index == places[0] else TOMBSTONE
                elif is_flat and index != places[0]:
                    problems[index] = _NO_KEY_TO_DELETE
        return dict(sorted(keys.items()))

    def _runs(self, groups: list[Events], known: Known, problems: Problems) -> list[Decoded]:
        return [run for each in groups for run in bisect(each.indexes, partial(self._rows, each, known), problems)]

    def _rows(self, events: Events, known: Known, run: slice) -> pa.Table:
        deleted, is_binlog = events.ops[run] == b"d", events.log["is_binlog"][run]
        unchanged = {name: mask[run] for name, mask in events.unchanged.items()}
        names, nulls = events.row.fields if events.row else events.columns, pa.nulls(len(deleted), pa.string())
        given = {name: events.columns[name][run] if name in events.columns else nulls for name in names}
        columns = convert_columns(given, partial(self._column, events, unchanged, known))
        columns = self._without_defaults(columns, deleted & ~is_binlog, events.key)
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
            values = (connect_json.decode_typed if events.is_json else to_logical)(values, kind)
            if values.type == pa.string() and wanted == pa.binary() and self._config.binary_encoding:
                return to_bytes(values, self._config.binary_encoding)
            return values
        if fold(name) in map(fold, self._config.time_formats):
            wanted = None  # it is parsed by that format later
        if name in unchanged and wanted is None and values.null_count == len(values):
            return pa.nulls(len(values), connect_json.decode_untyped(given, None).type)  # by the placeholder
        try:
            if wanted == pa.binary():
                json_text.require(values, '"', "text that spells bytes")
                return to_bytes(json_text.unquoted(values), self._config.binary_encoding)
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


def _lacks_before(events: Events) -> Mask:
    return np.ones(len(events.indexes), np.bool_) if events.before is None else as_mask(events.before.is_null())


def _without_values(events: Events) -> Events:
    return replace(events, columns={name: pa.nulls(0) for name in events.columns}, before=None, origins={})


def _with_nulls(values: pa.Array, mask: Mask | None) -> pa.Array:
    return values if mask is None else values.take(pa.array(np.arange(len(values)), mask=mask))
