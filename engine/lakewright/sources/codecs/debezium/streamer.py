"""This module stores Debezium's events as Hudi Streamer does, with columns beside the row that say where it is from."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.schema.meta import BINLOG_COLUMNS, BINLOG_SEQUENCE, DEBEZIUM_OPERATION, LSN
from lakewright.sources.codecs.logical_types import WireType
from lakewright.sources.rows import Known

_FILE, _PLACE = BINLOG_COLUMNS
# Each column's place in the envelope, and its type.
ORIGINS: Mapping[str, tuple[str, pa.DataType]] = {
    "_upstream_event_processed_ts_ms": ("/ts_ms", pa.int64()),
    "db_shard_source_partition": ("/source/name", pa.string()),
    "db_schema_source_partition": ("/source/schema", pa.string()),
    "_event_origin_ts_ms": ("/source/ts_ms", pa.int64()),
    "_event_tx_id": ("/source/txId", pa.int64()),
    LSN: ("/source/lsn", pa.int64()),
    "_event_xmin": ("/source/xmin", pa.int64()),
    _FILE: ("/source/file", pa.string()),
    _PLACE: ("/source/pos", pa.int64()),
    "_event_row": ("/source/row", pa.int32()),
}


def origin_columns(origins: Mapping[str, pa.Array], ops: np.ndarray, known: Known) -> dict[str, pa.Array]:
    """`origins` are texts. A table that exists gains no column that its Hudi Streamer did not write."""
    columns = {name: _typed(texts, ORIGINS[name][1]) for name, texts in origins.items()}
    if _FILE in columns and columns[_FILE].null_count < len(ops):
        number = pc.utf8_lpad(pc.replace_substring_regex(columns[_FILE], r"^.*\D", ""), 1, "0")
        columns[BINLOG_SEQUENCE] = pc.binary_join_element_wise(number, columns[_PLACE].cast(pa.string()), ".")
    elif LSN in columns:  # an incremental snapshot names no position, and must not beat a change
        columns[LSN] = pc.if_else(ops == b"r", columns[LSN].fill_null(0), columns[LSN])
    columns[DEBEZIUM_OPERATION] = pa.array(np.where(ops == b"x", b"d", ops)).cast(pa.string())
    if DEBEZIUM_OPERATION in known:
        return {name: values for name, values in columns.items() if name in known}
    return {name: values for name, values in columns.items() if values.null_count < len(ops)}


def as_streamer_reads(kind: WireType, stored: pa.DataType | None) -> WireType:
    """Hudi Streamer knows Avro's logical types, and keeps the plain values of Debezium's own, such as times."""
    is_converted = stored is not None and (types.is_temporal(stored) or types.is_decimal(stored))
    return replace(kind, name="") if kind.name.startswith("io.debezium.") and not is_converted else kind


def as_streamer_stores(values: pa.Array, stored: pa.DataType | None) -> pa.Array:
    """Hudi Streamer stores an array as Spark prints one."""
    if not (types.is_list(values.type) and stored == pa.string()):
        return values
    texts = values.cast(pa.list_(pa.string()))
    spelt_out = pa.ListArray.from_arrays(texts.offsets, texts.values.fill_null("null"), mask=texts.is_null())
    return pc.binary_join_element_wise("[", pc.binary_join(spelt_out, ", "), "]", "")


def _typed(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    texts = texts.cast(pa.string())
    if kind == pa.string():
        return pc.ascii_trim(texts, '"')
    fits = pc.match_substring_regex(texts, rf"^\d{{1,{18 if kind == pa.int64() else 9}}}$")
    return pc.if_else(fits, texts, None).cast(kind)
