"""Small tables and rows that many tests share."""

import math
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa

import lakewright as lw
from lakewright.format import key_file
from lakewright.index import key_writer, slice_filter

TABLE_TYPES = ["copy_on_write", "merge_on_read"]
ORDERS = pa.schema(
    {"id": pa.string(), "seq": pa.int64(), "status": pa.string(), "region": pa.string(), "deleted": pa.bool_()}
)


def create_orders(folder, type="merge_on_read", **settings):
    contract = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}
    return lw.Table.create(Path(folder) / "orders", ORDERS, type=type, **(contract | settings))


def order(id, seq, status="open", region="eu", deleted=False):
    return {"id": id, "seq": seq, "status": status, "region": region, "deleted": deleted}


def batch(*orders):
    return pa.Table.from_pylist(list(orders), ORDERS)


def state(table, columns=("id", "seq"), **scan):
    """The table's rows as sorted tuples."""
    rows = table.scan(columns=columns, **scan).to_arrow().to_pylist()
    return sorted((tuple(row.values()) for row in rows), key=repr)


def files_in(table):
    """Every file of the table, with its bytes. The lock's file holds nothing."""
    root = Path(table.location)
    paths = (path for path in root.rglob("*") if path.is_file() and path.parent.name != "locks")
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def canonical(rows, schema=None):
    """Rows in a form that compares exactly, whatever their order: NaN equals NaN, and -0.0 differs from 0.0."""
    if schema is not None:
        rows = rows.select(schema.names).cast(schema)
    return sorted(map(repr, rows.to_pylist()))


class SteppingClock(lw.Clock):
    """Stands still until a test moves it."""

    def __init__(self, time=datetime(2026, 3, 1, tzinfo=UTC)):
        self.time = time

    def now(self):
        return self.time

    def advance(self, **amount):
        self.time += timedelta(**amount)


_POINT = pa.struct({"x": pa.float64(), "tags": pa.list_(pa.string()), "price": pa.decimal128(9, 2)})
_MOMENT = datetime(2025, 6, 15, 15, 6, 40, 123456, tzinfo=UTC)

# Column: the type given, the type stored, and two values.
COLUMN_TYPES = {
    "flag": (pa.bool_(), pa.bool_(), [True, False]),
    "i8": (pa.int8(), pa.int32(), [-128, 127]),
    "i16": (pa.int16(), pa.int32(), [-(2**15), 2**15 - 1]),
    "i32": (pa.int32(), pa.int32(), [-(2**31), 2**31 - 1]),
    "i64": (pa.int64(), pa.int64(), [-(2**63), 2**63 - 1]),
    "u8": (pa.uint8(), pa.int32(), [0, 255]),
    "u16": (pa.uint16(), pa.int32(), [0, 2**16 - 1]),
    "u32": (pa.uint32(), pa.int64(), [0, 2**32 - 1]),
    "u64": (pa.uint64(), pa.decimal128(20, 0), [0, 2**64 - 1]),
    "f16": (pa.float16(), pa.float32(), [1.5, -65504.0]),
    "f32": (pa.float32(), pa.float32(), [-0.0, math.inf]),
    "f64": (pa.float64(), pa.float64(), [math.nan, 1e-308]),
    "text": (pa.string(), pa.string(), ["", "naïve 日本語 😀\n\0"]),
    "large_text": (pa.large_string(), pa.string(), ["a", "b" * 5000]),
    "text_view": (pa.string_view(), pa.string(), ["a", "longer than twelve bytes"]),
    "category": (pa.dictionary(pa.int8(), pa.string()), pa.string(), ["red", "green"]),
    "blob": (pa.binary(), pa.binary(), [b"", b"\x00\xff"]),
    "large_blob": (pa.large_binary(), pa.binary(), [b"a", b"\x80"]),
    "digest": (pa.binary(4), pa.binary(), [b"abcd", b"\x00\x00\x00\x00"]),
    "small_money": (pa.decimal32(5, 2), pa.decimal128(5, 2), [Decimal("-999.99"), Decimal("0.01")]),
    "money": (pa.decimal128(18, 4), pa.decimal128(18, 4), [Decimal("-1.5"), Decimal("99999999999999.9999")]),
    "huge": (pa.decimal256(38, 0), pa.decimal128(38, 0), [Decimal(1 - 10**38), Decimal(10**38 - 1)]),
    "day": (pa.date32(), pa.date32(), [date(1, 1, 1), date(9999, 12, 31)]),
    "day64": (pa.date64(), pa.date32(), [date(1582, 10, 10), date(2026, 3, 1)]),
    "at": (pa.timestamp("us", "UTC"), pa.timestamp("us", "UTC"), [_MOMENT, datetime(1000, 1, 1, tzinfo=UTC)]),
    "at_ms": (pa.timestamp("ms", "Asia/Kolkata"), pa.timestamp("us", "UTC"), [1750000000123, -1]),
    "at_ns": (pa.timestamp("ns", "UTC"), pa.timestamp("us", "UTC"), [_MOMENT, 1000]),
    "wall_clock": (pa.timestamp("s"), pa.timestamp("us"), [1750000000, -86400]),
    "numbers": (pa.list_(pa.int16()), pa.list_(pa.int32()), [[], [1, None, 3]]),
    "large_list": (pa.large_list(pa.string()), pa.list_(pa.string()), [["a"], ["b", "c"]]),
    "vector": (pa.list_(pa.float32(), 2), pa.list_(pa.float32()), [[1.0, 2.0], [0.5, -1.0]]),
    "matrix": (pa.list_(pa.list_(pa.int64())), pa.list_(pa.list_(pa.int64())), [[[1], []], [None, [2, None]]]),
    "labels": (pa.map_(pa.string(), pa.int8()), pa.map_(pa.string(), pa.int32()), [[], [("a", 1), ("b", None)]]),
    "point": (_POINT, _POINT, [{"x": 1.0, "tags": ["a"], "price": Decimal("1.25")}, {}]),
    "points": (pa.list_(_POINT), pa.list_(_POINT), [[{"x": 2.0}, None], []]),
    "singles": (*[pa.list_(pa.struct({"only": pa.int32()}))] * 2, [[{"only": 1}], [{"only": None}]]),
    "places": (*[pa.map_(pa.string(), _POINT)] * 2, [[("home", {"tags": []})], [("none", None)]]),
}


def typed_rows(ids, seq, shift=0):
    """A row for each id, with every column type: the two values and a null, in turn."""
    columns = {"id": pa.array(ids, pa.int64()), "seq": pa.array([seq] * len(ids), pa.int64())}
    for name, (given, _, values) in COLUMN_TYPES.items():
        columns[name] = pa.array([[*values, None][(id + shift) % 3] for id in ids], given)
    return pa.table(columns)


STORED_TYPES = pa.schema(
    {"id": pa.int64(), "seq": pa.int64(), **{name: stored for name, (_, stored, _) in COLUMN_TYPES.items()}}
)


def key_files_from(size):
    """While it is entered, base files of this size or more have key files."""
    return patch.object(key_writer, "LEAST_BASE_BYTES", size)


@contextmanager
def weak_index(bits=2):
    """While it is entered, every base file has a key file, most of whose matches are false, and slices are filtered."""
    with (
        key_files_from(0),
        patch.object(key_file, "HASH_MASK", np.uint64(2**bits - 1)),
        patch.object(slice_filter, "_LEAST_SLICES", 1),
    ):
        yield
