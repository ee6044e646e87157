"""Reads Avro messages in Confluent's framing: a zero byte, the schema's id in four bytes, then one bare record."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.format import avro_binary
from lakewright.format.avro_container import decode_records
from lakewright.sources.codecs.avro.writer_schema import WriterSchema
from lakewright.sources.codecs.logical_types import WireType
from lakewright.sources.codecs.messages import DecodeError, Problems, bisect, grouped, reason_for, refuse

if TYPE_CHECKING:
    from lakewright.sources.codecs.avro.registry import Registry

_HEAD_BYTES = 5
_MOST_UNKNOWN_IDS = 20


def is_framed(values: pa.Array) -> Mask:
    return as_mask(pc.and_(pc.starts_with(values, "\0"), pc.greater_equal(pc.binary_length(values), _HEAD_BYTES)))


class AvroReader:
    """Remembers each schema, since an id never changes its meaning."""

    def __init__(self, registry: "Registry") -> None:
        self._registry = registry
        self._schemas: dict[int, WriterSchema] = {}

    def schema(self, schema_id: int) -> WriterSchema:
        if schema_id not in self._schemas:
            self._schemas[schema_id] = WriterSchema.parse(self._registry.schemas(schema_id))
        return self._schemas[schema_id]

    def records(
        self, values: pa.Array, indexes: Positions, problems: Problems
    ) -> Iterator[tuple[WireType, Positions, pa.StructArray]]:
        """Decode framed messages, each by its own schema. A struct's fields are in the order of its type's."""
        heads = pc.binary_slice(values, 1, _HEAD_BYTES).cast(pa.binary(4))
        ids = np.frombuffer(heads.buffers()[1], ">u4", len(values)).astype(np.int64) if len(values) else indexes
        unknown = 0
        for schema_id, places in grouped(ids):
            try:
                # Bytes that only look framed have an id each, and must not flood the registry.
                if unknown >= _MOST_UNKNOWN_IDS and schema_id not in self._schemas:
                    raise DecodeError(f"schema {schema_id} was not looked up, after {unknown} others that are unusable")
                schema = self.schema(schema_id)
            except ValueError as error:
                refuse(indexes, places, reason_for(error), problems)
                unknown += 1
                continue
            decode = partial(_decode, values.take(places), schema, schema_id)
            yield from ((schema.kind, *run) for run in bisect(indexes[places], decode, problems))


def _decode(values: pa.Array, schema: WriterSchema, schema_id: int, run: slice) -> pa.StructArray:
    """Nothing in a record says where it ends. So each is followed by a mark, and is whole only if that is found."""
    values, mark = values[run], os.urandom(8)
    fields = {"head": _fixed("head", _HEAD_BYTES), "body": schema.layout, "mark": _fixed("mark", len(mark))}
    record = {"type": "record", "name": "message", "fields": [{"name": n, "type": t} for n, t in fields.items()]}
    marked = avro_binary.concatenate(values.cast(pa.binary()), mark)
    body = marked.buffers()[2][: pc.sum(pc.binary_length(marked)).as_py()]
    with suppress(ValueError):
        rows = decode_records(body, len(values), record)
        if pc.equal(rows["mark"], pa.scalar(mark, rows["mark"].type)).true_count == len(values):
            return rows["body"]
    raise DecodeError(f"its bytes are not a record of schema {schema_id}")


def _fixed(name: str, size: int) -> dict[str, object]:
    return {"type": "fixed", "name": name, "size": size}
