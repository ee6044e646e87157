"""Geometric values become Debezium's structs here, from the text that PostgreSQL prints or from MySQL's bytes.

`wkb` is OGC's well-known binary, little-endian: the kind of shape, its counts, and then its coordinates.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.schema.cast import null_mask, offsets_of
from lakewright.sources.database.columns import binary_array

_EXTENSIONS = pa.map_(pa.string(), pa.string())
POINT = pa.struct({"x": pa.float64(), "y": pa.float64(), "wkb": pa.binary(), "srid": pa.int32()})
LINE = pa.struct(dict.fromkeys("abc", pa.float64()))
CIRCLE = pa.struct({"center": POINT, "radius": pa.float64()})
GEOMETRY = pa.struct({"wkb": pa.binary(), "srid": pa.int32(), "extensions": _EXTENSIONS})

_POINT_HEAD, _LINE_STRING_HEAD, _ONE_RING_HEAD = b"\1\1\0\0\0", b"\1\2\0\0\0", b"\1\3\0\0\0\1\0\0\0"
_POINT_BYTES = 16


def from_mysql(raw: pa.Array) -> pa.Array:
    """MySQL gives four bytes of SRID, which is zero for none, and then the shape."""
    return _struct(GEOMETRY, raw, _after(raw, 4), _srid(raw), pa.nulls(len(raw), _EXTENSIONS))


def point_from_mysql(raw: pa.Array) -> pa.Array:
    x, y = (_number_at(raw, 4 + len(_POINT_HEAD) + start, pa.float64()) for start in (0, 8))
    return _struct(POINT, raw, x, y, _after(raw, 4), _srid(raw))


def points(texts: pa.Array) -> pa.Array:
    numbers = _numbers(texts)
    wkb = pc.binary_join_element_wise(_POINT_HEAD, pc.binary_slice(_coordinates(numbers), 0, _POINT_BYTES), b"")
    return _struct(POINT, texts, pc.list_element(numbers, 0), pc.list_element(numbers, 1), wkb, _no_srid(texts))


def lines(texts: pa.Array) -> pa.Array:
    numbers = _numbers(texts)
    return _struct(LINE, texts, *(pc.list_element(numbers, place) for place in range(3)))


def circles(texts: pa.Array) -> pa.Array:
    return _struct(CIRCLE, texts, points(texts), pc.list_element(_numbers(texts), 2))


def segments(texts: pa.Array) -> pa.Array:
    return _geometry(_LINE_STRING_HEAD, _coordinates(_numbers(texts)), {"type": "lseg"})


def paths(texts: pa.Array) -> pa.Array:
    coordinates = _coordinates(_numbers(texts))
    closed, opened = (
        _geometry(_LINE_STRING_HEAD, coordinates, {"type": "path", "closed": s}) for s in ("true", "false")
    )
    return pc.if_else(pc.starts_with(texts, "("), closed, opened)


def boxes(texts: pa.Array) -> pa.Array:
    corners = pc.replace_substring_regex(texts, r"^\((.*),(.*)\),\((.*),(.*)\)$", r"\1,\2,\1,\4,\3,\4,\3,\2,\1,\2")
    return _geometry(_ONE_RING_HEAD, _coordinates(_numbers(corners)), {"type": "box"})


def polygons(texts: pa.Array) -> pa.Array:
    """A ring must end where it began."""
    ring = _coordinates(_numbers(texts))
    first = pc.binary_slice(ring, 0, _POINT_BYTES)
    is_closed = pc.equal(first, pc.binary_slice(ring, -_POINT_BYTES))
    ring = pc.if_else(is_closed, ring, pc.binary_join_element_wise(ring, first, b""))
    return _geometry(_ONE_RING_HEAD, ring, {"type": "polygon"})


def _numbers(texts: pa.Array) -> pa.Array:
    return pc.split_pattern(pc.replace_substring_regex(texts, r"[][(){}<>]", ""), ",").cast(pa.list_(pa.float64()))


def _coordinates(numbers: pa.Array) -> pa.Array:
    return binary_array(np.asarray(offsets_of(numbers)) * 8, numbers.flatten().to_numpy(), numbers)


def _geometry(head: bytes, coordinates: pa.Array, extensions: dict[str, str]) -> pa.Array:
    counts = (pc.binary_length(coordinates).fill_null(0).to_numpy() // _POINT_BYTES).astype("<u4")
    count_bytes = binary_array(np.arange(len(counts) + 1) * 4, counts, coordinates)
    wkb = pc.binary_join_element_wise(head, count_bytes, coordinates, b"")
    notes = pa.repeat(pa.scalar(list(extensions.items()), _EXTENSIONS), len(wkb))
    return _struct(GEOMETRY, wkb, wkb, _no_srid(wkb), notes)


def _after(raw: pa.Array, start: int) -> pa.Array:
    return pc.binary_replace_slice(raw, 0, start, b"")


def _number_at(raw: pa.Array, start: int, kind: pa.DataType) -> pa.Array:
    return pc.binary_slice(raw, start, start + kind.byte_width).cast(pa.binary(kind.byte_width)).view(kind)


def _srid(raw: pa.Array) -> pa.Array:
    srid = _number_at(raw, 0, pa.int32())
    return pc.if_else(pc.equal(srid, 0), None, srid)


def _no_srid(values: pa.Array) -> pa.Array:
    return pa.nulls(len(values), pa.int32())


def _struct(kind: pa.StructType, like: pa.Array, *children: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(children, fields=list(kind), mask=null_mask(like))
