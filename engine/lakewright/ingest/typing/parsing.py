"""This module parses text into a column's type. A value is stored exactly or refused, never rounded.

A time with no zone is in UTC, so every spelling of one instant gives one value.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.column_types import type_name
from lakewright.errors import AmbiguityError, ConfigError, DataError
from lakewright.execution.sql import Workspace, cause, literal
from lakewright.ingest.quarantine.bad_rows import DoubtfulValueError
from lakewright.schema import cast
from lakewright.schema.cast import significant_digits
from lakewright.schema.names import fold
from lakewright.schema.times import INSTANT, from_year_first

# In a column that is not text, these mean that there is no value.
NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "Null", "None", "\\N")
_TRUE = ("true", "t", "yes", "y", "1")
_FALSE = ("false", "f", "no", "n", "0")
BOOLEAN_WORDS = (*_TRUE, *_FALSE)
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"
_NOT_FINITE = r"(?i)^[-+]?(nan|inf|infinity)$"
# A number is never printed as a postcode, a telephone number or a part's code such as 12E3 is.
_CODE = r"^(-?0\d|\+[\d.]|-?\d\d+[eE])"
# pandas writes 1.0 for 1, and R writes 1e+05 for 100000.
WHOLE_NUMBER = r"^-?(\d+([.,]0+)?|\d([.,]\d+)?e\+\d\d)$"
THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}$"
_GROUPED_BY_POINTS = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"
POINT_REMEDY = "Set the source's `decimal_separator` to ',' if a point parts thousands, or to '.' if it does not"
_OFFSET = r":\d\d(?:[.,]\d+)? ?[-+](?:0[1-9]|1\d|00:?[1-5]\d)"
NUMBER_WITH_COMMA = r"^[-+]?(\d+,\d+|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)$"
COMMA_REMEDY = "For a decimal comma set `decimal_separator: ','`; remove commas between thousands in a `transform`"
# A day and a month that are both numbers, in an order that the text does not tell.
DAY_OR_MONTH_FIRST = r"^(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d\d)(?:[ T,]+\d{1,2}:\d\d.*)?$"

_NAMED_MONTH = r"^(\d{1,2}[ -][A-Za-z]{3,9}[ -]|[A-Za-z]{3,9} \d{1,2},? )\d{4}"
_NAMED_MONTH_FORMATS = [
    day + clock
    for day in ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


class BadValueError(Exception):
    """Some of `texts` do not fit `target`. Which, and why, is left open, as most callers only test whether all do."""

    def __init__(self, texts: pa.Array, target: pa.DataType) -> None:
        self.texts, self.target = texts, target


@dataclass(frozen=True, slots=True)
class ColumnParser:
    """This parses one column. A `declared` type is the user's word that `007` is 7, or that a float is near enough."""

    workspace: Workspace
    declared: bool = False
    time_format: str | None = None
    null_values: tuple[str, ...] = ()
    decimal_separator: str | None = None
    delimiter: str = ""  # of the CSV file that the text is from
    null_words: tuple[str, ...] = NULL_WORDS
    is_exact: bool = False  # an integer or a boolean must be spelt as it is printed, with no space around it

    @property
    def may_group_thousands(self) -> bool:
        """Tell whether nothing says what the point in `2.000` means."""
        return bool(self.delimiter) and self.decimal_separator is None

    def problems(self, values: pa.Array, target: pa.DataType, most: int) -> dict[int, DataError]:
        """Say why rows do not fit, by index. Stop after `most` different values."""
        if pa.types.is_nested(values.type):
            return dict(islice(self._find_misfits(values, target, 0), most))
        distinct = values.dictionary_encode()
        found = dict(islice(self._find_misfits(distinct.dictionary, target, 0), most))
        rows = pc.indices_nonzero(pc.is_in(distinct.indices, pa.array(list(found), pa.int32())))
        return dict(zip(rows.to_pylist(), map(found.__getitem__, distinct.indices.take(rows).to_pylist()), strict=True))

    def _find_misfits(self, values: pa.Array, target: pa.DataType, start: int) -> Iterator[tuple[int, DataError]]:
        if len(values) == 1:
            try:
                self.parse(values, target)
            except BadValueError as error:
                yield start, self._problem(self._first_misfit(error.texts, error.target), error.target)
        elif not self.holds(values, target):
            middle = len(values) // 2
            yield from self._find_misfits(values[:middle], target, start)
            yield from self._find_misfits(values[middle:], target, start + middle)

    def holds(self, values: pa.Array, target: pa.DataType) -> bool:
        try:
            self.parse(values[:16], target)
            self.parse(values, target)
        except BadValueError:
            return False
        return True

    def present(self, text: pa.Array) -> pa.Array:
        """Return the values as a column that is not text sees them."""
        text = self._without_declared_nulls(text)
        text = text if self.is_exact else pc.utf8_trim_whitespace(text)
        return pc.if_else(pc.is_in(text, pa.array(self.null_words, pa.string())), None, text)

    def is_null_word(self, text: pa.Array) -> pa.Array:
        """Tell which values are null only by custom: they are neither empty, nor listed in `null_values`."""
        words = pa.array([word for word in self.null_words if word], pa.string())
        return pc.is_in(pc.utf8_trim_whitespace(self._without_declared_nulls(text)), words)

    def ungrouped(self, text: pa.Array) -> pa.Array:
        """Beside a decimal comma, the points in a CSV file's `1.234.567,5` only part thousands."""
        if not (self.decimal_separator == "," and self.delimiter and pc.match_substring(text, ".").true_count):
            return text
        return pc.if_else(pc.match_substring_regex(text, _GROUPED_BY_POINTS), pc.replace_substring(text, ".", ""), text)

    def has_text(self, values: pa.Array) -> bool:
        """Tell whether a text column would hold anything but nulls."""
        values = self._without_declared_nulls(values) if is_text(values.type) else values
        return bool(values.null_count < len(values))

    def fits(self, present: pa.Array, target: pa.DataType) -> bool:
        try:
            self._scalars(present[:16], target)  # most types fail at once, and failing on many values is slow
            self._scalars(present, target)
        except ValueError:
            return False
        return True

    def _without_declared_nulls(self, text: pa.Array) -> pa.Array:
        return pc.if_else(pc.is_in(text, pa.array(self.null_values)), None, text) if self.null_values else text

    def parse(self, values: pa.Array, target: pa.DataType) -> pa.Array:
        """Parse the text in `values`, at any depth. What is not text is left as it is."""
        given = values.type
        if pa.types.is_null(target) and values.null_count == len(values):
            return pa.nulls(len(values))
        if pa.types.is_struct(given) and pa.types.is_struct(target):
            types = {fold(field.name): field.type for field in target}
            children = map(self.parse, values.flatten(), (types.get(fold(field.name), field.type) for field in given))
            return pa.StructArray.from_arrays(list(children), given.names, mask=values.is_null())
        if pa.types.is_map(given) and pa.types.is_map(target):
            values = pa.concat_arrays([values])  # drops what lies outside a slice
            items = self.parse(values.items, target.item_type)
            return pa.MapArray.from_arrays(values.offsets, values.keys, items, mask=values.is_null())
        if pa.types.is_list(given) and pa.types.is_list(target):
            values = pa.concat_arrays([values])
            items = self.parse(values.values, target.value_type)
            return pa.ListArray.from_arrays(values.offsets, items, mask=values.is_null())
        if not is_text(given):
            return values
        if is_text(target):
            return self._without_declared_nulls(values)
        present = self.present(values.cast(pa.string()))
        try:
            return self._scalars(present, target)
        except ValueError:
            raise BadValueError(present, target) from None

    def _first_misfit(self, text: pa.Array, target: pa.DataType) -> str:
        while len(text) > 1:
            half = text[: len(text) // 2]
            text = text[len(half) :] if self.fits(half, target) else half
        return str(text[0].as_py())

    def _scalars(self, text: pa.Array, target: pa.DataType) -> pa.Array:
        """Raise ValueError, as Arrow's casts do, if any value does not fit."""
        if text.null_count == len(text):
            return pa.nulls(len(text), target)
        if pa.types.is_boolean(target):
            words = pc.index_in(pc.utf8_lower(text), pa.array(BOOLEAN_WORDS))
            _require(pc.equal(words.is_null(), text.is_null()))
            if self.is_exact:
                _require(pc.greater_equal(pc.binary_length(text), len("true")))
            return pc.less(words, len(_TRUE))
        if cast.is_number(target):
            return self._numbers(text, target)
        if pa.types.is_timestamp(target):
            if not target.tz and not self.time_format:  # the column would show another hour, and not say so
                _forbid(pc.match_substring_regex(text, _OFFSET))
            return _parse_instants(text, self.time_format, self.workspace).cast(target)
        if pa.types.is_date(target):
            instants = self._scalars(text, pa.timestamp("us"))
            _require(pc.equal(pc.floor_temporal(instants, unit="day"), instants))
            return instants.cast(target)
        if pa.types.is_nested(target):
            _require(pc.match_substring_regex(text, r"^\{\s*\}$"))  # JSON that only ever held an empty object here
            empty: object = {} if pa.types.is_struct(target) else []
            return pc.if_else(text.is_null(), pa.scalar(None, target), pa.scalar(empty, target))
        raise ValueError("no spelling as text")

    def _numbers(self, text: pa.Array, target: pa.DataType) -> pa.Array:
        is_integer = pa.types.is_integer(target)
        if self.decimal_separator == ",":
            text = self.ungrouped(text)
            _forbid(pc.match_substring(text, "."))
            text = pc.replace_substring(text, ",", ".")
        if not self.declared:
            _forbid(pc.match_substring_regex(text, r"^-?0\d" if is_integer else _CODE))
        if is_integer and self.is_exact:
            _forbid(pc.equal(text, "-0"))
        if is_integer and pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))).as_py():
            return text.cast(target)
        if is_integer and self.is_exact:
            raise ValueError("not as an integer is printed")
        if is_integer and self.may_group_thousands:
            _forbid(pc.match_substring_regex(text, THOUSANDS))
        if is_integer and not self.declared:
            _require(pc.match_substring_regex(text, WHOLE_NUMBER))
        is_number = pc.match_substring_regex(text, _NUMBER)
        if pa.types.is_floating(target):
            _require(pc.match_substring_regex(text.filter(pc.invert(is_number)), _NOT_FINITE))
            floats = text.cast(target)
            _forbid(pc.and_(is_number, pc.is_inf(floats)))
            if not self.declared:
                _require_same_digits(text, floats)
            return floats
        _require(is_number)
        # Arrow's parser wraps round on overflow, so it gets only what is in range, and the widest type.
        scale = target.scale if pa.types.is_decimal(target) else 0
        _require(pc.less(pc.abs(text.cast(pa.float64())), 1e39))
        _require(pc.less_equal(pc.binary_length(text), 76))
        _forbid(pc.match_substring_regex(text, r"[eE][-+]?([4-9]\d|[1-9]\d\d)$"))
        return text.cast(pa.decimal256(76, scale)).cast(target)

    def _problem(self, value: str, target: pa.DataType) -> DataError:
        ambiguity = None
        if pa.types.is_temporal(target):
            ambiguity = None if self.time_format else possible_formats(value)
        elif re.match(NUMBER_WITH_COMMA, value) and not (pa.types.is_nested(target) or pa.types.is_binary(target)):
            ambiguity = f"is not a plain {type_name(target)}. {COMMA_REMEDY}"
        elif pa.types.is_integer(target) and self.may_group_thousands and re.match(THOUSANDS, value):
            ambiguity = f"has two readings, with a fraction or with thousands. {POINT_REMEDY}"
        shown = f"{value!r:.80}"
        if ambiguity:
            return AmbiguityError(f"the value {ambiguity}", values=shown)
        if not (self.declared or pa.types.is_temporal(target)) and self._lenient().holds(pa.array([value]), target):
            remedy = "Declare that type under `columns` to allow it, or string"
            error = DoubtfulValueError if pa.types.is_integer(target) else DataError
            return error(f"the value would not read back the same as {type_name(target)}. {remedy}", values=shown)
        return DataError(f"the value {self._misfit(value, target)}", values=shown)

    def _misfit(self, value: str, target: pa.DataType) -> str:
        wanted = type_name(target)
        if pa.types.is_temporal(target) and self.time_format:
            return f"is not a {wanted} in the format {self.time_format!r}"
        if pa.types.is_temporal(target) and target != INSTANT and re.search(_OFFSET, value):
            return f"has a zone, which a {wanted} cannot keep. Convert it in a `transform`"
        if pa.types.is_temporal(target):
            remedy = "For another spelling, or an epoch number, set the source's `time_formats`"
            return f"is not a {wanted} such as 2026-03-01T10:00:00Z, to the microsecond at most. {remedy}"
        if pa.types.is_nested(target) or pa.types.is_binary(target):
            return f"is text, and the column is {wanted}. Convert it in a `transform`"
        own = next((kind for kind in (pa.int64(), pa.float64()) if self.fits(pa.array([value]), kind)), pa.string())
        remedy = "Correct the file, or see `columns` and `transform`"
        return f"does not fit the column's type, {wanted}: it reads as {type_name(own)}. {remedy}"

    def _lenient(self) -> "ColumnParser":
        return replace(self, declared=True, null_words=NULL_WORDS, is_exact=False)


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _require(condition: pa.Array) -> None:
    if not pc.all(condition, min_count=0).as_py():
        raise ValueError("a value does not fit")


def _forbid(condition: pa.Array) -> None:
    _require(pc.invert(condition))


def _require_same_digits(text: pa.Array, floats: pa.Array) -> None:
    """A float holds any 15 digits (6 for float32), and longer ones only if they are its own."""
    safe = 15 if floats.type == pa.float64() else 6
    long = pc.or_(pc.greater(pc.binary_length(text), safe), pc.match_substring(text, "e", ignore_case=True))
    _require(pc.equal(significant_digits(text.filter(long)), significant_digits(floats.filter(long).cast(pa.string()))))


def _parse_instants(text: pa.Array, time_format: str | None, workspace: Workspace) -> pa.Array:
    """Raise ValueError if any value is not a time, or is finer than a microsecond."""
    if time_format and time_format.startswith("epoch_"):
        return _from_epoch(text, time_format.removeprefix("epoch_"))
    if time_format:
        return _strptime(text, [time_format], workspace)
    # A failing cast is slow, so one value says which to try.
    for arrow_type in (INSTANT, pa.timestamp("us")):
        with contextlib.suppress(pa.ArrowInvalid):
            text.drop_null()[:1].cast(arrow_type)
            return text.cast(arrow_type).cast(INSTANT)
    named = pc.match_substring_regex(text, _NAMED_MONTH)
    instants = from_year_first(pc.if_else(named, None, text))
    if pc.any(named).as_py():
        return pc.coalesce(instants, _strptime(pc.if_else(named, text, None), _NAMED_MONTH_FORMATS, workspace))
    return instants


def has_clock(time_format: str) -> bool:
    return bool(re.search(r"^epoch_|%-?[HIMSTXc]", time_format))


def possible_formats(value: str) -> str | None:
    """Say which `time_formats` entries could read a date such as 01/03/2026, or return None if none could."""
    if not (found := re.match(DAY_OR_MONTH_FIRST, value.strip())):
        return None
    first, separator, second, year = int(found[1]), found[2], int(found[3]), found[4]
    rest = "%Y" if len(year) == 4 else "%y"
    rest += {0: "", 1: " %H:%M"}.get(value.count(":"), " %H:%M:%S")
    orders = (("day", first, second, ("%d", "%m")), ("month", second, first, ("%m", "%d")))
    options = [
        f"its {leader} first ('{separator.join([*order, rest])}')"
        for leader, day, month, order in orders
        if 1 <= month <= 12 and 1 <= day <= 31
    ]
    remedy = "Give the column's format under the source's `time_formats`"
    return f"may have {' or '.join(options)}. {remedy}" if options else None


def _from_epoch(text: pa.Array, unit: str) -> pa.Array:
    _require(pc.match_substring_regex(text, r"^-?\d{1,19}(\.\d{1,6}0*)?$"))
    microseconds = {"s": "1000000", "ms": "1000", "us": "1", "ns": "0.001"}[unit]
    scaled = pc.multiply(text.cast(pa.decimal128(25, 6)), pa.scalar(microseconds).cast(pa.decimal128(10, 3)))
    numbers = scaled.cast(pa.int64())
    _require(pc.less(pc.abs(numbers), 253_402_300_800 * 10**6))  # after the year 9999, the unit is wrong
    return numbers.cast(INSTANT)


def _strptime(text: pa.Array, formats: list[str], workspace: Workspace) -> pa.Array:
    """Parse by DuckDB, as Arrow's strptime has no %f, and turns 30 February into March."""
    with workspace.connect() as connection:
        connection.register("given", pa.table({"text": text}))
        query = f"SELECT try_strptime(text, [{', '.join(map(literal, formats))}])::TIMESTAMPTZ FROM given"
        try:
            instants = connection.sql(query).to_arrow_table().column(0).combine_chunks()
        except duckdb.Error as error:
            raise ConfigError(f"An entry of `time_formats` is not a strptime format: {cause(error)}") from error
    if instants.null_count > text.null_count:
        raise ValueError("not in the format")
    return instants
