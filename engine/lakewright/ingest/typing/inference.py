"""This infers each column's type, the narrowest that holds every value exactly, from all the parts of a batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import AmbiguityError, InputError
from lakewright.ingest.typing import parsing
from lakewright.ingest.typing.numbers import NumberSpellings
from lakewright.ingest.typing.parsing import COMMA_REMEDY, DAY_OR_MONTH_FIRST, NUMBER_WITH_COMMA, ColumnParser
from lakewright.schema.cast import is_number
from lakewright.schema.names import fold
from lakewright.schema.times import INSTANT
from lakewright.sources.rows import QUOTED

EXACT_DECIMAL = pa.decimal128(38, 18)

_NOT_FINITE = "nan|NaN|NAN|inf|Inf|INF|infinity|Infinity"  # but not the name Nan
# The parser takes more spellings than should suggest a type: `1` is a fine boolean, but no sign of one.
_PATTERNS = {
    pa.bool_(): r"(?i)^(true|false)$",
    pa.int64(): r"^-?\d+$",
    pa.float64(): rf"^(-?\d{{1,18}}|-?\d*[.,]\d+|-?\d([.,]\d+)?[eE][-+]?\d+|[-+]?({_NOT_FINITE}))$",
    EXACT_DECIMAL: r"^-?(\d{1,18}|\d*[.,]\d+)$",
    pa.date32(): r"^[^:T]*$",
    INSTANT: "",
}
# Keys and partitions become text, so a fraction among them is kept as it is spelt.
_KEY_PATTERNS = {
    kind: parsing.WHOLE_NUMBER if kind == pa.int64() else pattern
    for kind, pattern in _PATTERNS.items()
    if kind == pa.int64() or not is_number(kind)
}
_VERSION = r"^\d{4}\.(\d\.\d+|\d+\.\d)$"  # 2026.3.1 would read as a date
_NUMBER_OR_TIME = r"^([-+]?\d+(\.\d+)?([eE][-+]?\d+)?$|\d{4}-\d\d-\d\d)"
# With more different words than this among its numbers, a column is one of codes.
_MOST_OUTLIERS = 3


class TypeInferrer:
    """This infers the type of one column, or of one field of a nested column, from any number of batches."""

    def __init__(self, parser: ColumnParser, *, is_key: bool = False, is_nested: bool = False) -> None:
        self._parser, self._is_nested = parser, is_nested
        self._rows_seen = self.value_count = 0
        self._patterns = _KEY_PATTERNS if is_key else _PATTERNS
        self._candidates = list(self._patterns)
        self._numbers = NumberSpellings(parser, is_key)
        self._nested_type: pa.DataType = pa.null()
        self._children: dict[str, tuple[str, TypeInferrer]] = {}
        self._has_words = self._has_text = False
        self._ambiguous_value: str | None = None
        self._outliers: dict[str, int] = {}  # the values that are no number or time, and how often each occurs
        self._first_outlier = ""  # where it is

    def observe(self, values: pa.Array, field: pa.Field) -> None:
        if pa.types.is_nested(field.type):
            self._nested_type = field.type
            for inner, inner_values in children_of(values, field.type):
                child = TypeInferrer(self._parser, is_nested=True)
                self._children.setdefault(fold(inner.name), (inner.name, child))[1].observe(inner_values, inner)
            return
        self._rows_seen += len(values)
        self._has_text = self._has_text or self._parser.has_text(values)
        if not self._candidates and self._has_words and len(self._outliers) > _MOST_OUTLIERS:
            return
        distinct, counts = pc.value_counts(values).flatten()
        present = self._parser.present(distinct)
        distinct, counts, present = (each.filter(present.is_valid()) for each in (distinct, counts, present))
        if not len(present):
            return
        self.value_count += pc.sum(counts).as_py()
        self._candidates = [
            candidate
            for candidate in self._candidates
            if (field.metadata != QUOTED or pa.types.is_temporal(candidate))
            and pc.all(pc.match_substring_regex(self._parser.ungrouped(present), self._patterns[candidate])).as_py()
            and not (pa.types.is_temporal(candidate) and self._are_versions(present))
            and self._parser.fits(present, candidate)
        ]
        if self._candidates and is_number(self._candidates[0]):
            self._numbers.observe(distinct, present, self._candidates[0])
        if not self._candidates:
            self._note_outliers(present, counts, quoted=field.metadata == QUOTED)
        if self._outliers and not self._first_outlier:
            index = pc.index(self._parser.present(values), min(self._outliers)).as_py()
            self._first_outlier = (
                "all" if self._is_nested else f"that of row {self._rows_seen - len(values) + index + 1}"
            )
        if not self._candidates and not self._has_words:
            ambiguous = f"{DAY_OR_MONTH_FIRST}|{NUMBER_WITH_COMMA}"
            self._has_words = not pc.all(pc.match_substring_regex(present, f"{ambiguous}|{_NUMBER_OR_TIME}")).as_py()
            if not self._ambiguous_value and len(found := present.filter(pc.match_substring_regex(present, ambiguous))):
                self._ambiguous_value = found[0].as_py()

    def _are_versions(self, present: pa.Array) -> bool:
        return not self._parser.time_format and bool(pc.match_substring_regex(present, _VERSION).true_count)

    def _note_outliers(self, present: pa.Array, counts: pa.Array, quoted: bool) -> None:
        is_outlier = pc.or_(pc.invert(pc.match_substring_regex(present, _NUMBER_OR_TIME)), quoted)
        for position in pc.indices_nonzero(is_outlier)[: _MOST_OUTLIERS + 1].to_pylist():
            value = present[position].as_py()
            self._outliers[value] = self._outliers.get(value, 0) + counts[position].as_py()

    def type(self, keep_text: bool) -> pa.DataType:
        """Return the type, which is null if there is nothing to go by. With `keep_text`, only `NA` means text."""
        if not self._children and self.value_count:
            kind = next(iter(self._candidates), pa.string())
            return pa.string() if is_number(kind) and self._numbers.need_text else kind
        if not self._children:
            return pa.string() if keep_text and self._has_text else pa.null()
        fields = [pa.field(name, inferrer.type(keep_text)) for name, inferrer in self._children.values()]
        if pa.types.is_struct(self._nested_type):
            return pa.struct(fields)
        return pa.map_(pa.string(), fields[0].type) if pa.types.is_map(self._nested_type) else pa.list_(fields[0].type)

    @property
    def ambiguity(self) -> str | None:
        """Say why the column may not be text: it holds dates or numbers with two readings, or a few stray words."""
        if self._candidates and self._numbers.have_two_readings:
            return f"a number has two readings, with a fraction or with thousands. {parsing.POINT_REMEDY}"
        are_few = 0 < len(self._outliers) <= _MOST_OUTLIERS and 2 * sum(self._outliers.values()) < self.value_count
        if self._has_words and are_few:
            remedy = "Correct the file, list the value in `null_values`, or deal with it in a `transform`"
            return f"most values are numbers or times, but not {self._first_outlier}. {remedy}"
        if self._has_words or self._ambiguous_value is None:
            return None
        if "," in self._ambiguous_value and ":" not in self._ambiguous_value:
            return f"a number has a comma. {COMMA_REMEDY}"
        return f"a date {formats}" if (formats := parsing.possible_formats(self._ambiguous_value)) else None


def common_type(first: pa.DataType, other: pa.DataType, or_text: bool = True) -> pa.DataType:
    """Return a type for the values of both. Where there is none, return text if `or_text`, else `first`."""
    if pa.types.is_null(first) or pa.types.is_null(other) or first == other:
        return other if pa.types.is_null(first) else first
    if pa.types.is_struct(first) and pa.types.is_struct(other):
        fields = {fold(field.name): field for field in first}
        for field in other:
            seen = fields.setdefault(fold(field.name), field)
            fields[fold(field.name)] = pa.field(seen.name, common_type(seen.type, field.type, or_text))
        return pa.struct(fields.values())
    if pa.types.is_map(first) and pa.types.is_map(other):
        return pa.map_(first.key_type, common_type(first.item_type, other.item_type, or_text))
    if pa.types.is_list(first) and pa.types.is_list(other):
        return pa.list_(common_type(first.value_type, other.value_type, or_text))
    for ladder in ([pa.int64(), pa.float64(), EXACT_DECIMAL], [pa.date32(), INSTANT]):
        if first in ladder and other in ladder:
            return max(first, other, key=ladder.index)
    try:
        both = [pa.schema({"column": first}), pa.schema({"column": other})]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string() if or_text else first


def fill_null_types(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return `kind`, with the type that `other` has at each place where it has none."""
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        others = {fold(field.name): field.type for field in other}
        types = (fill_null_types(field.type, others.get(fold(field.name), pa.null())) for field in kind)
        return pa.struct(map(pa.Field.with_type, kind, types))
    if pa.types.is_map(kind) and pa.types.is_map(other):
        return pa.map_(kind.key_field, kind.item_field.with_type(fill_null_types(kind.item_type, other.item_type)))
    if pa.types.is_list(kind) and pa.types.is_list(other):
        return pa.list_(kind.value_field.with_type(fill_null_types(kind.value_type, other.value_type)))
    return other if pa.types.is_null(kind) else kind


def children_of(values: pa.Array, shape: pa.DataType) -> list[tuple[pa.Field, pa.Array]]:
    if pa.types.is_struct(shape):
        return list(zip(shape, values.flatten(), strict=True))
    return [(shape.item_field, values.items) if pa.types.is_map(shape) else (shape.value_field, values.flatten())]


class SchemaOutgrownError(Exception):
    """The rows need more columns, or wider ones. Read the batch again from its start, with `schema`."""

    def __init__(self, schema: pa.Schema) -> None:
        super().__init__(schema)
        self.schema = schema


@dataclass(frozen=True, slots=True)
class InferredSchema:
    """This holds the columns that a source brings. One that holds no value yet has the null type."""

    schema: pa.Schema
    has_rows: bool
    from_text: bool  # the types were inferred from text
    ambiguities: dict[str, str]  # by column: why it may not be the text that it was taken for
    errors: tuple[InputError, ...]  # of the inputs that could not be read, and were left out
    texts: dict[str, pa.DataType]  # by column: its type, were `NA` and its like taken for text
    is_complete: bool  # no column can be missing only because it is null, as in JSON

    def with_text_fallback(self, name: str, kind: pa.DataType) -> pa.DataType:
        """A place that has held only `NA` cannot wait for a value: that may be one, and would be lost."""
        return fill_null_types(kind, self.texts.get(name, pa.null()))

    def refuse_ambiguous(self, name: str, kind: pa.DataType) -> None:
        if kind == pa.string() and name in self.ambiguities:
            remedy = "To keep it as text, declare it as a string under `columns`."
            raise AmbiguityError(f"{self.ambiguities[name]}. {remedy}")


@dataclass(frozen=True, slots=True)
class Sample:
    """This holds what one part says of its columns. `texts` and `ambiguities` are as in `InferredSchema`."""

    fields: list[pa.Field]
    is_text: bool
    has_rows: bool  # or an earlier part has
    texts: dict[str, pa.DataType]
    ambiguities: dict[str, str]
    orders_by_text: dict[str, str]  # an ambiguity that any other outweighs
    is_complete: bool


def merge_samples(samples: Iterable[Sample | InputError]) -> InferredSchema:
    """Merge the samples in the order of their parts. A part that could not be read has its error instead."""
    texts: dict[str, pa.DataType] = {}
    columns: dict[str, pa.Field] = {}
    ambiguities: dict[str, str] = {}
    as_text: dict[str, str] = {}
    errors, has_rows, from_text, is_complete = [], False, False, True
    for sample in samples:
        if isinstance(sample, InputError):
            errors.append(sample)
            continue
        has_rows, from_text = has_rows or sample.has_rows, from_text or sample.is_text
        is_complete = is_complete and sample.is_complete
        for field in sample.fields:
            seen = columns.setdefault(fold(field.name), field)
            columns[fold(field.name)] = seen.with_type(common_type(seen.type, field.type, or_text=sample.is_text))
        for name, kind in sample.texts.items():
            texts[name] = common_type(texts.get(name, pa.null()), kind)
        ambiguities, as_text = sample.ambiguities | ambiguities, as_text | sample.orders_by_text
    schema, is_complete = pa.schema(columns.values()), is_complete and has_rows and not errors
    return InferredSchema(schema, has_rows, from_text, as_text | ambiguities, tuple(errors), texts, is_complete)
