"""This module opens Debezium's messages, in JSON or Avro: what happened, where in the log, and to which row.

A message is an envelope, or else the bare row that the transform `ExtractNewRecordState` has made of one.
"""

import json
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.schema.cast import plain_values
from lakewright.schema.names import fold
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.avro.framing import FRAMINGS, is_framed
from lakewright.sources.codecs.avro.reader import AvroReader
from lakewright.sources.codecs.debezium import connect_json
from lakewright.sources.codecs.debezium.provenance import SOURCE_FIELDS, read_events
from lakewright.sources.codecs.debezium.streamer import ORIGINS
from lakewright.sources.codecs.logical_types import WireType, fields_of
from lakewright.sources.codecs.messages import Problems, as_text, bisect, refuse, take_values

NOT_AN_EVENT = "it is not a Debezium change event, which has `op`, `source`, and `before` or `after`"

# A flattened row has these fields if the transform was told to add them.
DELETED_FIELD, OP_FIELD = "__deleted", "__op"

_POINTERS = ("/op", "/before", "/after", *(f"/source/{name}" for name in SOURCE_FIELDS))


@dataclass(frozen=True, slots=True)
class Events:
    """This holds the change events that have the same columns, under one schema or none."""

    indexes: Positions
    log: np.ndarray  # of `EVENT`
    columns: dict[str, pa.Array]  # of the row after, or before a delete: JSON texts, or Avro's plain values
    row: WireType | None
    is_json: bool
    before: pa.Array | None = None  # whole rows, in the same form. A flattened message has none.
    is_bare: bool = False  # they are flattened, and nothing in them says that they are Debezium's
    origins: dict[str, pa.Array] = field(default_factory=dict)  # what Hudi Streamer keeps of the envelope
    unchanged: dict[str, Mask] = field(default_factory=dict)  # the placeholders, in the columns that have any
    key: Set[str] = frozenset()  # the folded names of the columns that a delete is sure to have

    @property
    def ops(self) -> np.ndarray:
        return self.log["op"]

    def take(self, places: Positions) -> Self:
        return replace(
            self,
            indexes=self.indexes[places],
            log=self.log.take(places),
            columns={name: values.take(places) for name, values in self.columns.items()},
            before=None if self.before is None else self.before.take(places),
            origins={name: texts.take(places) for name, texts in self.origins.items()},
        )


@dataclass(frozen=True)
class Envelopes:
    """`values` are always the messages of `indexes`."""

    avro: AvroReader | None
    with_origins: bool = False

    def open(self, values: pa.Array, indexes: Positions, problems: Problems) -> Iterator[Events]:
        """A message that is neither yielded nor a problem is a tombstone, as some converters spell one."""
        origins = {name: pointer for name, (pointer, _) in ORIGINS.items() if self.with_origins}
        for kind, places, contents, root in self._contents(values, indexes, problems):
            if kind and pa.types.is_struct(contents.type):
                yield from _of_avro(contents, kind, places, problems, origins)
            elif kind and "after" in kind.fields:  # an envelope's parts are read in place, which spares a parse
                yield from _of_json(contents, root, kind, places, problems, origins)
            else:
                places, contents = connect_json.payloads_at(root, contents, places, problems)
                yield from _of_json(contents, "", kind, places, problems, origins)

    def deletes(self, keys: pa.Array, indexes: Positions, problems: Problems) -> Iterator[Events]:
        """Open each key as a delete of its row."""
        for kind, places, contents, root in self._contents(keys, indexes, problems, are_keys=True):
            places, contents = connect_json.payloads_at(root, contents, places, problems)
            is_json = not pa.types.is_struct(contents.type)
            groups = (
                _objects(contents, places, problems) if is_json or not kind else [(places, fields_of(contents, kind))]
            )
            for some, columns in groups:
                log = read_events(np.full(len(some), b"d"), {})
                yield Events(some, log, columns, kind, is_json, key=set(map(fold, columns)))

    def key_names(self, key: bytes | None) -> list[str]:
        """Return the columns of a message's key, or none if it cannot be read."""
        if key and key.startswith(FRAMINGS):
            found = self.deletes(pa.array([key], pa.large_binary()), np.zeros(1, np.int64), {})
            return [name for each in found for name in each.columns]
        with suppress(ValueError, AttributeError, RecursionError):
            fields = json.loads(key or "null")
            return list((fields["payload"] if fields.keys() == {"schema", "payload"} else fields).keys())
        return []

    def _contents(
        self, values: pa.Array, indexes: Positions, problems: Problems, are_keys: bool = False
    ) -> Iterator[tuple[WireType | None, Positions, pa.Array, str]]:
        """Yield the messages of each schema, as Avro's records or as JSON texts with a pointer to their payloads."""
        framed = is_framed(values)
        if framed.any() and self.avro:
            records = self.avro.records(values.filter(framed), indexes[framed], problems, are_keys)
            yield from ((*group, "") for group in records)
        else:
            refuse(indexes, framed, "it looks like Avro, and the source has no `schema_registry`", problems)
        others, texts = as_text(take_values(values, np.flatnonzero(~framed)), indexes[~framed], problems)
        yield from connect_json.group_by_schema(texts, others, problems)


def _objects(
    texts: pa.Array, indexes: Positions, problems: Problems
) -> Iterator[tuple[Positions, dict[str, pa.Array]]]:
    """Yield the objects that have the same keys, as columns. A key that is missing is not a null."""
    for places, groups in bisect(indexes, lambda run: json_text.members_by_keys(texts[run]), problems):
        yield from ((places[some], columns) for some, columns in groups)


def _of_json(
    texts: pa.Array, root: str, schema: WireType | None, indexes: Positions, problems: Problems, origins: dict[str, str]
) -> Iterator[Events]:
    indexes, texts = _without_nulls(indexes, texts)
    if not len(indexes):
        return
    pointers = [root + pointer for pointer in (*_POINTERS, *origins.values())]
    is_json, (op, before, after, *more) = json_text.extract(texts, pointers)
    refuse(indexes, ~is_json, json_text.NOT_JSON, problems)
    indexes, ops, source = indexes[is_json], _ops(pc.ascii_trim(op, '"')), dict(zip(SOURCE_FIELDS, more, strict=False))
    log, row = read_events(ops, source), schema and schema.fields.get("after")
    images = pc.if_else(ops == b"d", before, after) if (ops == b"d").any() else after
    has_row = json_text.starts(images, "{")
    is_flat = np.zeros(len(indexes), np.bool_)
    if not has_row.all():
        is_flat = ~np.any([as_mask(each.is_valid()) for each in source.values()], axis=0)
        is_flat &= ~(as_mask(op.is_valid()) & (json_text.starts(before, "{") | json_text.starts(after, "{")))
        flat = take_values(texts, np.flatnonzero(is_json)[is_flat])
        some, rows = _without_nulls(*connect_json.payloads_at(root, flat, indexes[is_flat], problems))
        for places, columns in _objects(rows, some, problems):
            yield _flattened(places, columns, schema, is_json=True)
        images = pc.if_else(has_row, images, None)
    is_good = _are_complete(ops, has_row & (schema is None or row is not None))
    refuse(indexes, ~is_good & ~is_flat, NOT_AN_EVENT, problems)
    good = np.flatnonzero(is_good & ~is_flat)
    for places, columns in _objects(take_values(images, good), indexes[good], problems):
        own = np.searchsorted(indexes, places)
        found = {name: values.take(own) for name, values in zip(origins, more[len(source) :], strict=True)}
        yield Events(places, log.take(own), columns, row, True, take_values(before, own), origins=found)


def _without_nulls(indexes: Positions, texts: pa.Array) -> tuple[Positions, pa.Array]:
    return (indexes[as_mask(texts.is_valid())], texts.drop_null()) if texts.null_count else (indexes, texts)


def _of_avro(
    records: pa.StructArray, kind: WireType, indexes: Positions, problems: Problems, origins: dict[str, str]
) -> Iterator[Events]:
    parts, row = fields_of(records, kind), kind.fields.get("after")
    plain = {name: kind.fields[name].plain for name in ("op", "source", "before", "after") if name in parts}
    if "struct" not in plain.values():
        yield _flattened(indexes, parts, kind, is_json=False)
        return
    if list(plain.values()) != ["string", "struct", "struct", "struct"] or not row or kind.fields["before"] != row:
        refuse(indexes, np.ones(len(indexes), np.bool_), NOT_AN_EVENT, problems)
        return
    source = fields_of(parts["source"], kind.fields["source"])
    ops, count, before = _ops(plain_values(parts["op"])), len(indexes), parts["before"].view(parts["after"].type)
    log = read_events(ops, {name: plain_values(source[name]) for name in SOURCE_FIELDS if name in source})
    images = pa.concat_arrays([parts["after"], before]).take(np.arange(count) + count * (ops == b"d"))
    good = _are_complete(ops, as_mask(images.is_valid()))
    refuse(indexes, ~good, NOT_AN_EVENT, problems)
    places = {f"/{name}": part for name, part in parts.items()} | {f"/source/{n}": part for n, part in source.items()}
    found = {name: places[pointer].filter(good) for name, pointer in origins.items() if pointer in places}
    columns, own = fields_of(images.filter(good), row), take_values(before, np.flatnonzero(good))
    yield Events(indexes[good], log.compress(good), columns, row, False, own, origins=found)


def _flattened(indexes: Positions, columns: Mapping[str, pa.Array], row: WireType | None, is_json: bool) -> Events:
    """Without its op a snapshot's row passes for an update, and its position would beat a change. So that is unused."""

    def text(name: str) -> pa.Array:
        return pc.ascii_trim(plain_values(columns[name]).cast(pa.string()), '"')

    ops, source = np.full(len(indexes), b"u"), {}
    if OP_FIELD in columns:
        ops = np.where((given := _ops(text(OP_FIELD))) == b"", ops, given)
        spellings = ((name, f"__{prefix}{name}") for name in SOURCE_FIELDS for prefix in ("", "source_"))
        source = {name: plain_values(columns[own]) for name, own in spellings if own in columns and own != "__ts_ms"}
    if DELETED_FIELD in columns:
        ops = np.where(as_mask(pc.equal(text(DELETED_FIELD), "true").fill_null(False)), b"d", ops)
    log, markers = read_events(ops, source), {DELETED_FIELD, OP_FIELD}
    log["clock"] = 0  # the transform drops truncates, which are all that needs it
    data = {name: values for name, values in columns.items() if name not in markers}
    row = row and replace(row, fields={name: kind for name, kind in row.fields.items() if name not in markers})
    return Events(indexes, log, data, row, is_json, is_bare=row is None and markers.isdisjoint(columns))


def _ops(texts: pa.Array) -> np.ndarray:
    letters = np.array([b"c", b"u", b"d", b"r", b"t", b"m", b""])
    return np.asarray(letters[pc.index_in(texts, pa.array(list("cudrtm"))).fill_null(-1).to_numpy()])


def _are_complete(ops: np.ndarray, has_row: Mask) -> Mask:
    """A truncate has no row, and neither has a message that an application put in the log."""
    return np.asarray((ops == b"t") | (ops == b"m") | ((ops != b"") & has_row))
