"""This module opens Debezium's envelopes, in JSON or Avro: what happened, where in the log, and to which row."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.schema.cast import plain_values
from lakewright.schema.names import fold
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.avro.reader import AvroReader, is_framed
from lakewright.sources.codecs.debezium import connect_json
from lakewright.sources.codecs.debezium.streamer import ORIGINS
from lakewright.sources.codecs.logical_types import WireType, fields_of
from lakewright.sources.codecs.messages import Problems, as_text, bisect, refuse, take_values

NOT_AN_ENVELOPE = "it is not a Debezium change event, which has `op`, `source`, and `before` or `after`"

# A MySQL position is the number of the binlog's file, then this many bits for the place in it.
_PLACE_BITS = 38
_POINTERS = ("/op", "/before", "/after", "/source/lsn", "/source/file", "/source/pos")


@dataclass(frozen=True, slots=True)
class Events:
    """This holds the change events of one schema, or of none. A position is 0 if the message has none."""

    indexes: Positions
    ops: np.ndarray
    positions: Positions
    from_mysql: Mask
    columns: dict[str, pa.Array]  # of the row after, or before a delete: JSON texts, or Avro's plain values
    row: WireType | None
    is_json: bool
    origins: dict[str, pa.Array] = field(default_factory=dict)  # what Hudi Streamer keeps of the envelope
    unchanged: dict[str, Mask] = field(default_factory=dict)  # the placeholders, in the columns that have any
    key: Set[str] = frozenset()  # the folded names of the columns that a delete is sure to have


@dataclass(frozen=True)
class Envelopes:
    avro: AvroReader | None
    with_origins: bool = False

    def open(
        self, values: pa.Array, indexes: Positions, problems: Problems, are_keys: bool = False
    ) -> Iterator[Events]:
        """`values` are the messages of `indexes`. A key is opened as a delete of its row."""
        framed = is_framed(values)
        origins = {name: pointer for name, (pointer, _) in ORIGINS.items() if self.with_origins}
        if framed.any() and self.avro:
            for kind, places, records in self.avro.records(values.filter(framed), indexes[framed], problems):
                if are_keys:
                    yield _deletes(places, fields_of(records, kind), kind, is_json=False)
                else:
                    yield from _of_avro(records, kind, places, problems, origins)
        else:
            refuse(indexes, framed, "it looks like Avro, and the source has no `schema_registry`", problems)
        others, texts = as_text(take_values(values, np.flatnonzero(~framed)), indexes[~framed], problems)
        for schema, some, payloads in connect_json.group_by_schema(texts, others, problems):
            if are_keys:
                runs = bisect(some, lambda run, keys=payloads: json_text.members(keys[run]), problems)  # type: ignore[misc]
                yield from (_deletes(run, columns, schema, is_json=True) for run, columns in runs)
            else:
                yield from _of_json(payloads, schema, some, problems, origins)


def _deletes(indexes: Positions, columns: dict[str, pa.Array], row: WireType | None, is_json: bool) -> Events:
    zeros, key = np.zeros(len(indexes), np.int64), set(map(fold, columns))
    return Events(indexes, np.full(len(indexes), b"d"), zeros, zeros.astype(np.bool_), columns, row, is_json, key=key)


def _of_json(
    payloads: pa.Array, schema: WireType | None, indexes: Positions, problems: Problems, origins: dict[str, str]
) -> Iterator[Events]:
    if payloads.null_count:  # how some converters spell a tombstone
        indexes, payloads = indexes[as_mask(payloads.is_valid())], payloads.drop_null()
    if not len(indexes):
        return
    is_json, (op, before, after, lsn, file, place, *more) = json_text.extract(payloads, [*_POINTERS, *origins.values()])
    refuse(indexes, ~is_json, json_text.NOT_JSON, problems)
    indexes, ops = indexes[is_json], _ops(pc.ascii_trim(op, '"'))
    row = schema and schema.fields.get("after")
    images = pc.if_else(ops == b"d", before, after) if (ops == b"d").any() else after
    has_row = json_text.starts(images, "{")
    good = np.flatnonzero(_are_complete(indexes, ops, has_row & (schema is None or row is not None), problems))
    positions = _positions(_integers(lsn), pc.ascii_trim(file, '"'), _integers(place))
    images = images if has_row.all() else pc.if_else(has_row, images, None)
    images, from_mysql = take_values(images, good), as_mask(file.is_valid())
    for places, columns in bisect(indexes[good], lambda run: json_text.members(images[run]), problems):
        own = np.searchsorted(indexes, places)
        found = {name: texts.take(own) for name, texts in zip(origins, more, strict=True)}
        yield Events(places, ops[own], positions[own], from_mysql[own], columns, row, is_json=True, origins=found)


def _of_avro(
    records: pa.StructArray, kind: WireType, indexes: Positions, problems: Problems, origins: dict[str, str]
) -> Iterator[Events]:
    parts, row = fields_of(records, kind), kind.fields.get("after")
    plain = {name: kind.fields[name].plain for name in ("op", "source", "before", "after") if name in parts}
    if list(plain.values()) != ["string", "struct", "struct", "struct"] or not row or kind.fields["before"] != row:
        refuse(indexes, np.ones(len(indexes), np.bool_), NOT_AN_ENVELOPE, problems)
        return
    source = fields_of(parts["source"], kind.fields["source"])
    ops, count = _ops(plain_values(parts["op"])), len(indexes)
    lsn, file, place = (source.get(name, pa.nulls(count)).cast(pa.string()) for name in ("lsn", "file", "pos"))
    images = pa.concat_arrays([parts["after"], parts["before"].view(parts["after"].type)])
    images = images.take(np.arange(count) + count * (ops == b"d"))
    good = _are_complete(indexes, ops, as_mask(images.is_valid()), problems)
    positions, from_mysql = _positions(_integers(lsn), file, _integers(place)), as_mask(file.is_valid())
    columns = fields_of(images.filter(good), row)
    places = {f"/{name}": part for name, part in parts.items()} | {f"/source/{n}": part for n, part in source.items()}
    found = {name: places[pointer].filter(good) for name, pointer in origins.items() if pointer in places}
    yield Events(indexes[good], ops[good], positions[good], from_mysql[good], columns, row, False, found)


def _ops(texts: pa.Array) -> np.ndarray:
    letters = np.array([b"c", b"u", b"d", b"r", b"t", b"m", b""])
    return np.asarray(letters[pc.index_in(texts, pa.array(list("cudrtm"))).fill_null(-1).to_numpy()])


def _are_complete(indexes: Positions, ops: np.ndarray, has_row: Mask, problems: Problems) -> Mask:
    """A truncate has no row, and neither has a message that an application put in the log."""
    good: Mask = (ops == b"t") | (ops == b"m") | ((ops != b"") & has_row)
    refuse(indexes, ~good, NOT_AN_ENVELOPE, problems)
    return good


def _integers(texts: pa.Array) -> Positions:
    """Zero for anything but a count of up to 18 digits."""
    is_count = pc.and_(pc.ascii_is_decimal(texts), pc.less_equal(pc.binary_length(texts), 18))
    return np.asarray(pc.if_else(is_count, texts, None).cast(pa.int64()).fill_null(0).to_numpy())


def _positions(lsns: Positions, files: pa.Array, places: Positions) -> Positions:
    if files.null_count == len(files):
        return lsns
    names = pc.dictionary_encode(files.fill_null(""))
    numbers = _integers(pc.replace_substring_regex(names.dictionary, r"^.*\D", ""))[names.indices.to_numpy()]
    fits = (numbers < 2 ** (63 - _PLACE_BITS)) & (places < 2**_PLACE_BITS)
    return np.where(as_mask(files.is_valid()), np.where(fits, numbers << _PLACE_BITS | places, 0), lsns)
