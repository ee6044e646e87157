"""Reads an Avro container file, with the types that the same records would have as messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fastavro
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.format.avro_container import decode_records
from lakewright.sources.codecs.avro.writer_schema import WriterSchema
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.logical_types import to_logical
from lakewright.sources.codecs.messages import DecodeError
from lakewright.sources.rows import Known, Rows

_BATCH_BYTES = 16 * 2**20


@contextmanager
def open_avro(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    with unpacked(path, "utf-8", workspace) as plain:
        first = next(_batches(plain), None)
        yield Rows(pa.schema([]) if first is None else first.schema, lambda: _batches(plain), is_text=False)


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as stream:
        try:
            blocks = fastavro.block_reader(stream)
            schema = WriterSchema.parse([blocks.metadata["avro.schema"]])
            # A block is only some kilobytes, so many are decoded at once.
            body, count = bytearray(), 0
            for block in blocks:
                body += block.bytes_.getvalue()  # type: ignore[attr-defined]
                count += block.num_records
                if count >= BATCH_ROWS or len(body) >= _BATCH_BYTES:
                    yield _decode(body, count, schema)
                    body, count = bytearray(), 0
            if count:
                yield _decode(body, count, schema)
        except DecodeError as error:
            raise DataError(f"{error}.") from None
        except Exception as error:  # on damaged bytes the Avro libraries raise nearly anything
            raise DataError(
                "not a whole Avro file. If it is still being written, run again when it is done.", values=error
            ) from None


def _decode(body: bytearray, count: int, schema: WriterSchema) -> pa.RecordBatch:
    records = decode_records(pa.py_buffer(body), count, schema.layout).to_struct_array()
    return pa.RecordBatch.from_struct_array(to_logical(records, schema.kind))
