"""This module converts plain values on the wire to the logical types of Avro, Kafka Connect and Debezium."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions
from lakewright.schema.cast import as_pairs, null_mask, offsets_of, plain_values
from lakewright.schema.times import INSTANT
from lakewright.schema.types import MAX_DECIMAL_DIGITS
from lakewright.sources.codecs.messages import DecodeError, grouped, reason_for

WALL_CLOCK = pa.timestamp("us")

# PostgreSQL's infinities become the ends of the years 1 to 9999, which every reader can show.
_FIRST_DAY, _LAST_DAY, _DAY = -719_162, 2_932_896, 86_400_000_000
_INFINITE_DAYS, INFINITE_TICKS = 2_146_000_000, 9_223_372_036_000_000_000
_LARGEST_SCALE = 1_000  # that PostgreSQL lets a column declare
_CYCLE_YEARS, _CYCLE_DAYS = 400, 146_097
_WIDEST = 31  # bytes that always fit in Arrow's 76 digits
_MOST_BYTES, _MOST_PLACES = 2**16, 2**17  # above what PostgreSQL's numeric holds


@dataclass(frozen=True, slots=True)
class WireType:
    """This is a type of a message's schema. `plain` is in Connect's words, and `name` is the logical type, if any."""

    plain: str
    name: str = ""
    scale: int = 0
    precision: int = MAX_DECIMAL_DIGITS
    fields: Mapping[str, "WireType"] = field(default_factory=dict)
    item: "WireType | None" = None
    filled: frozenset[str] = frozenset()  # the fields that have a default, or cannot be null


def to_logical(values: pa.Array, kind: WireType) -> pa.Array:
    """Convert the values, or raise ValueError for one that means nothing. Every field of the result is nullable."""
    values = plain_values(values)
    if kind.name in ("decimal", "org.apache.kafka.connect.data.Decimal") and kind.plain == "bytes":
        if 0 <= kind.scale <= kind.precision <= MAX_DECIMAL_DIGITS:
            return to_decimal(values.cast(pa.binary()), kind.precision, kind.scale)
        digits = to_digits(values.cast(pa.binary()), np.full(len(values), kind.scale))
        # Debezium takes PostgreSQL's negative scale for a huge one.
        return pc.replace_substring_regex(digits, r"\.0+$", "") if kind.scale > _LARGEST_SCALE else digits
    if kind.name == "io.debezium.data.VariableScaleDecimal" and set(kind.fields) == {"scale", "value"}:
        parts = fields_of(values, kind)
        return to_digits(parts["value"], parts["scale"].fill_null(0).to_numpy())
    if convert := _CONVERSIONS.get((kind.plain, kind.name)):
        return convert(values)
    if kind.plain == "union":
        return _union_as_struct(values, kind)
    if kind.plain == "struct":
        return as_struct(values, fields_of(values, kind), lambda name, child: to_logical(child, kind.fields[name]))
    if kind.item and kind.plain == "array":
        items = to_logical(values.flatten(), kind.item)
        return pa.ListArray.from_arrays(offsets_of(values), items, mask=null_mask(values))
    if kind.item:
        keys, items = (pairs := as_pairs(values)).flatten().flatten()
        return pa.MapArray.from_arrays(offsets_of(pairs), keys, to_logical(items, kind.item), mask=null_mask(values))
    return values.cast(pa.binary()) if kind.plain == "bytes" else values


def fields_of(values: pa.StructArray, kind: WireType) -> dict[str, pa.Array]:
    return dict(zip(kind.fields, values.flatten(), strict=True))


def as_struct(parent: pa.Array, fields: dict[str, pa.Array], convert: Callable[[str, pa.Array], pa.Array]) -> pa.Array:
    """Convert each field, and join them in a struct that is null where `parent` is."""
    if not (children := convert_columns(fields, convert)):
        return pa.nulls(len(parent))
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=null_mask(parent))


def convert_columns(columns: dict[str, pa.Array], convert: Callable[[str, pa.Array], pa.Array]) -> dict[str, pa.Array]:
    """Call `convert` with each column's name and values. An error says which column it is about."""
    converted = {}
    for name, values in columns.items():
        try:
            converted[name] = convert(name, values)
        except (ValueError, pa.ArrowNotImplementedError) as error:
            raise DecodeError(f"column {name!r:.80}: {reason_for(error)}") from None
    return converted


def _union_as_struct(values: pa.UnionArray, kind: WireType) -> pa.Array:
    """A union of several types is a struct with a field for each, as in Spark."""
    codes, offsets = values.type_codes.to_numpy(), values.offsets.to_numpy()
    children, is_null = [], np.zeros(len(values), np.bool_)
    for number, inner in enumerate(kind.fields.values()):
        if inner.plain == "null":
            is_null = codes == number
        else:
            children.append(to_logical(values.field(number), inner).take(pa.array(offsets, mask=codes != number)))
    names = [f"member{number}" for number in range(len(children))]
    return pa.StructArray.from_arrays(children, names, mask=pa.array(is_null))


def dates(days: pa.Array) -> pa.Array:
    return _clamp_infinities(days, _INFINITE_DAYS, _FIRST_DAY, _LAST_DAY, days).cast(pa.int32()).cast(pa.date32())


def timestamps(per_second: int, kind: pa.DataType, ticks: pa.Array) -> pa.Array:
    finite = pc.if_else(pc.and_(pc.less(ticks, INFINITE_TICKS), pc.greater(ticks, -INFINITE_TICKS)), ticks, 0)
    micros = _micros(finite, per_second)
    return _clamp_infinities(ticks, INFINITE_TICKS, _FIRST_DAY * _DAY, (_LAST_DAY + 1) * _DAY - 1, micros).cast(kind)


def instants(texts: pa.Array) -> pa.Array:
    for word, time in (("infinity", "9999-12-31T23:59:59.999999Z"), ("-infinity", "0001-01-01T00:00:00Z")):
        if (is_infinite := pc.equal(texts, word)).true_count:
            texts = pc.if_else(is_infinite, time, texts)
    if not pc.or_(pc.starts_with(texts, "+"), pc.starts_with(texts, "-")).true_count:
        return texts.cast(INSTANT)
    # Arrow reads only years of four digits, but the calendar repeats.
    year, rest = pc.extract_regex(texts, r"^\+?(?P<year>-?\d{4,6})(?P<rest>-.*)$").flatten()
    if year.null_count > texts.null_count:
        raise DecodeError("a value is no time")
    cycles, years = np.divmod(year.cast(pa.int64()).fill_null(0).to_numpy() - 2000, _CYCLE_YEARS)
    near = pc.binary_join_element_wise(pa.array(years + 2000).cast(rest.type), rest, pa.scalar("", rest.type))
    shift = pc.multiply_checked(cycles, _CYCLE_DAYS * _DAY)
    return pc.add_checked(near.cast(INSTANT).cast(pa.int64()), shift).cast(INSTANT)


def _clamp_infinities(values: pa.Array, infinite: int, first: int, last: int, otherwise: pa.Array) -> pa.Array:
    early = pc.if_else(pc.less_equal(values, -infinite), first, otherwise)
    return pc.if_else(pc.greater_equal(values, infinite), last, early)


def _micros(ticks: pa.Array, per_second: int) -> pa.Array:
    if per_second <= 10**6:
        return pc.multiply_checked(ticks.cast(pa.int64()), 10**6 // per_second)
    return ticks.cast(pa.duration("ns")).cast(pa.duration("us")).cast(pa.int64())  # refuses to round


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
    if not (groups := list(grouped(scales))):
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


_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
_MILLISECONDS_OF_A_DAY = ("time-millis", f"{_CONNECT}Time", f"{_DEBEZIUM}Time")
_UNITS = {"millis": 10**3, "micros": 10**6, "nanos": 10**9}
_CONVERSIONS: dict[tuple[str, str], Callable[[pa.Array], pa.Array]] = {
    **{("int32", name): dates for name in ("date", f"{_CONNECT}Date", f"{_DEBEZIUM}Date")},
    # Hudi has no time of day, so that is a count of microseconds.
    **{("int32", name): partial(_micros, per_second=10**3) for name in _MILLISECONDS_OF_A_DAY},
    ("int64", f"{_DEBEZIUM}NanoTime"): partial(_micros, per_second=10**9),
    **{("int64", f"timestamp-{unit}"): partial(timestamps, ticks, INSTANT) for unit, ticks in _UNITS.items()},
    **{("int64", f"local-timestamp-{unit}"): partial(timestamps, ticks, WALL_CLOCK) for unit, ticks in _UNITS.items()},
    **{("int64", f"{owner}Timestamp"): partial(timestamps, 10**3, WALL_CLOCK) for owner in (_CONNECT, _DEBEZIUM)},
    ("int64", f"{_DEBEZIUM}MicroTimestamp"): partial(timestamps, 10**6, WALL_CLOCK),
    ("int64", f"{_DEBEZIUM}NanoTimestamp"): partial(timestamps, 10**9, WALL_CLOCK),
    ("fixed", "uuid"): lambda values: values.cast(pa.binary(16)).cast(pa.uuid()),
    ("string", f"{_DEBEZIUM}ZonedTimestamp"): instants,
    ("string", f"{_DEBEZIUM}IsoTimestamp"): lambda texts: instants(texts).cast(WALL_CLOCK),
    ("string", f"{_DEBEZIUM}IsoDate"): lambda texts: pc.ascii_rtrim(texts, "Z").cast(pa.date32()),
}
