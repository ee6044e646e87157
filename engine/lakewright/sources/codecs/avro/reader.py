"""This module reads Avro's messages and container files, whose records get the same types.

A message is the id of its schema, and then one bare record.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import fastavro
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batch_size import BATCH_BYTES
from lakewright.execution.batches import Positions
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.format import avro_binary
from lakewright.format.avro_container import decode_records
from lakewright.schema.leaves import convert_leaves
from lakewright.sources.codecs.avro.framing import SchemaId, heads, is_framed
from lakewright.sources.codecs.avro.writer_schema import WriterSchema, parse_schema
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.file_types import with_storable_uuids
from lakewright.sources.codecs.legacy_calendar import LegacyCalendar
from lakewright.sources.codecs.logical_types import WireType, to_logical
from lakewright.sources.codecs.messages import DecodedMessages, DecodeError, Messages, Problems, bisect, grouped, refuse
from lakewright.sources.rows import Known, Rows

_MOST_UNKNOWN_IDS = 20


class AvroReader:
    """Remembers each schema, since an id never changes its meaning."""

    def __init__(self, fetch_schemas: Callable[[SchemaId, bool], list[str]]) -> None:
        self._fetch_schemas = fetch_schemas
        self._schemas: dict[tuple[SchemaId, bool], WriterSchema] = {}

    def decode(self, messages: Messages) -> DecodedMessages:
        """Decode messages that are one row each. A tombstone is no row."""
        indexes, problems = messages.with_values()
        framed = is_framed(values := messages.values.take(indexes))
        refuse(indexes, ~framed, "it does not begin with a schema's id, and has none in a header", problems)
        groups = self.records(values.filter(framed), indexes[framed], problems)
        tables = [run for kind, some, rows in groups for run in bisect(some, partial(_as_table, rows, kind), problems)]
        return DecodedMessages(lambda known, _: [(at, with_storable_uuids(t, known)) for at, t in tables], problems)

    def records(
        self, values: pa.Array, indexes: Positions, problems: Problems, are_keys: bool = False
    ) -> Iterator[tuple[WireType, Positions, pa.StructArray]]:
        """Decode framed messages, each by its own schema. A struct's fields are in the order of its type's."""
        named, unknown = heads(values).dictionary_encode(), 0
        for number, places in grouped(named.indices.to_numpy()):
            schema_id = SchemaId.parse(head := named.dictionary[number].as_py())
            try:
                if (schema_id, are_keys) not in self._schemas:
                    # Bytes that only look framed have an id each, and must not flood the registry.
                    if unknown >= _MOST_UNKNOWN_IDS:
                        raise DecodeError(f"schema {schema_id} was not looked up, after {unknown} unusable ones")
                    self._schemas[schema_id, are_keys] = parse_schema(self._fetch_schemas(schema_id, are_keys))
            except ValueError as error:
                refuse(indexes, places, error, problems)
                unknown += 1
                continue
            layout, kind = self._schemas[schema_id, are_keys]
            decode = partial(_decode_messages, values.take(places), layout, head)
            yield from ((kind, *run) for run in bisect(indexes[places], decode, problems))


def _as_table(records: pa.StructArray, kind: WireType, run: slice) -> pa.Table:
    return pa.Table.from_struct_array(to_logical(records[run], kind))


def _decode_messages(values: pa.Array, layout: Any, head: bytes, run: slice) -> pa.StructArray:
    """Nothing in a record says where it ends. So each is followed by a mark, and is whole only if that is found."""
    values, mark = values[run], os.urandom(8)
    start, tail = {"type": "fixed", "name": "head", "size": len(head)}, {"type": "fixed", "name": "mark", "size": 8}
    fields = {"head": start, "body": layout, "mark": tail}
    record = {"type": "record", "name": "message", "fields": [{"name": n, "type": t} for n, t in fields.items()]}
    marked = avro_binary.concatenate(values.cast(pa.binary()), mark)
    body = marked.buffers()[2][: pc.sum(pc.binary_length(marked)).as_py()]
    with suppress(ValueError):
        rows = decode_records(body, len(values), record)
        if pc.equal(rows["mark"], pa.scalar(mark, rows["mark"].type)).true_count == len(values):
            return rows["body"]
    raise DecodeError(f"its bytes are not a record of schema {SchemaId.parse(head)}")


@contextmanager
def open_avro(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    with unpacked(path, "utf-8", workspace) as plain:
        first = next((batches := partial(_batches, plain, known))(), None)
        yield Rows(pa.schema([]) if first is None else first.schema, batches, is_text=False)


def _batches(path: Path, known: Known) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as stream:
        try:
            blocks = fastavro.block_reader(stream)
            layout, kind = parse_schema([blocks.metadata["avro.schema"]])
            calendar = LegacyCalendar.of(blocks.metadata)
            for body, count in _joined(blocks, len(kind.fields)):
                records = to_logical(decode_records(pa.py_buffer(body), count, layout).to_struct_array(), kind)
                if calendar.dates:
                    records = convert_leaves(records, lambda values, _: calendar.convert(values))
                yield with_storable_uuids(pa.RecordBatch.from_struct_array(records), known)
        except DataError:
            raise
        except DecodeError as error:
            raise DataError(f"{error}.") from None
        except Exception as error:  # on damaged bytes the Avro libraries raise nearly anything
            remedy = "If it is still being written, run again when it is done."
            raise DataError(f"not a whole Avro file. {remedy}", values=error) from None


def _joined(blocks: Iterable[Any], columns: int) -> Iterator[tuple[bytearray, int]]:
    """A block is only some kilobytes, so many are decoded at once. Yield their bytes and their number of records."""
    body, count = bytearray(), 0
    for block in blocks:
        body += block.bytes_.getvalue()
        count += block.num_records
        # A null takes one byte in the file, and about eight once decoded.
        if count >= BATCH_ROWS or len(body) + 8 * columns * count >= BATCH_BYTES:
            yield body, count
            body, count = bytearray(), 0
    if count:
        yield body, count
