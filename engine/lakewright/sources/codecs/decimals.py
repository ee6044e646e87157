"""Decodes the decimals of Avro and Kafka Connect, which are unscaled integers in big-endian two's complement."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions
from lakewright.sources.codecs.messages import DecodeError, grouped

_WIDEST = 31  # bytes that always fit in Arrow's 76 digits
_MOST_BYTES, _MOST_PLACES = 2**16, 2**17  # above what PostgreSQL's numeric holds


def to_decimal(unscaled: pa.Array, precision: int, scale: int) -> pa.Array:
    if (pc.max(pc.binary_length(unscaled)).as_py() or 0) > 16:
        unscaled = pc.replace_substring_regex(
            unscaled, r"(?s)\A(?:\x00+([\x00-\x7f].{15})|\xff+([\x80-\xff].{15}))\z", r"\1\2"
        )
    return _from_big_endian(unscaled, pa.decimal128(precision, scale))


def to_digits(unscaled: pa.Array, scales: Positions) -> pa.Array:
    """Return plain text with no exponent, for numbers that no decimal type holds."""
    sizes = pc.binary_length(unscaled).fill_null(0).to_numpy()
    if sizes.max(initial=0) > _MOST_BYTES or np.abs(scales).max(initial=0) > _MOST_PLACES:
        raise DecodeError(f"a decimal has over {_MOST_PLACES:,} digits")
    is_long = sizes > _WIDEST
    integers = _from_big_endian(pc.if_else(is_long, None, unscaled), pa.decimal256(76, 0)).cast(pa.string())
    if is_long.any():  # Arrow has no arithmetic for these
        long = [f"{Decimal(int.from_bytes(raw, signed=True)):f}" for raw in unscaled.filter(is_long).to_pylist()]
        integers = pc.replace_with_mask(integers, pa.array(is_long), pa.array(long, pa.string()))
    groups = list(grouped(scales))
    if not groups:
        return integers
    texts = pa.concat_arrays([_with_point(integers.take(places), scale) for scale, places in groups])
    return texts.take(np.argsort(np.concatenate([places for _, places in groups])))


def _with_point(integers: pa.Array, scale: int) -> pa.Array:
    if scale <= 0:
        return pc.if_else(pc.equal(integers, "0"), "0", pc.binary_join_element_wise(integers, "0" * -scale, ""))
    digits = pc.ascii_lpad(pc.ascii_ltrim(integers, "-"), scale + 1, "0")
    sign = pc.if_else(pc.starts_with(integers, "-"), "-", "")
    return pc.binary_join_element_wise(sign, pc.binary_replace_slice(digits, -scale, -scale, "."), "")


def _from_big_endian(unscaled: pa.Array, kind: pa.DataType) -> pa.Array:
    unscaled = unscaled.cast(pa.binary())
    sizes = pc.binary_length(unscaled).fill_null(0).to_numpy()
    if not (longest := sizes.max(initial=0)):
        if unscaled.null_count < len(unscaled):
            raise DecodeError("a decimal has no bytes")
        return pa.nulls(len(unscaled), kind)
    if longest > kind.byte_width:
        raise DecodeError(f"a number is too large for {kind}")
    _, offsets, data = unscaled.buffers()
    starts, raw = np.frombuffer(offsets, np.int32)[unscaled.offset :][: len(sizes)], np.frombuffer(data, np.uint8)
    little = np.empty((len(sizes), kind.byte_width), np.uint8)
    little[:] = np.where((sizes > 0) & (raw.take(starts, mode="clip") > 127), 255, 0)[:, None]
    for place in range(longest):
        little[:, place] = np.where(place < sizes, raw.take(starts + sizes - 1 - place, mode="clip"), little[:, place])
    values = pa.Array.from_buffers(kind, len(sizes), [None, pa.py_buffer(little)])
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        raise DecodeError(f"a number is too large for {kind}") from None
    return pc.if_else(unscaled.is_null(), None, values) if unscaled.null_count else values
