"""Our column-wise Avro, checked against fastavro."""

import io
import struct

import fastavro
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lakewright.format.delete_block import decode_deletes, encode_deletes
from lakewright.schema.meta import RECORD_KEY

# The first eight branches of the ordering value's union, in Hudi's order.
VALUE = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"]
FIELDS = {"key": ["null", "string"], "partition": ["null", "string"], "value": VALUE}
SCHEMA = {
    "type": "array",
    "items": {"type": "record", "name": "Delete", "fields": [{"name": n, "type": t} for n, t in FIELDS.items()]},
}

# The byte 2 opens a record, so text full of it is the hardest to find records in.
TEXT = st.text("\x02\x00\x06aé", max_size=80)
LONGS = st.integers(-(2**63), 2**63 - 1)


def block(deletes):
    array = io.BytesIO()
    fastavro.schemaless_writer(array, SCHEMA, [dict(zip(FIELDS, delete, strict=True)) for delete in deletes])
    return pa.py_buffer(struct.pack(">ii", 3, array.tell()) + array.getvalue())


@given(st.lists(st.tuples(TEXT, LONGS), min_size=1), TEXT)
def test_we_write_the_bytes_that_fastavro_writes(deletes, partition):
    keys, values = zip(*deletes, strict=True)
    ours = encode_deletes(pa.table({RECORD_KEY: keys, "ts": values}), partition, ["ts"])
    assert ours == block([(key, partition, ("long", value)) for key, value in deletes])


@given(
    st.lists(
        st.tuples(TEXT, st.none() | TEXT, st.sampled_from([None, ("int", 0)]) | st.tuples(st.just("string"), TEXT))
    )
)
def test_we_read_what_fastavro_writes_even_with_mixed_branches(deletes):
    read = decode_deletes(block(deletes), [pa.field("ts", pa.string())])
    assert read[RECORD_KEY].to_pylist() == [key for key, _, _ in deletes]
    assert read["ts"].to_pylist() == [value[1] if value and value[0] == "string" else None for _, _, value in deletes]
